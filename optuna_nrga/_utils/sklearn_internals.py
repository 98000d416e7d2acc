"""All uses of the private APIs of scikit-learn. Each one has a test."""

from collections.abc import Mapping
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
from scipy import sparse
from sklearn import __version__, get_config, svm
from sklearn.utils import _safe_indexing

from optuna_nrga._utils.type_aliases import Array

take_rows = _safe_indexing


class SolverHooks:
    """Mixin that replaces the LIBSVM calls of a scikit-learn SVM. It must precede that base class.

    scikit-learn still validates all input. A subclass implements `_solve_duals`,
    `_compute_response` and `_suppresses_convergence_warning`. The first two can return `None` to
    fall back to LIBSVM.
    """

    def _solve_duals(
        self, X: Any, targets: Array, weights: Array, settings: dict[str, Any]
    ) -> tuple[Any, Array, bool] | None:
        """Return the `Model` fitted on `X`, each dual's iteration count, and whether all converged.

        Args:
            settings: The parameters of the SVM, with `gamma` and `kernel` resolved.
        """
        raise NotImplementedError

    def _compute_response(
        self, X: Any, fitted: tuple[Array, ...], settings: dict[str, Any], is_prediction: bool
    ) -> Array | None:
        """Return predictions in LIBSVM's format, or decision values of shape (n_rows, n_duals).

        Args:
            fitted: The fields of a `Model` that follow `kernel`: the support indices, the offset
                of each class among them, the dual coefficients and the intercepts.
        """
        raise NotImplementedError

    def _suppresses_convergence_warning(self) -> bool:
        """Return whether to omit the convergence warning, since the caller checks `fit_status_`."""
        raise NotImplementedError

    def _warn_from_fit_status(self) -> None:
        if not self._suppresses_convergence_warning():
            super()._warn_from_fit_status()  # type: ignore[misc]

    def _get_resolved_params(self: Any, kernel: Any) -> dict[str, Any]:
        """Return the parameters of the SVM, with `kernel` and the `gamma` that `fit` computed."""
        return {**vars(self), "gamma": self._gamma, "kernel": kernel}

    def _dense_fit(
        self: Any, X: Any, y: Array, weights: Array, solver_type: int, kernel: str, random_seed: int
    ) -> None:
        is_precomputed = kernel == "precomputed"
        solver_input = self._compute_solver_input(X)
        if self._fit_with_hook(solver_input, y, weights, kernel):
            self.support_vectors_ = np.empty((0, 0)) if is_precomputed else X[self.support_]
            return
        fit_libsvm = super()._dense_fit  # type: ignore[misc]
        used_rows = np.flatnonzero(weights > 0)
        needs_submatrix = (
            is_precomputed
            and 0 < len(used_rows) < len(y)
            and solver_input.shape == (len(y), len(y))
            and not (hasattr(self, "classes_") and len(set(y[used_rows])) < len(self.classes_))
        )
        if not needs_submatrix:
            fit_libsvm(X, y, weights, solver_type, kernel, random_seed)
            return
        # LIBSVM drops the rows of weight zero, and then reads the wrong columns of a Gram matrix.
        original_kernel = self.kernel
        self.kernel = kernel
        try:
            submatrix = solver_input[np.ix_(used_rows, used_rows)]
            fit_libsvm(
                submatrix, y[used_rows], weights[used_rows], solver_type, kernel, random_seed
            )
        finally:
            self.kernel = original_kernel
        self.support_ = used_rows[self.support_].astype(np.int32)

    def _compute_solver_input(self: Any, X: Any) -> Any:
        """Return the Gram matrix of `X` if the kernel is a callable, and otherwise `X`."""
        if callable(self.kernel):
            self._BaseLibSVM__Xfit = X
        return self._compute_kernel(X)

    def _sparse_fit(
        self: Any, X: Any, y: Array, weights: Array, solver_type: int, kernel: str, random_seed: int
    ) -> None:
        X = _ensure_sorted_indices(X)
        if not self._fit_with_hook(X, y, weights, kernel):
            super()._sparse_fit(X, y, weights, solver_type, kernel, random_seed)  # type: ignore[misc]
            return
        uses_sparse_arrays = get_config().get("sparse_interface") == "sparray"
        csr_class = sparse.csr_array if uses_sparse_arrays else sparse.csr_matrix
        self.support_vectors_ = csr_class(X[self.support_])
        row_count, support_count = self.dual_coef_.shape
        if support_count == 0:
            self.dual_coef_ = csr_class([[]])
            return
        # LIBSVM reads `dual_coef_.data` as a dense matrix, so zeros are stored explicitly.
        indices = np.tile(np.arange(support_count), row_count)
        indptr = support_count * np.arange(row_count + 1)
        self.dual_coef_ = csr_class(
            (self.dual_coef_.ravel(), indices, indptr), (row_count, support_count)
        )

    def _fit_with_hook(self: Any, X: Any, y: Array, sample_weight: Array, kernel: str) -> bool:
        """Set the fitted attributes from `_solve_duals`. Return `False` to fall back to LIBSVM."""
        if sample_weight.ndim != 1 or (kernel == "precomputed" and X.shape != (len(y), len(y))):
            return False  # scikit-learn raises the appropriate error.
        weights = sample_weight if len(sample_weight) else np.ones(len(y))
        result = self._solve_duals(X, y, weights, self._get_resolved_params(kernel))
        if result is None:
            return False
        model, iteration_counts, converged = result
        _kernel, support, class_offsets, dual_coef, intercepts = model
        support_counts = np.diff(class_offsets) if hasattr(self, "classes_") else class_offsets[1:]
        self.dual_coef_ = dual_coef
        self.intercept_ = intercepts
        self.support_ = support.astype(np.int32)
        self._num_iter = np.ceil(iteration_counts).astype(np.int32)
        self._n_support = np.array(support_counts, np.int32)
        self._probA = np.empty(0)
        self._probB = np.empty(0)
        self.fit_status_ = 0 if converged else 1
        return True

    def _validate_for_predict(self, X: Any) -> Any:
        if sparse.issparse(X):
            X = _ensure_sorted_indices(X.tocsr())
        return super()._validate_for_predict(X)  # type: ignore[misc]

    def _predict_with_hook(self: Any, X: Any, method_name: str) -> Any:
        """Return the result of `_compute_response`, or else of scikit-learn's `method_name`."""
        is_prediction = method_name.endswith("predict")
        dual_coef = self._dual_coef_.toarray() if self._sparse else self._dual_coef_
        support_counts = self._n_support if hasattr(self, "classes_") else [len(self.support_), 0]
        model_fields = (
            self.support_,
            np.append(0, np.cumsum(support_counts, dtype=np.int64)),
            np.require(dual_coef, np.float64, ["C", "W"]),
            np.require(self._intercept_, np.float64, ["C", "W"]),
        )
        svm_params = self._get_resolved_params(self.kernel)
        response = self._compute_response(X, model_fields, svm_params, is_prediction)
        if response is None:
            return getattr(super(), method_name)(X)
        return response.ravel() if is_prediction else response

    def _dense_predict(self, X: Any) -> Any:
        return self._predict_with_hook(X, "_dense_predict")

    def _sparse_predict(self, X: Any) -> Any:
        return self._predict_with_hook(X, "_sparse_predict")

    def _dense_decision_function(self, X: Any) -> Any:
        return self._predict_with_hook(X, "_dense_decision_function")

    def _sparse_decision_function(self, X: Any) -> Any:
        return self._predict_with_hook(X, "_sparse_decision_function")


