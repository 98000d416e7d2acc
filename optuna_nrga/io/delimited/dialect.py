"""Infers the separator and the quoting of delimited text."""

import csv
import io
import re
from collections import Counter
from typing import NamedTuple

from optuna_nrga.io.cells import is_number
from optuna_nrga.io.delimited.header import HeaderDetector
from optuna_nrga.io.delimited.rows import WHITESPACE, get_head, iterate_rows, read_sample

_CANDIDATE_SEPARATORS = "\t", ";", ",", "|"  # The order breaks ties.
_MIN_CONSISTENCY = 0.6  # The fraction of the first rows that must have the same width.
_QUOTED_LINE_PATTERN = re.compile(rb'(?m)^"(?:[^"]++|"")*+"$')
_QUOTED_TSV_CELL_PATTERN = re.compile(rb'(?<![^\t\n])"[^"\t\n]*"(?![^\t\n])')
_VALID_TSV_QUOTING_PATTERN = re.compile(
    rb"""(?: [^"]*+ (?:
        (?<=[^\t\n]) " [^\t\n]*+                          # A quote inside an unquoted cell.
        | " [^"]*+ (?:""[^"]*+)*+ " [ ]*+ (?![^\t\n])     # A quoted cell.
        | " (?:[^"\t\n]++|"")*+ " [^\t\n]*+               # A cell that begins with a quotation.
    ))*+ [^"]*+""",
    re.VERBOSE,
)


class ExpectedFormat(NamedTuple):
    """The format of a training file. `separator` is empty if it was not delimited text."""

    separator: str
    column_count: int


class _SeparatorScore(NamedTuple):
    """How well a separator splits the first rows. Scores compare lexicographically.

    Attributes:
        consistency: The fraction of rows with the most common width, or 0 if that width is 1.
        has_no_stray_commas: Whether the last rows have commas only inside numbers.
    """

    consistency: float
    has_no_stray_commas: bool


def infer_separator(
    text: bytes, allow_whitespace: bool, expected_format: ExpectedFormat | None = None
) -> str:
    """Return the separator that splits the first lines into the most consistent row widths.

    The separator of `expected_format` takes precedence if it gives the expected column count.
    """
    head = get_head(text)
    if expected_format and expected_format.separator and _matches_format(head, expected_format):
        return expected_format.separator
    scores = {
        separator: _score_separator(head, separator)
        for separator in _CANDIDATE_SEPARATORS
        if separator.encode() in head
    }
    best_separator = max(scores, key=scores.__getitem__, default=",")
    best_consistency = scores[best_separator].consistency if scores else 0.0
    if not allow_whitespace or best_consistency >= _MIN_CONSISTENCY:
        return best_separator
    if _score_separator(head, WHITESPACE).consistency > _MIN_CONSISTENCY:
        return WHITESPACE
    return best_separator


def _matches_format(head: bytes, expected_format: ExpectedFormat) -> bool:
    separator, column_count = expected_format
    width_counts = _count_widths(head, separator, _infer_quotechar(head, separator))
    matching_row_count = width_counts[column_count]
    if column_count > 2:  # The target can be absent, but a width of 1 is no evidence.
        matching_row_count += width_counts[column_count - 1]
    return matching_row_count > _MIN_CONSISTENCY * width_counts.total()


def _score_separator(head: bytes, separator: str) -> _SeparatorScore:
    quotechar = "" if separator == "\t" else _infer_quotechar(head, separator)
    rows = [row for _, row in iterate_rows(head, separator, quotechar)]
    consistency = 0.0
    if rows:
        width, row_count = _count_widths(head, separator, quotechar).most_common(1)[0]
        if width > 1:
            consistency = row_count / len(rows)
    # Decimal commas also give consistent widths, so this breaks a tie with the true separator.
    has_stray_commas = any("," in cell and not is_number(cell) for row in rows[-3:] for cell in row)
    return _SeparatorScore(consistency, separator == "\t" or not has_stray_commas)


