"""The `tune` command."""

import argparse
import shlex
from pathlib import Path
from typing import Any

from optuna_nrga.cli.console import prefix_errors_with_path, print_to_stderr
from optuna_nrga.cli.file_options import make_dialect
from optuna_nrga.cli.options import RANGE_PARAM_NAMES
from optuna_nrga.cli.output_files import check_output_paths
from optuna_nrga.cli.search_arguments import (
    get_kernel_names,
    is_scaling_restricted,
    make_search_arguments,
)
from optuna_nrga.cli.search_errors import convert_optuna_errors, decode_labels_in_errors
from optuna_nrga.cli.threshold import get_search_metric, make_search
from optuna_nrga.cli.training_file import load_training_file, report_unlabelled_rows
from optuna_nrga.cli.tune_report import print_report
from optuna_nrga.io import (
    Schema,
    TrainingData,
    TunedModel,
    make_label_key,
    save_model,
    select_labelled_rows,
)
from optuna_nrga.model_selection import NRGASearchCV, compute_digest
from optuna_nrga.model_selection.evaluation import DEFAULT_FOLD_COUNT
from optuna_nrga.storage import hide_password
from optuna_nrga.svm import export_libsvm
from optuna_nrga.visualization import dashboard


@convert_optuna_errors()
def run_command(args: argparse.Namespace) -> None:
    prefix = args.export_libsvm
    export_paths = [Path(f"{prefix}.model"), Path(f"{prefix}.range")] if prefix else []
    check_output_paths([*export_paths, args.model], args)
    data = load_training_file(args)
    schema = data.schema
    search_arguments = make_search_arguments(args, data)
    if export_paths:
        _check_exportable(args, schema)
    test_file = _TestFile(args, schema) if args.test else None

    search = make_search(
        args,
        data,
        **search_arguments,
        refit=bool(export_paths or args.model or args.test),
        storage=args.storage,
        study_name=_make_study_name(args, data, search_arguments),
        verbose=1,
    )
    _print_dashboard_command(search, args.storage)
    with decode_labels_in_errors(schema):
        search.fit(data.X, data.y, groups=data.groups)

    model = TunedModel(schema, getattr(search, "best_estimator_", None))
    if args.model:
        save_model(args.model, model)
        print_to_stderr(f"Saved the model as {args.model}")
    if export_paths:
        _export_libsvm_files(search, schema, *export_paths)
    test_score = None
    try:
        if test_file:
            test_score = test_file.compute_score(search, model)
    finally:  # The search result is printed even if the test file cannot be scored.
        print_report(args, search, schema, test_score)


class _TestFile:
    """The file of `--test`. The constructor validates it, so that errors precede the search."""

    def __init__(self, args: argparse.Namespace, schema: Schema) -> None:
        self._path = args.test
        with prefix_errors_with_path(self._path):
            self._data = schema.read_file(self._path, make_dialect(args))
            schema.extract_features(self._data)
            self._targets = schema.extract_targets(self._data)

    def compute_score(self, search: NRGASearchCV, model: TunedModel) -> float:
        with prefix_errors_with_path(self._path):
            X = model.extract_features(self._data)
            rows = select_labelled_rows(X, self._targets, bool(model.schema.labels))
            report_unlabelled_rows(rows.excluded_count)
            return search.score(rows.X, rows.y)


def _make_study_name(
    args: argparse.Namespace, data: TrainingData, search_arguments: dict[str, Any]
) -> str:
    """Return a name that depends on everything that affects a score, but not on the budget.

    Stored studies are resumed by this name, so the digest's input and the suffixes must not change.
    """
    ranges = [getattr(args, name) for name in RANGE_PARAM_NAMES]
    metric = get_search_metric(args)
    settings = metric, args.folds or DEFAULT_FOLD_COUNT, args.seed, get_kernel_names(args), ranges
    groups = None if args.time_order else data.groups
    fingerprint = compute_digest((data.X, data.y, groups, search_arguments["estimator"], settings))
    parts = [args.file.name[:100], fingerprint[:10]]
    if args.no_racing:
        parts.append("unraced")
    if is_scaling_restricted(args, data.schema):
        parts.append("libsvm")
    if args.time_order:
        parts.append("in-time")
    if search_arguments["scoring"] != metric:
        parts.append("first-class-positive")
    return "-".join(parts)


def _print_dashboard_command(search: NRGASearchCV, storage: str) -> None:
    action = "run" if dashboard.is_installed() else "install the 'dashboard' extra and run"
    command = f"optuna-dashboard {shlex.quote(hide_password(storage))}"
    print_to_stderr(f"To browse study {search.study_name}, {action}: {command}")


def _check_exportable(args: argparse.Namespace, schema: Schema) -> None:
    if schema.categorical or schema.texts or schema.dates or args.probabilities:
        raise ValueError(
            "--export-libsvm needs numeric data, and cannot be combined with --probabilities."
        )
    if args.threshold is not None:
        raise ValueError(
            "--export-libsvm cannot be combined with --threshold, because LIBSVM's model format "
            "has no threshold."
        )


def _export_libsvm_files(
    search: NRGASearchCV, schema: Schema, model_path: Path, range_path: Path
) -> None:
    # LIBSVM's labels are 32-bit integers. Other labels are exported as their class codes.
    values = [value for value, _ in map(make_label_key, schema.labels)]
    are_int32 = all(abs(value) < 2**31 and value.is_integer() for value in values)
    if are_int32 and len(set(values)) == len(values):
        labels = [int(value) for value in values]
    else:
        labels = list(range(len(values)))
        print_to_stderr(f"LIBSVM's labels map to these classes: {dict(enumerate(schema.labels))}")
    export_libsvm(search, model_path, range_path, labels=labels, indices=schema.indices or None)
    print_to_stderr(f"Saved LIBSVM's files as {model_path} and {range_path}")
