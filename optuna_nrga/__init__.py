"""Fast tuning of kernel SVMs in Optuna, with two nested real-valued genetic algorithms.

`__init__.pyi` lists the public names. They are imported on first use, because the sampler needs
neither numba nor scikit-learn, and `--help` needs no library.
"""

import importlib
from typing import Any

import lazy_loader

from optuna_nrga._legacy_pickles import register_former_modules

register_former_modules()

_get_export, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version(__name__)
    return _get_export(name)
