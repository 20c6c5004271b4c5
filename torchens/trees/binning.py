"""Turning columns into bins of about equal weight, from all rows and by rank alone."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from torchens.core import threads
from torchens.data.table import CPU, Table
from torchens.trees.columns import Columns, ends_of_runs, read_columns, sort_columns
from torchens.trees.engines import Engine
from torchens.trees.layout import GAP_BIN, GAPS_RIGHT, SUBSET, SparseBins
from torchens.trees.quantise import whole_weights

_TAIL_CUTS = 4


class BinRanges(NamedTuple):
    """The least and greatest value in each bin, feature after feature."""

    lowest: Tensor  # (bins,) float64
    highest: Tensor  # (bins,) float64
    starts: Tensor  # (features + 1,) int64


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
        masses = None if weights is None else whole_weights(weights, bits=40)
        for column in (used & (levels > 0)).nonzero()[:, 0].tolist():  # Each is its own bin.
            dense[place[feature_of[column]]] = table.column(column).nan_to_num(GAP_BIN).byte()

        def bin_columns(chunk: tuple[Tensor, Columns]) -> tuple[Tensor, ...]:
            features, columns = feature_of[chunk[0].to(device)], chunk[1]
            ordered = sort_columns(columns, engine, with_rows=masses is not None)
            ranges = _find_ranges(*_distinct_values(ordered, masses, n_rows), max_bins)
            codes = engine.find_bins(columns.values, columns.starts, ranges.highest, ranges.starts)
            n_bins[features] = ranges.starts.diff()
            if columns.rows is None:
                dense.index_copy_(0, place[features], codes.view(-1, n_rows))
                return ranges.lowest, ranges.highest, *nothing[2:]
            zeros = codes[columns.starts[:-1]].minimum((n_bins[features] - 1).clamp(min=0).byte())
            is_listed = (codes != zeros[columns.owners()]) & (columns.rows < n_rows)
            listed = is_listed.nonzero()[:, 0]
            common[features] = zeros
            sizes[features + 1] = torch.searchsorted(listed, columns.starts).diff()
            return ranges.lowest, ranges.highest, columns.rows[listed].int(), codes[listed]

        zero = torch.zeros(1, dtype=torch.float64, device=device)  # Keeps every lookup in range.
        nothing = zero, zero, zero[:0].int(), zero[:0].byte()
        chunks = read_columns(table, used & (levels == 0), engine.chunk_cells)
        parts = zip(*threads.stream(bin_columns, chunks), nothing, strict=True)
        lowest, highest, rows, codes = map(torch.cat, parts)
        starts = torch.cat([n_bins.new_zeros(1), (n_bins * ~is_subset).cumsum(0)])
        self.ranges = BinRanges(lowest, highest, starts)
        self.bins = SparseBins(
            dense, place, common, sizes.cumsum(0), rows, codes, n_bins, is_subset
        )
        self.columns = used.nonzero()[:, 0].to(device, torch.int32)

    def decode(self, tests: Tensor) -> dict[str, Tensor]:
        """The `feature`, `threshold` and `flags` of Trees, from (nodes, 4) tests on bins."""
        feature, low, high, gaps_right = tests.unbind(1)
        parts_gaps = high == GAP_BIN  # From all values; or nothing, in a tree that never split.
        is_subset = self.bins.is_subset.index_select(0, feature) & ~parts_gaps
        first_bin, has_values = (
            self.ranges.starts.index_select(0, feature),
            ~is_subset & ~parts_gaps,
        )
        below = self.ranges.highest.index_select(0, (first_bin + low) * has_values)
        above = self.ranges.lowest.index_select(0, (first_bin + high) * has_values)
        threshold = torch.where(is_subset, low.double(), midpoint(below, above))
        return {
            "feature": self.columns.index_select(0, feature),
            "threshold": threshold.masked_fill_(parts_gaps, torch.inf),
            "flags": gaps_right.byte() * GAPS_RIGHT + is_subset.byte() * SUBSET,
        }


def midpoint(low: Tensor, high: Tensor) -> Tensor:
    """A threshold with `low` at or below it and `high` above, infinities included."""
    middle = (low / 2 + high / 2).nan_to_num(nan=0.0, neginf=-torch.inf)
    return torch.where(middle < high, middle, low)


def _distinct_values(
    ordered: Columns, masses: Tensor | None, n_rows: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Each column's distinct values, the whole-number mass of each, and where columns start."""
    ends = ends_of_runs(ordered).nonzero()[:, 0]
    starts, firsts = torch.searchsorted(ends, ordered.starts), ordered.starts[:-1]
    if ordered.rows is None:
        through, before = ends + 1, firsts
    else:
        masses = ends.new_ones(n_rows) if masses is None else masses
        mass = torch.cat([masses, masses.new_zeros(1)])[ordered.rows]
        if ordered.is_sparse:
            mass[ordered.rows == n_rows] = masses.sum() - _sum_runs(mass, ordered.starts)
        running = mass.cumsum(0)
        through, before = running[ends], running[firsts] - mass[firsts]
    previous, filled = through.roll(1), starts.diff() > 0
    previous[starts[:-1][filled]] = before[filled]  # Skips the last column's gaps.
    values, mass = ordered.values[ends], through - previous
    if ordered.is_sparse:  # A column that stores every row has no zero to stand in for.
        present = mass.nonzero()[:, 0]
        return values[present], mass[present], torch.searchsorted(present, starts)
    return values, mass, starts


