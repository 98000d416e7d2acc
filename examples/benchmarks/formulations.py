"""NuSVC, NuSVR and OneClassSVM against scikit-learn's: one fit, and a search against a grid.

They train on 3,000 scaled rows, and are scored on up to 3,000 others. For OneClassSVM, the most
frequent class is the inliers, and the other classes are subsampled to a tenth of the rows.
"""

import warnings

import numpy as np
import pandas as pd
from common import LIBSVM_GRID, load_scaled_dataset, make_parser, measure_seconds
from scipy.stats import gmean
from sklearn import model_selection, svm

import optuna_nrga

SETS_BY_CLASS_NAME = {
    "NuSVC": ["spambase", "phoneme", "satimage"],
    "NuSVR": ["abalone", "wine_quality_white"],
    "OneClassSVM": ["magic", "mammography"],
}
ROW_COUNT = 3000


def make_novelty_data(X, y):
    """Return shuffled rows with the label 1 for inliers and -1 for outliers."""
    is_inlier = y == pd.Series(y).mode()[0]
    is_selected = is_inlier | (np.cumsum(~is_inlier) <= is_inlier.sum() / 9)
    order = np.random.default_rng(0).permutation(np.flatnonzero(is_selected))
    return X[order], np.where(is_inlier, 1, -1)[order]


def make_grid(class_name, y_train):
    """Return a parameter grid of 110 points."""
    if class_name == "NuSVR":
        return {"gamma": LIBSVM_GRID["gamma"], "C": 2.0 ** np.arange(-4, 7)}
    nu_values = np.geomspace(0.01, 0.9, 11)
    if class_name == "NuSVC":  # Scale to the largest feasible nu.
        _, class_counts = np.unique(y_train, return_counts=True)
        nu_values *= 2 * class_counts.min() / (class_counts.min() + class_counts.max())
    return {"gamma": LIBSVM_GRID["gamma"], "nu": nu_values}


def measure_formulation(data_directory, class_name, name, grid_search_class):
    X, y = load_scaled_dataset(data_directory, name)
    cv = 5
    scoring = None
    if class_name == "OneClassSVM":
        X, y = make_novelty_data(X, y)
        cv = model_selection.StratifiedKFold()
        scoring = "balanced_accuracy"
    X_train, y_train = X[:ROW_COUNT], y[:ROW_COUNT]
    X_test, y_test = X[ROW_COUNT : 2 * ROW_COUNT], y[ROW_COUNT : 2 * ROW_COUNT]
    grid = make_grid(class_name, y_train)
    sklearn_class = getattr(svm, class_name)

    def measure_fit(svm_class):
        model = svm_class(nu=min(0.5, grid["nu"][-2])) if class_name == "NuSVC" else svm_class()
        return min(measure_seconds(model.fit, X_train, y_train) for _ in range(3))

    fit_speedup = measure_fit(sklearn_class) / measure_fit(getattr(optuna_nrga, class_name))
    search = optuna_nrga.NRGASearchCV(sklearn_class(), random_state=0)
    search_seconds = measure_seconds(search.fit, X_train, y_train)
    grid_search = grid_search_class(sklearn_class(), grid, scoring=scoring, cv=cv, n_jobs=2)
    grid_seconds = measure_seconds(grid_search.fit, X_train, y_train)
    return {
        "fit speedup": fit_speedup,
        "search speedup": grid_seconds / search_seconds,
        "search seconds": search_seconds,
        "test score": 100 * search.score(X_test, y_test),
        "grid test score": 100 * grid_search.score(X_test, y_test),
        "CV score": 100 * search.best_score_,
        "grid CV score": 100 * grid_search.best_score_,
    }


def main():
    parser = make_parser(__doc__, [name for names in SETS_BY_CLASS_NAME.values() for name in names])
    parser.add_argument(
        "--accelerated-grid",
        action="store_true",
        help="use optuna_nrga.GridSearchCV, for a quick check of the scores",
    )
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    package = optuna_nrga if args.accelerated_grid else model_selection
    rows = {
        (class_name, name): measure_formulation(args.data, class_name, name, package.GridSearchCV)
        for class_name, names in SETS_BY_CLASS_NAME.items()
        for name in names
        if name in args.sets
    }
    table = pd.DataFrame(rows).T
    print(table.round(2).to_string())
    print(table[["fit speedup", "search speedup"]].groupby(level=0).agg(gmean).round(1))


if __name__ == "__main__":
    main()
