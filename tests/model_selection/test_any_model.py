"""Searches over meta-estimators, resamplers, subclasses and mixed spaces."""

import numpy as np
import pytest
import sklearn
from imblearn.over_sampling import SMOTE, RandomOverSampler
from imblearn.pipeline import make_pipeline as make_resampling_pipeline
from scipy import stats
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.datasets import make_classification, make_multilabel_classification, make_regression
from sklearn.decomposition import PCA
from sklearn.ensemble import VotingClassifier
from sklearn.exceptions import FitFailedWarning
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import RidgeClassifier
from sklearn.metrics import accuracy_score, make_scorer
from sklearn.metrics.pairwise import laplacian_kernel
from sklearn.model_selection import cross_val_score, cross_validate
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from sklearn.svm import SVC, SVR

from optuna_nrga import NRGASearchCV

IMBALANCED_DATA = make_classification(300, 6, weights=[0.85], random_state=0)
MULTILABEL_DATA = make_multilabel_classification(200, 8, n_classes=3, random_state=0)
REGRESSION_X, REGRESSION_Y = make_regression(200, 4, n_targets=2, noise=10, random_state=0)


class DoublingSVR(SVR):
    def predict(self, X):
        return 2 * super().predict(X)


ESTIMATOR_CASES = {
    "calibrated": (CalibratedClassifierCV(SVC(), cv=2), IMBALANCED_DATA, "neg_log_loss"),
    "probability": (SVC(probability=True, random_state=0), IMBALANCED_DATA, "neg_brier_score"),
    "multilabel": (OneVsRestClassifier(SVC()), MULTILABEL_DATA, "f1_micro"),
    "multioutput": (MultiOutputRegressor(SVR()), (REGRESSION_X, REGRESSION_Y), None),
    "log target": (
        TransformedTargetRegressor(SVR(), func=np.log, inverse_func=np.exp),
        (REGRESSION_X, 1e6 * np.exp(REGRESSION_Y[:, 0] / 200)),
        None,
    ),
    "oversampled": (make_resampling_pipeline(SMOTE(random_state=0), SVC()), IMBALANCED_DATA, "f1"),
    "nested": (
        make_pipeline(MinMaxScaler(), make_pipeline(PCA(5), SVC())),
        IMBALANCED_DATA,
        "roc_auc",
    ),
    "subclass": (DoublingSVR(), (REGRESSION_X, REGRESSION_Y[:, 0]), "neg_root_mean_squared_error"),
    "callable kernel": (SVC(kernel=laplacian_kernel), IMBALANCED_DATA, None),
}


def make_search(model, space=None, **options):
    return NRGASearchCV(model, space, **{"n_trials": 3, "cv": 3, "random_state": 0} | options)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", ESTIMATOR_CASES)
def test_best_score_matches_cross_validation_of_best_estimator(case):
    model, data, scoring = ESTIMATOR_CASES[case]
    search = make_search(model, scoring=scoring, n_trials=5).fit(*data)
    expected = cross_val_score(search.best_estimator_, *data, cv=3, scoring=scoring).mean()
    assert search.best_score_ == pytest.approx(expected, rel=0.005, abs=0.004)
    assert search.best_score_ > cross_val_score(model, *data, cv=3, scoring=scoring).mean() - 0.01
    assert any(name.endswith("C") for name in search.best_params_)
    assert hasattr(search, "predict_proba") == hasattr(search.best_estimator_, "predict_proba")


def test_resampled_rows_do_not_leak_into_test_folds():
    # With random labels most rows are support vectors, so a copy of a test row would be one too.
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 5))
    y = np.arange(300) % 6 == 0
    test_set_sizes = []

    def score_and_check(model, X_test, y_test):
        test_set_sizes.append(len(X_test))
        assert not (model[-1].support_vectors_[:, :1] == X_test[:, 0]).any()
        return accuracy_score(y_test, model.predict(X_test))

    model = make_resampling_pipeline(RandomOverSampler(random_state=0), SVC())
    make_search(model, scoring=score_and_check, racing=False, n_inner_trials=2).fit(X, y)
    assert test_set_sizes == [100] * 18


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_probabilities_are_calibrated_only_in_the_refit(monkeypatch):
    calls = []
    original_fit = sklearn.svm._base.libsvm.fit

    def record_fit(*args, **kwargs):
        calls.append(1)
        return original_fit(*args, **kwargs)

    monkeypatch.setattr(sklearn.svm._base.libsvm, "fit", record_fit)
    search = make_search(SVC(probability=True)).fit(*IMBALANCED_DATA)
    assert len(calls) == 1
    assert search.predict_proba(IMBALANCED_DATA[0]).shape == (300, 2)


