"""Fits in which no dual variable is free, so that an interval of intercepts is optimal."""

import numpy as np
import pytest
from sklearn import model_selection, svm
from sklearn.base import clone
from sklearn.datasets import load_wine
from sklearn.multiclass import OneVsRestClassifier

import optuna_nrga
from optuna_nrga import NRGASearchCV, SVMObjective


def make_high_dimensional_data(seed):
    rng = np.random.default_rng(seed)
    y = (rng.random(100) < 0.3).astype(int)
    return rng.normal(size=(100, 150)) + 0.25 * y[:, None] * (np.arange(150) < 80), y


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("SVC", {"C": 0.07, "class_weight": "balanced"}),
        ("SVC", {"C": 0.07}),
        ("NuSVR", {"C": 0.01, "nu": 0.14}),
        ("SVR", {"C": 0.001}),
    ],
)
def test_intercept_equals_that_of_scikit_learn(seed, name, params):
    X, y = make_high_dimensional_data(seed)
    y = X[:, 0] if name.endswith("R") else y
    actual, expected = (getattr(module, name)(**params).fit(X, y) for module in (optuna_nrga, svm))
    np.testing.assert_allclose(actual.intercept_, expected.intercept_, atol=2e-3)


def test_grid_and_fold_scores_equal_those_of_scikit_learn():
    X, y = load_wine(return_X_y=True)
    model = svm.SVC(class_weight="balanced")
    grid = {"C": [0.01, 0.03, 0.1]}
    actual, expected = (
        module.GridSearchCV(model, grid).fit(X, y).cv_results_["mean_test_score"]
        for module in (optuna_nrga, model_selection)
    )
    np.testing.assert_allclose(actual, expected)
    objective = SVMObjective(X, y, estimator=model, cv=5)
    np.testing.assert_allclose(
        [objective.fold_scores({"C": C}).mean() for C in grid["C"]], expected
    )


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("wrap_estimator", [clone, OneVsRestClassifier])
def test_best_params_give_best_score_in_scikit_learn(seed, wrap_estimator):
    X, y = make_high_dimensional_data(seed)
    model = wrap_estimator(svm.SVC(class_weight="balanced"))
    search = NRGASearchCV(model, scoring="balanced_accuracy", n_trials=5, random_state=0).fit(X, y)
    options = {"cv": search.cv_, "scoring": "balanced_accuracy"}
    scores = model_selection.cross_val_score(clone(search.best_estimator_), X, y, **options)
    assert search.best_score_ == pytest.approx(scores.mean())
    assert search.study_.best_trial.constraints["ambiguous_intercept"] == 0


def test_search_of_only_ambiguous_candidates_warns_and_reports_the_score_of_scikit_learn():
    X, y = make_high_dimensional_data(0)
    model = svm.SVC(class_weight="balanced", C=0.01, gamma=0.005)
    with pytest.warns(UserWarning, match="choice among optimal intercepts"):
        search = NRGASearchCV(model, {"C": 0.01, "gamma": 0.005}).fit(X, y)
    expected = model_selection.cross_val_score(model, X, y, cv=search.cv_)
    assert search.best_score_ == pytest.approx(expected.mean())
