"""Split search for trees that keep no histograms, as in a forest: one node after another."""

from typing import Any, NamedTuple

import numpy as np

from torchens.trees import newton, rules
from torchens.trees.engines.numba.cuts import (
    best_cut,
    keep_one_cut,
    order_levels,
    run_cells,
    run_pairs,
    write_test,
)
from torchens.trees.engines.numba.instructions import prefetch
from torchens.trees.engines.numba.jit import Array, i64, inlined, kernel, u
from torchens.trees.engines.numba.node_sums import (
    gather_classes,
    gather_targets,
    sum_cells,
    sum_sides,
)
from torchens.trees.layout import (
    FEATURE,
    GAIN,
    GAP_BIN,
    GAPS_GO_RIGHT,
    KEY,
    LOW,
    MIDDLE,
    START,
    STOP,
    Growth,
)
from torchens.trees.rules import LOW_32

MAX_CUTS = 1024
_SCATTERED = 16  # A node with less than this share of the rows reads them row by row.
_LOOK_AHEAD = 24


class Scratch(NamedTuple):
    amounts: Array  # (samples, outputs or 1): what each sample adds beside its size
    columns: Array  # (samples,): the column of `cells` that a sample's class has in its node
    spare: Array  # (samples,): right-hand samples during a partition
    codes: Array  # (samples,): their bins in the feature that is cut at random
    cells: Array  # (256 * width,): a histogram, all zero between features
    total: Array  # (width,): the node's size, then its sum for each class present or output
    left: Array  # (width,)
    by_class: Array  # (classes,): all zero between nodes
    least: Array  # (outputs,)
    ranks: Array  # (256,)
    cut_bins: Array  # (cuts,): each cut's last bin on the left, line after line
    cut_sizes: Array  # (cuts,): the size on the left
    cut_amounts: Array  # (cuts,): the sum on the left, where there is only one
    cut_scores: Array  # (cuts,)
    lines: Array  # (lines, 2): the feature and end of each line


def new_scratch(growth: Growth) -> Scratch:
    n_samples = int(growth.tree_starts.diff().max())
    n_classes, n_outputs = growth.rule.n_classes, growth.targets.shape[1]
    width, n_cuts = 1 + max(n_classes, n_outputs), MAX_CUTS + 2 * 256 + 8
    return Scratch(
        amounts=np.empty((n_samples, max(1, n_outputs)), np.int64),
        columns=np.empty(n_samples, np.int32),
        spare=np.empty(n_samples, np.int64),
        codes=np.empty(n_samples, np.uint8),
        cells=np.zeros(256 * width, np.int64),
        total=np.empty(width + 1, np.int64),
        left=np.empty(width, np.int64),
        by_class=np.zeros(n_classes, np.int64),
        least=np.empty(n_outputs),
        ranks=np.empty(256),
        cut_bins=np.empty(n_cuts, np.int32),
        cut_sizes=np.empty(n_cuts, np.int64),
        cut_amounts=np.empty(n_cuts, np.int64),
        cut_scores=np.empty(n_cuts),
        lines=np.empty((n_cuts, 2), np.int64),
    )


@kernel
def best_splits(growth: Any, frontier: Array, may_split: bool, scratch: Any, found: Array) -> None:
    """Threads are given different nodes, whose samples do not overlap."""
    bins = growth.bins
    for node in range(len(frontier)):
        start, stop, result = frontier[node, START], frontier[node, STOP], found[node]
        samples = growth.samples[start:stop]
        is_scattered = len(samples) * _SCATTERED < len(bins.by_row)
        if is_scattered:
            _look_ahead(growth, start, stop)
        width, unit = open_node(growth, samples, may_split, scratch, result)
        if width == 0:
            continue
        # codes[feature * across + row * down] is a bin in either layout.
        codes = bins.by_row if is_scattered else bins.by_column
        across, down = (1, bins.by_row.shape[1]) if is_scattered else (len(bins.by_row), 1)
        score = _search(
            growth, samples, frontier[node, KEY], codes, across, down, width, scratch, result
        )
        if score >= 0:
            at = result[FEATURE] * across
            split_node(growth, samples, start, codes, at, down, score, width, unit, scratch, result)


@inlined
def open_node(
    growth: Any, samples: Array, may_split: bool, scratch: Any, result: Array
) -> tuple[int, float]:
    """Make it a leaf so far. Returns the width of its cells, or 0 if it stays one, and its unit."""
    result[FEATURE] = result[LOW] = -1
    if growth.rule.n_classes:
        width, unit = gather_classes(growth, samples, scratch), 1.0
        result[LOW] = -1 if width else growth.labels[u(samples[0] & LOW_32)]
    else:
        width, unit = gather_targets(growth, samples, scratch)
    return width if may_split and len(samples) >= growth.rule.min_samples_split else 0, unit


@inlined
def split_node(
    growth: Any,
    samples: Array,
    start: int,
    codes: Array,
    offset: int,
    down: int,
    score: float,
    width: int,
    unit: float,
    scratch: Any,
    result: Array,
) -> None:
    result[GAIN] = rules.to_bits(_gain(growth.rule, score, scratch.total, width, unit))
    is_subset = growth.bins.is_subset[u(result[FEATURE])]
    kept = _partition(samples, codes, offset, down, is_subset, result, scratch.spare)
    result[MIDDLE] = start + kept


@inlined
def first_draw(growth: Any, key: int) -> tuple[int, int]:
    """Which shuffle of the features a node reads, and from what place."""
    n_orders, n_features = growth.feature_orders.shape
    return u(rules.draw_below(key, 2, n_orders)), rules.draw_below(key, 3, n_features)