def _ensure_sorted_indices(X: Any) -> Any:
    """Return CSR `X`, or a copy with sorted indices. scikit-learn would sort `X` in place."""
    return X if X.has_sorted_indices else X.sorted_indices()


def has_probabilities(svm_params: Mapping[str, Any]) -> bool:
    """Return whether `svm_params` enable LIBSVM's calibration, which scikit-learn 1.11 removes."""
    return svm_params.get("probability", False) not in (False, "deprecated")


def check_solver_hooks(hooks_class: type) -> str | None:
    """Return why a subclass of `SolverHooks` fails with the installed scikit-learn, or `None`."""
    X = np.array([[0.0, 1], [1, 0], [2, 2], [4, 1], [3, 5]])
    y = np.array([0, 0, 1, 1, 1])
    try:
        _check_against_libsvm(hooks_class, svm.SVC, X, y)
        _check_against_libsvm(hooks_class, svm.SVR, sparse.csr_array(X), y)
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        return f"it is incompatible with scikit-learn {__version__} ({cause})"
    return None


def _check_against_libsvm(hooks_class: type, svm_class: type, X: Any, y: Array) -> None:
    """Raise unless `svm_class` gives the same results with `hooks_class` as without it."""
    accelerated = type("AcceleratedSVM", (hooks_class, svm_class), {})()
    reference = svm_class()
    # Without a seed, `fit` would advance NumPy's global random state.
    accelerated.random_state = reference.random_state = 0
    expected_predictions = reference.fit(X, y).predict(X)
    with mock.patch.object(accelerated, "_solve_duals", wraps=accelerated._solve_duals) as solve:
        actual = [accelerated.fit(X, y).predict(X), accelerated._decision_function(X).ravel()]
    accelerated.__class__ = svm_class  # LIBSVM must be able to use the fitted attributes too.
    actual.append(accelerated.predict(X))
    expected = [expected_predictions, reference._decision_function(X).ravel(), expected_predictions]
    has_same_attributes = vars(accelerated).keys() == vars(reference).keys()
    if not (solve.called and has_same_attributes and np.allclose(actual, expected, atol=0.02)):
        raise ValueError(f"the self-test of {svm_class.__name__} failed")


