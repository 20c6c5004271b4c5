"""Encoded rows as the caller's own again, for a foreign member that knows categories by value."""

from typing import Any, NamedTuple, Self

import numpy as np
from narwhals.dependencies import is_pandas_dataframe
from torch import Tensor

from torchens.data.column import Column
from torchens.data.dataset import Dataset
from torchens.data.table import Table


class Decoding(NamedTuple):
    columns: tuple[Column, ...]
    empty: Any  # A pandas frame with the labels and dtypes that fit saw. None for other tables.

    @classmethod
    def of(cls, data: Dataset) -> Self | None:
        """None if the member was shown nothing that encoding turns into codes."""
        rows = data.table.source
        if rows is None or not any(data.table.levels):
            return None
        return cls(
            tuple(data.schema.columns), rows[:0].copy() if is_pandas_dataframe(rows) else None
        )

    def is_needed(self, table: Table) -> bool:
        rows = table.source
        return rows is None or (self.empty is not None and isinstance(rows, Tensor))

    def __call__(self, table: Table) -> Any:
        if self.empty is None or any(column.kind == "date" for column in self.columns):
            raise TypeError(
                "It knows categories by value, and not by code. Predict from the table itself."
            )
        x = table.dense().numpy(force=True)
        frame = type(self.empty)(x, columns=self.empty.columns)
        for column, codes, (label, own) in zip(self.columns, x.T, self.empty.items(), strict=True):
            if size := len(column.categories):
                places = np.where((codes >= 0) & (codes < size), codes, size).astype(int)
                frame[label] = np.array([*column.categories, None], object)[places]
                frame[label] = frame[label].astype(own.dtype)
        return frame
