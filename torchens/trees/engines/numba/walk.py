"""Prediction. Many walks advance a step at a time, so their cache misses overlap and no branch
depends on the data. A lane is one row in one tree; finished lanes drop out of the list.
"""

from typing import Any

import numpy as np

from torchens.trees.engines.numba.jit import Array, choose, inlined, kernel, u
from torchens.trees.layout import GAPS_RIGHT, MAX_SUBSET_LEVELS, SUBSET

_MAX_LANES = 4096
_CELL, _NODE, _ROOT, _LANE, _EXIT = range(5)


def new_lanes(rows: slice, n_trees: int) -> Array:
    return np.empty((min(_MAX_LANES, (rows.stop - rows.start) * n_trees), _EXIT + 1), np.int64)


@kernel
def find_leaves(trees: Any, x: Array, start: int, stop: int, lanes: Array, leaves: Array) -> None:
    for first in range(start, stop, len(lanes)):
        n_rows = min(len(lanes), stop - first)
        group = len(lanes) // n_rows
        for low in range(0, len(leaves), group):
            high = min(low + group, len(leaves))
            _walk(trees, x, first, n_rows, low, high, leaves[:0], lanes)
            for tree in range(low, high):
                for i in range(n_rows):
                    link = lanes[u((tree - low) * n_rows + i), _EXIT]
                    leaves[u(tree), u(first + i)] = link - 2 * trees.node_starts[u(tree)]


@kernel
def add_trees(
    trees: Any,
    x: Array,
    start: int,
    stop: int,
    weights: Array,
    vote: bool,
    skip: Array,
    lanes: Array,
    sums: Array,
) -> None:
    """Each row adds its trees in their order, so its sum does not depend on its batch."""
    n_rows = min(len(lanes), stop - start)
    group = len(lanes) // n_rows
    for low in range(0, len(weights), group):
        high = min(low + group, len(weights))
        for first in range(start, stop, n_rows):
            size = min(n_rows, stop - first)
            _walk(trees, x, first, size, low, high, skip, lanes)
            for tree in range(low, high):
                for i in range(size):
                    if len(skip) == 0 or skip[u(tree), u(first + i)] == 0:
                        link = lanes[u((tree - low) * size + i), _EXIT]
                        _add_leaf(trees, tree, link, weights[u(tree)], vote, sums, u(first + i))


@inlined
def _add_leaf(
    trees: Any, tree: int, link: int, weight: float, vote: bool, sums: Array, row: int
) -> None:
    code = ~np.int64(trees.links.flat[u(link)])
    if code < trees.n_classes:
        sums[row, u(code)] += weight
        return
    leaf = u(trees.value_starts[u(tree)] + code - trees.n_classes)
    if vote:
        best = 0
        for k in range(1, sums.shape[1]):
            best = choose(trees.values[leaf, k] > trees.values[leaf, u(best)], k, best)
        sums[row, u(best)] += weight
    else:
        for k in range(sums.shape[1]):
            sums[row, k] += weight * trees.values[leaf, k]


@inlined
def _walk(
    trees: Any, x: Array, first: int, n_rows: int, low: int, high: int, skip: Array, lanes: Array
) -> None:
    """Write the link by which row first + i leaves a tree to lane (tree - low) * n_rows + i."""
    size = 0
    for tree in range(low, high):
        root = trees.node_starts[u(tree)]
        for i in range(n_rows):
            lanes[u(size), _CELL], lanes[u(size), _LANE] = (
                (first + i) * x.shape[1],
                (tree - low) * n_rows + i,
            )
            lanes[u(size), _NODE] = lanes[u(size), _ROOT] = root
            size += len(skip) == 0 or skip[u(tree), u(first + i)] == 0
    while size:
        kept = 0
        for i in range(size):
            cell, node = lanes[i, _CELL], lanes[i, _NODE]
            root, lane = lanes[i, _ROOT], lanes[i, _LANE]
            value = np.float64(x.flat[u(cell + trees.feature[u(node)])])
            link = 2 * node + _goes_right(value, trees.threshold[u(node)], trees.flags[u(node)])
            child = trees.links.flat[u(link)]
            lanes[u(lane), _EXIT] = link
            lanes[u(kept), _CELL], lanes[u(kept), _NODE] = cell, root + child
            lanes[u(kept), _ROOT], lanes[u(kept), _LANE] = root, lane
            kept += child >= 0
        size = kept


@inlined
def _goes_right(value: float, threshold: float, flags: int) -> int:
    is_subset = (flags & SUBSET) != 0
    is_level = is_subset & (value >= 0) & (value < MAX_SUBSET_LEVELS)
    bit = np.int64(choose(is_level, threshold, 0.0)) >> np.int64(choose(is_level, value, 0.0))
    by_value = choose(is_subset, bit & 1, np.int64(value > threshold))
    is_gap = (value != value) | (is_subset & ~is_level)
    return choose(is_gap, np.int64(flags & GAPS_RIGHT), by_value)
