"""Exact stumps, for one weight vector at a time.

With two classes a row's amount is its weight, negated for class 0. Correctly classified weight
is then convex in the running sum of amounts, so a column is scored by that sum's extremes alone.
"""

from torchens.trees.engines.numba.jit import Array, inlined, kernel, u

_LEFT, _RIGHT, _GAPS = range(3)
_NEVER = 1 << 62


@kernel
def prepare(labels: Array, weights: Array, amounts: Array, total: Array) -> None:
    """Fill `amounts`, whose last item is the stand-in row's and stays 0, and the class totals."""
    if len(total) == 2:
        weight = balance = 0
        for row in range(len(labels)):
            amount = weights[row] * (2 * labels[row] - 1)
            amounts[row], weight, balance = amount, weight + weights[row], balance + amount
        total[0], total[1] = (weight - balance) >> 1, (weight + balance) >> 1
        return
    total[:] = 0
    for row in range(len(labels)):
        amounts[row] = weights[row]
        total[u(labels[row])] += weights[row]


@kernel
def score_columns(
    entries: Array,
    spans: Array,
    labels: Array,
    amounts: Array,
    total: Array,
    sums: Array,
    scores: Array,
) -> None:
    for column in range(len(spans)):
        if len(total) == 2:
            scores[column] = _score_two(entries, spans[column], amounts, total)
        else:
            scores[column] = _scan(entries, spans[column], labels, amounts, total, sums, _NEVER)[0]


@kernel
def locate(
    entries: Array,
    spans: Array,
    labels: Array,
    amounts: Array,
    total: Array,
    scores: Array,
    slack: int,
    found: Array,
    sums: Array,
) -> None:
    """Write the winning column, the entries beside its cut and the gaps' side, and its `sums`."""
    enough, column = -1 - slack, 0
    for score in scores:
        enough = max(enough, score - slack)
    while scores[column] < enough:
        column += 1
    span = spans[column]
    _, cut, gaps_right, unlisted = _scan(entries, span, labels, amounts, total, sums, enough)
    found[0], found[1], found[2], found[3] = column, cut, -1, gaps_right
    for i in range(cut + 1, span[2]):
        if amounts[entries[i] >> 1] != 0 or (i == span[1] and unlisted > 0):
            found[2] = i
            break


@kernel
def sum_levels(codes: Array, labels: Array, weights: Array, sums: Array) -> None:
    for member in range(len(weights)):
        for first in range(
            0, len(codes), 4
        ):  # Adds to one column wait for each other; four do not.
            for row in range(len(labels)):
                label, weight = u(labels[row]), weights[member, row]
                for column in range(first, min(first + 4, len(codes))):
                    sums[member, u(column), codes[u(column), row], label] += weight


@inlined
def _score_two(entries: Array, span: Array, amounts: Array, total: Array) -> int:
    start, stand_in, first_gap, stop = span[0], span[1], span[2], span[3]
    weight, balance, gaps, gap_weight = total[0] + total[1], total[1] - total[0], 0, 0
    for i in range(first_gap, stop):
        amount = amounts[u(entries[u(i)] >> 1)]
        gaps, gap_weight = gaps + amount, gap_weight + abs(amount)
    if gap_weight == weight:
        return -1
    split = stand_in if stand_in >= 0 else first_gap
    least, most, _ = _extremes(entries, start, split, amounts)
    low, high, later = _extremes(entries, split, first_gap, amounts)
    before = balance - gaps - later  # The running sum through the stand-in.
    least, most = min(least, before + low), max(most, before + high)
    best = 0
    for left in (least, most, least + gaps, most + gaps):
        best = max(best, abs(left) + abs(balance - left))
    return (weight + best) >> 1


@inlined
def _extremes(entries: Array, start: int, stop: int, amounts: Array) -> tuple[int, int, int]:
    """The least and greatest running sum at the end of a value, 0 among them, and the last."""
    least = most = running = 0
    for i in range(start, stop):
        entry = entries[u(i)]
        running += amounts[u(entry >> 1)]
        candidate = running & -(entry & 1)
        least, most = min(least, candidate), max(most, candidate)
    return least, most, running


@inlined
def _scan(
    entries: Array,
    span: Array,
    labels: Array,
    amounts: Array,
    total: Array,
    sums: Array,
    enough: int,
) -> tuple[int, int, bool, int]:
    """Go along a column until a cut scores `enough`, leaving its class weights in `sums`.

    Returns the best score met, the last entry read, whether gaps go right there, and the weight
    that the stand-in stands for.
    """
    start, stand_in, first_gap, stop = span[0], span[1], span[2], span[3]
    n_classes, best, unlisted, weight = len(total), -1, 0, 0
    for k in range(n_classes):
        sums[_LEFT, k], sums[_RIGHT, k], sums[_GAPS, k] = 0, total[k] * (stand_in >= 0), 0
    for i in range(start if stand_in >= 0 else first_gap, stop):
        row = u(entries[u(i)] >> 1)
        if i != stand_in:  # Until the end, _RIGHT is what the stand-in stands for.
            sums[_RIGHT, u(labels[row])] -= abs(amounts[row]) * (stand_in >= 0)
            sums[_GAPS, u(labels[row])] += abs(amounts[row]) * (i >= first_gap)
    for k in range(n_classes):
        unlisted += sums[_RIGHT, k]

    cut, gaps_right = start, False
    for cut in range(start, first_gap):
        entry = entries[u(cut)]
        if cut == stand_in:
            for k in range(n_classes):
                sums[_LEFT, k] += sums[_RIGHT, k]
            weight += unlisted
        else:
            amount = abs(amounts[u(entry >> 1)])
            sums[_LEFT, u(labels[u(entry >> 1)])] += amount
            weight += amount
        if entry & 1 and weight > 0:
            with_gaps = without_gaps = rest_with_gaps = rest_without_gaps = 0
            for k in range(n_classes):
                left, gaps = sums[_LEFT, k], sums[_GAPS, k]
                with_gaps, without_gaps = max(with_gaps, left + gaps), max(without_gaps, left)
                rest_with_gaps = max(rest_with_gaps, total[k] - left)
                rest_without_gaps = max(rest_without_gaps, total[k] - left - gaps)
            gaps_right = with_gaps + rest_without_gaps < enough
            best = max(best, with_gaps + rest_without_gaps, without_gaps + rest_with_gaps)
            if best >= enough:
                break
    for k in range(n_classes):
        sums[_RIGHT, k] = total[k] - sums[_LEFT, k] - sums[_GAPS, k]
    return best, cut, gaps_right, unlisted
