import numpy as np
import pytest
from scipy.stats import loguniform
from sklearn import model_selection, svm
from sklearn.callback import FitCallback
from sklearn.exceptions import FitFailedWarning
from sklearn.linear_model import RidgeClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler

from optuna_nrga import GridSearchCV, RandomizedSearchCV
from optuna_nrga.svm.solver.problem import Problem

PIPELINE = make_pipeline(StandardScaler(), svm.SVC(tol=1e-5))
GRIDS = [
    {
        "svc__C": [10, 0.1, 1],
        "svc__gamma": ["scale", 0.01],
        "standardscaler": [MinMaxScaler(), None],
    },
    {"svc__kernel": ["linear", "sigmoid"], "svc__C": np.array([0.1, 1])},
    {"svc": [svm.SVC(C=2, tol=1e-5), RidgeClassifier()]},
]


def record_calls(monkeypatch, target_class, method_name):
    """Patch a method, and return a list that gets one entry for each call."""
    calls = []
    original_method = getattr(target_class, method_name)

    def record_call(*args, **kwargs):
        calls.append(method_name)
        return original_method(*args, **kwargs)

    monkeypatch.setattr(target_class, method_name, record_call)
    return calls


def assert_same_results(search, reference):
    assert list(search.cv_results_) == list(reference.cv_results_)
    for key, expected in reference.cv_results_.items():
        if "_test_" in key or "_train_" in key:
            np.testing.assert_allclose(search.cv_results_[key], expected, err_msg=key)
        elif key.startswith("param"):
            assert repr(search.cv_results_[key]) == repr(expected)
    assert search.best_index_ == reference.best_index_
    assert repr(search.best_estimator_) == repr(reference.best_estimator_)


@pytest.mark.parametrize("return_train_score", [False, True])
@pytest.mark.parametrize("n_jobs", [None, 2])
def test_grid_search_matches_sklearn(n_jobs, return_train_score, multiclass):
    options = {"scoring": ["accuracy", "f1_macro"], "refit": "f1_macro"}
    options["return_train_score"] = return_train_score
    search = GridSearchCV(PIPELINE, param_grid=GRIDS, n_jobs=n_jobs, **options).fit(*multiclass)
    reference = model_selection.GridSearchCV(PIPELINE, GRIDS, **options).fit(*multiclass)
    assert_same_results(search, reference)
    assert type(search.best_estimator_[-1]) is type(search.estimator[-1]) is svm.SVC


def test_randomized_search_samples_the_same_candidates_as_sklearn(binary):
    space = {"svc__C": loguniform(0.1, 100), "svc__gamma": [0.01, 0.1]}
    search = RandomizedSearchCV(PIPELINE, space, random_state=0).fit(*binary)
    reference = model_selection.RandomizedSearchCV(PIPELINE, space, random_state=0).fit(*binary)
    assert_same_results(search, reference)


def test_estimator_without_svm_matches_sklearn(binary):
    grid = {"alpha": [9, 1, 1]}
    search = GridSearchCV(RidgeClassifier(), grid).fit(*binary)
    reference = model_selection.GridSearchCV(RidgeClassifier(), grid).fit(*binary)
    assert_same_results(search, reference)


def test_parallel_jobs_share_the_fit_cache(binary, monkeypatch):
    problem_calls = record_calls(monkeypatch, Problem, "__init__")
    GridSearchCV(svm.SVC(), {"C": [1, 2, 4], "gamma": [0.1, 1]}, n_jobs=2).fit(*binary)
    assert 6 <= len(problem_calls) <= 11


def test_direct_scoring_skips_estimator_fit_and_reuses_shuffled_folds(binary, monkeypatch):
    fit_calls = record_calls(monkeypatch, svm.SVC, "fit")
    grid = {"C": [1] * 4, "tol": [1e-6]}
    cv = model_selection.ShuffleSplit(3, test_size=0.4)
    results = GridSearchCV(svm.SVC(), grid, cv=cv, scoring="roc_auc").fit(*binary).cv_results_
    assert len(fit_calls) == 3 + 1
    assert np.ptp(results["mean_test_score"]) < 1e-9


def test_failed_candidates_match_sklearn(binary):
    grid = {"nu": [0.6, 0.7, 1.0, 7], "gamma": [0.1, 1e-9]}
    searches = []
    for search_class in (GridSearchCV, model_selection.GridSearchCV):
        with pytest.warns(UserWarning, match="non-finite"), pytest.warns(FitFailedWarning):
            searches.append(search_class(svm.NuSVC(tol=1e-5), grid).fit(*binary))
        with pytest.raises(ValueError, match="nu"):
            search_class(svm.NuSVC(), grid, error_score="raise").fit(*binary)
    assert_same_results(*searches)


def test_callback_disables_direct_scoring(binary):
    tasks = []

    class TaskRecorder(FitCallback):
        def on_fit_task_begin(self, estimator, context):
            tasks.append(context.task_name)

        def on_fit_task_end(self, estimator, context):
            return False

    model = make_pipeline(StandardScaler(), svm.SVC())
    search = GridSearchCV(model, {"svc__C": [1, 2, 3]}).set_callbacks(TaskRecorder()).fit(*binary)
    assert tasks.count("candidate-split-evaluation") == 3 * 5
    assert search.cv_results_["mean_score_time"].all()


def test_callbacks_get_the_task_ids_of_sklearn(binary):
    def record_tasks(search_class):
        tasks = []

        class TaskRecorder(FitCallback):
            def on_fit_task_begin(self, estimator, context):
                if context.task_name == "candidate-split-evaluation":
                    tasks.append(context.task_id)

            def on_fit_task_end(self, estimator, context):
                return False

        def record_score(model, X, y):
            tasks.append((model.C, model.gamma))
            return model.score(X, y)

        search = search_class(
            svm.SVC(), {"C": [3, 1], "gamma": [0.1, 0.2]}, scoring=record_score, cv=2
        )
        search.set_callbacks(TaskRecorder()).fit(*binary)
        return tasks

    assert record_tasks(GridSearchCV) == record_tasks(model_selection.GridSearchCV) != []


def test_search_continues_if_only_the_first_candidate_fails(binary):
    with pytest.warns(UserWarning, match="non-finite"), pytest.warns(FitFailedWarning):
        search = GridSearchCV(svm.SVC(), {"C": [0, 1, 2]}).fit(*binary)
    assert np.isnan(search.cv_results_["mean_test_score"]).tolist() == [True, False, False]
