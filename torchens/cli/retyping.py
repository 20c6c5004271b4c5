"""A stored table whose columns are converted as they are read."""

from collections.abc import Callable, Sequence
from typing import Any

import polars as pl

from torchens.data.stored import Store


class Retyped(Store):
    def __init__(self, store: Store, retype: Callable[[pl.DataFrame, int], pl.DataFrame]) -> None:
        """`retype` takes some cells, and the number of rows above them."""
        self._store, self._retype = store, retype
        self.shape, self.names = store.shape, store.names

    def read(self, start: int, stop: int, columns: Sequence[int]) -> pl.DataFrame:
        return self._retype(self._store.read(start, stop, columns), start)

    def join(self, batches: list[Any]) -> pl.DataFrame:
        return self._store.join(batches)


def conversion(before: pl.Series, after: pl.Series) -> Callable[[pl.Series], pl.Series]:
    """What makes one of the other, cell by cell, and holds neither."""
    dtype = after.dtype
    if before.equals(after) or (dtype.is_float() and before.dtype.is_numeric()):
        return lambda cells: cells.cast(dtype)
    firsts = before.arg_unique()
    old, new = before.gather(firsts), after.gather(firsts)
    return lambda cells: cells.replace_strict(old, new, return_dtype=dtype)
