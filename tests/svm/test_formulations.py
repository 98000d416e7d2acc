"""NuSVC, NuSVR and OneClassSVM, with warm starts, with decomposition, and in searches."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import model_selection, svm
from sklearn.datasets import load_wine, make_classification
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

import optuna_nrga
from optuna_nrga import AutoScaler, NRGASearchCV, SVMObjective, as_sklearn, assess
from optuna_nrga.svm.fit_cache import FitCache
from optuna_nrga.svm.kernels import cache
from optuna_nrga.svm.solver import decomposition

CLASS_NAMES = ["NuSVC", "NuSVR", "OneClassSVM"]


def make_dataset(name, n_rows=300, n_features=4):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_rows, n_features))
    y = X[:, 0] * X[:, 1] + X[:, 2] + 0.3 * rng.normal(size=n_rows)
    if name == "OneClassSVM":
        y = np.where(np.arange(n_rows) % 10, 1, -1)
        X[y < 0] *= 4
    return X, np.digitize(y, np.quantile(y, [0.3, 0.65])) if name == "NuSVC" else y


def compute_decisions(model, X):
    if isinstance(model, svm.NuSVC):
        model.decision_function_shape = "ovo"
    return getattr(model, "decision_function", model.predict)(X)


@pytest.mark.parametrize("uses_decomposition", [False, True])
@pytest.mark.parametrize("n_features", [4, 70])
@pytest.mark.parametrize("name", CLASS_NAMES)
def test_warm_started_fits_in_any_order_match_libsvm(
    name, n_features, uses_decomposition, monkeypatch
):
    if uses_decomposition:
        monkeypatch.setattr(decomposition, "_MAX_VIOLATORS", 16)
        for cache_class in (cache.OnTheFlyCache, cache.FullGramCache):
            monkeypatch.setattr(cache_class, "max_undecomposed_size", 0)
    X, y = make_dataset(name, n_features=n_features)
    weights = 0.5 + np.arange(300) % 3
    fit_cache = FitCache()
    with fit_cache.activate():
        for nu, C in (0.31, 1), (0.72, 30), (0.13, 30), (0.33, 3):
            params = {"nu": nu, "tol": 1e-6, "gamma": 2 / n_features}
            if name == "NuSVR":
                params["C"] = C
            previous_cost = fit_cache.estimated_cost
            reference_model = getattr(svm, name)(**params).fit(X, y, weights)
            with monkeypatch.context() as patch:
                patch.delattr("sklearn.svm._base.libsvm")
                accelerated = getattr(optuna_nrga, name)(**params).fit(X, y, weights)
            assert_allclose(
                compute_decisions(accelerated, X), compute_decisions(reference_model, X), atol=2e-3
            )
            assert fit_cache.estimated_cost > previous_cost


@pytest.mark.parametrize("name", CLASS_NAMES)
def test_warm_start_reduces_iterations(name):
    svm_class = getattr(optuna_nrga, name)
    X, y = make_dataset(name, 1000)
    with FitCache().activate():
        svm_class(nu=0.4).fit(X, y)
        warm_start_steps = np.sum(svm_class(nu=0.41).fit(X, y).n_iter_)
    assert warm_start_steps < 0.7 * np.sum(svm_class(nu=0.41).fit(X, y).n_iter_)


def test_two_equality_constraints_converge_when_all_gradients_tie():
    X, y = make_classification(400, 18, random_state=0)
    with FitCache().activate():
        for nu in (0.006, 0.0095, 0.015):
            assert optuna_nrga.NuSVC(nu=nu, gamma=2.0, tol=1e-4).fit(X, y).n_iter_ < 10_000


def test_margin_below_tolerance_falls_back_to_libsvm_and_scores_nan():
    X, y = make_dataset("NuSVC")
    accelerated, reference_model = (
        svm_class(nu=0.02, gamma=0.01).fit(X, y) for svm_class in (optuna_nrga.NuSVC, svm.NuSVC)
    )
    assert_array_equal(accelerated.dual_coef_, reference_model.dual_coef_)
    scores = SVMObjective(X, y, estimator=svm.NuSVC()).fold_scores({"nu": 0.02, "gamma": 0.001})
    assert np.isnan(scores).all()


@pytest.mark.parametrize("solver", ["smo", "libsvm"])
@pytest.mark.parametrize("kernel", ["rbf", "linear"])
@pytest.mark.parametrize("n_features", [4, 70])
@pytest.mark.parametrize("name", CLASS_NAMES)
def test_fold_scores_match_sklearn(name, n_features, kernel, solver):
    X, y = make_dataset(name, n_features=n_features)
    model = getattr(svm, name)(kernel=kernel, nu=0.8, tol=1e-5)
    cv = model_selection.KFold(3)
    for scoring in ["roc_auc", "f1"] if name == "OneClassSVM" else [None]:
        options = {"cv": cv, "scoring": scoring}
        objective = SVMObjective(X + 1, y, estimator=model, solver=solver, **options)
        expected = model_selection.cross_val_score(model, X + 1, y, **options)
        assert_allclose(objective.fold_scores({}), expected, atol=1e-3)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", CLASS_NAMES)
def test_search_with_default_ranges_scores_as_well_as_grid_search(name):
    X, y = make_dataset(name)
    model = make_pipeline(StandardScaler(), getattr(svm, name)())
    prefix = name.lower() + "__"
    search = NRGASearchCV(model, random_state=0).fit(X, y)
    grid = {prefix + "gamma": [0.01, 0.1, 1], prefix + "nu": [0.1, 0.3, 0.5]}
    options = {"cv": search.cv_, "scoring": search.scorer_}
    accelerated = optuna_nrga.GridSearchCV(model, grid, **options).fit(X, y)
    reference_model = model_selection.GridSearchCV(model, grid, **options).fit(X, y)
    expected_scores = reference_model.cv_results_["mean_test_score"]
    assert_allclose(accelerated.cv_results_["mean_test_score"], expected_scores, atol=0.011)
    assert search.best_score_ > reference_model.best_score_ - 0.01
    model.set_params(**search.best_params_)
    expected_score = model_selection.cross_val_score(model, X, y, **options).mean()
    assert search.best_score_ == pytest.approx(expected_score, abs=0.011)
    assert type(as_sklearn(search)[-1]) is getattr(svm, name)
    assert len(search.study_.trials) < len(optuna_nrga.evaluation_study(search.study_).trials)


def test_search_scores_well_on_unscaled_data_with_small_margins():
    X, y = load_wine(return_X_y=True)
    assert NRGASearchCV(svm.NuSVC(), random_state=0).fit(X, y).best_score_ > 0.93


def test_search_error_names_infeasible_nu():
    with pytest.raises(ValueError, match="nu was infeasible"):
        NRGASearchCV(svm.NuSVC(), {"nu": 0.99}, n_trials=2).fit(*make_dataset("NuSVC"))


def test_one_class_with_nu_of_one_raises_as_in_sklearn():
    X, _ = make_dataset("OneClassSVM")
    weights = np.random.default_rng(0).random(300)
    for svm_class, sample_weight in (svm.OneClassSVM, None), (optuna_nrga.OneClassSVM, weights):
        with pytest.raises(ValueError, match="intercepts are not finite"):
            svm_class(nu=1).fit(X, sample_weight=sample_weight)


def test_duplicate_rows_on_one_class_boundary_are_inliers():
    X, _ = make_dataset("OneClassSVM")
    X[1::3] = 1.5
    for nu in np.linspace(0.3, 0.45, 12):
        model = optuna_nrga.OneClassSVM(gamma=0.1, nu=nu).fit(X)
        assert 0 < model.decision_function(X[[1]]) < 1.1 * model.tol


def test_default_nu_range_ends_at_feasibility_limit():
    X, y = make_classification(400, 5, weights=[0.9], flip_y=0, random_state=0)
    search = NRGASearchCV(svm.NuSVC(), random_state=0)
    nu = SVMObjective(X, y, estimator=svm.NuSVC()).space.get_kernel_distributions("rbf")["nu"]
    assert 0.95 < nu.high / (2 * y.mean()) < 1
    with pytest.raises(ValueError, match="specified nu is infeasible"):
        optuna_nrga.NuSVC().fit(X, y)
    with pytest.warns(UserWarning, match="infeasible"):
        scores = assess(search, X, y, cv=2).table["score"]
    assert np.isnan(scores["untuned"])
    assert scores["tuned"] > scores["constant"]


@pytest.mark.parametrize("return_train_score", [False, True])
def test_one_class_labels_are_used_only_for_scoring(return_train_score):
    class UnsupervisedTransformer(FunctionTransformer):
        def fit(self, X, y=None):
            assert y is None
            return self

    X, y = make_dataset("OneClassSVM")
    model = make_pipeline(UnsupervisedTransformer(), AutoScaler(), svm.OneClassSVM())
    search = NRGASearchCV(model, random_state=0, return_train_score=return_train_score).fit(X, y)
    refitted = model.set_params(**search.best_params_).fit(X)
    assert_allclose(search.score_samples(X), refitted.score_samples(X), atol=5e-3)
    assert search.score(X, y) > 0.85


def test_one_class_search_accepts_splits_that_train_on_inliers_only():
    X, y = make_dataset("OneClassSVM")
    splits = [
        (train[y[train] == 1], test)
        for train, test in model_selection.StratifiedKFold(3).split(X, y)
    ]
    assert NRGASearchCV(svm.OneClassSVM(), cv=splits, random_state=0).fit(X, y).best_score_ > 0.9


def test_one_class_search_without_labels_requires_callable_scorer():
    def score_outlier_fraction(model, X):
        return -abs(np.mean(model.predict(X) == -1) - 0.2)

    X, y = make_dataset("OneClassSVM")
    search = NRGASearchCV(svm.OneClassSVM(), scoring=score_outlier_fraction, random_state=0).fit(X)
    assert search.best_score_ > -0.05
    assert search.score(X) == score_outlier_fraction(search.best_estimator_, X)
    for labels, message in (None, "or else a function"), (y > 0, "inliers 1 and outliers -1"):
        with pytest.raises(ValueError, match=message):
            NRGASearchCV(svm.OneClassSVM()).fit(X, labels)
