"""Digests of the inputs of a score, which are stable across processes and library versions.

Studies store these digests. A change to the hashed bytes makes existing studies impossible to
resume.
"""

import functools
import hashlib
import inspect
import logging
from collections import defaultdict
from collections.abc import Mapping
from types import CodeType, FunctionType
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from optuna_nrga.model_selection.source_code import (
    find_normalized_source,
    is_library_module,
    iterate_referenced_names,
)

# These estimator parameters do not affect a score.
_IGNORED_PARAMS = {"cache_size", "memory", "n_jobs", "shrinking", "verbose"}
# An object is expanded at most this often. A dense object graph has exponentially many paths.
_MAX_VISIT_COUNT = 8
_CHUNK_ROW_COUNT = 4096  # Arrays are converted to float64 in chunks, to limit the memory.


class FingerprintError(ValueError):
    """A value contains an object whose state cannot be read."""


def compute_digest(value: Any) -> str:
    """Return a digest of `value`, including any user-defined code that it contains.

    Raises:
        FingerprintError: If a part of `value` cannot be read.
    """
    return _ObjectHasher().compute_digest(value)


def has_user_code(value: Any) -> bool:
    """Return whether `value` contains a user-defined function or class."""
    hasher = _ObjectHasher()
    hasher.compute_digest(value)
    return hasher.has_user_code


class _ObjectHasher:
    """Hashes an object graph recursively. The bytes of a pickle would change between versions."""

    def __init__(self) -> None:
        # Each visit stores a reference to the object, which prevents the reuse of its id.
        self._visits_by_id: dict[int, list[Any]] = defaultdict(list)
        self.has_user_code = False

    def compute_digest(self, value: Any) -> str:
        hash_state = hashlib.sha256()
        self._hash_value(hash_state, value, ())
        return hash_state.hexdigest()[:16]

    def _hash_value(self, hash_state: Any, value: Any, ancestor_ids: tuple[int, ...]) -> None:
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            _hash_numeric_array(hash_state, value)
        elif isinstance(value, bool | int | float | str | bytes | type(None)):
            hash_state.update(f"{value!r},".encode())
        elif id(value) not in ancestor_ids:  # Skip a reference cycle.
            visits = self._visits_by_id[id(value)]
            visits.append(value)
            should_expand = len(visits) <= _MAX_VISIT_COUNT or isinstance(value, tuple | type)
            hash_state.update(b"(")
            try:
                if should_expand:
                    for component in self._get_components(value):
                        self._hash_value(hash_state, component, (*ancestor_ids, id(value)))
            except FingerprintError:
                raise
            except Exception as error:  # A user-defined object can raise any exception.
                raise FingerprintError(
                    f"it contains an object of type {type(value).__name__} that cannot be read "
                    f"({type(error).__name__}: {error})"
                ) from error
            hash_state.update(b")")

    def _get_components(self, value: Any) -> list[Any]:
        """Return the values that identify a compound value, in a deterministic order."""
        if sparse.issparse(value):
            matrix = sparse.csr_array(value).sorted_indices()
            return [matrix.shape, matrix.indptr, matrix.indices, matrix.data]
        if isinstance(value, list | tuple):
            return list(value)
        if isinstance(value, Mapping):
            return sorted(value.items(), key=lambda item: str(item[0]))
        if isinstance(value, set | frozenset):
            return sorted(map(self.compute_digest, value))
        if isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        if (code_components := self._get_code_components(value)) is not None:
            return code_components

        value_type = type(value)
        type_key = value_type.__name__ if is_library_module(value_type.__module__) else value_type
        if hasattr(value, "get_params"):
            return [type_key, *_get_estimator_components(value)]
        if isinstance(value, pd.DataFrame):
            return [(str(name), np.asarray(column)) for name, column in value.items()]
        if hasattr(value, "__array__"):
            return [repr(np.asarray(value).tolist())]
        if getattr(value, "__dict__", None):
            return [type_key, vars(value)]
        return [value.__reduce_ex__(2)]

    def _get_code_components(self, value: Any) -> list[Any] | None:
        """Return the components of a function, class, module or logger, and `None` otherwise."""
        if isinstance(value, CodeType):
            if source := find_normalized_source(value):
                return [source]
            # Bytecode depends on the Python version, so another version rejects the study. That is
            # safer than accepting changed code.
            return [value.co_code, value.co_names, value.co_consts]
        if isinstance(value, staticmethod | classmethod | property):
            return [getattr(value, "fget", None), getattr(value, "__func__", None)]
        if inspect.ismethod(value) or inspect.isbuiltin(value):
            instance = value.__self__
            function = getattr(value, "__func__", value.__name__)
            if instance is None or inspect.ismodule(instance):
                return [function]
            return [function, instance]
        if isinstance(value, FunctionType | type) and not is_library_module(value.__module__):
            self.has_user_code = True
            if isinstance(value, type):
                return _get_class_components(value)
            return _get_function_components(value)
        is_named = inspect.isclass(value) or inspect.isroutine(value) or inspect.ismodule(value)
        if is_named or isinstance(value, np.ufunc):
            return [getattr(value, "__name__", "")]
        return [value.name] if isinstance(value, logging.Logger) else None


