"""Reads numbers, flags and times from columns of text, and refuses to guess."""

from collections.abc import Collection
from contextlib import suppress

import numpy as np
import pandas as pd
import pyarrow as pa

from simulation.tables.file import Column, column_name
from twins.base.arrays import Bools, Floats

_DASHES = ("-", "--", "\N{EN DASH}", "\N{EM DASH}")
MISSING = ("", "?", *_DASHES, "na", "n/a", "#n/a", "nan", "null", "none")
FLAG_WORDS = {"true": "1", "false": "0", "yes": "1", "no": "0"}
NUMBER = "[+\N{MINUS SIGN}-]?([0-9]+([.,][0-9]*)?|[.,][0-9]+)([eE][+-]?[0-9]+)?"
MAYBE_THOUSANDS = "[+\N{MINUS SIGN}-]?[1-9][0-9]{0,2}[.,][0-9]{3}"
LARGEST_TIME_S = 1e11
"""Unix time stays below this for millennia; in milliseconds it passed it in 1973."""
LONG_LOG = 1e6
"""A -1 among times that are all above this is no time, but marks a missing one. So does a -1
below the first row, if no time is earlier."""
SERIAL_DAYS = (36_526, 73_051)
"""The years 2000 to 2099, as the day counts that spreadsheets keep behind their dates."""
SERIAL_SPAN_DAYS = 100
COMPACT_DATE = (
    "(19|20)[0-9]{2}(0[1-9]|1[0-2])(0[1-9]|[12][0-9]|3[01])"
    "(([01][0-9]|2[0-3])([0-5][0-9]){0,2})?([.,][0-9]*)?"
)
MARK_WITHIN_TEXTS = 1000
"""A column's first texts nearly always show the decimal mark, which saves a search of the rest."""

_SHORT_DATE = r"^(\d\d?)[./-](\d\d?)[./-](\d\d)\b"
_YEAR_LAST_DATE = r"^(\d\d?)[./-](\d\d?)[./-](\d{4})\b"
DATE_READINGS = (
    {_YEAR_LAST_DATE: r"\3-\2-\1", _SHORT_DATE: r"20\3-\2-\1"},
    {_YEAR_LAST_DATE: r"\3-\1-\2", _SHORT_DATE: r"20\3-\1-\2"},
    {_SHORT_DATE: r"20\1-\2-\3"},
)
"""Rewrites to year-month-day, for dates that start with the day, the month or the year."""
_DATE = r"^(\d{1,4}[./_-]\d\d?[./_-]\d{1,4})(?:[_T-]|,? +)"
PLAIN_SEPARATORS = {
    _DATE + r"(\d\d?)[._-](\d\d)[._-](\d\d)": r"\1 \2:\3:\4",
    _DATE + r"(\d\d?)[.:_-](\d\d)\b": r"\1 \2:\3",
    r"^(\d{4})[./_](\d\d?)[./_](\d\d?)\b": r"\1-\2-\3",
    # Wherever dates are written with dots, a year at the end means that the day comes first.
    r"^(\d\d?)\.(\d\d?)\.(\d{4})\b": r"\3-\2-\1",
}
"""Rewrites for loggers that avoid spaces and colons, as in `2020.03.14_09.15.00`."""


def decimal_mark(
    columns: list[Column], delimiter: str, advice: str = "", used: Collection[str] = ()
) -> str:
    """Return the file's decimal mark, going by numbers in which it cannot separate thousands.

    Without any, refuse a doubtful number in the columns that are `used`, by default all.
    """
    for count in (MARK_WITHIN_TEXTS, None):
        texts = pd.concat([column.texts[:count] for column in columns])
        texts = texts[texts.str.contains("[.,]")]
        telling = texts[
            texts.str.fullmatch(NUMBER + " ?%?") & ~texts.str.fullmatch(MAYBE_THOUSANDS)
        ]
        points, commas = (telling.str.contains(mark, regex=False).sum() for mark in ".,")
        if points or commas:
            return "." if points >= commas else ","
    # Semicolons come from regions where 1.234 is more than a thousand.
    doubtful = "[.,]" if delimiter == ";" else ","
    for column in (each for each in columns if not used or column_name(each.name) in used):
        column.reject(
            column.texts.str.fullmatch(MAYBE_THOUSANDS) & column.texts.str.contains(doubtful),
            "could have a decimal mark or a thousands separator; "
            f"remove the separator, or add a trailing 0 to the decimals{advice}",
        )
    return "."