def _count_widths(head: bytes, separator: str, quotechar: str) -> Counter[int]:
    """Count the rows of each width. A header that lacks only the row names counts as complete."""
    widths = [len(row) for _, row in iterate_rows(head, separator, quotechar)]
    if len(widths) > 1 and 1 < widths[0] == widths[1] - 1:
        widths[0] += 1
    return Counter(widths)


def _infer_quotechar(head: bytes, separator: str) -> str:
    """Return the single quote if it encloses cells of `head`, and otherwise the double quote."""
    if b"'" not in head:
        return '"'
    boundary = re.escape(separator) + r"\n\t"
    pattern = rf"""(?<![^{boundary}]) *+(?:('.*?') *(?![^{boundary}])|['"])"""
    cells = re.findall(pattern, head.decode())  # "" for an unpaired single or any double quote.
    if 2 * sum(map(bool, cells)) <= len(cells):
        return '"'

    def count_consistent_rows(quotechar: str) -> int:
        return max(_count_widths(head, separator, quotechar).values(), default=0)

    # Apostrophes in different cells can pair up, as in 'tis,5,dogs', but that shortens the row.
    return max("'\"", key=count_consistent_rows)


def select_quotechar(text: bytes, separator: str) -> str:
    """Return the quote character that is valid for all of `text`, or "" if quotes are literal."""
    head = get_head(text)
    if _infer_quotechar(head, separator) == "'":
        line_number = _find_invalid_single_quoting(text, separator)
        if line_number is None:
            return "'"
        quoted_line_count = sum(line.count(b"'") > 1 for line in head.splitlines())
        if 2 * quoted_line_count > head.count(b"\n"):
            raise ValueError(
                f"Cells are in single quotes, but line {line_number} has an unpaired or a double "
                "quote. Double each apostrophe inside a quoted cell, as in 'O''Brien'."
            )
    if separator != "\t" or b'"' not in text:
        return '"'
    # TSV writers often leave quotes unescaped, so a cell can begin with a literal quote.
    # A quoted cell per line identifies a writer that escapes them, and avoids the full scan.
    has_quoted_cells = len(_QUOTED_TSV_CELL_PATTERN.findall(head)) >= head.count(b"\n")
    if has_quoted_cells and _VALID_TSV_QUOTING_PATTERN.fullmatch(head):
        return '"'
    return '"' if _VALID_TSV_QUOTING_PATTERN.fullmatch(text) else ""


def _find_invalid_single_quoting(text: bytes, separator: str) -> int | None:
    """Return the line number of the first cell that is neither single-quoted nor unquoted."""
    boundary = re.escape(separator) + r"\n\t"
    cell_pattern = rf"""(?: *+'(?:[^']++|'')*+' *?(?![^{boundary}])|(?! *+['"])[^{boundary}]*+)"""
    match = re.match(rf"(?:{cell_pattern}(?:[{boundary}]|\Z))*+".encode(), text)
    if match is None or match.end() == len(text):
        return None
    return text.count(b"\n", 0, match.end()) + 1


def unquote_lines(
    text: bytes, separator: str | None, header_detector: HeaderDetector | None = None
) -> bytes:
    """Remove the quotes around whole lines, which a spreadsheet adds to a table in one column.

    Args:
        header_detector: If given, a header is required, because `text` may otherwise be a single
            quoted column.
    """
    head = get_head(text)
    if 2 * sum(map(len, _QUOTED_LINE_PATTERN.findall(head))) <= len(head):
        return text
    # `text` has no NUL, so each record is one cell.
    records = csv.reader(io.StringIO(text.decode()), delimiter="\0")
    unquoted_text = "\n".join(map("".join, records)).encode()
    separator = separator or infer_separator(unquoted_text, allow_whitespace=True)
    quotechar = _infer_quotechar(get_head(unquoted_text), separator)
    rows = [row for _, row in read_sample(unquoted_text, separator, quotechar)]
    is_table = len({len(row) for row in rows}) == 1 and len(rows[0]) > 1
    if is_table and (header_detector is None or header_detector(rows)):
        return unquoted_text
    return text
