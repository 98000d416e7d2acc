"""Test scores of a search with AutoScaler, compared to StandardScaler and two tree ensembles.

Each trains on up to 3,000 rows of three splits. `--change` first corrupts the data sets that have
few features, and skips the others.
"""

import warnings

import numpy as np
import pandas as pd
from common import (
    REGRESSION_SETS,
    TUNING_SETS,
    VALIDATION_SETS,
    load_dataset,
    make_parser,
    make_sklearn_svm,
    measure_seconds,
)
from scipy.stats import gmean
from sklearn import ensemble
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, scale

from optuna_nrga import AutoScaler, NRGASearchCV

MAX_FEATURES_TO_CORRUPT = 20
CORRUPTIONS = {
    "none": lambda X, y, rng: (X, y),
    "noise": lambda X, y, rng: (np.c_[X, rng.normal(size=(len(y), 40))], y),
    "tails": lambda X, y, rng: (np.exp(2 * scale(X).clip(-10, 10)), y),
    "shuffled": lambda X, y, rng: (X, rng.permutation(y)),
}
ENSEMBLE_PREFIXES = {"boosting": "HistGradientBoosting", "forest": "RandomForest"}


def measure_split(name, X, y, seed, with_trees):
    train_size = min(2 * len(y) // 3, 3000)
    test_size = min(len(y) - train_size, 6000)
    X, X_test, y, y_test = train_test_split(
        X, y, train_size=train_size, test_size=test_size, random_state=seed
    )
    row = {}
    for label, scaler in {"standard": StandardScaler(), "auto": AutoScaler()}.items():
        search = NRGASearchCV(make_pipeline(scaler, make_sklearn_svm(name)), random_state=seed)
        row[f"{label} seconds"] = measure_seconds(search.fit, X, y)
        row[label] = 100 * search.score(X_test, y_test)
        row[f"{label} CV"] = 100 * search.best_score_
    if with_trees:
        suffix = "Regressor" if name in REGRESSION_SETS else "Classifier"
        for label, prefix in ENSEMBLE_PREFIXES.items():
            model = getattr(ensemble, prefix + suffix)(random_state=seed)
            row[label] = 100 * model.fit(X, y).score(X_test, y_test)
    row["improvement"] = row["auto"] - row["standard"]
    row["time ratio"] = row["auto seconds"] / row["standard seconds"]
    return row


def main():
    parser = make_parser(__doc__, TUNING_SETS + VALIDATION_SETS)
    parser.add_argument("--change", choices=CORRUPTIONS, default="none")
    parser.add_argument("--splits", type=int, default=3)
    parser.add_argument("--trees", action="store_true", help="also score the tree ensembles")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    rows = {}
    for name in args.sets:
        X, y = load_dataset(args.data, name, 9000)
        if args.change == "none" or X.shape[1] <= MAX_FEATURES_TO_CORRUPT:
            X, y = CORRUPTIONS[args.change](X, y, np.random.default_rng(0))
            runs = [measure_split(name, X, y, seed, args.trees) for seed in range(args.splits)]
            rows[name] = pd.DataFrame(runs).mean()
    table = pd.DataFrame(rows).T
    groups = {
        "tuning sets": TUNING_SETS,
        "validation sets": VALIDATION_SETS,
        "all": list(rows),
        "without madelon": [name for name in rows if name != "madelon"],
    }
    for title, names in groups.items():
        group = table[table.index.isin(names)]
        if len(group):
            table.loc[title] = dict(group.mean()) | {"time ratio": gmean(group["time ratio"])}
    print(table.round(2).to_string())


if __name__ == "__main__":
    main()
