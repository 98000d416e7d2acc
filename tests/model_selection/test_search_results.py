"""Inputs on which a search could return a wrong result without an error."""

import copy
import subprocess
import sys

import numpy as np
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.datasets import load_iris, make_circles
from sklearn.feature_selection import SelectKBest
from sklearn.metrics import accuracy_score, make_scorer, mean_absolute_error
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler, scale
from sklearn.svm import SVC, SVR

import optuna_nrga
from optuna_nrga import NRGASampler, NRGASearchCV, SVMObjective
from optuna_nrga.model_selection.fingerprint import compute_digest

FOLDS = KFold(3, shuffle=True, random_state=0)


def make_search(model, space=None, **options):
    return NRGASearchCV(model, space, **{"cv": FOLDS, "random_state": 0} | options)


def get_buffers(X):
    return [X.data, X.indices, X.indptr] if sparse.issparse(X) else [X]


def make_read_only(*inputs):
    """Make `inputs` read-only, and return a function that checks that they are unchanged."""

    def collect_buffers():
        return [array for data in inputs for array in get_buffers(data)]

    original_buffers = copy.deepcopy(collect_buffers())
    for array in collect_buffers():
        array.flags.writeable = False
    return lambda: all(map(np.array_equal, original_buffers, collect_buffers(), strict=True))


def make_unsorted_csr(X):
    rows = sparse.csr_array(X[:, ::-1])[:, np.arange(X.shape[1])[::-1]]
    assert not rows.has_sorted_indices
    return rows


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(32))
def test_best_score_matches_sklearn_and_inputs_are_unchanged(seed):
    rng = np.random.default_rng(seed)
    kernel = ["rbf", "linear", "poly", "sigmoid"][seed % 4]
    is_regression = seed // 4 % 2
    X = rng.normal(size=(rng.integers(90, 200), rng.integers(2, 7)))
    y = np.sin(X[:, 0]) + X[:, 1] + rng.normal(scale=0.3, size=len(X))
    y = y if is_regression else np.digitize(y, [-0.6, 0.6][: rng.integers(1, 3)])
    X[5, 0] = rng.choice([X[5, 0], 60.0])
    X = make_unsorted_csr(X) if rng.random() < 0.4 else X
    weights = rng.choice([0.5, 1.0, 3.0], len(y)) if rng.random() < 0.5 else np.ones(len(y))
    is_unchanged = make_read_only(X, y, weights)
    model = (SVR if is_regression else SVC)(kernel=kernel, tol=1e-4)
    scoring = "neg_median_absolute_error" if is_regression else "accuracy"
    search = make_search(model, {"C": [0.1, 1, 10]}, n_trials=4, scoring=scoring)
    search.fit(X, y, sample_weight=weights).predict(X)
    assert is_unchanged()
    X = X.toarray() if sparse.issparse(X) else X
    scores = []
    for train, test in FOLDS.split(X):
        fitted = clone(search.best_estimator_).fit(X[train], y[train], weights[train])
        scores.append(search.scorer_(fitted, X[test], y[test], sample_weight=weights[test]))
    assert search.best_score_ == pytest.approx(np.mean(scores), abs=1e-3)


@pytest.mark.parametrize("convert_input", [np.array, make_unsorted_csr])
def test_no_entry_point_modifies_its_input(convert_input, binary):
    X, y = convert_input(binary[0]), binary[1]
    is_unchanged = make_read_only(X, y)
    in_place_pipeline = make_pipeline(StandardScaler(with_mean=False, copy=False), SVC())
    for model in (optuna_nrga.SVC(), optuna_nrga.SVR(), make_search(SVC(), n_trials=1)):
        model.fit(X, y).predict(X)
    make_search(in_place_pipeline, n_trials=1).fit(X, y)
    optuna_nrga.GridSearchCV(SVC(), {"C": [1]}).fit(X, y)
    optuna_nrga.compare_samplers(X, y, samplers=["NRGA"], seeds=1, n_evaluations=2)
    assert is_unchanged()


def test_unsorted_int64_sparse_input_is_unchanged(binary):
    X = make_unsorted_csr(binary[0])
    X.indices = X.indices.astype(np.int64)
    X.indptr = X.indptr.astype(np.int64)
    make_search(SVC(), n_trials=1).fit(X, binary[1]).predict(X)
    assert np.array_equal(X.toarray(), binary[0])


def test_zero_weights_work_with_a_precomputed_kernel():
    X, y = load_iris(return_X_y=True)
    weights = (np.arange(150) % 4 > 0) * 1.0
    search = make_search(SVC(kernel="precomputed")).fit(rbf_kernel(X), y, sample_weight=weights)
    assert search.score(rbf_kernel(X), y) > 0.95