def _hash_numeric_array(hash_state: Any, array: Any) -> None:
    hash_state.update(repr(array.shape).encode())
    rows = np.atleast_1d(array)
    for start in range(0, len(rows), _CHUNK_ROW_COUNT):
        hash_state.update(np.ascontiguousarray(rows[start : start + _CHUNK_ROW_COUNT], "<f8"))


def _get_estimator_components(estimator: Any) -> list[dict[str, Any]]:
    """Return the non-default parameters of `estimator`, and its other attributes if it is fitted.

    Defaults are omitted, so that a new parameter in scikit-learn does not change the digest.
    """
    params = estimator.get_params(deep=False)
    declared_params = inspect.signature(type(estimator).__init__).parameters
    non_default_params = {
        name: value
        for name, value in params.items()
        if name not in _IGNORED_PARAMS
        and not (name in declared_params and _is_default(value, declared_params[name].default))
    }
    attributes = {
        name: value
        for name, value in getattr(estimator, "__dict__", {}).items()
        if name not in params
    }
    is_fitted = any(name.endswith("_") for name in attributes)
    return [non_default_params, attributes] if is_fitted else [non_default_params]


def _is_default(value: Any, default: Any) -> bool:
    is_comparable = np.isscalar(value) or type(value) is type(default)
    return value is default or (is_comparable and compute_digest(value) == compute_digest(default))


def _get_class_components(user_class: type) -> list[Any]:
    # scikit-learn and Python add private attributes to a class at run time, so those are omitted.
    members = {
        name: member
        for name, member in vars(user_class).items()
        if isinstance(member, FunctionType | staticmethod | classmethod | property)
        or not (name.startswith(("__", "_abc_", "_sklearn")) or hasattr(member, "__get__"))
    }
    return [user_class.__name__, user_class.__bases__, members]


def _get_function_components(function: FunctionType) -> list[Any]:
    """Return the code of `function`, its defaults, and the closure and global values it reads."""
    names = set(iterate_referenced_names(function.__code__))
    global_values = {
        name: function.__globals__[name] for name in names & function.__globals__.keys()
    }
    closure_values = [cell.cell_contents for cell in function.__closure__ or ()]
    for module in filter(inspect.ismodule, [*global_values.values(), *closure_values]):
        if not is_library_module(module.__name__):
            for name in names & vars(module).keys():
                global_values[f"{module.__name__}.{name}"] = vars(module)[name]
    return [
        function.__code__,
        function.__defaults__,
        function.__kwdefaults__,
        closure_values,
        global_values,
    ]
