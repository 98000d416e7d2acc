"""Reads ARFF files with Weka's tokenization: commas are whitespace, and % starts a comment."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from optuna_nrga.io.cells import normalize_text
from optuna_nrga.io.table import Table, check_cell_count

_TOKEN_PATTERN = re.compile(r"""'(?:[^'\\]|\\.)*'?|"(?:[^"\\]|\\.)*"?|[{}]|%.*|[^\s,{}%'"]+""")
_ESCAPE_SEQUENCES = {"n": "\n", "t": "\t", "r": "\r"}
_NUMERIC_TYPES = "numeric", "real", "integer"
_DEFAULT_DATE_FORMAT = "yyyy-MM-dd'T'HH:mm:ss"
_STRPTIME_DIRECTIVES = {  # The keys are fields of Java's SimpleDateFormat.
    "yyyy": "%Y",
    "yy": "%y",
    "MMMM": "%B",
    "MMM": "%b",
    "MM": "%m",
    "M": "%m",
    "dd": "%d",
    "d": "%d",
    "HH": "%H",
    "H": "%H",
    "hh": "%I",
    "h": "%I",
    "mm": "%M",
    "ss": "%S",
    "SSS": "%f",
    "a": "%p",
    "EEE": "%a",
    "EEEE": "%A",
    "Z": "%z",
    "X": "%z",
    "XXX": "%z",
}


class _Attribute(NamedTuple):
    name: str
    data_type: str
    nominal_values: tuple[str, ...] = ()
    date_format: str = _DEFAULT_DATE_FORMAT

    @property
    def sparse_default(self) -> str:
        """The token for a value that a sparse row omits: zero, or the first nominal value."""
        return f"'{self.nominal_values[0]}'" if self.data_type == "nominal" else "0"


def read_arff(text: str) -> Table:
    lines = _tokenize_lines(text)
    attributes = _parse_header(lines)
    check_cell_count(text.count("\n") - len(attributes), len(attributes))
    sparse_defaults = [attribute.sparse_default for attribute in attributes]
    rows = {
        line_number: _parse_row(line_number, tokens, sparse_defaults)
        for line_number, tokens in lines
    }
    if not rows:
        raise ValueError("The file has no data rows.")
    line_numbers = list(rows)
    tokens_by_column = zip(*rows.values(), strict=True)
    columns = [
        _parse_column(attribute, tokens, line_numbers)
        for attribute, tokens in zip(attributes, tokens_by_column, strict=True)
    ]
    frame = pd.DataFrame(dict(enumerate(columns)))  # Attribute names can be duplicates.
    return Table.from_frame(frame.set_axis([attribute.name for attribute in attributes], axis=1))


def _make_format_error(line_number: int, problem: str) -> ValueError:
    return ValueError(f"The file is not valid ARFF: {problem}, on line {line_number}.")


