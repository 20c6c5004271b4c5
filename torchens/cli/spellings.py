"""How numbers, dates, booleans and gaps are spelled. A parser gives null where it cannot read."""

import re

import polars as pl

_GAPS = r"(?i)^(|\?|#?n/a|<na>|\\N|#(div/0!|value!|ref!|name\?|num!|null!))$"
# These may be real categories (NA is Namibia), so they are gaps only among numbers and the like.
_GAP_WORDS = r"(?i)^(n\.?a\.?|-?nan|nat|null|none|nil|missing|unknown|[-\u2013\u2014.#]+)$"

ISO_DAYS = ["%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d"]
_NAMED_DAYS = ["%d %B %y", "%d-%B-%y", "%d %B %Y", "%d-%B-%Y", "%B %d, %Y", "%B %d %Y"]
_TIMES = ["", " %H:%M:%S%.f", " %H:%M", " %H:%M:%S%.f%#z", " %H:%M%#z", " %I:%M %p", " %I:%M:%S %p"]
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DAY_SHAPES = [
    r"\d{4}[-/.]\d\d?[-/.]\d\d?",
    r"\d\d?[-/]\d\d?[-/](\d\d){1,2}",
    r"\d\d?\.\d\d?\.\d{4}|\d\d\.\d\d\.\d\d",
    rf"\d\d?[- ]{_MONTH}[- ](\d\d){{1,2}}",
    rf"{_MONTH} \d\d?,? \d{{4}}",
]
DATE_SHAPE = rf"(?i)^({'|'.join(_DAY_SHAPES)})(,?[T ]\d\d?:.*)?$"
QUANTITY_SHAPE = r"^[-+<>~]?\s*\d[\d.,]*\s*[^\d\s]{0,5}$|^[A-Z]{3} -?\d[\d.,]*$"  # 12 kg, EUR 3.50
DATETIME = pl.Datetime("us")


def without_gaps(cells: pl.Series, *, words: bool) -> pl.Series:
    """Null in place of marks such as `?` and `n/a`, and with `words`, of `NA` or `None` too."""
    is_gap = cells.str.contains(f"{_GAPS}|{_GAP_WORDS}" if words else _GAPS)
    return cells.set(is_gap.fill_null(False), None) if is_gap.any() else cells


def parse_booleans(cells: pl.Series) -> pl.Series:
    words = {"true": True, "false": False, "1": True, "0": False, "1.0": True, "0.0": False}
    return cells.str.to_lowercase().replace_strict(words, default=None, return_dtype=pl.Boolean)


def parse_numbers(cells: pl.Series, decimal: str) -> pl.Series:
    """Numbers with this decimal mark, and any thousands marks, currency sign or percent sign."""
    if decimal == ".":
        plain = cells.cast(pl.Float64, strict=False)
        if plain.null_count() == cells.null_count():
            return plain
    bare = (
        cells.str.replace(r"^\((.+)\)$", "-$1")  # An accountant's negative.
        .str.replace_all("\u2212", "-")
        .str.replace(r"\s*[\p{Sc}%]\s*", "")
    )
    thousands = rf"[{',' if decimal == '.' else '.'}'\u2019\s]"
    whole = rf"\d*|[1-9]\d{{0,2}}({thousands}\d{{2,3}})*{thousands}\d{{3}}"
    shape = rf"(?i)^[+-]?(({whole})({re.escape(decimal)}\d*)?(e[+-]?\d+)?|inf|infinity)$"
    digits = bare.str.replace_all(thousands, "").str.replace(",", ".")
    digits = digits.zip_with(~cells.str.ends_with("%"), digits + "e-2")
    misshapen = ~bare.str.contains(shape).fill_null(True)
    return digits.cast(pl.Float64, strict=False).set(misshapen, None)


def day_formats(*, day_first: bool) -> list[str]:
    """The known formats. Only slashes and hyphens are ever used with the month first."""
    order = "%d{0}%m{0}{1}" if day_first else "%m{0}%d{0}{1}"
    numeric = [order.format(mark, year) for year in ("%y", "%Y") for mark in "/-"]
    return [*numeric, "%d.%m.%y", "%d.%m.%Y", *_NAMED_DAYS, *ISO_DAYS]


def parse_dates(cells: pl.Series, days: list[str]) -> pl.Series:
    """Instants in UTC, written as one of the formats in `days` and perhaps a time."""
    left = cells.drop_nulls().unique()
    texts, instants = [left.clear()], [pl.Series(dtype=DATETIME)]
    for layout in (day + time for time in _TIMES for day in days):
        if left.is_empty():
            break
        spaced = left if "T" in layout else left.str.replace(r"(\d)(T|, )(\d\d?:)", "$1 $3")
        parsed = spaced.str.to_datetime(layout, time_unit="us", time_zone="UTC", strict=False)
        fits = parsed.is_not_null()
        if "%Y" in layout:  # It would read 24 as the year 24.
            fits &= left.str.contains(r"\d{4}")
        texts.append(left.filter(fits))
        instants.append(parsed.filter(fits).dt.replace_time_zone(None))
        left = left.filter(~fits)
    return cells.replace_strict(
        pl.concat(texts), pl.concat(instants), default=None, return_dtype=DATETIME
    )
