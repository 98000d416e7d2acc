"""Memory limits: their detection, and the peak memory of fits and searches."""

import tracemalloc

import numpy as np
import pytest
from joblib import Parallel, delayed
from sklearn.base import clone
from sklearn.datasets import make_classification
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, SVR

import optuna_nrga
from optuna_nrga import NRGASearchCV, SVMObjective
from optuna_nrga._utils.memory import get_available_bytes, get_default_memory_limit


def measure_peak_bytes(function, *args):
    """Return the result of a call, and its peak of traced memory."""
    tracemalloc.start()
    try:
        result = function(*args)
        _, peak_bytes = tracemalloc.get_traced_memory()
        return result, peak_bytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("membership", "directory", "limit_file", "usage_file", "reclaimable_key"),
    [
        ("0::/job/step", "job", "memory.max", "memory.current", "inactive_file"),
        ("0::/", "", "memory.max", "memory.current", "inactive_file"),
        ("0::/", "", "memory.high", "memory.current", "active_file"),
        (
            "4:memory:/docker/abc",
            "memory",
            "memory.limit_in_bytes",
            "memory.usage_in_bytes",
            "total_inactive_file",
        ),
    ],
)
def test_available_bytes_are_cgroup_limit_minus_unreclaimable_usage(
    tmp_path, membership, directory, limit_file, usage_file, reclaimable_key
):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(f"3:cpu:/\n{membership}\n")
    cgroup_directory = tmp_path / "sys/fs/cgroup" / directory
    cgroup_directory.mkdir(parents=True)
    (cgroup_directory / limit_file).write_text("1000\n")
    (cgroup_directory / usage_file).write_text("700\n")
    (cgroup_directory / "memory.stat").write_text(f"anon 600\n{reclaimable_key} 100\n")
    assert get_available_bytes(tmp_path) == 400
    (cgroup_directory / limit_file).write_text("max\n")
    assert get_available_bytes(tmp_path) > 10**6


def test_default_limit_is_divided_among_worker_processes():
    fractions = Parallel(4)(
        delayed(lambda: get_default_memory_limit() / get_available_bytes())() for _ in range(4)
    )
    assert max(fractions) < 0.13


def test_insufficient_memory_limit_raises_with_required_bytes(binary):
    with pytest.raises(MemoryError, match=r"at least [\d,]+ bytes.*memory_limit is 1,000"):
        SVMObjective(*binary, memory_limit=1000)


@pytest.mark.parametrize("n_features", [6, 80], ids=["on_the_fly", "row_cache"])
def test_memory_limit_bounds_peak_memory_and_preserves_scores(n_features):
    X, y = make_classification(12_000, n_features, class_sep=0.7, random_state=0)
    params = {"gamma": 1.2 / n_features, "C": 0.1}
    max_bytes = 4 * len(y) ** 2 // 8
    expected = SVMObjective(X, y, cv=2).fold_scores(params)
    objective = SVMObjective(X, y, cv=2, memory_limit=max_bytes, n_jobs=1)
    objective.validation.clear()
    scores, scoring_peak = measure_peak_bytes(objective.fold_scores, params)
    np.testing.assert_allclose(scores, expected, atol=1e-3)
    assert scoring_peak < 1.1 * max_bytes
    objective.validation.clear()
    _, refit_peak = measure_peak_bytes(objective.validation.refit, params)
    assert refit_peak < 1.1 * max_bytes


@pytest.mark.slow
def test_search_with_many_classes_stays_within_memory_limit():
    y = np.arange(900) % 150
    X = np.random.default_rng(0).normal(size=(900, 8)) + y[:, None] % 7
    search = NRGASearchCV(
        SVC(), n_trials=1, n_inner_trials=3, memory_limit=50_000_000, random_state=0
    )
    _, peak_bytes = measure_peak_bytes(search.fit, X, y)
    assert peak_bytes < 50_000_000


@pytest.mark.parametrize(
    "estimator",
    [SVC(), SVR(tol=1e-6), make_pipeline(StandardScaler(), SVC(class_weight="balanced"))],
)
def test_scores_with_on_the_fly_kernel_match_sklearn(estimator):
    X, y = make_classification(900, 5, n_informative=3, n_classes=3, random_state=0)
    X[:40] += 1e4  # Unless gamma is small, this is too far for float32 and needs the row cache.
    prefix = "svc__" if isinstance(estimator, Pipeline) else ""
    objective = SVMObjective(X, y, estimator=estimator, cv=3, memory_limit=2_000_000)
    for gamma in (0.01, 3.0, 0.02):
        for C in (1.0, 20.0):
            params = {prefix + "gamma": gamma, prefix + "C": C}
            expected = cross_val_score(clone(estimator).set_params(**params), X, y, cv=3)
            np.testing.assert_allclose(objective.fold_scores(params), expected, atol=4e-3)


def test_explicit_cache_size_bounds_peak_memory_of_fit_and_search():
    X, y = make_classification(6000, 80, flip_y=0.2, random_state=0)
    _, fit_peak = measure_peak_bytes(optuna_nrga.SVC(cache_size=10).fit, X, y)
    assert fit_peak < 60_000_000
    search = NRGASearchCV(SVC(cache_size=10), {"C": 1, "gamma": 0.01}, cv=2, n_jobs=1)
    _, search_peak = measure_peak_bytes(search.fit, X, y)
    _, unlimited_peak = measure_peak_bytes(optuna_nrga.SVC().fit, X, y)
    assert search_peak < 80_000_000 < unlimited_peak
