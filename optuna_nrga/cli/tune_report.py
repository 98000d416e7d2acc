"""Prints the result of the `tune` command as text and as JSON."""

import argparse
import json
import math
import sys
from collections.abc import Collection
from typing import Any

from optuna_nrga.cli.console import escape_control_characters
from optuna_nrga.cli.threshold import ThresholdSearchCV
from optuna_nrga.io import Schema
from optuna_nrga.model_selection import NRGASearchCV, format_params

_SCALER_PARAM_NAMES = "scaling", "relevance"


def print_report(
    args: argparse.Namespace, search: NRGASearchCV, schema: Schema, test_score: float | None
) -> None:
    """Print the result. With `--json`, the text goes to standard error."""
    (metric,) = search.study_.metric_names or ["score"]
    svm_params = _strip_step_prefixes(search.best_params_)
    scaler_params = {
        name: svm_params.pop(name) for name in _SCALER_PARAM_NAMES if name in svm_params
    }
    kernel_results = _get_kernel_results(search, excluded_params=scaler_params)

    lines = [f"Best parameters: {format_params(svm_params)}"]
    if scaler_params:
        lines.append(f"Best preprocessing: {format_params(scaler_params)}")
    lines.append(f"CV {metric}: {search.best_score_:.4f}")
    if test_score is not None:
        lines.append(f"Test {metric}: {test_score:.4f}")
    threshold = args.threshold
    if isinstance(search, ThresholdSearchCV):
        threshold = search.best_estimator_[-1].threshold
        lines.append(
            f"Threshold: {threshold:.4g}, with CV {search.threshold_metric} "
            f"{search.threshold_score_:.4f}"
        )
    lines.append(escape_control_characters(search.summary(schema.labels).short))
    if len(kernel_results) > 1:
        lines += _format_kernel_table(kernel_results, metric)
    print(*lines, sep="\n", file=sys.stderr if args.json else sys.stdout, flush=True)

    if args.json:
        has_finite_test_score = test_score is not None and math.isfinite(test_score)
        result = {
            "best_params": svm_params,
            "preprocessing": scaler_params,
            "best_score": search.best_score_,
            "test_score": test_score if has_finite_test_score else None,
            "scoring": metric,
            "kernels": kernel_results,
            "study_name": search.study_.study_name,
            "threshold": threshold,
        }
        print(json.dumps(result), flush=True)


def _strip_step_prefixes(params: dict[str, Any]) -> dict[str, Any]:
    return {name.rpartition("__")[2]: value for name, value in params.items()}


def _get_kernel_results(
    search: NRGASearchCV, excluded_params: Collection[str]
) -> list[dict[str, Any]]:
    """Return the rows of `search.kernels_` as dicts, with unprefixed parameter names."""
    results: list[dict[str, Any]] = search.kernels_.reset_index().to_dict("records")
    for result in results:
        params = _strip_step_prefixes(result["params"])
        result["params"] = {
            name: value for name, value in params.items() if name not in excluded_params
        }
    return results


def _format_kernel_table(kernel_results: list[dict[str, Any]], metric: str) -> list[str]:
    lines = [f"\nKernel   CV {metric} ± standard deviation over the folds"]
    for result in kernel_results:
        score = f"{result['score']:.4f} ± {result['std']:.4f}"
        lines.append(f"{result['kernel']:8} {score}  {format_params(result['params'])}")
    best_kernels = [result["kernel"] for result in kernel_results if result["close_to_best"]]
    if len(best_kernels) > 1:
        lines.append(f"No significant difference: {', '.join(best_kernels)}")
    else:
        lines.append(f"{best_kernels[0]} is significantly better than the other kernels.")
    return lines
