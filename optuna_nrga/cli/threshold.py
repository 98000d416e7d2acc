"""The positive class of a binary task, and the decision threshold of its model."""

import argparse
from typing import Any

import numpy as np
import sklearn
from sklearn.base import clone
from sklearn.metrics import get_scorer, get_scorer_names
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV

from optuna_nrga._utils import get_scorer_parts
from optuna_nrga.io import TrainingData
from optuna_nrga.model_selection import NRGASearchCV
from optuna_nrga.model_selection.evaluation import (
    BINARY_METRICS,
    accepts_groups,
    make_binary_scorer,
)
from optuna_nrga.svm import clone_accelerated


def find_positive_code(args: argparse.Namespace, data: TrainingData) -> int | None:
    """Return the code of `--positive` or of the minority class, or `None` if not binary."""
    labels = data.schema.labels
    if len(labels) != 2:
        if args.positive is not None or args.threshold is not None:
            raise ValueError(
                f"--positive and --threshold need 2 classes, but the target has {len(labels)}."
            )
        return None
    if args.positive is None:
        first_count, second_count = np.bincount(data.y, minlength=2)
        return 0 if first_count < second_count else 1
    code = data.schema.get_class_code(args.positive)
    if code == len(labels):
        raise ValueError(f"--positive must be one of {labels}, not {args.positive!r}.")
    return code


def get_search_metric(args: argparse.Namespace) -> str | None:
    """Return `--scoring`. The default before threshold tuning is ROC AUC, a ranking metric."""
    is_threshold_tuned = isinstance(args.threshold, str)
    return "roc_auc" if args.scoring is None and is_threshold_tuned else args.scoring


def make_scoring(metric: str | None, positive_code: int | None) -> Any:
    """Return the `scoring` argument for `metric`. A named scorer treats code 1 as positive."""
    if metric in BINARY_METRICS and positive_code == 0:
        return make_binary_scorer(metric, positive_code)
    return metric


def check_threshold(args: argparse.Namespace) -> None:
    """Raise unless `--threshold` is absent, a valid number or a metric of predicted classes."""
    threshold = args.threshold
    if isinstance(threshold, float) and args.probabilities and not 0 < threshold < 1:
        raise ValueError(
            f"With --probabilities, --threshold must be between 0 and 1, not {threshold:g}."
        )
    if isinstance(threshold, str) and not _is_class_prediction_metric(threshold):
        raise ValueError(
            "--threshold must be a number or a metric of predicted classes, such as f1 or "
            f"balanced_accuracy, not {threshold!r}."
        )


def _is_class_prediction_metric(name: str) -> bool:
    if name not in get_scorer_names():
        return False
    scorer_parts = get_scorer_parts(get_scorer(name))
    return scorer_parts is not None and scorer_parts.methods == ("predict",)


class ThresholdSearchCV(NRGASearchCV):
    """A search of a pipeline that then tunes the decision threshold, on the same folds.

    Attributes:
        threshold_metric: The metric to tune the threshold for.
        positive_code: The class that is predicted at or above the threshold.
        threshold_score_: The mean of that metric over the folds, at the selected threshold.
    """

    threshold_metric: str
    positive_code: int

    def __sklearn_clone__(self) -> Any:
        cloned_search = super().__sklearn_clone__()
        cloned_search.threshold_metric = self.threshold_metric
        cloned_search.positive_code = self.positive_code
        return cloned_search

    def fit(self, X: Any, y: Any = None, **params: Any) -> ThresholdSearchCV:
        super().fit(X, y, **params)
        pipeline = self.best_estimator_
        tuner = self._fit_threshold_tuner(X, y, params.get("groups"))
        # A metric such as accuracy has no positive class, so its threshold is that of code 1.
        threshold = float(tuner.best_threshold_)
        if self.positive_code == 0 and self.threshold_metric not in BINARY_METRICS:
            threshold = 1 - threshold if hasattr(pipeline, "predict_proba") else -threshold
        step_name, classifier = pipeline.steps[-1]
        wrapper = apply_threshold(clone(classifier), threshold, self.positive_code)
        wrapper.estimator_ = classifier  # `wrapper.fit` would only repeat the refit.
        pipeline.steps[-1] = step_name, wrapper
        self.threshold_score_ = float(tuner.best_score_)
        return self

    def _fit_threshold_tuner(self, X: Any, y: Any, groups: Any) -> Any:
        pipeline = self.best_estimator_
        scoring = make_scoring(self.threshold_metric, self.positive_code)
        splits = list(self.cv_.split(X, y, groups if accepts_groups(self.cv_) else None))
        tuner = TunedThresholdClassifierCV(clone_accelerated(pipeline), scoring=scoring, cv=splits)
        # Only metadata routing passes the groups to a calibrator inside the tuner.
        needs_groups = groups is not None and hasattr(pipeline, "predict_proba")
        fit_params = {"groups": groups} if needs_groups else {}
        with sklearn.config_context(enable_metadata_routing=needs_groups):
            return tuner.fit(X, y, **fit_params)


def apply_threshold(classifier: Any, threshold: float, positive_code: int | None) -> Any:
    """Wrap `classifier` so that it predicts `positive_code` at or above `threshold`."""
    return FixedThresholdClassifier(classifier, threshold=threshold, pos_label=positive_code)


def make_search(args: argparse.Namespace, data: TrainingData, **arguments: Any) -> NRGASearchCV:
    """Return the search of `tune` and `assess`. `arguments` are passed to `NRGASearchCV`."""
    arguments |= {"n_trials": args.trials, "random_state": args.seed}
    positive_code = find_positive_code(args, data)
    if not isinstance(args.threshold, str) or positive_code is None:
        return NRGASearchCV(**arguments)
    arguments["refit"] = True
    search = ThresholdSearchCV(**arguments)
    search.threshold_metric = args.threshold
    search.positive_code = positive_code
    return search
