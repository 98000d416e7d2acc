"""Maps Optuna's distributions to the unit hypercube in which the optimizer works."""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from optuna_nrga._utils import Array
from optuna_nrga.optimization import Dimension, Ridge, SearchSpace
from optuna_nrga.samplers.param_names import get_sibling_name, is_penalty

InternalParams = dict[str, float]
"""Parameters in Optuna's internal representation, in which a category is its index."""

Distributions = Mapping[str, BaseDistribution]

DISTANCE_TOLERANCE = 1e-6  # A smaller distance is rounding error.
# Fewer numeric values are treated as categories: they may be codes, and are cheap to enumerate.
_MIN_ORDINAL_VALUES = 5


class ParamTransform:
    """Maps one distribution to [0, 1]. Each value of a discrete distribution gets an interval.

    Attributes:
        step: The spacing of the values, or 0 for a continuous distribution.
        is_categorical: Whether the values are treated as categories.
    """

    def __init__(self, distribution: BaseDistribution) -> None:
        self.distribution = distribution
        if isinstance(distribution, CategoricalDistribution):
            self.low = 0.0
            self.high = len(distribution.choices) - 1.0
            self.step = 1.0
            self.log = False
            self.is_categorical = not _is_ordinal(distribution.choices)
        elif isinstance(distribution, FloatDistribution | IntDistribution):
            self.low, self.high = distribution.low, distribution.high
            self.step = distribution.step or 0.0
            self.log = distribution.log
            self.is_categorical = not self.log and 1 < self.value_count < _MIN_ORDINAL_VALUES
        else:
            raise TypeError(
                f"{distribution!r} is not a float, integer or categorical distribution."
            )
        self.dimension = Dimension(self.low, self.high, self.step, self.log, self.is_categorical)
        self._offset, self._width = self.dimension.start, self.dimension.width

    @property
    def value_count(self) -> float:
        """The number of distinct values, which is infinite for a continuous range."""
        return Dimension(self.low, self.high, self.step).value_count

    def normalize(self, value: float) -> float:
        """Map `value`, in the internal representation and clipped to the range, to [0, 1]."""
        value = min(max(value, self.low), self.high)
        return ((math.log(value) if self.log else value) - self._offset) / self._width

    def denormalize(self, normalized_value: float) -> float:
        """Map `normalized_value` from [0, 1] to a valid value in the internal representation."""
        value = float(self.dimension.to_values(np.float64(normalized_value)))
        if not self.step:
            # Rounding makes a value such as 1 survive a round trip through `normalize` exactly.
            value = float(f"{value:.14g}")
        return min(max(value, self.low), self.high)


def denormalize_value(distribution: BaseDistribution, normalized_value: float) -> Any:
    """Map `normalized_value` from [0, 1] to a value of `distribution`, as a trial suggests it."""
    return distribution.to_external_repr(ParamTransform(distribution).denormalize(normalized_value))


def _is_ordinal(choices: Sequence[Any]) -> bool:
    """Return whether `choices` are enough ascending numbers to assume that neighbors correlate."""
    are_numbers = all(type(choice) in (int, float) for choice in choices)
    return are_numbers and len(choices) >= _MIN_ORDINAL_VALUES and list(choices) == sorted(choices)


class SearchSpaceTransform:
    """Maps a search space to the unit hypercube. A point has NaN for a missing parameter.

    Attributes:
        axes: The transform of each parameter, in column order.
        unordered: A mask of the categorical parameters, shape (n_params,).
    """

    def __init__(self, space: Distributions) -> None:
        self.axes = {name: ParamTransform(distribution) for name, distribution in space.items()}
        self.unordered = np.array([axis.is_categorical for axis in self.axes.values()], bool)

    def __len__(self) -> int:
        return len(self.axes)

    @property
    def n_points(self) -> float:
        """The size of the space, which is infinite if any parameter is continuous."""
        return math.prod(axis.value_count for axis in self.axes.values())

    def select_params(self, params: InternalParams) -> InternalParams:
        """Return the entries of `params` that belong to this space."""
        return {name: value for name, value in params.items() if name in self.axes}

    def encode(self, params: InternalParams) -> Array:
        """Return the point of `params`, shape (n_params,)."""
        return np.array(
            [
                axis.normalize(params[name]) if name in params else np.nan
                for name, axis in self.axes.items()
            ]
        )

    def decode(self, point: Array) -> InternalParams:
        return {
            name: axis.denormalize(coordinate)
            for (name, axis), coordinate in zip(self.axes.items(), point, strict=True)
        }

    def make_search_space(self, inner_names: Collection[str] = ()) -> SearchSpace:
        """Return the optimizer's space, with a ridge for each C and gamma on a log scale."""
        dimensions = [
            dataclasses.replace(axis.dimension, is_inner=name in inner_names)
            for name, axis in self.axes.items()
        ]
        log_columns = {name: k for k, (name, axis) in enumerate(self.axes.items()) if axis.log}
        ridges = [
            Ridge(column, log_columns[get_sibling_name(name, "gamma")])
            for name, column in log_columns.items()
            if is_penalty(name) and get_sibling_name(name, "gamma") in log_columns
        ]
        return SearchSpace(dimensions, ridges)


def have_overlapping_ranges(first: BaseDistribution, second: BaseDistribution) -> bool:
    first_axis, second_axis = ParamTransform(first), ParamTransform(second)
    return first_axis.low < second_axis.high and second_axis.low < first_axis.high


def merge_distributions(first: BaseDistribution, second: BaseDistribution) -> BaseDistribution:
    """Return a distribution that covers both, or `second` if their type, scale or grid differ."""
    if not isinstance(second, FloatDistribution | IntDistribution):
        return second
    if type(first) is not type(second):
        return second
    previous: Any = first
    is_aligned = second.step is None or (previous.low - second.low) % second.step == 0
    if (previous.log, previous.step) != (second.log, second.step) or not is_aligned:
        return second
    low = min(previous.low, second.low)
    high = max(previous.high, second.high)
    merged: BaseDistribution = type(previous)(low, high, log=previous.log, step=previous.step)
    return merged
