"""Subclasses of scikit-learn's searches that fit every SVM with the accelerated solver."""

import contextvars
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from joblib.parallel import ThreadingBackend, get_active_backend
from sklearn import model_selection
from sklearn.base import clone

from optuna_nrga._utils import (
    PlannedSearch,
    SearchPlan,
    preserve_warning_filters,
    use_default_backend,
)
from optuna_nrga.model_selection.evaluation import (
    CrossValidation,
    Dataset,
    EstimatorInfo,
    get_named_metrics,
    is_svm_pipeline,
)
from optuna_nrga.samplers import get_default_inner_names
from optuna_nrga.svm import (
    FitCache,
    clone_accelerated,
    convert_to_sklearn_svms,
    has_svm,
    is_thread_safe,
)

_Candidates = dict[int, dict[str, Any]]  # Parameters by their row index in `cv_results_`.
_CandidateResult = tuple[list[Any], float]  # The scores of each split, and the seconds per split.


class _FitArguments(NamedTuple):
    X: Any
    y: Any
    params: dict[str, Any]


class _SharedCacheBackend(ThreadingBackend):  # type: ignore[misc]
    """Runs the fits of a search in threads, which can share one fit cache, unlike processes.

    A fit is warm-started from the previous fits on its fold. It waits for them, so that the results
    are deterministic.
    """

    def __init__(self, search: Any) -> None:
        super().__init__()
        self._search = search
        self._context = contextvars.copy_context()
        self._completion_events: list[threading.Event] = []

    def submit(self, func: Callable[[], Any], callback: Any = None) -> Any:
        events = self._completion_events
        split_count = self._search.n_splits_
        # scikit-learn submits all folds of a candidate in a row.
        previous_fit_done = events[-split_count] if len(events) >= split_count else None
        fit_done = threading.Event()
        events.append(fit_done)

        def run_fit() -> Any:
            try:
                if previous_fit_done:
                    previous_fit_done.wait()
                return self._context.copy().run(func)
            finally:
                fit_done.set()

        return super().submit(run_fit, callback)


def _find_varied_names(candidates: list[dict[str, Any]]) -> list[str]:
    """Return the parameters that take more than one value among the candidates."""
    names = {name for params in candidates for name in params}
    return [name for name in names if len({repr(params.get(name)) for params in candidates}) > 1]


def _sort_candidates(candidates: list[dict[str, Any]]) -> _Candidates:
    """Group the candidates that share a kernel matrix, and sort each group by increasing C."""
    group_indices: dict[str, int] = {}

    def get_sort_key(index: int) -> tuple[int, list[float]]:
        params = candidates[index]
        inner_names = sorted(get_default_inner_names(params) & params.keys(), reverse=True)
        outer_params = {name: value for name, value in params.items() if name not in inner_names}
        group_index = group_indices.setdefault(repr(outer_params), len(group_indices))
        inner_values = [params[name] for name in inner_names if isinstance(params[name], Real)]
        return group_index, inner_values

    return {index: candidates[index] for index in sorted(range(len(candidates)), key=get_sort_key)}


def _score_candidate(
    validation: CrossValidation, params: dict[str, Any], metrics: dict[str, Any] | None
) -> _CandidateResult | None:
    """Score `params` on all folds. Return `None` if a score is imprecise or not finite."""
    validation.model.check_params(params)
    outer_params = {name: params[name] for name in params.keys() - get_default_inner_names(params)}
    start_time = time.monotonic()
    warm_starts = validation.warm_starts.get_thread_session(outer_params)
    fold_scores = validation.score_candidate(params, range(validation.n_folds), warm_starts)
    rows = [
        [score.value, *score.secondary_scores.values()] for score in fold_scores
    ]  # A column per metric.
    if not (all(score.is_precise for score in fold_scores) and np.isfinite(rows).all()):
        return None
    split_scores = [dict(zip(metrics, row, strict=True)) if metrics else row[0] for row in rows]
    return split_scores, (time.monotonic() - start_time) / len(fold_scores)


