"""Saves and loads a `TunedModel` as a skops archive. docs/storage.md describes the format."""

import dataclasses
import os
import zipfile
from pathlib import Path

import skops.io

from optuna_nrga._utils import atomic_write_path
from optuna_nrga.io.schema import Schema
from optuna_nrga.io.tuned_model import TunedModel

FORMAT_VERSION = 4
# In addition to the scikit-learn and NumPy types that skops trusts by default.
_TRUSTED_TYPES = [
    "numpy.dtype",
    "optuna_nrga.AutoScaler",
    "optuna_nrga.BlockKFold",
    "scipy.sparse._csr.csr_array",
    "scipy.sparse._csr.csr_matrix",
    "sklearn.calibration._CalibratedClassifier",
    "sklearn.calibration._SigmoidCalibration",
    "sklearn.model_selection._split.StratifiedKFold",
]


def save_model(path: Path, model: TunedModel) -> None:
    content = {
        "nrga:format": FORMAT_VERSION,
        "schema": dataclasses.asdict(model.schema),
        "estimator": model.pipeline,
    }
    with atomic_write_path(path) as temporary_path:
        skops.io.dump(content, temporary_path, compression=zipfile.ZIP_DEFLATED)


def load_model(path: str | os.PathLike[str]) -> TunedModel:
    """Load a model that `optuna-nrga tune --model` saved, without executing code from the file.

    The model takes a data frame or a file's path, and matches the columns by name. It predicts the
    labels that `optuna-nrga predict` prints, without the apostrophe that escapes formulas.
    """
    archive = Path(path).read_bytes()
    try:
        content = skops.io.loads(archive, trusted=_TRUSTED_TYPES)
        format_version = content["nrga:format"]
        if format_version <= FORMAT_VERSION:
            return TunedModel(Schema(**content["schema"]), content["estimator"])
    except Exception as error:  # A corrupt archive raises more types than skops documents.
        raise ValueError(f"The file is not a model from `optuna-nrga tune`: {error}") from None
    raise ValueError(
        f"The model file has format {format_version}, but this release reads formats up to "
        f"{FORMAT_VERSION}. Upgrade optuna_nrga to load it."
    )
