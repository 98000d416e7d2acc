"""Resuming a search, also after SIGINT or SIGKILL."""

import subprocess
import sys

import crashes
import optuna
import pytest
from optuna.trial import TrialState
from sklearn.svm import SVC

from optuna_nrga import NRGASearchCV, inner_study, open_storage

# Sends SIGINT during a fit that would take minutes, and prints the number of solver calls.
INTERRUPTED_FIT_SCRIPT = """
import os, signal, sys, numpy as np, optuna, optuna_nrga
from optuna_nrga.svm.solver import _compiled as solver
rng = np.random.default_rng(0)
X, y = rng.normal(size=(11_000, 4)), rng.integers(2, size=11_000)
run_smo, calls = solver.run_smo, []

def run_smo_and_interrupt(source, duals, start, stop, limits, solution, *others):
    if solution.C * duals.upper.max() > 1:
        calls.append(None)
        if len(calls) == 3:
            os.kill(os.getpid(), signal.SIGINT)
    return run_smo(source, duals, start, stop, limits, solution, *others)

class ScriptedSampler(optuna.samplers.RandomSampler):
    values = iter([0.1, 0.2, 0.3, 1e5])
    def sample_independent(self, *_):
        return next(self.values)

solver.run_smo = run_smo_and_interrupt
space = {"C": optuna.distributions.FloatDistribution(0.1, 1e5)}
objective = optuna_nrga.SVMObjective(
    X, y, cv=2, space=space, n_inner_trials=2, inner_sampler_factory=ScriptedSampler, racing=False
)
study = optuna.create_study(study_name="s", storage=sys.argv[1])
for gamma in (1.0, 2.0):
    study.enqueue_trial({"gamma": gamma})
signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs ignore SIGINT.
try:
    if sys.argv[2] == "search":
        study.optimize(objective, n_trials=2)
    else:
        objective.validation.refit({"gamma": 2.0, "C": 1e5})
except KeyboardInterrupt:
    print(len(calls))
"""


def count_solver_calls_until_exit(storage, stage):
    command = [sys.executable, "-c", INTERRUPTED_FIT_SCRIPT, storage, stage]
    return int(subprocess.run(command, capture_output=True, timeout=300, check=True).stdout)


def test_resumed_search_runs_only_remaining_trials(any_storage, binary):
    def fit_search(n_trials, storage=any_storage):
        options = {"n_inner_trials": 3, "random_state": 0, "study_name": "s"}
        return NRGASearchCV(SVC(), n_trials=n_trials, storage=storage, **options).fit(*binary)

    initial_trials = fit_search(3).study_.trials
    resumed_search = fit_search(7)
    assert resumed_search.study_.trials[:3] == initial_trials
    assert resumed_search.cv_results_["params"] == fit_search(7, None).cv_results_["params"]
    assert fit_search(7).study_.trials == resumed_search.study_.trials


def test_sigint_during_solve_stops_promptly_and_stores_failed_trial(sqlite_url):
    assert count_solver_calls_until_exit(sqlite_url, "search") < 30
    study = optuna.load_study(study_name="s", storage=sqlite_url)
    for checked_study in (study, inner_study(study, 1)):
        assert [trial.state for trial in checked_study.trials] == [
            TrialState.COMPLETE,
            TrialState.FAIL,
        ]


def test_sigint_during_refit_stops_after_current_solver_call(sqlite_url):
    assert count_solver_calls_until_exit(sqlite_url, "refit") == 3


@pytest.mark.parametrize("n_scores", [25, 48, 71])
def test_search_resumes_after_sigkill(any_storage, n_scores):
    assert 0 < crashes.kill_and_resume(any_storage, n_scores=n_scores) < crashes.N_TRIALS


def test_incomplete_last_journal_line_is_removed(journal_path):
    crashes.run_search(journal_path, "first")
    expected_trials = crashes.load_finished_trials(journal_path, "first")
    with open(journal_path, "a") as journal:
        journal.write('{"op_code":4,"worker')
    crashes.run_search(journal_path, "second")
    assert crashes.load_finished_trials(journal_path, "first") == expected_trials


def test_non_journal_file_is_rejected_and_unchanged(tmp_path):
    (path := tmp_path / "rows.csv").write_text("1,2\n3,4")
    with pytest.raises(ValueError, match="not an Optuna journal"):
        open_storage(path)
    assert path.read_text() == "1,2\n3,4"
