"""Maps the cells of a categorical column to the categories of the training data."""

import re
import warnings
from collections import defaultdict
from collections.abc import Sequence

import pandas as pd

from optuna_nrga._utils import Array
from optuna_nrga.io.cells import (
    is_missing,
    is_number,
    make_class_key,
    make_label_key,
    make_match_key,
)
from optuna_nrga.io.table import Column

# A numeric category is the `str` of its key, such as "(3.1, '3.10')".
_NUMERIC_CATEGORY_PATTERN = re.compile(r"\((\S+), '.*'\)")


def normalize_categories(column: Column, training_categories: Sequence[str] | None) -> Array:
    """Return the category of each row, spelled as in `training_categories` if it is among them.

    Numbers are compared by value, unless the training file has several spellings of that value,
    such as 3.1 and 3.10.

    Args:
        training_categories: `None` if `column` is from the training file itself.
    """
    known_categories = set(training_categories or ())
    category_by_match_key = {
        make_match_key(category): category for category in training_categories or ()
    }
    if na_categories := sorted(filter(_is_pandas_na_value, known_categories)):
        category_by_match_key.setdefault("", na_categories[0])
    class_keys_by_label_key = defaultdict(set)
    if training_categories is None:
        for cell in filter(is_number, column.text_counts):
            class_keys_by_label_key[make_label_key(cell)].add(make_class_key(cell))

    def get_category(cell: str) -> str:
        if is_number(cell):
            exact_category = str(make_class_key(cell))
            label_key = make_label_key(cell)
            if exact_category in known_categories or len(class_keys_by_label_key[label_key]) > 1:
                cell = exact_category
            else:
                cell = str(label_key)
        if cell in known_categories:
            return cell
        return category_by_match_key.get("" if is_missing(cell) else make_match_key(cell), cell)

    if training_categories:
        unknown_count = sum(
            count
            for cell, count in column.text_counts.items()
            if get_category(cell) not in known_categories
        )
        if 2 * unknown_count > len(column.row_numbers):
            warnings.warn(
                f"Most values of column {column.name!r} do not occur in the training file.",
                stacklevel=2,
            )
    return column.map_texts(get_category)


def check_categories_preserved(column: Column, training_categories: Sequence[str]) -> None:
    """Raise ValueError if pandas has merged several categories in a data frame's column."""
    na_categories = sorted(filter(_is_pandas_na_value, training_categories))
    if (
        len(na_categories) > 1
        and pd.isna(column.cells).any()
        and column.text_counts.keys().isdisjoint(na_categories)
    ):
        problem = f"missing values, which could be any of the categories {na_categories}"
    elif column.values is not None and _has_numerically_equal_categories(training_categories):
        problem = "a numeric dtype, but some of its categories are spellings of the same number"
    else:
        return
    raise ValueError(
        f"Column {column.name!r} has {problem}. Pass the file's path, or read the file with "
        "dtype=str and keep_default_na=False."
    )


def _is_pandas_na_value(category: str) -> bool:
    """Return whether `pandas.read_csv` parses `category` as a missing value."""
    return is_missing(category) or category == "None"


def _has_numerically_equal_categories(categories: Sequence[str]) -> bool:
    matches = map(_NUMERIC_CATEGORY_PATTERN.fullmatch, categories)
    values = [match[1] for match in matches if match]
    return len(set(values)) < len(values)
