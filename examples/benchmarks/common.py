"""Shared by the benchmarks: data loading, timing, LIBSVM's grid, and cached reference scores."""

import argparse
import contextlib
import multiprocessing
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import psutil
from joblib import Memory
from sklearn.preprocessing import scale
from sklearn.svm import SVC, SVR

LIBSVM_GRID = {"C": 2.0 ** np.arange(-5, 16, 2), "gamma": 2.0 ** np.arange(-15, 4, 2)}

REGRESSION_SETS = ["concrete", "airfoil", "abalone", "wine_quality_white"]
# The defaults were chosen on TUNING_SETS. VALIDATION_SETS only check them.
TUNING_SETS = [
    "sonar",
    "pima",
    "vehicle",
    "madelon",
    "spambase",
    "satimage",
    "letter",
    "mammography",
    "shuttle",
    "concrete",
    "abalone",
]
VALIDATION_SETS = [
    "ionosphere",
    "german",
    "segment",
    "dna",
    "phoneme",
    "usps",
    "pendigits",
    "magic",
    "airfoil",
    "wine_quality_white",
]

# For reference scores only. Times are never cached, because a ratio must come from one run.
reference_cache = Memory(Path(__file__).parent / ".cache", verbose=0)


def make_parser(description: str | None, default_sets: list[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="directory of NAME.csv.gz files, target last")
    parser.add_argument("--sets", nargs="+", default=default_sets, help="names of the data sets")
    return parser


def load_dataset(
    data_directory: Path, name: str, max_rows: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return X and y of the first `max_rows` rows after a seeded shuffle."""
    table = pd.read_csv(data_directory / f"{name}.csv.gz")
    table = table.iloc[np.random.default_rng(0).permutation(len(table))[:max_rows]]
    X = np.ascontiguousarray(pd.get_dummies(table.iloc[:, :-1]), dtype=float)
    return X, np.array(table.iloc[:, -1].tolist())


def load_scaled_dataset(
    data_directory: Path, name: str, max_rows: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Like `load_dataset`, with the features and a regression target standardised."""
    X, y = load_dataset(data_directory, name, max_rows)
    if name in REGRESSION_SETS:
        y = scale(y.astype(float))
    return scale(X), y


def make_sklearn_svm(name: str) -> Any:
    """Return scikit-learn's untuned SVM for the task of the data set `name`."""
    return SVR() if name in REGRESSION_SETS else SVC()


def time_call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[float, Any]:
    """Return the wall-clock seconds of the call, and its result."""
    start = time.perf_counter()
    result = function(*args, **kwargs)
    return time.perf_counter() - start, result


def measure_seconds(function: Callable[..., Any], *args: Any, **kwargs: Any) -> float:
    seconds, _ = time_call(function, *args, **kwargs)
    return seconds


def _send_result(connection, function, args):
    connection.send(function(*args))


def run_in_subprocess(function: Callable[..., Any], *args: Any) -> tuple[Any, float]:
    """Return the result, and the peak RSS in MB of the process tree, sampled at 10 Hz."""
    context = multiprocessing.get_context("spawn")
    parent_connection, child_connection = context.Pipe()
    child = context.Process(target=_send_result, args=(child_connection, function, args))
    child.start()
    child_connection.close()

    process = psutil.Process(child.pid)
    peak_bytes = 0
    while not parent_connection.poll(0.1):
        with contextlib.suppress(psutil.Error):
            process_tree = [process, *process.children(recursive=True)]
            peak_bytes = max(peak_bytes, sum(member.memory_info().rss for member in process_tree))
    result = parent_connection.recv()

    for worker in process.children(recursive=True):  # joblib's idle workers would delay the exit.
        worker.kill()
    child.kill()
    child.join()
    return result, peak_bytes / 1e6
