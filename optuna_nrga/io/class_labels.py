"""Infers the task from the target column, and lists the class labels."""

from collections import defaultdict

import numpy as np

from optuna_nrga._utils import Array
from optuna_nrga.io.cells import is_zero_padded, make_class_key, make_label_key, make_match_key
from optuna_nrga.io.column_types import is_mostly_numeric
from optuna_nrga.io.table import Column

CLASSIFICATION_HINT = " If the column holds classes, pass --task classification."

_SMALL_CLASS_COUNT = 10  # Up to this many unique values are always plausible as classes.

# More integers are classes only if each is frequent, and they cover most of their range.
_MIN_ROWS_PER_CLASS = 5
_MIN_RANGE_COVERAGE = 0.9

_MAX_SPELLING_CHECK_COUNT = 100  # With more unique texts, numbers can have several spellings.
_TYPO_FREQUENCY_RATIO = 0.1  # A spelling this rare, relative to another one, is a typo.


def infer_class_labels(
    target: Column, task: str | None, decimal_separators: str = "."
) -> list[str]:
    """Return the sorted class labels of `target`, or an empty list for regression.

    Args:
        task: "classification", "regression", or `None` to infer the task.
    """
    if task is None:
        task = _infer_task(target, decimal_separators)
    if task == "regression":
        return []
    counts = dict(sorted(target.text_counts.items(), key=lambda item: -item[1]))
    if not counts:
        raise ValueError(f"The target column {target.name!r} is empty.")
    _check_label_typos(target, counts)
    # In reverse order, the most frequent spelling of each class is assigned last.
    label_by_key = {make_class_key(label): label for label in reversed(counts)}
    class_count = len(label_by_key)
    row_count = sum(counts.values())
    if class_count < 2:
        raise ValueError(f"The target {target.name!r} has only one class, {next(iter(counts))!r}.")
    if class_count > max(row_count / 2, _SMALL_CLASS_COUNT):
        raise ValueError(
            f"The target {target.name!r} has {class_count:,} classes in {row_count:,} rows. "
            "Specify the target column with --target."
        )
    return [label_by_key[key] for key in sorted(label_by_key)]


def _infer_task(target: Column, decimal_separators: str) -> str:
    if not is_mostly_numeric(target):
        return "classification"
    if target.values is None:
        if len(target.text_counts) <= _MAX_SPELLING_CHECK_COUNT:
            _check_number_spellings(target)
        if any(map(is_zero_padded, target.text_counts)):
            return "classification"
    values = target.parse_numbers(decimal_separators, CLASSIFICATION_HINT)
    return "classification" if _are_class_labels(values) else "regression"


def _are_class_labels(values: Array) -> bool:
    """Return whether `values` are binary, a few integers, or consecutive integers from 0 or 1."""
    unique_values, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    if len(unique_values) <= 2:
        return True
    if (unique_values % 1).any():
        return False
    if len(unique_values) <= _SMALL_CLASS_COUNT:
        return True
    covers_range = len(unique_values) >= _MIN_RANGE_COVERAGE * (1 + np.ptp(unique_values))
    return bool(unique_values[0] in (0, 1) and covers_range and counts.min() >= _MIN_ROWS_PER_CLASS)


def _check_label_typos(target: Column, descending_counts: dict[str, int]) -> None:
    """Raise ValueError if a rare label differs from a frequent one only in case or spacing."""
    most_frequent_by_key: dict[str, str] = {}
    for label, count in descending_counts.items():
        most_frequent = most_frequent_by_key.setdefault(make_match_key(label), label)
        if count / _TYPO_FREQUENCY_RATIO <= descending_counts[most_frequent]:
            raise target.make_cell_error(
                label, f"looks like a misspelling of {most_frequent!r}. Use one spelling."
            )


def _check_number_spellings(target: Column) -> None:
    """Raise ValueError if texts such as 1.1 and 1.10 could be one value or different classes."""
    spellings_by_key = defaultdict(set)
    for label in target.text_counts:
        _, class_text = make_class_key(label)
        integer_text = label.lstrip("+").partition(".")[0]
        spellings_by_key[make_label_key(label)].add(class_text or integer_text)
    for spellings in spellings_by_key.values():
        if len(spellings) > 1:
            raise ValueError(
                f"The target {target.name!r} has one number written as "
                f"{' and '.join(sorted(spellings))}. Pass --task classification to treat them as "
                "different classes, or --task regression."
            )
