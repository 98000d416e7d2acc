"""The division of a memory limit among the kernel cache, warm starts and scratch memory."""

import math
from typing import NamedTuple

from optuna_nrga.svm.solver._compiled.records import LANES, MAX_BLOCK_SIZE

_DEFAULT_CACHE_SIZE = 200  # scikit-learn's default, which is not treated as a limit.
_KERNEL_FRACTION = 0.6
_SOLUTION_FRACTION = 0.15
_SCRATCH_FRACTION = 0.25
_BYTES_PER_BLOCK_ENTRY = 12  # A float32 kernel value and a float64 entry of the Cholesky factor.
_MIN_BLOCK_SIZE = 1024  # With smaller blocks, an ill-conditioned fit converges too slowly.


class MemoryBudget(NamedTuple):
    """The memory limits for one training set.

    The fractions are fixed in advance. Allocation on demand would depend on thread scheduling, and
    so would the results.

    Attributes:
        kernel_bytes: For cached kernel values.
        solution_bytes: For the solutions that are kept as warm starts.
        scratch_bytes: For the working set and the block of a running fit.
    """

    kernel_bytes: int
    solution_bytes: int
    scratch_bytes: int

    @classmethod
    def from_limit(cls, max_bytes: float) -> MemoryBudget:
        return cls(
            kernel_bytes=int(_KERNEL_FRACTION * max_bytes),
            solution_bytes=int(_SOLUTION_FRACTION * max_bytes),
            scratch_bytes=int(_SCRATCH_FRACTION * max_bytes),
        )

    @property
    def max_block_size(self) -> int:
        size = math.isqrt(self.scratch_bytes // _BYTES_PER_BLOCK_ENTRY) // LANES * LANES
        return min(max(size, _MIN_BLOCK_SIZE), MAX_BLOCK_SIZE)


def get_cache_size_limit(cache_size: float) -> float:
    """Return the limit in bytes that an SVM's `cache_size`, in MiB, sets for one training set."""
    return math.inf if cache_size == _DEFAULT_CACHE_SIZE else cache_size * 2**20