class SearchPlan(NamedTuple):
    """How a search evaluates its candidates. The keys are indices into the list of candidates.

    Attributes:
        pending: The parameters that scikit-learn evaluates, in evaluation order. Must not be empty.
        scored: For each other candidate, the score or scores of each split, and seconds per split.
        cv: The splitter that produced the scores in `scored`, if there are any.
    """

    pending: dict[int, dict[str, Any]]
    scored: dict[int, tuple[list[Any], float]]
    cv: Any = None


class PlannedSearch:
    """Mixin that evaluates the candidates of a scikit-learn search in the order of a `SearchPlan`.

    It must precede the search class among the bases. `cv_results_` keeps scikit-learn's order and
    parameters.
    """

    def _make_plan(self, candidates: list[dict[str, Any]]) -> SearchPlan:
        raise NotImplementedError

    def _run_search(self: Any, evaluate_candidates: Any, *, callback_ctx: Any = None) -> None:
        def evaluate_with_plan(candidates: Any, **options: Any) -> Any:
            candidates = list(candidates)
            plan = self._make_plan(candidates)
            self._candidates_and_plan = candidates, plan
            try:
                return evaluate_candidates(list(plan.pending.values()), cv=plan.cv, **options)
            finally:
                del self._candidates_and_plan

        can_reorder_results = hasattr(super(), "_format_results")
        evaluate = evaluate_with_plan if can_reorder_results else evaluate_candidates
        super()._run_search(evaluate, callback_ctx=callback_ctx)  # type: ignore[misc]

    def _format_results(
        self: Any, _pending_params: Any, n_splits: int, pending_results: list[Any], *args: Any
    ) -> Any:
        candidates, plan = self._candidates_and_plan
        results_by_candidate = {}
        for index, (split_scores, fit_time) in plan.scored.items():
            results_by_candidate[index] = [
                {"test_scores": score, "fit_time": fit_time, "score_time": 0.0}
                for score in split_scores
            ]
        for position, index in enumerate(plan.pending):
            start = position * n_splits
            results_by_candidate[index] = pending_results[start : start + n_splits]
        common_keys = [
            key
            for key in pending_results[0]
            if all(key in results[0] for results in results_by_candidate.values())
        ]
        all_results = [
            {key: split_result[key] for key in common_keys}
            for index in sorted(results_by_candidate)
            for split_result in results_by_candidate[index]
        ]
        return super()._format_results(candidates, n_splits, all_results, *args)  # type: ignore[misc]

    def _has_callbacks(self) -> bool:
        return bool(getattr(self, "_skl_callbacks", None))


class ScorerParts(NamedTuple):
    """The components of a scorer from `make_scorer` or `get_scorer`.

    Attributes:
        function: The metric function.
        is_negated: Whether the score is the negated metric, as with `greater_is_better=False`.
        methods: The names of the accepted response methods, in order of preference.
        kwargs: The keyword arguments for `function`.
    """

    function: Any
    is_negated: bool
    methods: tuple[str, ...]
    kwargs: dict[str, Any]


def get_scorer_parts(scorer: Any) -> ScorerParts | None:
    """Return the components of `scorer`, or `None` if it is a callable `scorer(model, X, y)`."""
    if not hasattr(scorer, "_score_func"):
        return None
    methods = tuple(np.ravel(scorer._response_method).tolist())
    return ScorerParts(scorer._score_func, scorer._sign < 0, methods, scorer._kwargs)


def get_fitted_gamma(svm: Any) -> float:
    """Return the numeric `gamma` of a fitted SVM, with "scale" and "auto" resolved."""
    return float(svm._gamma)


def get_output_config(transformer: Any) -> Any:
    """Return the `transform` argument of `transformer.set_output`, or `None` if it is unset."""
    return vars(transformer).get("_sklearn_output_config", {}).get("transform")


def validate_params(estimator: Any) -> None:
    """Raise the error that `fit` would raise for an invalid parameter."""
    estimator._validate_params()
