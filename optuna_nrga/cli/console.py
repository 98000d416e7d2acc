"""Messages on standard error, and the file name in error messages."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def escape_control_characters(message: object) -> str:
    """Escape control characters except newlines, so that a data file cannot control a terminal."""
    return "".join(
        character if character.isprintable() or character == "\n" else repr(character)[1:-1]
        for character in str(message)
    )


def print_to_stderr(message: object) -> None:
    print(escape_control_characters(message), file=sys.stderr)


@contextmanager
def prefix_errors_with_path(path: Path) -> Iterator[None]:
    """Prefix the message of a ValueError with the path of the file that caused it."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
