"""Process-wide settings are restored, and fits succeed when numba or the code cache fails."""

import os
import pickle
import subprocess
import sys
import threading
import warnings

import joblib
import numpy as np
import optuna
import pytest
from sklearn import model_selection, svm
from sklearn.datasets import make_classification
from sklearn.feature_selection import RFE, SelectFromModel
from sklearn.pipeline import make_pipeline
from threadpoolctl import threadpool_info, threadpool_limits

from optuna_nrga import SVC, GridSearchCV, NRGASampler, NRGASearchCV, SVMObjective
from optuna_nrga.svm.estimators import FAILURE, clone_accelerated

SEARCH_SCRIPT = """
from sklearn.datasets import load_iris
from optuna_nrga import SVC, GridSearchCV, NRGASearchCV
models = SVC(), GridSearchCV(SVC(), {"C": [2, 1]}), NRGASearchCV(SVC(), n_trials=3, random_state=0)
X, y = load_iris(return_X_y=True)
print(all(model.fit(X, y).score(X, y) > 0.9 for model in models))
"""


def run_python(code, **environment):
    command = [sys.executable, "-c", code]
    process = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process


def get_blas_thread_counts():
    return [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_threaded_searches_restore_warning_filters_and_blas_limits(binary):
    objective = SVMObjective(*binary, scoring="f1")
    original_settings = list(warnings.filters), get_blas_thread_counts()
    for _ in range(3):
        optuna.create_study(sampler=NRGASampler()).optimize(objective, 4, n_jobs=2)
        GridSearchCV(svm.SVC(), {"C": [1, 10], "gamma": [0.01, 0.1]}, n_jobs=3).fit(*binary)
    assert (warnings.filters, get_blas_thread_counts()) == original_settings


def test_another_thread_can_limit_blas_after_a_fit(binary):
    def record_limited_counts():
        with threadpool_limits(1):
            thread_counts.extend(get_blas_thread_counts())

    thread_counts = []
    SVC().fit(*binary)
    thread = threading.Thread(target=record_limited_counts)
    thread.start()
    thread.join()
    assert set(thread_counts) == {1}


def test_import_does_not_modify_numba_or_numpy_random_state():
    run_python(
        "import numba, numpy as np; np.random.seed(0); from optuna_nrga import SVC\n"
        "assert np.random.rand() == np.random.RandomState(0).rand()\n"
        "f = lambda x: x + 1; f.__module__ = None; assert numba.njit(f)(1) == 2"
    )


def test_thread_can_fit_after_main_thread_exits():
    code = (
        "import threading; from optuna_nrga import SVC; from sklearn.datasets import load_digits\n"
        "X, y = load_digits(return_X_y=True); main = threading.main_thread()\n"
        "threading.Thread(target=lambda: main.join() or print(SVC().fit(X, y).score(X, y))).start()"
    )
    assert float(run_python(code).stdout) > 0.9


@pytest.mark.parametrize("backend", ["loky", "dask"])
def test_grid_search_uses_the_configured_joblib_backend(backend, binary):
    search = GridSearchCV(svm.SVC(), {"C": [1]}, scoring=lambda *_: os.getpid(), refit=False, cv=2)
    if backend == "dask":
        options = {"n_workers": 1, "host": "127.0.0.1", "dashboard_address": None}
        with pytest.importorskip("distributed").Client(**options), joblib.parallel_config("dask"):
            search.set_params(n_jobs=2).fit(*binary)
    else:
        with joblib.parallel_config(backend, n_jobs=2):
            search.fit(*binary)
    assert search.cv_results_["split0_test_score"][0] != os.getpid()


@pytest.mark.filterwarnings("ignore")
def test_seeded_transformer_scores_do_not_depend_on_n_jobs():
    X, y = make_classification(1500, 60, n_informative=8, flip_y=0.1, random_state=0)
    linear = svm.LinearSVC(dual=True, max_iter=60, random_state=0)
    model = make_pipeline(SelectFromModel(linear, max_features=12, threshold=-np.inf), svm.SVC())
    grid = {"svc__C": [1, 3]}
    expected = model_selection.GridSearchCV(model, grid, cv=3, n_jobs=1).fit(X, y).cv_results_
    actual = GridSearchCV(model, grid, cv=3, n_jobs=2).fit(X, y).cv_results_
    np.testing.assert_allclose(actual["mean_test_score"], expected["mean_test_score"], atol=1e-3)
    sequential_search = NRGASearchCV(model, n_trials=1, random_state=0, n_jobs=1).fit(X, y)
    parallel_search = NRGASearchCV(model, n_trials=1, random_state=0, n_jobs=3).fit(X, y)
    assert sequential_search.best_score_ == parallel_search.best_score_


def test_grid_search_scores_are_bitwise_equal_for_any_n_jobs(regression):
    grid = {"C": [1, 3, 10, 30, 100], "gamma": [0.1, 1]}
    searches = [GridSearchCV(svm.SVR(), grid, cv=2, n_jobs=n_jobs) for n_jobs in (1, 4, 4)]
    scores = [search.fit(*regression).cv_results_["mean_test_score"] for search in searches]
    assert len({mean_scores.tobytes() for mean_scores in scores}) == 1


class CustomSVC(svm.SVC):
    pass


def test_accelerated_svm_subclass_is_picklable(binary, tmp_path):
    sys.modules.setdefault(
        CustomSVC.__module__, type(sys)(CustomSVC.__module__)
    ).CustomSVC = CustomSVC
    accelerated = clone_accelerated(CustomSVC(C=2)).fit(*binary)
    assert type(pickle.loads(pickle.dumps(accelerated))) is type(accelerated)
    model = make_pipeline(RFE(CustomSVC(kernel="linear")), CustomSVC(), memory=str(tmp_path))
    search = GridSearchCV(model, {"customsvc__C": [1, 2]}, error_score="raise").fit(*binary)
    assert type(pickle.loads(pickle.dumps(search)).best_estimator_[0].estimator_) is CustomSVC


def test_accelerated_solver_is_available():
    assert FAILURE is None


@pytest.mark.parametrize(
    ("setup_code", "environment", "cause"),
    [
        ("", {"NUMBA_DISABLE_JIT": "1"}, "NUMBA_DISABLE_JIT"),
        ("import sys; sys.modules['numba'] = None", {}, "numba"),
        (
            "import inspect, sklearn.svm._base as m, textwrap; c = m.BaseLibSVM\n"
            "s = textwrap.dedent(inspect.getsource(c.fit)).replace('_dense_fit', '_moved')\n"
            "exec(s, vars(m)); c.fit, c._moved = m.fit, c._dense_fit; del c._dense_fit",
            {},
            "scikit-learn",
        ),
    ],
)
def test_unavailable_solver_falls_back_to_libsvm_with_one_warning(setup_code, environment, cause):
    process = run_python(setup_code + SEARCH_SCRIPT, **environment)
    (warning,) = (line for line in process.stderr.splitlines() if "Warning: optuna_nrga" in line)
    assert (process.stdout, cause in warning) == ("True\n", True)


@pytest.mark.slow
def test_unwritable_or_corrupted_code_cache_only_causes_recompilation(tmp_path):
    def triggers_compilation(cache_directory):
        process = run_python(
            SEARCH_SCRIPT, NUMBA_CACHE_DIR=str(cache_directory), XDG_CACHE_HOME=str(regular_file)
        )
        assert (process.stdout, "LIBSVM" in process.stderr) == ("True\n", False)
        return "compiling" in process.stderr

    regular_file = tmp_path / "file"
    regular_file.touch()  # No user, including root, can create a directory inside a regular file.
    assert triggers_compilation(regular_file / "inside")
    cache = tmp_path / "cache"
    assert triggers_compilation(cache)
    corrupted_file = min(cache.iterdir(), key=lambda path: path.stat().st_size)
    corrupted_file.write_bytes(corrupted_file.read_bytes()[:-99] + bytes(99))
    assert triggers_compilation(cache)
    cache.chmod(0o555)
    assert not triggers_compilation(cache)


def test_predict_succeeds_without_probability_attributes(binary):
    model = SVC().fit(*binary)
    vars(model).pop("_effective_probability", None)
    vars(model).pop("probability", None)
    X, y = (np.repeat(array, 5, axis=0) for array in binary)
    assert model.score(X, y) > 0.8