@pytest.mark.parametrize("kernel", ["rbf", "linear", "poly"])
def test_outliers_do_not_shift_the_default_ranges(kernel, regression):
    def compute_log_bounds(X, y):
        space = SVMObjective(X, y, estimator=SVR(kernel=kernel)).space
        distributions = space.get_kernel_distributions(kernel).values()
        return np.log2([[distribution.low, distribution.high] for distribution in distributions])

    X, y = regression
    clean_bounds = compute_log_bounds(X, y)
    X[100, 1] = 1e6
    y[101] = 1e9
    assert np.abs(compute_log_bounds(X, y) - clean_bounds).max() < 1.1


def test_linear_kernel_range_of_C_covers_narrow_features():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 4)) * [300, 1, 1, 1]
    assert make_search(SVC(kernel="linear")).fit(X, X[:, 1] > 0).best_score_ > 0.95


@pytest.mark.filterwarnings("error")
def test_gamma_range_follows_the_preprocessing():
    X, y = make_circles(300, noise=0.08, factor=0.6, random_state=0)
    X = np.c_[3 * scale(X), np.random.default_rng(0).normal(size=(300, 2000))]
    model = make_pipeline(SelectKBest(lambda X, y: X.var(axis=0)), StandardScaler(), SVC())
    assert make_search(model, {"selectkbest__k": [2, 1900, 2000]}).fit(X, y).best_score_ > 0.97


def test_n_trials_applies_without_outer_parameters(regression):
    short_search = make_search(SVR(kernel="linear"), n_trials=2).fit(*regression)
    long_search = make_search(SVR(kernel="linear"), n_trials=6).fit(*regression)
    assert len(short_search.study_.trials) == 2
    assert len(long_search.study_.trials) == 6
    assert len(set(long_search.cv_results_["param_epsilon"])) > 1


@pytest.mark.parametrize("interruption", ["killed", "failed"])
def test_categorical_value_of_an_interrupted_trial_is_retried(interruption, journal_path):
    X, y = make_circles(120, noise=0.05, factor=0.4, random_state=0)
    space = {"gamma": [1e-9, 1e-8, 1.0]}
    storage_options = {"storage": journal_path, "study_name": "s"}
    study = (
        make_search(SVC(gamma=1e-9), space, n_trials=1, random_state=1, **storage_options)
        .fit(X, y)
        .study_
    )
    assert study.best_value < 0.9
    study.enqueue_trial({"gamma": 1.0})
    trial = study.ask({"gamma": study.trials[0].distributions["gamma"]})
    if interruption == "failed":
        study.tell(trial, float("nan"))
    assert make_search(SVC(gamma=1e-9), space, **storage_options).fit(X, y).best_score_ == 1


@pytest.mark.parametrize(
    "overrides",
    [{"n_inner_trials": 4}, {"sampler": NRGASampler(population_size=9)}, {"racing": False}],
)
def test_finished_study_rejects_different_search_settings(overrides, binary, journal_path):
    search = make_search(SVC(), n_trials=2, storage=journal_path, study_name="s").fit(*binary)
    with pytest.raises(ValueError, match=f"another {next(iter(overrides))}"):
        search.set_params(**overrides).fit(*binary)


def test_scorer_without_sample_weight_is_supported(binary):
    scoring = make_scorer(lambda y_true, y_pred: accuracy_score(y_true, y_pred))
    search = make_search(SVC(), n_trials=2, scoring=scoring, n_jobs=np.int64(2))
    search.fit(*binary, sample_weight=np.ones(200))
    expected = cross_val_score(search.best_estimator_, *binary, cv=FOLDS).mean()
    assert search.best_score_ == pytest.approx(expected)


def make_multiplier(factor):
    return lambda X: X * factor


def test_digest_depends_on_user_code():
    distinct_objects = [
        FunctionTransformer(lambda X: X + 0),
        FunctionTransformer(lambda X: X * 0),
        FunctionTransformer(make_multiplier(np.ones(3))),
        FunctionTransformer(make_multiplier(np.zeros(3))),
        FunctionTransformer(make_multiplier([1])),
        make_scorer(mean_absolute_error),
        make_scorer(mean_absolute_error, greater_is_better=False),
    ]
    assert len(set(map(compute_digest, distinct_objects))) == len(distinct_objects)
    assert compute_digest(make_multiplier(np.ones(3))) == compute_digest(
        make_multiplier(np.ones(3))
    )


def test_study_rejects_a_changed_function_in_a_new_process(tmp_path):
    def run_script(body):
        (tmp_path / "script.py").write_text(
            "from sklearn import datasets, pipeline, preprocessing, svm\n"
            "from optuna_nrga import NRGASearchCV\n"
            f"def helper(X):\n    return {body}\n"
            "step = preprocessing.FunctionTransformer(lambda X: helper(X))\n"
            "model = pipeline.make_pipeline(step, svm.SVC())\n"
            "search = NRGASearchCV(model, n_trials=1, storage='s.log', study_name='s')\n"
            "search.fit(*datasets.load_iris(return_X_y=True))\n"
        )
        return subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True)

    assert run_script("X + 0").returncode == run_script("X + 0  # The same.").returncode == 0
    assert b"different estimator" in run_script("X * 0").stderr
