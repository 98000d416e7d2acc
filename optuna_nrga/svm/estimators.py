"""The five accelerated SVM classes, and their substitution for scikit-learn's inside any model."""

import copy
import functools
import math
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from sklearn import svm
from sklearn.base import clone

from optuna_nrga._utils import (
    Array,
    SolverHooks,
    check_solver_hooks,
    has_probabilities,
    parallel_context,
)
from optuna_nrga.svm.fit_cache import get_current_fit_cache
from optuna_nrga.svm.formulation import ONE_CLASS, Penalties, get_formulation
from optuna_nrga.svm.inspection import has_svm, iterate_components, iterate_svms
from optuna_nrga.svm.kernels.functions import RBF_DISTANCES, is_positive_definite
from optuna_nrga.svm.kernels.matrix import KernelMatrix
from optuna_nrga.svm.kernels.points import Points
from optuna_nrga.svm.model import Model
from optuna_nrga.svm.solver import _compiled as compiled
from optuna_nrga.svm.solver.regularization_path import get_max_iterations

# With fewer rows or kernel values, LIBSVM predicts classes in less than this package's setup time.
_MIN_PREDICTION_ROWS = 8
_MIN_PREDICTION_VALUES = 20_000


def is_supported_by_solver(params: Mapping[str, Any], n_rows: int) -> bool:
    """Return whether this package's solver is available and gives LIBSVM's model for `params`."""
    return FAILURE is None and _is_solver_independent(params, n_rows)


def _is_solver_independent(params: Mapping[str, Any], n_rows: int) -> bool:
    """Return whether every solver converges to the same model for `params`.

    A sigmoid kernel, or a polynomial one with `coef0 < 0`, gives a non-convex dual, whose local
    optimum depends on the solver. Likewise, a low `max_iter` asks for LIBSVM's own iterate.
    """
    kernel = params["kernel"]
    is_convex = params["coef0"] >= 0 if kernel == "poly" else kernel != "sigmoid"
    stops_early = 0 <= params["max_iter"] < get_max_iterations(n_rows)
    return is_convex and params.get("C", 1) < math.inf and not stops_early


def _is_fit_supported(X: Any, class_codes: Array, weights: Array, params: dict[str, Any]) -> bool:
    """Return whether this package's solver supports these parameters on this training set."""
    has_valid_weights = np.isfinite(weights).all() and np.bincount(class_codes, weights > 0).all()
    if has_probabilities(params) or not has_valid_weights:
        return False
    if not _is_solver_independent(params, len(class_codes)):
        return False
    return params["kernel"] != "precomputed" or is_positive_definite(X)


def _make_infinite_offset_solution(weights: Array) -> tuple[Model, Array, bool]:
    """Return the solution of `OneClassSVM(nu=1)`, whose infinite offset scikit-learn rejects.

    The fit is not left to LIBSVM, which can crash on it if there are sample weights.
    """
    n_rows = len(weights)
    class_starts = np.array([0, n_rows, n_rows])
    model = Model(RBF_DISTANCES, np.arange(n_rows), class_starts, weights[None], np.full(1, np.inf))
    step_counts = np.zeros(1, int)
    return model, step_counts, True


def _convert_to_libsvm_order(model: Model, point_rows: Array, class_codes: Array) -> Model:
    """Return `model` with `support` as rows of X, sorted by class and then by row as in LIBSVM."""
    rows = point_rows[model.support]
    order = np.lexsort((rows, class_codes[rows]))
    return model._replace(support=rows[order], dual_coef=model.dual_coef.take(order, axis=1))


