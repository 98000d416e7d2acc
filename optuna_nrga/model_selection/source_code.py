"""Inspects the user's functions in a form that is independent of the Python version."""

import ast
import functools
import linecache
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType

_FunctionNode = ast.FunctionDef | ast.Lambda


def is_library_module(module_name: str | None) -> bool:
    """Return whether a module is an installed library, whose code is identified by name alone."""
    package = (module_name or "builtins").partition(".")[0]
    if package in sys.stdlib_module_names or package == "optuna_nrga":
        return True
    file_path = getattr(sys.modules.get(package), "__file__", None)
    return package != "__main__" and file_path is not None and _is_in_install_directory(file_path)


@functools.cache
def _is_in_install_directory(file_path: str) -> bool:
    """Detect an installation directory at any path by the *.dist-info that installers write."""
    path = Path(file_path)
    package_path = path.parent if path.stem == "__init__" else path
    return any(package_path.parent.glob("*.dist-info"))


def find_normalized_source(code: CodeType) -> str | None:
    """Return the source of a function without formatting and comments, or `None` if not found."""
    instruction_positions = [
        (line, column)
        for line, _, column, end_column in code.co_positions()
        if line and column is not None and end_column  # Other instructions have no source.
    ]
    file_source = "".join(linecache.getlines(code.co_filename))
    # Several lambdas can share a line. The position of the last instruction distinguishes them.
    matching_nodes = [
        node
        for node in _parse_functions(file_source)
        if getattr(node, "name", "<lambda>") == code.co_name
        and _get_first_line(node) == code.co_firstlineno
        and (not instruction_positions or _contains_position(node, instruction_positions[-1]))
    ]
    return ast.unparse(matching_nodes[0]) if len(matching_nodes) == 1 else None


def iterate_referenced_names(code: CodeType) -> Iterator[str]:
    """Yield the global and attribute names that a function and its nested functions use."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from iterate_referenced_names(constant)


@functools.lru_cache(8)
def _parse_functions(source: str) -> list[_FunctionNode]:
    try:
        tree = ast.parse(source)
    except SyntaxError:  # A notebook cell can contain commands that are not Python.
        return []
    return [node for node in ast.walk(tree) if isinstance(node, _FunctionNode)]


def _get_first_line(node: _FunctionNode) -> int:
    """Return the first line including the decorators, as `co_firstlineno` does."""
    decorators = getattr(node, "decorator_list", ())
    return min([node.lineno, *(decorator.lineno for decorator in decorators)])


def _contains_position(node: _FunctionNode, position: tuple[int, int]) -> bool:
    start = node.lineno, node.col_offset
    end = node.end_lineno or 0, node.end_col_offset or 0
    return start <= position <= end
