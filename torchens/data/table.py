"""Encoded features, held as blocks of columns so that no float copy of a table is needed."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from torchens.data.memory import free_bytes

type Block = Tensor | sparse.csr_array | sparse.csc_array | LazyBlock

CPU = torch.device("cpu")
_REREAD_CELLS = 1 << 23
_FITS_FLOAT32 = {
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.uint16),
    *(torch.float16, torch.bfloat16, torch.float32),
}


class LazyBlock(ABC):
    """Dense columns that are on disk until they are read."""

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]: ...

    @property
    @abstractmethod
    def batch_shape(self) -> tuple[int, int]:
        """How many rows of all columns are best read at once, and how many columns of all rows."""

    @abstractmethod
    def __getitem__(self, index: Any) -> Block:
        """Some rows, or as `[:, columns]` some columns."""

    @abstractmethod
    def read(self, by_column: bool = False) -> Tensor:
        """The cells as floats, in either layout."""


@dataclass(frozen=True, eq=False)
class Table:
    """Blocks of shape (rows, some columns), side by side, each in its own dtype and layout.

    NaN is a gap. A category is its code, from 0. Blocks may share the caller's memory and are
    never written to. They stay where they came from; pieces move to `device` as they are read.
    """

    blocks: tuple[Block, ...]
    levels: tuple[int, ...]  # For each column, its number of categories; 0 if it is ordered.
    device: torch.device = CPU
    source: Any = None  # These rows of the caller's own X, for members from other libraries.
    keeps_gradients: bool = False  # Whether networks are called as layers, and not to predict.

    @property
    def n_rows(self) -> int:
        return int(self.blocks[0].shape[0])

    @property
    def n_columns(self) -> int:
        return len(self.levels)

    @property
    def is_stored(self) -> bool:
        """Whether it is on disk, being perhaps too large for memory."""
        return isinstance(self.blocks[0], LazyBlock)

    def sparse_columns(self) -> Tensor:
        """A mask on the host."""
        kinds = torch.tensor([sparse.issparse(block) for block in self.blocks], device=CPU)
        return kinds.repeat_interleave(torch.tensor([b.shape[1] for b in self.blocks], device=CPU))

    def to(self, device: torch.device) -> "Table":
        return self if device == self.device else replace(self, device=device)

    def detached(self) -> "Table":
        if not self.keeps_gradients:
            return self
        blocks = tuple(b.detach() if isinstance(b, Tensor) else b for b in self.blocks)
        return replace(self, blocks=blocks, keeps_gradients=False)

    def with_columns(self, columns: Tensor) -> "Table":
        """This table with ordered `columns` added on the right."""
        return Table((*self.blocks, columns), self.levels + (0,) * columns.shape[1], self.device)

    def take(self, rows: Tensor) -> "Table":
        blocks = tuple(
            block[rows.to(block.device)] if isinstance(block, Tensor) else block[rows.cpu().numpy()]
            for block in self.blocks
        )
        return Table(blocks, self.levels, self.device)

    def column(self, index: int) -> Tensor:
        """One column as float64."""
        for block in self.blocks:
            if index < block.shape[1]:
                return _dense(block[:, index : index + 1])[:, 0].to(self.device, torch.float64)
            index -= block.shape[1]
        raise IndexError("There is no such column.")

    def row_chunks(self, max_cells: int) -> Iterator[tuple[slice, Tensor]]:
        """Yield rows as contiguous matrices: float32 if that loses nothing, else float64.

        A matrix may be overwritten when the next is asked for.
        """
        n_rows, step = self.n_rows, max(1, max_cells // max(1, self.n_columns))
        if isinstance(first := self.blocks[0], LazyBlock):
            size = step * max(1, first.batch_shape[0] // step)
            for start in range(0, n_rows, size):
                batch = tuple(_dense(block[start : start + size]) for block in self.blocks)
                for rows, x in Table(batch, self.levels, self.device).row_chunks(max_cells):
                    yield slice(start + rows.start, start + rows.stop), x
            return
        if len(self.blocks) == 1 and not isinstance(first, Tensor):
            for rows, x in _spread_rows(first.tocsr(), step):
                yield rows, x.to(self.device)
            return
        blocks = [b if isinstance(b, Tensor | LazyBlock) else b.tocsr() for b in self.blocks]
        for start in range(0, n_rows, step):
            rows = slice(start, min(start + step, n_rows))
            parts = [_dense(block if step >= n_rows else block[rows]) for block in blocks]
            dtype = exact_float(*parts)
            parts = [part.to(self.device, dtype) for part in parts]
            yield rows, (parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)).contiguous()

    def for_rereading(self) -> "Table":
        """The same table as one matrix on its device, if that is small, to be read many times."""
        most = _REREAD_CELLS if self.device == CPU else free_bytes(self.device) // 128
        if not 0 < self.n_rows * self.n_columns <= most:
            return self
        return replace(self, blocks=(next(self.row_chunks(most))[1],))

    def map_rows(self, function: Callable[[slice, Tensor], Tensor], max_cells: int) -> Tensor:
        """Join what `function` returns for each of the row chunks."""
        if torch.compiler.is_compiling():  # Chunks would fix the batch size.
            return function(slice(None), self.dense())
        result = None
        for rows, x in self.row_chunks(max_cells):
            part = function(rows, x)
            if len(part) == self.n_rows:
                return part
            result = part.new_empty(self.n_rows, *part.shape[1:]) if result is None else result
            result[rows] = part
        return function(slice(0, 0), self.dense()) if result is None else result

    def column_chunks(
        self, max_cells: int, max_stored: int
    ) -> Iterator[tuple[slice, Tensor | sparse.csc_array]]:
        """Yield runs of columns, dense ones as (rows, columns) floats and sparse ones as CSC."""
        first = 0
        for block in self.blocks:
            width = block.shape[1]
            if isinstance(block, Tensor | LazyBlock):
                least = block.batch_shape[1] if isinstance(block, LazyBlock) else 1
                step = max(least, max_cells // self.n_rows)
                for start in range(0, width, step):
                    part = _dense(block[:, start : start + step], by_column=True)
                    columns = slice(first + start, first + start + part.shape[1])
                    yield columns, part.to(self.device, exact_float(part))
                    del part  # Before the next is read.
            else:
                block, step = block.tocsc(), max(1, max_stored * width // (block.nnz + width))
                for start in range(0, width, step):
                    stop = min(start + step, width)
                    yield slice(first + start, first + stop), block[:, start:stop]
            first += width

    def dense(self) -> Tensor:
        """The whole table as one float64 matrix."""
        return torch.cat([_dense(b).to(self.device, torch.float64) for b in self.blocks], dim=1)


def exact_float(*tensors: Tensor) -> torch.dtype:
    """The narrower of float32 and float64 that holds all of these tensors' values."""
    return torch.float32 if all(t.dtype in _FITS_FLOAT32 for t in tensors) else torch.float64


