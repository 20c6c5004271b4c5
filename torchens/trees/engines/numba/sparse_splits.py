"""The same search as in `splits`, on the stored cells of a sparse table alone.

A feature's histogram starts with the whole node in the bin of its zeros, and each stored cell
moves one sample out. A large node finds those cells down the columns that it draws. In a small one
most columns are constant, so it reads its own rows instead, and chains their cells by feature.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from torch import Tensor

from torchens.trees import newton
from torchens.trees.engines.numba.instructions import count_bits, lowest_bit
from torchens.trees.engines.numba.jit import Array, called, i64, inlined, kernel, u
from torchens.trees.engines.numba.node_sums import ONE_ROW
from torchens.trees.engines.numba.splits import (
    MAX_CUTS,
    first_draw,
    keep_best,
    line_up,
    open_node,
    split_node,
)
from torchens.trees.layout import FEATURE, GAP_BIN, KEY, START, STOP, Growth, SparseBins
from torchens.trees.rules import LOW_32

_NEXT, _SAMPLE, _CODE = range(3)


class StoredBins(NamedTuple):
    """In place of `Bins`: the cells outside their features' common bins, in both orders."""

    by_row: tuple[Array, ...]  # Starts, features and bins
    by_column: tuple[Array, ...]  # Starts, rows and bins
    common: Tensor
    n_bins: Tensor
    is_subset: Tensor

    @classmethod
    def of(cls, bins: SparseBins) -> "StoredBins":
        starts, rows, codes = (part.numpy() for part in (bins.starts, bins.rows, bins.codes))
        shape = bins.dense.shape[1], len(bins.n_bins)
        turned = sparse.csc_array((codes, rows, starts), shape).tocsr()
        by_row = turned.indptr.astype(np.int64), turned.indices.astype(np.int32), turned.data
        return cls(by_row, (starts, rows, codes), bins.common, bins.n_bins, bins.is_subset)


class Lists(NamedTuple):
    """A turn is a feature's place in the order in which a node draws them."""

    places: Array  # (orders, features): each feature's place in `feature_orders`, or -1
    sample_of: Array  # (rows,): each row's place in a large node; all -1 between nodes
    turns: Array  # A bit for each turn that may have stored cells in the node
    heads: Array  # (turns,): the first link of each one's chain
    chains: Array  # (stored cells, 3)
    listed: Array  # (rows + 1, 3): one feature's stored cells in the node
    seen: Array  # (4,): a bit for each bin; all zero between features
    column: Array  # (rows,): the bins of the feature that splits the node


