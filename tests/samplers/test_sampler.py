import itertools
import math
import pickle
import subprocess
import sys

import numpy as np
import optuna
import pytest
from optuna.testing import pytest_samplers

from optuna_nrga import NRGASampler


class TestOptunaSuites(
    pytest_samplers.BasicSamplerTestCase,
    pytest_samplers.RelativeSamplerTestCase,
    pytest_samplers.MultiObjectiveSamplerTestCase,
):
    @pytest.fixture(params=[{}, {"inner_params": ["x"], "n_inner_trials": 2}])
    def sampler(self, request):
        return lambda: NRGASampler(**request.param)


class TestOptunaSuitesWithPublishedMethod(
    pytest_samplers.BasicSamplerTestCase,
    pytest_samplers.RelativeSamplerTestCase,
    pytest_samplers.SingleOnlySamplerTestCase,
):
    @pytest.fixture
    def sampler(self):
        return lambda: NRGASampler.paper(population_size=2)


def evaluate_quadratic(trial):
    gamma = trial.suggest_float("gamma", 1e-4, 1e2, log=True)
    C = trial.suggest_float("C", 1e-2, 1e4, log=True)
    return (math.log10(gamma) + 2) ** 2 + (math.log10(C) - 2) ** 2


def run_study(objective, n_trials, sampler=None, **options):
    study = optuna.create_study(sampler=sampler or NRGASampler(seed=0), **options)
    study.optimize(objective, n_trials=n_trials)
    return study


def get_points(study):
    return [tuple(trial.params.values()) for trial in study.trials]


def get_run_lengths(study, name):
    """Return the lengths of the runs of consecutive trials with equal values of `name`."""
    values = [trial.params[name] for trial in study.trials]
    return [len(list(group)) for _, group in itertools.groupby(values)]


@pytest.mark.parametrize("inner_params", [None, ()])
@pytest.mark.parametrize(("direction", "sign"), [("minimize", 1), ("maximize", -1)])
@pytest.mark.slow
def test_sampler_converges_without_duplicates(inner_params, direction, sign):
    sampler = NRGASampler(inner_params=inner_params, seed=1)
    study = run_study(
        lambda trial: sign * evaluate_quadratic(trial), 400, sampler, direction=direction
    )
    assert len(set(get_points(study))) == 400
    assert np.median([abs(trial.value) for trial in study.trials[200:]]) < 0.5
    assert abs(study.best_value) < 0.005


@pytest.mark.parametrize("penalty_name", ["C", "svc__C", "svm_c"])
def test_flat_study_fixes_outer_parameters_for_n_inner_trials(penalty_name):
    def objective(trial):
        names = "gamma", penalty_name, penalty_name[:-1] + "epsilon"
        return sum(trial.suggest_float(name, 0, 1) for name in names)

    study = run_study(objective, 30, NRGASampler(n_inner_trials=6, seed=0))
    assert get_run_lengths(study, "gamma") == [6] * 5
    assert len({trial.params[penalty_name[:-1] + "epsilon"] for trial in study.trials[:6]}) > 2


def test_single_value_penalty_does_not_fix_outer_parameters():
    study = run_study(
        lambda trial: trial.suggest_float("gamma", 0, 1) + trial.suggest_float("C", 2, 2), 20
    )
    assert len(set(get_points(study))) == 20


def test_paper_runs_five_inner_generations():
    sampler = NRGASampler.paper(population_size=4, inner_population_size=4, seed=0)
    assert get_run_lengths(run_study(evaluate_quadratic, 80, sampler), "gamma") == [20] * 4
    assert NRGASampler.paper().n_inner_trials == 1000


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("name", ["C", "other"])
def test_discrete_space_is_exhausted_before_duplicates(name, seed):
    def objective(trial):
        trial.suggest_categorical("kind", ["a", None])
        return trial.suggest_int("n", 1, 3, log=True) + trial.suggest_float(name, 0, 0.6, step=0.1)

    study = run_study(objective, 50, NRGASampler(seed=seed))
    assert len(set(get_points(study)[:42])) == 42


@pytest.mark.parametrize("seed", range(5))
def test_conditional_discrete_space_is_exhausted_before_duplicates(seed):
    def objective(trial):
        degree = trial.suggest_int("degree", 2, 5) if trial.suggest_categorical("p", [0, 1]) else 0
        return degree + trial.suggest_int("C", 1, 3)

    assert len(set(get_points(run_study(objective, 15, NRGASampler(seed=seed))))) == 15


def test_disjoint_ranges_of_one_parameter_are_searched():
    def objective(trial):
        low = trial.suggest_categorical("low", [0, 10])
        return abs(trial.suggest_float("x", low, low + 1) - 10.3)

    assert run_study(objective, 80).best_value < 0.02


WORKER_SCRIPT = """
import math, pickle, sys, optuna
def objective(trial):
    gamma = trial.suggest_float("gamma", 0, 1)
    C = trial.suggest_float("C", 0, 1)
    return math.sin(9 * gamma) * math.cos(7 * C)
sampler = pickle.loads(bytes.fromhex(sys.argv[3]))
study = optuna.create_study(
    storage=sys.argv[1], study_name=sys.argv[2], sampler=sampler, load_if_exists=True
)
study.optimize(objective, n_trials=int(sys.argv[4]))
"""


