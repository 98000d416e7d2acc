"""The `type` functions that parse option values for argparse."""

import argparse
import math
import re
from collections.abc import Callable

_MAX_INTEGER = 2**32 - 1  # The largest seed that NumPy accepts.
_BYTES_PER_UNIT = {"": 1, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}
_SEPARATOR_ALIASES = {"tab": "\t", "\\t": "\t", "space": " "}


def make_integer_parser(minimum: int) -> Callable[[str], int]:
    def parse_integer(text: str) -> int:
        message = f"must be an integer from {minimum} to {_MAX_INTEGER}, not {text!r}"
        try:
            value = int(text)
        except ValueError:
            raise argparse.ArgumentTypeError(message) from None
        if not minimum <= value <= _MAX_INTEGER:
            raise argparse.ArgumentTypeError(message)
        return value

    return parse_integer


def parse_range(text: str) -> tuple[float, float]:
    """Return the finite bounds in LOW:HIGH. A single number is both bounds."""
    bounds = text.split(":") if ":" in text else (text, text)
    try:
        low, high = map(float, bounds)
    except ValueError:
        low = high = math.nan
    if not -math.inf < low <= high < math.inf:
        raise argparse.ArgumentTypeError(
            f"must be a finite number, or LOW:HIGH with LOW <= HIGH, not {text!r}"
        )
    return low, high


def parse_threshold(text: str) -> float | str:
    """Return a finite number, or else `text` as the name of a metric."""
    try:
        value = float(text)
    except ValueError:
        return text
    return value if math.isfinite(value) else text


def parse_byte_count(text: str) -> int:
    match = re.fullmatch(r"(?P<number>\d+(?:\.\d+)?) ?(?P<unit>[KMGT]?)(?:I?B)?", text.upper())
    if not match:
        raise argparse.ArgumentTypeError(f"must be a size such as 500M or 2G, not {text!r}")
    return int(float(match["number"]) * _BYTES_PER_UNIT[match["unit"]])


def parse_separator(text: str) -> str:
    separator = _SEPARATOR_ALIASES.get(text, text)
    if len(separator) != 1 or not separator.isascii() or separator in '"\r\n':
        raise argparse.ArgumentTypeError(
            "must be 'tab', 'space', or one ASCII character other than a double quote or a line "
            f"ending, not {text!r}"
        )
    return separator
