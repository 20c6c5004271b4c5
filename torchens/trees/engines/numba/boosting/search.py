"""A node's best split within one group of features, from its histogram.

As for forests, the lines of all drawn features are laid end to end and then scored in loops that
vectorise. A line is described by its feature's place in the plan, its end, its kind, and the bin
that it cuts after.
"""

from typing import Any

import numpy as np

from torchens.trees import newton, rules
from torchens.trees.engines.numba.boosting.histograms import sum_word
from torchens.trees.engines.numba.boosting.plan import (
    H_SCALE,
    IS_RANDOM,
    L2,
    LEAST,
    MAX_CUTS,
    MOST,
    NODE_KEY,
    SMOOTHING,
)
from torchens.trees.engines.numba.instructions import choose, never_inline
from torchens.trees.engines.numba.jit import Array, called, i64, inlined, u
from torchens.trees.layout import FEATURE, GAP_BIN, GAPS_GO_RIGHT, HIGH, LOW, MAX_SUBSET_LEVELS
from torchens.trees.rules import LOW_32

SCORE, LEFT_SUMS = 4, 8  # Columns of Space.found, after the test.
_PLACE, _END, _KIND, _BIN = range(4)
_GAPS_LAST, _GAPS_FIRST, _LEVELS = range(3)
_EVERY_BIN = -1  # A line's bin, if it cuts after each occupied one; GAP_BIN if it parts off gaps.


@called
def search_group(
    state: Any,
    bins: Any,
    plan: Any,
    space: Any,
    own: int,
    thread: int,
    group: int,
    node: int,
    cells: Array,
    found: Array,
) -> None:
    never_inline()
    rule, key, total = state.rule, space.nodes[own, node, NODE_KEY], space.sums[own, node, 0]
    lefts, lines, levels = space.lefts[thread], space.lines[thread], space.levels[thread]
    (n_orders, n_features), width = state.feature_orders.shape, len(total)
    order = state.feature_orders[rules.draw_below(key, newton.ORDER_STREAM, n_orders)]
    shift = rules.draw_below(key, newton.SHIFT_STREAM, n_features)
    is_random = space.job[own, IS_RANDOM]
    n_outputs, end = state.values.shape[3], plan.groups[group, 1]
    word, least = least_size(state, space.units[own])
    found[FEATURE], found[SCORE], n_cuts, n_lines = -1, 0, 0, 0
    for place in range(plan.groups[group, 0], end):
        feature = plan.features[u(place)]
        turn = feature + shift - n_features * (feature + shift >= n_features)
        is_drawn = order[u(turn)] < rule.max_features
        common = plan.common_cell[u(place)]
        if common >= 0:  # In most nodes, too few rows are outside that cell to make a leaf.
            outside = total[word] - cells[u((plan.first_cell[u(place)] + common) * width + word)]
            is_drawn &= (outside & LOW_32) >= least
        if is_drawn and _may_join(rule.groups, feature, space.joinable[own, node]):
            mine = cells[plan.first_cell[u(place)] * width : plan.first_cell[u(place + 1)] * width]
            n_bins, draw_key = bins.n_bins[u(feature)], key if is_random else -1
            if bins.is_subset[u(feature)]:
                smoothing, ranks = space.units[own, SMOOTHING], space.floats[thread, 0]
                size = _order_levels(
                    mine, n_bins, width, n_outputs, smoothing, ranks, levels[n_cuts:]
                )
                chosen = newton.random_cut(key, feature, size - 1) if is_random else -1
                _run_levels(mine, levels, size, chosen, lefts, n_cuts)
                n_cuts += size
                n_lines = _end_line(lines, n_lines, place, n_cuts, _LEVELS, 0)
            else:
                n_cuts, n_lines = _run_bins(
                    mine, n_bins, total, draw_key, feature, place, lefts, lines, n_cuts, n_lines
                )
        if n_cuts >= MAX_CUTS or n_lines >= MAX_CUTS or place == end - 1:
            scores = space.scores[thread, :n_cuts]
            _score(
                state, plan, space.units[own], space.reals[own, node], total, lefts, lines, scores
            )
            cut, score = _first_best(scores.view(np.int32))
            if score > found[SCORE]:
                found[SCORE] = score
                _write_test(bins, plan, cells, total, lefts, lines, levels, cut, found)
            n_cuts = n_lines = 0


