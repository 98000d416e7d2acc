"""The affine form of scikit-learn's scalers."""

from typing import Any

from sklearn import preprocessing


def get_shift_and_scale(scaler: Any) -> tuple[Any, Any]:
    """Return the shift and the scale with which a fitted scaler computes (x - shift) / scale."""
    if isinstance(scaler, preprocessing.MinMaxScaler):
        return -scaler.min_ / scaler.scale_, 1 / scaler.scale_
    if isinstance(scaler, preprocessing.StandardScaler):
        shift = scaler.mean_ if scaler.with_mean else 0.0
    elif isinstance(scaler, preprocessing.RobustScaler):
        shift = scaler.center_ if scaler.with_centering else 0.0
    elif isinstance(scaler, preprocessing.MaxAbsScaler):
        shift = 0.0
    else:
        raise ValueError(f"{scaler!r} cannot be expressed as (x - shift) / scale.")
    scale = 1.0 if scaler.scale_ is None else scaler.scale_
    return shift, scale
