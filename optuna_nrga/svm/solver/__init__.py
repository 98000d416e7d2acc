"""The solver of the dual problems. `_compiled` holds its numba functions."""
