"""Traversal of a model, or of its parameters, to find the SVMs and other components inside it."""

from collections.abc import Iterator
from typing import Any

from sklearn.frozen import FrozenEstimator

from optuna_nrga._utils import has_probabilities
from optuna_nrga.svm.formulation import SVM_CLASSES

_THREAD_SAFE_PACKAGES = "sklearn", "imblearn", "numpy", "scipy", "optuna_nrga"


def iterate_components(value: Any, visited_ids: set[int] | None = None) -> Iterator[Any]:
    """Yield the estimators and callables in `value`, recursively. Frozen estimators are skipped."""
    if visited_ids is None:
        visited_ids = set()
    if id(value) in visited_ids or isinstance(value, FrozenEstimator | type):
        return
    visited_ids.add(id(value))
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from iterate_components(item, visited_ids)
    elif hasattr(value, "get_params") or type(value).__module__.startswith("sklearn"):
        yield value
        yield from iterate_components(getattr(value, "__dict__", None), visited_ids)
    elif callable(value):
        yield value


def iterate_svms(value: Any) -> Iterator[Any]:
    components = iterate_components(value)
    return (component for component in components if isinstance(component, SVM_CLASSES))


def has_svm(value: Any) -> bool:
    return next(iterate_svms(value), None) is not None


def is_thread_safe(model: Any) -> bool:
    """Return whether copies of a model, or of parameters, fit reproducibly in parallel threads.

    LIBSVM and LIBLINEAR use one process-wide random generator, and so may the user's own code.
    """
    for component in iterate_components(model):
        attributes = getattr(component, "__dict__", {})
        if isinstance(component, SVM_CLASSES) and not has_probabilities(attributes):
            continue
        package, _, module = str(getattr(component, "__module__", "numpy")).partition(".")
        uses_global_generator = module.startswith("svm") or attributes.get("solver") == "liblinear"
        if uses_global_generator or package not in _THREAD_SAFE_PACKAGES:
            return False
    return True
