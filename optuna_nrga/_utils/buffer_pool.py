"""Reusable float32 buffers. Allocating new pages is slower than filling them in the solver."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from optuna_nrga._utils.type_aliases import Array

# The buffers that are not in use, by pool name.
_free_buffers: ContextVar[dict[str, list[Array]] | None] = ContextVar(
    "optuna_nrga.free_buffers", default=None
)


@contextmanager
def pool_buffers() -> Iterator[None]:
    """Keep the buffers that `borrow_buffer` releases for reuse, until this context exits."""
    token = _free_buffers.set({})
    try:
        yield
    finally:
        _free_buffers.reset(token)


@contextmanager
def borrow_buffer(pool_name: str, min_length: int) -> Iterator[Array]:
    """Yield an uninitialized float32 array of at least `min_length` elements, for exclusive use.

    Inside a `parallel_context`, the array is reused until the outermost such context exits.
    """
    pools = _free_buffers.get()
    pool = [] if pools is None else pools.setdefault(pool_name, [])
    try:
        buffer = pool.pop()
    except IndexError:
        buffer = np.empty(0, np.float32)
    if len(buffer) < min_length:
        del buffer  # Free it before the larger one is allocated.
        buffer = np.empty(min_length, np.float32)
    try:
        yield buffer
    finally:
        pool.append(buffer)
