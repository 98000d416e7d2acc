"""Parses delimited text into a `Table` with pandas."""

import functools
import itertools
import tempfile
import warnings
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from optuna_nrga._utils import Array
from optuna_nrga.io.cells import MISSING_VALUES, infer_decimal_separators, is_zero_padded
from optuna_nrga.io.delimited.dialect import select_quotechar
from optuna_nrga.io.delimited.header import (
    HeaderDetector,
    check_units_row,
    infer_layout,
    pad_header,
)
from optuna_nrga.io.delimited.rows import WHITESPACE, get_quote_options, read_sample, skip_to_line
from optuna_nrga.io.delimited.validation import RowValidator
from optuna_nrga.io.table import NUMERIC_DTYPE_KINDS, Column, Table, check_cell_count

_SCAN_CHUNK_BYTES = 2**18  # Fits in the CPU cache.
_WIDE_TABLE_COLUMN_COUNT = 1000
_MAX_SINGLE_COLUMN_PASSES = 50
_MAX_SAMPLE_LABEL_COUNT = 50  # A numeric column with more unique sample values holds no labels.
_NA_VALUES = sorted(
    {variant for text in MISSING_VALUES for variant in (text, text.upper(), text.title())} | {"NaN"}
)


def read_delimited(
    text: bytes, separator: str, header_detector: HeaderDetector, label_columns: Collection[str]
) -> Table:
    """Parse UTF-8 `text` with LF line endings.

    Args:
        label_columns: The names or numbers of the columns whose original text will be needed.
    """
    return _DelimitedReader(text, separator, header_detector, label_columns).read_table()


class _DelimitedReader:
    """Holds the text of one file, and the parser options inferred from its first rows."""

    def __init__(
        self,
        text: bytes,
        separator: str,
        header_detector: HeaderDetector,
        label_columns: Collection[str],
    ) -> None:
        quotechar = select_quotechar(text, separator)
        sample = read_sample(text, separator, quotechar)
        if not sample:
            raise ValueError("The file has no data rows.")
        text = pad_header(text, sample, separator, quotechar, header_detector)
        layout = infer_layout(sample, header_detector)
        sample = sample[layout.title_line_count :]
        if layout.has_header:
            check_units_row(sample, label_columns)
        self._validator = RowValidator(text, separator, quotechar, layout)
        self._validator.check_rows(sample)

        self._separator = separator
        self._quotechar = quotechar
        self._layout = layout
        self._sample_rows = [row for _, row in sample]
        if layout.has_header:
            self._column_names = self._sample_rows.pop(0)[: layout.column_count]
        else:
            self._column_names = [str(index + 1) for index in range(layout.column_count)]
        self._label_indices = _find_label_indices(self._column_names, label_columns)
        self._decimal_separators = _infer_sample_decimal_separators(self._sample_rows, separator)
        self._table_text = skip_to_line(text, layout.first_line_number)
        self._scan = _scan_bytes(self._table_text, separator)

    def read_table(self) -> Table:
        layout = self._layout
        check_cell_count(self._scan.line_count, layout.column_count)
        frame = self._parse_all_columns()
        dtype_kinds = np.array([dtype.kind for dtype in frame.dtypes])
        is_numeric = np.isin(dtype_kinds, list(NUMERIC_DTYPE_KINDS))
        # Integer labels keep their text, so they need no second pass.
        integer_labels = {
            index: frame[index].to_numpy()
            for index in self._label_indices
            if dtype_kinds[index] == "i"
        }
        texts = {index: frame.pop(index).values for index in np.flatnonzero(~is_numeric).tolist()}
        numeric_matrix = frame.to_numpy(float).T
        numbers = dict(zip(np.flatnonzero(is_numeric).tolist(), numeric_matrix, strict=True))
        for index, cells in self._read_zero_padded_columns(numbers).items():
            texts[index] = cells
            del numbers[index]

        nonempty_row_mask = _find_nonempty_rows(numeric_matrix, texts.values())
        last_index = layout.column_count - 1
        last_column = texts[last_index] if last_index in texts else numbers[last_index]
        self._check_row_widths(len(frame), has_missing_last_cell=pd.isna(last_column).any())

        selection: Any = slice(None) if nonempty_row_mask.all() else nonempty_row_mask
        first_data_line_number = layout.first_line_number + int(layout.has_header)
        line_numbers = (first_data_line_number + np.arange(len(frame)))[selection]
        cells_by_index = integer_labels | texts
        columns = [
            Column(
                name,
                line_numbers,
                values=numbers[index][selection] if index in numbers else None,
                cells=cells_by_index[index][selection] if index in cells_by_index else None,
                read_raw_cells=functools.partial(self._read_raw_cells, index, selection),
            )
            for index, name in enumerate(self._column_names)
        ]
        return Table(
            columns, nonempty_row_mask, layout.has_header, layout.title_line_count, self._separator
        )

    def _parse_all_columns(self) -> pd.DataFrame:
        text_indices = self._find_text_indices()
        is_wide = self._layout.column_count >= _WIDE_TABLE_COLUMN_COUNT
        if not is_wide or len(text_indices) > _MAX_SINGLE_COLUMN_PASSES:
            return self._parse_csv(dtype=dict.fromkeys(text_indices, object), na_values=_NA_VALUES)
        # On a wide table, pandas is slow with per-column dtypes and with chunked parsing.
        frame = self._parse_csv(na_values=_NA_VALUES, low_memory=False)
        for index in text_indices:
            text_frame = self._parse_csv(usecols=[index], dtype=object, na_values=_NA_VALUES)
            frame[index] = text_frame[index]
        return frame

    def _find_text_indices(self) -> list[int]:
        """Return the indices of the columns that pandas must not convert to numbers."""
        if len(self._decimal_separators) == 2:
            # With both decimal separators in use, 1,234 is ambiguous and must be rejected.
            return list(range(self._layout.column_count))
        text_indices = []
        for index in self._label_indices:
            labels = {row[index] for row in self._sample_rows}
            if len(labels) <= _MAX_SAMPLE_LABEL_COUNT and not all(map(str.isdecimal, labels)):
                text_indices.append(index)
        return text_indices

    def _parse_csv(self, **options: Any) -> pd.DataFrame:
        """Call `pandas.read_csv` with the inferred options and `options`."""
        column_indices = range(self._layout.column_count)
        has_decimal_commas = self._decimal_separators == "," and self._separator != ","
        options |= {
            "sep": r"\s+" if self._separator == WHITESPACE else self._separator,
            "header": 0 if self._layout.has_header else None,
            "names": column_indices,
            "index_col": False,
            "decimal": "," if has_decimal_commas else ".",
            **get_quote_options(self._quotechar),
            "skipinitialspace": b" " in self._table_text,
            "skip_blank_lines": False,
            "keep_default_na": False,
        }
        # pandas is multithreaded only on a file. The conditions that it warns of are checked later.
        with tempfile.TemporaryDirectory() as directory, warnings.catch_warnings(action="ignore"):
            path = Path(directory, "rows")
            path.write_bytes(self._table_text)
            try:
                return pd.read_csv(path, **options)
            except pd.errors.ParserError:
                self._validator.check_all_rows()  # If this passes, the excess cells are empty.
                options.setdefault("usecols", column_indices)
                return pd.read_csv(path, **options)

    def _read_raw_cells(self, index: int, row_selection: Any) -> Any:
        frame = self._parse_csv(usecols=[index], dtype=object, na_filter=False)
        return frame[index].to_numpy(object)[row_selection]

    def _read_zero_padded_columns(self, numbers: dict[int, Any]) -> dict[int, Any]:
        """Return the text of each integer column in `numbers` that has a leading zero."""
        if not self._scan.may_have_leading_zero:
            return {}
        integer_indices = [index for index, values in numbers.items() if not (values % 1 > 0).any()]
        if not integer_indices:
            return {}
        frame = self._parse_csv(usecols=integer_indices, dtype=object, na_values=_NA_VALUES)
        return {
            index: frame[index].to_numpy(object)
            for index in integer_indices
            if any(is_zero_padded(cell.strip()) for cell in frame[index].dropna().unique())
        }

    def _check_row_widths(self, data_row_count: int, has_missing_last_cell: bool) -> None:
        """Run the slow validation of all rows, unless the byte counts show that it would pass."""
        row_count = data_row_count + int(self._layout.has_header)
        expected_separator_count = row_count * (self._layout.column_count - 1)
        if (
            has_missing_last_cell
            or self._scan.line_count != row_count
            or self._scan.separator_count != expected_separator_count
        ):
            self._validator.check_all_rows()


