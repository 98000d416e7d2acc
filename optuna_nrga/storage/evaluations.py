"""Loads the evaluations of a stored study, nested or flat, as uniform records."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from optuna.study import Study
from optuna.trial import FrozenTrial, TrialState

from optuna_nrga.optimization import ConstrainedLoss
from optuna_nrga.samplers import get_estimated_loss, get_loss
from optuna_nrga.storage import evaluation_store
from optuna_nrga.storage.evaluation_trial import OUTER_KEY, restore_original_state


@dataclass(frozen=True)
class EvaluationRecord:
    """A trial with a finite value or estimate.

    Attributes:
        cost: The constraint violation and the loss, which order the evaluations.
        matches_outer_trial: Whether the outer trial has exactly this trial's parameters.
    """

    trial: FrozenTrial
    constrained_loss: ConstrainedLoss
    matches_outer_trial: bool

    @property
    def params(self) -> dict[str, Any]:
        return self.trial.params

    @property
    def outer_number(self) -> int:
        return int(self.trial.user_attrs.get(OUTER_KEY, self.trial.number))

    @property
    def loss(self) -> float:
        _, loss = self.constrained_loss
        return loss

    @property
    def is_pruned(self) -> bool:
        return self.trial.state == TrialState.PRUNED

    @property
    def is_feasible(self) -> bool:
        violation, _ = self.constrained_loss
        return violation == 0


def load_evaluations(study: Study, *, include_pruned: bool = False) -> list[EvaluationRecord]:
    """Return the evaluations in trial order, omitting outer trials that are running or killed.

    Args:
        with_stopped: Also return the trials that racing pruned, with their estimated losses.
    """
    get_trial_loss = get_estimated_loss if include_pruned else get_loss
    trials_by_outer_number = defaultdict(list)
    for trial in evaluation_store.read_evaluations(study).trials:
        trials_by_outer_number[trial.user_attrs[OUTER_KEY]].append(trial)

    records = []
    for outer_trial in study.get_trials(deepcopy=False):
        if not outer_trial.state.is_finished():
            continue
        inner_trials = trials_by_outer_number.get(outer_trial.number)
        # A trial with no inner study is itself an evaluation.
        for trial in inner_trials or [restore_original_state(outer_trial)]:
            loss = get_trial_loss(trial, study.direction)
            if loss is not None:
                records.append(EvaluationRecord(trial, loss, trial.params == outer_trial.params))
    return records


def find_best_index(records: Sequence[EvaluationRecord]) -> int:
    """Return the index of the best record. Ties go to the first that matches its outer trial."""
    return min(
        range(len(records)),
        key=lambda index: (records[index].constrained_loss, not records[index].matches_outer_trial),
    )
