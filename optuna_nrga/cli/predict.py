"""The `predict` command. It never imports Optuna, and imports numba only for a large file."""

import argparse
import csv
import sys
from typing import Any, NamedTuple

import numpy as np

from optuna_nrga._utils import Array
from optuna_nrga.cli.console import prefix_errors_with_path
from optuna_nrga.cli.file_options import make_dialect
from optuna_nrga.io import (
    Column,
    Schema,
    SparseData,
    Table,
    TunedModel,
    escape_formula,
    load_model,
)

_PROBABILITY_DECIMALS = 6


class _OutputColumn(NamedTuple):
    name: str
    cells: list[Any]


def run_command(args: argparse.Namespace) -> None:
    with prefix_errors_with_path(args.model):
        model = load_model(args.model)
    with prefix_errors_with_path(args.file):
        data = model.schema.read_file(args.file, make_dialect(args))
        kept_columns = _take_kept_columns(data, args.keep, model.schema)
        prediction_columns = _predict_columns(model, data)
        copied_columns = [
            _OutputColumn(column.name, list(map(escape_formula, column.get_raw_texts())))
            for column in kept_columns
        ]
    _print_csv([*copied_columns, *prediction_columns], data.nonempty_row_mask)


def _take_kept_columns(data: Table | SparseData, names: list[str], schema: Schema) -> list[Column]:
    """Return the columns of `--keep`, and remove them from `data` if they would shift features."""
    if isinstance(data, SparseData):
        if names:
            raise ValueError(f"A LIBSVM file has no columns, so --keep {names[0]} is invalid.")
        return []
    kept_columns = [data.resolve_column(name) for name in names]
    is_matched_by_position = data.has_header and not schema.has_header
    remaining_count = len(data.columns) - len(kept_columns)
    if is_matched_by_position and remaining_count == len(schema.columns) - 1:
        data.columns = [column for column in data.columns if column not in kept_columns]
    return kept_columns


def _predict_columns(model: TunedModel, data: Table | SparseData) -> list[_OutputColumn]:
    """Return the predictions, followed by the probability of each class if the model has them."""
    labels = model.schema.labels
    predictions = model.call_pipeline("predict", data).tolist()
    if labels:
        escaped_labels = [escape_formula(label) for label in labels]
        predictions = [escaped_labels[code] for code in predictions]
    columns = [_OutputColumn("prediction", predictions)]
    if hasattr(model, "predict_proba"):
        probabilities = model.call_pipeline("predict_proba", data).round(_PROBABILITY_DECIMALS)
        for label, cells in zip(labels, probabilities.T.tolist(), strict=True):
            columns.append(_OutputColumn(f"P({label})", cells))
    return columns


def _print_csv(columns: list[_OutputColumn], nonempty_row_mask: Array) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    if len(columns) > 1:
        writer.writerow(escape_formula(column.name) for column in columns)
    rows = zip(*(column.cells for column in columns), strict=True)
    # Empty rows are printed so that the output aligns with the input, except at the end.
    row_mask = np.trim_zeros(nonempty_row_mask, "b").tolist()
    writer.writerows(next(rows) if is_nonempty else () for is_nonempty in row_mask)
