import itertools
import pickle
import re
import subprocess
import sys
import time
import warnings

import numpy as np
import optuna
import pandas as pd
import pytest
from optuna.distributions import CategoricalDistribution, FloatDistribution
from optuna.trial import TrialState
from scipy import sparse
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_iris, make_blobs, make_classification
from sklearn.exceptions import ConvergenceWarning
from sklearn.impute import SimpleImputer
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV, cross_val_score, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.svm import SVC, SVR
from sklearn.utils.estimator_checks import parametrize_with_checks

from optuna_nrga import NRGASampler, NRGASearchCV, inner_study
from optuna_nrga.svm.solver import _compiled as solver


def make_search(estimator, space=None, **options):
    options = {"n_trials": 3, "n_inner_trials": 3, "random_state": 0} | options
    return NRGASearchCV(estimator, space, **options)


def make_log_range(low, high):
    return FloatDistribution(low, high, log=True)


@pytest.mark.filterwarnings("ignore")
@parametrize_with_checks([make_search(SVC(), cv=2), make_search(SVR(), cv=2)])
def test_sklearn_estimator_checks_pass(estimator, check):
    check(estimator)


def test_cv_results_match_sklearn_keys_and_values(multiclass):
    search = make_search(make_pipeline(StandardScaler(), SVC()), racing=False).fit(*multiclass)
    grid = [
        {name: [value] for name, value in params.items()} for params in search.cv_results_["params"]
    ]
    reference = GridSearchCV(search.estimator, grid, cv=search.cv_).fit(*multiclass)
    assert set(reference.cv_results_) <= set(search.cv_results_)
    results = pd.DataFrame(search.cv_results_)
    assert len(results) == 9
    assert results.mean_test_score.tolist() == pytest.approx(
        reference.cv_results_["mean_test_score"], abs=0.005
    )
    best_row = results.loc[search.best_index_]
    assert (best_row.rank_test_score, best_row.params) == (1, search.best_params_)
    assert best_row.mean_test_score == search.best_score_ == search.study_.best_value
    assert len(inner_study(search.study_, int(best_row.trial)).trials) == 3


def test_predictions_match_the_refitted_estimator(multiclass):
    X, y = multiclass
    # One-versus-rest values count votes, so they jump by 1 where a pair's value is near zero.
    svm = SVC(decision_function_shape="ovo")
    search = make_search(svm, scoring="balanced_accuracy").fit(X, y)
    reference = clone(svm).set_params(**search.best_params_).fit(X, y)
    assert search.best_estimator_.get_params() == reference.get_params()
    # The search predicts with the accelerated solver, whose kernel values are float32.
    estimator_decisions = search.best_estimator_.decision_function(X)
    assert search.decision_function(X) == pytest.approx(estimator_decisions, abs=3e-5)
    assert search.decision_function(X) == pytest.approx(reference.decision_function(X), abs=0.005)
    recalls = [np.mean(reference.predict(X[y == label]) == label) for label in range(4)]
    assert search.score(X, y) == pytest.approx(np.mean(recalls))
    assert not hasattr(make_search(SVC(), refit=False).fit(X, y), "predict")


def test_best_estimator_unpickles_without_this_package(binary):
    model = make_search(make_pipeline(StandardScaler(), SVC())).fit(*binary).best_estimator_
    program = "import pickle, sys; sys.modules['optuna_nrga'] = None; pickle.load(sys.stdin.buffer)"
    subprocess.run([sys.executable, "-c", program], input=pickle.dumps(model), check=True)


def test_pickle_contains_the_study_without_its_storage(binary, sqlite_url, tmp_path):
    search = make_search(SVC(), storage=sqlite_url).fit(*binary)
    payload = pickle.dumps(search)
    (tmp_path / "studies.db").unlink()
    loaded = pickle.loads(payload)
    assert np.array_equal(loaded.predict(binary[0]), search.predict(binary[0]))
    assert len(inner_study(loaded.study_, 2).trials) == 3


@pytest.mark.parametrize("n_jobs", [1, 2])
def test_search_works_inside_cross_val_score(binary, n_jobs):
    assert cross_val_score(make_search(SVC()), *binary, cv=2, n_jobs=n_jobs).min() > 0.65


def test_search_without_outer_parameters_has_one_trial(binary):
    X, y = binary
    assert len(NRGASearchCV(SVC(kernel="linear")).fit(X, y).study_.trials) == 1
    search = NRGASearchCV(SVC(kernel="precomputed"), random_state=0)
    assert len(search.fit(rbf_kernel(X), y).study_.trials) == 1
    assert cross_val_score(search, rbf_kernel(X), y, cv=2).min() > 0.7


def test_search_selects_a_nonlinear_kernel_for_nonlinear_data():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 2))
    space = {"kernel": CategoricalDistribution(["linear", "poly", "rbf", "sigmoid"])}
    search = make_search(SVC(), space, n_trials=12).fit(X, (X**2).sum(axis=1) > 1.4)
    assert search.best_params_["kernel"] in ("poly", "rbf")
    assert search.best_score_ > 0.93
    results = search.cv_results_
    assert np.array_equal(~results["param_degree"].mask, results["param_kernel"] == "poly")


