"""Kernels that prepare rows: sort keys, bins and bootstrap samples."""

import numpy as np

from torchens.trees.engines.numba.jit import Array, i64, kernel, u
from torchens.trees.layout import GAP_BIN
from torchens.trees.rules import draw_below


@kernel
def pack_sort_keys(bits: Array, keys: Array) -> None:
    """Put float32 `bits` above their row, as int64 that sort as the floats do, gaps last."""
    for column in range(bits.shape[0]):
        for row in range(bits.shape[1]):
            value = i64(bits[column, row])
            size = value & 0x7FFFFFFF
            rank = 0x7FFFFFFF if size > 0x7F800000 else -size if value < 0 else size
            keys[column, row] = (rank << 32) | row


@kernel
def find_bins(
    values: Array,
    starts: Array,
    highest: Array,
    firsts: Array,
    edges: Array,
    found: Array,
    codes: Array,
) -> None:
    """Binary searches without branches, a block of them in step."""
    for column in range(len(starts) - 1):
        n_edges, top = firsts[column + 1] - firsts[column] - 1, 1
        while 2 * top <= n_edges:
            top *= 2
        for i in range(2 * top):
            edges[i] = highest[firsts[column] + i] if i < n_edges else np.inf
        for first in range(starts[column], starts[column + 1], len(found)):
            block = values[first : min(first + len(found), starts[column + 1])]
            for i in range(len(block)):
                found[i] = top * (edges[u(top - 1)] < block[i])
            step = top >> 1
            while step:
                for i in range(len(block)):
                    found[i] += step * (edges[u(found[i] + step - 1)] < block[i])
                step >>= 1
            for i in range(len(block)):
                codes[u(first + i)] = found[i] if block[i] == block[i] else GAP_BIN


@kernel
def bootstrap(keys: Array, n_draws: int, odds: Array, drawn: Array, counts: Array) -> None:
    """Count draws into (keys, rows). Hashing a block at a time lets it vectorise."""
    n_rows = counts.shape[1]
    limit = odds[-1] if len(odds) else n_rows
    for tree in range(len(keys)):
        key = keys[tree]
        for first in range(0, n_draws, len(drawn)):
            size = min(len(drawn), n_draws - first)
            for i in range(size):
                drawn[i] = draw_below(key, first + i, limit)
            for i in range(size):
                row = drawn[i]
                if len(odds):
                    row, width = 0, n_rows
                    while width > 1:
                        row += (width >> 1) * (odds[u(row + (width >> 1) - 1)] <= drawn[i])
                        width -= width >> 1
                counts[tree, u(row)] += 1


@kernel
def list_samples(weights: Array, samples: Array, starts: Array) -> None:
    """Every row is written and only weighted ones are kept, so `samples` has a spare row."""
    size = 0
    for tree in range(weights.shape[0]):
        for row in range(weights.shape[1]):
            weight = weights[tree, row]
            samples[u(size), 0], samples[u(size), 1] = row, weight
            size += weight > 0
        starts[tree + 1] = size