def _find_label_indices(column_names: list[str], label_columns: Collection[str]) -> list[int]:
    """Return the indices of `label_columns` and of the last column, which is the default target."""
    keys = {name.casefold() for name in (*label_columns, str(len(column_names)))}
    return [
        index for index, name in enumerate(column_names) if keys & {name.casefold(), str(index + 1)}
    ]


def _infer_sample_decimal_separators(rows: list[list[str]], separator: str) -> str:
    """Return the decimal separators of `rows`, or "" if nothing suggests decimal commas."""
    comma_cells = (cell for row in rows for cell in row if "," in cell)
    if infer_decimal_separators(comma_cells) or separator == ";":
        return infer_decimal_separators(itertools.chain(*rows)) or ","
    return ""


def _find_nonempty_rows(numeric_matrix: Array, text_columns: Iterable[Any]) -> Array:
    """Return a mask of the rows with a value. `numeric_matrix` has shape (n_columns, n_rows)."""
    if not np.isnan(numeric_matrix[:1]).any():  # One complete column makes the others irrelevant.
        numeric_matrix = numeric_matrix[:1]
    mask: Array = ~np.isnan(numeric_matrix).all(axis=0)
    if not mask.all():
        for cells in text_columns:
            mask |= pd.notna(cells)
    return mask


class _ByteScan(NamedTuple):
    line_count: int
    separator_count: int
    may_have_leading_zero: bool  # Whether some cell may begin with a zero and another digit.


def _scan_bytes(text: bytes, separator: str) -> _ByteScan:
    """Count lines and separators, and search for leading zeros, in one pass over `text`."""
    line_count = 0 if text.endswith(b"\n") else 1
    separator_count = 0
    may_have_leading_zero = text[:1] == b"0" and text[1:2].isdigit()
    byte_values = np.frombuffer(text, np.uint8)
    for start in range(0, len(byte_values), _SCAN_CHUNK_BYTES):
        # Chunks overlap by two bytes, because a leading zero is a pattern of three.
        chunk = byte_values[start : start + _SCAN_CHUNK_BYTES + 2]
        is_separator = chunk == ord(separator)
        line_count += int(np.count_nonzero(chunk[:_SCAN_CHUNK_BYTES] == ord("\n")))
        separator_count += int(np.count_nonzero(is_separator[:_SCAN_CHUNK_BYTES]))
        # The comparison matches line endings, spaces and double quotes.
        precedes_cell = is_separator[:-2] | (chunk[:-2] <= ord('"'))
        starts_with_zero = precedes_cell & (chunk[1:-1] == ord("0"))
        is_digit = chunk[2:] - ord("0") < 10  # Smaller bytes wrap around.
        may_have_leading_zero |= bool((starts_with_zero & is_digit).any())
    return _ByteScan(line_count, separator_count, may_have_leading_zero)
