"""Export of a fitted scikit-learn SVM to LIBSVM's model and range file formats."""

import itertools
import os
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.impute import SimpleImputer
from sklearn.utils.validation import check_is_fitted

from optuna_nrga._utils import (
    Array,
    atomic_write_path,
    get_final_step,
    get_fitted_gamma,
    get_preprocessing_steps,
    get_shift_and_scale,
)
from optuna_nrga.svm.formulation import SVM_CLASSES, get_formulation

_KERNEL_NAMES = {"linear": "linear", "poly": "polynomial", "rbf": "rbf", "sigmoid": "sigmoid"}


def export_libsvm(
    model: Any,
    model_path: str | os.PathLike[str],
    range_path: str | os.PathLike[str] | None = None,
    *,
    labels: Sequence[int] | None = None,
    indices: Sequence[int] | None = None,
) -> None:
    """Write a model for `svm-predict`, and its scaling as a range file for `svm-scale -r`.

    Args:
        model: A fitted search or SVM, or a pipeline of scalers that ends in one.
        model_path: The path of the model file.
        range_path: The path of the range file. Required if the pipeline scales its features.
        labels: The integer label of each of `classes_`. By default the class itself.
        indices: The ascending LIBSVM index of each feature. By default 1, 2, 3 and so on.
    """
    model = getattr(model, "best_estimator_", model)
    _, svm = get_final_step(model)
    _check_exportable(svm)
    feature_indices = _make_feature_indices(indices, svm.n_features_in_)
    centre, scale = _compose_scalers(get_preprocessing_steps(model), svm.n_features_in_)
    if feature_indices[0] < 0 or (feature_indices[0] == 0 and centre[0]):
        raise ValueError(
            f"indices starts at {feature_indices[0]}, but must start at 1 or above: svm-scale does "
            "not centre feature 0 in a row that omits it."
        )
    if range_path is None and (centre.any() or (scale != 1).any()):
        raise ValueError("The pipeline scales its features, so it needs a range_path, got None.")

    support_vectors = sparse.csr_array(svm.support_vectors_).sorted_indices()
    if range_path is not None and svm.kernel == "rbf":
        offsets = np.where(feature_indices > 0, _find_large_offsets(support_vectors), 0.0)
        support_vectors.data -= offsets[support_vectors.indices]
        centre = centre + scale * offsets
    model_text = _format_model(svm, support_vectors, feature_indices, labels)
    with ExitStack() as stack:  # Neither file is replaced unless both can be written.
        stack.enter_context(atomic_write_path(model_path)).write_text(model_text)
        if range_path is not None:
            range_text = _format_ranges(feature_indices, centre, scale)
            stack.enter_context(atomic_write_path(range_path)).write_text(range_text)


def _check_exportable(svm: Any) -> None:
    check_is_fitted(svm)
    if not isinstance(svm, SVM_CLASSES) or svm.kernel not in _KERNEL_NAMES:
        raise ValueError(
            f"model must be an SVM with a kernel in {list(_KERNEL_NAMES)}, got {svm!r}."
        )
    if getattr(svm, "break_ties", False):
        raise ValueError("Cannot export break_ties=True, which LIBSVM does not support.")


def _make_feature_indices(indices: Sequence[int] | None, n_features: int) -> Array:
    if indices is None:
        return np.arange(1, n_features + 1)
    feature_indices = np.array(indices, np.int64)
    if feature_indices.shape != (n_features,) or (np.diff(feature_indices) <= 0).any():
        raise ValueError(
            f"indices must be {n_features} strictly ascending integers, got {feature_indices}."
        )
    return feature_indices


