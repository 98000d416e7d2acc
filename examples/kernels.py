"""The experiment of "The Effects of Kernel Functions and Optimal Hyperparameter Selection on
Support Vector Machines" by Yaman and Cengiz, with NRGA compared to its grid search.

The paper does not say how its simulated labels were generated. Here a row of two correlated normal
features is positive when x1 + x2 + x1 * x2 plus standard normal noise is above its median.
Its sigma and scale are interpreted as gamma, with coef0 = 1; its Table 1 defines sigma differently.
Features are standardised beforehand.
"""

import argparse
import itertools
import time
import warnings

import numpy as np
import pandas as pd
from optuna.distributions import IntDistribution
from plotly.subplots import make_subplots
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import RepeatedStratifiedKFold
from sklearn.preprocessing import scale
from sklearn.svm import SVC

from optuna_nrga import NRGASearchCV, SVMObjective

C_VALUES = range(1, 21)
# The paper's Table 2. C varies fastest, so that its values share a kernel matrix.
GRIDS = {
    "linear": {"C": C_VALUES},
    "poly": {"degree": [1, 2, 3], "gamma": [0.001, 0.01, 0.1, 1, 10], "C": C_VALUES},
    "rbf": {"gamma": np.arange(0.1, 10, 0.5).tolist(), "C": C_VALUES},
}
# The paper's Table 7: the best parameters and their accuracy.
PUBLISHED_RESULTS = {
    "linear": ({"C": 5}, 0.7368),
    "poly": ({"C": 12, "degree": 3, "gamma": 0.1}, 0.7337),
    "rbf": ({"C": 8, "gamma": 0.1}, 0.7763),
}


def simulate_data(row_count, correlation):
    rng = np.random.default_rng([row_count, round(100 * correlation)])
    X = rng.multivariate_normal([0, 0], [[1, correlation], [correlation, 1]], row_count)
    signal = X.sum(axis=1) + X.prod(axis=1) + rng.normal(size=row_count)
    return scale(X), signal > np.median(signal)


def format_params(params):
    return " ".join(f"{name}={params[name]:.3g}" for name in sorted(params))


def compare_searches(X, y, kernel, cv):
    """Run the grid search and NRGA. Return a row of results, and the scores of the grid."""
    grid_start = time.perf_counter()
    # The cubic kernel at scale 10 would take millions of iterations in each of the 300 folds.
    max_iter = 20_000 if kernel == "poly" else -1
    objective = SVMObjective(X, y, estimator=SVC(kernel=kernel, coef0=1, max_iter=max_iter), cv=cv)
    grid = GRIDS[kernel]
    candidates = [
        dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())
    ]
    scores = [objective.fold_scores(params).mean() for params in candidates]

    nrga_start = time.perf_counter()
    space = {"degree": IntDistribution(1, 3)} if kernel == "poly" else None
    search = NRGASearchCV(SVC(kernel=kernel, coef0=1), space, cv=cv, refit=False, random_state=0)
    search.fit(X, y)
    row = {
        "kernel": kernel,
        "grid score": max(scores),
        "grid seconds": nrga_start - grid_start,
        "NRGA score": search.best_score_,
        "NRGA seconds": time.perf_counter() - nrga_start,
        "grid params": format_params(candidates[np.argmax(scores)]),
        "NRGA params": format_params(search.best_params_),
    }
    return row, pd.DataFrame(candidates).assign(accuracy=scores)


def run_simulations(row_counts, cv):
    rows = []
    for row_count, correlation, kernel in itertools.product(row_counts, [0.25, 0.5, 0.75], GRIDS):
        X, y = simulate_data(row_count, correlation)
        row, _ = compare_searches(X, y, kernel, cv)
        rows.append({"n": row_count, "r": correlation} | row)
    return rows


def run_haberman_experiment(data_path, cv, figure_path):
    """Return a row of results for each kernel, and write the paper's Figure 2."""
    table = np.loadtxt(data_path, delimiter=",")
    X, y = scale(table[:, :-1]), table[:, -1]
    rows = []
    figure = make_subplots(1, 3, subplot_titles=list(GRIDS), y_title="accuracy")
    for column, (kernel, (params, published_score)) in enumerate(PUBLISHED_RESULTS.items(), 1):
        row, grid_scores = compare_searches(X, y, kernel, cv)
        objective = SVMObjective(X, y, estimator=SVC(kernel=kernel, coef0=1), cv=cv)
        fold_scores = objective.fold_scores(params)
        cv_score = f"{fold_scores.mean():.4f} (sd of a fold {fold_scores.std():.3f})"
        rows.append(row | {"Table 7": published_score, "CV at its params": cv_score})
        for start in range(0, len(grid_scores), len(C_VALUES)):
            curve = grid_scores[start : start + len(C_VALUES)]
            name = format_params(curve.iloc[0].drop(["C", "accuracy"]).to_dict())
            figure.add_scatter(x=curve.C, y=curve.accuracy, name=name, row=1, col=column)
    figure.update_xaxes(title="C").write_html(figure_path)
    return rows


def print_table(rows):
    print(pd.DataFrame(rows).to_string(index=False, float_format="{:.4g}".format), end="\n\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("haberman", help="Haberman's survival data, as CSV with no header")
    parser.add_argument("--sizes", type=int, nargs="*", default=[20, 50, 100, 200])
    parser.add_argument("--repeats", type=int, default=30)
    parser.add_argument("--figure", default="haberman.html", help="output path of Figure 2")
    args = parser.parse_args()
    warnings.simplefilter("ignore", ConvergenceWarning)
    cv = RepeatedStratifiedKFold(n_splits=10, n_repeats=args.repeats, random_state=0)
    print_table(run_simulations(args.sizes, cv))
    print_table(run_haberman_experiment(args.haberman, cv, args.figure))


if __name__ == "__main__":
    main()
