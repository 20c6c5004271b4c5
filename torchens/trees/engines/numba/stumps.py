"""Exact stumps, for one weight vector at a time.

With two classes a row's amount is its weight, negated for class 0, and a cut's score is convex in
the sum of the amounts on its left. So the plain sums of a block of entries, which vectorise, bound
every cut inside it, and only the few blocks that could hold the best are read cut by cut.
"""

import numpy as np

from torchens.trees.engines.numba.jit import Array, called, inlined, kernel, u

_LEFT, _RIGHT, _GAPS = range(3)
_BLOCK = 128
_BALANCE, _WEIGHT, _HAS_CUT = range(3)
_NEVER = 1 << 62


def new_blocks(longest: int) -> Array:
    return np.empty((longest // _BLOCK + 1, _HAS_CUT + 1), np.int64)


@kernel
def prepare(labels: Array, weights: Array, amounts: Array, total: Array) -> None:
    """Fill `amounts`, whose last item is the stand-in row's and stays 0, and the class totals."""
    if len(total) == 2:
        weight = balance = 0
        for row in range(len(labels)):
            amount = weights[row] * (2 * labels[row] - 1)
            amounts[row], weight, balance = amount, weight + weights[row], balance + amount
        _unmix(total, weight, balance)
        return
    total[:] = 0
    for row in range(len(labels)):
        amounts[row] = weights[row]
        total[u(labels[row])] += weights[row]


@kernel
def score_columns(
    entries: Array,
    spans: Array,
    rows: tuple[Array, Array, Array],
    slack: int,
    blocks: Array,
    sums: Array,
    scores: Array,
) -> None:
    """`rows` is labels, amounts and totals. A column that cannot win may be scored too low."""
    best = 0
    for column in range(len(spans)):
        scores[column] = _scan(entries, spans[column], rows, best - slack, _NEVER, blocks, sums)[0]
        best = max(best, scores[column])


@kernel
def locate(
    entries: Array,
    spans: Array,
    rows: tuple[Array, Array, Array],
    slack: int,
    blocks: Array,
    sums: Array,
    scores: Array,
    found: Array,
) -> None:
    """Write the winning column, the entries beside its cut and the gaps' side, and its `sums`."""
    _, amounts, total = rows
    enough, column = -1 - slack, 0
    for score in scores:
        enough = max(enough, score - slack)
    while scores[column] < enough:
        column += 1
    span = spans[column]
    _, cut, gaps_right, unlisted = _scan(entries, span, rows, enough, enough, blocks, sums)
    for k in range(len(total)):
        sums[_RIGHT, k] = total[k] - sums[_LEFT, k] - sums[_GAPS, k]
    found[0], found[1], found[2], found[3] = column, cut, -1, gaps_right
    for i in range(cut + 1, span[2]):
        if amounts[entries[i] >> 1] != 0 or (i == span[1] and unlisted > 0):
            found[2] = i
            break


@kernel
def sum_levels(codes: Array, labels: Array, weights: Array, sums: Array) -> None:
    for member in range(len(weights)):
        for row in range(len(labels)):  # Adds to one column wait for each other, so rows go first.
            label, weight = u(labels[row]), weights[member, row]
            for column in range(codes.shape[1]):
                sums[member, column, codes[row, column], label] += weight


@called
def _scan(
    entries: Array,
    span: Array,
    rows: tuple[Array, Array, Array],
    floor: int,
    enough: int,
    blocks: Array,
    sums: Array,
) -> tuple[int, int, bool, int]:
    """Go along a column until a cut scores `enough`, leaving its left and gap weights in `sums`.

    Returns the best score met, that cut, whether gaps go right there, and the weight that the
    stand-in stands for. Cuts that score less than `floor` may be passed over.
    """
    labels, amounts, total = rows
    if len(total) == 2:
        return _scan_two(entries, span, amounts, total, floor, enough, blocks, sums)
    return _scan_many(entries, span, labels, amounts, total, enough, sums)


@inlined
def _scan_two(
    entries: Array,
    span: Array,
    amounts: Array,
    total: Array,
    floor: int,
    enough: int,
    blocks: Array,
    sums: Array,
) -> tuple[int, int, bool, int]:
    start, stand_in, first_gap, stop = span[0], span[1], span[2], span[3]
    weight, balance = total[0] + total[1], total[1] - total[0]
    gaps, gap_weight, _ = _sum_block(entries, first_gap, stop, amounts)
    _unmix(sums[_GAPS], gap_weight, gaps)
    unlisted_balance, unlisted = balance - gaps, weight - gap_weight
    n_blocks = (first_gap - start + _BLOCK - 1) // _BLOCK
    for block in range(n_blocks):
        first = start + block * _BLOCK
        part, part_weight, cuts = _sum_block(
            entries, first, min(first + _BLOCK, first_gap), amounts
        )
        blocks[block, _BALANCE], blocks[block, _WEIGHT] = part, part_weight
        blocks[block, _HAS_CUT] = cuts
        unlisted_balance, unlisted = unlisted_balance - part, unlisted - part_weight
    if stand_in >= 0:
        blocks[(stand_in - start) // _BLOCK, _BALANCE] += unlisted_balance
        blocks[(stand_in - start) // _BLOCK, _WEIGHT] += unlisted

    def score(left: int) -> int:
        return (weight + abs(left) + abs(balance - left)) >> 1

    left = left_weight = 0
    for block in range(n_blocks - 1 if enough == _NEVER else 0):  # Cuts at blocks' ends are free.
        left, left_weight = left + blocks[block, _BALANCE], left_weight + blocks[block, _WEIGHT]
        if entries[start + (block + 1) * _BLOCK - 1] & 1 and left_weight > 0:
            floor = max(floor, score(left), score(left + gaps))

    best, before, weight_before = -1, 0, 0
    for block in range(n_blocks):
        part, part_weight = blocks[block, _BALANCE], blocks[block, _WEIGHT]
        most = before + ((part + part_weight) >> 1) + max(gaps, 0)
        least = before + ((part - part_weight) >> 1) + min(gaps, 0)
        if blocks[block, _HAS_CUT] and max(score(least), score(most)) >= max(floor, best + 1):
            left, left_weight, first = before, weight_before, start + block * _BLOCK
            for cut in range(first, min(first + _BLOCK, first_gap)):
                entry = entries[u(cut)]
                left += unlisted_balance if cut == stand_in else amounts[u(entry >> 1)]
                left_weight += unlisted if cut == stand_in else abs(amounts[u(entry >> 1)])
                is_cut = (entry & 1) & (left_weight > 0)
                best = max(best, max(score(left), score(left + gaps)) | (is_cut - 1))
                if is_cut & (best >= enough):
                    _unmix(sums[_LEFT], left_weight, left)
                    return best, cut, score(left + gaps) < enough, unlisted
        before, weight_before = before + part, weight_before + part_weight
    sums[_LEFT] = 0
    return best, start, False, unlisted


@inlined
def _sum_block(entries: Array, start: int, stop: int, amounts: Array) -> tuple[int, int, int]:
    balance = weight = cuts = 0
    for i in range(stop - start):
        entry = entries[u(start + i)]
        amount = amounts[u(entry >> 1)]
        balance, weight, cuts = balance + amount, weight + abs(amount), cuts | entry
    return balance, weight, cuts & 1


@inlined
def _unmix(by_class: Array, weight: int, balance: int) -> None:
    by_class[0], by_class[1] = (weight - balance) >> 1, (weight + balance) >> 1


@inlined
def _scan_many(
    entries: Array,
    span: Array,
    labels: Array,
    amounts: Array,
    total: Array,
    enough: int,
    sums: Array,
) -> tuple[int, int, bool, int]:
    start, stand_in, first_gap, stop = span[0], span[1], span[2], span[3]
    left, unlisted, gaps = sums[_LEFT], sums[_RIGHT], sums[_GAPS]
    for k in range(len(total)):
        left[k], unlisted[k], gaps[k] = 0, total[k], 0
    for i in range(start if stand_in >= 0 else first_gap, stop):
        row = u(entries[u(i)] >> 1)
        if i != stand_in:
            unlisted[u(labels[row])] -= amounts[row]
            gaps[u(labels[row])] += amounts[row] * (i >= first_gap)

    best, weight, unlisted_weight = -1, 0, 0
    for k in range(len(total) if stand_in >= 0 else 0):
        unlisted_weight += unlisted[k]
    for cut in range(start, first_gap):
        entry = entries[u(cut)]
        if cut == stand_in:
            for k in range(len(total)):
                left[k] += unlisted[k]
            weight += unlisted_weight
        else:
            left[u(labels[u(entry >> 1)])] += amounts[u(entry >> 1)]
            weight += amounts[u(entry >> 1)]
        if entry & 1 and weight > 0:
            with_gaps = without_gaps = rest_with_gaps = rest_without_gaps = 0
            for k in range(len(total)):
                with_gaps = max(with_gaps, left[k] + gaps[k])
                without_gaps = max(without_gaps, left[k])
                rest_with_gaps = max(rest_with_gaps, total[k] - left[k])
                rest_without_gaps = max(rest_without_gaps, total[k] - left[k] - gaps[k])
            best = max(best, with_gaps + rest_without_gaps, without_gaps + rest_with_gaps)
            if best >= enough:
                return best, cut, with_gaps + rest_without_gaps < enough, unlisted_weight
    return best, start, False, unlisted_weight
