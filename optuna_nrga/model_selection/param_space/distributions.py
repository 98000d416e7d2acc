"""Converts the user's parameter specifications to distributions that any storage can hold."""

import re
from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.trial import BaseTrial

from optuna_nrga.nested_study import suggest_constant
from optuna_nrga.samplers import ParamTransform, denormalize_value

Distributions = dict[str, BaseDistribution]

_TAIL_PROBABILITY = 1e-3  # An open end of a SciPy distribution is truncated at this probability.
_LOG_SCALE_RATIO = 100.0  # A positive range with a larger high / low is searched on a log scale.


class Parameter(NamedTuple):
    """One parameter of the user's search space.

    Attributes:
        distribution: Has a string label for each choice that a storage cannot hold, which is
            anything but a number, a string or `None`.
        objects_by_label: The original choice for each of those labels.
    """

    distribution: BaseDistribution
    objects_by_label: dict[str, Any]

    def resolve_label(self, value: Any) -> Any:
        """Return the object for `value` if it is a label, and `value` otherwise."""
        return self.objects_by_label.get(value, value) if isinstance(value, str) else value


def parse_parameter(name: str, specification: Any) -> Parameter:
    """Parse an Optuna or SciPy distribution, a list, tuple, range or array, or a single value."""
    if isinstance(specification, FloatDistribution | IntDistribution):
        return Parameter(specification, {})
    if hasattr(specification, "ppf"):
        return Parameter(_convert_scipy_distribution(name, specification), {})
    if isinstance(specification, CategoricalDistribution):
        return _make_categorical_parameter(specification.choices)

    is_sequence = isinstance(specification, list | tuple | range) or np.ndim(specification) > 0
    choices = list(specification) if is_sequence else [specification]
    if not choices:
        raise ValueError(f"space[{name!r}] has no values: got {specification!r}.")
    if all(isinstance(choice, Real) for choice in choices):
        choices = sorted(set(choices))
    return _make_categorical_parameter(choices)


def _make_categorical_parameter(choices: Sequence[Any]) -> Parameter:
    string_choices = [choice for choice in choices if isinstance(choice, str)]
    stored_choices = []
    objects_by_label: dict[str, Any] = {}
    for choice in choices:
        value = choice.item() if isinstance(choice, np.generic) else choice
        if isinstance(value, bool | int | float | str | None):
            stored_choices.append(value)
            continue
        label = _make_label(choice)
        while label in objects_by_label or label in string_choices:
            label += "'"
        objects_by_label[label] = choice
        stored_choices.append(label)
    return Parameter(CategoricalDistribution(stored_choices), objects_by_label)


def _make_label(choice: Any) -> str:
    """Return `repr(choice)` on one line and without addresses, which differ between processes."""
    without_addresses = re.sub(r" at 0x\w+", "", repr(choice))
    return re.sub(r"\s+", " ", without_addresses)


def _convert_scipy_distribution(name: str, scipy_distribution: Any) -> BaseDistribution:
    """Return the support of a SciPy distribution as a range. Its density is ignored."""
    low, high = scipy_distribution.support()
    # Zero is invalid for C, gamma and nu, but uniform(0, 10) is a common way to specify them.
    is_low_open = not np.isfinite(low) or (low == 0 and name.endswith(("C", "gamma", "nu")))
    if is_low_open:
        low = scipy_distribution.ppf(_TAIL_PROBABILITY)
    if not np.isfinite(high):
        high = scipy_distribution.isf(_TAIL_PROBABILITY)

    if hasattr(scipy_distribution, "pmf"):
        integer_low = 1 if is_low_open and low == 0 else int(low)
        return IntDistribution(integer_low, int(high))
    family = getattr(scipy_distribution, "dist", scipy_distribution).name
    is_log = family in ("loguniform", "reciprocal") or high > _LOG_SCALE_RATIO * low > 0
    return FloatDistribution(float(low), float(high), log=is_log)


def suggest_param(trial: BaseTrial, name: str, distribution: BaseDistribution) -> Any:
    """Call the `suggest_*` method of `trial` that corresponds to `distribution`."""
    if isinstance(distribution, CategoricalDistribution):
        return trial.suggest_categorical(name, distribution.choices)
    assert isinstance(distribution, FloatDistribution | IntDistribution)
    if isinstance(distribution, FloatDistribution) and distribution.low == distribution.high:
        return suggest_constant(trial, name, distribution.low, distribution.log)
    suggest: Any = (
        trial.suggest_int if isinstance(distribution, IntDistribution) else trial.suggest_float
    )
    return suggest(
        name, distribution.low, distribution.high, step=distribution.step, log=distribution.log
    )


def suggest_params(trial: BaseTrial, distributions: Distributions) -> dict[str, Any]:
    return {
        name: suggest_param(trial, name, distribution)
        for name, distribution in distributions.items()
    }


def get_choices_or_bounds(distribution: BaseDistribution) -> list[Any]:
    """Return all choices of a categorical distribution, or the two bounds of a numerical one."""
    if isinstance(distribution, CategoricalDistribution):
        return list(distribution.choices)
    transform = ParamTransform(distribution)
    return [distribution.to_external_repr(bound) for bound in (transform.low, transform.high)]


def contains_value(distribution: BaseDistribution | None, value: Any) -> bool:
    return distribution is not None and find_nearest_value(distribution, value) == value


def find_nearest_value(distribution: BaseDistribution, value: Any) -> Any:
    """Return the value of `distribution` that is nearest to `value`.

    A non-numeric `value` that is not among the choices has no distance to any value. The result is
    then the first choice, or the midpoint of the range.
    """
    choices: Any = getattr(distribution, "choices", None)
    is_numeric = isinstance(value, Real) and not isinstance(value, bool)
    if not choices:
        if not is_numeric:
            return denormalize_value(distribution, 0.5)
        normalized_value = ParamTransform(distribution).normalize(float(value))
        return denormalize_value(distribution, normalized_value)
    if not is_numeric:
        is_choice = isinstance(value, str | bool | None) and value in choices
        return value if is_choice else choices[0]
    distances: Any = [
        abs(choice - value) if isinstance(choice, Real) else np.inf for choice in choices
    ]
    return choices[np.argmin(distances)]
