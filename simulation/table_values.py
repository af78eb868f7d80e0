"""Reads numbers, flags and times from columns of text, and refuses to guess."""

import numpy as np
import pandas as pd

from simulation.table_file import Column
from twins.state import Bools, Floats

MISSING = ("", "-", "--", "\N{EN DASH}", "\N{EM DASH}", "na", "n/a", "#n/a", "nan", "null", "none")
FLAG_WORDS = {"true": "1", "false": "0", "yes": "1", "no": "0"}
NUMBER = "[+\N{MINUS SIGN}-]?([0-9]+([.,][0-9]*)?|[.,][0-9]+)([eE][+-]?[0-9]+)?"
MAYBE_THOUSANDS = "[+\N{MINUS SIGN}-]?[1-9][0-9]{0,2}[.,][0-9]{3}"
LARGEST_TIME_S = 1e11
"""Unix time stays below this for millennia; in milliseconds it passed it in 1973."""
SERIAL_DAYS = (36_526, 73_051)
"""The years 2000 to 2099, as the day counts that spreadsheets keep behind their dates."""
SERIAL_SPAN_DAYS = 100

_SHORT_DATE = r"^(\d\d?)[./-](\d\d?)[./-](\d\d)\b"
_YEAR_LAST_DATE = r"^(\d\d?)[./-](\d\d?)[./-](\d{4})\b"
DATE_READINGS = (
    {_YEAR_LAST_DATE: r"\3-\2-\1", _SHORT_DATE: r"20\3-\2-\1"},
    {_YEAR_LAST_DATE: r"\3-\1-\2", _SHORT_DATE: r"20\3-\1-\2"},
    {_SHORT_DATE: r"20\1-\2-\3"},
)
"""Rewrites to year-month-day, for dates that start with the day, the month or the year."""


def decimal_mark(columns: list[Column], delimiter: str) -> str:
    """Return the file's decimal mark, going by numbers in which it cannot separate thousands."""
    texts = pd.concat([column.texts for column in columns])
    telling = texts[texts.str.fullmatch(NUMBER + " ?%?") & ~texts.str.fullmatch(MAYBE_THOUSANDS)]
    points, commas = (telling.str.contains(mark, regex=False).sum() for mark in ".,")
    if points or commas:
        return "." if points >= commas else ","
    # Semicolons come from regions where 1.234 is more than a thousand.
    doubtful = "[.,]" if delimiter == ";" else ","
    for column in columns:
        column.reject(
            column.texts.str.fullmatch(MAYBE_THOUSANDS) & column.texts.str.contains(doubtful),
            "could have a decimal mark or a thousands separator; "
            "remove the separator, or add a trailing 0 to the decimals",
        )
    return "."


def read_numbers(column: Column, mark: str, low: float, high: float) -> Floats:
    """Return each cell's number, or NaN where it is missing. Shares may be percentages."""
    texts, divisor = column.texts, np.ones(len(column.texts))
    if (low, high) == (0, 1):
        divisor[np.asarray(texts.str.endswith("%"), bool)] = 100
        texts = texts.str.removesuffix("%").str.rstrip()
    values = _parse_numbers(column, texts, mark, "is not a number") / divisor
    hint = "; write 55% as 0.55" if high == 1 else ""
    column.reject((values < low) | (values > high), f"is outside {low:g} to {high:g}{hint}")
    return values[column.codes]


def read_flags(column: Column, mark: str) -> Floats:
    """Return each cell's 0 or 1, or NaN where it is missing."""
    reason = "is not 0, 1, true or false"
    values = _parse_numbers(column, column.texts.str.lower().replace(FLAG_WORDS), mark, reason)
    column.reject(~np.isnan(values) & (values != 0) & (values != 1), reason)
    return values[column.codes]


def read_times_s(column: Column, mark: str) -> Floats:
    """Return each cell's seconds since the column's earliest time."""
    column.reject(_is_missing(column.texts), "is missing, but every row needs a time")
    if column.texts[:1].str.fullmatch(NUMBER).all():
        time_s = _parse_numbers(column, column.texts, mark, "is not seconds, as the first row is")
        column.reject(abs(time_s) > LARGEST_TIME_S, "is too large for seconds; is it milliseconds?")
        first_day, last_day = SERIAL_DAYS
        if first_day <= time_s.min() < last_day and 0 < np.ptp(time_s) < SERIAL_SPAN_DAYS:
            column.reject(
                time_s % 1 != 0,
                "looks like a spreadsheet's count of days; "
                "format the column as a date and time, or count seconds from 0",
            )
    else:
        time_s = _parse_dates(column)
    return (time_s - time_s.min())[column.codes]


def _is_missing(texts: pd.Series) -> Bools:
    return np.asarray(texts.str.lower().isin(MISSING))


def _parse_numbers(column: Column, texts: pd.Series, mark: str, reason: str) -> Floats:
    present = ~_is_missing(texts)
    column.reject(present & ~texts.str.fullmatch(NUMBER), reason)
    column.reject(
        texts.str.contains("," if mark == "." else ".", regex=False),
        f"does not fit the decimal mark {mark!r} used elsewhere in the file; "
        "use one mark, and no thousands separators",
    )
    plain = texts[present].str.replace(",", ".").str.replace("\N{MINUS SIGN}", "-")
    values = np.full(len(texts), np.nan)
    values[present] = plain.astype(float)
    return values


def _parse_dates(column: Column) -> Floats:
    texts = column.texts
    # Wherever dates are written with dots, the day comes first.
    texts = texts.str.replace(r"^(\d\d?)\.(\d\d?)\.(\d{4})\b", r"\3-\2-\1", regex=True)
    rewritten = [texts]
    if texts.str.match(r"\d\d?[./-]\d\d?[./-]\d\d").any():
        rewritten = [texts.replace(rewrites, regex=True) for rewrites in DATE_READINGS]
    readings = [_elapsed_s(reading) for reading in rewritten]
    best = min(readings, key=lambda time_s: np.isnan(time_s).sum())
    column.reject(np.isnan(best), "is neither seconds nor a date such as 2024-01-31 14:05:00")
    # Only differences matter, so a trace that stays within one day reads the same either way.
    for other in readings:
        if not np.isnan(other).any():
            column.reject(
                other != best, "could start with the day or the month; write it as 2024-01-31"
            )
    zoned = np.asarray(texts.str.contains(r":\d\d.*(?:Z|UTC|GMT|[+-]\d\d)"), bool)
    column.reject(zoned != zoned[0], "mixes times with and without a time zone")
    return best


def _elapsed_s(texts: pd.Series) -> Floats:
    """Return seconds since the first valid date, or NaN for a text that is not one."""
    # pandas would fill in a missing year or day, and choose an order for each row by itself.
    is_whole_date = texts.str.match(
        r"\d{4}[./-](?:0?[1-9]|1[0-2])[./-]\d|\d{8}T|[^:]*[A-Za-z]{3}.*\b\d{4}\b"
    )
    dates = pd.to_datetime(texts.where(is_whole_date), format="mixed", utc=True, errors="coerce")
    if dates.isna().all():
        return np.full(len(texts), np.nan)
    return np.asarray((dates - dates.dropna().iloc[0]).dt.total_seconds(), float)