@inlined
def least_size(state: Any, units: Array) -> tuple[int, int]:
    """Which word tells a side's size in its low half, and the least that a leaf may have."""
    least = state.rule.min_samples_leaf
    if state.has_counts:
        return state.values.shape[3], least
    return 0, 1 if least == 1 else i64(least * units[H_SCALE])


@inlined
def _may_join(groups: Array, feature: int, joinable: Array) -> bool:
    shared = len(joinable) == 0
    for word in range(len(joinable)):
        shared |= (groups[u(feature), word] & joinable[word]) != 0
    return shared


@inlined
def _end_line(lines: Array, line: int, place: int, end: int, kind: int, code: int) -> int:
    lines[u(line), _PLACE], lines[u(line), _END] = place, end
    lines[u(line), _KIND], lines[u(line), _BIN] = kind, code
    return line + 1


@inlined
def _run_bins(
    cells: Array,
    n_bins: int,
    total: Array,
    key: int,
    feature: int,
    place: int,
    lefts: Array,
    lines: Array,
    at: int,
    line: int,
) -> tuple[int, int]:
    """Line up an ordered feature's cuts: all of them, or if there is a `key`, one at random."""
    width, first, size, has_gaps = len(total), _EVERY_BIN, 0, cells[u(n_bins * len(total))] != 0
    if key >= 0:
        low, high = 0, n_bins - 1
        while low < n_bins and cells[u(low * width)] == 0:
            low += 1
        while high > low and cells[u(high * width)] == 0:
            high -= 1
        first, size = low + newton.random_cut(key, feature, max(0, high - low)), i64(high > low)
        for k in range(width * size):
            own = cells[: (first + 1) * width]
            lefts[k, u(at)] = sum_word(own, 0, 1) if width == 1 else sum_word(own, k, width)
    elif width == 1:
        size = _run(cells[:n_bins], 0, 1, lefts[0, at:])
    elif width == 2:
        size = _run_two(cells[: 2 * n_bins], lefts[0, at:], lefts[1, at:])
    else:
        for k in range(width):
            size = _run(cells[: n_bins * width], k, width, lefts[k, at:])
    if size:
        line = _end_line(lines, line, place, at + size, _GAPS_LAST, first)
    if not has_gaps:
        return at + size, line
    for k in range(width):  # All values against the gaps, then the same cuts with the gaps left.
        gaps = cells[u(n_bins * width + k)]
        lefts[k, u(at + size)] = total[k] - gaps
        for i in range(size):
            lefts[k, u(at + size + 1 + i)] = lefts[k, u(at + i)] + gaps
    line = _end_line(lines, line, place, at + size + 1, _GAPS_LAST, GAP_BIN)
    return at + 2 * size + 1, _end_line(lines, line, place, at + 2 * size + 1, _GAPS_FIRST, first)


