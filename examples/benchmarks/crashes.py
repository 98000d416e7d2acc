"""Kills a search at random times, and checks that it resumes and loses no finished trial."""

import argparse
import itertools
import multiprocessing
import os
import random
import secrets
import signal
import tempfile
import time

import optuna
from optuna.trial import TrialState
from sklearn.datasets import load_iris
from sklearn.svm import SVC

from optuna_nrga import NRGASearchCV, inner_study, open_storage
from optuna_nrga.model_selection.evaluation.fold_evaluators import KernelFold

N_TRIALS = 6
N_INNER_TRIALS = 4


def run_search(storage, study_name):
    estimator = NRGASearchCV(
        SVC(),
        storage=storage,
        study_name=study_name,
        n_trials=N_TRIALS,
        n_inner_trials=N_INNER_TRIALS,
        random_state=0,
    )
    return estimator.fit(*load_iris(return_X_y=True))


def load_finished_trials(storage, study_name):
    """Return each finished outer trial with its inner trials."""
    storage = open_storage(storage)
    if study_name not in optuna.get_all_study_names(storage):
        return []
    study = optuna.load_study(study_name=study_name, storage=storage)
    trials = study.get_trials(states=[TrialState.COMPLETE, TrialState.PRUNED])
    return [(trial, inner_study(study, trial).trials) for trial in trials]


def load_solver():
    """Run a search in memory, so that a later one spends no time on loading the solver."""
    run_search(storage=None, study_name=None)


def _run_child(storage, study_name, ready_event, n_scores):
    load_solver()
    call_counter = itertools.count(1)
    original_score = KernelFold.score

    def score_or_kill(*args):
        if next(call_counter) == n_scores:
            os.kill(os.getpid(), signal.SIGKILL)
        return original_score(*args)

    KernelFold.score = score_or_kill
    ready_event.set()
    run_search(storage, study_name)


def run_until_killed(storage, study_name, timeout, n_scores):
    """Kill the search after `timeout` seconds, or at call `n_scores` of `KernelFold.score`."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["optuna_nrga.model_selection.search"])
    ready_event = context.Event()
    child = context.Process(target=_run_child, args=(storage, study_name, ready_event, n_scores))
    child.start()
    assert ready_event.wait(300)
    child.join(timeout)
    child.kill()
    child.join()


def kill_and_resume(storage, timeout=None, n_scores=None):
    """Return the number of trials that had finished when the search was killed."""
    study_name = secrets.token_hex(4)
    run_until_killed(storage, study_name, timeout, n_scores)
    trials_before = load_finished_trials(storage, study_name)
    study = run_search(storage, study_name).study_
    trials_after = load_finished_trials(storage, study_name)
    assert trials_after[: len(trials_before)] == trials_before
    assert len(trials_after) == N_TRIALS >= len(study.trials) - 1
    assert all(len(inner_trials) == N_INNER_TRIALS for _, inner_trials in trials_after)
    return len(trials_before)


def measure_duration(storage_template):
    """Time a search in this process, since a child's lifetime includes the interpreter's exit."""
    with tempfile.TemporaryDirectory() as directory:
        storage = storage_template.replace("{}", directory)
        start = time.monotonic()
        run_search(storage, study_name=None)
        return time.monotonic() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--postgres", help="URL of a PostgreSQL database to test as well")
    args = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    storage_templates = ["sqlite:///{}/study.db", "{}/study.log"]
    if args.postgres:
        storage_templates.append(args.postgres)
    load_solver()
    durations = {template: measure_duration(template) for template in storage_templates}

    random.seed(0)
    for template in itertools.islice(itertools.cycle(storage_templates), args.kills):
        timeout = random.uniform(0, durations[template])
        with tempfile.TemporaryDirectory() as directory:
            trial_count = kill_and_resume(template.replace("{}", directory), timeout)
        scheme = template.split(":")[0]
        print(f"{scheme}: killed after {timeout:.2f} s and {trial_count} trials; resumed")


if __name__ == "__main__":
    main()
