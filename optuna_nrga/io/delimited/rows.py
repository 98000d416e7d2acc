"""Splits delimited text into rows with the `csv` module, for sampling and validation."""

import csv
import io
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from optuna_nrga.io.cells import normalize_text

WHITESPACE = " "  # As a separator, a space matches any sequence of spaces and tabs.

_HEAD_MAX_LINE_COUNT = 200
_HEAD_MIN_LINE_COUNT = 4  # Takes precedence over _HEAD_MAX_BYTES.
_HEAD_MAX_BYTES = 2**17

NumberedRow = tuple[int, list[str]]
"""The number of a row's first line, and the row's cells."""


@contextmanager
def disable_field_size_limit() -> Iterator[None]:
    """Raise the process-wide field size limit of the `csv` module to its maximum."""
    previous_limit = csv.field_size_limit(2**31 - 1)
    try:
        yield
    finally:
        csv.field_size_limit(previous_limit)


def get_quote_options(quotechar: str) -> dict[str, Any]:
    """Return the options of `csv` and pandas for `quotechar`. An empty one disables quoting."""
    return {"quotechar": quotechar} if quotechar else {"quoting": csv.QUOTE_NONE}


def make_unclosed_quote_error(line_number: int) -> ValueError:
    return ValueError(f"A quote that opens on line {line_number} is not closed.")


def iterate_rows(text: bytes, separator: str, quotechar: str) -> Iterator[NumberedRow]:
    """Yield the non-empty rows of `text`."""
    lines: Any = io.TextIOWrapper(io.BytesIO(text), "utf-8", newline="\n")
    if separator == WHITESPACE:
        lines = (line.replace("\t", " ").strip() for line in lines)
    quote_options = get_quote_options(quotechar)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, **quote_options)
    line_number = 1
    try:
        for row in reader:
            if "".join(row).strip():
                yield line_number, row
            line_number = reader.line_num + 1
    except csv.Error:
        raise make_unclosed_quote_error(line_number) from None


def get_head(text: bytes) -> bytes:
    """Return the first lines of `text`, from which its format is inferred."""
    lines: list[bytes] = []
    byte_count = 0
    for line in itertools.islice(io.BytesIO(text), _HEAD_MAX_LINE_COUNT):
        if byte_count > _HEAD_MAX_BYTES and len(lines) >= _HEAD_MIN_LINE_COUNT:
            break
        lines.append(line)
        byte_count += len(line)
    return b"".join(lines)


def read_sample(text: bytes, separator: str, quotechar: str) -> list[NumberedRow]:
    """Return the first rows of `text`, with normalized cells."""
    row_count = get_head(text).count(b"\n") + 1
    rows = itertools.islice(iterate_rows(text, separator, quotechar), row_count)
    return [(line_number, [normalize_text(cell) for cell in row]) for line_number, row in rows]


def skip_to_line(text: bytes, line_number: int) -> bytes:
    """Return the part of `text` that starts at the 1-based `line_number`."""
    return text.split(b"\n", line_number - 1)[-1] if line_number > 1 else text


def count_nonempty_cells(row: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)