def test_missing_values_and_int64_sparse_indices_are_supported(binary):
    X, y = binary
    table = pd.DataFrame({"a": np.where(X[:, 1] > 2, np.nan, X[:, 0]), "b": np.where(y, "p", "q")})
    columns = make_column_transformer((SimpleImputer(), ["a"]), (OneHotEncoder(), ["b"]))
    search = make_search(make_pipeline(columns, SVC())).fit(table, y)
    assert (search.score(table, y), list(search.feature_names_in_)) == (1.0, ["a", "b"])
    X_sparse = sparse.csr_array(X)
    X_sparse.indices = X_sparse.indices.astype(np.int64)
    X_sparse.indptr = X_sparse.indptr.astype(np.int64)
    expected = make_search(SVC()).fit(X, y).predict(X)
    assert np.array_equal(make_search(SVC()).fit(X_sparse, y).predict(X_sparse), expected)


def test_sample_weight_is_passed_to_the_refit(binary):
    X, y = binary
    weights = 1.0 + 4 * y
    search = make_search(make_pipeline(StandardScaler(), SVC())).fit(X, y, sample_weight=weights)
    reference = clone(search.best_estimator_).fit(X, y, svc__sample_weight=weights)
    assert search.decision_function(X) == pytest.approx(reference.decision_function(X), abs=0.005)


def test_zero_weight_rows_do_not_affect_predictions(multiclass):
    X, y = multiclass
    weights = (np.arange(len(y)) % 3 > 0) * 1.0
    search = make_search(SVC()).fit(X, y, sample_weight=weights)
    reference = SVC(**search.best_params_).fit(X[weights > 0], y[weights > 0])
    assert np.mean(search.predict(X) == reference.predict(X)) > 0.99
    with pytest.raises(ValueError, match="Class 1 has zero weight"):
        search.fit(X, y, sample_weight=y != 1)


def test_probability_metric_error_suggests_working_calibration(binary):
    with pytest.raises(ValueError, match="CalibratedClassifierCV"):
        make_search(SVC(), scoring="neg_log_loss").fit(*binary)
    search = make_search(SVC(), scoring="roc_auc").fit(*binary)
    model = CalibratedClassifierCV(search.best_estimator_, ensemble=False).fit(*binary)
    assert model.predict_proba(binary[0]).shape == (200, 2)


@pytest.mark.parametrize("estimator", [SVC(), SVC(kernel="linear"), SVC(kernel="poly")], ids=str)
def test_result_is_independent_of_feature_units(estimator, binary):
    X, X_test, y, y_test = train_test_split(*binary, random_state=0)
    original = make_search(estimator, n_trials=8).fit(X, y)
    rescaled = make_search(estimator, n_trials=8).fit(1000 * X, y)
    assert rescaled.best_score_ == pytest.approx(original.best_score_, abs=0.01)
    expected_score = original.score(X_test, y_test)
    assert rescaled.score(1000 * X_test, y_test) == pytest.approx(expected_score, abs=0.03)


@pytest.mark.parametrize("factor", [1e-3, 1e-6, 1e3])
def test_result_is_independent_of_target_units(factor, regression):
    X, X_test, y, y_test = train_test_split(*regression, random_state=0)
    original = NRGASearchCV(SVR(), random_state=0).fit(X, y)
    rescaled = NRGASearchCV(SVR(), random_state=0).fit(X, factor * y)
    assert rescaled.best_score_ == pytest.approx(original.best_score_, abs=0.005)
    expected_score = original.score(X_test, y_test)
    assert rescaled.score(X_test, factor * y_test) == pytest.approx(expected_score, abs=0.01)


@pytest.mark.parametrize("seed", range(3))
def test_tie_selects_the_first_candidate(seed):
    X, y = make_blobs(60, centers=[[0, 0], [9, 9]], random_state=0)
    values = {"gamma": [0.04, 0.01, 0.02], "C": [8.0, 2.0, 4.0]}
    space = {name: CategoricalDistribution(choices) for name, choices in values.items()}
    search = NRGASearchCV(SVC(), space, racing=False, random_state=seed).fit(X, y)
    assert search.cv_results_["mean_test_score"].tolist() == [1.0] * 9
    assert search.cv_results_["rank_test_score"].tolist() == [1] * 9
    assert (search.best_index_, search.best_params_) == (0, search.study_.best_params)


def test_improving_score_at_a_bound_warns_with_a_wider_range():
    space = {"gamma": make_log_range(0.01, 1), "C": make_log_range(1e-4, 0.1)}
    X, y = make_classification(300, 6, weights=[0.6], random_state=0)
    with pytest.warns(UserWarning, match="best C is at a bound.*" + re.escape("Try [0.0001, 10]")):
        NRGASearchCV(SVC(), space, random_state=0).fit(X, y)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(3))
def test_no_warning_is_issued_on_a_plateau(seed):
    NRGASearchCV(SVC(), random_state=seed).fit(*make_blobs(60, centers=2, random_state=1))
    NRGASearchCV(SVC(), random_state=seed).fit(*load_iris(return_X_y=True))


