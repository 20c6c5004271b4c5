"""Exact stumps: columns are sorted once, then each weight vector costs one pass along them."""

import math
from copy import copy
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import accumulate, batched
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from torchens.core import threads
from torchens.data.dataset import Dataset
from torchens.data.table import CPU
from torchens.trees import rules
from torchens.trees.binning import midpoint
from torchens.trees.columns import read_columns, sort_columns
from torchens.trees.engines.tensor import Scorer
from torchens.trees.engines.tensor.walk import goes_right
from torchens.trees.layout import (
    COLUMN,
    GAPS_RIGHT,
    MAX_SUBSET_LEVELS,
    SUBSET,
    Columns,
    SortedRows,
    Trees,
)
from torchens.trees.quantise import STUMP_BITS, stump_weights, whole_weights
from torchens.trees.trainer import TreeTrainer

_CACHED_CELLS = 1 << 22
_SLACK = 1 << (STUMP_BITS - 42)  # Errors this close differ only by rounding, so they tie.


class _Stump(NamedTuple):
    feature: int
    threshold: float
    flags: int
    left: list[int]  # The weight of each class.
    right: list[int]

    @property
    def correct(self) -> int:
        return max(self.left) + max(self.right)


class StumpSearch(TreeTrainer):
    def __init__(self, data: Dataset, seed: int) -> None:
        super().__init__(data, seed)
        table = self.table if self.table.device == CPU else self.rows
        has_levels = torch.tensor(table.levels, device=CPU) > 0
        # The same few columns win again and again, and one of a row-major table is slow to read.
        self.column = lru_cache(
            max(1, max(_CACHED_CELLS, self.engine.chunk_cells) // table.n_rows)
        )(table.column)

        is_ordered = self.used & ~has_levels
        self.ordered = is_ordered.nonzero()[:, 0].tolist()
        if self.ordered:
            chunks = read_columns(table, is_ordered, self.engine)
            entries, spans, values = zip(*threads.stream(self._sort, chunks), strict=True)
            offsets = accumulate(map(len, entries), initial=0)
            joined = torch.cat([s + at * (s >= 0) for s, at in zip(spans, offsets, strict=False)])
            longest = int((joined[:, 3] - joined[:, 0]).max())
            self.sorted = SortedRows(torch.cat(entries), joined, longest)
            self.values = torch.cat(values)

        self.subsets = (self.used & has_levels).nonzero()[:, 0].tolist()
        if self.subsets:
            codes = (table.column(j).nan_to_num(MAX_SUBSET_LEVELS).byte() for j in self.subsets)
            self.codes = torch.stack(list(codes), dim=1)

    @cached_property
    def score(self) -> Scorer:
        data = self.data
        return self.engine.stump_scorer(
            self.sorted, self.values, data.target, data.n_classes, _SLACK
        )

    def varied(self, columns: list[int] | None, target: Tensor | None) -> Self:
        twin = copy(self)
        vars(twin).pop("score", None)
        if target is not None:
            twin.data = replace(self.data, target=target)
        if columns is None:
            return twin
        is_usable = self.may_read(columns)
        twin.ordered, twin.subsets = (
            [j for j in own if is_usable[j]] for own in (self.ordered, self.subsets)
        )
        if twin.subsets:
            twin.codes = self.codes[:, is_usable[self.subsets].nonzero()[:, 0]].contiguous()
        if twin.ordered:
            spans = self.sorted.spans[is_usable[self.ordered].nonzero()[:, 0]]
            parts = [slice(start, stop) for start, _, _, stop in spans.tolist()]
            shifts = (spans[:, 3] - spans[:, 0]).cumsum(0) - spans[:, 3]
            entries, twin.values = (
                torch.cat([t[part] for part in parts]) for t in (self.sorted.entries, self.values)
            )
            twin.sorted = SortedRows(
                entries, spans + shifts[:, None] * (spans >= 0), self.sorted.longest
            )
        return twin

    def grow(self, weights: Tensor, keys: Tensor) -> Trees:
        """The stumps stay on the host, where they were chosen, until they are packed."""
        best = self._best_thresholds(weights) if self.ordered else self._best_subsets(weights)
        if self.ordered and self.subsets:
            pairs = zip(best, self._best_subsets(weights), strict=True)
            best = [b if b.correct > a.correct + _SLACK else a for a, b in pairs]
        return self._as_trees(list(map(_constant_if_alike, best)))

    def training_answers(self, tree: Trees) -> Tensor:
        left, right = tree.values.argmax(1).tolist()
        return self._by_side(left, right, int(tree.feature), float(tree.threshold), int(tree.flags))

    def weigh_leaves(self, trees: Trees) -> Tensor:
        """A pass along one column for each distinct stump, which costs far less than a walk."""
        tests = [
            *zip(*(t.tolist() for t in (trees.feature, trees.threshold, trees.flags)), strict=True)
        ]
        weights = whole_weights(self.data.row_weights(), 30).double()
        found = {test: self._by_side(0, 1, *test).dot(weights) for test in sorted(set(tests))}
        right = torch.stack([found[test] for test in tests])
        return torch.stack([weights.sum() - right, right], dim=1).view(-1).float()

    def _by_side(self, left: int, right: int, feature: int, threshold: float, flags: int) -> Tensor:
        """For each training row, the number that stands for its side, as a float."""
        column = self.column(feature)
        if flags & SUBSET:  # Code MAX_SUBSET_LEVELS is no category, so it goes as a gap.
            codes = torch.arange(MAX_SUBSET_LEVELS + 1, dtype=column.dtype, device=CPU)
            sides = goes_right(codes, codes.new_tensor(threshold), torch.tensor(flags, device=CPU))
            labels = left + (right - left) * sides.double()
            labels = labels.to(column.device, non_blocking=True)
            return labels.index_select(0, column.nan_to_num(MAX_SUBSET_LEVELS).int())
        # A gap fails either comparison.
        test, fails, passes = (
            (torch.le, right, left) if flags & GAPS_RIGHT else (torch.gt, left, right)
        )
        passed = test(column, threshold, out=torch.empty_like(column))
        return passed if (fails, passes) == (0, 1) else passed.mul_(passes - fails).add_(fails)

    def _sort(self, chunk: tuple[Tensor, Columns]) -> tuple[Tensor, Tensor, Tensor]:
        """The entries and spans of SortedRows for some columns, and the entries' values."""
        n_rows, ordered = self.table.n_rows, sort_columns(chunk[1], self.engine, with_rows=True)
        if not ordered.is_sparse:
            ordered = _without_common_value(ordered, n_rows)
        values, starts, rows, _ = ordered
        assert rows is not None
        n_gaps = torch.searchsorted(values.isnan().nonzero()[:, 0], starts).diff()
        found = (rows == n_rows).nonzero()[:, 0]
        stand_ins = torch.full_like(n_gaps, -1)
        stand_ins[torch.searchsorted(starts, found, right=True) - 1] = found
        spans = torch.stack([starts[:-1], stand_ins, starts[1:] - n_gaps, starts[1:]], dim=1)
        return 2 * rows.int() + ordered.ends_of_runs(), spans, values

    def _best_thresholds(self, weights: Tensor) -> list[_Stump]:
        found, stumps = self.score(weights).numpy(force=True), []  # One wait for the device.
        thresholds = midpoint(*map(torch.from_numpy, found[:, :COLUMN].view(np.float64).T))
        for threshold, (column, gaps_right, next_entry, *sums) in zip(
            thresholds.tolist(), found[:, COLUMN:].tolist(), strict=True
        ):
            sides = map(list, batched(sums, self.data.n_classes))
            threshold = threshold if next_entry >= 0 else math.inf
            stumps.append(_with_gaps(self.ordered[column], threshold, gaps_right, *sides))
        return stumps

    def _best_subsets(self, weights: Tensor) -> list[_Stump]:
        """For each pair of classes, a category goes to the side whose class weighs more in it."""
        n_classes = self.data.n_classes
        sums = self.engine.sum_levels(
            self.codes, self.data.target, stump_weights(weights), n_classes
        )
        lefts = sums.split(1, dim=3)[: max(1, n_classes - 1)]
        scores = torch.stack([sums.maximum(left).sum(2) for left in lefts], dim=2).flatten(1)
        choices = (scores >= scores.amax(1, keepdim=True) - _SLACK).byte().argmax(1)
        stumps = []
        for by_column, choice in zip(sums, choices.tolist(), strict=True):
            pair, right_class = divmod(choice, n_classes)
            column, left_class = divmod(pair, len(lefts))
            *levels, gaps = by_column[column].tolist()
            *sides, gaps_right = (w[right_class] > w[left_class] + _SLACK for w in (*levels, gaps))
            left, right = _sum_where(levels, sides, False), _sum_where(levels, sides, True)
            stump = _with_gaps(self.subsets[column], 0.0, gaps_right, left, right, gaps)
            absent = stump.flags & GAPS_RIGHT  # A category without weight goes the way of the gaps.
            mask = sum((sides[code] if any(w) else absent) << code for code, w in enumerate(levels))
            stumps.append(stump._replace(threshold=float(mask), flags=stump.flags | SUBSET))
        return stumps

    def _as_trees(self, stumps: list[_Stump]) -> Trees:
        def tensor(numbers: Any, dtype: type) -> Tensor:
            return torch.from_numpy(np.asarray(numbers, dtype))  # Quicker than torch's own.

        n_classes = self.data.n_classes
        features, thresholds, flags, _, _ = zip(*stumps, strict=True)
        values = np.array(
            [_level_ties(s) for stump in stumps for s in (stump.left, stump.right)], float
        )
        weights = [[sum(s.left), sum(s.right) * (s.left is not s.right)] for s in stumps]
        starts = np.arange(len(stumps) + 1)
        return Trees(
            node_starts=tensor(starts, np.int64),
            value_starts=tensor(2 * starts, np.int64),
            feature=tensor(features, np.int32),
            threshold=tensor(thresholds, np.float64),
            flags=tensor(flags, np.uint8),
            links=tensor([[~n_classes, ~(n_classes + 1)]] * len(stumps), np.int32),
            gain=tensor([stump.left is not stump.right for stump in stumps], np.float32),
            values=tensor(values / values.sum(1, keepdims=True), np.float64),
            leaf_weights=tensor(weights, np.float32).view(-1),
            n_classes=n_classes,
            n_groups=1,
            has_subsets=self.has_subsets,
            depth=1,
        )


def _without_common_value(ordered: Columns, n_rows: int) -> Columns:
    """Let the stand-in take the place of each dense column's most common value, if it has one."""
    assert ordered.rows is not None
    values, rows = ordered.values.view(-1, n_rows), ordered.rows.view(-1, n_rows)
    probes = values[:, :: max(1, n_rows // 32)]
    probes = probes.nan_to_num(torch.inf, torch.inf, -torch.inf).contiguous()
    votes = torch.searchsorted(probes, probes, right=True) - torch.searchsorted(probes, probes)
    votes, probe = votes.max(1, keepdim=True)
    if not (votes > 2).any():
        return ordered
    is_common = values == torch.where(votes > 2, probes.gather(1, probe), torch.nan)
    is_kept = ~is_common | ordered.ends_of_runs().view(-1, n_rows)
    kept = is_kept.view(-1).nonzero()[:, 0]
    rows = rows.masked_fill(is_common, n_rows).view(-1)
    return Columns(ordered.values[kept], torch.searchsorted(kept, ordered.starts), rows[kept])


def _with_gaps(
    feature: int,
    threshold: float,
    gaps_right: bool,
    left: list[int],
    right: list[int],
    gaps: list[int],
) -> _Stump:
    """Add the gaps' class weights to their side. If there are none, pick the heavier side."""
    if not any(gaps):
        gaps_right = rules.gap_side(sum(right) - _SLACK, sum(left) + sum(right))
    if gaps_right:
        return _Stump(feature, threshold, GAPS_RIGHT, left, _added(right, gaps))
    return _Stump(feature, threshold, 0, _added(left, gaps), right)


def _constant_if_alike(stump: _Stump) -> _Stump:
    """A stump whose sides would predict the same class becomes one that sends every row left."""
    both = _added(stump.left, stump.right)
    if stump.correct > max(both) + _SLACK:
        return stump
    return _Stump(0, math.inf, 0, both, both)


def _level_ties(weights: list[int]) -> list[int]:
    most = max(weights)
    return [most if weight > 0 and weight >= most - _SLACK else weight for weight in weights]


def _added(*vectors: list[int]) -> list[int]:
    return list(map(sum, zip(*vectors, strict=True)))


def _sum_where(levels: list[list[int]], sides: list[bool], side: bool) -> list[int]:
    chosen = (weights for weights, own in zip(levels, sides, strict=True) if own == side)
    return _added([0] * len(levels[0]), *chosen)
