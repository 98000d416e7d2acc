"""How often the default search is worse than a coarse grid, and how much it varies by seed.

Loss is 1 - score + 0.002. The part `grid` uses up to 2,000 rows of each data set. The part `seeds`
uses all, and scores the refitted model on a held-out quarter.
"""

import warnings

import numpy as np
import pandas as pd
from common import (
    REGRESSION_SETS,
    TUNING_SETS,
    VALIDATION_SETS,
    load_scaled_dataset,
    make_parser,
    measure_seconds,
    reference_cache,
)
from scipy.stats import gmean
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import scale
from sklearn.svm import SVC, SVR

from optuna_nrga import GridSearchCV, NRGASearchCV

SEEDS = range(5)
MAX_ROWS = 2000
MAX_LOSS_RATIO = 1.05  # A run with a higher loss relative to the grid's counts as worse.
ZERO_LOSS_SCORE = 1.002  # Above 1, so that loss ratios stay finite at a perfect score.
SCORING_BY_FULL_SET = {
    "large/diamonds": "r2",
    "wine_quality_white": "r2",
    "suite/regression/cpu_act": "r2",
    "magic": "accuracy",
    "mammography": "roc_auc",
}


def load_problem(data_directory, name, max_rows):
    """Return an untuned SVM, X and y."""
    if name.startswith("large"):
        with np.load(data_directory / f"{name}.npz") as arrays:
            X, y = arrays["X"], arrays["y"]
        rows = np.random.default_rng(0).permutation(len(y))[:max_rows]
        return SVR(), scale(X[rows].astype(float)), scale(y[rows].astype(float))
    X, y = load_scaled_dataset(data_directory, name, max_rows)
    if name in REGRESSION_SETS or "regression" in name:
        return SVR(), X, scale(y.astype(float))
    return SVC(), X, y


def select_metrics(svm, y):
    if isinstance(svm, SVR):
        return ["r2"]
    if len(set(y)) == 2:
        return ["accuracy", "balanced_accuracy", "roc_auc"]
    return ["accuracy", "balanced_accuracy"]


def run_searches(svm, X, y, scoring, test_data=None):
    """Return the losses and the seconds, by seed. Without `test_data`, they are CV losses."""
    losses = []
    durations = []
    for seed in SEEDS:
        search = NRGASearchCV(svm, scoring=scoring, random_state=seed)
        durations.append(measure_seconds(search.fit, X, y))
        score = search.score(*test_data) if test_data else search.best_score_
        losses.append(ZERO_LOSS_SCORE - score)
    return np.array(losses), np.array(durations)


@reference_cache.cache
def compute_grid_losses(svm, X, y, metrics):
    """Return the minimum loss of a grid of 48 points, by metric."""
    grid = {"gamma": 4.0 ** np.arange(-3, 3) / X.shape[1], "C": 4.0 ** np.arange(-1, 7)}
    if isinstance(svm, SVR):
        grid |= {"C": 4.0 ** np.arange(4), "epsilon": [0.05, 0.25]}
    results = GridSearchCV(svm, grid, scoring=metrics, refit=False, n_jobs=2).fit(X, y).cv_results_
    return {metric: ZERO_LOSS_SCORE - results[f"mean_test_{metric}"].max() for metric in metrics}


def report_grid_comparison(data_directory):
    suite_names = [
        str(path.relative_to(data_directory)).removesuffix(".csv.gz")
        for path in sorted(data_directory.glob("suite/*/*.csv.gz"))
    ]
    groups = {"Tuning and validation sets": TUNING_SETS + VALIDATION_SETS, "Suite": suite_names}
    for title, names in groups.items():
        loss_ratios = {}
        all_durations = []
        for name in names:
            svm, X, y = load_problem(data_directory, name, MAX_ROWS)
            for metric, grid_loss in compute_grid_losses(svm, X, y, select_metrics(svm, y)).items():
                losses, durations = run_searches(svm, X, y, metric)
                loss_ratios[name.split("/")[-1], metric] = losses / grid_loss
                all_durations.extend(durations)
        table = pd.DataFrame(loss_ratios).T
        is_worse = table > MAX_LOSS_RATIO
        print(table[is_worse.any(axis=1)].round(3).to_string(header=False))
        print(
            f"{title}: {is_worse.sum(axis=None)} of {table.size} runs worse than the grid; "
            f"loss ratio {gmean(table, axis=None):.3f}; {gmean(all_durations):.2f} s per run"
        )


def report_seed_variation(data_directory):
    for name, scoring in SCORING_BY_FULL_SET.items():
        svm, X, y = load_problem(data_directory, name, None)
        X, X_test, y, y_test = train_test_split(X, y, random_state=0)
        losses, durations = run_searches(svm, X, y, scoring, (X_test, y_test))
        print(
            f"{name}: max / min loss {losses.max() / losses.min():.3f}, "
            f"max / min time {durations.max() / durations.min():.1f}; "
            f"scores {(ZERO_LOSS_SCORE - losses).round(4)}, seconds {durations.round(1)}"
        )


def main():
    parts = {"grid": report_grid_comparison, "seeds": report_seed_variation}
    parser = make_parser(__doc__, [])
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    for name in args.parts:
        parts[name](args.data)


if __name__ == "__main__":
    main()
