"""Translates the errors of a search for the command line."""

from collections.abc import Iterator
from contextlib import contextmanager

from optuna.exceptions import OptunaError

from optuna_nrga.io import Schema
from optuna_nrga.model_selection.evaluation import RareClassError


@contextmanager
def convert_optuna_errors() -> Iterator[None]:
    """Re-raise Optuna's errors as OSError, which `main` can catch without importing Optuna."""
    try:
        yield
    except OptunaError as error:
        raise OSError(str(error)) from None


@contextmanager
def decode_labels_in_errors(schema: Schema) -> Iterator[None]:
    """Replace the class codes in a `RareClassError` with the file's labels."""
    try:
        yield
    except RareClassError as error:
        labels = [schema.labels[code] for code in error.labels]
        raise RareClassError(error.template, labels) from None