def test_space_is_required_without_exactly_one_svm():
    voting_classifier = VotingClassifier([("a", SVC()), ("b", SVC(kernel="linear"))])
    for model, message in (
        (voting_classifier, r"several SVMs \(a, b\)"),
        (RidgeClassifier(), "no kernel SVM"),
    ):
        with pytest.raises(ValueError, match=f"{message}.*`space`"):
            make_search(model).fit(*IMBALANCED_DATA)
    search = make_search(voting_classifier, {"a__C": [1, 9], "a__gamma": [0.1]}).fit(
        *IMBALANCED_DATA
    )
    assert set(search.best_params_) == {"a__C", "a__gamma"}


def test_space_accepts_mixed_parameter_specifications():
    space = {
        "svc__C": stats.loguniform(0.1, 10),
        "svc__gamma": ["scale", "auto", 0.05],
        "svc__class_weight": [None, "balanced", {0: 1, 1: 3}],
        "svc__tol": 1e-4,
        "pca__n_components": stats.randint(2, 5),
        "pca__whiten": np.array([True, False]),
        "standardscaler": [MinMaxScaler(), "passthrough"],
    }
    search = make_search(
        make_pipeline(StandardScaler(), PCA(), SVC()), space, n_trials=12, racing=False
    )
    results = search.fit(*IMBALANCED_DATA).cv_results_
    assert {0: 1, 1: 3} in list(results["param_svc__class_weight"])
    assert set(results["param_pca__n_components"]) == {2, 3, 4}
    for params, score in zip(results["params"][::9], results["mean_test_score"][::9], strict=True):
        model = clone(search.estimator).set_params(**params)
        assert cross_val_score(model, *IMBALANCED_DATA, cv=3).mean() == pytest.approx(
            score, abs=0.004
        )


def test_object_choices_are_restored_on_resume(any_storage):
    texts = ["not good at all", "good not at all"] * 20
    y = [0, 1] * 20
    space = {"countvectorizer__ngram_range": [(1, 1), (1, 2)]}
    for n_trials in (2, 4):
        options = {"n_trials": n_trials, "storage": any_storage, "study_name": "s"}
        search = make_search(make_pipeline(CountVectorizer(), SVC()), space, **options).fit(
            texts, y
        )
    assert search.best_params_["countvectorizer__ngram_range"] == (1, 2)
    assert search.score(texts, y) == 1


def test_multiple_metrics_and_train_scores_match_sklearn():
    options = {"scoring": ["accuracy", "roc_auc"], "return_train_score": True}
    search = make_search(SVC(tol=1e-5), refit="roc_auc", **options).fit(*IMBALANCED_DATA)
    results = search.cv_results_
    assert search.best_score_ == results["mean_test_roc_auc"].max()
    expected = cross_validate(search.best_estimator_, *IMBALANCED_DATA, cv=3, **options)
    for key in ("test_accuracy", "test_roc_auc", "train_accuracy", "train_roc_auc"):
        actual = results[f"mean_{key}"][search.best_index_]
        assert actual == pytest.approx(expected[key].mean(), abs=1e-3)


def test_callable_refit_selects_best_index():
    search = make_search(SVC(), refit=lambda results: results["param_C"].argmin()).fit(
        *IMBALANCED_DATA
    )
    assert search.cv_results_["param_C"].min() == search.best_estimator_.C


def test_metadata_is_routed_to_requesting_objects():
    weights = {"for_fit": 1 + 4 * IMBALANCED_DATA[1], "for_score": 1 + np.arange(300) % 3}
    with sklearn.config_context(enable_metadata_routing=True):
        model = SVC(tol=1e-5).set_fit_request(sample_weight="for_fit")
        scoring = make_scorer(accuracy_score).set_score_request(sample_weight="for_score")
        search = make_search(model, scoring=scoring).fit(*IMBALANCED_DATA, **weights)
        model = search.best_estimator_
        expected = cross_val_score(model, *IMBALANCED_DATA, cv=3, scoring=scoring, params=weights)
    assert search.best_score_ == pytest.approx(expected.mean())


def test_candidate_that_raises_becomes_a_failed_trial():
    model = make_pipeline(PCA(), SVC())
    with pytest.warns(FitFailedWarning, match="n_components=99"):
        search = make_search(model, {"pca__n_components": [3, 99]}, n_trials=4).fit(
            *IMBALANCED_DATA
        )
    assert search.best_params_["pca__n_components"] == 3
    with pytest.raises(ValueError, match=r"n_components=9\d"):
        make_search(model, {"pca__n_components": [98, 99]}).fit(*IMBALANCED_DATA)
