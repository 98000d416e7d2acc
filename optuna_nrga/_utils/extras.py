"""Imports of optional dependencies."""

import importlib
from typing import Any


def import_extra(module: str, extra: str) -> Any:
    """Import `module`, or raise an `ImportError` that names the `extra` that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"Cannot import {module}, which the '{extra}' extra of optuna_nrga installs. "
            f'In the source directory of optuna_nrga, run: pip install ".[{extra}]"'
        ) from error
