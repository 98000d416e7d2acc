"""The inputs from which release 0.3 made the fixtures `folds-0.3.log` and `pickles-0.3.zip`."""

import numpy as np
import pandas as pd

TUNE_COMMANDS = {
    "default": "--seed 3",
    "three folds": "--folds 3",
    "groups": "--groups subject",
    "time order": "--time-order subject",
}
TUNE_OPTIONS = "--plain-scaling --storage folds-0.3.log"


def make_rows(row_count):
    """Return features and labels that are equal on every machine."""
    indices = np.arange(row_count)
    X = np.column_stack([indices * 37 % 101, indices * 53 % 103]) / 32
    return X, (X[:, 0] + X[:, 1] > 3.1).astype(int)


def write_table(path):
    X, y = make_rows(90)
    pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "subject": np.arange(90) // 6, "y": y}).to_csv(
        path, index=False
    )