def _tokenize_lines(text: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the tokens of each line, without comments and blank lines."""
    for line_number, line in enumerate(text.split("\n"), 1):
        tokens = _TOKEN_PATTERN.findall(line)
        if tokens and tokens[-1][0] == "%":
            tokens.pop()
        if tokens:
            yield line_number, tokens


def _unquote_token(token: str) -> str:
    quote = token[0]
    if quote not in "'\"":
        return token
    content = token[1:].removesuffix(quote)
    return re.sub(r"\\(.)", lambda match: _ESCAPE_SEQUENCES.get(match[1], match[1]), content)


def _parse_header(lines: Iterator[tuple[int, list[str]]]) -> list[_Attribute]:
    """Consume `lines` up to and including @data, and return the declared attributes."""
    attributes = []
    for line_number, (keyword, *tokens) in lines:
        if keyword.lower() == "@data":
            break
        if keyword.lower() == "@attribute":
            attributes.append(_parse_attribute(line_number, tokens))
        elif keyword.lower() != "@relation":
            raise _make_format_error(
                line_number, f"expected @relation, @attribute or @data, not {keyword[:40]!r}"
            )
    return attributes


def _parse_attribute(line_number: int, tokens: list[str]) -> _Attribute:
    if len(tokens) < 2:
        raise _make_format_error(line_number, "an attribute has no name or no type")
    name = _unquote_token(tokens[0])
    data_type = tokens[1].lower()
    arguments = tuple(map(_unquote_token, tokens[2:]))
    if data_type == "{" and len(tokens) > 3 and tokens[-1] == "}":
        return _Attribute(name, "nominal", nominal_values=arguments[:-1])
    if data_type.partition("[")[0] in _NUMERIC_TYPES:  # Weka ignores a range after the type.
        return _Attribute(name, "numeric")
    if data_type == "date" and arguments:
        return _Attribute(name, "date", date_format=arguments[0])
    if data_type in ("string", "date"):
        return _Attribute(name, data_type)
    raise _make_format_error(
        line_number, f"the type of attribute {name!r} is not numeric, nominal, string or date"
    )


def _parse_row(line_number: int, tokens: list[str], sparse_defaults: list[str]) -> list[str]:
    """Return one token for each attribute."""
    if len(tokens) > 3 and tokens[-3] == "{" and tokens[-1] == "}":
        weight = tokens[-2]
        if weight not in ("1", "1.0"):
            raise ValueError(
                f"Line {line_number} has the weight {weight}, but row weights are not supported."
            )
        tokens = tokens[:-3]
    if tokens[0] == "{":
        return _expand_sparse_row(line_number, tokens, sparse_defaults)
    if len(tokens) != len(sparse_defaults):
        raise _make_format_error(
            line_number, f"there are {len(tokens)} values for {len(sparse_defaults)} attributes"
        )
    return tokens


def _expand_sparse_row(line_number: int, tokens: list[str], defaults: list[str]) -> list[str]:
    indices, values = tokens[1:-1:2], tokens[2:-1:2]
    has_valid_indices = all(index.isdecimal() and int(index) < len(defaults) for index in indices)
    if tokens[-1] != "}" or len(indices) != len(values) or not has_valid_indices:
        raise _make_format_error(
            line_number, "a sparse row must consist of pairs of an attribute index and a value"
        )
    row = defaults.copy()
    for index, value in zip(indices, values, strict=True):
        row[int(index)] = value
    return row


def _parse_column(attribute: _Attribute, tokens: tuple[str, ...], line_numbers: list[int]) -> Any:
    """Return the values of an attribute as a series. Each unique token is parsed once."""
    codes, unique_tokens = pd.factorize(np.array(tokens, object))
    texts = pd.Series(
        [
            None if token == "?" else normalize_text(_unquote_token(token))
            for token in unique_tokens
        ],
        dtype=object,
    )
    values = _convert_texts(attribute, texts)
    invalid_codes = np.flatnonzero(values.isna() & texts.notna())
    if len(invalid_codes):
        code = invalid_codes[0]
        raise _make_format_error(
            line_numbers[int(np.argmax(codes == code))],
            f"{texts[code][:40]!r} is not a valid value of attribute {attribute.name!r}",
        )
    return values.take(codes).reset_index(drop=True)


def _convert_texts(attribute: _Attribute, texts: pd.Series) -> pd.Series:
    """Convert `texts` to the attribute's type. Invalid texts become missing values."""
    if attribute.data_type == "numeric":
        return pd.to_numeric(texts, errors="coerce").astype(float)
    if attribute.data_type == "nominal":
        categories = list(map(normalize_text, attribute.nominal_values))
        return texts.where(texts.isin(categories)).astype("category")
    if attribute.data_type == "date":
        date_format = _translate_date_format(attribute.date_format)
        return pd.to_datetime(texts, format=date_format, errors="coerce", utc=True)
    return texts


def _translate_date_format(java_format: str) -> str:
    """Return the strptime format that is equivalent to a SimpleDateFormat pattern."""

    def translate_field(match: re.Match[str]) -> str:
        if (quoted_literal := match[1]) is not None:
            return quoted_literal
        if match[0] not in _STRPTIME_DIRECTIVES:
            raise ValueError(
                f"The date format {java_format!r} has the unsupported field {match[0]!r}."
            )
        return _STRPTIME_DIRECTIVES[match[0]]

    return re.sub(r"'([^']*)'|([A-Za-z])\2*", translate_field, java_format)
