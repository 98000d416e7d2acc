import logging
import math

import optuna
import pytest
from optuna.trial import TrialState

from optuna_nrga import NRGASampler, evaluation_study, inner_study, nested, open_storage


def prepare(outer):
    x = outer.suggest_float("x", -1, 1)
    return lambda inner: x**2 + (math.log10(inner.suggest_float("C", 0.01, 100, log=True)) - 1) ** 2


def create_study(sampler=None, **options):
    return optuna.create_study(sampler=sampler or NRGASampler(seed=0), **options)


@pytest.mark.parametrize(
    "sampler",
    [
        NRGASampler(seed=0),
        optuna.samplers.TPESampler(seed=0, n_startup_trials=2),
        optuna.samplers.CmaEsSampler(seed=0),
        optuna.samplers.GridSampler({"x": [-1, -0.5, -0.2, 0, 0.5, 1]}),
    ],
    ids=str,
)
def test_outer_trial_has_value_and_params_of_best_inner_trial(sampler):
    prepared_numbers = []
    study = create_study(sampler)
    study.optimize(
        nested(
            lambda trial: prepared_numbers.append(trial.number) or prepare(trial), n_inner_trials=7
        ),
        6,
    )
    assert prepared_numbers == [*range(6)]
    for trial in study.trials:
        inner = inner_study(study, trial)
        values = [inner_trial.value for inner_trial in inner.trials]
        assert (trial.value, trial.params["C"]) == (inner.best_value, inner.best_params["C"])
        improvements = {
            step: value
            for step, value in enumerate(values)
            if all(value < previous for previous in values[:step])
        }
        assert trial.intermediate_values == improvements
        assert inner.study_name.startswith(f"{study.study_name}/trial-{trial.number}-")


def test_inner_study_inherits_trial_count_and_direction():
    study = create_study(NRGASampler(n_inner_trials=3), direction="maximize")
    study.optimize(nested(prepare), n_trials=1)
    inner = inner_study(study, 0)
    assert (len(inner.trials), inner.direction) == (3, study.direction)


def test_later_inner_studies_are_warm_started_from_earlier_evaluations():
    study = create_study()
    study.optimize(nested(prepare, n_inner_trials=3), n_trials=12)
    errors = sorted(abs(math.log10(trial.params["C"]) - 1) for trial in study.trials[6:])
    assert errors[3] < 0.1  # Without a warm start, the error would be about 0.4.


def test_sampler_factory_receives_reproducible_distinct_seeds():
    seeds = []

    def create_sampler(seed):
        seeds.append(seed)
        return optuna.samplers.RandomSampler(seed)

    for _ in range(2):
        create_study().optimize(nested(prepare, inner_sampler_factory=create_sampler), n_trials=3)
    assert seeds[:3] == seeds[3:]
    assert len(set(seeds)) == 3


@pytest.mark.parametrize("prune", [False, True])
def test_pruner_stops_inner_study_only_if_prune_is_true(prune):
    study = create_study(pruner=optuna.pruners.ThresholdPruner(upper=-1, n_warmup_steps=2))
    study.optimize(nested(prepare, n_inner_trials=6, prune=prune), n_trials=1)
    assert study.trials[0].state == (TrialState.PRUNED if prune else TrialState.COMPLETE)
    assert len(inner_study(study, 0).trials) == (3 if prune else 6)
    assert not prune or list(study.trials[0].intermediate_values) == [0, 1, 2]


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_inner_study_is_stored_when_objective_raises(error, sqlite_url):
    def inner_objective(trial):
        if trial.number == 2:
            raise error
        return trial.suggest_float("C", 0, 1)

    study = create_study(storage=sqlite_url)
    with pytest.raises(error):
        study.optimize(nested(lambda outer: inner_objective), n_trials=1)
    loaded_study = optuna.load_study(study_name=study.study_name, storage=sqlite_url)
    assert [trial.state.name for trial in inner_study(loaded_study, 0).trials] == [
        "COMPLETE",
        "COMPLETE",
        "FAIL",
    ]


def test_outer_trial_fails_when_all_inner_trials_fail():
    study = create_study()
    study.optimize(nested(lambda outer: lambda trial: trial.suggest_float("C", 0, 1) * math.nan), 1)
    assert study.trials[0].state == TrialState.FAIL


def test_enqueued_inner_parameter_is_fixed():
    study = create_study()
    study.enqueue_trial({"x": 0.5, "C": 1.0})
    study.optimize(nested(prepare), n_trials=1)
    assert (study.best_params, study.best_value) == ({"x": 0.5, "C": 1.0}, 1.25)
    assert len(inner_study(study, 0).trials) == 1


