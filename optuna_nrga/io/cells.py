"""Classifies, parses and normalizes the text of single cells."""

import math
import re
import unicodedata
from collections.abc import Iterable

MISSING_VALUES = frozenset({"", "?", "na", "n/a", "#n/a", "nan", "null"})
BOOLEAN_VALUES = {"false": 0.0, "true": 1.0}

_FLOAT_DIGIT_COUNT = 15  # Longer integers can round to the same float.
_NUMBER_PATTERN = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
_AMBIGUOUS_NUMBER_PATTERN = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_BOTH_SEPARATORS_PATTERN = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*(?!\1)[.,]\d+")
_ZERO_PADDED_PATTERN = re.compile(r"0\d+")
_DATE_PATTERN = re.compile(
    r"(\d{1,4}([-/.])\d{1,2}\2\d{2,4}|\d\d?[- ][A-Za-z]{3,9}[- ]\d{2,4}|[A-Za-z]{3,9} \d\d?, \d{4})"
    r"([ T]\d\d?:\d\d.*)?"
)


def is_missing(cell: str) -> bool:
    return cell.lower() in MISSING_VALUES


def is_number(cell: str) -> bool:
    return bool(_NUMBER_PATTERN.fullmatch(cell) or get_thousands_separator(cell))


def is_ambiguous_number(cell: str) -> bool:
    """Return whether the separator in `cell` can be decimal or thousands, as in 1,234 or 1.234."""
    return bool(_AMBIGUOUS_NUMBER_PATTERN.fullmatch(cell))


def is_zero_padded(cell: str) -> bool:
    """Return whether `cell` is digits with a leading zero: an identifier, not a quantity."""
    return bool(_ZERO_PADDED_PATTERN.fullmatch(cell))


def is_date(cell: str) -> bool:
    return bool(_DATE_PATTERN.fullmatch(cell))


def is_typed_value(cell: str) -> bool:
    """Return whether `cell` is a number, a boolean or a date, and so probably no column name."""
    return is_number(cell) or cell.lower() in BOOLEAN_VALUES or is_date(cell)


def get_thousands_separator(cell: str) -> str:
    """Return the thousands separator of a number with both separators, as in 2,320.85, or ""."""
    match = _BOTH_SEPARATORS_PATTERN.fullmatch(cell)
    return match[1] if match else ""


def infer_decimal_separators(cells: Iterable[str]) -> str:
    """Return those of "," and "." that are unambiguously a decimal separator in some cell."""
    separators: set[str] = set()
    for cell in cells:
        for separator in ".,":
            if (
                separator not in separators
                and separator in cell
                and is_number(cell)
                and not is_ambiguous_number(cell)
                and separator != get_thousands_separator(cell)
            ):
                separators.add(separator)
    return "".join(sorted(separators))


def parse_number(cell: str) -> float:
    return float(cell.replace(get_thousands_separator(cell), "").replace(",", "."))


def format_number(number: float) -> str:
    """Return `number` as cell text: "" for NaN, and no decimals for an integer."""
    return "" if math.isnan(number) else repr(number).removesuffix(".0")


def normalize_text(text: str) -> str:
    """Return `text` stripped, in Unicode form NFC, and with no-break spaces replaced by spaces."""
    if text.isascii():
        return text.strip()
    return unicodedata.normalize("NFC", text).replace("\xa0", " ").strip()


def make_match_key(text: str) -> str:
    """Return a key that ignores letter case, whitespace, underscores and a trailing period."""
    return re.sub(r"[\s_]+|\.$", "", unicodedata.normalize("NFKC", text).casefold())


def make_label_key(label: str) -> tuple[float, str]:
    """Return a sort key `(value, text)` under which 1, +1 and 1.0 are equal.

    `value` is infinite unless `label` is a number, and `text` is empty if `value` identifies it.
    The key must remain a built-in tuple, because model files hold its `str` as a category.
    """
    if not is_number(label):
        return math.inf, label
    is_long_identifier = len(label) > _FLOAT_DIGIT_COUNT and label.isdigit()
    return parse_number(label), label if is_long_identifier else ""


def make_class_key(label: str) -> tuple[float, str]:
    """Like `make_label_key`, but distinguish 1.1 from 1.10, and 01 from 1."""
    value, text = make_label_key(label)
    if value % 1 > 0 or is_zero_padded(label):
        return value, label
    return value, text


def escape_formula(text: str) -> str:
    """Prefix an apostrophe if a spreadsheet would evaluate `text` as a formula.

    Numbers and single signs are not formulas.
    """
    has_formula_prefix = text.startswith(("=", "+", "-", "@")) and text not in ("+", "-")
    return "'" + text if has_formula_prefix and not is_number(text) else text
