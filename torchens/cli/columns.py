"""A sheet's columns in the types that are asked for, or an error at the first cell that is not."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

import polars as pl

from torchens.cli import numerals, spellings
from torchens.cli.conventions import Conventions, check_read
from torchens.cli.dates import EITHER_ORDER, may_begin_with_year, parse_dates
from torchens.cli.sheet import Sheet

_TEXT = pl.String, pl.Categorical, pl.Enum
_INSTANTS = pl.Date, pl.Datetime


class ColumnReader:
    """Reads a whole table, or one of its batches with the `conventions` that they share."""

    def __init__(self, sheet: Sheet, conventions: Conventions | None = None) -> None:
        self.sheet, self.conventions = sheet, conventions or Conventions(sheet)

    def read(self, name: str, kind: str, advice: str = "") -> pl.Series:
        """The column as one of a schema's kinds. `advice` goes into an error."""
        if kind == "category":
            return self.texts(name)
        read = {"number": self.numbers, "boolean": self.booleans, "date": self.dates}[kind]
        return read(name, advice)

    def texts(self, name: str) -> pl.Series:
        texts = self.sheet.spelled(name)
        return texts if self.sheet.is_parquet else spellings.without_gaps(texts, words=False)

    def positions(self, name: str, known: Sequence[object]) -> pl.Series:
        """Where in `known` each cell's value is: null for a gap and -1 for an unknown value."""
        texts = self.sheet.spelled(name)
        found = {str(value): position for position, value in enumerate(known)}
        if others := [text for text in texts.unique().to_list() if text and text not in found]:
            by_key = {spellings.value_key(value): position for position, value in enumerate(known)}
            present = spellings.without_gaps(pl.Series(others), words=True).drop_nulls()
            found |= {text: by_key.get(spellings.value_key(text), -1) for text in present}
        return texts.replace_strict(found, default=None, return_dtype=pl.Int64)

    def categories(self, name: str, known: Sequence[object]) -> pl.Series:
        """The column in the very values of `known`, with gaps for any others."""
        if (cells := self.sheet.column(name)).dtype in (pl.Binary, pl.Duration):
            return cells  # These have no spelling to match.
        if cells.dtype == pl.String and {*cells.unique().to_list()} <= {None, *known}:
            return cells
        if not known:
            return cells.cast(pl.String).clear(len(cells))
        return pl.Series(known, strict=False).gather(self.positions(name, known).replace(-1, None))

    def booleans(self, name: str, advice: str = "") -> pl.Series:
        if (cells := self.sheet.column(name)).dtype not in _TEXT:
            return cells
        cells = self.sheet.values(name)
        values = spellings.parse_booleans(cells)
        return check_read(self.sheet, cells, values, f"is not true or false.{advice}")

    def numbers(self, name: str, advice: str = "") -> pl.Series:
        if (cells := self.sheet.column(name)).dtype not in (*_TEXT, *_INSTANTS):
            return cells
        if (plain := self.plain_numbers(cells.name)) is not None:
            return plain
        cells = self.sheet.values(name)
        if (stored := self.sheet.stored_numbers.get(cells.name)) is None:
            return self._parsed_numbers(cells, advice)
        return self._parsed_numbers(cells.set(stored.is_not_null(), None), advice).fill_null(stored)

    def plain_numbers(self, name: str) -> pl.Series | None:
        """The column, if it holds only gaps and bare numbers with the file's decimal mark."""
        numbers, uses_mark = self._plain.get(name, (None, False))
        return None if uses_mark and not self.conventions.settle(name, self._mark) else numbers

    def dates(self, name: str, advice: str = "") -> pl.Series:
        if (cells := self.sheet.column(name)).dtype in _INSTANTS:
            return cells
        cells, layout = self.sheet.values(name), self.sheet.dialect.date_format

        def parse(texts: pl.Series, day_first: bool) -> pl.Series:
            return parse_dates(texts, layout, day_first=day_first)

        cause = f"is not a date in a known form (see --date-format).{advice}"
        if not layout and may_begin_with_year(cells):
            doubt = "may have the year first or last. Pass --date-format, such as %y-%m-%d."
            raise self.sheet.fault(cells, cells.is_not_null(), doubt)
        if layout or not cells.str.contains(EITHER_ORDER).any():
            return check_read(self.sheet, cells, parse(cells, True), cause)
        doubt = "may have the day or the month first. Pass --date-format, such as %d/%m/%Y."
        return self.conventions.read(self.sheet, cells, parse, (True, False), cause, doubt)

    @cached_property
    def _mark(self) -> str | None:
        """Unless commas separate the cells, they may be decimal, and 1.234 over a thousand."""
        return self.conventions.decimal_mark or ("." if self.sheet.separator == "," else None)

    @cached_property
    def _plain(self) -> dict[str, tuple[pl.Series, bool]]:
        return numerals.plain_numbers(self.sheet.text_columns(), self._mark)

    def _parsed_numbers(self, cells: pl.Series, advice: str) -> pl.Series:
        with suppress(pl.exceptions.InvalidOperationError):
            return cells.cast(pl.Int64)  # A float could not hold every digit.
        if 2 * cells.str.contains(numerals.CLOCK).sum() >= self.sheet.values(cells.name).count():
            seconds = numerals.parse_clock(cells)
            return check_read(self.sheet, cells, seconds, f"is not a time such as 9:30.{advice}")
        self._check_one_currency(cells, advice)
        mark = self.conventions.decimal_mark
        marks = self.sheet.dialect.decimal or (",." if mark == "," else ".,")
        is_clear = mark or (self._mark and not cells.str.contains(",", literal=True).any())
        doubt = "may have a decimal or a thousands mark. Pass --decimal . or --decimal ,"
        cause = f"is not a number.{advice}"
        return self.conventions.read(
            self.sheet, cells, numerals.parse_numbers, marks, cause, None if is_clear else doubt
        )

    def _check_one_currency(self, cells: pl.Series, advice: str) -> None:
        signs = cells.str.extract(r"(\p{Sc})")
        if signs.drop_nulls().n_unique() > 1:
            first = signs.drop_nulls()[0]
            cause = f"is in another currency than the cells with {first}.{advice}"
            raise self.sheet.fault(cells, signs != first, cause)
