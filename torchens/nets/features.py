"""The rows of a table as a network's input."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from torchens import ranks
from torchens.core.component import Component
from torchens.data.batches import Batch, map_tensors, spaced_rows, tensors_of
from torchens.data.column import Column
from torchens.data.dataset import Dataset
from torchens.data.memory import free_bytes
from torchens.data.samples import Arrays, Samples
from torchens.data.table import CPU, LazyBlock, Table, as_sparse_tensor
from torchens.features.matrix import chunk_cells, is_readable, ranked_rows, stays_sparse
from torchens.features.preparation import Preparation
from torchens.features.summary import summarise
from torchens.trees.engines import engine_for

# As they are; as whole numbers; one finite number a column; with flags too; and robustly scaled.
type Kind = Literal["raw", "ids", "columns", "all", "robust"]

_MOST_CELLS = 1 << 28  # Beyond this, features are made a batch at a time.
_CHUNK_CELLS = 1 << 20
_QUANTILE_ROWS = 20_000
_CLIP = 3
_LEAST_SPARSE_NUMBERS = 1024
_LEAST_SIZE, _MOST_SIZE, _MOST_RATIO = 0.1, 20, 30


class Features(Component):
    kind: Kind
    width: int
    preparation: Preparation
    median: Tensor
    range: Tensor

    @classmethod
    def plain(cls, kind: Kind, n_columns: int) -> Self:
        features = cls()
        features.kind, features.width = kind, n_columns
        return features

    @classmethod
    def of(cls, data: Dataset, kind: Kind, scale: bool | None, seed: int) -> tuple[Self, Table]:
        """Also the table to train on, whose target statistics are out of fold."""
        features = cls.plain(kind, data.table.n_columns)
        if kind in ("raw", "ids"):
            return features, data.table
        if kind == "columns":
            numbers = tuple(Column(column.name, "number") for column in data.schema.columns)
            table = replace(data.table, levels=(0,) * len(numbers))
            data = replace(data, table=table, schema=replace(data.schema, columns=numbers))
        features.preparation, table = Preparation.of(data, scale, seed)
        if kind != "columns":
            features.width = features.preparation.width
        if kind == "robust":
            features._measure(table)
        return features, table

    def forward(self, x: Tensor) -> Tensor:
        if self.kind in ("raw", "ids"):
            return x.long() if self.kind == "ids" else x
        x = self.preparation(x)[:, : self.width]
        return _squashed((x - self.median) / self.range) if self.kind == "robust" else x

    def stay_sparse(self, table: Table) -> bool:
        """Whether `samples` gives sparse batches, which only our own network is sure to take."""
        is_wide = self.kind == "robust" and self.preparation.n_numbers >= _LEAST_SPARSE_NUMBERS
        return is_wide and is_readable(table.device) and stays_sparse(table)

    def in_precision(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """A few rows at a time, so that the steps in float64 stay in cache."""
        if self.kind == "ids" or torch.compiler.is_compiling():
            return self(x)
        step = max(1, chunk_cells(x.device) // max(self.width, x.shape[1]))
        if len(x) <= step:
            return self(x).to(dtype, copy=True)
        return torch.cat([self(rows).to(dtype) for rows in x.split(step)])

    def samples(self, table: Table, dtype: torch.dtype) -> Samples:
        """To be read again and again, so on the table's device if they fit there."""
        if not table.n_columns:
            return _near(table.source, table.device)
        if self.stay_sparse(table):
            return Samples(_SparseRows(self._of_sparse(table)), table.n_rows)
        if table.n_rows * self.width > _MOST_CELLS:
            blocks = tuple(
                b if isinstance(b, Tensor | LazyBlock) else b.tocsr() for b in table.blocks
            )
            return Samples(_MadeInBatches(self, replace(table, blocks=blocks)), table.n_rows)

        def make(_: slice, x: Tensor) -> Tensor:
            return self.in_precision(x, dtype)

        cells = _CHUNK_CELLS * table.n_columns // max(1, self.width)
        return Samples(Arrays(table.map_rows(make, cells)), table.n_rows)

    def _measure(self, table: Table) -> None:
        most = min(_QUANTILE_ROWS, max(100, 16 * _CHUNK_CELLS // max(1, self.width)))
        rows = spaced_rows(table.n_rows, 1 + (most - 1) * table.n_rows // ranks.total(table.n_rows))
        least, low, median, high, top = self._quartiles(table.take(rows))
        spread = (high - low).where(high > low, (top - least) / 2)
        is_number = torch.arange(self.width, device=table.device) < self.preparation.n_numbers
        self.median, self.range = median * is_number, spread.where(is_number & (spread > 0), 1)

    def _quartiles(self, table: Table) -> Tensor:
        """Of each prepared feature, with its two extremes."""

        def places(n_rows: int) -> list[int]:
            return [round(share * (n_rows - 1)) for share in (0, 0.25, 0.5, 0.75, 1)]

        if self.stay_sparse(table) and not ranks.shares_rows():
            return ranked_rows(self.preparation.matrix(table), places(table.n_rows))
        engine = engine_for(table.device)
        x = ranks.joined(self.preparation.map_rows(table, torch.clone))
        return engine.sort(engine.transpose(x)).T[places(len(x))]

    def _of_sparse(self, table: Table) -> sparse.csr_array:
        """`forward`, on only the stored cells and the columns whose median is not zero."""
        ones = sparse.csr_array(np.ones((table.n_rows, 1)))
        x = self.preparation.matrix(table) - ones @ sparse.csr_array(self.median.numpy()[None])
        x.sort_indices()
        x.data = _squashed(torch.from_numpy(x.data / self.range.numpy()[x.indices])).numpy()
        return x


def _squashed(scaled: Tensor) -> Tensor:
    """Outliers are squashed smoothly, so that their order is kept. Flags hardly change."""
    scaled = scaled.clamp(-1e6, 1e6)
    return scaled * (1 + (scaled / _CLIP).square()).rsqrt()


def needs_scaling(data: Dataset) -> bool:
    """Whether a new network would learn badly from these columns as they are."""
    summary = summarise(data.table, data.row_weights())
    size, ranges = (
        float(torch.maximum(-summary.low, summary.high).max()),
        summary.high - summary.low,
    )
    is_uneven = bool(((ranges > 0) & (ranges < size / _MOST_RATIO)).any())
    return is_uneven or not _LEAST_SIZE <= size <= _MOST_SIZE


def holds_whole_numbers(table: Table) -> bool:
    return all(isinstance(b, Tensor) and not b.is_floating_point() for b in table.blocks)


@dataclass(frozen=True, eq=False)
class _MadeInBatches:
    features: Features
    table: Table

    def batches(self, rows: Sequence[Tensor]) -> Iterator[Batch]:
        return (self.features(self.table.take(part).dense()) for part in rows)


@dataclass(frozen=True, eq=False)
class _SparseRows:
    whole: sparse.csr_array

    def batches(self, rows: Sequence[Tensor]) -> Iterator[Batch]:
        return (as_sparse_tensor(self.whole[part.numpy()]) for part in rows)


def _near(samples: Samples, device: torch.device) -> Samples:
    if device == CPU or not isinstance(samples.store, Arrays):
        return samples
    whole = samples.store.whole
    if sum(part.nbytes for part in tensors_of(whole)) > free_bytes(device) // 8:
        return samples
    return replace(samples, store=Arrays(map_tensors(lambda part: part.to(device), whole)))
