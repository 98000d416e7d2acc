"""Synthetic problems on which a search that stops early could miss the optimum.

Each function takes a random generator and a row count. It returns X, y and keyword arguments for
the search.
"""

import numpy as np


def make_checkerboard(rng, row_count):
    X = rng.uniform(0, 6, (row_count, 2))
    return X, X.astype(int).sum(axis=1) % 2, {}


def make_spirals(rng, row_count):
    y = rng.integers(2, size=row_count)
    radius = 8 * np.pi * np.sqrt(rng.random(row_count))
    angle = radius + np.pi * y
    X = radius[:, None] * np.column_stack([np.cos(angle), np.sin(angle)])
    return X + rng.normal(scale=0.5, size=X.shape), y, {}


def make_rare_class(rng, row_count):
    y = (rng.random(row_count) < 0.03).astype(int)
    X = rng.normal(size=(row_count, 6))
    X[y == 1, :3] = 0.35 * X[y == 1, :3] + 1.1
    return X, y, {}


def make_rare_class_by_precision(rng, row_count):
    X, y, _ = make_rare_class(rng, row_count)
    return X, y, {"scoring": "average_precision"}


def make_noiseless_regression(rng, row_count):
    X = rng.uniform(-2, 2, (row_count, 4))
    y = np.sin(2 * X[:, 0] * X[:, 1]) + np.abs(X[:, 2]) + rng.normal(scale=0.003, size=row_count)
    return X, y / y.std(), {}


def _make_nonlinear_classes(rng, row_count):
    X = rng.normal(size=(row_count, 4))
    signal = np.sin(2 * X[:, 0]) + X[:, 1] * X[:, 2] + rng.normal(0, 0.3, row_count)
    return X, (signal > 0).astype(int)


def make_sorted_rows(rng, row_count):
    """The training rows, which are the first half, are sorted by an informative feature."""
    X, y = _make_nonlinear_classes(rng, row_count)
    train_count = row_count // 2
    order = np.append(np.argsort(X[:train_count, 0]), np.arange(train_count, row_count))
    return X[order], y[order], {}


def make_misleading_first_fold(rng, row_count):
    """The rows of the first fold are linearly separable, which favours a small gamma."""
    X, y = _make_nonlinear_classes(rng, row_count)
    fold_size = row_count // 10
    y[:fold_size] = X[:fold_size, 0] > 0
    return X, y, {}


TRAPS = {
    "checkerboard": make_checkerboard,
    "spirals": make_spirals,
    "rare_class": make_rare_class,
    "rare_class_by_precision": make_rare_class_by_precision,
    "noiseless_regression": make_noiseless_regression,
    "sorted_rows": make_sorted_rows,
    "misleading_first_fold": make_misleading_first_fold,
}