def test_retried_trial_gets_separate_inner_study():
    study = create_study()
    study.optimize(nested(prepare), n_trials=1)
    first_trial = study.trials[0]
    inherited = {
        name: getattr(first_trial, name) for name in ("params", "distributions", "user_attrs")
    }
    study.add_trial(optuna.create_trial(state=TrialState.WAITING, **inherited))
    with pytest.raises(KeyError, match="no inner study"):
        inner_study(study, 1)
    study.optimize(nested(prepare), n_trials=1)
    assert (
        inner_study(study, 1).best_value
        == study.trials[1].value
        == pytest.approx(first_trial.value)
    )


def test_integer_is_copied_as_param_and_category_as_user_attr():
    def inner_objective(trial):
        return -trial.suggest_int("n", 1, 3) - len(trial.suggest_categorical("word", ["a", "bb"]))

    study = create_study()
    study.optimize(nested(lambda outer: inner_objective, n_inner_trials=20), n_trials=1)
    assert (study.best_params, study.best_trial.user_attrs["word"]) == ({"n": 3}, "bb")
    assert len(inner_study(study, 0).trials) == 6


@pytest.mark.parametrize("direction", ["minimize", "maximize"])
@pytest.mark.parametrize("value", [0.0, 0.3])
def test_ties_go_to_first_trial_in_both_studies(value, direction, any_storage):
    def prepare(outer):
        outer.suggest_float("x", 0, 1)
        penalty = 1 if direction == "minimize" else -1

        def inner_objective(trial):
            trial.suggest_float("C", 0, 1)
            is_suboptimal = outer.number == 0 or trial.number == 0
            return value + penalty if is_suboptimal else value

        return inner_objective

    study = create_study(storage=open_storage(any_storage), direction=direction)
    study.optimize(nested(prepare, n_inner_trials=3), n_trials=4)
    evaluations = evaluation_study(study)
    assert (study.best_trial.number, evaluations.best_trial.number) == (1, 4)
    assert (study.best_value, study.best_params) == (value, evaluations.best_params)
    assert [trial.value for trial in evaluations.trials].count(value) == 1
    assert [trial.value for trial in study.trials[1:]] == pytest.approx([value] * 3, abs=1e-15)


def test_infeasible_trial_is_not_best():
    def inner_objective(trial):
        trial.set_constraint("too small", (C := trial.suggest_int("C", 1, 6)) < 3)
        return C

    study = create_study()
    study.optimize(nested(lambda outer: inner_objective), n_trials=1)
    assert study.best_params == evaluation_study(study).best_params == {"C": 3}


def test_evaluations_of_failed_outer_trial_are_not_best():
    def prepare(outer):
        def inner_objective(trial):
            value = -trial.suggest_float("C", 0, 1) - outer.number
            if (outer.number, trial.number) == (1, 2):
                raise ZeroDivisionError
            return value

        return inner_objective

    study = create_study()
    study.optimize(nested(prepare, n_inner_trials=3), n_trials=2, catch=ZeroDivisionError)
    assert evaluation_study(study).best_value == study.best_value > inner_study(study, 1).best_value


def test_inner_studies_can_use_different_choices_for_one_name(sqlite_url):
    study = create_study(storage=sqlite_url)
    study.optimize(
        nested(lambda outer: lambda trial: trial.suggest_categorical("n", [5, outer.number])), 2
    )
    assert [inner_study(study, number).best_params for number in (0, 1)] == [{"n": 0}, {"n": 1}]


def test_only_outer_trials_are_logged(caplog):
    optuna.logging.get_logger("optuna").addHandler(caplog.handler)
    with caplog.at_level(logging.INFO, "optuna"):
        create_study().optimize(nested(prepare), n_trials=2)
    optuna.logging.get_logger("optuna").removeHandler(caplog.handler)
    assert len({record.created for record in caplog.records}) == 3


def test_invalid_usage_raises_descriptive_error():
    with pytest.raises(ValueError, match="one objective"):
        create_study(directions=["minimize"] * 2).optimize(nested(prepare), n_trials=1)
    with pytest.raises(TypeError, match="inner objective"):
        create_study().optimize(nested(lambda outer: 1.0), n_trials=1)
    with pytest.raises(ValueError, match="Both"):
        create_study().optimize(
            nested(lambda outer: prepare(outer) and (lambda trial: trial.suggest_float("x", 5, 6))),
            1,
        )
