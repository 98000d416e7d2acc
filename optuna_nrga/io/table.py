"""The in-memory representation of data, independent of the file format that it was read from."""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from optuna_nrga._utils import Array
from optuna_nrga.io.cells import (
    BOOLEAN_VALUES,
    format_number,
    get_thousands_separator,
    is_ambiguous_number,
    is_missing,
    is_number,
    make_match_key,
    normalize_text,
    parse_number,
)

MAX_CELL_COUNT = 10**9
MAX_MAGNITUDE = 1e150  # Sums of squares of larger values overflow float64.
NUMERIC_DTYPE_KINDS = "iufb"


def check_cell_count(row_count: int, column_count: int) -> None:
    if row_count * column_count > MAX_CELL_COUNT:
        raise ValueError(
            f"The data has {row_count:,} x {column_count:,} cells; the limit is {MAX_CELL_COUNT:,}."
        )


@dataclass(eq=False)
class Column:
    """The cells of one column.

    Attributes:
        row_numbers: The line number in the file, or the row number in the data, of each cell.
        values: The cells as floats, if the reader parsed all of them as numbers.
        cells: The cells as the reader returned them, or `None` if parsing lost their text.
        read_raw_cells: Reads the original text of the cells, if the reader may have changed it.
        is_nominal: Whether the file declares the column as categorical. Texts such as NA are
            then categories, not missing values.
    """

    name: str
    row_numbers: Array
    values: Array | None = None
    cells: Any = None
    read_raw_cells: Callable[[], Any] | None = None
    is_nominal: bool = False

    @functools.cached_property
    def _factorized(self) -> tuple[Array, list[str]]:
        """The code of each cell, and the normalized text of each code. Missing values are ""."""
        cells = self.read_raw_cells() if self.cells is None and self.read_raw_cells else self.cells
        try:
            codes, unique_cells = pd.factorize(cells, use_na_sentinel=False)
        except TypeError:
            raise ValueError(
                f"Column {self.name!r} holds lists or records. Exclude it with --drop."
            ) from None
        texts = [_format_cell(cell) for cell in unique_cells.tolist()]
        if not self.is_nominal:
            texts = ["" if is_missing(text) else text for text in texts]
        # Different cells can have the same normalized text.
        code_by_text: dict[str, int] = {}
        merged_codes = [code_by_text.setdefault(text, len(code_by_text)) for text in texts]
        return np.array(merged_codes, np.int64)[codes], list(code_by_text)

    @functools.cached_property
    def text_counts(self) -> dict[str, int]:
        """The count of each text, in order of first occurrence and without missing values."""
        codes, texts = self._factorized
        counts = np.bincount(codes).tolist()
        return {text: count for text, count in zip(texts, counts, strict=True) if text}

    def is_empty(self) -> bool:
        if self.values is None:
            return not self.text_counts
        return math.isnan(self.values[0]) and bool(np.isnan(self.values).all())

    def map_texts(self, function: Callable[[str], Any], dtype: type = object) -> Array:
        """Return `function(text)` for each row, with one call per unique text. Missing is ""."""
        codes, texts = self._factorized
        return np.asarray(np.array([function(text) for text in texts], dtype)[codes])

    def get_raw_texts(self) -> list[str]:
        """Return the text of each row, including texts such as NA that denote a missing value."""
        cells = self.read_raw_cells() if self.read_raw_cells else self.cells
        return [_format_cell(cell) for cell in cells.tolist()]

    def make_cell_error(self, text: str, problem: str) -> ValueError:
        """Return an error that names the column and the first row whose cell is `text`."""
        row_number = self.row_numbers[self.map_texts(text.__eq__, bool).argmax()]
        return ValueError(f"Column {self.name!r}, row {row_number}: {text[:40]!r} {problem}")

    def parse_numbers(self, decimal_separators: str, hint: str = "") -> Array:
        """Return the cells as floats, with NaN for missing values.

        Args:
            decimal_separators: The decimal separators that the file is known to use.
            hint: Appended to the error message for a cell that is not a number.
        """
        if self.values is not None and not _exceeds_max_magnitude(self.values):
            return self.values
        # A cell with both separators disambiguates other cells, such as 1,234.
        candidates = set(map(get_thousands_separator, self.text_counts)) - {""}
        thousands_separator = candidates.pop() if len(candidates) == 1 else ""
        grouped_integer_pattern = re.compile(
            rf"[-+]?[1-9]\d{{0,2}}({re.escape(thousands_separator)}\d{{3}})+"
        )

        def parse_cell(cell: str) -> float:
            if thousands_separator and grouped_integer_pattern.fullmatch(cell):
                return float(cell.replace(thousands_separator, ""))
            if not cell or cell.lower() in BOOLEAN_VALUES:
                return BOOLEAN_VALUES.get(cell.lower(), math.nan)
            if not is_number(cell):
                raise self.make_cell_error(
                    cell, f"is not a number. Replace it with a number or an empty value.{hint}"
                )
            if is_ambiguous_number(cell) and not _has_decimal_separator(cell, decimal_separators):
                raise self.make_cell_error(
                    cell,
                    "is ambiguous: its separator can denote thousands or decimals. Write numbers "
                    "with a decimal point and no thousands separator.",
                )
            value = parse_number(cell)
            if abs(value) > MAX_MAGNITUDE:
                raise self.make_cell_error(
                    cell, f"is too large; the maximum magnitude is {MAX_MAGNITUDE:g}."
                )
            return value

        return self.map_texts(parse_cell, float)


