"""Reads a training file into the features, targets and groups of a search."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from optuna_nrga._utils import Array, take_rows
from optuna_nrga.io.column_types import infer_column_type
from optuna_nrga.io.data_file import Dialect, read_data_file
from optuna_nrga.io.dates import infer_date_format, parse_epoch_days
from optuna_nrga.io.delimited.header import detect_header
from optuna_nrga.io.schema import Schema
from optuna_nrga.io.schema_inference import (
    ColumnOptions,
    infer_sparse_schema,
    infer_table_schema,
    resolve_column_roles,
)
from optuna_nrga.io.table import Column, SparseData, Table


@dataclass(frozen=True)
class TrainingData:
    """The rows of a training file that have a target. With `time_order`, they are sorted by time.

    Attributes:
        X: The features, of shape (n_rows, n_features).
        y: The regression targets or the class codes, of shape (n_rows,).
        groups: The group of each row. With `time_order`, it is the row's time.
        row_numbers: The 1-based number of each row among the file's rows.
        unlabelled_row_count: The number of rows that were excluded for a missing target.
        groups_column_name: The name of the column that `ColumnOptions.groups` selects.
        time_column_name: The name of the column that `ColumnOptions.time_order` selects.
        notes: Messages for the user about excluded and suspicious columns and lines.
    """

    schema: Schema
    X: Any
    y: Array
    groups: Array | None
    row_numbers: Array
    unlabelled_row_count: int
    groups_column_name: str | None
    time_column_name: str | None
    notes: list[str]


class LabelledRows(NamedTuple):
    """The rows that have a target. `mask` selects them from the original rows."""

    X: Any
    y: Array
    mask: Array

    @property
    def excluded_count(self) -> int:
        return len(self.mask) - len(self.y)


def select_labelled_rows(X: Any, y: Array, is_classification: bool) -> LabelledRows:
    """Exclude the rows in which `y` is NaN, and cast class codes to integers."""
    mask = ~np.isnan(y)
    if not mask.any():
        raise ValueError("The target is missing in every row.")
    if not mask.all():
        X, y = X[mask], y[mask]
    return LabelledRows(X, y.astype(int if is_classification else float), mask)


def read_training_data(path: Path, dialect: Dialect, options: ColumnOptions) -> TrainingData:
    """Read a file, infer its schema, and extract its features, targets and groups."""
    data = _read_training_file(path, dialect, options)
    groups_column = time_column = None
    if isinstance(data, Table):
        roles = resolve_column_roles(data, options)
        groups_column, time_column = roles.groups, roles.time_order
        schema, notes = infer_table_schema(data, roles, options.task)
    else:
        schema, notes = infer_sparse_schema(data, options.task), []

    labelled_rows = select_labelled_rows(
        schema.extract_features(data), schema.extract_targets(data), bool(schema.labels)
    )
    X, y, mask = labelled_rows
    row_numbers = 1 + np.flatnonzero(data.nonempty_row_mask)[mask]
    groups = groups_column.map_texts(str, str)[mask] if groups_column else None
    if time_column:
        times = _parse_times(time_column, schema.marks, mask)
        order = times.argsort(kind="stable")
        X, y = take_rows(X, order), y[order]
        groups = times[order]
        row_numbers = row_numbers[order]
    return TrainingData(
        schema=schema,
        X=X,
        y=y,
        groups=groups,
        row_numbers=row_numbers,
        unlabelled_row_count=labelled_rows.excluded_count,
        groups_column_name=groups_column.name if groups_column else None,
        time_column_name=time_column.name if time_column else None,
        notes=notes,
    )


def _read_training_file(path: Path, dialect: Dialect, options: ColumnOptions) -> Table | SparseData:
    label_columns = [
        name for name in (options.target, options.groups, *options.categorical) if name
    ]
    specified_columns = [*label_columns, *options.drop]
    if options.time_order:
        specified_columns.append(options.time_order)
    expected_names = [name for name in specified_columns if not name.isdigit()]
    header_detector = functools.partial(detect_header, expected_names=expected_names)
    data = read_data_file(path, dialect, header_detector, label_columns)
    if isinstance(data, SparseData) and specified_columns:
        raise ValueError(
            f"A LIBSVM file has no columns, so column {specified_columns[0]!r} cannot be selected."
        )
    return data


def _parse_times(column: Column, decimal_separators: str, row_mask: Array) -> Array:
    """Return the dates or the numbers of the rows in `row_mask` as floats."""
    if infer_column_type(column) == "dates":
        times = parse_epoch_days(column, infer_date_format(column))
    else:
        times = column.parse_numbers(decimal_separators, " --time-order takes dates or numbers.")
    times = times[row_mask]
    missing_row_numbers = column.row_numbers[row_mask][np.isnan(times)]
    if len(missing_row_numbers):
        raise ValueError(
            f"Column {column.name!r}, row {missing_row_numbers[0]}: --time-order needs a time, "
            "but the value is missing."
        )
    return times
