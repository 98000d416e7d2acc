"""What the optimizer is told, and what it asks for."""

import math
from typing import NamedTuple

import numpy as np

from optuna_nrga._utils import Array

# The models take the best and the latest observations. With more, a suggestion would cost more than
# a small fit.
MAX_OBSERVATIONS = 96


class Observations(NamedTuple):
    """Evaluated points, in order.

    Attributes:
        points: Shape (n, n_dims).
        losses: Shape (n, n_objectives), or (n, n_fidelities) for a multi-fidelity objective, where
            NaN marks a fidelity that was not evaluated. Infinity marks a failure.
        constraints: Shape (n, n_constraints). A positive value is a violation, and NaN is unknown.
        costs: The estimated cost of all evaluations of each point, shape (n,).
    """

    points: Array
    losses: Array
    constraints: Array
    costs: Array

    @property
    def size(self) -> int:
        return len(self.points)

    def select(self, indices: Array | slice) -> Observations:
        return Observations(*(column[indices] for column in self))

    def concatenate(self, other: Observations) -> Observations:
        return Observations(*map(np.concatenate, zip(self, other, strict=True)))


class Request(NamedTuple):
    """The evaluation that the optimizer asks for.

    Attributes:
        point: Shape (n_dims,). It also has values for parameters that may be inactive.
        log_value: The logarithm of its acquisition value. For a multi-fidelity objective, a
            negative one means that the termination rule would not run it.
        fidelities: The indices of those to evaluate, for a multi-fidelity objective.
        is_raced: Whether it may still be pruned, so that a loose tolerance is enough.
    """

    point: Array
    log_value: float = math.inf
    fidelities: tuple[int, ...] = ()
    is_raced: bool = False


def select_training_indices(ranking: Array) -> Array:
    """Return the ascending indices of the best and the latest, given all indices best first."""
    is_selected = np.arange(len(ranking)) >= len(ranking) - MAX_OBSERVATIONS // 2
    is_selected[ranking[~is_selected[ranking]][: MAX_OBSERVATIONS // 2]] = True
    return np.flatnonzero(is_selected)
