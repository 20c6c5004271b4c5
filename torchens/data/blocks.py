"""Laying a source's untouched and encoded columns side by side as a `Table`."""

from typing import Any

import numpy as np
from torch import Tensor

from torchens.data.sources import Source
from torchens.data.table import Block, Table, as_tensor

# Each block costs microseconds whenever a table is read: more than a copy of a short column.
_MANY_BLOCKS, _SHORT_COLUMN = 256, 4096
_NOT_IN_TORCH = {np.longdouble: np.float64, np.ulonglong: np.uint64}


def build_table(
    source: Source, matrix: Any, encoded: dict[int, np.ndarray], levels: tuple[int, ...]
) -> Table:
    """The `encoded` columns, in rising order, between views of the other columns of `matrix`."""
    if not encoded:
        return Table((_as_block(matrix),), levels, source.device)
    parts, start = [], 0
    for index, values in encoded.items():
        if start < index:
            parts.append(matrix[:, start:index])
        parts.append(values[:, None])
        start = index + 1
    if start < len(levels):
        parts.append(matrix[:, start:])
    crowded = len(parts) > _MANY_BLOCKS and source.n_rows < _SHORT_COLUMN
    if crowded and all(isinstance(part, np.ndarray) for part in parts):
        parts = [np.concatenate([part.T for part in parts]).T]
    return Table(tuple(map(_as_block, parts)), levels, source.device)


def _as_block(part: Any) -> Block:
    if isinstance(part, Tensor):
        return part
    if substitute := _NOT_IN_TORCH.get(part.dtype.type):
        part = part.astype(substitute)
    return as_tensor(part) if isinstance(part, np.ndarray) else part