def _has_decimal_separator(ambiguous_cell: str, decimal_separators: str) -> bool:
    """Return whether the file's `decimal_separators` imply that the cell's separator is one."""
    if "," in ambiguous_cell:
        return decimal_separators == ","
    return "," not in decimal_separators


def _exceeds_max_magnitude(values: Array) -> bool:
    return bool(np.fmax.reduce(values) > MAX_MAGNITUDE or np.fmin.reduce(values) < -MAX_MAGNITUDE)


def _format_cell(cell: Any) -> str:
    if isinstance(cell, str):
        return normalize_text(cell)
    if pd.isna(cell):
        return ""
    return format_number(cell) if isinstance(cell, float) else str(cell)


class Table:
    """The non-empty rows of a table, by column. Without a header, the names are "1", "2", etc.

    Attributes:
        nonempty_row_mask: For each row of the input, whether it has a value.
        title_line_count: The number of lines that were skipped above the header.
        separator: The column separator, if the input is a delimited file.
        trailing_empty_columns: The unnamed empty columns at the end, which are not in `columns`.
            A separator at the end of each line produces one.
    """

    def __init__(
        self,
        columns: list[Column],
        nonempty_row_mask: Array,
        has_header: bool = True,
        title_line_count: int = 0,
        separator: str = "",
    ) -> None:
        if not nonempty_row_mask.any():
            raise ValueError("The table has no data rows.")
        self.columns = columns
        self.nonempty_row_mask = nonempty_row_mask
        self.has_header = has_header
        self.title_line_count = title_line_count
        self.separator = separator
        self.trailing_empty_columns: list[Column] = []
        while len(columns) > 1 and not (has_header and columns[-1].name) and columns[-1].is_empty():
            self.trailing_empty_columns.insert(0, columns.pop())
        self._columns_by_name: dict[str, list[Column]] = defaultdict(list)
        for column in columns:
            self._columns_by_name[column.name].append(column)

    @classmethod
    def from_frame(cls, frame: pd.DataFrame, has_header: bool = True) -> Table:
        """Convert a data frame. Named index levels become columns, and categoricals are nominal."""
        check_cell_count(*frame.shape)
        index_names = [name for name in frame.index.names if name and name not in frame.columns]
        if index_names:
            frame = frame.reset_index(index_names)
        nonempty_row_mask = frame.notna().to_numpy().any(axis=1)
        if not nonempty_row_mask.all():
            frame = frame[nonempty_row_mask]
        row_numbers = 1 + np.flatnonzero(nonempty_row_mask)
        columns = [
            _convert_series(series, str(name if has_header else column_number), row_numbers)
            for column_number, (name, series) in enumerate(frame.items(), 1)
        ]
        return cls(columns, nonempty_row_mask, has_header)

    @property
    def default_decimal_separator(self) -> str:
        """The decimal separator to assume if no cell determines one."""
        return "," if self.separator == ";" else ""

    @functools.cached_property
    def _columns_by_match_key(self) -> dict[str, list[Column]]:
        columns_by_key = defaultdict(list)
        for column in self.columns:
            columns_by_key[make_match_key(column.name)].append(column)
        return columns_by_key

    def find_column(self, name: str) -> Column | None:
        """Return the column with exactly that name, or else with the same `make_match_key`.

        Raises:
            ValueError: If several columns match.
        """
        matches = self._columns_by_name[name] or self._columns_by_match_key[make_match_key(name)]
        if len(matches) > 1:
            raise ValueError(f"Several columns are named {name!r}.")
        return matches[0] if matches else None

    def resolve_column(self, name_or_number: str) -> Column:
        """Return the column that the user specifies by its name or its 1-based number."""
        if column := self.find_column(name_or_number):
            return column
        if name_or_number.isdecimal() and 1 <= int(name_or_number) <= len(self.columns):
            return self.columns[int(name_or_number) - 1]
        names = format_names([column.name for column in self.columns])
        hint = "" if self.has_header else " If the first line is a header, pass --header."
        raise ValueError(f"The table has no column {name_or_number!r}. Its columns: {names}.{hint}")


def _convert_series(series: pd.Series, name: str, row_numbers: Array) -> Column:
    is_nominal = isinstance(series.dtype, pd.CategoricalDtype)
    column = Column(normalize_text(name), row_numbers, cells=series, is_nominal=is_nominal)
    if series.dtype.kind == "m":
        series = series / pd.Timedelta(days=1)
    if series.dtype.kind in NUMERIC_DTYPE_KINDS:
        column.values = series.to_numpy(float, na_value=math.nan)
    return column


def format_names(names: Sequence[str]) -> str:
    """Join `names` with commas, and truncate the middle of a long list."""
    return ", ".join(names if len(names) <= 40 else [*names[:30], "...", *names[-3:]])


@dataclass(frozen=True)
class SparseData:
    """The content of a LIBSVM file.

    Column k of `X` is feature index k of the file, so 0-based and 1-based files need no detection.
    """

    X: Any
    target: Column

    @property
    def nonempty_row_mask(self) -> Array:
        return np.ones(self.X.shape[0], bool)
