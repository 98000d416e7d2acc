"""The mapping from a file's columns to features and a target."""

import functools
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from optuna_nrga._utils import Array
from optuna_nrga.io.categories import normalize_categories
from optuna_nrga.io.cells import (
    is_missing,
    is_typed_value,
    make_class_key,
    make_label_key,
    make_match_key,
)
from optuna_nrga.io.class_labels import CLASSIFICATION_HINT
from optuna_nrga.io.column_types import CATEGORICAL_HINT, find_decimal_separators
from optuna_nrga.io.data_file import Dialect, read_data_file
from optuna_nrga.io.dates import parse_epoch_days
from optuna_nrga.io.delimited.dialect import ExpectedFormat
from optuna_nrga.io.table import MAX_MAGNITUDE, Column, SparseData, Table


@dataclass
class Schema:
    """The columns of a training file, which are inferred once and then applied to other files.

    The field names are the keys in model files and pickles, and the values are built-in types.
    The order of the features is `numeric`, `dates`, `categorical`, `texts`.

    Attributes:
        columns: The names of all columns of the training file, including the target.
        labels: The class labels. A label's index is its class code. Empty for regression.
        marks: The decimal separators of the training file.
        indices: The feature indices that occur in the training file, if it is in LIBSVM format.
        dates: The format of each date column.
        sep: The column separator of the training file.
    """

    target: str
    columns: list[str] = field(default_factory=list)
    has_header: bool = False
    numeric: list[str] = field(default_factory=list)
    categorical: list[str] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    marks: str = ""
    indices: list[int] = field(default_factory=list)
    dates: dict[str, str] = field(default_factory=dict)
    texts: list[str] = field(default_factory=list)
    sep: str = ""

    @property
    def feature_names(self) -> list[str]:
        return [*self.numeric, *self.dates, *self.categorical, *self.texts]

    @functools.cached_property
    def _column_indices(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.columns)}

    def read_file(self, path: Path, dialect: Dialect) -> Table | SparseData:
        """Read a file that is expected to have the columns of the training file."""
        return read_data_file(
            path,
            dialect,
            self._detect_header,
            label_columns=[*self.categorical, self.target],
            # A single text or categorical column must not be split at its spaces.
            allow_whitespace=bool(self.numeric) or len(self.columns) > 2,
            expected_format=ExpectedFormat(self.sep, len(self.columns)),
        )

    def _detect_header(self, rows: Sequence[Sequence[str]]) -> bool:
        first_row = rows[0]
        feature_keys = set(map(make_match_key, self.feature_names))
        matching_keys = feature_keys & set(map(make_match_key, first_row))
        if self.has_header and matching_keys == feature_keys:
            return True
        if any(map(is_typed_value, first_row)) or any(map(is_missing, first_row[1:])):
            return False
        return bool(self.numeric or self.dates or (self.has_header and matching_keys))

    def extract_features(
        self, data: Table | SparseData, training_categories: Mapping[str, Sequence[str]] = {}
    ) -> Any:
        """Return the pipeline's input, of shape (n_rows, n_features).

        It is a sparse array for LIBSVM data, a data frame if there are categorical or text
        columns, and otherwise an array.

        Args:
            training_categories: By column name, the categories that the pipeline was fitted on.
        """
        if isinstance(data, SparseData) != bool(self.indices):
            data_format = "a LIBSVM file" if self.indices else "a table"
            raise ValueError(f"The model was tuned on {data_format}, so the input must be one too.")
        if isinstance(data, SparseData):
            return _select_sparse_columns(data.X, np.array(self.indices))
        self._check_target_position(data)
        numeric_columns = [self.get_column(data, name) for name in self.numeric]
        decimal_separators = (
            find_decimal_separators(numeric_columns) or self.marks or data.default_decimal_separator
        )
        features = [
            column.parse_numbers(decimal_separators, CATEGORICAL_HINT) for column in numeric_columns
        ]
        for name, date_format in self.dates.items():
            features.append(parse_epoch_days(self.get_column(data, name), date_format))
        if not self.categorical and not self.texts:
            return np.array(features).T
        for name in self.categorical:
            column = self.get_column(data, name)
            features.append(normalize_categories(column, training_categories.get(name)))
        for name in self.texts:
            features.append(self.get_column(data, name).map_texts(str))
        return pd.DataFrame(dict(enumerate(features)))

    def extract_targets(self, data: Table | SparseData) -> Array:
        return self.encode_targets(self.get_target_column(data))

    def get_target_column(self, data: Table | SparseData) -> Column:
        return data.target if isinstance(data, SparseData) else self.get_column(data, self.target)

    def encode_targets(self, column: Column) -> Array:
        """Return the regression targets or the class codes as floats, with NaN if missing."""
        if not self.labels:
            decimal_separators = find_decimal_separators([column]) or self.marks
            return column.parse_numbers(decimal_separators, CLASSIFICATION_HINT)
        code_by_label = {label: self.get_class_code(label) for label in column.text_counts}
        unknown_labels = [
            label for label, code in code_by_label.items() if code == len(self.labels)
        ]
        if unknown_labels:
            problem = f"is not one of the classes {self.labels[:10]}."
            error = column.make_cell_error(min(unknown_labels), problem)
            if len(unknown_labels) == len(code_by_label):
                raise error
            warnings.warn(str(error), stacklevel=2)
        return column.map_texts(lambda label: code_by_label.get(label, np.nan), float)

    def get_class_code(self, label: str) -> int:
        """Return the index of `label` in `labels`, in any spelling, or `len(labels)` if unknown."""
        for make_key in (make_class_key, make_label_key, make_match_key):
            key = make_key(label)
            codes = [code for code, known in enumerate(self.labels) if make_key(known) == key]
            if len(codes) == 1:
                return codes[0]
        return len(self.labels)

    def get_column(self, table: Table, name: str) -> Column:
        """Return the column of `table` that corresponds to the training file's column `name`."""
        if not self._can_match_by_name(table):
            return self._get_column_by_position(table, name)
        if column := table.find_column(name):
            return column
        raise ValueError(
            f"The table has no column {name!r}. If it has no header, pass --no-header."
        )

    def _can_match_by_name(self, table: Table) -> bool:
        return table.has_header and self.has_header

    def _get_column_by_position(self, table: Table, name: str) -> Column:
        # A trailing empty column is either missing values or the effect of trailing separators.
        columns = [*table.columns, *table.trailing_empty_columns]
        possible_column_counts = range(len(table.columns), len(columns) + 1)
        index = self._column_indices[name]
        candidate_indices = set()
        if len(self.columns) in possible_column_counts:  # The table includes the target.
            candidate_indices.add(index)
        if len(self.columns) - 1 in possible_column_counts and name != self.target:
            follows_target = index > self._column_indices[self.target]
            candidate_indices.add(index - 1 if follows_target else index)
        if len(candidate_indices) == 1:
            return columns[candidate_indices.pop()]
        if candidate_indices:
            raise ValueError(
                "The last column is empty, so it is ambiguous whether the table includes the "
                f"target column {self.target!r}."
            )
        raise ValueError(
            f"The table has {len(table.columns)} columns, but the training file had "
            f"{len(self.columns)} including the target, and there is no header to match them by. "
            "If the file was parsed incorrectly, pass --header or --sep."
        )

    def _check_target_position(self, table: Table) -> None:
        """Raise ValueError if columns are matched by position, and the target's has no label."""
        if not self.labels or self._can_match_by_name(table):
            return
        if len(table.columns) != len(self.columns):
            return
        class_count = len(self.labels)
        texts = list(self.get_column(table, self.target).text_counts)[: class_count + 1]
        # A constant column is accepted as a placeholder for the target.
        if len(texts) > 1 and all(self.get_class_code(text) == class_count for text in texts):
            column_number = self._column_indices[self.target] + 1
            raise ValueError(
                f"The columns are matched by position, so column {column_number} should be the "
                f"target, but {texts[0]!r} is not one of {self.labels[:10]}."
            )


def _select_sparse_columns(X: Any, indices: Array) -> Any:
    """Return `X[:, indices]` for sorted `indices`, at a cost independent of the largest index."""
    X = X.tocoo()
    is_valid = np.abs(X.data) <= MAX_MAGNITUDE
    if not is_valid.all():
        row_number = X.row[~is_valid][0] + 1
        raise ValueError(
            f"Row {row_number} has a value that is NaN or whose magnitude exceeds "
            f"{MAX_MAGNITUDE:g}."
        )
    is_selected = np.isin(X.col, indices, kind="sort")
    row_indices = X.row[is_selected].astype(np.int32)
    column_indices = np.searchsorted(indices, X.col[is_selected]).astype(np.int32)
    return sparse.csr_array(
        (X.data[is_selected], (row_indices, column_indices)), shape=(X.shape[0], len(indices))
    )
