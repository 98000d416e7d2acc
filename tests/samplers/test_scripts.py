"""What scripts expect of a sampler: batches, pruners, constraints and several objectives."""

import itertools
import math

import numpy as np
import optuna
import pytest
from scipy.spatial.distance import pdist

from optuna_nrga import NRGASampler

pytestmark = pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")


def create_study(seed=0, **options):
    return optuna.create_study(sampler=NRGASampler(seed=seed), **options)


def suggest_point(trial, names=("gamma", "C")):
    return np.array([trial.suggest_float(name, 0, 1) for name in names])


def count_distinct_points(study):
    return len({tuple(trial.params.values()) for trial in study.trials})


@pytest.mark.parametrize(
    "pruner",
    [
        optuna.pruners.HyperbandPruner(1, 9),
        optuna.pruners.MedianPruner(),
        optuna.pruners.SuccessiveHalvingPruner(),
        optuna.pruners.WilcoxonPruner(),
    ],
)
def test_pruners_cause_no_repeated_points(pruner):
    def objective(trial):
        loss = trial.suggest_int("gamma", 1, 5) * trial.suggest_int("C", 1, 6)
        for step in range(9):
            trial.report(loss + 0.5**step, step)
            if trial.should_prune():
                raise optuna.TrialPruned
        return loss

    study = create_study(pruner=pruner, study_name="pruned")
    study.optimize(objective, 30)
    assert any(trial.state == optuna.trial.TrialState.PRUNED for trial in study.trials)
    assert count_distinct_points(study) == 30


@pytest.mark.parametrize("seed", range(3))
def test_batch_that_suggests_one_parameter_at_a_time_has_no_repeats(seed):
    study = create_study(seed)
    for _ in range(4):
        trials = [study.ask() for _ in range(6)]
        gammas = [trial.suggest_int("gamma", 1, 5) for trial in trials]
        penalties = [trial.suggest_int("C", 1, 5) for trial in trials]
        for trial, gamma, C in zip(trials, gammas, penalties, strict=True):
            study.tell(trial, abs(gamma - 2) - C)
    assert count_distinct_points(study) == 24


@pytest.mark.parametrize("seed", range(3))
def test_continuous_batch_has_no_near_repeats(seed):
    study = create_study(seed)
    study.optimize(lambda trial: ((suggest_point(trial) - 0.3) ** 2).sum(), 12)
    assert pdist([suggest_point(study.ask()) for _ in range(8)]).min() > 0.02


def test_values_matter_within_ten_trials_despite_many_parameters():
    studies = [create_study(direction=direction) for direction in ("minimize", "maximize")]
    for study in studies:
        study.optimize(lambda trial: suggest_point(trial, "uvwxyzC").sum(), 10)
    assert studies[0].trials[-1].params["u"] != studies[1].trials[-1].params["u"]


@pytest.mark.parametrize("seed", range(5))
def test_size_of_the_violation_leads_to_a_small_feasible_region(seed):
    def objective(trial):
        point = suggest_point(trial)
        trial.set_constraint("distance", math.dist(point, [0.85, 0.2]) - 0.1)
        return point.sum()

    study = create_study(seed)
    study.optimize(objective, 40)
    # Random points are feasible 3% of the time. The minimum, 0.909, lies on the boundary.
    assert sum(trial.constraints["distance"] <= 0 for trial in study.trials) >= 8
    assert study.best_value < 0.96


@pytest.mark.parametrize("seed", range(3))
def test_two_objectives_give_a_front_that_spans_the_trade_off(seed):
    def objective(trial):
        share, waste = suggest_point(trial)
        return share + abs(waste - 0.3), math.sqrt(share) - abs(waste - 0.3)

    study = create_study(seed, directions=["minimize", "maximize"])
    study.optimize(objective, 50)
    near_front = [t.params["gamma"] for t in study.best_trials if abs(t.params["C"] - 0.3) < 0.05]
    assert len(near_front) >= 12
    assert np.ptp(near_front) > 0.6


@pytest.mark.parametrize("seed", range(3))
def test_conditional_space_converges_in_the_best_branch(seed):
    def objective(trial):
        branch = trial.suggest_categorical("branch", ["a", "b", "c"])
        point = suggest_point(trial, [f"{branch}_x", f"{branch}_y"])
        return ((point - 0.7) ** 2).sum() + {"a": 0.6, "b": 0.0, "c": 0.3}[branch]

    study = create_study(seed)
    study.optimize(objective, 50)
    assert study.best_value < 0.005


