"""Prediction with many small trees of values, as boosting makes.

Every node is tested for a whole block of rows in a few vector instructions, last node first, and
passes up the leaves that the rows would reach from it. That beats following each row's own path.
"""

from typing import Any

import numpy as np

from torchens.trees.engines.numba.instructions import choose, pick_64
from torchens.trees.engines.numba.jit import Array, i64, inlined, kernel, u
from torchens.trees.engines.numba.walk import subset_side
from torchens.trees.layout import GAPS_RIGHT, SUBSET

_ROWS = 128
_MAX_NODES = 127  # So that a byte can name any leaf or node.
_NODES_PER_COLUMN = 4  # With fewer, turning the rows into columns costs more than it saves.


def is_suited(trees: Any, x: Array) -> bool:
    if trees.n_classes or len(x) < _ROWS // 4:
        return False
    n_nodes, n_values = np.diff(trees.node_starts), np.diff(trees.value_starts)
    is_small = n_nodes.max() <= _MAX_NODES and n_values.max() <= _MAX_NODES + 1
    return is_small and n_nodes.sum() >= _NODES_PER_COLUMN * x.shape[1]


def new_scratch(x: Array, n_outputs: int) -> tuple[Array, ...]:
    reached = np.arange(256, dtype=np.uint8).repeat(_ROWS)  # A row for each leaf, then each node.
    columns = np.zeros((x.shape[1], _ROWS + 16), x.dtype)  # Padded, so they do not alias in cache.
    return reached, columns, np.empty(x.shape[1], np.int64), np.empty((n_outputs, _ROWS))


@kernel
def add_trees(trees: Any, x: Array, weights: Array, scratch: Any, sums: Array) -> None:
    reached, columns, has_gaps, block_sums = scratch
    width = trees.values.shape[1]
    for first in range(0, len(x), _ROWS):
        block = x[first : first + _ROWS]
        for feature in range(len(columns)):
            found = False
            for row in range(len(block)):
                columns[feature, row] = value = block[row, feature]
                found |= value != value
            has_gaps[feature] = found
        block_sums[:] = 0.0
        for tree in range(len(trees.node_starts) - 1):
            _sweep(trees, tree, columns, has_gaps, reached)
            leaves, weight = reached[(_MAX_NODES + 1) * _ROWS :], weights[tree // trees.n_groups]
            values = trees.values[trees.value_starts[tree] :]
            for k in range(width):
                into = block_sums[tree % trees.n_groups * width + k]
                for row in range(_ROWS):
                    into[row] += weight * values.flat[u(leaves[row] * width + k)]
        for row in range(len(block)):
            for k in range(len(block_sums)):
                sums[first + row, k] = block_sums[k, row]


@inlined
def _sweep(trees: Any, tree: int, columns: Array, has_gaps: Array, reached: Array) -> None:
    root = trees.node_starts[tree]
    for own in range(trees.node_starts[tree + 1] - root - 1, -1, -1):
        node, into = u(root + own), (_MAX_NODES + 1 + own) * _ROWS
        left, right = _place(trees.links[node, 0]), _place(trees.links[node, 1])
        feature = i64(trees.feature[node])
        flags = trees.flags[node]
        threshold = trees.threshold[node]
        at, limit = feature * columns.shape[1], _rounded_down(threshold, columns)
        if flags & SUBSET:
            for row in range(_ROWS):
                side = subset_side(np.float64(columns.flat[u(at + row)]), threshold, i64(flags))
                reached[u(into + row)] = choose(
                    side > 0, reached[u(right + row)], reached[u(left + row)]
                )
        elif has_gaps[u(feature)] & flags & GAPS_RIGHT:
            for i in range(0, _ROWS, 64):
                pick_64(reached, into + i, left + i, right + i, columns, at + i, limit, True)
        else:
            for i in range(0, _ROWS, 64):
                pick_64(reached, into + i, left + i, right + i, columns, at + i, limit, False)


@inlined
def _place(link: int) -> int:
    return choose(link < 0, ~i64(link), _MAX_NODES + 1 + i64(link)) * _ROWS


@inlined
def _rounded_down(threshold: float, columns: Array) -> Any:
    """A float32 is above the result exactly when it is above the threshold."""
    if columns.dtype.type(0.1) == 0.1:
        return threshold
    nearest = np.float32(threshold)
    bits = i64(np.float32(nearest).view(np.int32))
    return np.int32(bits - (nearest > threshold) * ((bits >> 31) | 1)).view(np.float32)