def read_numbers(
    column: Column, mark: str, low: float, high: float, scale: float = 1.0, advice: str = ""
) -> Floats:
    """Return each cell's number times `scale`, or NaN where it is missing.

    A share may carry a percent sign, which takes the place of `scale`.
    """
    texts, divisor = column.texts, np.array(1 / scale)
    if (low, high) == (0, 1) and (signed := np.asarray(texts.str.endswith("%"), bool)).any():
        divisor = np.where(signed, 100, divisor)
        texts = texts.str.replace(r"([0-9.,])\s*%$", r"\1", regex=True)
    values = _parse_numbers(column, texts, mark, "is not a number") / divisor
    advice = advice or ("; write 55% as 0.55" if high == 1 else "")
    column.reject(
        (values < low) | (values > high), f"is outside {low / scale:g} to {high / scale:g}{advice}"
    )
    return values[column.codes]


def read_flags(column: Column, mark: str) -> Floats:
    """Return each cell's 0 or 1, or NaN where it is missing."""
    reason = "is not 0, 1, true or false"
    values = _parse_numbers(column, column.texts.str.lower().replace(FLAG_WORDS), mark, reason)
    column.reject(~np.isnan(values) & (values != 0) & (values != 1), reason)
    return values[column.codes]


def read_times_s(column: Column, mark: str, scale: float = 1.0, advice: str = "") -> Floats:
    """Return each cell's seconds since the column's earliest time. A number counts `scale` s."""
    missing = "is missing, but every row needs a time"
    column.reject(_is_missing(column.texts), missing)
    if not column.texts[:1].str.fullmatch(NUMBER).all():
        time_s = _parse_dates(column)
        return (time_s - time_s.min())[column.codes]
    times = _parse_numbers(column, column.texts, mark, "is not a number, as the first row's is")
    others = times[times != -1].min(initial=np.inf)
    is_marker = times.max() > 0 and others > (LONG_LOG if times[0] == -1 else -1)
    column.reject((times == -1) & is_marker, missing)
    # A count of seconds soon leaves the pattern, so it must fit every row.
    if scale >= 1 and np.ptp(times) and column.texts[:1].str.fullmatch(COMPACT_DATE).all():
        dated = column.texts.str.fullmatch(COMPACT_DATE)
        column.reject(
            dated & bool(dated.all()),
            "looks like a date without separators; write 2024-01-31 12:05:00, or count from 0",
        )
    column.reject(
        abs(times) * scale > LARGEST_TIME_S,
        f"is too large for a time, unless it is milliseconds or finer{advice}",
    )
    first_day, last_day = SERIAL_DAYS
    if scale == 1 and first_day <= times.min() < last_day and 0 < np.ptp(times) < SERIAL_SPAN_DAYS:
        column.reject(
            times % 1 != 0,
            "looks like a spreadsheet's count of days; "
            f"format the column as a date and time, or count seconds from 0{advice}",
        )
    return ((times - times.min()) * scale)[column.codes]


def _is_missing(texts: pd.Series) -> Bools:
    return np.asarray(texts.str.lower().isin(MISSING))


def _parse_numbers(column: Column, texts: pd.Series, mark: str, reason: str) -> Floats:
    other = "," if mark == "." else "."
    # Arrow's cast is many times quicker than the patterns below, which find the cell at fault.
    with suppress(pa.ArrowInvalid):
        if mark == "." or not texts.str.contains(other, regex=False).any():
            return _cast(texts if mark == "." else texts.str.replace(",", "."))
    column.reject(~_is_missing(texts) & ~texts.str.fullmatch(NUMBER), reason)
    column.reject(
        texts.str.contains(other, regex=False),
        f"does not fit the decimal mark {mark!r} used elsewhere in the file; "
        "use one mark, and no thousands separators",
    )
    plain = texts.str.replace(",", ".").str.replace("\N{MINUS SIGN}", "-")
    return np.asarray(plain.mask(_is_missing(texts), "nan").astype(float), float)


def _cast(texts: pd.Series) -> Floats:
    """Raise ArrowInvalid unless every text is a plain, finite number or is missing."""
    missing = _is_missing(texts)
    present = texts.mask(missing) if missing.any() else texts
    values = np.asarray(pa.array(present).cast(pa.float64()))
    if not (np.isfinite(values) | missing).all():
        raise pa.ArrowInvalid("not finite")
    return values


def _parse_dates(column: Column) -> Floats:
    texts = column.texts
    # ISO dates need none of the slow care below.
    if (iso_s := _iso_elapsed_s(texts)) is not None:
        return iso_s
    for pattern, plain in PLAIN_SEPARATORS.items():
        texts = texts.str.replace(pattern, plain, regex=True)
    if (iso_s := _iso_elapsed_s(texts)) is not None:
        return iso_s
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


def _iso_elapsed_s(texts: pd.Series) -> Floats | None:
    for zone in (None, "UTC"):
        with suppress(pa.ArrowInvalid):
            ticks = np.asarray(pa.array(texts).cast(pa.timestamp("us", zone)).cast(pa.int64()))
            return np.asarray((ticks - ticks[0]) / 1e6, float)
    return None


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
