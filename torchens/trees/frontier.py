"""The loop that grows trees: search the open nodes, split some or all, and open their children."""

from typing import Protocol

import torch
from torch import Tensor

from torchens.trees.layout import FEATURE, GAIN, LOW
from torchens.trees.rules import draw

_ORDER_CELLS = 1 << 12
_ORDER_STREAM = -1  # Trees have the streams from 0.


class Splitter(Protocol):
    """An engine's two steps, on a frontier that has a row for each open node."""

    def best_splits(self, frontier: Tensor, may_split: bool) -> Tensor:
        """Find each open node's best split."""

    def open_children(self, frontier: Tensor, found: Tensor) -> Tensor:
        """Record these nodes and leaves, send the rows down, and return the new open nodes."""


def grow_frontier(
    splitter: Splitter, frontier: Tensor, max_depth: int | None = None, max_leaves: int = 0
) -> int:
    """Grow level by level, or one tree best first to `max_leaves`. Returns the steps taken."""
    steps, depth, waiting = 0, 0, None
    while True:
        is_full = steps == max_leaves - 1
        found = splitter.best_splits(frontier, may_split=not is_full and depth != max_depth)
        if max_leaves:
            known = frontier, found, found.new_full((len(found),), depth)
            frontier, found, depths = (
                known if waiting is None else map(torch.cat, zip(waiting, known, strict=True))
            )
            if is_full:
                found[found[:, FEATURE] >= 0, : LOW + 1] = -1
            waits = found[:, FEATURE] >= 0
            best = torch.where(
                waits, found[:, GAIN].clamp(min=0), -1
            ).argmax()  # Bits order as gains.
            waits[best], depth = False, int(depths[best])
            waiting = frontier[waits], found[waits], depths[waits]
            frontier, found = frontier[~waits], found[~waits]
        frontier = splitter.open_children(frontier, found)
        if len(frontier) == 0:
            return steps
        steps, depth = steps + 1, depth + 1


def feature_orders(seed: int, n_features: int, device: torch.device) -> Tensor:
    """Shuffles of the features. A node draws its features by reading one, from a random place."""
    n_orders = max(16, _ORDER_CELLS // n_features)
    cells = torch.arange(n_orders * n_features, device=device).view(n_orders, -1)
    return draw(draw(seed, _ORDER_STREAM), cells).argsort(1).int()