@pytest.mark.parametrize("seed", range(3))
def test_data_overrule_the_svm_geometry_of_a_name(seed):
    def objective(trial):
        gamma = math.log10(trial.suggest_float("gamma", 1e-4, 1, log=True))
        dropout = math.log10(trial.suggest_float("dropout_c", 1e-4, 1, log=True))
        # This valley is perpendicular to an SVM's ridge.
        return 10 * (gamma - dropout) ** 2 + (gamma + dropout + 6) ** 2

    study = create_study(seed)
    study.optimize(objective, 50)
    assert study.best_value < 0.1


def test_default_keeps_gamma_in_some_consecutive_trials_unless_nothing_is_inner():
    def count_kept_gammas(inner_params):
        study = optuna.create_study(sampler=NRGASampler(inner_params=inner_params, seed=0))
        study.optimize(lambda trial: ((suggest_point(trial) - 0.3) ** 2) @ [0.1, 1], 40)
        gammas = [trial.params["gamma"] for trial in study.trials]
        return sum(a == b and 0 < a < 1 for a, b in itertools.pairwise(gammas))

    assert count_kept_gammas(None) >= 5
    assert count_kept_gammas(()) == 0


def evaluate_branches(trial):
    offset = trial.suggest_categorical("offset", [0.0, 0.5])
    return offset + (trial.suggest_float("x", 0, 1) - 0.3) ** 2


@pytest.mark.parametrize("has_failed", [False, True])
def test_trial_that_ended_between_two_suggestions_does_not_exclude_its_category(has_failed):
    study = create_study()
    study.optimize(evaluate_branches, 3)
    study.enqueue_trial({"offset": 0.0})
    partial_trial = study.ask()
    partial_trial.suggest_categorical("offset", [0.0, 0.5])
    if has_failed:
        study.tell(partial_trial, state=optuna.trial.TrialState.FAIL)
    study.optimize(evaluate_branches, 25)
    assert min(trial.value for trial in study.trials[4:]) < 1e-3


def test_parameter_that_is_added_to_an_exhausted_space_is_optimized():
    study = create_study()
    study.optimize(lambda trial: 9 + trial.suggest_int("n", 1, 5), 5)
    study.optimize(lambda trial: trial.suggest_int("n", 1, 5) + suggest_point(trial)[0], 30)
    assert np.median([trial.value for trial in study.trials[-10:]]) < 1.5


def test_infinite_constraint_value_is_a_violation():
    def objective(trial):
        x, y = suggest_point(trial, "xy")
        trial.set_constraint("x", math.inf if x < 0.6 else 0.0)
        return x + (y - 0.5) ** 2

    study = create_study()
    study.optimize(objective, 35)
    assert study.best_value < 0.7


def test_free_parameter_is_chosen_for_the_enqueued_one():
    def objective(trial):
        a, b = suggest_point(trial, "ab")
        return (a - b) ** 2 + 0.3 * (a - 0.2) ** 2

    study = create_study()
    study.optimize(objective, 20)
    for _ in range(4):
        study.enqueue_trial({"a": 0.8})
    study.optimize(objective, 4)
    assert min(abs(trial.params["b"] - 0.8) for trial in study.trials[20:]) < 0.15


def test_new_sampler_continues_identically_after_an_enqueued_trial():
    def objective(trial):
        return ((suggest_point(trial) - 0.3) ** 2).sum()

    studies = [create_study(), create_study()]
    for study in studies:
        study.optimize(objective, 12)
        study.enqueue_trial({"gamma": 0.31, "C": 0.5})
        study.optimize(objective, 1)
    studies[1].sampler = NRGASampler(seed=0)
    for study in studies:
        study.optimize(objective, 5)
    assert [t.params for t in studies[0].trials] == [t.params for t in studies[1].trials]


@pytest.mark.parametrize("seed", range(3))
def test_reported_values_guide_the_search_while_every_trial_is_pruned(seed):
    def objective(trial):
        trial.report(math.dist(suggest_point(trial), [0.8, 0.2]), 0)
        raise optuna.TrialPruned

    study = create_study(seed)
    study.optimize(objective, 30)
    assert min(trial.intermediate_values[0] for trial in study.trials) < 0.025