def start_worker(url, name, sampler, n_trials):
    arguments = [url, name, pickle.dumps(sampler).hex(), str(n_trials)]
    return subprocess.Popen(
        [sys.executable, "-c", WORKER_SCRIPT, *arguments], stderr=subprocess.DEVNULL
    )


@pytest.mark.parametrize(
    "sampler",
    [NRGASampler(seed=3), NRGASampler.paper(population_size=2, inner_population_size=2, seed=3)],
)
def test_resumed_study_equals_uninterrupted_study(sampler, sqlite_url):
    for name, n_trials in [("uninterrupted", 60), ("resumed", 30), ("resumed", 30)]:
        assert start_worker(sqlite_url, name, sampler, n_trials).wait() == 0
    uninterrupted_study, resumed_study = (
        optuna.load_study(study_name=name, storage=sqlite_url)
        for name in ("uninterrupted", "resumed")
    )
    assert get_points(uninterrupted_study) == get_points(resumed_study)


def test_processes_with_same_seed_sample_distinct_points_in_separate_runs(sqlite_url):
    study = optuna.create_study(storage=sqlite_url, study_name="shared")
    sampler = NRGASampler(n_inner_trials=3, seed=0)
    workers = [start_worker(sqlite_url, "shared", sampler, 12) for _ in range(4)]
    assert [worker.wait() for worker in workers] == [0] * 4
    assert len(set(get_points(study))) == 48
    assert len({trial.params["gamma"] for trial in study.trials}) <= 24


def test_sampler_continues_copied_tpe_study(sqlite_url):
    run_study(evaluate_quadratic, 7, storage=sqlite_url, study_name="another")
    storage = optuna.storages.InMemoryStorage()
    tpe_study = run_study(
        evaluate_quadratic,
        40,
        optuna.samplers.TPESampler(seed=0),
        storage=storage,
        study_name="source",
    )
    optuna.copy_study(from_study_name="source", from_storage=storage, to_storage=sqlite_url)
    copied_study = run_study(
        evaluate_quadratic, 16, storage=sqlite_url, study_name="source", load_if_exists=True
    )
    tpe_study.sampler = NRGASampler(seed=0)
    tpe_study.optimize(evaluate_quadratic, n_trials=16)
    assert get_points(copied_study) == get_points(tpe_study)
    assert np.median([trial.value for trial in copied_study.trials[40:]]) < 1


def test_reused_sampler_reproduces_study_of_same_name():
    sampler = NRGASampler(seed=0)
    first_study = run_study(evaluate_quadratic, 20, sampler, study_name="s")
    second_study = run_study(evaluate_quadratic, 20, sampler, study_name="s")
    assert get_points(first_study) == get_points(second_study)


@pytest.mark.parametrize("outcome", [ValueError, optuna.TrialPruned, math.nan, math.inf, -math.inf])
def test_failed_trials_are_not_selected_as_parents(outcome):
    def objective(trial):
        value = evaluate_quadratic(trial)
        if trial.params["gamma"] < 0.1:
            return value
        if isinstance(outcome, float):
            return outcome
        raise outcome

    study = optuna.create_study(sampler=NRGASampler(seed=0))
    study.enqueue_trial({"gamma": 5.0})
    study.enqueue_trial({"gamma": 0.05, "C": 1.0})
    study.optimize(objective, n_trials=160, catch=ValueError)
    assert np.mean([trial.params["gamma"] < 0.1 for trial in study.trials[80:]]) > 0.75


def test_sampler_converges_with_hyperband_pruner():
    def objective(trial):
        trial.report(evaluate_quadratic(trial), 1)
        if trial.should_prune():
            raise optuna.TrialPruned
        return evaluate_quadratic(trial)

    study = run_study(
        objective, 90, pruner=optuna.pruners.HyperbandPruner(1, 9), study_name="brackets"
    )
    assert study.best_value < 1


def test_unknown_inner_params_warn_once_with_suggested_names():
    with pytest.warns(UserWarning, match=r"\['cost'\].*\['C', 'gamma'\]") as caught:
        run_study(evaluate_quadratic, 5, NRGASampler(inner_params=["cost"]))
    assert len(caught) == 1


@pytest.mark.parametrize(
    "invalid_kwargs",
    [
        {"population_size": 1},
        {"n_inner_trials": 0},
        {"mutation_prob": 2},
        {"inner_params": "C"},
        {"seed": -1},
    ],
)
def test_invalid_argument_error_names_the_argument(invalid_kwargs):
    with pytest.raises((TypeError, ValueError), match=next(iter(invalid_kwargs))):
        NRGASampler(**invalid_kwargs)


def test_importing_sampler_does_not_import_numba_or_sklearn():
    code = (
        "import sys; from optuna_nrga import NRGASampler, nested; "
        "print({'numba', 'sklearn'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
