"""The examples in the docs and docstrings run, and the links in the docs resolve."""

import doctest
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import optuna_nrga

ROOT = Path(__file__).parents[1]
NAMES_WITH_DOCTESTS = [
    name for name in optuna_nrga.__all__ if ">>>" in getattr(optuna_nrga, name).__doc__
]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES_WITH_PYTHON = [page for page in PAGES if "```python" in page.read_text()]
CODE_BLOCK_PATTERN = re.compile(r"^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)
RELATIVE_LINK_PATTERN = re.compile(r"\]\((?!http)([^)#]*)#?([^)]*)\)")


@pytest.mark.parametrize("page", PAGES_WITH_PYTHON, ids=lambda page: page.name)
def test_code_blocks_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    namespace = {}
    for language, code in CODE_BLOCK_PATTERN.findall(page.read_text()):
        if language == "python":
            exec(code, namespace)
        elif code.startswith("optuna-nrga"):
            subprocess.run(["sh", "-ec", code], check=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for path, anchor in RELATIVE_LINK_PATTERN.findall(page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("name", NAMES_WITH_DOCTESTS)
def test_docstring_examples_pass(name):
    docstring = inspect.getdoc(getattr(optuna_nrga, name))
    examples = doctest.DocTestParser().get_doctest(docstring, {}, name, None, 0)
    result = doctest.DocTestRunner().run(examples)
    assert result.failed == 0
    assert result.attempted > 0
