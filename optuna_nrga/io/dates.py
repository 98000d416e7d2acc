"""Infers the format of a date column, and converts its dates to numbers."""

import itertools
import re

import numpy as np
import pandas as pd

from optuna_nrga._utils import Array
from optuna_nrga.io.cells import is_date
from optuna_nrga.io.column_types import CATEGORICAL_HINT
from optuna_nrga.io.table import Column

_ISO_FORMAT = "ISO8601"
_ISO_PREFIX_PATTERN = re.compile(r"\d{4}-")
_DAY_MONTH_FORMATS = "%d/%m/", "%m/%d/", "%d-%m-", "%m-%d-", "%d-%b-", "%d.%m.", "%d %b ", "%d %B "
_DATE_FORMATS = [
    "%Y/%m/%d",
    "%Y.%m.%d",
    "%b %d, %Y",
    "%B %d, %Y",
    *(day_month + year for year in ("%Y", "%y") for day_month in _DAY_MONTH_FORMATS),
]
_TIME_FORMATS = "", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p"


def _parse_dates(texts: list[str], date_format: str) -> pd.Series:
    """Return `texts` as timestamps, with NaT for those that do not match `date_format`."""
    series = pd.Series(texts, dtype=object)
    return pd.to_datetime(series, format=date_format, errors="coerce", utc=True)


def _list_matching_formats(text: str) -> list[str]:
    if _ISO_PREFIX_PATTERN.match(text):
        formats = [_ISO_FORMAT]
    else:
        formats = [date + time for date, time in itertools.product(_DATE_FORMATS, _TIME_FORMATS)]
    return [candidate for candidate in formats if _parse_dates([text], candidate).notna().all()]


def infer_date_format(column: Column) -> str:
    """Return the format that parses the most dates of `column`.

    Raises:
        ValueError: If no format matches, or if equally good formats give different dates.
    """
    texts = list(column.text_counts)
    first_date = next(filter(is_date, texts), None)
    if first_date is None:  # The column holds times of day.
        return "%H:%M:%S" if texts[0].count(":") == 2 else "%H:%M"
    hint = f"Write dates as YYYY-MM-DD.{CATEGORICAL_HINT}"
    dates_by_format = {
        candidate: _parse_dates(texts, candidate)
        for candidate in _list_matching_formats(first_date)
    }
    if not dates_by_format:
        raise column.make_cell_error(first_date, f"matches no supported date format. {hint}")
    best_format = max(dates_by_format, key=lambda candidate: dates_by_format[candidate].count())
    best_dates = dates_by_format[best_format]
    for dates in dates_by_format.values():
        if dates.count() == best_dates.count() and not dates.equals(best_dates):
            raise column.make_cell_error(
                first_date, f"is ambiguous: it may have the day or the month first. {hint}"
            )
    return best_format


def parse_epoch_days(column: Column, date_format: str) -> Array:
    """Return dates as days since 1970-01-01. ISO 8601 is accepted regardless of `date_format`."""
    texts = list(column.text_counts)
    if not texts or _ISO_PREFIX_PATTERN.match(texts[0]):
        date_format = _ISO_FORMAT
    dates = _parse_dates(texts, date_format)
    if dates.isna().any():
        raise column.make_cell_error(
            texts[dates.isna().argmax()],
            f"is not a date in the format {date_format!r}. Replace it with a date or an empty "
            "value.",
        )
    epoch_days = (dates - pd.Timestamp(0, tz="UTC")) / pd.Timedelta(days=1)
    days_by_text = dict(zip(texts, epoch_days, strict=True))
    return column.map_texts(lambda text: days_by_text.get(text, np.nan), float)
