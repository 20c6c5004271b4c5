"""The loop that grows trees: search the open nodes, split some or all, and open their children."""

import heapq
from itertools import count
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from torchens.data.table import CPU
from torchens.trees.layout import FEATURE, GAIN, LOW
from torchens.trees.rules import draw

_ORDER_CELLS, _MOST_ORDER_CELLS = 1 << 12, 1 << 20
_ORDER_STREAM = -1  # Trees have the streams from 0.


class Splitter(Protocol):
    """An engine's two steps, on a frontier that has a row for each open node."""

    def best_splits(self, frontier: Tensor, may_split: bool) -> Tensor:
        """Find each open node's best split."""

    def open_children(self, frontier: Tensor, found: Tensor, n_splits: int | None = None) -> Tensor:
        """Record these nodes and leaves, send the rows down, and return the new open nodes.

        `n_splits` spares a device the wait to count them.
        """


def grow_frontier(
    splitter: Splitter, frontier: Tensor, max_depth: int | None = None, max_leaves: int = 0
) -> int:
    """Grow level by level, or one tree best first to `max_leaves`. Returns the depth."""
    if max_leaves:
        return _grow_best_first(splitter, frontier, max_depth, max_leaves)
    for depth in count():
        frontier = splitter.open_children(
            frontier, splitter.best_splits(frontier, depth != max_depth)
        )
        if len(frontier) == 0:
            break
    return depth


def _grow_best_first(
    splitter: Splitter, frontier: Tensor, max_depth: int | None, max_leaves: int
) -> int:
    waiting: list[tuple[int, int, int, Tensor, Tensor]] = []  # The greatest gain, then the oldest.
    ages, depth = count(), 0
    for step in range(max_leaves):
        is_full = step == max_leaves - 1
        found = splitter.best_splits(frontier, may_split=not is_full and depth != max_depth)
        for test, *node in zip(found.tolist(), frontier.split(1), found.split(1), strict=True):
            rank = 1 if test[FEATURE] < 0 else -max(test[GAIN], 0)  # Bits order as gains do.
            heapq.heappush(waiting, (rank, next(ages), depth, node[0], node[1]))
        if is_full or waiting[0][0] > 0:
            break
        _, _, depth, *best = heapq.heappop(waiting)
        frontier, depth = splitter.open_children(best[0], best[1], n_splits=1), depth + 1
    frontier, found = (torch.cat([node[part] for node in waiting]) for part in (3, 4))  # type: ignore[misc]
    found[:, : LOW + 1].masked_fill_(found[:, :1] >= 0, -1)
    splitter.open_children(frontier, found, n_splits=0)
    return max(node[2] for node in waiting)


def feature_orders(seed: int, n_features: int, device: torch.device) -> Tensor:
    """Shuffles of the features. A node draws its features by reading one, from a random place."""
    n_orders = max(1, min(16, _MOST_ORDER_CELLS // n_features), _ORDER_CELLS // n_features)
    cells = torch.arange(n_orders * n_features, device=CPU).view(n_orders, -1)
    keys = draw(draw(seed, _ORDER_STREAM), cells) << 31 | cells[0]  # Equal draws keep their order.
    ordered = torch.from_numpy(np.sort(keys.numpy()))  # NumPy's is many times torch's speed.
    return (ordered & (1 << 31) - 1).int().to(device)
