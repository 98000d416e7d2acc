"""Locates the SVM inside a model, and separates its parameters from the other parameters."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from sklearn.base import clone, is_classifier, is_outlier_detector
from sklearn.pipeline import Pipeline

from optuna_nrga._utils import get_final_step, validate_params
from optuna_nrga.svm import SVM_CLASSES, Formulation, convert_to_sklearn_svms, get_formulation


def is_svm_pipeline(estimator: Any) -> bool:
    """Return whether `estimator` is an SVM or a `Pipeline` that ends in one, without subclasses."""
    while type(estimator) is Pipeline:
        estimator = estimator.steps[-1][1]
    return type(estimator) in SVM_CLASSES


class EstimatorInfo:
    """An unfitted clone of the user's model, and the location of its SVM.

    Attributes:
        estimator: The clone, with scikit-learn's classes instead of the accelerated ones.
        svm_prefixes: The parameter prefix of each SVM, such as "estimator__svc__".
        svm: The only SVM, or the only one in a pipeline's final step, or else `None`.
        prefix: The parameter prefix of `svm`.
    """

    def __init__(self, estimator: Any) -> None:
        if not (hasattr(type(estimator), "predict") or hasattr(estimator, "predict")):
            raise TypeError(
                f"estimator must be a model with an SVM, such as SVC(), not {estimator!r}."
            )
        self.estimator = convert_to_sklearn_svms(clone(estimator))
        self.is_classifier: bool = is_classifier(self.estimator)
        self.is_outlier_detector: bool = is_outlier_detector(self.estimator)
        params = self.estimator.get_params()
        components = {"": self.estimator} | {f"{name}__": value for name, value in params.items()}
        self.svm_prefixes = [
            prefix for prefix, component in components.items() if isinstance(component, SVM_CLASSES)
        ]
        final_prefix, _ = get_final_step(self.estimator)
        final_svm_prefixes = [
            prefix for prefix in self.svm_prefixes if prefix.startswith(final_prefix)
        ]
        eligible_prefixes = final_svm_prefixes or self.svm_prefixes
        has_unique_svm = len(eligible_prefixes) == 1
        self.prefix = eligible_prefixes[0] if has_unique_svm else ""
        self.svm: Any = components[self.prefix] if has_unique_svm else None
        self._param_names = frozenset(params)
        self._base_svm_params = {} if self.svm is None else self.svm.get_params(deep=False)
        self.check_params({})

    @property
    def formulation(self) -> Formulation:
        return get_formulation(type(self.svm))

    def get_svm_params(self, params: Mapping[str, Any]) -> dict[str, Any]:
        """Return all parameters of the SVM without their prefix, overridden by `params`."""
        return {
            name: params.get(self.prefix + name, base_value)
            for name, base_value in self._base_svm_params.items()
        }

    def get_preprocessing_params(self, params: Mapping[str, Any]) -> dict[str, Any]:
        """Return the entries of `params` that are not the SVM's, and so can change its input."""
        svm_param_names = {self.prefix + name for name in self._base_svm_params}
        return {name: value for name, value in params.items() if name not in svm_param_names}

    def clone_with_params(self, params: Mapping[str, Any]) -> Any:
        return clone(self.estimator).set_params(**clone(dict(params), safe=False))

    def warn_if_ignored(self, searched_names: Iterable[str]) -> None:
        """Warn about each searched parameter that has no effect on the fitted SVM."""
        components = self.estimator.get_params()
        searched_names = set(searched_names)
        for prefix in self.svm_prefixes:
            svm = components[prefix.removesuffix("__")] if prefix else self.estimator
            ignored_names = {"cache_size", "verbose"}
            if not get_formulation(type(svm)).takes_class_weight:
                ignored_names.add("class_weight")
            for name in sorted(
                {prefix + name for name in ignored_names}.intersection(searched_names)
            ):
                warnings.warn(
                    f"{name!r} is searched, but it has no effect on {type(svm).__name__}'s model.",
                    stacklevel=4,
                )

    def check_params(self, params: Mapping[str, Any]) -> None:
        """Raise an error that names any parameter that is unknown or invalid."""
        for name in params:
            if name not in self._param_names:
                message = f"{name!r} is not a parameter of the estimator."
                if self.prefix + name in self._param_names:
                    message += f" Did you mean {self.prefix + name!r}?"
                raise ValueError(message)
            if self.prefix.startswith(name + "__"):
                raise ValueError(f"Parameter {name!r} cannot be searched: it contains the SVM.")
        if self.svm is not None:
            svm_params = self.get_svm_params(params)
            validate_params(type(self.svm)(**svm_params))
            if svm_params.get("break_ties") and svm_params.get("decision_function_shape") == "ovo":
                raise ValueError("break_ties must be False when decision_function_shape is 'ovo'.")
