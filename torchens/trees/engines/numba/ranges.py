"""Where to cut sorted columns into bins, one column after another."""

import numpy as np

from torchens.trees.engines.numba.jit import Array, i64, inlined, kernel, u
from torchens.trees.layout import CAPPING_ROUNDS

_LEAP = 32  # Along a run of equal values.


@kernel
def find_ranges(
    values: Array,
    starts: Array,
    rows: Array,
    masses: Array,
    n_rows: int,
    shares: Array,
    runs: Array,
    found: Array,
    firsts: Array,
) -> None:
    """Fill `found` with each bin's least and greatest value. `rows` and `masses` may be empty."""
    whole, n_bins = n_rows - len(masses), 0
    for mass in masses:
        whole += mass
    for column in range(len(starts) - 1):
        span = slice(starts[column], starts[column + 1])
        own = values[span]
        size = _list_runs(own, rows[span], masses, n_rows, whole, runs)
        ends, sizes, is_crowded = runs[0, :size], runs[1, :size], size > len(shares) + 1
        total = _cap(own, ends, sizes, len(shares) + 1) if is_crowded else 0
        cut = before = mark = 0
        for run in range(size):
            centre = 2 * before + sizes[run]  # Doubled, to stay whole.
            before += sizes[run]
            if centre >= mark:
                if run:
                    found[1, n_bins - 1] = own[ends[run - 1]]
                found[0, n_bins], n_bins = own[ends[run]], n_bins + 1
                while is_crowded and centre >= mark:
                    mark = i64(2 * total * shares[cut]) if cut < len(shares) else 4 * total
                    cut += 1
        if size:
            found[1, n_bins - 1] = own[ends[size - 1]]
        firsts[column + 1] = n_bins


@inlined
def _list_runs(
    values: Array, rows: Array, masses: Array, n_rows: int, whole: int, runs: Array
) -> int:
    """List the last entry and the mass of each distinct value that has any, and count them."""
    size, stop, unlisted, mass = 0, len(values), whole, 0
    while stop and values[stop - 1] != values[stop - 1]:
        stop -= 1
    for row in rows:
        if row < n_rows:
            unlisted -= masses[u(row)] if len(masses) else 1
    i = -1
    while i + 1 < stop:
        i += 1
        while not len(rows) and i + _LEAP < stop and values[u(i)] == values[u(i + _LEAP)]:
            i, mass = i + _LEAP, mass + _LEAP
        if len(rows) and rows[i] == n_rows:
            mass += unlisted
        else:
            mass += masses[u(rows[i])] if len(masses) else 1
        runs[0, u(size)], runs[1, u(size)] = i, mass
        is_last = i64(i + 1 == stop or values[i] != values[u(i + 1)])
        size, mass = size + (is_last & (mass > 0)), mass & (is_last - 1)
    return size


@inlined
def _cap(values: Array, ends: Array, sizes: Array, max_bins: int) -> int:
    """Let a value count for at most two bins' worth, and an infinity for that. Returns the sum."""
    cap = 0
    for _ in range(CAPPING_ROUNDS):
        total = most = 0
        for size in sizes:
            total, most = total + size, max(most, size)
        cap = 2 * total // max_bins + 1
        if most <= 2 * cap:
            break
        for i in range(len(sizes)):
            sizes[i] = min(sizes[i], cap)
    for run in (0, len(sizes) - 1):
        sizes[run] = cap if np.isinf(values[ends[run]]) else sizes[run]
    total = 0
    for size in sizes:
        total += size
    return total
