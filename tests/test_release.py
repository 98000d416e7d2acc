"""The release metadata and the OptunaHub package agree with the package."""

import re
import tomllib
from pathlib import Path

import optunahub

import optuna_nrga

ROOT = Path(__file__).parents[1]


def test_version_is_equal_in_all_files():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert optuna_nrga.__version__ == version
    assert f"\nversion: {version}\n" in (ROOT / "CITATION.cff").read_text()
    assert f"\n## {version}\n" in (ROOT / "docs/changelog.md").read_text()


def test_optunahub_loads_the_package_and_its_example_runs(monkeypatch):
    def load_local_module(package):
        return optunahub.load_local_module(package, registry_root=str(ROOT / "hub/package"))

    monkeypatch.setattr(optunahub, "load_module", load_local_module)
    readme = (ROOT / "hub/package/samplers/nrga/README.md").read_text()
    example = re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1]
    namespace = {}
    exec(example, namespace)
    assert namespace["study"].best_value > 0.97
