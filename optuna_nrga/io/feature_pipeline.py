"""The pipeline steps that impute, encode and scale a schema's features, fitted in each fold.

The step names are part of the model file format and of the study name.
"""

from typing import Any

from scipy import sparse
from sklearn.compose import ColumnTransformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler, OneHotEncoder, StandardScaler

from optuna_nrga.io.schema import Schema
from optuna_nrga.preprocessing import AutoScaler

MAX_CATEGORY_COUNT = 100  # Less frequent categories share one feature, which bounds the memory.
_MAX_VOCABULARY_SIZE = 50_000


def make_preprocessing_steps(schema: Schema, X: Any, plain_scaling: bool) -> list[tuple[str, Any]]:
    """Return the pipeline steps that precede the SVM.

    Args:
        X: The result of `schema.extract_features`.
        plain_scaling: Whether to use a fixed scaler, not an `AutoScaler` with parameters to search.
    """
    if sparse.issparse(X):
        return [("scale", _make_sparse_scaler(X, plain_scaling))]
    imputer = SimpleImputer(strategy="median", keep_empty_features=True)
    scaler = StandardScaler() if plain_scaling else AutoScaler()
    if not schema.categorical and not schema.texts:
        return [("impute", imputer), ("scale", scaler)]
    # An AutoScaler also weights the one-hot features, but must not change TF-IDF weights.
    if not (plain_scaling or schema.texts):
        return [("encode", _make_column_transformer(schema, imputer)), ("scale", scaler)]
    has_numbers = bool(schema.numeric or schema.dates)
    numeric_transformer = make_pipeline(imputer, scaler if has_numbers else None)
    return [("encode", _make_column_transformer(schema, numeric_transformer))]


def _make_sparse_scaler(X: Any, plain_scaling: bool) -> Any:
    # Division by the standard deviation would inflate rare features, such as word counts.
    if 2 * X.nnz < X.shape[0] * X.shape[1]:
        return MaxAbsScaler() if plain_scaling else AutoScaler("minmax")
    return StandardScaler(with_mean=False) if plain_scaling else AutoScaler()


def _make_column_transformer(schema: Schema, numeric_transformer: Any) -> Any:
    categorical_start = len(schema.numeric) + len(schema.dates)
    text_start = categorical_start + len(schema.categorical)
    encoder = OneHotEncoder(
        handle_unknown="infrequent_if_exist", max_categories=MAX_CATEGORY_COUNT, sparse_output=False
    )
    transformers: list[tuple[str, Any, Any]] = [
        ("numeric", numeric_transformer, list(range(categorical_start))),
        ("categorical", encoder, list(range(categorical_start, text_start))),
    ]
    for index in range(text_start, text_start + len(schema.texts)):
        vectorizer = TfidfVectorizer(sublinear_tf=True, max_features=_MAX_VOCABULARY_SIZE)
        transformers.append((f"text{index}", vectorizer, index))
    return ColumnTransformer(transformers)
