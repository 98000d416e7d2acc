"""Unusual targets, estimators and arguments of a search."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import optuna
import pytest
import sklearn
from scipy.stats import loguniform
from sklearn.calibration import CalibratedClassifierCV
from sklearn.decomposition import PCA
from sklearn.ensemble import StackingClassifier
from sklearn.feature_selection import RFE, SelectFromModel, SequentialFeatureSelector
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, cross_val_score, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.svm import SVC, SVR

import optuna_nrga
from optuna_nrga import NRGASearchCV, SVMObjective
from optuna_nrga.model_selection import study_setup
from optuna_nrga.model_selection.fingerprint import compute_digest


def make_search(*args, **options):
    return NRGASearchCV(*args, **{"random_state": 0} | options)


TARGET_FUNCTIONS = {
    "flat": lambda X, noise: 500 * (X.sum(axis=1) - 0.6).clip(0) + 1e-7 * noise,
    "peak": lambda X, noise: 100 * np.exp(-25 * (X**2).sum(axis=1)),
    "tail": lambda X, noise: np.exp(4 * X.sum(axis=1)),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", TARGET_FUNCTIONS)
def test_regression_fits_flat_peaked_and_heavy_tailed_targets(name):
    rng = np.random.default_rng(3)
    X = rng.uniform(-1, 1, (1000, 2))
    y = TARGET_FUNCTIONS[name](X, rng.normal(size=1000))
    assert make_search(SVR()).fit(X[:500], y[:500]).score(X[500:], y[500:]) > 0.98
    user_space = {"C": loguniform(1, 1e4), "epsilon": [0.1]}
    assert make_search(SVR(), user_space).fit(X[:500], y[:500]).best_score_ > 0.97


@pytest.mark.parametrize("is_weighted", [False, True])
def test_routed_groups_do_not_leak_between_folds(is_weighted):
    rng = np.random.default_rng(0)
    patient_ids = np.tile(np.arange(60), 4)
    X = rng.normal(size=(60, 20))[patient_ids]
    y = rng.integers(2, size=60)[patient_ids]
    with sklearn.config_context(enable_metadata_routing=True):
        model = SVC().set_fit_request(sample_weight=True).set_score_request(sample_weight=True)
        params = {"groups": patient_ids}
        if is_weighted:
            params["sample_weight"] = np.ones(240)
        results = cross_validate(
            make_search(model, n_trials=3),
            X,
            y,
            params=params,
            cv=GroupKFold(2),
            return_estimator=True,
        )
    assert max(fitted.best_score_ for fitted in results["estimator"]) < 0.9


@pytest.mark.parametrize("selector_class", [RFE, SelectFromModel, SequentialFeatureSelector])
@pytest.mark.parametrize("is_calibrated", [False, True])
def test_final_svm_is_tuned_if_pipeline_has_several(selector_class, is_calibrated, binary):
    final_step = CalibratedClassifierCV(SVC(), cv=2) if is_calibrated else SVC()
    model = make_pipeline(selector_class(SVC(kernel="linear")), final_step)
    X, y = binary[0][:, :3], binary[1]
    search = make_search(model, n_trials=1, n_inner_trials=2, cv=2).fit(X, y)
    assert [name.split("__")[0] for name in search.best_params_] == [model.steps[-1][0]] * 2
    expected = cross_val_score(search.best_estimator_, X, y, cv=2).mean()
    assert search.best_score_ == pytest.approx(expected, abs=0.011)


def test_svm_inside_stacking_classifier_is_tuned(binary):
    model = StackingClassifier([("svc", SVC()), ("lr", LogisticRegression())], cv=2)
    assert make_search(model, n_trials=1, n_inner_trials=2, cv=2).fit(*binary).score(*binary) > 0.7


def test_C_of_a_preprocessing_step_is_an_outer_parameter(binary):
    model = make_pipeline(SelectFromModel(LogisticRegression()), SVC())
    space = {"selectfrommodel__estimator__C": loguniform(0.01, 1)}
    trials = make_search(model, space, n_trials=10).fit(*binary).study_.trials
    assert len({trial.params["svc__gamma"] for trial in trials}) >= 9


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kernel", ["rbf", "sigmoid"])
def test_fit_that_reaches_max_iter_is_not_converged(kernel, binary):
    with pytest.raises(ValueError, match="No fit converged"):
        make_search(SVC(kernel=kernel, max_iter=5), n_trials=2).fit(*binary)


def test_study_rejects_a_different_frozen_step(binary, journal_path):
    def fit_search(rows):
        model = make_pipeline(FrozenEstimator(PCA(2).fit(rows)), SVC())
        make_search(model, n_trials=1, storage=journal_path, study_name="s").fit(*binary)

    fit_search(binary[0])
    fit_search(binary[0])
    with pytest.raises(ValueError, match="different estimator"):
        fit_search(binary[0][:50])


def test_no_fingerprint_is_computed_without_storage(binary, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(study_setup, "compute_digest")
        study = make_search(SVC(), n_trials=1).fit(*binary).study_
    with pytest.raises(ValueError, match="different ranges"):
        SVMObjective(5 * binary[0], binary[1]).attach(study)
    study.optimize(SVMObjective(*binary), 1)


def test_digest_terminates_on_cycles_and_rejects_unreadable_objects():
    class ColumnSelector:
        columns = (0, 1)

        def __call__(self, X):
            return X[:, self.columns]

    complete_graph = {key: {} for key in range(40)}
    for node in complete_graph.values():
        node.update(complete_graph)
    for value in (FunctionTransformer(ColumnSelector()), complete_graph):
        assert compute_digest(value) == compute_digest(value)
    with pytest.raises(ValueError, match="type generator"):
        compute_digest(row for row in ())


def test_libraries_on_pythonpath_are_not_user_code():
    code = (
        "from sklearn.svm import SVC\n"
        "from optuna_nrga.model_selection.fingerprint import compute_digest\n"
        "print(compute_digest(SVC(C=2)))"
    )
    directories = [str(Path(module.__file__).parents[1]) for module in (sklearn, optuna_nrga)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(directories)}
    output = subprocess.check_output([sys.executable, "-S", "-c", code], env=environment, text=True)
    assert output.strip() == compute_digest(SVC(C=2))


def test_clones_of_a_named_search_use_separate_studies(binary, sqlite_url):
    search = make_search(SVC(), n_trials=2, storage=sqlite_url, study_name="s")
    first_scores = cross_val_score(search, *binary, cv=3, error_score="raise")
    second_scores = cross_val_score(search, *binary, cv=3, error_score="raise")
    assert first_scores.tolist() == second_scores.tolist()
    assert len(optuna.get_all_study_names(sqlite_url)) == 2 * 3
