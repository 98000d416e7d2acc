"""Validation and conversion of the feature matrix `X`."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.utils import check_array

# NumPy and scikit-learn have no exception type for non-numeric input, so its messages are matched.
_NON_NUMERIC_ERROR_PATTERN = re.compile(
    r"could not convert|float\(\) argument|X contains NaN|DType|non-numeric"
)
_MAX_LISTED_COLUMNS = 20  # For each cause in an error message.


@contextmanager
def explain_non_numeric_columns(X: Any) -> Iterator[None]:
    """If converting the data frame `X` to numbers fails, raise an error that names the columns."""
    try:
        yield
    except (TypeError, ValueError) as error:
        if not (isinstance(X, pd.DataFrame) and _NON_NUMERIC_ERROR_PATTERN.search(str(error))):
            raise
        numeric = X.select_dtypes(["number", "bool"], exclude="timedelta")
        columns_by_cause = {
            "categories, text or dates": X.columns.difference(numeric.columns, sort=False),
            "missing values": numeric.columns[numeric.isna().any()],
        }
        causes = [
            f"{cause} in {list(columns[:_MAX_LISTED_COLUMNS])}"
            for cause, columns in columns_by_cause.items()
            if len(columns)
        ]
        if not causes:
            raise
        original_message = str(error).splitlines()[0]
        raise ValueError(
            f"An SVM requires numeric features, but X has {' and '.join(causes)} "
            f"({original_message}). Encode and impute in a pipeline, such as "
            "skrub.tabular_pipeline(SVC()): see 'A raw data frame' in the guide."
        ) from error


def check_features(X: Any) -> Any:
    """Return `X` as a finite dense or CSR matrix. float32 is preserved, to avoid a copy."""
    return check_array(X, accept_sparse="csr", dtype=[np.float64, np.float32], input_name="X")


def to_canonical_csr(X: Any) -> Any:
    """Return a sparse `X` as CSR with sorted 32-bit indices, as scikit-learn's SVMs require.

    The result is a copy, because SciPy and scikit-learn sort in place. A dense `X` is unchanged.
    """
    if not sparse.issparse(X):
        return X
    X = X.tocsr(copy=True)
    X.sum_duplicates()
    if max(*X.shape, X.nnz) < 2**31:
        X.indices = X.indices.astype(np.int32)
        X.indptr = X.indptr.astype(np.int32)
    return X
