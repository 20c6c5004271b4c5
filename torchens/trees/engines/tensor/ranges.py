"""Where to cut sorted columns into bins."""

import torch
from torch import Tensor

from torchens.trees.layout import CAPPING_ROUNDS, BinRanges, Columns
from torchens.trees.runs import starts_of


def distinct_values(
    ordered: Columns, masses: Tensor | None, n_rows: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Each column's distinct values, the whole-number mass of each, and where columns start."""
    ends = ordered.ends_of_runs().nonzero()[:, 0]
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


def find_ranges(values: Tensor, mass: Tensor, starts: Tensor, shares: Tensor) -> BinRanges:
    sizes, max_bins = starts.diff(), len(shares) + 1
    crowded = sizes > max_bins
    if not crowded.any():
        return BinRanges(values.double(), values.double(), starts)

    def spread(per_column: Tensor) -> Tensor:
        if len(sizes) == 1:
            return per_column
        return per_column.repeat_interleave(sizes, output_size=len(values))

    # A value counts for at most two bins' worth. That gives a common one a bin to itself and
    # leaves the other bins to the rare values.
    for _ in range(CAPPING_ROUNDS):
        cap = spread(2 * _sum_runs(mass, starts) // max_bins + 1)
        is_heavy = mass > 2 * cap
        if not is_heavy.any():
            break
        mass = torch.where(spread(_sum_runs(is_heavy.long(), starts) > 0), mass.minimum(cap), mass)
    mass = torch.where(values.isinf(), cap, mass)

    doubled_centres = 2 * mass.cumsum(0) - mass
    totals = _sum_runs(mass, starts)
    offsets = (2 * totals[crowded, None] * shares).long()
    cuts = torch.searchsorted(
        doubled_centres, 2 * (totals.cumsum(0) - totals)[crowded, None] + offsets
    )
    opens_bin = torch.cat([spread(~crowded).expand(len(values)), crowded.new_ones(1)])
    opens = (
        opens_bin.index_fill_(0, cuts.view(-1), True).index_fill_(0, starts, True).nonzero()[:, 0]
    )
    lowest, highest = values[opens[:-1]], values[opens[1:] - 1]
    return BinRanges(lowest.double(), highest.double(), torch.searchsorted(opens, starts))


def _sum_runs(mass: Tensor, starts: Tensor) -> Tensor:
    if len(starts) == 2:
        return mass.sum(0, keepdim=True)
    return starts_of(mass)[starts].diff()
