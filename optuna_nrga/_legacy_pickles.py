"""Lets `pickle` load the objects that release 0.3 and earlier wrote.

Those pickles name classes by modules that no longer exist. Current pickles name only classes of the
top-level package, and each `__setstate__` accepts the former state too.
"""

import importlib
import sys
from types import ModuleType
from typing import Any

# By former module, the classes that are now public and those whose instances were plain records.
_PUBLIC_CLASSES = {
    "cli.model_file": ["TunedModel"],
    "sampling.sampler": ["NRGASampler"],
    "tuning.grid": ["GridSearchCV", "RandomizedSearchCV"],
    "tuning.search": ["NRGASearchCV"],
}
_RECORD_CLASSES = {
    "cli.schema": ["Schema"],
    "sampling.proposal": ["Settings"],
    "tuning.summary": ["Outline"],
}


class _Record(dict[str, Any]):
    """Loads the attributes of a former dataclass as the dict that current pickles hold."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.update(state)


class _FormerModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        module_name = self.__name__.removeprefix("optuna_nrga.")
        if name in _PUBLIC_CLASSES.get(module_name, ()):
            return getattr(importlib.import_module("optuna_nrga"), name)
        if name in _RECORD_CLASSES.get(module_name, ()):
            return _Record
        if (module_name, name) == ("studies.storages", "SecretURL"):
            return str
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")


def register_former_modules() -> None:
    """Add the former modules to `sys.modules`, where `pickle` looks for them."""
    module_names = [*_PUBLIC_CLASSES, *_RECORD_CLASSES, "studies.storages"]
    for module_name in [*module_names, "sampling", "studies", "tuning"]:
        module = _FormerModule(f"optuna_nrga.{module_name}")
        module.__path__ = []
        sys.modules.setdefault(module.__name__, module)