def as_tensor(array: np.ndarray[Any, Any]) -> Tensor:
    """A tensor that is only to be read, on the array's memory where torch can address it."""
    if not (array.dtype.isnative and array.flags.aligned) or any(
        stride < 0 or stride % array.itemsize for stride in array.strides
    ):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    # Unlike from_numpy, DLPack takes read-only arrays without a warning.
    return torch.from_numpy(array) if array.flags.writeable else from_dlpack(array)


def as_sparse_tensor(matrix: sparse.csr_array) -> Tensor:
    """On the host, for a matrix whose indices are sorted and distinct."""
    cells = matrix.tocoo()
    places, values = map(torch.from_numpy, (np.array(cells.coords, np.int64), cells.data))
    return torch.sparse_coo_tensor(
        places, values, matrix.shape, device=CPU, is_coalesced=True, check_invariants=False
    )


def _spread_rows(block: sparse.csr_array, step: int) -> Iterator[tuple[slice, Tensor]]:
    """One buffer serves every chunk, since clearing the stored cells is far less than all."""
    n_rows, width = block.shape
    buffer = np.zeros((min(step, n_rows), width), np.promote_types(block.dtype, np.float32))
    for start in range(0, n_rows, step):
        starts = block.indptr[start : start + step + 1]
        stored, size = slice(starts[0], starts[-1]), len(starts) - 1
        cells = np.repeat(np.arange(size) * width, np.diff(starts)) + block.indices[stored]
        buffer.put(cells, block.data[stored])
        yield slice(start, start + size), torch.from_numpy(buffer[:size])
        buffer.put(cells, 0)


def _dense(block: Block, by_column: bool = False) -> Tensor:
    if isinstance(block, LazyBlock):
        return block.read(by_column)
    return block if isinstance(block, Tensor) else torch.from_numpy(block.toarray())
