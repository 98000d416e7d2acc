"""Large data: the default search, one cold fit at its best parameters, and two other libraries.

A fifth of the rows is held out. Each part runs in its own process, after a warm-up that imports
and compiles. The libraries are `scikit-learn-intelex` and `liquidsvm`, which needs
`setuptools<81`.
"""

import gzip
import subprocess
import sys
import sysconfig
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from common import make_parser, measure_seconds, run_in_subprocess, time_call
from sklearn.base import clone
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import scale

from optuna_nrga import SVC, SVR, NRGASearchCV

DEFAULT_SETS = ["cod_rna", "connect4", "sleep", "skin", "diamonds", "fashion"]
# Installed by Debian's package dataset-fashion-mnist.
FASHION_DIRECTORY = Path("/usr/share/datasets/fashion-mnist")


def split_rows(X, y, train_count):
    return X[:train_count], X[train_count:], y[:train_count], y[train_count:]


def load_fashion_mnist():
    def read_idx_files(suffix, header_bytes):
        arrays = []
        for prefix in ("train", "t10k"):
            with gzip.open(FASHION_DIRECTORY / f"{prefix}-{suffix}-ubyte.gz") as file:
                arrays.append(np.frombuffer(file.read()[header_bytes:], np.uint8))
        return np.hstack(arrays)

    X = read_idx_files("images-idx3", 16).reshape(-1, 784) / np.float32(255)
    y = read_idx_files("labels-idx1", 8)
    return split_rows(X, y, 60_000)


def make_paper_sized_data(row_count=100_000, feature_count=4880):
    """Return two Gaussian classes in 64 latent dimensions, with a Bayes accuracy of 97%.

    A random linear map projects them to the features, each with noise of half the signal's scale.
    """
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=row_count)
    X = np.empty((row_count, feature_count), np.float32)
    projection = rng.standard_normal((64, feature_count), np.float32) / 8
    for labels, rows in zip(np.split(y, 100), np.split(X, 100), strict=True):
        latent = rng.standard_normal((len(labels), 64), np.float32)
        latent[:, 0] += 1.88 * (2 * labels - 1)
        rows[:] = latent @ projection + 0.5 * rng.standard_normal(rows.shape, np.float32)
    return split_rows(X, y, 80_000)


def make_million_rows():
    """Return a nonlinear boundary in 4 of 20 features, with 3% of the labels flipped."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((1_100_000, 20), np.float32)
    y = (X[:, 0] * X[:, 1] + X[:, 2] + X[:, 3] ** 2 > 1) ^ (rng.random(len(X)) < 0.03)
    return split_rows(X, y, 1_000_000)


LOADERS = {
    "fashion": load_fashion_mnist,
    "paper": make_paper_sized_data,
    "million": make_million_rows,
}


def load_split(data_directory, name):
    """Return X_train, X_test, y_train and y_test."""
    if name in LOADERS:
        return LOADERS[name]()
    with np.load(data_directory / "large" / f"{name}.npz") as arrays:
        X, y = arrays["X"].astype(float), arrays["y"]
    if name != "connect4":  # Its columns are binary.
        X = scale(X)
    y = scale(y.astype(float)) if name == "diamonds" else np.unique(y, return_inverse=True)[1]
    return train_test_split(X, y, test_size=0.2, random_state=0)


def fit_search(svm, X, y, params):
    return NRGASearchCV(svm, random_state=params.get("seed", 0)).fit(X, y)


def fit_accelerated_svm(svm, X, y, params):
    return clone(svm).set_params(**params).fit(X, y)


def fit_intelex(svm, X, y, params):
    from sklearnex import svm as intelex_svm

    return getattr(intelex_svm, type(svm).__name__)(cache_size=4000, **params).fit(X, y)


def fit_liquid_svm(svm, X, y, params):
    sysconfig.get_config_vars()["SO"] = sysconfig.get_config_var("EXT_SUFFIX")
    from liquidSVM import mcSVM

    options = {"mcType": "AvA_hinge", "partition_choice": 6, "threads": 2, "display": 0}
    return mcSVM(X.astype(float), y.astype(float), **options)


PARTS = {
    "search": fit_search,
    "fit": fit_accelerated_svm,
    "intelex": fit_intelex,
    "liquid": fit_liquid_svm,
}


def measure_part(data_directory, name, part, params):
    """Return a line of results, and the parameters for the next part."""
    warnings.simplefilter("ignore")
    X, X_test, y, y_test = load_split(data_directory, name)
    svm = SVR() if name == "diamonds" else SVC()
    PARTS[part](svm, X[:300], y[:300], params)
    fit_seconds, model = time_call(PARTS[part], svm, X, y, params)
    if part == "liquid":
        predictions = np.reshape(model.predict(X_test), (len(y_test), -1))[:, 0]
        return f"{fit_seconds:.2f} s, score {100 * np.mean(predictions == y_test):.2f}", params
    score_seconds, score = time_call(model.score, X_test, y_test)
    report = f"{fit_seconds:.2f} s, score {100 * score:.2f} in {score_seconds:.2f} s"
    return report, getattr(model, "best_params_", params)


def report_commands(data_directory, name):
    """Time `tune` from a CSV file to the saved model, and `predict` on the held-out rows."""
    X, X_test, y, y_test = load_split(data_directory, name)
    with tempfile.TemporaryDirectory() as working_directory:
        for file_name, rows, targets in ("train.csv", X, y), ("test.csv", X_test, y_test):
            table = pd.DataFrame(rows).add_prefix("x").assign(y=targets)
            table.to_csv(Path(working_directory, file_name), index=False)
        for arguments in "tune train.csv --model model", "predict model test.csv":
            command = [sys.executable, "-m", "optuna_nrga", *arguments.split()]
            seconds = measure_seconds(
                subprocess.run, command, cwd=working_directory, check=True, capture_output=True
            )
            print(f"{name} {arguments.split()[0]}: {seconds:.2f} s", flush=True)


def main():
    parser = make_parser(__doc__, DEFAULT_SETS)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=["search", "fit"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--commands", action="store_true", help="also time tune and predict")
    args = parser.parse_args()
    for name in args.sets:
        params = {"seed": args.seed} if "search" in args.parts else {}
        for part in args.parts:
            result, peak_megabytes = run_in_subprocess(measure_part, args.data, name, part, params)
            report, params = result
            params_text = ", ".join(f"{key} {value:.3g}" for key, value in params.items())
            print(f"{name} {part}: {report}, {peak_megabytes:.0f} MB;", params_text, flush=True)
        if args.commands:
            report_commands(args.data, name)


if __name__ == "__main__":
    main()
