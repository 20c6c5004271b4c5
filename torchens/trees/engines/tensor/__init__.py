"""Every operation in vectorised torch, on any device. It defines what the other engines must do.

Nothing here loops over rows, features, thresholds or nodes, only over chunks that bound memory.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchens.data.limits import check_room_for_bins
from torchens.trees.engines.tensor import (
    leaf_draws,
    permutation,
    ranges,
    shapley,
    splits,
    stumps,
    walk,
)
from torchens.trees.engines.tensor.boosting import Rounds, TensorRounds
from torchens.trees.frontier import Splitter
from torchens.trees.layout import (
    GAP_BIN,
    MAX_SUBSET_LEVELS,
    BinRanges,
    Bins,
    Columns,
    Cuts,
    Game,
    Growth,
    SortedRows,
    SparseBins,
    Stages,
    Swaps,
    Trees,
)
from torchens.trees.quantise import stump_weights
from torchens.trees.rules import draw_below, to_bits

type Scorer = Callable[[Tensor], Tensor]


class TensorEngine:
    chunk_cells = 1 << 22  # How many cells a temporary should hold.
    strip_cells = 1 << 22  # How many to bring to the device at once, to be binned.
    batch_samples = 1 << 22  # How many samples, over all trees, to grow at once.
    prediction_cells = 1 << 24  # How much of a table to make dense at once.
    rounds_ahead = 1  # How many rounds to boost before their losses are read.

    def sized_to_memory(self) -> "TensorEngine":
        """This engine, with chunks and batches that suit the memory that is free now."""
        return self

    def sort(self, matrix: Tensor) -> Tensor:
        """Sort each row of a matrix, gaps last."""
        return _with_plain_gaps(matrix).sort(dim=1).values

    def argsort(self, matrix: Tensor) -> Tensor:
        return _with_plain_gaps(matrix).argsort(dim=1)

    def group(self, keys: Tensor, n_keys: int) -> Tensor:
        """The stable order of integers below `n_keys`."""
        return keys.argsort(stable=True)

    def find_ranges(
        self, ordered: Columns, masses: Tensor | None, n_rows: int, shares: Tensor
    ) -> BinRanges:
        """Cut sorted columns at these shares of their rows' masses, or else at every value."""
        return ranges.find_ranges(*ranges.distinct_values(ordered, masses, n_rows), shares)

    def transpose(self, matrix: Tensor) -> Tensor:
        return matrix.T.contiguous()

    def find_bins(self, values: Tensor, starts: Tensor, highest: Tensor, firsts: Tensor) -> Tensor:
        """The bin of each value, where column c has values from starts[c], bins from firsts[c]."""
        owners = torch.repeat_interleave(starts.diff(), output_size=len(values))
        first, last = firsts[owners], firsts[owners + 1] - 1
        highest, found = torch.cat([highest, highest.new_zeros(1)]), first
        for step in (128, 64, 32, 16, 8, 4, 2, 1):
            probe = (found + step - 1).minimum(last)
            found = found + step * ((probe < last) & (highest[probe] < values))
        return torch.where(values.isnan(), GAP_BIN, found - first).to(torch.uint8)

    def bootstrap(self, keys: Tensor, n_draws: int, n_rows: int, odds: Tensor | None) -> Tensor:
        """How often each key draws each row, (keys, rows) int32. `odds` are cumulative weights."""
        steps = torch.arange(n_draws, device=keys.device)
        rows = draw_below(keys[:, None], steps, n_rows if odds is None else odds[-1])
        if odds is not None:
            rows = torch.searchsorted(odds, rows, right=True)
        counts = keys.new_zeros(len(keys), n_rows, dtype=torch.int32)
        return counts.scatter_add_(1, rows, counts.new_ones(1, 1).expand_as(rows))

    def list_samples(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Growth.samples and Growth.tree_starts, from (trees, rows) int32 weights."""
        trees, rows = weights.nonzero().unbind(1)
        starts = torch.searchsorted(
            trees.contiguous(), torch.arange(len(weights) + 1, device=rows.device)
        )
        return torch.stack([rows.int(), weights[trees, rows]], dim=1), starts

    def lay_out(self, bins: SparseBins) -> Any:
        """What `start` is to find in `Growth.bins`."""
        check_room_for_bins(bins.dense.shape[1], len(bins.n_bins), bins.dense.device)
        by_column = bins.by_column()
        return Bins(self.transpose(by_column), by_column, bins.n_bins, bins.is_subset)

    def start(self, growth: Growth) -> Splitter:
        return splits.TensorSplitter(growth, self.chunk_cells)

    def sum_runs(
        self, amounts: Tensor, runs: Tensor, starts: Tensor, labels: Tensor | None, width: int
    ) -> Tensor:
        """Sum runs of (n, width) amounts, or of (n,) amounts by label, as (runs, width).

        `runs` has each amount's run, and `starts` the first amount of each run, then n.
        """
        sums = amounts.new_zeros(len(starts) - 1, width)
        if labels is None and width > 1:
            return sums.index_add_(0, runs, amounts)
        cells = runs if labels is None else runs * width + labels  # Vectors are the fastest.
        return sums.view(-1).index_add_(0, cells, amounts.view(-1)).view_as(sums)

    def draw_from_runs(
        self, rows: Tensor, weights: Tensor, runs: Tensor, starts: Tensor, keys: Tensor
    ) -> Tensor:
        """One of the int32 `rows` of each run, drawn by weight with its key, in any order."""
        return leaf_draws.draw_from_runs(rows, weights, runs, keys)

    def boost(self, bins: SparseBins, n_trees: int, n_outputs: int) -> Rounds:
        """Get ready to boost on these bins, with `n_trees` for `n_outputs` in each round."""
        return TensorRounds(bins, self.chunk_cells)

    def stump_scorer(
        self, columns: SortedRows, values: Tensor, labels: Tensor, n_classes: int, slack: int
    ) -> Scorer:
        """A function from (batch, rows) weights to scored stumps. `values` are the entries'."""

        def score(weights: Tensor) -> Tensor:
            cuts = self.best_cuts(columns, labels, stump_weights(weights), n_classes, slack)
            choice = torch.stack([cuts.column, cuts.gaps_right, cuts.neighbours[:, 1]], dim=1)
            beside = to_bits(values[cuts.neighbours].double())
            return torch.cat([beside, choice, cuts.sides.flatten(1)], dim=1)

        return score

    def best_cuts(
        self, columns: SortedRows, labels: Tensor, weights: Tensor, n_classes: int, slack: int
    ) -> Cuts:
        """Score every threshold of every column in both directions, for (batch, rows) weights.

        The first cut within `slack` of the greatest correctly classified weight wins.
        """
        return stumps.best_cuts(columns, labels, weights, n_classes, slack, self.chunk_cells)

    def sum_levels(self, codes: Tensor, labels: Tensor, weights: Tensor, n_classes: int) -> Tensor:
        """Class weights (batch, columns, levels and a gap, classes) of (rows, columns) codes."""
        sums = weights.new_zeros(len(weights), codes.shape[1], (MAX_SUBSET_LEVELS + 1) * n_classes)
        step = max(1, self.chunk_cells // len(labels))
        for part, into in zip(codes.T.split(step), sums.split(step, dim=1), strict=True):
            cells = (part.long() * n_classes + labels).expand(len(weights), -1, -1)
            into.scatter_add_(2, cells, weights[:, None].expand_as(cells))
        return sums.unflatten(2, (-1, n_classes))

    def find_leaves(self, trees: Trees, x: Tensor) -> Tensor:
        """The link, counted within its tree, by which each row leaves each tree: (trees, rows)."""
        return walk.find_leaves(trees, x)

    def sum_sparse_trees(self, trees: Trees, x: Any, weights: Tensor) -> Tensor | None:
        """`sum_trees` on a SciPy matrix; or None, if its rows should be made dense in chunks."""
        return None

    def sum_trees(
        self, trees: Trees, x: Tensor, weights: Tensor, vote: bool, skip: Tensor | None = None
    ) -> Tensor:
        """The weighted sum of the members' outputs, or of their votes, as (rows, outputs).

        `skip` (trees, rows) is non-zero where a tree should leave a row out.
        """
        return walk.sum_trees(trees, x, weights, vote, skip, self.chunk_cells)

    def score_stages(
        self, trees: Trees, x: Tensor, weights: Tensor, vote: bool, stages: Stages
    ) -> None:
        """Add to `stages.misses` those of `sum_trees` with one member, with two, and so on."""
        step = max(1, self.chunk_cells // (trees.n_trees * trees.values.shape[1]))
        for rows in (slice(first, first + step) for first in range(0, len(x), step)):
            outputs = walk.answers_at(trees, self.find_leaves(trees, x[rows]), vote)
            sums = (outputs * weights[:, None, None]).cumsum(0)
            if len(stages.targets):
                errors = sums / stages.divisors[:, None, None] - stages.targets[:, rows].T
                misses = (errors * stages.scales).square_()
            else:
                said = sums > 0 if sums.shape[2] == 1 else sums.argmax(2, keepdim=True)
                misses = (said != stages.labels[rows, None]).double()
            stages.misses.add_(stages.weights[rows] @ misses)

    def shapley_values(self, trees: Trees, x: Tensor, game: Game) -> Tensor:
        """Each player's share of each row's sum, as (rows, players, groups * game.width).

        Without a player, a tree goes both ways at its splits, in proportion to `leaf_weights`.
        """
        return shapley.shapley_values(trees, x, game, self.chunk_cells)

    def pair_unused(self, counts: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
        """Each tree's rows with a count of zero, in the order of their draws from its key.

        An odd last one is dropped. Also returns where each tree's rows start, then their number.
        """
        return permutation.pair_unused(counts, keys)

    def add_rises(self, trees: Trees, x: Tensor, swaps: Swaps, rises: Tensor) -> None:
        """Add to (trees, groups) int64 `rises` what each group's swaps add to each tree's error."""
        permutation.add_rises(trees, x, swaps, rises, self.chunk_cells)


def _with_plain_gaps(matrix: Tensor) -> Tensor:
    """CUDA's radix sort would put a NaN whose sign bit is set first."""
    return matrix.nan_to_num(torch.nan, torch.inf, -torch.inf)
