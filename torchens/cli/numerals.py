"""How numbers are spelled. A parser gives null where it cannot read."""

import re
from collections.abc import Sequence
from itertools import compress

import numpy as np
import polars as pl

from torchens.cli.spellings import GAPS

CLOCK = r"(?i)^(?<sign>-?)(?<h>\d+):(?<m>[0-5]\d)(?::(?<s>[0-5]\d(?:\.\d+)?))?\s?(?<half>[ap]m)?$"
PADDED = r"^0\d+$"
_FIRST_ROWS = 8
_MOST_PLAIN = 1e15  # Below it, a float holds every digit of a whole number.


def parse_numbers(cells: pl.Series, decimal: str) -> pl.Series:
    """Numbers with this decimal mark, and any thousands marks, currency sign or percent sign."""
    bare = (
        cells.str.replace(r"^[\u2212\u2013]", "-")
        .str.replace(r"^\p{Sc}\s*[-\u2013]$|^-\s*\p{Sc}$", "0")  # An accountant's zero.
        .str.replace(r"\s*[\p{Sc}%]\s*", "")
        .str.replace(r"(\d)[.,][-\u2013\u2014]+$", "$1")  # A price without cents: 12,-
        .str.replace(r"^\((.+)\)$|^(.+)-$", "-$1$2")  # An accountant's negatives.
        .str.replace_all("\u2212", "-")
    )
    thousands = rf"[{',' if decimal == '.' else '.'}'\u2019_\s]"
    lakhs = r"|[1-9]\d?(,\d\d)+,\d{3}" if decimal == "." else ""
    whole = rf"\d*|[1-9]\d{{0,2}}({thousands}\d{{3}})+{lakhs}"
    shape = rf"(?i)^[+-]?(({whole})({re.escape(decimal)}\d*)?(e[+-]?\d+)?|inf|infinity)$"
    digits = bare.str.replace_all(thousands, "").str.replace(",", ".", literal=True)
    digits = digits.zip_with(~cells.str.contains("%", literal=True), digits + "e-2")
    misshapen = ~bare.str.contains(shape).fill_null(True)
    return digits.cast(pl.Float64, strict=False).set(misshapen, None)


def parse_clock(cells: pl.Series) -> pl.Series:
    """Times of day and durations, such as 9:30 PM and 100:05:00, as seconds."""
    hours, minutes, seconds = (pl.col(name).cast(pl.Float64, strict=False) for name in "hms")
    afternoon = pl.col("half").str.to_lowercase() == "pm"
    hours = (hours % 12 + 12 * afternoon.cast(pl.Float64)).fill_null(hours)
    sign = pl.when(pl.col("sign") == "-").then(-1).otherwise(1)
    total = sign * (3600 * hours + 60 * minutes + seconds.fill_null(0))
    return cells.str.extract_groups(CLOCK).struct.unnest().select(total.alias(cells.name))[:, 0]


def plain_numbers(
    columns: Sequence[pl.Series], decimal: str | None
) -> dict[str, tuple[pl.Series, bool]]:
    """Those columns that hold only gaps and bare numbers, and whether each uses the mark.

    They are read end to end, since a wide table cannot afford several calls for each column.
    Without a `decimal` mark, only whole numbers are plain.
    """
    mark = re.escape(decimal or ".")
    fraction = rf"({mark}[0-9]+)?([eE][+-]?[0-9]+)?" if decimal else ""
    shape = rf"^(?:[+-]?(0|[1-9][0-9]{{0,14}}){fraction}|{GAPS})$"
    if columns:  # Most other columns show themselves in their first rows.
        top = _joined([own.slice(0, _FIRST_ROWS) for own in columns])
        columns = [*compress(columns, _per_column(top, shape, len(columns)).all(1))]
    if not columns:
        return {}
    cells, n_rows = _joined(columns), len(columns[0])
    digits = cells.str.replace(",", ".", literal=True) if decimal == "," else cells
    numbers = digits.cast(pl.Float64, strict=False).fill_nan(None)
    # The full pattern costs more than the cast, so it sees only the cells that may not fit it.
    odd = "^[+-]?0[0-9]" + {".": "", ",": r"|\.", None: "|[.eE]"}[decimal]
    is_odd = cells.str.contains(odd) | ~(numbers.abs() < _MOST_PLAIN).fill_null(False)
    rows = (is_odd & cells.is_not_null()).arg_true()
    others = set((rows.filter(~cells.gather(rows).str.contains(shape)) // n_rows).unique())
    has_mark = cells.str.contains(decimal or ".", literal=True) & numbers.is_not_null()
    uses_mark = has_mark.to_numpy().reshape(len(columns), -1).any(1)
    return {
        own.name: (numbers.slice(index * n_rows, n_rows).alias(own.name), bool(uses_mark[index]))
        for index, own in enumerate(columns)
        if index not in others
    }


def shown_marks(columns: Sequence[pl.Series]) -> set[str]:
    """The decimal marks such that some column of numbers can be read with no other."""
    if not columns:
        return set()
    cells = _joined(columns)
    is_gap = _per_column(cells, f"^(?:{GAPS})$", len(columns))
    point, comma = (
        (is_gap | parse_numbers(cells, mark).is_not_null().to_numpy().reshape(is_gap.shape)).all(1)
        for mark in ".,"
    )
    return {mark for mark, shown in {".": point > comma, ",": comma > point}.items() if shown.any()}


def _joined(columns: Sequence[pl.Series]) -> pl.Series:
    return pl.concat(columns).rechunk()


def _per_column(cells: pl.Series, pattern: str, n_columns: int) -> np.ndarray:
    """Which cells match or are null, in shape (columns, rows), for columns laid end to end."""
    return cells.str.contains(pattern).fill_null(True).to_numpy().reshape(n_columns, -1)
