"""Turning columns into bins of about equal weight, from all rows and by rank alone."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from torchens.core import threads
from torchens.data.table import CPU, Table
from torchens.trees.columns import Columns, ends_of_runs, read_columns, sort_columns
from torchens.trees.engines import Engine
from torchens.trees.layout import GAP_BIN, Bins
from torchens.trees.quantise import whole_weights

_TAIL_CUTS = 4


class BinRanges(NamedTuple):
    """The least and greatest value in each bin, feature after feature."""

    lowest: Tensor  # (bins,) float64
    highest: Tensor  # (bins,) float64
    starts: Tensor  # (features + 1,) int64


def bin_table(
    table: Table, used: Tensor, weights: Tensor | None, max_bins: int, engine: Engine
) -> tuple[Bins, BinRanges]:
    """Bin the columns that the host mask `used` picks. Categories are their own bins."""
    device, n_rows = table.device, table.n_rows
    levels = torch.tensor(table.levels, device=CPU)
    feature_of = (used.cumsum(0) - 1).to(device)
    by_column = torch.empty(int(used.sum()), n_rows, dtype=torch.uint8, device=device)
    n_bins = levels[used].to(device)
    is_subset = n_bins > 0
    masses = None if weights is None else whole_weights(weights, bits=40)

    for column in (used & (levels > 0)).nonzero()[:, 0].tolist():
        by_column[feature_of[column]] = table.column(column).nan_to_num(GAP_BIN).to(torch.uint8)

    def bin_columns(chunk: tuple[Tensor, Columns]) -> BinRanges:
        features, columns = feature_of[chunk[0].to(device)], chunk[1]
        ordered = sort_columns(columns, engine, with_rows=masses is not None)
        ranges = _find_ranges(*_distinct_values(ordered, masses, n_rows), max_bins)
        codes = engine.find_bins(columns.values, columns.starts, ranges.highest, ranges.starts)
        if columns.rows is None:
            by_column[features] = codes.view(-1, n_rows)
        else:
            by_column[features] = codes[columns.starts[:-1], None]
            stored = columns.rows < n_rows
            by_column[features[columns.owners()[stored]], columns.rows[stored]] = codes[stored]
        n_bins[features] = ranges.starts.diff()
        return ranges

    chunks = read_columns(table, used & (levels == 0), engine.chunk_cells)
    parts = list(threads.stream(bin_columns, chunks))
    none = torch.zeros(1, dtype=torch.float64, device=device)  # Keeps every lookup in range.
    ranges = BinRanges(
        torch.cat([*(part.lowest for part in parts), none]),
        torch.cat([*(part.highest for part in parts), none]),
        torch.cat([n_bins.new_zeros(1), (n_bins * ~is_subset).cumsum(0)]),
    )
    return Bins(engine.transpose(by_column), by_column, n_bins, is_subset), ranges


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
        if not (mass > 2 * cap).any():
            break
        mass = mass.minimum(cap)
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
