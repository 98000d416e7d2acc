"""Infers the `Schema` of a training file."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from optuna_nrga._utils import Array
from optuna_nrga.io.class_labels import infer_class_labels
from optuna_nrga.io.column_types import ColumnType, find_decimal_separators, infer_column_type
from optuna_nrga.io.dates import infer_date_format
from optuna_nrga.io.feature_pipeline import MAX_CATEGORY_COUNT
from optuna_nrga.io.schema import Schema
from optuna_nrga.io.table import Column, SparseData, Table, format_names

_IDENTIFIER_SAMPLE_SIZE = 200


class ColumnOptions(NamedTuple):
    """The roles that the user assigns to columns, each by its name or its 1-based number.

    Attributes:
        task: "classification", "regression", or `None` to infer the task from the target.
    """

    target: str | None = None
    drop: Sequence[str] = ()
    categorical: Sequence[str] = ()
    groups: str | None = None
    time_order: str | None = None
    task: str | None = None


class ColumnRoles(NamedTuple):
    """The columns of a table that `ColumnOptions` selects. `categorical` can overlap the others."""

    target: Column
    features: list[Column]
    dropped: list[Column]
    categorical: list[Column]
    groups: Column | None
    time_order: Column | None


def resolve_column_roles(table: Table, options: ColumnOptions) -> ColumnRoles:
    if len(table.columns) < 2:
        raise ValueError(
            "The table has only one column. Specify the separator with --sep, or remove any "
            "quotes that enclose whole lines."
        )
    groups = table.resolve_column(options.groups) if options.groups else None
    time_order = table.resolve_column(options.time_order) if options.time_order else None
    dropped = [table.resolve_column(name) for name in options.drop]
    categorical = [table.resolve_column(name) for name in options.categorical]
    reserved = (*dropped, groups, time_order)
    features = [column for column in table.columns if column not in reserved]
    if options.target:
        target = table.resolve_column(options.target)
    else:
        target = (features or table.columns)[-1]
    if target not in features:
        raise ValueError(
            f"The target {target.name!r} cannot be dropped, or used for --groups or --time-order."
        )
    features.remove(target)
    return ColumnRoles(target, features, dropped, categorical, groups, time_order)


def infer_sparse_schema(data: SparseData, task: str | None) -> Schema:
    indices = np.unique(data.X.indices).tolist()
    if not indices:
        raise ValueError("The file has no features.")
    return Schema("label", labels=infer_class_labels(data.target, task), indices=indices)


def infer_table_schema(
    table: Table, roles: ColumnRoles, task: str | None
) -> tuple[Schema, list[str]]:
    """Return the schema, and notes for the user about excluded and suspicious columns."""
    column_names = [column.name for column in table.columns]
    schema = Schema(roles.target.name, column_names, table.has_header, sep=table.separator)
    exclusions = [f"{column.name} (dropped)" for column in roles.dropped]
    numeric_columns = []
    notes = []
    for column in roles.features:
        if column.name:
            table.find_column(column.name)  # Raises if the name is not unique.
        column_type = "categorical" if column in roles.categorical else infer_column_type(column)
        if reason := _get_exclusion_reason(column, column_type):
            exclusions.append(f"{column.name or table.columns.index(column) + 1} ({reason})")
        elif column_type == "dates":
            schema.dates[column.name] = infer_date_format(column)
        else:
            getattr(schema, column_type).append(column.name)
            if column_type == "numeric":
                numeric_columns.append(column)
            if note := _make_column_note(column, column_type):
                notes.append(note)
    if not schema.feature_names:
        raise ValueError(f"No feature columns remain. Excluded: {format_names(exclusions)}.")
    decimal_separators = find_decimal_separators([roles.target, *numeric_columns])
    schema.marks = decimal_separators or table.default_decimal_separator
    schema.labels = infer_class_labels(roles.target, task, schema.marks)
    if exclusions:
        notes.insert(0, f"Excluded columns: {format_names(exclusions)}")
    if table.title_line_count:
        notes.append(f"Lines skipped above the header: {table.title_line_count}")
    return schema, notes


def _get_exclusion_reason(column: Column, column_type: ColumnType) -> str | None:
    """Return why `column` cannot be a feature, or `None` if it can."""
    if column.is_empty():
        return "empty"
    if column.name and column_type != "categorical":
        return None
    is_unique = len(column.text_counts) == len(column.row_numbers)
    if column.name:
        return "unique text in every row" if is_unique else None
    if not is_unique:
        raise ValueError(
            "A column has no name in the header. Add a name, or pass its number to --drop."
        )
    return "row names"


def _make_column_note(column: Column, column_type: ColumnType) -> str | None:
    if column_type == "categorical" and len(column.text_counts) > MAX_CATEGORY_COUNT:
        return (
            f"{column.name} has {len(column.text_counts):,} categories; all but the "
            f"{MAX_CATEGORY_COUNT - 1} most frequent are merged into one."
        )
    if column.values is not None and _are_unique_integers(column.values):
        return (
            f"{column.name} has a unique integer in every row. If it is a row identifier, "
            "exclude it with --drop."
        )
    return None


def _are_unique_integers(values: Array) -> bool:
    # Most columns fail on the first value or on a small sample, which avoids a full sort.
    return float(values[0]).is_integer() and all(
        (sample == sample.round()).all() and len(np.unique(sample)) == len(sample)
        for sample in (values[:_IDENTIFIER_SAMPLE_SIZE], values)
    )
