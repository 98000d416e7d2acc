"""Ill-conditioned problems, against scikit-learn."""

import differential
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import model_selection, svm
from sklearn.datasets import load_diabetes, load_wine, make_classification
from sklearn.metrics import roc_auc_score
from sklearn.metrics.pairwise import sigmoid_kernel
from sklearn.preprocessing import scale

from optuna_nrga import SVC, SVR, GridSearchCV, NRGASearchCV, SVMObjective

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("first_seed", range(0, 240, 40))
def test_random_problems_agree_with_libsvm(first_seed):
    seeds = range(first_seed, first_seed + 40)
    outcomes = {seed: differential.run_case(seed) for seed in seeds}
    assert {seed: text for seed, text in outcomes.items() if text.startswith("WRONG")} == {}
    assert list(outcomes.values()).count("agrees") >= 25


@pytest.mark.parametrize("positive_fraction", [0.5, 0.2])
def test_predictions_match_sklearn_when_feature_offset_makes_decisions_tiny(positive_fraction):
    rng = np.random.default_rng(1)
    y = np.arange(1000) % 10 < 10 * positive_fraction
    X = np.c_[rng.normal(size=(1000, 6)) + y[:, None], rng.normal(3e5, 1, 1000)]
    actual, expected = (svm_class().fit(X[:500], y[:500]) for svm_class in (SVC, svm.SVC))
    assert_array_equal(actual.predict(X), expected.predict(X))
    assert roc_auc_score(y, actual.decision_function(X)) > 0.8


def test_linear_kernel_is_precise_with_large_feature_offset(binary):
    X, y = binary
    centred_model, shifted_model = (
        SVC(kernel="linear", tol=1e-6).fit(X + shift, y) for shift in (0, 2000)
    )
    assert_allclose(
        shifted_model.decision_function(X + 2000), centred_model.decision_function(X), atol=1e-4
    )
    assert_allclose(
        shifted_model.decision_function(X),
        X @ shifted_model.coef_[0] + shifted_model.intercept_,
        atol=1e-4,
    )


def test_fit_falls_back_to_libsvm_when_float32_error_bound_fails(binary):
    actual, expected = (svm_class(C=1e7, gamma=1e-5).fit(*binary) for svm_class in (SVC, svm.SVC))
    assert_array_equal(actual.dual_coef_, expected.dual_coef_)


@pytest.mark.parametrize("outlier", [1e6, -9.97e36])
def test_outlier_value_does_not_affect_precision_of_other_rows(outlier, multiclass):
    X, y = multiclass
    X[7, 1] = outlier
    actual, expected = (svm_class(gamma=0.1, tol=1e-6).fit(X, y) for svm_class in (SVC, svm.SVC))
    assert_allclose(actual.decision_function(X), expected.decision_function(X), atol=1e-4)
    assert NRGASearchCV(svm.SVC(), random_state=0).fit(X, y).best_score_ > 0.7


def test_overflowing_features_raise_value_error():
    X = np.random.default_rng(0).uniform(size=(12, 2)) * 1.7e308
    with pytest.raises(ValueError, match="not finite"):
        SVC().fit(X, np.arange(12) % 2)


def test_polynomial_search_scores_well_with_outlier_value():
    X, y = load_wine(return_X_y=True)
    X = scale(X)
    X[20, 2] = 3e4
    search = NRGASearchCV(svm.SVC(kernel="poly", coef0=1), random_state=0).fit(X, y)
    assert min(search.best_score_, search.score(X, y)) > 0.95


@pytest.mark.parametrize("n_features", [4, 100])
def test_prediction_is_independent_of_batch_size(n_features):
    X, y = make_classification(600, n_features, random_state=0)
    model = SVR(C=30).fit(X, y)
    assert_allclose([model.predict(row[None])[0] for row in X[:50]], model.predict(X)[:50], 1e-10)


def test_libsvm_fallback_ignores_zero_weight_rows_of_precomputed_kernel(binary):
    X, y = binary
    has_weight = np.arange(200) % 3 > 0
    gram = sigmoid_kernel(X, gamma=0.1)
    actual = SVC(kernel="precomputed").fit(gram, y, 1.0 * has_weight)
    expected = svm.SVC(kernel="precomputed").fit(
        gram[np.ix_(has_weight, has_weight)], y[has_weight]
    )
    assert_allclose(actual.decision_function(gram), expected.decision_function(gram[:, has_weight]))


@pytest.mark.parametrize("target_scale", [1e-3, 1.0, 1e3])
def test_warm_start_matches_cold_start_without_support_vectors(target_scale):
    X, y = load_diabetes(return_X_y=True)
    grid = {"epsilon": target_scale * np.array([5, 40, 400])}
    model = svm.SVR(C=1000 * target_scale, tol=target_scale / 1e3)
    actual, expected = (
        search_class(model, grid).fit(scale(X), target_scale * y).cv_results_["mean_test_score"]
        for search_class in (GridSearchCV, model_selection.GridSearchCV)
    )
    assert_allclose(actual, expected, atol=1e-3)
    objective = SVMObjective(scale(X), target_scale * y, estimator=model, cv=5)
    fold_means = [objective.fold_scores({"epsilon": epsilon}).mean() for epsilon in grid["epsilon"]]
    assert_allclose(fold_means, expected, atol=1e-3)


@pytest.mark.parametrize("first_seed", [0, 60, 120, 740])
@pytest.mark.slow
def test_random_nu_problems_agree_with_libsvm(first_seed):
    seeds = range(first_seed, first_seed + 60)
    outcomes = {seed: differential.run_case(seed, has_nu=True) for seed in seeds}
    assert {seed: text for seed, text in outcomes.items() if text.startswith("WRONG")} == {}
    assert list(outcomes.values()).count("agrees") >= 35
