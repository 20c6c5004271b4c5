"""Split search for trees that keep no histograms, as in a forest.

Most nodes of a full tree hold a few rows, so a node costs only what it holds: the classes that
are present and the bins that are occupied. Cuts of all drawn features are lined up first and
scored together, in loops that vectorise. Samples are int64 here: the weight above the row.
"""

from typing import Any, NamedTuple

import numpy as np

from torchens.trees import rules
from torchens.trees.engines.numba.jit import (
    Array,
    called,
    choose,
    count_bits,
    inlined,
    kernel,
    lowest_bit,
    prefetch,
    u,
)
from torchens.trees.layout import (
    FEATURE,
    GAIN,
    GAP_BIN,
    GAPS_GO_RIGHT,
    HIGH,
    KEY,
    LOW,
    MAX_SUBSET_LEVELS,
    MIDDLE,
    START,
    STOP,
    Growth,
)
from torchens.trees.rules import LOW_32

_ONE_ROW = 1 << 32  # A size is a count of rows above their weight, so one add sums both.
_MAX_CUTS = 1024
_SCATTERED = 16  # A node with less than this share of the rows reads them row by row.
_LOOK_AHEAD = 24


class Scratch(NamedTuple):
    amounts: Array  # (samples, outputs or 1): what each sample adds beside its size
    columns: Array  # (samples,): the column of `cells` that a sample's class has in its node
    spare: Array  # (samples,): right-hand samples during a partition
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
    width, n_cuts = 1 + max(n_classes, n_outputs), _MAX_CUTS + 2 * 256 + 8
    return Scratch(
        amounts=np.empty((n_samples, max(1, n_outputs)), np.int64),
        columns=np.empty(n_samples, np.int32),
        spare=np.empty(n_samples, np.int64),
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
    rule, bins = growth.rule, growth.bins
    for node in range(len(frontier)):
        start, stop, result = frontier[node, START], frontier[node, STOP], found[node]
        samples = growth.samples[start:stop]
        result[FEATURE] = result[LOW] = -1
        is_scattered = len(samples) * _SCATTERED < len(bins.by_row)
        if is_scattered:
            _look_ahead(growth, start, stop)
        if rule.n_classes:
            width, unit = _gather_classes(growth, samples, scratch), 1.0
            result[LOW] = -1 if width else growth.labels[u(samples[0] & LOW_32)]
        else:
            width, unit = _gather_targets(growth, samples, scratch)
        if width == 0 or not may_split or len(samples) < rule.min_samples_split:
            continue
        # codes[feature * across + row * down] is a bin in either layout.
        codes = bins.by_row if is_scattered else bins.by_column
        across, down = (1, bins.by_row.shape[1]) if is_scattered else (len(bins.by_row), 1)
        score = _search(
            growth, samples, frontier[node, KEY], codes, across, down, width, scratch, result
        )
        if score >= 0:
            result[GAIN] = rules.to_bits(_gain(rule, score, scratch.total, width, unit))
            feature = result[FEATURE]
            result[MIDDLE] = start + _partition(
                samples,
                codes,
                feature * across,
                down,
                bins.is_subset[u(feature)],
                result,
                scratch.spare,
            )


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
def _gather_classes(growth: Any, samples: Array, scratch: Any) -> int:
    """Fill the samples' amounts and the node's total. Returns the width of a cell, 0 if pure.

    Gini on two classes needs only the first one's weight, which makes cells as narrow as can be.
    """
    labels, amounts, total = growth.labels, scratch.amounts, scratch.total
    lowest, highest, weight = growth.rule.n_classes, 0, 0
    for i in range(len(samples)):
        label = labels[u(samples[i] & LOW_32)]
        scratch.columns[i], weight = label, weight + (samples[i] >> 32)
        lowest, highest = min(lowest, label), max(highest, label)
    if lowest == highest:
        return 0
    total[0], first, between = len(samples) * _ONE_ROW + weight, 0, False
    for i in range(len(samples)):
        label = scratch.columns[i]
        amount = (samples[i] >> 32) * (label == lowest)
        amounts.flat[i], first = amount, first + amount
        between |= (label != lowest) & (label != highest)
    if not between and growth.rule.criterion == rules.GINI:
        total[1] = first
        return 2

    by_class, width = scratch.by_class, 1
    for i in range(len(samples)):
        by_class[u(scratch.columns[i])] += samples[i] >> 32
    for label in range(lowest, highest + 1):
        total[u(width)] = amount = by_class[u(label)]
        by_class[u(label)] = width
        width += amount > 0
    for i in range(len(samples)):
        scratch.columns[i] = by_class[u(scratch.columns[i])]
    by_class[lowest : highest + 1] = 0
    return width


@inlined
def _gather_targets(growth: Any, samples: Array, scratch: Any) -> tuple[int, float]:
    """As for classes, with targets quantised to the node's own scale. Also returns its unit."""
    targets, total, n_outputs = growth.targets, scratch.total, growth.targets.shape[1]
    spread, weight = 0.0, 0
    if len(samples) == 1:
        return 0, 1.0
    for k in range(n_outputs):
        least, most, weight = np.inf, -np.inf, 0
        for i in range(len(samples)):
            target = targets[u(samples[i] & LOW_32), k]
            least, most = choose(target < least, target, least), choose(target > most, target, most)
            weight += samples[i] >> 32
        scratch.least[k], spread = least, max(spread, most - least)
    if spread == 0:
        return 0, 1.0
    total[0], scale = len(samples) * _ONE_ROW + weight, rules.target_scale(weight, spread)
    for k in range(n_outputs):
        least, whole = scratch.least[k], 0
        for i in range(len(samples)):
            quantised = rules.to_int((targets[u(samples[i] & LOW_32), k] - least) * scale)
            scratch.amounts[i, k] = amount = (samples[i] >> 32) * quantised
            whole += amount
        total[1 + k] = whole
    return 1 + n_outputs, 1 / scale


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
    rule, (n_orders, n_features) = growth.rule, growth.feature_orders.shape
    order, place = u(rules.draw_below(key, 2, n_orders)), rules.draw_below(key, 3, n_features)
    # Every feature that parts two rows scores the same, so the first is as good as any.
    draws_left = 1 if len(samples) == 2 else rule.max_features
    best, n_cuts, n_lines = -1.0, 0, 0
    for unread in range(n_features - 1, -1, -1):
        feature = np.int64(growth.feature_orders[order, u(place)])
        place = place + 1 if place + 1 < n_features else 0
        if _varies(samples, codes, feature * across, down):
            draws_left -= 1
            size = _sum_cells(growth, samples, codes, feature, across, down, width, scratch, n_cuts)
            is_subset = growth.bins.is_subset[u(feature)]
            if is_subset:
                _order_levels(rule.criterion, width, scratch, n_cuts, size)
            has_second = not is_subset and scratch.cut_bins[u(n_cuts + size - 1)] == GAP_BIN
            if has_second:  # The same bins again, with the gaps first.
                scratch.cut_bins[u(n_cuts + size)] = GAP_BIN
                for i in range(n_cuts, n_cuts + size - 1):
                    scratch.cut_bins[u(i + size + 1)] = scratch.cut_bins[u(i)]
            for kept in range(np.int64(has_second), -1, -1):
                if width == 2:
                    _run_pairs(scratch, n_cuts, size, -kept)
                else:
                    _run_cells(rule, width, scratch, n_cuts, size, -kept)
                n_cuts += size
                scratch.lines[u(n_lines), 0], scratch.lines[u(n_lines), 1] = feature, n_cuts
                n_lines += 1
        if n_cuts >= _MAX_CUTS or draws_left == 0 or unread == 0:
            cut, score = _best_cut(rule, width, scratch, n_cuts)
            if score > best:
                best = score
                _write_test(growth.bins.is_subset, scratch, cut, result)
            n_cuts = n_lines = 0
            if draws_left == 0:
                break
    return best


@inlined
def _varies(samples: Array, codes: Array, offset: int, down: int) -> bool:
    first = codes.flat[u(offset + (samples[0] & LOW_32) * down)]
    for i in range(1, len(samples)):
        if codes.flat[u(offset + (samples[i] & LOW_32) * down)] != first:
            return True
    return False


@inlined
def _sum_cells(
    growth: Any,
    samples: Array,
    codes: Array,
    feature: int,
    across: int,
    down: int,
    width: int,
    scratch: Any,
    at: int,
) -> int:
    """Sum a feature's histogram, list its occupied bins from cut_bins[at], and count them."""
    cells, offset, n_bins = scratch.cells, feature * across, growth.bins.n_bins[u(feature)]
    is_sparse = 3 * len(samples) < n_bins
    seen_0 = seen_1 = seen_2 = seen_3 = 0
    if is_sparse:
        for i in range(len(samples)):
            code = np.int64(codes.flat[u(offset + (samples[i] & LOW_32) * down)])
            bit, word = 1 << (code & 63), code >> 6
            seen_0, seen_1 = seen_0 | choose(word == 0, bit, 0), seen_1 | choose(word == 1, bit, 0)
            seen_2, seen_3 = seen_2 | choose(word == 2, bit, 0), seen_3 | choose(word == 3, bit, 0)
    if width == 2:
        for i in range(len(samples)):
            sample = samples[i]
            cell = 2 * np.int64(codes.flat[u(offset + (sample & LOW_32) * down)])
            cells[u(cell)] += _ONE_ROW + (sample >> 32)
            cells[u(cell + 1)] += scratch.amounts.flat[i]
    elif growth.rule.n_classes:
        for i in range(len(samples)):
            sample = samples[i]
            cell = width * np.int64(codes.flat[u(offset + (sample & LOW_32) * down)])
            cells[u(cell)] += _ONE_ROW + (sample >> 32)
            cells[u(cell + scratch.columns[i])] += sample >> 32
    else:
        for i in range(len(samples)):
            cell = width * np.int64(codes.flat[u(offset + (samples[i] & LOW_32) * down)])
            cells[u(cell)] += _ONE_ROW + (samples[i] >> 32)
            for k in range(width - 1):
                cells[u(cell + 1 + k)] += scratch.amounts[i, k]

    end = at
    if is_sparse:
        for word, seen in enumerate((seen_0, seen_1, seen_2, seen_3)):
            place, end = end, end + count_bits(seen)
            while True:  # Four at a time, even past the last, so that the loop is predictable.
                for i in range(4):
                    scratch.cut_bins[u(place + i)] = 64 * word + lowest_bit(seen)
                    seen &= seen - 1
                place += 4
                if seen == 0:
                    break
    else:
        for code in range(n_bins):
            scratch.cut_bins[u(end)] = code
            end += cells[u(code * width)] != 0
        scratch.cut_bins[u(end)] = GAP_BIN
        end += cells[u(GAP_BIN * width)] != 0
    return end - at


@inlined
def _order_levels(criterion: int, width: int, scratch: Any, at: int, size: int) -> None:
    """Sort the listed categories by the mean of the class or output that tells them apart most."""
    cells, total, codes, ranks = scratch.cells, scratch.total, scratch.cut_bins, scratch.ranks
    telling, greatest = 1, 0
    for k in range(1, width if width > 2 else 0):
        for i in range(size):
            cell = codes[u(at + i)] * width
            part, weight = cells[u(cell + k)], cells[u(cell)] & LOW_32
            departure = rules.departure(part, weight, total[k], total[0] & LOW_32, criterion)
            telling, greatest = choose(departure > greatest, k, telling), max(greatest, departure)
    for i in range(size):
        code = codes[u(at + i)]
        rank = cells[u(code * width + telling)] / (cells[u(code * width)] & LOW_32)
        j = i
        while j > 0 and ranks[u(j - 1)] > rank:
            ranks[u(j)], codes[u(at + j)] = ranks[u(j - 1)], codes[u(at + j - 1)]
            j -= 1
        ranks[u(j)], codes[u(at + j)] = rank, code


@inlined
def _run_pairs(scratch: Any, at: int, size: int, keep: int) -> None:
    """Running sums along a line of two-wide cells, which are cleared unless `keep` is -1."""
    cells, left, amount = scratch.cells, 0, 0
    for cut in range(at, at + size):
        cell = 2 * scratch.cut_bins[u(cut)]
        part, part_amount = cells[u(cell)], cells[u(cell + 1)]
        cells[u(cell)], cells[u(cell + 1)] = part & keep, part_amount & keep
        left, amount = left + part, amount + part_amount
        scratch.cut_sizes[u(cut)], scratch.cut_amounts[u(cut)] = left, amount


@inlined
def _run_cells(rule: Any, width: int, scratch: Any, at: int, size: int, keep: int) -> None:
    """The same for wider cells, whose cuts are scored on the way."""
    cells, total, left, left_size = scratch.cells, scratch.total, scratch.left, 0
    for k in range(width):
        left[k] = 0
    for cut in range(at, at + size):
        cell = width * scratch.cut_bins[u(cut)]
        left_size += cells[u(cell)]
        cells[u(cell)] &= keep
        squares_left = squares_right = 0
        for k in range(1, width):
            left[k] = amount = left[k] + cells[u(cell + k)]
            cells[u(cell + k)] &= keep
            squares_left += amount * amount
            squares_right += (total[k] - amount) * (total[k] - amount)
        weights = left_size & LOW_32, (total[0] - left_size) & LOW_32
        score = rules.gini_score(squares_left, squares_right, *weights)
        if rule.criterion != rules.GINI:
            score = _other_score(rule.criterion, left[1:width], total[1:width], *weights, score)
        scratch.cut_sizes[u(cut)] = left_size
        scratch.cut_scores[u(cut)] = score if _fits(rule, left_size, total[0]) else -1.0


@called
def _other_score(
    criterion: int, left: Array, total: Array, left_weight: int, right_weight: int, gini: float
) -> float:
    weight = left_weight + right_weight
    if criterion == rules.SQUARED_ERROR:
        score = 0.0
        for k in range(len(left)):
            score += rules.squared_error_score(
                left[k], total[k] - left[k], left_weight, right_weight
            )
        return score
    if criterion == rules.ENTROPY:
        terms, node_entropy = 0, rules.entropy_term(weight)
        for k in range(len(left)):
            terms += rules.entropy_term(left[k]) + rules.entropy_term(total[k] - left[k])
            node_entropy -= rules.entropy_term(total[k])
        return rules.entropy_score(terms, left_weight, right_weight, node_entropy)
    most_left = most_right = 0
    for k in range(len(left)):
        most_left, most_right = max(most_left, left[k]), max(most_right, total[k] - left[k])
    return rules.error_score(most_left + most_right, gini, weight)


@inlined
def _fits(rule: Any, left_size: int, size: int) -> bool:
    return min(left_size >> 32, (size - left_size) >> 32) >= rule.min_samples_leaf


@inlined
def _best_cut(rule: Any, width: int, scratch: Any, n_cuts: int) -> tuple[int, float]:
    """The first of the lined-up cuts with the highest score, and that score."""
    size, whole, scores = scratch.total[0], scratch.total[1], scratch.cut_scores
    if width == 2:
        for cut in range(n_cuts):
            left_size, amount = scratch.cut_sizes[cut], scratch.cut_amounts[cut]
            left, right, rest = left_size & LOW_32, (size - left_size) & LOW_32, whole - amount
            if rule.n_classes:
                squares_left = amount * amount + (left - amount) * (left - amount)
                squares_right = rest * rest + (right - rest) * (right - rest)
                score = rules.gini_score(squares_left, squares_right, left, right)
            else:
                score = rules.squared_error_score(amount, rest, left, right)
            scores[cut] = choose(_fits(rule, left_size, size), score, -1.0)
    best, first = rules.to_bits(-1.0), n_cuts
    for cut in range(n_cuts):  # Scores order as their bits do, and integer maxima vectorise.
        best = max(best, rules.to_bits(scores[cut]))
    for cut in range(n_cuts):
        first = min(first, choose(rules.to_bits(scores[cut]) == best, cut, n_cuts))
    return first, rules.from_bits(best)


@inlined
def _write_test(is_subset: Array, scratch: Any, cut: int, result: Array) -> None:
    codes, lines, line = scratch.cut_bins, scratch.lines, 0
    while lines[u(line), 1] <= cut:
        line += 1
    feature, start, end = lines[u(line), 0], lines[u(line - 1), 1] if line else 0, lines[u(line), 1]
    weight = scratch.total[0] & LOW_32
    gaps_right = rules.gap_side(weight - (scratch.cut_sizes[u(cut)] & LOW_32), weight)
    if is_subset[u(feature)]:
        low, high, absent = 0, 0, (1 << MAX_SUBSET_LEVELS) - 1
        for i in range(start, end):
            if codes[u(i)] == GAP_BIN:
                gaps_right = i > cut
            else:
                low, absent = low | (np.int64(i > cut) << codes[u(i)]), absent ^ (1 << codes[u(i)])
        low |= absent * gaps_right
    else:
        low, high = codes[u(cut)], codes[u(cut + 1)]
        gaps_right = (gaps_right | (codes[u(end - 1)] == GAP_BIN)) & (codes[u(start)] != GAP_BIN)
    result[FEATURE], result[LOW], result[HIGH], result[GAPS_GO_RIGHT] = (
        feature,
        low,
        high,
        gaps_right,
    )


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
        code = np.int64(codes.flat[u(offset + (sample & LOW_32) * down)])
        right = rules.bin_goes_right(code, low, is_subset, gaps_right)
        samples[u(kept)] = spare[u(moved)] = sample
        kept, moved = kept + 1 - right, moved + right
    for i in range(moved):
        samples[u(kept + i)] = spare[i]
    return kept
