"""The CPU engine: compiled kernels on NumPy views of the tensors, shared out among threads."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchens.core import threads
from torchens.trees.engines.numba import (
    leaf_draws,
    nodes,
    permutation,
    ranges,
    rows,
    shapley,
    sparse_splits,
    splits,
    stumps,
    sweep,
    walk,
)
from torchens.trees.engines.numba.jit import views
from torchens.trees.engines.tensor import TensorEngine
from torchens.trees.engines.tensor.boosting import Rounds
from torchens.trees.layout import (
    GAIN,
    KEY,
    MAX_SUBSET_LEVELS,
    START,
    STOP,
    BinRanges,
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

_MOST_SWEPT_COLUMNS = 1 << 16  # Each costs a thread about a kilobyte.
_FEW_CELLS, _CELLS_PER_STORED = 1 << 20, 10  # Beyond both, a sparse table's bins stay sparse.
_CACHED_BYTES = 1 << 17
_LEAST_WORK = 1 << 17  # Fewer cells than this are done before another thread could wake.


class NumbaEngine(TensorEngine):
    chunk_cells = 1 << 16
    strip_cells = 1 << 16
    batch_samples = 1 << 16
    prediction_cells = 1 << 21

    def sort(self, matrix: Tensor) -> Tensor:
        return torch.from_numpy(np.sort(matrix.numpy()))  # NumPy's is many times torch's speed.

    def argsort(self, matrix: Tensor) -> Tensor:
        if matrix.dtype != torch.float32:
            return torch.from_numpy(np.argsort(matrix.numpy()))
        keys = np.empty(matrix.shape, np.int64)
        rows.pack_sort_keys(matrix.numpy().view(np.int32), keys)
        keys.sort()
        return torch.from_numpy(np.bitwise_and(keys, 0xFFFFFFFF, out=keys))

    def group(self, keys: Tensor, n_keys: int) -> Tensor:
        narrow = keys.numpy().astype(np.min_scalar_type(n_keys))  # NumPy sorts these by radix.
        return torch.from_numpy(narrow.argsort(kind="stable"))

    def find_ranges(
        self, ordered: Columns, masses: Tensor | None, n_rows: int, shares: Tensor
    ) -> BinRanges:
        values, starts, none = ordered.values.numpy(), ordered.starts.numpy(), np.empty(0, np.int64)
        by_row = (
            none if ordered.rows is None else ordered.rows.numpy(),
            none if masses is None else masses.numpy(),
        )
        runs = np.empty((2, np.diff(starts).max() + 1), np.int64)
        found, firsts = np.empty((2, min(len(values), 256 * len(starts)))), np.zeros_like(starts)
        ranges.find_ranges(values, starts, *by_row, n_rows, shares.numpy(), runs, found, firsts)
        lowest, highest = torch.from_numpy(found[:, : firsts[-1]].copy())
        return BinRanges(lowest, highest, torch.from_numpy(firsts))

    def transpose(self, matrix: Tensor) -> Tensor:
        if matrix.T.is_contiguous():
            return matrix.T
        given, result = matrix.numpy(), matrix.new_empty(matrix.shape[::-1])
        turned, (n_rows, n_columns) = result.numpy(), given.shape
        step = max(64, _CACHED_BYTES // (given.itemsize * min(n_rows, n_columns)))
        for first in range(0, max(n_rows, n_columns), step):  # In pieces that stay in cache.
            piece = slice(first, first + step)
            down, across = (piece, slice(None)) if n_rows > n_columns else (slice(None), piece)
            turned[across, down] = given[down, across].T
        return result

    def find_bins(self, values: Tensor, starts: Tensor, highest: Tensor, firsts: Tensor) -> Tensor:
        codes = np.empty(len(values), np.uint8)
        rows.find_bins(
            *views((values, starts, highest, firsts)), np.empty(512), np.empty(256, np.int64), codes
        )
        return torch.from_numpy(codes)

    def bootstrap(self, keys: Tensor, n_draws: int, n_rows: int, odds: Tensor | None) -> Tensor:
        counts = np.zeros((len(keys), n_rows), np.int32)
        cumulative = np.empty(0, np.int64) if odds is None else odds.numpy()
        rows.bootstrap(keys.numpy(), n_draws, cumulative, np.empty(1024, np.int64), counts)
        return torch.from_numpy(counts)

    def list_samples(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        samples = np.empty((np.count_nonzero(weights.numpy()) + 1, 2), np.int32)
        starts = np.zeros(len(weights) + 1, np.int64)
        rows.list_samples(weights.numpy(), samples, starts)
        return torch.from_numpy(samples[:-1]), torch.from_numpy(starts)

    def lay_out(self, bins: SparseBins) -> Any:
        n_cells = len(bins.n_bins) * bins.dense.shape[1]
        if len(bins.dense) or n_cells <= max(_FEW_CELLS, _CELLS_PER_STORED * len(bins.rows)):
            return super().lay_out(bins)
        return sparse_splits.StoredBins.of(bins)

    def start(self, growth: Growth) -> "NumbaSplitter":
        return NumbaSplitter(growth)

    def draw_from_runs(
        self, rows: Tensor, weights: Tensor, runs: Tensor, starts: Tensor, keys: Tensor
    ) -> Tensor:
        drawn = np.empty(len(keys), np.int32)
        leaf_draws.draw_from_runs(*views((rows.contiguous(), weights, starts, keys)), drawn)
        return torch.from_numpy(drawn)

    def boost(self, bins: SparseBins, n_trees: int, n_outputs: int) -> Rounds:
        from torchens.trees.engines.numba.boosting import NumbaRounds

        return NumbaRounds(bins, n_trees, n_outputs)

    def best_cuts(
        self, columns: SortedRows, labels: Tensor, weights: Tensor, n_classes: int, slack: int
    ) -> Cuts:
        entries, spans, longest = views(columns)
        found = np.empty((len(weights), 4), np.int64)
        sides = np.empty((len(weights), 3, n_classes), np.int64)
        amounts, scores = np.zeros(labels.numel() + 1, np.int64), np.empty(len(spans), np.int64)
        by_row = labels.numpy(), amounts, np.empty(n_classes, np.int64)

        def score(part: slice) -> None:
            scratch = stumps.new_blocks(longest), np.empty((3, n_classes), np.int64)
            stumps.score_columns(entries, spans[part], by_row, slack, *scratch, scores[part])

        for member, vector in enumerate(weights.numpy()):
            stumps.prepare(by_row[0], vector, *by_row[1:])
            threads.run(score, threads.shares(len(spans), len(entries), 4 * _LEAST_WORK))
            scratch = stumps.new_blocks(longest), sides[member]
            stumps.locate(entries, spans, by_row, slack, *scratch, scores, found[member])
        return Cuts(*map(torch.from_numpy, (found[:, 0], found[:, 1:3], found[:, 3], sides)))

    def sum_levels(self, codes: Tensor, labels: Tensor, weights: Tensor, n_classes: int) -> Tensor:
        sums = np.zeros((len(weights), codes.shape[1], MAX_SUBSET_LEVELS + 1, n_classes), np.int64)
        stumps.sum_levels(*views((codes, labels, weights)), sums)
        return torch.from_numpy(sums)

    def find_leaves(self, trees: Trees, x: Tensor) -> Tensor:
        leaves = np.empty((trees.n_trees, len(x)), np.int64)
        arrays = views(trees)
        matrix = x.numpy()

        def find(part: slice) -> None:
            lanes = walk.new_lanes()
            walk.find_leaves(arrays, matrix, part.start, part.stop, lanes, leaves)

        threads.run(find, threads.shares(len(x), leaves.size * trees.depth, _LEAST_WORK))
        return torch.from_numpy(leaves)

    def sum_sparse_trees(self, trees: Trees, x: Any, weights: Tensor) -> Tensor | None:
        arrays, n_rows = views(trees), x.shape[0]
        if x.shape[1] > _MOST_SWEPT_COLUMNS or (uses := sweep.column_uses(arrays, x)) is None:
            return None
        x = x.tocsr().astype(np.promote_types(x.dtype, np.float32), copy=False)
        sums = np.empty((n_rows, arrays.n_groups * arrays.values.shape[1]))

        def add(part: slice) -> None:
            cells = x.indptr[part.start : part.stop + 1], x.indices, x.data
            scratch = sweep.new_scratch(x, sums.shape[1], uses)
            sweep.add_trees_sparse(arrays, *cells, weights.numpy(), scratch, sums[part])

        threads.run(add, threads.shares(n_rows, n_rows * trees.n_trees * trees.depth, _LEAST_WORK))
        return torch.from_numpy(sums)

    def sum_trees(
        self, trees: Trees, x: Tensor, weights: Tensor, vote: bool, skip: Tensor | None = None
    ) -> Tensor:
        return self._sum_trees(trees, x, weights, vote, skip, None)

    def score_stages(
        self, trees: Trees, x: Tensor, weights: Tensor, vote: bool, stages: Stages
    ) -> None:
        self._sum_trees(trees, x, weights, vote, None, views(stages))

    def _sum_trees(
        self, trees: Trees, x: Tensor, weights: Tensor, vote: bool, skip: Tensor | None, stages: Any
    ) -> Tensor:
        arrays, matrix, shares = views(trees), x.numpy(), weights.numpy()
        skipped = np.empty((0, 0), np.int32) if skip is None else skip.contiguous().numpy()
        sums = np.zeros((len(matrix), arrays.n_groups * arrays.values.shape[1]))

        uses = sweep.column_uses(arrays, matrix) if skip is None else None

        def add(part: slice) -> Any:
            own = stages and stages._replace(misses=np.zeros_like(stages.misses))
            if uses is not None:
                scratch = sweep.new_scratch(matrix, sums.shape[1], uses)
                sweep.add_trees(arrays, matrix, part.start, part.stop, shares, scratch, sums, own)
            else:
                lanes = walk.new_lanes()
                walk.add_trees(
                    arrays, matrix, part.start, part.stop, shares, vote, skipped, lanes, sums, own
                )
            return own

        work = len(matrix) * trees.n_trees * trees.depth
        for own in filter(None, threads.run(add, threads.shares(len(matrix), work, _LEAST_WORK))):
            stages.misses[:] += own.misses
        return torch.from_numpy(sums)

    def shapley_values(self, trees: Trees, x: Tensor, game: Game) -> Tensor:
        arrays, matrix, rules = views(trees), x.double().numpy(), views(game)
        paths = shapley.trace_paths(arrays, rules)
        values = np.empty((len(x), game.n_players, trees.n_groups * game.width))

        def share_out(part: slice) -> None:
            scratch = shapley.new_scratch(paths, rules, matrix[part], values)
            shapley.share_out(arrays, rules, paths, matrix[part], scratch, values[part])

        threads.run(share_out, threads.shares(len(x), len(x) * len(trees.feature), _LEAST_WORK))
        return torch.from_numpy(values)

    def pair_unused(self, counts: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
        packed = np.empty(counts.numel() - np.count_nonzero(counts.numpy()) + 1, np.int64)
        starts = [0]
        for drawn, key in zip(counts.numpy(), keys.tolist(), strict=True):
            free = packed[starts[-1] :]
            size = permutation.pack_unused(drawn, key, free)
            free[:size].sort()
            starts.append(starts[-1] + (size & ~1))
        unused = packed[: starts[-1]] & ((1 << permutation.ROW_BITS) - 1)
        return torch.from_numpy(unused), torch.from_numpy(np.array(starts, np.int64))

    def add_rises(self, trees: Trees, x: Tensor, swaps: Swaps, rises: Tensor) -> None:
        scratch = permutation.new_scratch(trees.depth, rises.shape[1])
        permutation.add_rises(views(trees), x.numpy(), views(swaps), scratch, rises.numpy())


class NumbaSplitter:
    """Holds the views and scratch space of one batch, so that a level costs few Python calls."""

    def __init__(self, growth: Growth) -> None:
        arrays = views(growth)
        self._growth = arrays._replace(samples=arrays.samples.view(np.int64).ravel())
        self._search = splits.best_splits
        self._scratch: list[Any] = [[splits.new_scratch(growth)] for _ in range(threads.count())]
        if isinstance(growth.bins, sparse_splits.StoredBins):
            self._search, lists = sparse_splits.best_splits, sparse_splits.new_lists(growth)
            for scratch in self._scratch:
                scratch.append(next(lists))

    def best_splits(self, frontier: Tensor, may_split: bool) -> Tensor:
        open_nodes, found = frontier.numpy(), np.empty((len(frontier), GAIN + 1), np.int64)
        edges = [0, len(found)]
        if len(self._scratch) > 1 and len(found) > 1:
            done = np.cumsum(open_nodes[:, STOP] - open_nodes[:, START])
            parts = threads.shares(done[-1], done[-1] * self._growth.rule.max_features, _LEAST_WORK)
            edges[1:1] = np.searchsorted(done, [part.start for part in parts[1:]]) + 1

        def search(part: int) -> None:
            mine = slice(edges[part], edges[part + 1])
            self._search(
                self._growth, open_nodes[mine], may_split, *self._scratch[part], found[mine]
            )

        threads.run(search, range(len(edges) - 1))
        return torch.from_numpy(found)

    def open_children(self, frontier: Tensor, found: Tensor, n_splits: int | None = None) -> Tensor:
        children = np.empty((2 * len(frontier), KEY + 1), np.int64)
        n_children = nodes.open_children(self._growth, frontier.numpy(), found.numpy(), children)
        return torch.from_numpy(children[:n_children])
