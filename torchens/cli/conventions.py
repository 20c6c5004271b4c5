"""Which of several ways a file uses: a decimal point or comma, the day or the month first."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any

import polars as pl

from torchens.cli.numerals import shown_marks
from torchens.cli.sheet import Sheet

_SAMPLE_ROWS, _SAMPLE_CELLS = 1000, 50_000

type Parser = Callable[[pl.Series, Any], pl.Series]  # Reads cells in one of some ways.


class Conventions:
    """Follows a file's batches: what one has settled holds for the rest."""

    def __init__(self, first: Sheet, reread: Callable[[], Iterable[Sheet]] = tuple) -> None:
        """`reread` gives all the batches anew, for a doubt that one alone cannot settle."""
        self._first, self._reread = first, reread
        self._ways: dict[str, list[Any]] = {}  # By column: those that have read every cell so far.

    @cached_property
    def decimal_mark(self) -> str | None:
        """The user's, or else the file's, if its top rows show one and only one."""
        if mark := self._first.dialect.decimal:
            return mark
        columns = self._first.text_columns()
        n_rows = min(_SAMPLE_ROWS, _SAMPLE_CELLS // max(1, len(columns)) + 1)
        marks = shown_marks([column.slice(0, n_rows) for column in columns])
        return marks.pop() if len(marks) == 1 else None

    def settle(self, name: str, way: Any) -> bool:
        """Hold the column to this way, unless its earlier cells have ruled that out."""
        if is_possible := way in self._ways.get(name, [way]):
            self._ways[name] = [way]
        return is_possible

    def read(
        self,
        sheet: Sheet,
        cells: pl.Series,
        parse: Parser,
        ways: Sequence[Any],
        cause: str,
        doubt: str | None,
    ) -> pl.Series:
        """In a way that reads the whole column. Without a `doubt`, the first of several wins."""
        readings = complete_readings(sheet, cells, parse, self._ways.get(cells.name, ways), cause)
        first, *others = readings.values()
        ways = list(readings)
        if others and (differs := first != others[-1]).any():
            if doubt is None:
                del ways[1:]
            elif len(ways := self._ways_throughout(cells.name, parse, ways, cause)) > 1:
                raise sheet.fault(cells, differs, doubt)
        self._ways[cells.name] = ways
        return readings[ways[0]]

    def _ways_throughout(self, name: str, parse: Parser, ways: list[Any], cause: str) -> list[Any]:
        for sheet in self._reread():
            ways = list(complete_readings(sheet, sheet.values(name), parse, ways, cause))
            if len(ways) == 1:
                break
        return ways


def complete_readings(
    sheet: Sheet, cells: pl.Series, parse: Parser, ways: Iterable[Any], cause: str
) -> dict[Any, pl.Series]:
    """The readings that account for every cell, by way. There must be one."""
    readings = {way: parse(cells, way) for way in ways}
    check_read(sheet, cells, min(readings.values(), key=pl.Series.null_count), cause)
    return {way: own for way, own in readings.items() if own.null_count() == cells.null_count()}


def check_read(sheet: Sheet, cells: pl.Series, values: pl.Series, cause: str) -> pl.Series:
    """The `values`, if each cell that is not a gap has one."""
    if values.null_count() > cells.null_count():
        raise sheet.fault(cells, values.is_null() & cells.is_not_null(), cause)
    return values
