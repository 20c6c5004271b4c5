"""Noticing a row of totals below a table, which would pass for one huge example."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable

import polars as pl

from torchens.cli.sheet import Sheet

_WORD = re.compile(r"(?i)(grand )?(totals?|sum)\b")
_LEAST_TERMS, _LEAST_TERMS_IF_NAMED = 5, 2  # Fewer add up to the next value by chance.
_ROUNDING = 1e-3  # Of the cells, which a spreadsheet adds up before it rounds them.


class Totals:
    """Follows a table's batches, in order."""

    def __init__(self) -> None:
        self._sums, self._n_terms = defaultdict[str, float](float), defaultdict[str, int](int)
        self._last: dict[str, float] = {}
        self._sheet: Sheet | None = None

    def add(self, sheet: Sheet, features: Iterable[pl.Series], target: pl.Series) -> None:
        if sheet.is_parquet:
            return
        numbers = [own.cast(pl.Float64) for own in (*features, target) if own.dtype.is_numeric()]
        for cells in numbers:
            self._sums[cells.name] += float(cells.sum())
            self._n_terms[cells.name] += int((cells != 0).sum())
        self._last = {cells.name: cells[-1] for cells in numbers if cells[-1]}
        self._sheet = None if target[-1] is None else sheet  # A row without a label is left out.

    def refuse(self) -> None:
        """If the last row holds sums: in most columns, or in any if it says "Total"."""
        if self._sheet is None:
            return
        is_named = any(_WORD.match(str(cell)) for cell in self._sheet.cells.row(-1))
        summed = [
            name
            for name, last in self._last.items()
            if self._n_terms[name] > (_LEAST_TERMS_IF_NAMED if is_named else _LEAST_TERMS)
            and math.isfinite(last)
            and math.isclose(last, self._sums[name] - last, rel_tol=_ROUNDING)
        ]
        if 2 * len(summed) > (0 if is_named else len(self._last)):
            raise ValueError(
                f"{self._sheet.place(-1)} looks like a row of totals, as "
                f"its {summed[0]!r} is the sum of those above. Delete it or, if it is an example, "
                "move it up."
            )
