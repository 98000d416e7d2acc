"""The default NRGASearchCV against grid searches over LIBSVM's 110 points, on two cores.

Each search runs in its own process, after a warm-up that imports and compiles. It trains on four
fifths of up to `--rows` rows, refits, and is scored on the other fifth.
"""

import itertools
import sysconfig
import warnings

import numpy as np
import pandas as pd
from common import LIBSVM_GRID, load_dataset, make_parser, run_in_subprocess, time_call
from scipy.stats import gmean
from sklearn import model_selection
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import optuna_nrga

DEFAULT_SETS = [
    "pima",
    "german",
    "vehicle",
    "segment",
    "spambase",
    "phoneme",
    "dna",
    "madelon",
    "usps",
]
GRID = {f"svc__{name}": values for name, values in LIBSVM_GRID.items()}


def fit_nrga(pipeline, X, y):
    return optuna_nrga.NRGASearchCV(pipeline, n_jobs=2, random_state=0).fit(X, y).predict


def fit_accelerated_grid(pipeline, X, y):
    return optuna_nrga.GridSearchCV(pipeline, GRID, n_jobs=2).fit(X, y).predict


def fit_sklearn_grid(pipeline, X, y):
    return model_selection.GridSearchCV(pipeline, GRID, n_jobs=2).fit(X, y).predict


def fit_liquid_svm(pipeline, X, y):
    """Requires `pip install liquidsvm`. It has no pipelines, so `X` must be scaled already."""
    sysconfig.get_config_vars()["SO"] = sysconfig.get_config_var("EXT_SUFFIX")
    from liquidSVM import mcSVM

    model = mcSVM(X, y.astype(float), mcType="AvA_hinge", grid_choice=-1, threads=2, display=0)
    return lambda rows: np.reshape(model.predict(rows), (len(rows), -1))[:, 0]


# Each function returns the `predict` function of the refitted model.
SEARCHES = {
    "nrga": fit_nrga,
    "accelerated_grid": fit_accelerated_grid,
    "sklearn_grid": fit_sklearn_grid,
    "liquid": fit_liquid_svm,
}


def measure_search(data_directory, name, max_rows, scaling, search_name):
    warnings.simplefilter("ignore")
    X, y = load_dataset(data_directory, name, max_rows)
    _, y = np.unique(y, return_inverse=True)
    X, X_test, y, y_test = model_selection.train_test_split(X, y, test_size=0.2, shuffle=False)
    if scaling == "beforehand":
        scaler = StandardScaler().fit(X)
        X, X_test = scaler.transform(X), scaler.transform(X_test)
        steps = [("svc", SVC())]
    else:
        steps = [("scale", StandardScaler()), ("svc", SVC())]

    fit_search = SEARCHES[search_name]
    warm_up_rows = np.concatenate([np.flatnonzero(y == label)[:15] for label in np.unique(y)[:3]])
    fit_search(Pipeline(steps), X[warm_up_rows], y[warm_up_rows])
    seconds, predict = time_call(fit_search, Pipeline(steps), X, y)
    return {"seconds": seconds, "accuracy": 100 * np.mean(predict(X_test) == y_test)}


def print_tables(rows, args):
    for scaling, results in pd.DataFrame(rows).set_index("scaling").groupby("scaling"):
        table = results.pivot(index="set", columns="search").loc[args.sets]
        print(f"\nScaling: {scaling}\n{table.round(2).to_string()}\n")
        if "nrga" in args.searches:
            ratios = table["seconds"].div(table["seconds", "nrga"], axis=0)
            ratios.loc["geometric mean"] = gmean(ratios)
            print(f"Time relative to the default search\n{ratios.round(1).to_string()}\n")


def main():
    parser = make_parser(__doc__, DEFAULT_SETS)
    parser.add_argument("--searches", nargs="+", choices=SEARCHES, default=list(SEARCHES)[:3])
    parser.add_argument(
        "--scaling", nargs="+", default=["beforehand"], help="'beforehand' or 'pipeline'"
    )
    parser.add_argument("--rows", type=int, default=3750)
    args = parser.parse_args()
    rows = []
    for name, search_name, scaling in itertools.product(args.sets, args.searches, args.scaling):
        result, megabytes = run_in_subprocess(
            measure_search, args.data, name, args.rows, scaling, search_name
        )
        print(name, search_name, scaling, f"{result['seconds']:.2f} s", flush=True)
        rows.append(
            {"scaling": scaling, "set": name, "search": search_name, **result, "MB": megabytes}
        )
    print_tables(rows, args)


if __name__ == "__main__":
    main()
