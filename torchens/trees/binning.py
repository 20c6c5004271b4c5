"""Turning columns into bins of about equal weight, from all rows and by rank alone."""

from functools import cache

import torch
from torch import Tensor

from torchens import ranks
from torchens.core import threads
from torchens.data.memory import return_freed_memory
from torchens.data.table import CPU, Table
from torchens.trees.columns import read_columns, sort_columns
from torchens.trees.engines import Engine
from torchens.trees.layout import GAP_BIN, GAPS_RIGHT, SUBSET, BinRanges, Columns, SparseBins
from torchens.trees.quantise import whole_weights
from torchens.trees.runs import starts_of
from torchens.trees.shared_bins import SharedRanges

_TAIL_CUTS = 4
_SORTING_BYTES = 32  # For each row of a column.


class BinnedTable:
    """The columns that the host mask `used` picks, as features of one byte a cell."""

    def __init__(
        self, table: Table, used: Tensor, weights: Tensor | None, max_bins: int, engine: Engine
    ) -> None:
        device, n_rows, levels = table.device, table.n_rows, torch.tensor(table.levels, device=CPU)
        is_dense = ~table.sparse_columns()[used].to(device)
        feature_of, n_bins = (used.cumsum(0) - 1).to(device), levels[used].to(device)
        place, is_subset = (is_dense.cumsum(0) * is_dense) - 1, n_bins > 0
        dense = torch.empty(int(is_dense.sum()), n_rows, dtype=torch.uint8, device=device)
        common, sizes = dense.new_zeros(len(place)), place.new_zeros(len(place) + 1)
        shares = _quantiles(max_bins).to(device)
        masses = None if weights is None else whole_weights(weights, bits=40)
        for column in (used & (levels > 0)).nonzero()[:, 0].tolist():  # Each is its own bin.
            dense[place[feature_of[column]]] = table.column(column).nan_to_num(GAP_BIN).byte()

        ordered_columns = used & (levels == 0)
        shared = ranks.shares_rows() and SharedRanges(
            table, ordered_columns, masses, shares, engine
        )

        def bin_columns(chunk: tuple[Tensor, Columns]) -> tuple[Tensor, ...]:
            features, columns = feature_of[chunk[0].to(device)], chunk[1]
            if shared:
                ranges = shared.of(chunk[0])
            else:
                ordered = sort_columns(columns, engine, with_rows=masses is not None)
                ranges = engine.find_ranges(ordered, masses, n_rows, shares)
            codes = engine.find_bins(columns.values, columns.starts, ranges.highest, ranges.starts)
            n_bins[features] = ranges.starts.diff()
            if columns.rows is None:
                if len(features) == 1:  # A plain copy is many times as fast.
                    dense[int(place[features])] = codes
                else:
                    dense[place[features]] = codes.view(-1, n_rows)
                return ranges.lowest, ranges.highest, *nothing[2:]
            zeros = codes[columns.starts[:-1]].minimum((n_bins[features] - 1).clamp(min=0).byte())
            is_listed = (codes != zeros[columns.owners()]) & (columns.rows < n_rows)
            listed = is_listed.nonzero()[:, 0]
            common[features] = zeros
            sizes[features + 1] = torch.searchsorted(listed, columns.starts).diff()
            return ranges.lowest, ranges.highest, columns.rows[listed].int(), codes[listed]

        zero = torch.zeros(1, dtype=torch.float64, device=device)  # Keeps every lookup in range.
        nothing = zero, zero, zero[:0].int(), zero[:0].byte()
        chunks = read_columns(table, ordered_columns, engine)
        with threads.using(_threads_for(table)):
            parts = zip(*threads.stream(bin_columns, chunks), nothing, strict=True)
        lowest, highest, rows, codes = map(torch.cat, parts)
        starts = starts_of(n_bins * ~is_subset)
        self.ranges = BinRanges(lowest, highest, starts)
        self.bins = SparseBins(
            dense, place, common, sizes.cumsum(0), rows, codes, n_bins, is_subset
        )
        if table.is_stored:
            return_freed_memory()
        self.columns = used.nonzero()[:, 0].to(device, torch.int32)

    def forget_cells(self) -> None:
        """Keep only what `decode` needs."""
        self.bins = self.bins._replace(dense=self.bins.dense.new_empty(0, 0))

    def decode(self, tests: Tensor) -> dict[str, Tensor]:
        """The `feature`, `threshold` and `flags` of Trees, from (nodes, 4) tests on bins."""
        feature, low, high, gaps_right = tests.unbind(1)
        parts_gaps = high == GAP_BIN  # From all values; or nothing, in a tree that never split.
        is_subset = self.bins.is_subset.index_select(0, feature) & ~parts_gaps
        first_bin = self.ranges.starts.index_select(0, feature)
        has_values = ~is_subset & ~parts_gaps
        below = self.ranges.highest.index_select(0, (first_bin + low) * has_values)
        above = self.ranges.lowest.index_select(0, (first_bin + high) * has_values)
        threshold = torch.where(is_subset, low.double(), midpoint(below, above))
        return {
            "feature": self.columns.index_select(0, feature),
            "threshold": threshold.masked_fill_(parts_gaps, torch.inf),
            "flags": gaps_right.byte() * GAPS_RIGHT + is_subset.byte() * SUBSET,
        }


def _threads_for(table: Table) -> int | None:
    """Each thread holds a column, sorted and not. For a stored table, they get a byte a cell."""
    return min(threads.count(), 1 + table.n_columns // _SORTING_BYTES) if table.is_stored else None


def midpoint(low: Tensor, high: Tensor) -> Tensor:
    """A threshold with `low` at or below it and `high` above, infinities included."""
    middle = (low / 2 + high / 2).nan_to_num(nan=0.0, neginf=-torch.inf)
    return torch.where(middle < high, middle, low)


@cache
def _quantiles(max_bins: int) -> Tensor:
    """Even shares, with the outer two halved again and again, because extremes often matter."""
    n_tail = _TAIL_CUTS if max_bins >= 64 else 0
    n_even = max_bins - 2 * n_tail
    tail = [0.5**step / n_even for step in range(1, n_tail + 1)]
    shares = [*tail, *(step / n_even for step in range(1, n_even)), *(1 - share for share in tail)]
    return torch.tensor(sorted(shares), dtype=torch.float64, device=CPU)
