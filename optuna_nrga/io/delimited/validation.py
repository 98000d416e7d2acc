"""Detects malformed rows, which pandas would silently pad, truncate or merge."""

import csv
import functools
import io
import itertools
from collections.abc import Iterable

from optuna_nrga.io.delimited.header import TableLayout
from optuna_nrga.io.delimited.rows import (
    NumberedRow,
    count_nonempty_cells,
    disable_field_size_limit,
    get_quote_options,
    iterate_rows,
    make_unclosed_quote_error,
)


class RowValidator:
    """Raises ValueError for the first row of a text that has a wrong width or invalid quoting."""

    def __init__(self, text: bytes, separator: str, quotechar: str, layout: TableLayout) -> None:
        self._text = text
        self._separator = separator
        self._quotechar = quotechar
        self._layout = layout

    @disable_field_size_limit()
    def check_all_rows(self) -> None:
        rows = iterate_rows(self._text, self._separator, self._quotechar)
        first_line_number = self._layout.first_line_number
        self.check_rows(
            itertools.dropwhile(lambda numbered_row: numbered_row[0] < first_line_number, rows)
        )

    def check_rows(self, rows: Iterable[NumberedRow]) -> None:
        column_count = self._layout.column_count
        separator = self._separator
        for line_number, row in rows:
            # A cell that contains whole lines is a long text, unless the quotes are unbalanced.
            contains_lines = "\n" in "".join(row) and any(
                separator in cell.partition("\n")[2] for cell in row
            )
            if contains_lines and not self._has_balanced_quotes:
                raise make_unclosed_quote_error(line_number)
            if len(row) == 1 < column_count and separator in row[0]:
                raise ValueError(
                    f"Line {line_number} is enclosed in quotes as a whole. Remove them."
                )
            if len(row) < column_count or count_nonempty_cells(row[column_count:]):
                raise ValueError(
                    f"Line {line_number} has {len(row)} cells, but most lines have {column_count}. "
                    f"If the separator is not {separator!r}, specify it with --sep."
                )

    @functools.cached_property
    def _has_balanced_quotes(self) -> bool:
        lines = io.StringIO(self._text.decode())
        options = {"skipinitialspace": True, **get_quote_options(self._quotechar)}
        try:
            for _ in csv.reader(lines, delimiter=self._separator, strict=True, **options):
                pass
        except csv.Error:
            return False
        return True
