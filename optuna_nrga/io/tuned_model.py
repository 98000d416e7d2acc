"""A fitted pipeline together with the schema of its training file."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import get_tags
from sklearn.utils.metaestimators import available_if

from optuna_nrga._utils import Array
from optuna_nrga.io.categories import check_categories_preserved
from optuna_nrga.io.cells import BOOLEAN_VALUES, is_zero_padded, make_label_key
from optuna_nrga.io.data_file import Dialect
from optuna_nrga.io.schema import Schema
from optuna_nrga.io.table import Column, SparseData, Table

# The cost of a prediction is counted in operations on one stored feature value.
_KERNEL_EVALUATION_COST = 16
_NUMBA_IMPORT_COST = 5e8  # A LIBSVM prediction of this cost takes as long as loading numba.


class TunedModel(BaseEstimator):  # type: ignore[misc]
    """The model that `load_model` returns. Its methods take a data frame or a file's path.

    Attributes:
        schema: The columns of the training file.
        pipeline: The fitted scikit-learn pipeline. A classifier predicts class codes.
    """

    __module__ = "optuna_nrga"  # Pickles name the class by its public path.

    def __init__(self, schema: Schema, pipeline: Any) -> None:
        self.schema = schema
        self.pipeline = pipeline

    def __getstate__(self) -> dict[str, Any]:
        return {"schema": dataclasses.asdict(self.schema), "pipeline": self.pipeline}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A pickle of release 0.3 also holds cached properties.
        fields = {name: value for name, value in state["schema"].items() if name[0] != "_"}
        self.schema = Schema(**fields)
        self.pipeline = state["pipeline"]

    def __sklearn_tags__(self) -> Any:
        return get_tags(self.pipeline[-1])

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def fit(self, X: Any, y: Any = None) -> TunedModel:
        raise TypeError("A saved model cannot be refitted. Run `optuna-nrga tune` on the new data.")

    @property
    def classes_(self) -> Array:
        """The class labels. Numbers and booleans have the dtype that pandas would parse."""
        labels = self.schema.labels
        if not labels:
            raise AttributeError("A regression model has no attribute 'classes_'.")
        if all(label.lower() in BOOLEAN_VALUES for label in labels):
            return np.array([label.lower() == "true" for label in labels])
        values = [value for value, text in map(make_label_key, labels) if not text]
        if len(set(values)) < len(labels) or any(map(is_zero_padded, labels)):
            return np.array(labels, object)
        return np.array(values, int if all(map(float.is_integer, values)) else float)

    def predict(self, X: Any) -> Array:
        """Return a label or a number for each row, and `None` or NaN for an empty row."""
        data = self._read_input(X)
        predictions = self.call_pipeline("predict", data)
        if self.schema.labels:
            predictions = self.classes_[predictions]
        return _insert_empty_rows(predictions, data.nonempty_row_mask)

    @available_if(lambda self: hasattr(self.pipeline, "predict_proba"))  # type: ignore[untyped-decorator]
    def predict_proba(self, X: Any) -> Array:
        """Return the probabilities of `classes_`, of shape (n_rows, n_classes)."""
        data = self._read_input(X)
        return _insert_empty_rows(self.call_pipeline("predict_proba", data), data.nonempty_row_mask)

    def score(self, X: Any, y: Any = None) -> float:
        """Return the accuracy or R2. If `y` is `None`, the targets are read from `X`."""
        data = self._read_input(X)
        row_mask = data.nonempty_row_mask
        if y is None:
            target = self.schema.get_target_column(data)
        elif np.shape(y) != row_mask.shape:
            raise ValueError(
                f"y must have a value for each of the {len(row_mask)} rows of X, but its shape "
                f"is {np.shape(y)}."
            )
        else:
            target = Column("y", 1 + np.flatnonzero(row_mask), cells=np.asarray(y)[row_mask])
        y_true = self.schema.encode_targets(target)
        y_pred = self.call_pipeline("predict", data)
        metric = accuracy_score if self.schema.labels else r2_score
        is_labelled = ~np.isnan(y_true)
        return float(metric(y_true[is_labelled], y_pred[is_labelled]))

    def extract_features(self, data: Table | SparseData) -> Any:
        """Return the input of `pipeline` for the non-empty rows of `data`."""
        return self.schema.extract_features(data, self._get_training_categories())

    def call_pipeline(self, method_name: str, data: Table | SparseData) -> Array:
        """Call a prediction method of `pipeline` on the non-empty rows of `data`."""
        X = self.extract_features(data)
        pipeline = self.pipeline
        svm = _find_fitted_svm(pipeline[-1])
        cost_per_row = svm.support_vectors_.size + _KERNEL_EVALUATION_COST * len(svm.support_)
        if X.shape[0] * cost_per_row > _NUMBA_IMPORT_COST:
            from optuna_nrga.svm import copy_for_prediction

            pipeline = copy_for_prediction(pipeline)
        return np.asarray(getattr(pipeline, method_name)(X))

    def _get_training_categories(self) -> dict[str, list[str]]:
        if not self.schema.categorical:
            return {}
        encoder = self.pipeline["encode"].named_transformers_["categorical"]
        return dict(zip(self.schema.categorical, map(list, encoder.categories_), strict=True))

    def _read_input(self, X: Any) -> Table | SparseData:
        if isinstance(X, str | os.PathLike):
            return self.schema.read_file(Path(X), Dialect())
        if not isinstance(X, pd.DataFrame):
            raise TypeError(f"X must be a data frame or a file's path, not a {type(X).__name__}.")
        # The default column labels 0, 1, ... are no header, unless the features have those names.
        has_default_labels = list(X.columns) == list(range(X.shape[1]))
        has_header = not has_default_labels or set(self.schema.feature_names) <= set(map(str, X))
        table = Table.from_frame(X, has_header)
        for name, categories in self._get_training_categories().items():
            check_categories_preserved(self.schema.get_column(table, name), categories)
        return table


def _find_fitted_svm(estimator: Any) -> Any:
    """Return the SVM inside any threshold and calibration wrappers."""
    if hasattr(estimator, "threshold"):
        estimator = estimator.estimator_
    if hasattr(estimator, "calibrated_classifiers_"):
        return estimator.calibrated_classifiers_[0].estimator
    return estimator


def _insert_empty_rows(predictions: Array, nonempty_row_mask: Array) -> Array:
    """Align `predictions` with the input by inserting NaN or `None` for each empty row."""
    if nonempty_row_mask.all():
        return predictions
    fill_value = np.nan if predictions.dtype.kind == "f" else None
    aligned = np.full((len(nonempty_row_mask), *predictions.shape[1:]), fill_value)
    aligned[nonempty_row_mask] = predictions
    return aligned
