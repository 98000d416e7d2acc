"""Converts the options of a command to the arguments of a search."""

import argparse
import math
from typing import Any

from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from sklearn.calibration import CalibratedClassifierCV
from sklearn.pipeline import Pipeline
from sklearn.svm import SVC, SVR

from optuna_nrga.cli.console import print_to_stderr
from optuna_nrga.cli.options import RANGE_PARAM_NAMES
from optuna_nrga.cli.threshold import (
    apply_threshold,
    check_threshold,
    find_positive_code,
    get_search_metric,
    make_scoring,
)
from optuna_nrga.io import Schema, TrainingData, make_label_key, make_preprocessing_steps
from optuna_nrga.model_selection.evaluation import BINARY_METRICS, BlockKFold, DefaultFolds

_CALIBRATION_FOLD_COUNT = 3


def make_search_arguments(args: argparse.Namespace, data: TrainingData) -> dict[str, Any]:
    """Return the keyword arguments that `NRGASearchCV` and `compare_samplers` share."""
    schema = data.schema
    _check_classification_options(args, schema)
    metric = get_search_metric(args)
    positive_code = find_positive_code(args, data)
    if positive_code is not None and (metric in BINARY_METRICS or args.threshold is not None):
        hint = "" if args.positive else " To select the other class, pass --positive."
        print_to_stderr(f"The positive class is {schema.labels[positive_code]!r}.{hint}")
    final_estimator, param_prefix = _make_final_estimator(args, schema, positive_code)
    space: dict[str, Any] = {
        param_prefix + name: distribution for name, distribution in _make_svm_space(args).items()
    }
    preprocessing_steps = make_preprocessing_steps(schema, data.X, args.plain_scaling)
    if is_scaling_restricted(args, schema):
        space["scale__scaling"] = ["standard", "minmax"]
    return {
        "estimator": Pipeline([*preprocessing_steps, ("svm", final_estimator)]),
        "space": space,
        "cv": DefaultFolds(args.folds, bool(args.time_order), legacy_seed=args.seed),
        "scoring": make_scoring(metric, positive_code),
        "racing": not args.no_racing,
        "timeout": args.timeout,
        "memory_limit": args.memory,
    }


def get_kernel_names(args: argparse.Namespace) -> list[str]:
    return sorted(set(args.kernel or ["rbf"]))


def is_scaling_restricted(args: argparse.Namespace, schema: Schema) -> bool:
    """Return whether the search must exclude quantile scaling, which svm-scale cannot apply."""
    is_exported = bool(getattr(args, "export_libsvm", None))
    return is_exported and not (args.plain_scaling or schema.indices)


def _check_classification_options(args: argparse.Namespace, schema: Schema) -> None:
    if (args.class_weight or args.probabilities) and not schema.labels:
        raise ValueError(
            "--class-weight and --probabilities need a classification task, but the task for "
            f"target {schema.target!r} is regression."
        )
    if args.scoring in ("neg_log_loss", "neg_brier_score") and not args.probabilities:
        raise ValueError(f"--scoring {args.scoring} needs --probabilities.")
    check_threshold(args)


def _make_final_estimator(
    args: argparse.Namespace, schema: Schema, positive_code: int | None
) -> tuple[Any, str]:
    """Return the SVM in its wrappers, and the prefix of the SVM's parameters in the pipeline."""
    if not schema.labels:
        estimator = SVR()
    elif args.epsilon:
        raise ValueError(
            f"--epsilon needs a regression task, but the task for target {schema.target!r} is "
            "classification."
        )
    else:
        estimator = SVC(class_weight=_parse_class_weights(args.class_weight, schema))
    param_prefix = "svm__"
    if args.probabilities:
        splitter = BlockKFold(_CALIBRATION_FOLD_COUNT)
        estimator = CalibratedClassifierCV(estimator, cv=splitter, ensemble=False)
        param_prefix += "estimator__"
    # C scales the decision values, so a fixed threshold must be applied during the search.
    if isinstance(args.threshold, float):
        estimator = apply_threshold(estimator, args.threshold, positive_code)
        param_prefix += "estimator__"
    return estimator, param_prefix


def _parse_class_weights(option_values: list[str], schema: Schema) -> dict[int, float] | str | None:
    """Return the `class_weight` argument of `SVC` for the values of `--class-weight`."""
    if not option_values:
        return None
    if option_values == ["balanced"]:
        return "balanced"
    weights = {}
    for option_value in option_values:
        label, _, weight_text = option_value.rpartition("=")
        code = schema.get_class_code(label)
        weight, _ = make_label_key(weight_text)  # Infinite if the text is not a number.
        if code == len(schema.labels) or not 0 < weight < math.inf:
            raise ValueError(
                f"--class-weight must be 'balanced', or LABEL=NUMBER with one of the labels "
                f"{schema.labels[:10]} and a positive number, not {option_value!r}."
            )
        weights[code] = weight
    return weights


def _make_svm_space(args: argparse.Namespace) -> dict[str, BaseDistribution]:
    """Return the distributions that the options specify. Other parameters keep their defaults."""
    space: dict[str, BaseDistribution] = {}
    kernel_names = get_kernel_names(args)
    if kernel_names != ["rbf"]:
        space["kernel"] = CategoricalDistribution(kernel_names)
    for name in RANGE_PARAM_NAMES:
        if bounds := getattr(args, name):
            space[name] = _make_distribution(name, *bounds)
    return space


def _make_distribution(param_name: str, low: float, high: float) -> BaseDistribution:
    if param_name in ("C", "gamma") and low <= 0:
        raise ValueError(f"--{param_name} must be positive, not {low:g}.")
    if param_name == "degree":
        if low % 1 or high % 1:
            raise ValueError(f"--degree must have integer bounds, not {low:g}:{high:g}.")
        return IntDistribution(int(low), int(high))
    return FloatDistribution(low, high, log=param_name != "coef0" and low > 0)