def _compose_scalers(steps: Sequence[Any], n_features: int) -> tuple[Array, Array]:
    """Return the `centre` and `scale` for which `steps` compute (x - centre) / scale."""
    centre, scale = np.zeros(n_features), np.ones(n_features)
    for step in steps:
        if getattr(step, "clip", False) or step.n_features_in_ != n_features:
            raise ValueError(
                f"{step!r} clips values or changes columns, which svm-scale does not support."
            )
        if isinstance(step, SimpleImputer) and np.isnan(step.missing_values):
            continue  # LIBSVM's data format has no missing values to impute.
        scaler = step.to_sklearn() if hasattr(step, "to_sklearn") else step
        step_shift, step_scale = get_shift_and_scale(scaler)
        centre = centre + scale * step_shift
        scale = scale * step_scale
    return centre, scale


def _find_large_offsets(support_vectors: Any) -> Array:
    """Return the midpoint of each feature that is far from zero, such as Unix time, and else 0.

    svm-scale prints six significant digits, which such an offset would consume. The RBF kernel is
    translation invariant, so the offset can be moved into the range file.
    """
    if not support_vectors.shape[0]:
        return np.zeros(support_vectors.shape[1])
    low, high = support_vectors.min(axis=0).toarray(), support_vectors.max(axis=0).toarray()
    is_far_from_zero = np.minimum(abs(low), abs(high)) > high - low
    return np.where(is_far_from_zero, (low + high) / 2, 0.0)


def _format_ranges(feature_indices: Array, centre: Array, scale: Array) -> str:
    """Return a range file that maps `centre - scale` to -1 and `centre + scale` to 1."""
    ranges = zip(feature_indices, centre - scale, centre + scale, strict=True)
    lines = "".join(f"{index} {low:.17g} {high:.17g}\n" for index, low, high in ranges)
    return f"x\n-1 1\n{lines}"


def _format_model(
    svm: Any, support_vectors: Any, feature_indices: Array, labels: Sequence[int] | None
) -> str:
    """Return the model in LIBSVM's format. LIBSVM's own writer keeps only eight digits."""
    formulation = get_formulation(type(svm))
    n_classes = len(svm.classes_) if formulation.has_classes else 2
    # For binary classification, scikit-learn negates LIBSVM's coefficients and intercept.
    sign = -1.0 if formulation.has_classes and n_classes == 2 else 1.0
    header = {
        "svm_type": formulation.name,
        "kernel_type": _KERNEL_NAMES[svm.kernel],
        "degree": int(svm.degree),
        "gamma": get_fitted_gamma(svm),
        "coef0": float(svm.coef0),
        "nr_class": n_classes,
        "total_sv": support_vectors.shape[0],
        "rho": -sign * svm.intercept_,
    }
    if formulation.has_classes:
        header |= {"label": _get_integer_labels(svm, labels), "nr_sv": svm.n_support_}
    lines = [" ".join([key, *map(str, np.ravel(value).tolist())]) for key, value in header.items()]
    lines.append("SV")
    dual_coef = sign * sparse.csr_array(svm.dual_coef_).toarray().T
    row_bounds = itertools.pairwise(support_vectors.indptr)
    for coefficients, (start, stop) in zip(dual_coef, row_bounds, strict=True):
        indices = feature_indices[support_vectors.indices[start:stop]]
        values = support_vectors.data[start:stop].tolist()
        features = [f"{index}:{value}" for index, value in zip(indices, values, strict=True)]
        lines.append(" ".join([*map(str, coefficients.tolist()), *features]))
    return "\n".join(lines) + "\n"


def _get_integer_labels(svm: Any, labels: Sequence[int] | None) -> list[int]:
    values = np.asarray(svm.classes_ if labels is None else labels)
    if values.dtype.kind in "biuf" and len(set(values.tolist())) == len(svm.classes_):
        integers = [int(value) for value in values]
        if integers == values.tolist() and max(map(abs, integers)) < 2**31:
            return integers
    raise ValueError(
        f"LIBSVM requires distinct 32-bit integer labels, got {values.tolist()}. "
        f"Pass labels, one for each of {svm.classes_.tolist()}."
    )
