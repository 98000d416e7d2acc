"""Several processes that optimize one study."""

import pickle
import subprocess
import sys

import optuna
import pytest
from optuna.trial import TrialState
from sklearn.datasets import load_breast_cancer
from sklearn.preprocessing import scale

from optuna_nrga import NRGASampler, SVMObjective, evaluation_study, inner_study, open_storage

WORKER_SCRIPT = """
import pickle, sys, optuna, optuna_nrga
storage, sampler, objective, method_name, n_trials = pickle.load(sys.stdin.buffer)
storage = optuna_nrga.open_storage(storage)
study = optuna.load_study(study_name="s", storage=storage, sampler=sampler)
print("ready", flush=True)
sys.stdin.buffer.read()
study.optimize(getattr(objective, method_name), n_trials=n_trials)
"""


@pytest.fixture
def objective():
    X, y = load_breast_cancer(return_X_y=True)
    return SVMObjective(scale(X), y, n_jobs=1)


def run_four_workers(storage, objective, method_name, n_trials, n_inner_trials=None):
    study = optuna.create_study(study_name="s", storage=open_storage(storage))
    sampler = NRGASampler(n_inner_trials=n_inner_trials, seed=0)
    payload = pickle.dumps((storage, sampler, objective, method_name, n_trials))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    workers = [subprocess.Popen([sys.executable, "-c", WORKER_SCRIPT], **pipes) for _ in range(4)]
    for worker in workers:
        worker.stdin.write(payload)
        worker.stdin.flush()
    assert [worker.stdout.readline() for worker in workers] == [b"ready\n"] * 4
    for worker in workers:
        worker.stdin.close()  # Each worker starts when its stdin is closed.
    assert [worker.wait() for worker in workers] == [0] * 4
    return study


@pytest.mark.parametrize("storage_fixture", ["journal_path", "postgres_url"])
def test_four_workers_match_serial_best_value(storage_fixture, request, objective):
    storage = request.getfixturevalue(storage_fixture)
    study = run_four_workers(storage, objective, "__call__", 5)
    assert len({trial.params["gamma"] for trial in study.trials}) == 20
    assert len(optuna.get_all_study_names(open_storage(storage))) == 2
    for trial in study.trials:
        inner = inner_study(study, trial)
        assert {inner_trial.state for inner_trial in inner.trials} <= {
            TrialState.COMPLETE,
            TrialState.PRUNED,
        }
        assert trial.state == TrialState.PRUNED or inner.best_value == pytest.approx(trial.value)
        assert len(inner.trials) == len({inner_trial.params["C"] for inner_trial in inner.trials})
    evaluations = evaluation_study(study).trials
    assert [trial.number for trial in evaluations] == [*range(len(evaluations))]
    for trial in evaluations:
        outer_trial = study.trials[trial.user_attrs["nrga:outer_trial"]]
        assert trial.params["gamma"] == outer_trial.params["gamma"]
    serial_study = optuna.create_study(sampler=NRGASampler(seed=0))
    serial_study.optimize(objective, n_trials=20)
    assert study.best_value == pytest.approx(serial_study.best_value, abs=0.006)


@pytest.mark.slow
def test_flat_workers_reuse_gamma_values(journal_path, objective):
    study = run_four_workers(journal_path, objective, "flat", 16, n_inner_trials=3)
    assert len({tuple(trial.params.values()) for trial in study.trials}) == 64
    assert len({trial.params["gamma"] for trial in study.trials}) <= 24


def test_pickled_objective_excludes_caches(objective):
    objective.fold_scores({"gamma": 0.1})
    assert len(pickle.dumps(objective)) < 2 * objective.validation.data.X.nbytes
