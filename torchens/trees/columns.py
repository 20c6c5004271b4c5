"""Columns as runs of one flat tensor, so that dense and sparse ones are sorted by the same code."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from torchens.data.table import Table, as_tensor
from torchens.trees.engines import Engine


class Columns(NamedTuple):
    """A sparse column lists its stored cells and one zero, in row `n_rows`, for all the others."""

    values: Tensor  # (entries,) float32 or float64
    starts: Tensor  # (columns + 1,) int64
    rows: Tensor | None  # (entries,) int64; None where nothing needs them
    is_sparse: bool = False

    def owners(self) -> Tensor:
        """The column of each entry."""
        return torch.repeat_interleave(self.starts.diff(), output_size=len(self.values))


def read_columns(table: Table, wanted: Tensor, max_cells: int) -> Iterator[tuple[Tensor, Columns]]:
    """Yield the columns that the host mask `wanted` picks, a few at a time, with their indices."""
    for span, block in table.column_chunks(max_cells):
        picked = wanted[span].nonzero()[:, 0]
        if len(picked) == 0:
            continue
        if len(picked) < block.shape[1]:
            block = block[:, picked.numpy()]
        if isinstance(block, Tensor):
            starts = torch.arange(len(picked) + 1, device=block.device) * table.n_rows
            yield picked + span.start, Columns(block.T.contiguous().view(-1), starts, None)
        else:
            yield picked + span.start, _sparse_columns(block, table.device)


def sort_columns(columns: Columns, engine: Engine, *, with_rows: bool) -> Columns:
    """Each column in ascending order, gaps last. A sparse column always keeps its rows."""
    values, starts, rows, _ = columns
    if rows is not None:
        order = engine.argsort(values[None])[0]
        order = order[columns.owners()[order].argsort(stable=True)]
        return Columns(values[order], starts, rows[order], is_sparse=True)
    matrix = values.view(len(starts) - 1, -1)
    if not with_rows:
        return Columns(engine.sort(matrix).view(-1), starts, None)
    order = engine.argsort(matrix)
    return Columns(matrix.gather(1, order).view(-1), starts, order.view(-1))


def ends_of_runs(columns: Columns) -> Tensor:
    """Mark the last entry with each value in sorted columns. Gaps have no value."""
    values = columns.values
    last = torch.empty_like(values, dtype=torch.bool)
    torch.ne(values[:-1], values[1:], out=last[:-1])
    return last.index_fill_(0, columns.starts[1:] - 1, True).logical_and_(values == values)


def _sparse_columns(block: sparse.csc_array, device: torch.device) -> Columns:
    n_rows, n_columns = block.shape
    values = np.insert(block.data.astype(np.float64), block.indptr[:-1], 0.0)
    rows = np.insert(block.indices.astype(np.int64), block.indptr[:-1], n_rows)
    starts = block.indptr + np.arange(n_columns + 1)
    values_, starts_, rows_ = (as_tensor(array).to(device) for array in (values, starts, rows))
    return Columns(values_, starts_, rows_, is_sparse=True)
