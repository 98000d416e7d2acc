"""Reads the training file that the options specify, and reports how it was interpreted."""

import argparse
import textwrap
from pathlib import Path

import numpy as np

from optuna_nrga.cli.console import prefix_errors_with_path, print_to_stderr
from optuna_nrga.cli.file_options import make_dialect
from optuna_nrga.io import ColumnOptions, TrainingData, format_names, read_training_data

_REPORT_LINE_WIDTH = 100


def load_training_file(args: argparse.Namespace) -> TrainingData:
    """Read `args.file`, and print a description of its rows and columns to standard error."""
    if args.groups and args.time_order:
        raise ValueError("Pass either --groups or --time-order, not both.")
    column_options = ColumnOptions(
        target=args.target,
        drop=args.drop,
        categorical=args.categorical,
        groups=args.groups,
        time_order=args.time_order,
        task=args.task,
    )
    with prefix_errors_with_path(args.file):
        data = read_training_data(args.file, make_dialect(args), column_options)
    report_unlabelled_rows(data.unlabelled_row_count)
    lines = [
        _describe_file(data, args.file),
        _describe_target(data),
        *_describe_columns(data),
        *data.notes,
    ]
    for line in lines:
        print_to_stderr(
            textwrap.fill(line, _REPORT_LINE_WIDTH, subsequent_indent="  ", break_long_words=False)
        )
    return data


def report_unlabelled_rows(row_count: int) -> None:
    if row_count:
        print_to_stderr(f"Excluded rows with no target: {row_count:,}")


def _describe_file(data: TrainingData, path: Path) -> str:
    if data.schema.indices:
        file_format = "LIBSVM format"
    elif data.schema.has_header:
        file_format = "the first line is the header"
    else:
        file_format = "no header: the first line is data; see --header"
    return f"Read {len(data.y):,} rows from {path} ({file_format})"


def _describe_target(data: TrainingData) -> str:
    schema = data.schema
    name = schema.target if schema.has_header or schema.indices else f"column {schema.target}"
    if not schema.labels:
        return f"Target: {name}; regression: {data.y.min():g} to {data.y.max():g}"
    class_counts = zip(schema.labels, np.bincount(data.y).tolist(), strict=True)
    classes = [f"{label} ({count:,})" for label, count in class_counts]
    return f"Target: {name}; classification: {format_names(classes)}"


def _describe_columns(data: TrainingData) -> list[str]:
    schema = data.schema
    names_by_title = {
        "Numeric features": list(map(str, schema.indices)),
        "Numeric columns": schema.numeric,
        "Date columns": list(schema.dates),
        "Categorical columns": schema.categorical,
        "Text columns": schema.texts,
    }
    if data.groups_column_name is not None:
        names_by_title["Groups"] = [data.groups_column_name]
    if data.time_column_name is not None:
        names_by_title["Time order"] = [data.time_column_name]
    return [
        f"{title} ({len(names):,}): {format_names(names)}"
        for title, names in names_by_title.items()
        if names
    ]
