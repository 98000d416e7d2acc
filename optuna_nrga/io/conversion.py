"""Converts a fitted model to scikit-learn's own classes, for use with other tools."""

import inspect
import io
import pickle
from typing import Any

from sklearn import model_selection
from sklearn.utils.validation import check_is_fitted

from optuna_nrga.io.tuned_model import TunedModel
from optuna_nrga.model_selection import GridSearchCV, NRGASearchCV, RandomizedSearchCV
from optuna_nrga.model_selection.evaluation import BlockKFold
from optuna_nrga.preprocessing import AutoScaler
from optuna_nrga.svm import get_sklearn_class


def as_sklearn(model: Any) -> Any:
    """Return a copy of a fitted model in which scikit-learn's classes replace this package's.

    The copy loads without this package, and works with skl2onnx, mlflow and skops. An
    `NRGASearchCV` becomes its best estimator. A model from `load_model` becomes its `pipeline`,
    which predicts indices into the model's `classes_`.

    Example:
        >>> from sklearn.datasets import load_iris
        >>> from optuna_nrga import SVC, as_sklearn
        >>> type(as_sklearn(SVC().fit(*load_iris(return_X_y=True))))
        <class 'sklearn.svm._classes.SVC'>
    """
    check_is_fitted(model)
    if isinstance(model, NRGASearchCV) and not hasattr(model, "best_estimator_"):
        raise ValueError("The search has no best_estimator_, because it ran with refit=False.")
    return _copy_with_replacements(model)


def _copy_with_replacements(model: Any) -> Any:
    """Deep-copy `model` through pickle, whose persistent IDs reach objects at any depth."""
    replacements: list[Any] = []

    class ReplacingPickler(pickle.Pickler):
        def persistent_id(self, component: Any) -> int | None:
            if (replacement := _make_replacement(component)) is None:
                return None
            replacements.append(replacement)
            return len(replacements) - 1

    class ReplacingUnpickler(pickle.Unpickler):
        def persistent_load(self, index: int) -> Any:
            return replacements[index]

    buffer = io.BytesIO()
    ReplacingPickler(buffer).dump(model)
    return ReplacingUnpickler(io.BytesIO(buffer.getvalue())).load()


def _make_replacement(component: Any) -> Any:
    """Return the object that replaces `component` in the copy, or `None` to pickle it."""
    if inspect.isfunction(component) or inspect.isclass(component):
        return component  # pickle cannot look up a local function or class by name.
    if isinstance(component, NRGASearchCV):
        return _copy_with_replacements(getattr(component, "best_estimator_", component.estimator))
    if isinstance(component, TunedModel):
        return _copy_with_replacements(component.pipeline)
    if isinstance(component, BlockKFold):  # A fitted model no longer needs its splitter.
        return component.n_splits
    if isinstance(component, AutoScaler):
        return component.to_sklearn()
    sklearn_class = get_sklearn_class(type(component))
    if sklearn_class in (GridSearchCV, RandomizedSearchCV):
        sklearn_class = getattr(model_selection, sklearn_class.__name__)
    if sklearn_class is type(component):
        return None
    replacement: Any = object.__new__(sklearn_class)
    vars(replacement).update(_copy_with_replacements(vars(component)))
    return replacement
