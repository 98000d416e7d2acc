"""Imports follow the table of docs/contributing.md, use only exports, and have no cycle."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE_DIRECTORY = Path(__file__).parents[1] / "optuna_nrga"
LAYERS = [
    "cli",
    "io",
    "benchmarking",
    "model_selection",
    "model_selection.evaluation",
    "preprocessing",
    "nested_study",
    "visualization",
    "storage",
    "samplers",
    "optimization",
    "svm",
    "_utils",
]
SVM_LIBRARIES = {"svm", "sklearn", "numba"}
FORBIDDEN_IMPORTS = {
    "model_selection.evaluation": {"optuna", "nested_study", "storage", "samplers"},
    "nested_study": SVM_LIBRARIES,
    "storage": SVM_LIBRARIES,
    "samplers": SVM_LIBRARIES,
    "optimization": SVM_LIBRARIES | {"optuna", "pandas"},
    "svm": {"optuna"},
}


def get_module_name(path):
    parts = path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts
    return ".".join(parts).removesuffix(".__init__")


MODULE_PATHS = {get_module_name(path): path for path in PACKAGE_DIRECTORY.rglob("*.py")}


def iterate_imports(module):
    """Yield every module that `module` imports from, also inside functions."""
    for node in ast.walk(ast.parse(MODULE_PATHS[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                is_internal = submodule in MODULE_PATHS and get_layer(submodule) == get_layer(
                    module
                )
                yield submodule if is_internal else node.module


def get_layer(module):
    """Return the layer of one of our modules, or the top-level package of a library's."""
    if module.partition(".")[0] in sys.stdlib_module_names:
        return "standard library"
    layers = [layer for layer in LAYERS if f"{module}.".startswith(f"optuna_nrga.{layer}.")]
    return max(layers, key=len, default=module.partition(".")[0])


def find_imports_of_layer(layer):
    modules = [module for module in MODULE_PATHS if get_layer(module) == layer]
    return {name for module in modules for name in iterate_imports(module)}


@pytest.mark.parametrize("layer", LAYERS)
def test_layer_imports_only_lower_layers(layer):
    imported = set(map(get_layer, find_imports_of_layer(layer)))
    higher_layers = {"optuna_nrga", *LAYERS[: LAYERS.index(layer)]}
    assert imported
    assert not imported & (higher_layers | FORBIDDEN_IMPORTS.get(layer, set()))


@pytest.mark.parametrize("layer", LAYERS)
def test_layer_imports_only_the_exports_of_other_layers(layer):
    for name in find_imports_of_layer(layer):
        if get_layer(name) in set(LAYERS) - {layer}:
            assert name == f"optuna_nrga.{get_layer(name)}"


def test_imports_have_no_cycle():
    graph = {module: set(iterate_imports(module)) & MODULE_PATHS.keys() for module in MODULE_PATHS}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULE_PATHS)


@pytest.mark.parametrize(
    ("module", "libraries"),
    [("samplers.sampler", ["numba", "sklearn"]), ("cli.predict", ["numba", "optuna"])],
)
def test_module_does_not_import_slow_libraries(module, libraries):
    code = f"import sys, optuna_nrga.{module}; print(set({libraries}) & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
