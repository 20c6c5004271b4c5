"""Any table as finite numbers of comparable size, for learners that add or measure features."""

import math
from collections.abc import Callable
from itertools import compress
from typing import Self

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from torchens.core.component import Component, are_below
from torchens.data.dataset import Dataset
from torchens.data.schema import Schema
from torchens.data.table import Table
from torchens.features.matrix import Matrix, as_sparse, chunk_cells, is_readable, stays_sparse
from torchens.features.summary import ODDITIES, Summary, summarise
from torchens.trees.derived import LevelMaps
from torchens.trees.levels import prepare_input

_SAME_UNITS = 10  # How far the spreads of a frame's columns may differ.


def is_ordinary(size: float) -> bool:
    """Whether a penalty near 1 means anything beside numbers of this size."""
    return 1e-6 <= size <= 1e12


class Preparation(Component):
    """Features are numbers, then flags.

    The numbers are the ordered columns and the target statistics of columns with many categories.
    A flag is 1 where a column holds one category, or a gap or an infinity that the fit saw there.
    """

    n_columns: int
    is_scaled: bool
    is_plain: bool  # Whether finite rows are their own features.

    ordered: Tensor  # (numbers,) the column that each reads, counting derived columns last
    shift: Tensor
    spread: Tensor
    stand_ins: Tensor  # (3, numbers): what replaces each of `ODDITIES`, once scaled
    flag_source: Tensor  # (flags,)
    flag_value: Tensor

    @classmethod
    def of(cls, data: Dataset, scale: bool | None, seed: int) -> tuple[Self, Table]:
        """Also the training rows, whose target statistics are out of fold. None scales if due."""
        self = cls()
        self.n_columns = data.table.n_columns
        table, used, maps = prepare_input(data, seed, by_size=False)
        for field, tensor in maps._asdict().items():
            setattr(self, f"map_{field}", tensor)
        if not stays_sparse(table):
            table = table.for_rereading()
        summary = summarise(table, data.row_weights())
        kinds = {column.kind for column in data.schema.special.values()}
        is_clean = kinds <= {"number", "boolean"} and not summary.oddities.any()
        if scale is None:
            scale = not (is_clean and _suits_as_it_is(summary, data.schema.named))
        self.is_plain, self.is_scaled = is_clean and not scale, scale
        self._choose_features(data.schema, used, summary.oddities, summary.mean)

        low, high, mean, spread, is_mostly_zero = (part[self.ordered] for part in summary[:5])
        self.shift = mean.where(~is_mostly_zero & scale, 0)  # Sparse columns stay sparse.
        self.spread = spread.where((spread > 0) & scale, 1)
        self.stand_ins = torch.stack([mean, low, high]) / self.spread - self.shift / self.spread
        return self, table

    @property
    def maps(self) -> LevelMaps:
        return LevelMaps._make(getattr(self, f"map_{field}") for field in LevelMaps._fields)

    @property
    def n_numbers(self) -> int:
        return self.ordered.shape[0]

    @property
    def width(self) -> int:
        return self.n_numbers + self.flag_source.shape[0]

    def forward(self, x: Tensor, keep_gaps: bool = False) -> Tensor:
        """Encoded rows to float64 features. The result may be `x` itself."""
        x = x.double()
        if self.is_plain:
            return self._finite(x, keep_gaps)
        if x.shape[1] == self.n_columns:
            x = self.maps.derive(x)
        numbers = self._finite(
            _columns(x, self.ordered).sub_(self.shift).div_(self.spread), keep_gaps
        )
        if self.width == self.n_numbers:
            return numbers
        cells = _columns(x, self.flag_source)
        flags = (cells == self.flag_value) | (cells.isnan() & self.flag_value.isnan())
        return torch.cat([numbers, flags.double()], 1)

    def map_rows(
        self, table: Table, function: Callable[[Tensor], Tensor], keep_gaps: bool = False
    ) -> Tensor:
        """Join what `function` returns for the features of each chunk of rows."""
        return table.map_rows(lambda _, x: function(self(x, keep_gaps)), self._cells(table))

    def matrix(self, table: Table, is_training: bool = False, keep_gaps: bool = False) -> Matrix:
        """All the features, only to be read: sparse if the table is, and maybe float32.

        Plain training rows are known to be finite, and may need no copy.
        """
        if not stays_sparse(table):
            if self.is_plain and is_training:
                return next(table.row_chunks(table.n_rows * table.n_columns))[1]
            return self.map_rows(table, torch.clone, keep_gaps)
        if (stored := as_sparse(table)) is not None and not any(table.levels):
            is_finite = self.is_plain and (is_training or np.isfinite(stored.data).all())
            return stored if is_finite else self._of_stored(stored, keep_gaps)
        chunks = table.row_chunks(16 * self._cells(table))
        return sparse.vstack(
            [sparse.csr_array(self(x, keep_gaps).numpy(force=True)) for _, x in chunks]
        )

    def names(self, schema: Schema) -> list[str]:
        columns, derived = schema.columns, self.maps.source.tolist()
        names = [column.name for column in columns]
        names += [f"{names[c]} (target {derived[:i].count(c)})" for i, c in enumerate(derived)]
        flags = [
            f"{names[c]}={columns[c].categories[int(value)] if math.isfinite(value) else value}"
            for c, value in zip(self.flag_source.tolist(), self.flag_value.tolist(), strict=True)
        ]
        return [names[column] for column in self.ordered.tolist()] + flags

    def suits(self, n_columns: int, n_outputs: int) -> bool:
        per_number = self.shift, self.spread, *self.stand_ins
        return (
            self.n_columns == n_columns
            and (not self.is_plain or self.width == self.n_numbers == n_columns)
            and [part.shape for part in per_number] == [self.ordered.shape] * 5
            and self.flag_value.shape == self.flag_source.shape
            and are_below(self.ordered, n_columns + len(self.maps.source))
            and are_below(self.flag_source, n_columns)
            and self.maps.is_sound(n_columns)
        )

    def _choose_features(
        self, schema: Schema, used: Tensor, oddities: Tensor, like: Tensor
    ) -> None:
        is_odd, is_ordered = oddities.numpy(force=True), np.ones(len(used), bool)
        is_ordered[[j for j, column in schema.special.items() if column.kind == "category"]] = False
        # A column of too many categories, or only of identifiers, has no flags.
        n_levels = {j: schema.levels[j] for j in np.flatnonzero(~is_ordered).tolist() if used[j]}
        has_flags = (is_odd.any(1) & is_ordered)[: self.n_columns]
        has_flags[[j for j, count in n_levels.items() if count]] = True
        values: list[float] = []
        sources: list[int] = []
        for index in np.flatnonzero(has_flags).tolist():
            values += [*range(n_levels.get(index, 0)), *compress(ODDITIES, is_odd[index])]
            sources += [index] * (len(values) - len(sources))
        self.ordered = torch.from_numpy(np.flatnonzero(is_ordered)).to(like.device)
        self.flag_source = like.new_tensor(sources, dtype=torch.int64)
        self.flag_value = like.new_tensor(values)

    def _of_stored(self, x: sparse.csr_array, keep_gaps: bool) -> sparse.csr_array:
        """`forward` for ordered columns, on only the stored cells and the columns that shift."""
        shift, spread, stand_ins, sources, flagged = (
            part.numpy(force=True)
            for part in (self.shift, self.spread, self.stand_ins, self.flag_source, self.flag_value)
        )
        cells, shifted = x.tocoo(), np.flatnonzero(shift)
        is_kept, (down, across) = shift[cells.col] == 0, np.indices((x.shape[0], len(shifted)))
        rows = np.r_[cells.row[is_kept], down.ravel()]
        columns = np.r_[cells.col[is_kept], shifted[across.ravel()]]
        given = np.r_[cells.data[is_kept], x[:, shifted].toarray().ravel()]
        with np.errstate(over="ignore"):
            values = (given - shift[columns]) / spread[columns]
        odd = np.flatnonzero(np.isinf(values) if keep_gaps else ~np.isfinite(values))
        values[odd] = stand_ins[_oddity(values[odd]), columns[odd]]
        numbers = sparse.csr_array((values, (rows, columns)), x.shape)

        odd = np.flatnonzero(~np.isfinite(given))
        kinds = len(ODDITIES) * columns[odd] + _oddity(given[odd])
        raised = sparse.csr_array(
            (np.ones(len(odd)), (rows[odd], kinds)), (x.shape[0], len(ODDITIES) * x.shape[1])
        )
        return sparse.hstack(
            [numbers, raised[:, len(ODDITIES) * sources + _oddity(flagged)]], "csr"
        )

    def _finite(self, x: Tensor, keep_gaps: bool) -> Tensor:
        if is_readable(x.device) and math.isfinite(x.detach().sum()):
            return x
        fill, low, high = self.stand_ins
        x = torch.where(x.isinf(), torch.where(x > 0, high, low), x)
        return x if keep_gaps else torch.where(x.isnan(), fill, x)

    def _cells(self, table: Table) -> int:
        """The size of a chunk of the table whose features fill a chunk."""
        return chunk_cells(table.device) * table.n_columns // max(self.width, table.n_columns)


def _oddity(values: np.ndarray) -> np.ndarray:
    """Each one's place among `ODDITIES`."""
    return (values < 0) + 2 * (values > 0)


def _columns(x: Tensor, indices: Tensor) -> Tensor:
    return x.gather(1, indices.expand(x.shape[0], -1))  # Several times as fast as indexing.


def _suits_as_it_is(summary: Summary, is_frame: bool) -> bool:
    size = float(torch.maximum(-summary.low, summary.high).max())
    if not (size == 0 or is_ordinary(size)):
        return False
    spreads = summary.spread[summary.spread > 0].tolist() if is_frame else []
    return not spreads or max(spreads) <= _SAME_UNITS * min(spreads)