def _find_ranges(values: Tensor, mass: Tensor, starts: Tensor, max_bins: int) -> BinRanges:
    sizes = starts.diff()
    crowded = sizes > max_bins
    if not crowded.any():
        return BinRanges(values.double(), values.double(), starts)

    def spread(per_column: Tensor) -> Tensor:
        if len(sizes) == 1:
            return per_column
        return per_column.repeat_interleave(sizes, output_size=len(values))

    # A value counts for at most two bins' worth. That gives a common one a bin to itself and
    # leaves the other bins to the rare values.
    for _ in range(8):
        cap = spread(2 * _sum_runs(mass, starts) // max_bins + 1)
        is_heavy = mass > 2 * cap
        if not is_heavy.any():
            break
        mass = torch.where(spread(_sum_runs(is_heavy.long(), starts) > 0), mass.minimum(cap), mass)
    mass = torch.where(values.isinf(), cap, mass)

    doubled_centres = 2 * mass.cumsum(0) - mass
    totals = _sum_runs(mass, starts)
    offsets = (2 * totals[crowded, None] * _quantiles(max_bins).to(mass.device)).long()
    cuts = torch.searchsorted(
        doubled_centres, 2 * (totals.cumsum(0) - totals)[crowded, None] + offsets
    )
    opens_bin = torch.cat([spread(~crowded).expand(len(values)), crowded.new_ones(1)])
    opens = (
        opens_bin.index_fill_(0, cuts.view(-1), True).index_fill_(0, starts, True).nonzero()[:, 0]
    )
    lowest, highest = values[opens[:-1]], values[opens[1:] - 1]
    return BinRanges(lowest.double(), highest.double(), torch.searchsorted(opens, starts))


@cache
def _quantiles(max_bins: int) -> Tensor:
    """Even shares, with the outer two halved again and again, because extremes often matter."""
    n_tail = _TAIL_CUTS if max_bins >= 64 else 0
    n_even = max_bins - 2 * n_tail
    tail = [0.5**step / n_even for step in range(1, n_tail + 1)]
    shares = [*tail, *(step / n_even for step in range(1, n_even)), *(1 - share for share in tail)]
    return torch.tensor(shares, dtype=torch.float64, device=CPU)


def _sum_runs(mass: Tensor, starts: Tensor) -> Tensor:
    if len(starts) == 2:
        return mass.sum(0, keepdim=True)
    return torch.cat([mass.new_zeros(1), mass.cumsum(0)])[starts].diff()