def new_lists(growth: Growth) -> Iterator[Lists]:
    """One for each thread."""
    orders, (starts, _, codes) = growth.feature_orders.numpy(), growth.bins.by_row
    places, n_rows = np.full((len(orders), len(growth.bins.n_bins)), -1, np.int32), len(starts) - 1
    np.put_along_axis(places, orders, np.arange(orders.shape[1]), 1)
    while True:
        yield Lists(
            places,
            sample_of=np.full(n_rows, -1, np.int32),
            turns=np.empty(orders.shape[1] // 64 + 1, np.int64),
            heads=np.empty(orders.shape[1], np.int32),
            chains=np.empty((len(codes), 3), np.int32),
            listed=np.empty((n_rows + 1, 3), np.int32),
            seen=np.zeros(4, np.int64),
            column=np.empty(n_rows, np.uint8),
        )


@kernel
def best_splits(
    growth: Any, frontier: Array, may_split: bool, scratch: Any, lists: Any, found: Array
) -> None:
    for node in range(len(frontier)):
        start, key, result = frontier[node, START], frontier[node, KEY], found[node]
        samples = growth.samples[start : frontier[node, STOP]]
        width, unit = open_node(growth, samples, may_split, scratch, result)
        if width == 0:
            continue
        is_small = _is_small(growth, len(samples))
        if is_small:
            _chain_cells(growth, samples, key, lists)
        else:
            lists.turns[:] = -1
            for i in range(len(samples)):
                lists.sample_of[u(samples[i] & LOW_32)] = i
        score, turn = _search(growth, samples, key, is_small, width, scratch, lists, result)
        if score >= 0:
            for sample in samples:
                lists.column[u(sample & LOW_32)] = growth.bins.common[u(result[FEATURE])]
            for j in range(_list_cells(growth.bins, result[FEATURE], turn, is_small, lists)):
                row = samples[u(lists.listed[j, _SAMPLE])] & LOW_32
                lists.column[u(row)] = lists.listed[j, _CODE]
            split_node(
                growth, samples, start, lists.column, 0, 1, score, width, unit, scratch, result
            )
        for i in range(0 if is_small else len(samples)):
            lists.sample_of[u(samples[i] & LOW_32)] = -1


@inlined
def _is_small(growth: Any, n_samples: int) -> bool:
    """Whether its rows cost less to read than the columns that it would have to look through."""
    starts, n_features = growth.bins.by_row[0], growth.feature_orders.shape[1]
    n_own = starts[-1] * n_samples / (len(starts) - 1)
    return 3 * n_own * min(n_features, n_own / 3) <= growth.rule.max_features * starts[-1]


@inlined
def _chain_cells(growth: Any, samples: Array, key: int, lists: Any) -> None:
    (starts, features, codes), (order, first) = growth.bins.by_row, first_draw(growth, key)
    lists.turns[:], link = 0, 0
    for i in range(len(samples)):
        row = samples[i] & LOW_32
        for cell in range(starts[u(row)], starts[u(row + 1)]):
            place = lists.places[order, u(features[u(cell)])]
            if place >= 0:
                turn = place - first + len(lists.heads) * (place < first)
                word, chain = lists.turns[u(turn >> 6)], lists.chains[u(link)]
                chain[_NEXT] = lists.heads[u(turn)] | ((word >> (turn & 63) & 1) - 1)
                chain[_SAMPLE], chain[_CODE] = i, codes[u(cell)]
                lists.turns[u(turn >> 6)], lists.heads[u(turn)] = word | 1 << (turn & 63), link
                link += 1


@inlined
def _search(
    growth: Any,
    samples: Array,
    key: int,
    is_small: bool,
    width: int,
    scratch: Any,
    lists: Any,
    result: Array,
) -> tuple[float, int]:
    """The best test's score or -1, and its feature's turn."""
    (order, first), n_turns = first_draw(growth, key), len(lists.heads)
    draws_left = 1 if len(samples) == 2 else growth.rule.max_features
    best, n_cuts, n_lines, word, bits = -1.0, 0, 0, 0, lists.turns[0]
    while True:
        while bits == 0 and word + 1 < len(lists.turns):
            word, bits = word + 1, lists.turns[u(word + 1)]
        turn, bits = 64 * word + lowest_bit(bits), bits & (bits - 1)
        is_over = turn >= n_turns or draws_left == 0
        if is_over or n_cuts >= MAX_CUTS:
            best, n_cuts, n_lines = keep_best(growth, width, scratch, n_cuts, best, result), 0, 0
        if is_over:
            place = lists.places[order, u(max(result[FEATURE], 0))]
            return best, place - first + n_turns * (place < first)
        place = first + turn - n_turns * (first + turn >= n_turns)
        feature = i64(growth.feature_orders[order, u(place)])
        count = _list_cells(growth.bins, feature, turn, is_small, lists)
        size = _sum_listed(growth, samples, feature, count, width, scratch, lists, n_cuts, key)
        if size:
            draws_left -= 1
            n_cuts, n_lines = line_up(growth, feature, size, width, scratch, n_cuts, n_lines, key)


@called
def _list_cells(bins: Any, feature: int, turn: int, is_small: bool, lists: Any) -> int:
    (starts, rows, codes), listed, count = bins.by_column, lists.listed, 0
    link = lists.heads[u(turn)] if is_small else -1
    while link >= 0:
        link, listed[u(count), _SAMPLE], listed[u(count), _CODE] = _link(lists.chains, link)
        count += 1
    for cell in range(starts[u(feature)], 0 if is_small else starts[u(feature + 1)]):
        sample = lists.sample_of[u(rows[u(cell)])]
        listed[u(count), _SAMPLE], listed[u(count), _CODE] = sample, codes[u(cell)]
        count += sample >= 0
    return count


@inlined
def _link(chains: Array, link: int) -> tuple[int, int, int]:
    return chains[u(link), _NEXT], chains[u(link), _SAMPLE], chains[u(link), _CODE]


@inlined
def _sum_listed(
    growth: Any,
    samples: Array,
    feature: int,
    count: int,
    width: int,
    scratch: Any,
    lists: Any,
    at: int,
    key: int,
) -> int:
    """As `sum_cells` or `sum_sides`; or 0, for a feature that is constant in the node."""
    cells, listed, common = scratch.cells, lists.listed, i64(growth.bins.common[u(feature)])
    first = common if count < len(samples) else i64(listed[0, _CODE])
    low, high, varies = first, (first + 1) & 255, False  # A gap wraps round to 0.
    for j in range(count):
        code = i64(listed[j, _CODE])
        low, high, varies = min(low, code), max(high, (code + 1) & 255), varies | (code != first)
    if not varies:
        return 0
    cut = low + newton.random_cut(key, feature, high - 1 - low) if growth.rule.is_random else -1
    home = width * _mark(common, cut, lists.seen)
    for k in range(width):
        cells[u(home + k)] = scratch.total[k]
    for j in range(count):
        i, cell = u(listed[j, _SAMPLE]), width * _mark(i64(listed[j, _CODE]), cut, lists.seen)
        _move(cells, home, cell, 0, ONE_ROW + (samples[i] >> 32))
        if growth.rule.n_classes and width > 2:
            _move(cells, home, cell, scratch.columns[i], samples[i] >> 32)
        else:
            for k in range(width - 1):
                _move(cells, home, cell, 1 + k, scratch.amounts[i, k])
    end = at
    for word in range(4):
        for _ in range(count_bits(lists.seen[word])):
            occupied = 64 * word + lowest_bit(lists.seen[word])
            scratch.cut_bins[u(end)] = occupied
            end += cells[u(occupied * width)] != 0
            lists.seen[word] &= lists.seen[word] - 1
    return end - at


@inlined
def _mark(code: int, cut: int, seen: Array) -> int:
    """Note the bin that a code counts in, which with a random cut is the one on its side."""
    code = code if cut < 0 or code == GAP_BIN else cut + (code > cut)
    seen[u(code >> 6)] |= 1 << (code & 63)
    return code


@inlined
def _move(cells: Array, source: int, target: int, k: int, amount: int) -> None:
    cells[u(source + k)] -= amount
    cells[u(target + k)] += amount
