"""Exact stumps: columns are sorted once, then each weight vector costs one pass along them."""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from torchens.core import threads
from torchens.data.dataset import Dataset
from torchens.data.table import CPU
from torchens.trees import rules
from torchens.trees.binning import midpoint
from torchens.trees.columns import Columns, ends_of_runs, read_columns, sort_columns
from torchens.trees.engines.tensor.walk import goes_right
from torchens.trees.layout import GAPS_RIGHT, MAX_SUBSET_LEVELS, SUBSET, SortedRows, Trees
from torchens.trees.quantise import scaled_weights
from torchens.trees.trainer import TreeTrainer

_BITS = 60
_SLACK = 1 << (_BITS - 42)  # Errors this close differ only by rounding, so they count as a tie.


class _Stumps(NamedTuple):
    """A candidate for each weight vector."""

    feature: Tensor  # (batch,)
    threshold: Tensor  # (batch,)
    flags: Tensor  # (batch,)
    sides: Tensor  # (batch, 2, classes): class weights on the left and the right


class StumpSearch(TreeTrainer):
    def __init__(self, data: Dataset, seed: int) -> None:
        super().__init__(data, seed)
        table, device = self.table, self.table.device
        has_levels = torch.tensor(table.levels, device=CPU) > 0
        self.column = lru_cache(1)(table.column)  # The winner is read again for its predictions.
        self.labels = data.target

        self.ordered = (self.used & ~has_levels).nonzero()[:, 0].to(device)
        if len(self.ordered):
            chunks = read_columns(table, self.used & ~has_levels, self.engine.chunk_cells)
            entries, spans = zip(*threads.stream(self._sort, chunks), strict=True)
            offsets = torch.tensor([0, *map(len, entries)], device=CPU).cumsum(0).tolist()
            shifted = [torch.where(s < 0, s, s + at) for s, at in zip(spans, offsets, strict=False)]
            joined = torch.cat(shifted)
            longest = int((joined[:, 3] - joined[:, 0]).max())
            self.sorted = SortedRows(torch.cat(entries), joined, longest)

        subsets = (self.used & has_levels).nonzero()[:, 0]
        self.subsets = subsets.to(device)
        if len(subsets):
            codes = (table.column(j).nan_to_num(MAX_SUBSET_LEVELS) for j in subsets.tolist())
            self.codes = torch.stack([column.byte() for column in codes])

    def grow(self, weights: Tensor, keys: Tensor) -> Trees:
        whole = scaled_weights(weights.double(), _BITS).long()
        searches = [(self.ordered, self._best_thresholds), (self.subsets, self._best_subsets)]
        best, *others = [search(whole) for columns, search in searches if len(columns)]
        for other in others:
            wins = other.sides.amax(2).sum(1) > best.sides.amax(2).sum(1) + _SLACK
            best = _Stumps(
                *(torch.where(wins, a, b) for a, b in zip(other[:3], best[:3], strict=True)),
                torch.where(wins[:, None, None], other.sides, best.sides),
            )
        return self._as_trees(best)

    def training_labels(self, tree: Trees) -> Tensor:
        right = goes_right(self.column(int(tree.feature)), tree.threshold, tree.flags)
        return torch.where(right, *tree.values.argmax(1).flip(0))

    def _sort(self, chunk: tuple[Tensor, Columns]) -> tuple[Tensor, Tensor]:
        """The entries and spans of SortedRows for some columns."""
        ordered = sort_columns(chunk[1], self.engine, with_rows=True)
        rows, starts, stops = ordered.rows, ordered.starts[:-1], ordered.starts[1:]
        assert rows is not None
        n_gaps = torch.searchsorted(ordered.values.isnan().nonzero()[:, 0], ordered.starts).diff()
        stand_ins = torch.full_like(starts, -1)
        if ordered.is_sparse:
            stand_ins = (rows == self.table.n_rows).nonzero()[:, 0]
        entries = 2 * rows.int() + ends_of_runs(ordered)
        return entries, torch.stack([starts, stand_ins, stops - n_gaps, stops], dim=1)

    def _best_thresholds(self, weights: Tensor) -> _Stumps:
        cuts = self.engine.best_cuts(self.sorted, self.labels, weights, self.data.n_classes, _SLACK)
        feature, rows = self.ordered[cuts.column], self.sorted.entries[cuts.neighbours] >> 1
        is_stored = rows < self.table.n_rows
        beside = [
            self.column(j)[r] for j, r in zip(feature.tolist(), rows * is_stored, strict=True)
        ]
        low, high = torch.where(is_stored, torch.stack(beside), 0.0).unbind(1)
        threshold = torch.where(cuts.neighbours[:, 1] < 0, torch.inf, midpoint(low, high))
        gaps_right, sides = _place_gaps(cuts.sides, cuts.gaps_right)
        return _Stumps(feature, threshold, gaps_right * GAPS_RIGHT, sides)

    def _best_subsets(self, weights: Tensor) -> _Stumps:
        """For each pair of classes, every category goes to the side whose class weighs more in it."""
        n_classes = self.data.n_classes
        sums = self.engine.sum_levels(self.codes, self.labels, weights, n_classes)
        lefts = sums.split(1, dim=3)[: max(1, n_classes - 1)]
        scores = torch.stack([sums.maximum(left).sum(2) for left in lefts], dim=2).flatten(1)
        choice = (scores >= scores.amax(1, keepdim=True) - _SLACK).byte().argmax(1)
        members, pair = torch.arange(len(sums), device=sums.device), choice // n_classes
        column = pair // len(lefts)
        sums = sums[members, column]
        right = sums[members, :, choice % n_classes] > sums[members, :, pair % len(lefts)] + _SLACK

        levels, is_right = sums[:, :-1], right[:, :-1]
        on_right = (levels * is_right[..., None]).sum(1)
        sides = torch.stack([levels.sum(1) - on_right, on_right, sums[:, -1]], dim=1)
        gaps_right, sides = _place_gaps(sides, right[:, -1])
        is_right = torch.where(levels.any(2), is_right, gaps_right[:, None])
        mask = (is_right.long() << torch.arange(MAX_SUBSET_LEVELS, device=sums.device)).sum(1)
        return _Stumps(self.subsets[column], mask.double(), SUBSET + gaps_right * GAPS_RIGHT, sides)

    def _as_trees(self, stumps: _Stumps) -> Trees:
        """A stump whose sides would predict the same class becomes one that sends all rows left."""
        n_classes, sides = self.data.n_classes, stumps.sides
        left, right = _level_ties(sides).argmax(2).unbind(1)
        splits = (left != right) & sides.any(2).all(1)
        sides = _level_ties(torch.where(splits[:, None, None], sides, sides.sum(1, keepdim=True)))
        starts = torch.arange(len(sides) + 1, device=sides.device)
        return Trees(
            node_starts=starts,
            value_starts=2 * starts,
            feature=(stumps.feature * splits).int(),
            threshold=torch.where(splits, stumps.threshold, torch.inf),
            flags=(stumps.flags * splits).byte(),
            links=(~(n_classes + starts[:2])).int().repeat(len(sides), 1),
            gain=splits.float(),
            values=(sides.double() / sides.sum(2, keepdim=True)).flatten(0, 1),
            n_classes=n_classes,
            depth=1,
        )


def _place_gaps(sides: Tensor, gaps_right: Tensor) -> tuple[Tensor, Tensor]:
    """Add the gaps of (batch, 3, classes) weights to their side. Without any, pick the heavier."""
    left, right, gaps = sides.sum(2).unbind(1)
    gaps_right = torch.where(gaps > 0, gaps_right, rules.gap_side(right - _SLACK, left + right))
    is_theirs = torch.stack([~gaps_right, gaps_right], dim=1)
    return gaps_right, sides[:, :2] + sides[:, 2:] * is_theirs[..., None]


def _level_ties(sides: Tensor) -> Tensor:
    most = sides.amax(2, keepdim=True)
    return torch.where((sides >= most - _SLACK) & (sides > 0), most, sides)
