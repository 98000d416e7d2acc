"""Time of the default search with its refit, relative to one fit of scikit-learn's untuned SVM."""

import warnings

import pandas as pd
from common import (
    TUNING_SETS,
    VALIDATION_SETS,
    load_scaled_dataset,
    make_parser,
    make_sklearn_svm,
    measure_seconds,
)
from scipy.stats import gmean

from optuna_nrga import NRGASearchCV
from optuna_nrga.storage import load_evaluations

MIN_ROW_COUNT = 3000


def measure_search(name, X, y, seed):
    fit_seconds = measure_seconds(make_sklearn_svm(name).fit, X, y)
    search = NRGASearchCV(make_sklearn_svm(name), random_state=seed, n_jobs=2)
    search_seconds = measure_seconds(search.fit, X, y)
    return {
        "sklearn fit": fit_seconds,
        "search": search_seconds,
        "refit": search.refit_time_,
        "kernels": len(search.study_.trials),
        "candidates": len(load_evaluations(search.study_, include_pruned=True)),
        "on all folds": len(search.cv_results_["params"]),
        "CV score": 100 * search.best_score_,
    }


def main():
    parser = make_parser(__doc__, TUNING_SETS + VALIDATION_SETS)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    rows = {}
    for name in args.sets:
        X, y = load_scaled_dataset(args.data, name)
        if len(y) >= MIN_ROW_COUNT:
            runs = [measure_search(name, X, y, seed) for seed in range(args.seeds)]
            rows[name] = {"rows": len(y), **pd.DataFrame(runs).mean()}
    table = pd.DataFrame(rows).T
    table["cost in fits"] = table["search"] / table["sklearn fit"]
    print(table.round(2).to_string())

    groups = {"tuning sets": TUNING_SETS, "validation sets": VALIDATION_SETS, "all": args.sets}
    for title, names in groups.items():
        costs = table.loc[table.index.isin(names), "cost in fits"]
        if len(costs):
            print(f"{title}: geometric mean {gmean(costs):.1f}, maximum {costs.max():.1f}")


if __name__ == "__main__":
    main()
