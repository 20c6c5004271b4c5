"""How a table's bins are laid out for histograms, and the space that trees are grown in.

Features are put in groups, each summed and searched as one task, with cells that stay in cache.
A feature that is mostly in one bin joins a sparse group, where each row lists only its other
cells; the common bin is what remains of the node. That covers one-hot and sparse tables alike.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from torchens import ranks
from torchens.trees.engines.numba.jit import Array, kernel, u
from torchens.trees.layout import GAP_BIN

BLOCK = 1024  # Rows. Float sums are made block by block, so threads do not change them.
MAX_CUTS = 2048

_DENSE_GROUP_CELLS = 1 << 13
_DENSE_GROUP_FEATURES = 64
_SPARSE_GROUP_CELLS = (1 << 16) - 256
_RARE = 0.5  # A feature with less than this share of its rows outside one bin may be sparse.
_LIST_COST = 6  # What a row's list costs beyond its cells, in cells.
_KEPT_WORDS = 1 << 24  # Of the histograms that wait to be subtracted from.

# Columns of Space.nodes, after the four of a test. A node's children are CHILD and CHILD + 1.
CHILD, DEPTH, NODE_KEY, KEPT, NUMBER, IS_OPEN, IS_PARTED = range(4, 11)
NODE_GAIN, LEAST, MOST = range(3)  # Columns of Space.reals.
# Columns of Space.job: what the tasks that are posted for a tree need to know.
SLOT, ROUND_KEY, IS_RANDOM, TREE_INDEX, TREE_KEY, N_NODES, SMALL, LARGE, SUBTRACTS = range(9)
IS_SUMMED, N_PAIRS = 9, 10
SIZES, ROOT, HISTOGRAMS = range(3)  # What is to be added up over the ranks.
G_SCALE, H_SCALE, L2, SMOOTHING = range(4)  # Columns of Space.units.


class Plan(NamedTuple):
    features: Array  # (features,): group after group, without those that are all zeros
    first_cell: Array  # (features + 1,) uint32, in that order; a feature's last cell is for gaps
    common_cell: Array  # (features,), in that order; -1 in a dense group
    groups: Array  # (groups, 3): first and end in `features`; its row of `row_starts`, or -1
    by_row: Array  # (rows, features in dense groups) uint8: cells, from each feature's first
    place_in_row: Array  # (features,): its column of `by_row` if the bins have no other, or -1
    row_starts: Array  # (sparse groups, rows + 1)
    row_cells: Array  # (entries,) uint16: cells, from the group's first


class Space(NamedTuple):
    """For each tree that is grown at the same time; the last few arrays are for each thread."""

    job: Array  # (spaces, 16)
    units: Array  # (spaces, 8)
    words: Array  # (spaces, rows, width), but one output's word is stored without its count
    rows: Array  # (spaces, 2, rows) uint32: the lists, and spare room to partition them
    column: Array  # (spaces, rows) uint8: a sparse feature's bins xor its common one, else zeros
    histograms: Array  # (spaces, kept, cells * width)
    free: Array  # (spaces, kept + 1): how many histograms are free, then which
    nodes: Array  # (spaces, nodes, 12)
    reals: Array  # (spaces, nodes, 3)
    sums: Array  # (spaces, nodes, 2, width): of the node, and of the left side of its best split
    joinable: Array  # (spaces, nodes, words): the groups that hold every feature on its path
    spans: Array  # (spaces, shards, nodes, 4): start and stop of its summed rows, then the others
    waiting: Array  # (spaces, nodes)
    pairs: Array  # (spaces, nodes, 4): new nodes' parent, smaller, larger, and whether it subtracts
    found: Array  # (spaces, groups, 2, 8 + width): a test, its score's bits, its left sums
    block_sums: Array  # (blocks, outputs + 1, 2): sizes of gradients and Hessians; then losses
    lefts: Array  # (threads, width, cuts)
    scores: Array  # (threads, cuts) float32
    lines: Array  # (threads, cuts, 4)
    levels: Array  # (threads, cuts) int32
    floats: Array  # (threads, 4, BLOCK)


def make_plan(bins: Any, least_groups: int) -> Plan:
    n_rows, n_cells = bins.dense.shape[1], bins.n_bins + 1
    is_stored = bins.place >= 0
    common, listed = bins.common.copy(), np.diff(bins.starts) / n_rows
    common[is_stored], listed[is_stored] = _common_bins(bins.dense)
    if ranks.shares_rows():  # Their histograms must have one layout.
        common, listed = ranks.agreed((common, listed))
    is_rare = is_stored & (listed < _RARE)
    is_worth_it = not is_stored.all() or (1 - 2 * listed[is_rare]).sum() > _LIST_COST
    is_sparse = ~is_stored | (is_rare & is_worth_it)

    is_empty = ~is_stored & (listed == 0) & (not ranks.shares_rows())  # As most hashed ones are.
    is_empty[:1] = False  # There must be a group.
    dense, others = np.flatnonzero(~is_sparse), np.flatnonzero(is_sparse & ~is_empty)
    features = np.concatenate([dense, others])
    first_cell = np.concatenate([[0], np.cumsum(n_cells[features])])
    work = np.array([len(dense), 2 * listed[others].sum() + _LIST_COST * bool(len(others))])
    n_dense, n_sparse = np.round(least_groups * work / work.sum()).astype(int)
    n_dense = max(n_dense, -(-len(dense) // _DENSE_GROUP_FEATURES))
    groups = [(*ends, -1) for ends in _divide(n_cells[dense], n_dense, _DENSE_GROUP_CELLS, False)]

    row_starts, row_cells, n_entries = [], [np.empty(0, np.uint16)], 0
    for index, ends in enumerate(_divide(n_cells[others], n_sparse, _SPARSE_GROUP_CELLS, True)):
        starts, cells = _list_cells(bins, others[slice(*ends)], common)
        groups.append((len(dense) + ends[0], len(dense) + ends[1], index))
        row_starts.append(starts + np.int64(n_entries))
        row_cells.append(cells)
        n_entries += len(cells)

    by_row = np.empty((n_rows, len(dense)), np.uint8)
    _gather_rows(bins.dense, bins.place[dense], bins.n_bins[dense], by_row)
    common_cell = np.where(is_sparse, np.minimum(common, bins.n_bins), -1)[features]
    return Plan(
        *(features, first_cell.astype(np.uint32), common_cell, np.array(groups), by_row),
        np.full(len(n_cells), -1, np.int64),
        np.array(row_starts, np.int64).reshape(-1, n_rows + 1),
        np.concatenate(row_cells),
    )


def make_space(state: Any, plan: Plan, n_spaces: int, n_shards: int, n_threads: int) -> Space:
    (n_outputs, n_rows), rule = state.raw.shape, state.rule
    width = state.values.shape[3] + state.has_counts
    width = width if width <= 2 else -(-width // 4) * 4
    n_nodes, n_words = 2 * state.tests.shape[2] + 1, int(plan.first_cell[-1]) * width
    n_wanted = n_nodes if ranks.shares_rows() else rule.max_depth  # A level's, or a path's.
    n_kept = 2 + min(rule.max_leaves or n_wanted, n_nodes, _KEPT_WORDS // n_words)
    n_cuts = MAX_CUTS + 2 * (GAP_BIN + 1)

    def each(*shape: int, dtype: Any = np.int64) -> Array:
        return np.zeros((n_spaces, *shape), dtype)

    return Space(
        job=each(16),
        units=each(8, dtype=float),
        words=each(n_rows, 1 if state.values.shape[3] == 1 else width),
        rows=each(2, n_rows, dtype=np.uint32),
        column=each(n_rows, dtype=np.uint8),
        histograms=each(n_kept, n_words),
        free=each(n_kept + 1),
        nodes=each(n_nodes, 12),
        reals=each(n_nodes, 3, dtype=float),
        sums=each(n_nodes, 2, width),
        joinable=each(n_nodes, rule.groups.shape[1]),
        spans=each(n_shards, n_nodes, 4),
        waiting=each(n_nodes),
        pairs=each(n_nodes, 4),
        found=each(max(len(plan.groups), n_shards), 2, 8 + width),
        block_sums=np.zeros((-(-n_rows // BLOCK), n_outputs + 1, 2)),
        lefts=np.empty((n_threads, width, n_cuts), np.int64),
        scores=np.empty((n_threads, n_cuts), np.float32),
        lines=np.empty((n_threads, n_cuts, 4), np.int64),
        levels=np.empty((n_threads, n_cuts), np.int32),
        floats=np.empty((n_threads, 4, BLOCK)),
    )


def _common_bins(dense: Array) -> tuple[Array, Array]:
    """Each column's likely commonest bin, and about what share of its rows are in others."""
    probes = np.sort(dense[:, :: max(1, dense.shape[1] // 256)], kind="stable")
    middle = probes[:, probes.shape[1] // 2]
    return middle, (probes != middle[:, None]).mean(1)


def _divide(n_cells: Array, least: int, most_cells: int, by_cells: bool) -> list[tuple[int, int]]:
    """Runs of features, even in their cells or else in their number."""
    if len(n_cells) == 0:
        return []
    n_groups = max(least, -(-int(n_cells.sum()) // most_cells))
    sizes = n_cells if by_cells else np.ones_like(n_cells)
    group = (np.cumsum(sizes) - sizes) * n_groups // sizes.sum()
    return list(pairwise([0, *(np.flatnonzero(np.diff(group)) + 1).tolist(), len(n_cells)]))


def _list_cells(bins: Any, features: Array, common: Array) -> tuple[Array, Array]:
    """For each row, the cells of these features that are not their common ones."""
    first = np.cumsum(bins.n_bins[features] + 1) - bins.n_bins[features] - 1
    n_rows = bins.dense.shape[1]
    starts = np.zeros(len(features) + 1, np.int64)
    _list_columns(
        bins, features, common, first, starts, np.empty(0, np.int32), np.empty(0, np.uint16)
    )
    rows, cells = np.empty(starts[-1] + 1, np.int32), np.empty(starts[-1] + 1, np.uint16)
    _list_columns(bins, features, common, first, starts, rows, cells)
    starts = starts.astype(sparse.get_index_dtype(maxval=len(rows)))
    by_row = sparse.csc_array((cells[:-1], rows[:-1], starts), (n_rows, len(features))).tocsr()
    return by_row.indptr, by_row.data


@kernel
def _list_columns(
    bins: Any,
    features: Array,
    common: Array,
    first: Array,
    starts: Array,
    rows: Array,
    cells: Array,
) -> None:
    """Fill the three arrays of a CSC matrix, which have a spare entry; or if empty, `starts`."""
    size = 0
    for index, feature in enumerate(features):
        n_bins, place, usual = bins.n_bins[feature], bins.place[feature], common[feature]
        for entry in range(bins.starts[feature], bins.starts[feature + 1]):
            if len(rows):
                rows[size] = bins.rows[entry]
                cells[size] = first[index] + min(bins.codes[entry], n_bins)
            size += 1
        for row in range(bins.dense.shape[1] if place >= 0 else 0):
            code = bins.dense[u(place), row]
            if len(rows):
                rows[u(size)], cells[u(size)] = row, first[index] + min(code, n_bins)
            size += code != usual
        starts[index + 1] = size


@kernel
def _gather_rows(dense: Array, places: Array, n_bins: Array, by_row: Array) -> None:
    for first in range(0, len(by_row), 256):  # In strips whose lines stay in cache.
        for index in range(len(places)):
            codes, gap = dense[places[index]], n_bins[index]
            for row in range(first, min(first + 256, len(by_row))):
                by_row[u(row), index] = min(codes[u(row)], gap)
