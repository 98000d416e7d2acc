"""Atomic file writes."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def atomic_write_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path, whose file replaces `path` if the context exits without an error."""
    target_path = Path(path).resolve()
    if target_path.exists() and not target_path.is_file():
        raise ValueError(f"{path} is not a regular file.")
    temporary_path = target_path.with_name(f".{secrets.token_hex(4)}.{target_path.name}")
    try:
        yield temporary_path
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        if target_path.exists():
            temporary_path.chmod(target_path.stat().st_mode)
        temporary_path.replace(target_path)
    finally:
        temporary_path.unlink(missing_ok=True)
