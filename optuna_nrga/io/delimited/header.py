"""Detects the header of delimited text, the title lines above it and a units row below it."""

import itertools
import statistics
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from optuna_nrga.io.cells import is_missing, is_number, is_typed_value, make_match_key
from optuna_nrga.io.delimited.rows import NumberedRow, count_nonempty_cells, skip_to_line

_SAMPLE_COLUMN_COUNT = 500
_UNITS_SAMPLE_ROW_COUNT = 22

# The sample is assumed to contain every class if it has this many rows, in total and per class.
_COMPLETE_SAMPLE_MIN_ROW_COUNT = 21
_COMPLETE_SAMPLE_MIN_CLASS_SIZE = 3

HeaderDetector = Callable[[Sequence[Sequence[str]]], bool]
"""Takes the first rows of a table, and returns whether row 0 is a header."""


class TableLayout(NamedTuple):
    """The position and the width of a table in its text.

    Attributes:
        title_line_count: The number of non-empty rows above the header.
        first_line_number: The line number of the header, or 1 if there is none.
    """

    has_header: bool
    title_line_count: int
    first_line_number: int
    column_count: int


def detect_header(rows: Sequence[Sequence[str]], expected_names: Collection[str] = ()) -> bool:
    """Return whether `rows[0]` is a header. It always is if it contains all `expected_names`."""
    first_row = rows[0]
    body = [row for row in rows[1:] if len(row) == len(first_row)]
    expected_keys = set(map(make_match_key, expected_names))
    if expected_keys and expected_keys <= set(map(make_match_key, first_row)):
        return True
    columns = _sample_columns(first_row, body)
    repeated_count = sum(bool(cell and body_counts[cell]) for cell, body_counts in columns)
    if 2 * repeated_count >= len(columns):
        return False  # Column names do not occur as values of their columns.
    if _is_pandas_default_header(first_row, body):
        return True
    has_typed_column = False
    for cell, body_counts in columns:
        typed_count = sum(count for text, count in body_counts.items() if is_typed_value(text))
        if 2 * typed_count > body_counts.total():
            if _is_possible_name(cell):
                return True
            has_typed_column = True
    if not has_typed_column:
        return True
    # A header of numbers, such as wavelengths, ends in a name that is not a class label.
    last_cell, label_counts = columns[-1]
    return (
        _is_possible_name(last_cell)
        and last_cell not in label_counts
        and len(body) >= _COMPLETE_SAMPLE_MIN_ROW_COUNT
        and min(label_counts.values()) >= _COMPLETE_SAMPLE_MIN_CLASS_SIZE
    )


def _is_possible_name(cell: str) -> bool:
    return not (is_typed_value(cell) or is_missing(cell))


def _sample_columns(
    first_row: Sequence[str], body: Sequence[Sequence[str]]
) -> list[tuple[str, Counter[str]]]:
    """Return the first cell and the counts of the other cells, for evenly spaced columns."""
    step = len(first_row) // _SAMPLE_COLUMN_COUNT + 1
    # The steps start at the last column, which is the default target.
    reversed_columns = list(zip(*(row[::-step] for row in (first_row, *body)), strict=True))
    return [(cell, Counter(body_cells)) for cell, *body_cells in reversed(reversed_columns)]


def _is_pandas_default_header(first_row: Sequence[str], body: Sequence[Sequence[str]]) -> bool:
    """Return whether `first_row` is 0, 1, 2, ..., and is unlikely to be data."""
    has_decimals = any("." in cell for row in body[:1] for cell in row)
    if len(first_row) <= 3 and not has_decimals:
        return False
    return list(first_row) == [str(index) for index in range(len(first_row))]


def infer_layout(sample: list[NumberedRow], header_detector: HeaderDetector) -> TableLayout:
    rows = [row for _, row in sample]
    title_line_count = _count_title_rows(rows)
    has_header = header_detector(rows[title_line_count:])
    if not has_header:
        # An apparent title may then be data, so it is read or rejected, but never skipped.
        column_count = statistics.mode(map(len, rows))
        return TableLayout(
            False, title_line_count=0, first_line_number=1, column_count=column_count
        )
    header_line_number, header = sample[title_line_count]
    rows = rows[title_line_count:]
    column_count = statistics.mode(map(len, rows))
    if not any(count_nonempty_cells(row[len(header) :]) for row in rows):
        column_count = min(column_count, len(header))  # Only data lines end in a separator.
    return TableLayout(True, title_line_count, header_line_number, column_count)


def _count_title_rows(rows: list[list[str]]) -> int:
    """Count the leading rows that have at most half the median number of non-empty cells."""
    median_count = statistics.median_high(map(count_nonempty_cells, rows))
    # The empty header cell above row names counts as non-empty.
    cell_counts = (len(row) if all(row[1:]) else count_nonempty_cells(row) for row in rows)
    return next(index for index, count in enumerate(cell_counts) if 2 * count > median_count)


def pad_header(
    text: bytes,
    sample: list[NumberedRow],
    separator: str,
    quotechar: str,
    header_detector: HeaderDetector,
) -> bytes:
    """Insert the empty header cell that R's `write.table` omits above the row names.

    Returns the padded `text`, and pads the header row of `sample` in place.
    """
    _, last_row = sample[-1]
    width = len(last_row)
    table_rows = itertools.dropwhile(lambda numbered_row: len(numbered_row[1]) < width - 1, sample)
    line_numbers, (header, *body) = zip(*table_rows, strict=True)
    if len(header) != width - 1 or not _has_row_names(body, width):
        return text
    # A header of one cell can also be a title, or the name of a column with decimal commas.
    if width == 2 and (detect_header(body) or skip_to_line(text, line_numbers[1])[:1] != b'"'):
        return text
    if not header_detector([["", *header], *body]):
        return text
    header.insert(0, "")
    *title_lines, table_text = text.split(b"\n", line_numbers[0] - 1)
    empty_cell = (quotechar + quotechar + separator).encode()
    return b"\n".join([*title_lines, empty_cell + table_text])


def _has_row_names(body: list[list[str]], width: int) -> bool:
    """Return whether all rows have `width` cells, and start with unique texts or integers."""
    if any(len(row) != width for row in body) or not any(row[-1] for row in body):
        return False
    row_names = {row[0] for row in body} - {""}
    decimal_count = sum(is_number(name) and not name.isdecimal() for name in row_names)
    return len(row_names) == len(body) and 2 * decimal_count <= len(body)


def check_units_row(sample: Sequence[NumberedRow], label_columns: Collection[str]) -> None:
    """Raise ValueError if the row below the header has mostly text in the numeric columns."""
    if len(sample) < 3:
        return
    (_, header), (line_number, second_row), *body = sample[:_UNITS_SAMPLE_ROW_COUNT]
    label_keys = set(map(make_match_key, label_columns))
    unit_descriptions = []
    for index, (name, cell) in enumerate(zip(header, second_row, strict=False)):
        if not _is_possible_name(cell) or label_keys & {make_match_key(name), str(index + 1)}:
            continue
        typed_count = sum(is_typed_value(row[index]) for _, row in body if index < len(row))
        if 2 * typed_count > len(body):
            unit_descriptions.append(f"{cell[:40]!r} in the numeric column {name!r}")
    if len(unit_descriptions) > sum(map(is_typed_value, second_row)):
        raise ValueError(
            f"Line {line_number} looks like a second header line, such as a row of units: it has "
            f"{unit_descriptions[0]}. Delete the line. If it is data, correct the cell or pass "
            "--categorical."
        )
