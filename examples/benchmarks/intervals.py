"""Coverage of the interval of `assess`: how often it contains the refitted model's true score.

Each run draws a small sample of a large data set, and estimates the true score on up to 10,000
other rows. A group is one row repeated four times with noise. In the part "rare", a sample has 10
positive rows in 200, and the other rows are weighted to the same class proportions.
"""

import warnings

import numpy as np
import pandas as pd
from common import REGRESSION_SETS, load_scaled_dataset, make_parser, make_sklearn_svm
from joblib import Parallel, delayed
from sklearn.metrics import get_scorer
from sklearn.svm import SVC

from optuna_nrga import NRGASearchCV, assess

DEFAULT_SETS = ["magic", "phoneme", "spambase", "satimage", "abalone", "wine_quality_white"]
RARE_CLASS_SETS = ["magic", "phoneme", "spambase", "satimage", "mammography"]
RARE_CLASS_METRICS = ["recall", "f1", "balanced_accuracy", "roc_auc"]
POSITIVE_COUNT = 10
NEGATIVE_COUNT = 190


def run_default_sample(name, X, y, seed, design):
    """Assess one sample. `design` is "independent", "groups" or "shuffled"."""
    warnings.simplefilter("ignore")
    rng = np.random.default_rng(seed)
    order = rng.permutation(len(y))
    sample_size = 100 * (1 + seed % 2)
    rows = order[:sample_size]
    test_rows = order[sample_size:][:10_000]
    groups = None
    noise_scale = 0.0
    if design == "shuffled":
        y = rng.permutation(y)
    elif design == "groups":
        rows = groups = rows.repeat(4)
        noise_scale = 0.1
    X_sample = X[rows] + noise_scale * rng.normal(size=X[rows].shape)
    X_test = X[test_rows] + noise_scale * rng.normal(size=X[test_rows].shape)

    search = NRGASearchCV(make_sklearn_svm(name), random_state=seed, n_jobs=1)
    table = assess(search, X_sample, y[rows], groups=groups).table
    true_score = search.fit(X_sample, y[rows], groups=groups).score(X_test, y[test_rows])
    tuned, constant = table.loc["tuned"], table.loc["constant"]
    return {
        "design": design,
        "task": "R2" if name in REGRESSION_SETS else "accuracy",
        "covered": tuned.low <= true_score <= tuned.high,
        "width": tuned.high - tuned.low,
        "bias": tuned.score - true_score,
        "best_score_ bias": search.best_score_ - true_score,
        "gain over constant": constant.gain,
        "significant": constant.beyond_chance and constant.gain > 0,
    }


def run_rare_class_sample(X, labels, seed, metric):
    """Assess one sample whose positive class is the smallest class of the set."""
    warnings.simplefilter("ignore")
    classes, class_counts = np.unique(labels, return_counts=True)
    y = (labels == classes[class_counts.argmin()]).astype(int)
    rng = np.random.default_rng(seed)
    positives = rng.choice(np.flatnonzero(y == 1), POSITIVE_COUNT, replace=False)
    negatives = rng.choice(np.flatnonzero(y == 0), NEGATIVE_COUNT, replace=False)
    rows = rng.permutation(np.concatenate([positives, negatives]))
    test_rows = rng.permutation(np.setdiff1d(np.arange(len(y)), rows))[:10_000]
    test_weights = (np.bincount(y[rows]) / np.bincount(y[test_rows]))[y[test_rows]]
    model = SVC(class_weight="balanced" if seed % 2 else None)
    search = NRGASearchCV(model, scoring=metric, random_state=seed, n_jobs=1)
    tuned = assess(search, X[rows], y[rows]).table.loc["tuned"]
    best_model = search.fit(X[rows], y[rows]).best_estimator_
    true_score = get_scorer(metric)(
        best_model, X[test_rows], y[test_rows], sample_weight=test_weights
    )
    return {
        "metric": metric,
        "covered": tuned.low <= true_score <= tuned.high,
        "width": tuned.high - tuned.low,
        "bias": tuned.score - true_score,
    }


def report_rare_classes(args):
    data = [load_scaled_dataset(args.data, name) for name in args.sets or RARE_CLASS_SETS]
    results = pd.DataFrame(
        Parallel(args.jobs)(
            delayed(run_rare_class_sample)(X, labels, seed, metric)
            for metric in RARE_CLASS_METRICS
            for X, labels in data
            for seed in range(args.samples or 12)
        )
    )
    by_metric = results.groupby("metric", sort=False)
    print(by_metric.mean().assign(runs=by_metric.size()).round(3).to_string())


def report_default_metrics(args):
    data = {name: load_scaled_dataset(args.data, name) for name in args.sets or DEFAULT_SETS}
    sample_count = args.samples or 20
    counts = {"independent": sample_count, "groups": sample_count, "shuffled": sample_count // 4}
    results = pd.DataFrame(
        Parallel(args.jobs)(
            delayed(run_default_sample)(name, *data[name], seed, design)
            for design, count in counts.items()
            for name in data
            for seed in range(count)
        )
    )
    by_design = results.groupby(["design", "task"])
    print(by_design.mean().assign(runs=by_design.size()).round(3).to_string())


def main():
    parser = make_parser(__doc__, [])
    parser.add_argument("--part", choices=["default", "rare", "all"], default="all")
    parser.add_argument(
        "--samples", type=int, help="samples per set and design (20), or set and metric (12)"
    )
    parser.add_argument("--jobs", type=int, default=-1, help="number of worker processes")
    args = parser.parse_args()
    if args.part != "rare":
        report_default_metrics(args)
    if args.part != "default":
        report_rare_classes(args)


if __name__ == "__main__":
    main()