@pytest.fixture
def unscaled_data(binary):
    return binary[0] + [100_000, 0, 0, 0, 0, 0], binary[1]


def test_no_converged_fit_raises_error_with_scaling_advice(unscaled_data):
    space = {"gamma": make_log_range(0.1, 1), "C": make_log_range(2**15, 2**15)}
    with (
        warnings.catch_warnings(action="ignore"),
        pytest.raises(ValueError, match=r"No fit converged\. Scale the features"),
    ):
        make_search(SVC(kernel="poly"), space).fit(*unscaled_data)


def test_unconverged_candidates_rank_last_and_warn_once(unscaled_data):
    space = {"kernel": CategoricalDistribution(["poly", "rbf"]), "gamma": make_log_range(0.01, 1)}
    with pytest.warns(ConvergenceWarning, match="Scale the features") as caught:
        search = make_search(SVC(), space, n_trials=6, racing=False).fit(*unscaled_data)
    assert sum(warning.category is ConvergenceWarning for warning in caught) == 1
    converged = search.cv_results_["converged"]
    ranks = search.cv_results_["rank_test_score"]
    assert ranks[converged].max() < ranks[~converged].min()
    assert search.best_params_["kernel"] == "rbf"


def test_timeout_interrupts_an_inner_study(binary):
    search = make_search(SVC(), n_inner_trials=10**7, timeout=1.0).fit(*binary)
    assert [trial.state for trial in search.study_.trials] == [TrialState.COMPLETE]
    assert search.best_score_ > 0.7


def test_timeout_interrupts_the_solver(monkeypatch):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(3000, 4)), rng.integers(2, size=3000)
    call_counter = itertools.count()
    original_run_smo = solver.run_smo

    def expire_deadline_on_second_call(*args):
        if next(call_counter):
            monkeypatch.setattr(time, "monotonic", lambda: np.inf)
        return original_run_smo(*args)

    monkeypatch.setattr(solver, "run_smo", expire_deadline_on_second_call)
    with pytest.raises(TimeoutError, match="No candidate was scored within timeout=1000"):
        make_search(SVC(), {"gamma": 2.0, "C": 1e5}, timeout=1000, n_jobs=1).fit(X, y)
    assert next(call_counter) == 2


def test_timeout_includes_the_setup_time(binary, monkeypatch):
    def expire_deadline(X):
        monkeypatch.setattr(time, "monotonic", lambda: np.inf)
        return X

    with pytest.raises(TimeoutError):
        make_search(make_pipeline(FunctionTransformer(expire_deadline), SVC()), timeout=1000).fit(
            *binary
        )


def test_custom_outer_sampler_is_copied_for_each_fit(binary):
    sampler = optuna.samplers.RandomSampler(0)
    first, second = (make_search(SVC(), sampler=sampler).fit(*binary) for _ in range(2))
    assert isinstance(first.study_.sampler, optuna.samplers.RandomSampler)
    assert first.cv_results_["params"] == second.cv_results_["params"]


@pytest.mark.parametrize("verbose", [0, 1])
def test_progress_is_printed_only_if_verbose(verbose, binary, capsys):
    make_search(SVC(), verbose=verbose).fit(*binary)
    out, err = capsys.readouterr()
    assert out == ""
    assert ("3/3" in err and "best score" in err) == bool(verbose)


@pytest.mark.parametrize(
    "invalid_argument",
    [{"n_trials": 0}, {"timeout": -1}, {"refit": "f1"}, {"sampler": "tpe"}],
    ids=str,
)
def test_invalid_argument_is_named_in_error(invalid_argument, binary):
    with pytest.raises(ValueError, match=next(iter(invalid_argument))):
        make_search(SVC(), **invalid_argument).fit(*binary)


def test_timed_out_trial_does_not_count_towards_n_trials(binary, journal_path):
    search = make_search(SVC(kernel="linear"), storage=journal_path, study_name="s")
    search.set_params(n_inner_trials=10**7, timeout=1.0).fit(*binary)
    search.set_params(n_inner_trials=3, timeout=None).fit(*binary).fit(*binary)
    assert len(search.study_.trials) == 1 + search.n_trials


def test_resuming_with_a_different_space_is_rejected(binary, journal_path):
    search = make_search(SVC(), {"C": make_log_range(1, 2)}, storage=journal_path, study_name="s")
    clone(search).fit(*binary)
    search.fit(*binary)
    with pytest.raises(ValueError, match="different space"):
        search.set_params(space={"C": make_log_range(1, 200)}).fit(*binary)


@pytest.mark.parametrize(
    "option",
    [
        {"inner_params": ()},
        {"population_size": 2},
        {"inner_population_size": 30},
        {"n_inner_trials": 2},
        {"crossover_prob": 0.0},
        {"mutation_prob": 0.8},
    ],
)
def test_each_sampler_argument_changes_the_candidates(option, binary):
    def get_candidates(**options):
        search = NRGASearchCV(SVC(), sampler=NRGASampler(seed=0, **options))
        return search.fit(*binary).cv_results_["params"]

    assert get_candidates(**option) != get_candidates()
