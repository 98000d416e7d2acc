"""The kernel functions that the solver supports."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from optuna_nrga._utils import Array

KERNEL_PARAMS = {
    "linear": (),
    "precomputed": (),
    "rbf": ("gamma",),
    "sigmoid": ("gamma", "coef0"),
    "poly": ("gamma", "coef0", "degree"),
}

_DEFINITENESS_SAMPLE_SIZE = 200  # Rows of a precomputed matrix that are tested.
_DEFINITENESS_RTOL = 1e-6  # Relative to the largest value; the matrix may come from float32.


@dataclass(frozen=True)
class Kernel:
    """A kernel function with scikit-learn's parameters."""

    name: str
    gamma: float = 0.0
    coef0: float = 0.0
    degree: int = 0

    @classmethod
    def from_params(cls, params: Mapping[str, Any]) -> Kernel:
        """Return the kernel of an SVM's parameters. `params["gamma"]` must be numeric."""
        kernel_params: dict[str, Any] = {
            name: int(params[name]) if name == "degree" else float(params[name])
            for name in KERNEL_PARAMS[params["kernel"]]
        }
        return cls(params["kernel"], **kernel_params)

    def transform_products(self, products: Array) -> Array:
        """Return the values of a dot-product kernel, given the dot products."""
        if self.name != "poly":
            return products
        base = self.gamma * products + self.coef0
        values = np.ones_like(products)
        for _ in range(self.degree):
            values *= base
        return values


RBF_DISTANCES = Kernel("rbf")
"""A sentinel for the squared distances, which the RBF kernels of all gammas share."""


def is_positive_definite(X: Array) -> bool:
    """Return whether a sample of the matrix X is symmetric and positive semidefinite."""
    rows = np.linspace(0, len(X) - 1, min(len(X), _DEFINITENESS_SAMPLE_SIZE)).astype(int)
    sample = np.asarray(X[np.ix_(rows, rows)], np.float64)
    tolerance = _DEFINITENESS_RTOL * np.abs(sample).max()
    is_symmetric = np.abs(sample - sample.T).max() <= tolerance
    return bool(is_symmetric and np.linalg.eigvalsh(sample)[0] >= -tolerance * len(rows) ** 0.5)