@inlined
def _look_ahead(growth: Any, start: int, stop: int) -> None:
    width, last = growth.bins.by_row.shape[1], len(growth.samples) - 1
    for slot in range(start + _LOOK_AHEAD, stop + _LOOK_AHEAD):
        row = growth.samples[u(min(slot, last))] & LOW_32
        prefetch(growth.bins.by_row, row * width)
        prefetch(growth.bins.by_row, row * width + width - 1)
        if growth.rule.n_classes:
            prefetch(growth.labels, row)
        else:
            prefetch(growth.targets, row * growth.targets.shape[1])


@inlined
def _search(
    growth: Any,
    samples: Array,
    key: int,
    codes: Array,
    across: int,
    down: int,
    width: int,
    scratch: Any,
    result: Array,
) -> float:
    """Write the best test among the node's drawn features, and return its score, or -1."""
    rule, n_features = growth.rule, growth.feature_orders.shape[1]
    order, place = first_draw(growth, key)
    # Every feature that parts two rows scores the same, so the first is as good as any.
    draws_left = 1 if len(samples) == 2 else rule.max_features
    best, n_cuts, n_lines = -1.0, 0, 0
    for unread in range(n_features - 1, -1, -1):
        feature = i64(growth.feature_orders[order, u(place)])
        place = place + 1 if place + 1 < n_features else 0
        if _varies(samples, codes, feature * across, down):
            draws_left -= 1
            if rule.is_random and not growth.bins.is_subset[u(feature)]:
                size = sum_sides(
                    growth, samples, codes, feature, across, down, width, scratch, n_cuts, key
                )
            else:
                size = sum_cells(
                    growth, samples, codes, feature, across, down, width, scratch, n_cuts
                )
            n_cuts, n_lines = line_up(growth, feature, size, width, scratch, n_cuts, n_lines, key)
        if n_cuts >= MAX_CUTS or draws_left == 0 or unread == 0:
            best, n_cuts, n_lines = keep_best(growth, width, scratch, n_cuts, best, result), 0, 0
            if draws_left == 0:
                break
    return best


@inlined
def line_up(
    growth: Any,
    feature: int,
    size: int,
    width: int,
    scratch: Any,
    n_cuts: int,
    n_lines: int,
    key: int,
) -> tuple[int, int]:
    """Add the cuts of a histogram of `size` bins. Returns the new numbers of cuts and lines."""
    rule, is_subset = growth.rule, growth.bins.is_subset[u(feature)]
    if is_subset:
        order_levels(rule.criterion, width, scratch, n_cuts, size)
    has_second = not is_subset and scratch.cut_bins[u(n_cuts + size - 1)] == GAP_BIN
    if has_second:  # The same bins again, with the gaps first.
        scratch.cut_bins[u(n_cuts + size)] = GAP_BIN
        for i in range(n_cuts, n_cuts + size - 1):
            scratch.cut_bins[u(i + size + 1)] = scratch.cut_bins[u(i)]
    for kept in range(i64(has_second), -1, -1):
        if width == 2:
            run_pairs(scratch, n_cuts, size, -kept)
        else:
            run_cells(rule, width, scratch, n_cuts, size, -kept)
        if rule.is_random and is_subset:
            keep_one_cut(scratch, n_cuts, size, newton.random_cut(key, feature, size - 1))
        n_cuts += size
        scratch.lines[u(n_lines), 0], scratch.lines[u(n_lines), 1] = feature, n_cuts
        n_lines += 1
    return n_cuts, n_lines


@inlined
def keep_best(
    growth: Any, width: int, scratch: Any, n_cuts: int, best: float, result: Array
) -> float:
    cut, score = best_cut(growth.rule, width, scratch, n_cuts)
    if score > best:
        write_test(growth.bins.is_subset, scratch, cut, result)
    return score if score > best else best


@inlined
def _varies(samples: Array, codes: Array, offset: int, down: int) -> bool:
    first = codes.flat[u(offset + (samples[0] & LOW_32) * down)]
    for i in range(1, len(samples)):
        if codes.flat[u(offset + (samples[i] & LOW_32) * down)] != first:
            return True
    return False


@inlined
def _gain(rule: Any, score: float, total: Array, width: int, unit: float) -> float:
    weight = total[0] & LOW_32
    if rule.criterion == rules.SQUARED_ERROR:
        return score / weight * unit * unit
    squares, most = (weight - total[1]) ** 2 if width == 2 else 0, 0
    for k in range(1, width):
        squares, most = squares + total[k] * total[k], max(most, total[k])
    if rule.criterion == rules.GINI:
        return score - squares / weight
    return score if rule.criterion == rules.ENTROPY else np.floor(score) - most


@inlined
def _partition(
    samples: Array, codes: Array, offset: int, down: int, is_subset: bool, test: Array, spare: Array
) -> int:
    """Write each sample to both sides and advance one, which leaves no branch to mispredict."""
    low, gaps_right, kept, moved = test[LOW], test[GAPS_GO_RIGHT], 0, 0
    for i in range(len(samples)):
        sample = samples[i]
        code = i64(codes.flat[u(offset + (sample & LOW_32) * down)])
        right = rules.bin_goes_right(code, low, is_subset, gaps_right)
        samples[u(kept)] = spare[u(moved)] = sample
        kept, moved = kept + 1 - right, moved + right
    for i in range(moved):
        samples[u(kept + i)] = spare[i]
    return kept
