"""How dates are spelled. A parser gives instants in UTC, and null where it cannot read."""

import numpy as np
import polars as pl

from torchens.cli.options import SERIAL

DATETIME = pl.Datetime("us")
EITHER_ORDER = r"\b\d\d?[-/]\d\d?[-/]\d"  # Only slashes and hyphens ever have the month first.

_ISO_DAYS = ["%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%Y\u5e74%m\u6708%d\u65e5"]
_NAMED_DAYS = [
    *(f"%d{mark}%B{mark}{year}" for year in ("%y", "%Y") for mark in (" ", "-", "/", "")),
    *("%B %d, %Y", "%B %d %Y", "%d %B, %Y"),
]
_OTHERS = ["%Y-%m", "%m/%Y", "%B %Y", "%B-%Y", "%Y%m%dT%H%M%S", "%Y%m%dT%H%M%SZ"]
_CLOCKS = ["%H:%M:%S%.f", "%H:%M", "%H:%M:%S%.f%#z", "%H:%M%#z"]
_TIMES = [*(mark + clock for mark in " T" for clock in _CLOCKS), " %I:%M %p", " %I:%M:%S %p"]
_WEEKDAY = r"((mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )"
_TIDYING = [
    (rf"(?i)^{_WEEKDAY}| (utc|gmt)$", ""),
    (r"(?i)(\d)(st|nd|rd|th)\b", "$1"),
    (r"(?i)\b(sep)t\b\.?|\b([a-z]{3})\.", "$1$2"),
    (r"(\d)(,| at) (\d\d?:)", "$1 $3"),
]

_MONTH, _YEAR = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?", r"(19|20)\d\d"
_DAY = r"\d\d?(st|nd|rd|th|\.)?"
_SHAPES = [
    r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d{4}\pL ?\d\d?\pL ?\d\d?\pL",
    r"\d\d?[-/]\d\d?[-/](\d\d){1,2}",
    r"\d\d?\. ?\d\d?\. ?\d{4}|[0-3]?\d\.(0?[1-9]|1[0-2])\.\d\d",
    r"(0[1-9]|1[0-2])\.[0-3]\d\.\d\d",
    r"\d{8}T\d{6}Z?",
    rf"{_DAY}[-/ ]?{_MONTH}([-/, ]*(\d\d){{1,2}})?",
    rf"{_MONTH}[-/ ]({_DAY}[-/, ]+)?(\d\d){{1,2}}|{_YEAR}[-/ ]{_MONTH}([-/ ]\d\d?)?",
    rf"{_DAY}[- ](de )?\pL{{3,10}}\.?[- ](de )?{_YEAR}",  # The month in another language.
    rf"{_YEAR}-(0[1-9]|1[0-2])|(0?[1-9]|1[0-2])/{_YEAR}",
]
# What looks like a date, though it may be in no known form.
DATE_SHAPE = rf"(?i)^{_WEEKDAY}?({'|'.join(_SHAPES)})((,| at)?[T :]\d\d?:.*)?$"

_SERIAL_OF_1970, _MOST_SERIAL = 25_569, 2_958_466


def parse_dates(cells: pl.Series, layout: str | None, *, day_first: bool) -> pl.Series:
    """By the user's `layout` or a known one. It stops at the first cell that fits none."""
    days = [*_ISO_DAYS, *([] if layout else _numeric_days(day_first)), *_NAMED_DAYS]
    instants = parse_layout(cells, layout) if layout else cells.clear(len(cells)).cast(DATETIME)
    while len(rows := (instants.is_null() & cells.is_not_null()).arg_true()):
        left = cells[rows]
        if (first := _tidied(left.head(1)))[0] != left[0]:
            left = _tidied(left)
        known = [day + time for day in days for time in _TIMES] if ":" in first[0] else days
        fitting = next((own for own in known + _OTHERS if _parsed(first, own).count()), None)
        if fitting is None:
            break
        instants = instants.scatter(rows, _parsed(left, fitting))
    return instants


def parse_layout(cells: pl.Series, layout: str) -> pl.Series:
    """By what --date-format says, with or without a time."""
    if layout == SERIAL:
        days = cells.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
        days = days.set(~days.is_between(0, _MOST_SERIAL).fill_null(False), None)
        seconds = ((days - _SERIAL_OF_1970) * 86_400).round().cast(pl.Int64)
        return (seconds * 10**6).cast(DATETIME)
    try:
        instants = _parsed(cells, layout)
        for time in () if ":" in layout or "%H" in layout else _TIMES:
            left = cells.set(instants.is_not_null(), None)
            instants = instants.fill_null(_parsed(left, layout + time))
    except pl.exceptions.PolarsError as error:
        raise ValueError(f"--date-format {layout} is not a usable format.") from error
    return instants


def may_begin_with_year(cells: pl.Series) -> bool:
    """Whether dates like 24-01-31 vary at their end as days would, and less at their start."""
    shape = r"^([0-9]{2})[-/.](?:0[1-9]|1[0-2])[-/.]([0-2][0-9]|3[01])\b"
    if not (cells.count() and cells.str.contains(shape).all()):
        return False
    start, end = (
        np.ptp(cells.drop_nulls().str.extract(shape, i).cast(pl.Int8).to_numpy()) for i in (1, 2)
    )
    return bool(end > max(start, 5))


def _numeric_days(day_first: bool) -> list[str]:
    order = "%d{0}%m{0}{1}" if day_first else "%m{0}%d{0}{1}"
    numeric = [order.format(mark, year) for year in ("%y", "%Y") for mark in "/-"]
    return [*numeric, "%d.%m.%y", "%d.%m.%Y"]


def _tidied(cells: pl.Series) -> pl.Series:
    """Without the weekday, the "th" of 5th and the like."""
    for pattern, replacement in _TIDYING:
        cells = cells.str.replace_all(pattern, replacement)
    return cells


def _parsed(cells: pl.Series, layout: str) -> pl.Series:
    instants = cells.str.to_datetime(layout, time_unit="us", time_zone="UTC", strict=False)
    instants = instants.dt.replace_time_zone(None)
    if "%y" in layout:  # polars would put a birth in '55 a century late.
        return instants.zip_with(instants.dt.year() < 2050, instants.dt.offset_by("-100y"))
    if "%Y" not in layout or not instants.count():
        return instants
    return instants.set((instants.dt.year() < 1000).fill_null(False), None)  # 24 is not a year.