class _FitCacheMixin:
    """Reports each fit to the current `FitCache`, whichever solver runs it."""

    def fit(self: Any, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """Fit the SVM. The arguments are those of scikit-learn's class."""
        fit_cache = get_current_fit_cache()
        original_max_iter = self.max_iter
        fit_cache.on_fit_start(self, X, y, sample_weight)
        if (
            fit_cache.search_solver and original_max_iter == -1
        ):  # LIBSVM has no iteration limit then.
            n_rows = X.shape[0] if hasattr(X, "shape") else len(X)
            self.max_iter = get_max_iterations(n_rows)
        try:
            super().fit(X, y, sample_weight)  # type: ignore[misc]
        finally:
            self.max_iter = original_max_iter
        fit_cache.count_fit(converged=not self.fit_status_)
        return self


class _AcceleratedMixin(_FitCacheMixin, SolverHooks):
    """Implements `SolverHooks` with this package's solver. `None` falls back to LIBSVM."""

    def _suppresses_convergence_warning(self) -> bool:
        return bool(get_current_fit_cache().search_solver)

    def _solve_duals(
        self: Any, X: Any, targets: Array, weights: Array, params: dict[str, Any]
    ) -> tuple[Model, Array, bool] | None:
        fit_cache = get_current_fit_cache()
        if fit_cache.search_solver == "libsvm":
            return None
        formulation = get_formulation(type(self))
        if formulation.has_classes:
            class_codes = targets.astype(int)
        else:
            class_codes = np.zeros(len(targets), int)
        if formulation.takes_class_weight:
            weights = weights * self.class_weight_[class_codes]
        if not _is_fit_supported(X, class_codes, weights, params):
            return None
        if formulation is ONE_CLASS and params["nu"] == 1:
            return _make_infinite_offset_solution(weights)

        with parallel_context():
            path = fit_cache.get_path(self, formulation.make_kernel(params), X, targets, weights)
            penalties = Penalties.from_params(params)
            result = path.fit(penalties, float(params["tol"]))
        fit_cache.record_result(result)

        retry_max_iter = 0
        if fit_cache.search_solver and not result.converged:
            retry_max_iter = path.get_libsvm_iteration_limit(penalties.C)
        is_ambiguous = result.intercept_radii is not None  # LIBSVM's rounding picks the intercept.
        is_too_imprecise = not (result.is_precise or fit_cache.search_solver)
        if retry_max_iter or is_ambiguous or result.model is None or is_too_imprecise:
            self.max_iter = retry_max_iter or params["max_iter"]  # `fit` restores it.
            fit_cache.unregister_estimator(self)
            return None
        model = _convert_to_libsvm_order(result.model, path.problem.order, class_codes)
        return model, result.step_counts, result.converged

    def _compute_response(
        self: Any, X: Any, fitted: tuple[Array, ...], params: dict[str, Any], is_prediction: bool
    ) -> Array | None:
        support_rows, class_starts, dual_coef, intercepts = fitted
        formulation = get_formulation(type(self))
        returns_classes = is_prediction and not formulation.is_regression
        n_rows = np.shape(X)[0]
        n_support = len(support_rows)
        if params["kernel"] not in ("rbf", "linear", "poly") or not n_support:
            return None
        # Classes are exact on either solver, but the last digits of a decision value differ, and
        # must not depend on the batch size.
        is_small = n_rows < _MIN_PREDICTION_ROWS or n_rows * n_support < _MIN_PREDICTION_VALUES
        if returns_classes and is_small:
            return None

        with parallel_context():
            if matrix := get_current_fit_cache().get_held_out_matrix(self, X):
                support = matrix.rows.inverse_order[support_rows]
            else:
                support = np.arange(n_support)
                support_points = Points(self.support_vectors_, support)
                new_points = Points(X, np.arange(n_rows), reference=support_points)
                matrix = KernelMatrix(support_points, new_points, max_bytes=0, is_reused=False)
            kernel = formulation.make_kernel(params)
            model = Model(kernel, support, class_starts, dual_coef, intercepts)
            if not returns_classes:
                return model.compute_decisions(matrix)
            class_codes = model.predict_class_codes(matrix)
        # A one-class SVM labels inliers (code 0) as 1, and outliers (code 1) as -1.
        return 1 - 2 * class_codes if formulation is ONE_CLASS else class_codes


FAILURE = compiled.FAILURE or check_solver_hooks(_AcceleratedMixin)
"""The reason why all fits fall back to LIBSVM, or `None`."""

if FAILURE:
    warnings.warn(f"optuna_nrga fits on LIBSVM, which is slower: {FAILURE}.", stacklevel=1)
_SolverMixin: Any = _FitCacheMixin if FAILURE else _AcceleratedMixin


class SVC(_SolverMixin, svm.SVC):  # type: ignore[misc]
    """scikit-learn's `SVC` on a faster solver, with the same parameters and fitted attributes.

    Inside a trial of an `NRGASampler`, a fit reuses the distances and the solutions of earlier
    fits on equal data. Elsewhere it is independent of earlier fits.

    scikit-learn deprecates `probability=True` in 1.9 and removes it in 1.11. Such a fit runs on
    LIBSVM and is not accelerated. Use `CalibratedClassifierCV(SVC(), ensemble=False)` instead.

    Example:
        >>> from sklearn.datasets import load_iris
        >>> from optuna_nrga import SVC
        >>> X, y = load_iris(return_X_y=True)
        >>> SVC(C=10).fit(X, y).predict(X[[0, 50, 100]]).tolist()
        [0, 1, 2]
    """

    __module__ = "optuna_nrga"  # Pickles name the class by its public path.


class SVR(_SolverMixin, svm.SVR):  # type: ignore[misc]
    """scikit-learn's `SVR` on a faster solver. It reuses earlier fits as `SVC` does."""

    __module__ = "optuna_nrga"  # Pickles name the class by its public path.


class NuSVC(_SolverMixin, svm.NuSVC):  # type: ignore[misc]
    """scikit-learn's `NuSVC` on a faster solver. It reuses earlier fits as `SVC` does."""

    __module__ = "optuna_nrga"  # Pickles name the class by its public path.


class NuSVR(_SolverMixin, svm.NuSVR):  # type: ignore[misc]
    """scikit-learn's `NuSVR` on a faster solver. It reuses earlier fits as `SVC` does."""

    __module__ = "optuna_nrga"  # Pickles name the class by its public path.


class OneClassSVM(_SolverMixin, svm.OneClassSVM):  # type: ignore[misc]
    """scikit-learn's `OneClassSVM` on a faster solver. It reuses earlier fits as `SVC` does."""

    __module__ = "optuna_nrga"  # Pickles name the class by its public path.


_SKLEARN_CLASSES: dict[type, type] = {
    accelerated_class: get_formulation(accelerated_class).sklearn_class
    for accelerated_class in (SVC, SVR, NuSVC, NuSVR, OneClassSVM)
}
_ACCELERATED_CLASSES = {
    sklearn_class: accelerated_class
    for accelerated_class, sklearn_class in _SKLEARN_CLASSES.items()
}


@functools.cache
def _get_accelerated_class(svm_class: type) -> type:
    """Return the accelerated version of `svm_class`. A subclass's own methods take precedence."""
    if svm_class in _ACCELERATED_CLASSES:
        return _ACCELERATED_CLASSES[svm_class]

    def reduce_instance(self: Any, protocol: int) -> Any:  # Pickle cannot import a dynamic class.
        return _blank, (svm_class,), self.__getstate__()

    accelerated_base = _ACCELERATED_CLASSES[get_formulation(svm_class).sklearn_class]
    namespace = {
        "_original_class": svm_class,
        "__module__": svm_class.__module__,
        "__reduce_ex__": reduce_instance,
    }
    return type(svm_class.__name__, (svm_class, accelerated_base), namespace)


def _blank(svm_class: type) -> Any:
    """Return an uninitialized accelerated instance. Existing pickles call it by this name."""
    return object.__new__(_get_accelerated_class(svm_class))


def get_sklearn_class(estimator_class: type) -> type:
    """Return the class that an accelerated class replaces. Any other class is returned as is."""
    if estimator_class in _SKLEARN_CLASSES:
        return _SKLEARN_CLASSES[estimator_class]
    original_class: type = vars(estimator_class).get("_original_class", estimator_class)
    return original_class


def _convert_to_accelerated_svms(model: Any) -> Any:
    """Give every SVM inside `model`, fitted or not, its accelerated class, in place."""
    for estimator in iterate_svms(model):
        if not isinstance(estimator, _FitCacheMixin):
            estimator.__class__ = _get_accelerated_class(estimator.__class__)
    return model


def convert_to_sklearn_svms(model: Any) -> Any:
    """Give every SVM inside `model` its original class, so that it loads without this package."""
    for estimator in iterate_svms(model):
        estimator.__class__ = get_sklearn_class(type(estimator))
    return model


def clone_accelerated(model: Any) -> Any:
    """Return an unfitted copy of a model, or of parameters, in which every SVM is accelerated."""
    return _convert_to_accelerated_svms(clone(model, safe=False))


def copy_for_prediction(model: Any) -> Any:
    """Return a copy of a fitted model with accelerated SVMs. All else is shared with `model`."""
    components = list(iterate_components(model))
    attributes = [
        value for component in components for value in getattr(component, "__dict__", {}).values()
    ]
    # `deepcopy` does not copy the objects that are already in its memo.
    memo = {id(value): value for value in components + attributes if not has_svm(value)}
    return _convert_to_accelerated_svms(copy.deepcopy(model, memo))
