"""Infers whether a column holds numbers, dates, categories or free text."""

import itertools
import re
from collections.abc import Sequence
from typing import Literal

import numpy as np

from optuna_nrga.io.cells import (
    BOOLEAN_VALUES,
    infer_decimal_separators,
    is_date,
    is_number,
    is_zero_padded,
)
from optuna_nrga.io.table import Column

ColumnType = Literal["numeric", "dates", "categorical", "texts"]
"""The name of the `Schema` field that lists the columns of a type."""

CATEGORICAL_HINT = " If the column holds categories, name it with --categorical."

_SAMPLE_SIZE = 2000  # The number of unique texts that the type is inferred from.

# Values such as "5kg" make a column numeric only above both of these limits.
_UNIT_VALUE_COUNT_THRESHOLD = 10
_UNIT_VALUE_FRACTION_THRESHOLD = 0.8

# Free text has a mean word count, and a number of unique texts that grows with the row count.
_TEXT_MIN_WORD_COUNT = 3
_TEXT_MIN_UNIQUE_COUNT = 20
_TEXT_MIN_UNIQUE_FRACTION = 0.2
_TEXT_SUFFICIENT_UNIQUE_COUNT = 100

_FORMATTED_NUMBER_PATTERN = re.compile(
    r"[-+(\u2212]?[$€£¥]? ?[-+]?\d[\d.,' ]*([eE][-+]?\d+)?([%$€£)]| [^\d\s]{1,5})?"
)
_NUMBER_WITH_UNIT_PATTERN = re.compile(r"[-+]?\d[\d.,]*[^\d\s]{1,5}")
_TIME_OF_DAY_PATTERN = re.compile(r"([01]?\d|2[0-3]):[0-5]\d(:[0-5]\d)?")


def _sample_text_counts(column: Column) -> dict[str, int]:
    return dict(itertools.islice(column.text_counts.items(), _SAMPLE_SIZE))


def is_mostly_numeric(column: Column) -> bool:
    """Return whether most cells are numbers, including those with a currency or a unit."""
    if column.is_nominal:
        return False
    if column.values is not None:
        return True
    counts = _sample_text_counts(column)
    numbers = {
        text for text in counts if is_number(text) or _FORMATTED_NUMBER_PATTERN.fullmatch(text)
    }
    if 2 * sum(counts[text] for text in numbers) > sum(counts.values()):
        return True
    # "1st" and "2nd" are categories, but dozens of values such as "5kg" are not. Counting unique
    # texts also detects numbers in a column whose most frequent cell is a placeholder.
    numbers.update(filter(_NUMBER_WITH_UNIT_PATTERN.fullmatch, counts))
    threshold = max(_UNIT_VALUE_COUNT_THRESHOLD, _UNIT_VALUE_FRACTION_THRESHOLD * len(counts))
    return len(numbers) > threshold


def infer_column_type(column: Column) -> ColumnType:
    if column.is_nominal:
        return "categorical"
    if column.values is not None:
        return "numeric"
    counts = _sample_text_counts(column)
    if all(text.lower() in BOOLEAN_VALUES for text in counts):
        return "numeric"
    date_count = sum(count for text, count in counts.items() if is_date(text))
    if 2 * date_count > sum(counts.values()) or all(map(_TIME_OF_DAY_PATTERN.fullmatch, counts)):
        return "dates"
    if is_mostly_numeric(column):
        has_decimals = any("." in text or "," in text for text in counts)
        is_identifier = not has_decimals and any(map(is_zero_padded, column.text_counts))
        return "categorical" if is_identifier else "numeric"
    return "texts" if _is_free_text(list(counts), len(column.row_numbers)) else "categorical"


def _is_free_text(unique_texts: list[str], row_count: int) -> bool:
    mean_word_count = np.mean([len(text.split()) for text in unique_texts])
    min_unique_count = max(
        _TEXT_MIN_UNIQUE_COUNT,
        min(_TEXT_MIN_UNIQUE_FRACTION * row_count, _TEXT_SUFFICIENT_UNIQUE_COUNT),
    )
    return bool(mean_word_count >= _TEXT_MIN_WORD_COUNT) and len(unique_texts) >= min_unique_count


def find_decimal_separators(columns: Sequence[Column]) -> str:
    """Return the decimal separators in those of `columns` that the reader left unparsed."""
    text_columns = (column for column in columns if column.values is None)
    return infer_decimal_separators(text for column in text_columns for text in column.text_counts)