@inlined
def _run(cells: Array, k: int, width: int, sums: Array) -> int:
    """Running sums of one word over the occupied cells. Returns the number of cuts between them."""
    running = size = 0
    for code in range(len(cells) // width):
        running += cells[u(code * width + k)]
        sums[u(size)] = running
        size += cells[u(code * width)] != 0
    return max(0, size - 1)


@inlined
def _run_two(cells: Array, sums: Array, others: Array) -> int:
    """The same for two words in one pass."""
    running = other = size = 0
    for code in range(len(cells) >> 1):
        word = cells[u(2 * code)]
        running, other = running + word, other + cells[u(2 * code + 1)]
        sums[u(size)], others[u(size)] = running, other
        size += word != 0
    return max(0, size - 1)


@inlined
def _order_levels(
    cells: Array,
    n_bins: int,
    width: int,
    n_outputs: int,
    smoothing: float,
    ranks: Array,
    order: Array,
) -> int:
    """List the occupied cells by the rank of the output that has the greatest gradient in one."""
    telling = greatest = size = 0
    for k in range(n_outputs if n_outputs > 1 else 0):
        for code in range(n_bins + 1):
            pull = abs(cells[u(code * width + k)] >> 32)
            telling, greatest = choose(pull > greatest, k, telling), max(greatest, pull)
    for code in range(n_bins + 1):
        if cells[u(code * width)] != 0:
            rank, j = newton.level_rank(cells[u(code * width + telling)], smoothing), size
            while j > 0 and ranks[u(j - 1)] > rank:
                ranks[u(j)], order[u(j)] = ranks[u(j - 1)], order[u(j - 1)]
                j -= 1
            ranks[u(j)], order[u(j)] = rank, code
            size += 1
    return size


@inlined
def _run_levels(cells: Array, order: Array, size: int, chosen: int, lefts: Array, at: int) -> None:
    """If a cut is `chosen`, the others get an empty left side, which rules them out."""
    for k in range(len(lefts)):
        running = 0
        for i in range(size):
            running += cells[u(order[u(at + i)] * len(lefts) + k)]
            lefts[k, u(at + i)] = running * ((chosen < 0) | (i == chosen))


@inlined
def _score(
    state: Any,
    plan: Any,
    units: Array,
    bounds: Array,
    total: Array,
    lefts: Array,
    lines: Array,
    scores: Array,
) -> None:
    """Each cut's gain over the node itself, or 0."""
    l2, least, most, to_beat = units[L2], bounds[LEAST], bounds[MOST], 0.0
    for k in range(state.values.shape[3]):
        whole, mine, single = total[k], lefts[k], np.float32(l2)
        to_beat += newton.score_to_beat(whole, l2, least, most)
        if len(state.rule.monotone):
            start = line = 0
            while start < len(scores):
                sign = state.rule.monotone[plan.features[lines[line, _PLACE]]]
                end = lines[line, _END]
                for cut in range(start, end):
                    left = mine[u(cut)]
                    scores[u(cut)] = newton.monotone_score(
                        left, whole - left, l2, least, most, sign
                    )
                start, line = end, line + 1
        elif k == 0:
            for cut in range(len(scores)):
                scores[cut] = newton.side_score(mine[cut], whole - mine[cut], single)
        else:
            for cut in range(len(scores)):
                scores[cut] += newton.side_score(mine[cut], whole - mine[cut], single)
    word, fewest = least_size(state, units)
    sizes, size, bar, none = lefts[word], np.int32(total[word]), np.float32(to_beat), np.float32(0)
    for cut in range(len(scores)):
        left = np.int32(sizes[cut])
        fits = min(left, np.int32(size - left)) >= np.int32(min(fewest, LOW_32 >> 1))
        scores[cut] = choose(fits & (scores[cut] > bar), scores[cut] - bar, none)


@inlined
def _first_best(bits: Array) -> tuple[int, int]:
    """Scores order as their bits do, and integer maxima vectorise."""
    best, first = np.int32(0), np.int32(len(bits))
    for cut in range(len(bits)):
        best = max(best, bits[cut])
    for cut in range(len(bits)):
        first = min(first, choose(bits[cut] == best, np.int32(cut), np.int32(len(bits))))
    return i64(first), i64(best)


@inlined
def _write_test(
    bins: Any,
    plan: Any,
    cells: Array,
    total: Array,
    lefts: Array,
    lines: Array,
    levels: Array,
    cut: int,
    found: Array,
) -> None:
    width, line = len(total), 0
    while lines[u(line), _END] <= cut:
        line += 1
    place = lines[line, _PLACE]
    kind = lines[line, _KIND]
    start = lines[line - 1, _END] if line else 0
    feature, mine = plan.features[place], cells[plan.first_cell[place] * width :]
    n_bins, weight = bins.n_bins[feature], total[0] & LOW_32
    for k in range(width):
        found[LEFT_SUMS + k] = lefts[k, cut]
    gaps_right = rules.gap_side(weight - (lefts[0, cut] & LOW_32), weight)
    if kind == _LEVELS:
        low, high, absent = 0, 0, (1 << MAX_SUBSET_LEVELS) - 1
        for i in range(start, lines[line, _END]):
            if levels[i] == n_bins:
                gaps_right = i > cut
            else:
                low, absent = low | (i64(i > cut) << levels[i]), absent ^ (1 << levels[i])
        low |= absent * gaps_right
    else:
        gaps_right = kind == _GAPS_LAST if mine[n_bins * width] != 0 else gaps_right
        low = min(lines[line, _BIN], GAP_BIN - 1)
        if low == _EVERY_BIN:
            high = -1
            for _ in range(cut - start + 2):
                low, high = high, high + 1
                while mine[high * width] == 0:
                    high += 1
            low = newton.middle_bin(low, high)
        high = low + 1
    found[FEATURE], found[LOW], found[HIGH], found[GAPS_GO_RIGHT] = feature, low, high, gaps_right
