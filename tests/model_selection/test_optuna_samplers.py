"""Optuna's built-in samplers with `SVMObjective`, `NRGASearchCV` and `compare_samplers`."""

import importlib.util
import multiprocessing
import pickle

import optuna
import pytest
from optuna import samplers
from sklearn.base import clone
from sklearn.datasets import load_iris
from sklearn.svm import SVC, SVR, NuSVC

from optuna_nrga import GridSearchCV, NRGASearchCV, SVMObjective, compare_samplers

pytestmark = pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")

X, y = load_iris(return_X_y=True)
DISCRETE_SPACE = {"gamma": [0.01, 0.1, 1.0], "C": [0.5, 1.0, 10.0]}
HAS_TORCH = importlib.util.find_spec("torch") is not None
SAMPLER_FACTORIES = {
    "NSGA-II": lambda: samplers.NSGAIISampler(population_size=2, seed=0),
    "NSGA-III": lambda: samplers.NSGAIIISampler(population_size=2, seed=0),
    "fixed NSGA-II": lambda: samplers.PartialFixedSampler({"C": 1.0}, samplers.NSGAIISampler()),
    "brute force": lambda: samplers.BruteForceSampler(seed=0),
    "grid": lambda: samplers.GridSampler(DISCRETE_SPACE, seed=0),
    "QMC": lambda: samplers.QMCSampler(seed=0, warn_independent_sampling=False),
    "TPE": lambda: samplers.TPESampler(n_startup_trials=2, seed=0),
    "CMA-ES": lambda: samplers.CmaEsSampler(seed=0, warn_independent_sampling=False),
    "GP": lambda: samplers.GPSampler(n_startup_trials=2, seed=0),
}


@pytest.mark.parametrize("name", SAMPLER_FACTORIES)
def test_sampler_works_in_search_clone_pickle_and_comparison(name):
    if name == "GP" and not HAS_TORCH:
        pytest.skip("GPSampler needs PyTorch")
    sampler = SAMPLER_FACTORIES[name]()
    space = DISCRETE_SPACE if name in ("brute force", "grid") else None
    unfitted = NRGASearchCV(SVC(), space, sampler=sampler, n_trials=4)
    search = pickle.loads(pickle.dumps(clone(unfitted))).fit(X, y)
    restored = pickle.loads(pickle.dumps(search))
    assert restored.score(X, y) > 0.9
    restored.study_.optimize(SVMObjective(X, y, space=space), 0 if space else 1)
    runs = compare_samplers(X, y, samplers=[sampler], seeds=1, n_evaluations=4, space=space).runs
    assert runs["cv_score"][0] > 0.8


def test_brute_force_search_stops_when_exhausted_and_stays_finished(journal_path):
    options = {"sampler": samplers.BruteForceSampler(), "storage": journal_path, "study_name": "s"}
    for _ in range(2):
        search = NRGASearchCV(SVR(), {"gamma": [0.1, 1.0]}, n_trials=5, **options).fit(X, y)
        assert sorted(trial.params["gamma"] for trial in search.study_.trials) == [0.1, 1.0]
        assert "no further point" in search.summary().parts["Stopped"]
    assert search.study_.best_params == search.best_params_


@pytest.mark.filterwarnings("ignore:Some fits did not converge")
@pytest.mark.parametrize("is_flat", [True, False])
def test_all_trials_have_the_same_constraint_names(is_flat):
    space = {"max_iter": [5, -1]}
    objective = SVMObjective(X, y, space=space)
    sampler = samplers.GPSampler(n_startup_trials=6, seed=0) if HAS_TORCH else None
    study = optuna.create_study(sampler=sampler or samplers.RandomSampler(0))
    study.optimize(objective.flat if is_flat else objective, 8)
    constraints = [trial.constraints for trial in study.trials if trial.value is not None]
    assert {violations["capped"] for violations in constraints} == {0.0, 1.0}
    assert len({tuple(sorted(violations)) for violations in constraints}) == 1


def fit_stored_search(url, name, barrier):
    barrier.wait()
    NRGASearchCV(SVC(), n_trials=1, storage=url, study_name=name).fit(X, y)


def test_several_searches_create_one_sqlite_file_at_once(sqlite_url):
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(3)
    processes = [
        context.Process(target=fit_stored_search, args=(sqlite_url, name, barrier))
        for name in "abc"
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0, 0, 0]


@pytest.mark.parametrize("search_class", [NRGASearchCV, GridSearchCV])
def test_searched_parameter_without_effect_is_named(search_class):
    space = {"class_weight": [None, "balanced"], "nu": [0.2], "gamma": [0.1]}
    with pytest.warns(
        UserWarning, match="'class_weight' is searched, but it has no effect on NuSVC"
    ):
        search_class(NuSVC(), space).fit(X, y)
