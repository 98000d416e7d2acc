"""A proxy for a fitted model, which gives scorers cached responses on the held-out rows."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from sklearn.utils import get_tags

from optuna_nrga._utils import Array

_RESPONSE_METHODS = "predict", "decision_function", "predict_proba", "predict_log_proba"


class CachedResponses:
    """Computes each response once for all metrics, and ignores the `X` that a scorer passes.

    Args:
        model: The model that provides the estimator tags. It need not be fitted.
        methods: For each response method of the model, a function that returns its result.
    """

    def __init__(
        self, model: Any, classes: Any, methods: Mapping[str, Callable[[], Array]]
    ) -> None:
        self._model = model
        self.classes_ = classes
        self._methods = methods

    @classmethod
    def from_model(cls, model: Any, X: Any) -> CachedResponses:
        """Return the responses of the fitted `model` on `X`."""
        methods = {
            name: functools.cache(functools.partial(getattr(model, name), X))
            for name in _RESPONSE_METHODS
            if hasattr(model, name)
        }
        return cls(model, getattr(model, "classes_", None), methods)

    def __sklearn_tags__(self) -> Any:
        return get_tags(self._model)

    def __getattr__(self, name: str) -> Callable[[Any], Array]:
        if name not in _RESPONSE_METHODS or name not in self._methods:
            raise AttributeError(name)

        def get_response(X: Any) -> Any:
            return self._methods[name]()

        get_response.__name__ = name  # Scorers identify a response method by its name.
        return get_response


def make_svm_methods(
    compute_decisions: Callable[[], Array],
    predict_codes: Callable[[], Array],
    classes: Array,
    svm_params: Mapping[str, Any],
) -> dict[str, Callable[[], Array]]:
    """Return the `methods` of `CachedResponses` for an SVM. A regressor has empty `classes`.

    Args:
        compute_decisions: Returns LIBSVM's decision values, shape (n_rows, n_class_pairs).
        predict_codes: Returns the index of the class with the most votes, shape (n_rows,).
    """
    if not len(classes):
        return {"predict": functools.cache(lambda: compute_decisions()[:, 0])}

    @functools.cache
    def decision_function() -> Array:
        decisions = compute_decisions()
        if len(classes) == 2:
            return np.asarray(-decisions[:, 0])
        if svm_params["decision_function_shape"] == "ovo":
            return decisions
        return _convert_ovo_to_ovr(decisions, len(classes))

    @functools.cache
    def predict() -> Array:
        breaks_ties = len(classes) > 2 and svm_params["break_ties"]
        class_codes = decision_function().argmax(axis=1) if breaks_ties else predict_codes()
        return np.asarray(classes[class_codes])

    return {"predict": predict, "decision_function": decision_function}


def _convert_ovo_to_ovr(decisions: Array, class_count: int) -> Array:
    """Return the "ovr" decision values of `SVC`, shape (n_rows, class_count).

    Each is the vote count of a class, plus a confidence that is too small to outweigh one vote.

    Args:
        decisions: The one-vs-one decision values, shape (n_rows, n_class_pairs).
    """
    votes, confidences = np.zeros((2, len(decisions), class_count))
    # Block k has the columns of class k against the classes k + 1, k + 2, and so on.
    block_ends = np.arange(class_count - 1, 0, -1).cumsum()
    for class_code, block in enumerate(np.split(decisions, block_ends[:-1], axis=1)):
        votes[:, class_code] += (block >= 0).sum(axis=1)
        votes[:, class_code + 1 :] += block < 0
        confidences[:, class_code] += block.sum(axis=1)
        confidences[:, class_code + 1 :] -= block
    return np.asarray(votes + confidences / (3 * (np.abs(confidences) + 1)))