class _AcceleratedSearchMixin(PlannedSearch):
    def fit(self: Any, X: Any, y: Any = None, **params: Any) -> Any:
        """Run scikit-learn's search. `best_estimator_` consists of scikit-learn's own classes."""
        original_estimator = self.estimator
        search_params = self.get_params(deep=False)
        estimator_and_space = [
            original_estimator,
            search_params.get("param_grid"),
            search_params.get("param_distributions"),
        ]
        if not has_svm(estimator_and_space):
            return super().fit(X, y, **params)  # type: ignore[misc]

        self.estimator = clone_accelerated(original_estimator)
        self._fit_arguments = _FitArguments(X, y, params)
        try:
            with (
                preserve_warning_filters(),
                FitCache().activate(),
                use_default_backend(_SharedCacheBackend(self))
                if is_thread_safe(estimator_and_space)
                else nullcontext(),
            ):
                super().fit(X, y, **params)  # type: ignore[misc]
        finally:
            self.estimator = original_estimator
            del self._fit_arguments
        convert_to_sklearn_svms([getattr(self, "best_estimator_", None), self.scorer_])
        return self

    def _make_plan(self: Any, candidates: list[dict[str, Any]]) -> SearchPlan:
        """Score candidates directly where possible, and order the others for cache reuse."""
        if not has_svm([self.estimator, candidates]):
            return SearchPlan(dict(enumerate(candidates)), {})
        with suppress(TypeError, ValueError):  # scikit-learn reports an invalid estimator.
            EstimatorInfo(self.estimator).warn_if_ignored(_find_varied_names(candidates))
        if self._has_callbacks():  # scikit-learn numbers their tasks by candidate index.
            return SearchPlan(dict(enumerate(map(clone_accelerated, candidates))), {})

        sorted_candidates = _sort_candidates(candidates)
        results, cv = self._score_directly(sorted_candidates)
        if results:  # scikit-learn raises an error unless it fits one candidate successfully.
            del results[next(iter(results))]
        remaining_candidates = {
            index: clone_accelerated(params)
            for index, params in sorted_candidates.items()
            if index not in results
        }
        return SearchPlan(remaining_candidates, results, cv)

    def _can_score_directly(self: Any) -> bool:
        """Return whether the search uses no option that only scikit-learn's loop implements."""
        if self.verbose or self.return_train_score or isinstance(self.cv, Iterator):
            return False
        if self._fit_arguments.params.keys() - {"groups"}:
            return False
        backend, _ = get_active_backend()
        return isinstance(backend, _SharedCacheBackend)

    def _score_directly(
        self: Any, candidates: _Candidates
    ) -> tuple[dict[int, _CandidateResult], Any]:
        """Score SVM pipelines with `CrossValidation`, which skips the input checks of each fit.

        A candidate that fails is omitted, so that scikit-learn fits it and handles the failure.

        Returns:
            The results by candidate index, and a splitter that repeats the splits that were used.
        """
        if not self._can_score_directly():
            return {}, None
        estimator = convert_to_sklearn_svms(clone(self.estimator))
        if not is_svm_pipeline(estimator):
            return {}, None

        X, y, fit_params = self._fit_arguments
        model = EstimatorInfo(estimator)
        metrics = get_named_metrics(self.scoring)
        splitter = model_selection.check_cv(self.cv, y, classifier=model.is_classifier)
        cv = model_selection.check_cv(list(splitter.split(X, y, fit_params.get("groups"))))
        has_one_kernel = all(
            model.prefix + "kernel" not in params for params in candidates.values()
        )
        results = {}
        with suppress(TypeError, ValueError, MemoryError):
            validation = CrossValidation(
                model, Dataset(X, y, model, cv), scoring=self.scoring, has_one_kernel=has_one_kernel
            )
            if not validation.supports_kernel_folds:
                return {}, cv
            for index, params in candidates.items():
                with suppress(ValueError):
                    if result := _score_candidate(validation, params, metrics):
                        results[index] = result
        return results, cv


class GridSearchCV(_AcceleratedSearchMixin, model_selection.GridSearchCV):  # type: ignore[misc]
    """scikit-learn's `GridSearchCV`, with the same arguments and results, but faster for SVMs.

    Example:
        >>> from sklearn.datasets import load_iris
        >>> from optuna_nrga import SVC, GridSearchCV
        >>> search = GridSearchCV(SVC(), {"C": [0.01, 1], "gamma": [0.1, 100]})
        >>> search.fit(*load_iris(return_X_y=True)).best_params_
        {'C': 1, 'gamma': 0.1}
    """

    __module__ = "optuna_nrga"  # Pickles name the class by its public path.


class RandomizedSearchCV(_AcceleratedSearchMixin, model_selection.RandomizedSearchCV):  # type: ignore[misc]
    """scikit-learn's `RandomizedSearchCV`, with the same arguments and results, but faster."""

    __module__ = "optuna_nrga"  # Pickles name the class by its public path.
