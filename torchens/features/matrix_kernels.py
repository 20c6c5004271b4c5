"""Sums over the rows of a large matrix on the CPU, each in one pass and in float64."""

from torchens.trees.engines.compiling import Array, inlined, kernel, summing, u

type Tally = tuple[float, float, float, float, float]

BLOCK = 4


@inlined
def _tallied(tally: Tally, value: float, origin: float, share: float) -> Tally:
    low, high, first, second, not_zero = tally
    moment = share * (value - origin)
    not_zero += share if value != 0 else 0.0
    second += moment * (value - origin)
    return (
        value if value < low else low,
        value if value > high else high,
        first + moment,
        second,
        not_zero,
    )


@inlined
def _load(sums: Array, column: int) -> Tally:
    return sums[0, column], sums[1, column], sums[2, column], sums[3, column], sums[4, column]


@inlined
def _store(sums: Array, column: int, tally: Tally) -> None:
    sums[0, column], sums[1, column], sums[2, column], sums[3, column], sums[4, column] = tally


@kernel
def tally_dense(x: Array, shares: Array, origin: Array, sums: Array) -> None:
    """Update (5, columns): least, greatest, two moments about `origin`, and share not zero."""
    for row in range(0, len(x) - 3, 4):  # Four rows for each load and store of the sums.
        weights = shares[u(row)], shares[u(row + 1)], shares[u(row + 2)], shares[u(row + 3)]
        for column in range(x.shape[1]):
            tally, (a, b, c, d) = _load(sums, column), _four(x, row, column)
            tally = _tallied(tally, a, origin[column], weights[0])
            tally = _tallied(tally, b, origin[column], weights[1])
            tally = _tallied(tally, c, origin[column], weights[2])
            _store(sums, column, _tallied(tally, d, origin[column], weights[3]))
    for row in range(len(x) // 4 * 4, len(x)):
        for column in range(x.shape[1]):
            tally = _tallied(_load(sums, column), x[row, column], origin[column], shares[row])
            _store(sums, column, tally)


@kernel
def tally_sparse(x: tuple[Array, ...], shares: Array, sums: Array) -> None:
    """The same about zero, for the stored cells of a CSR matrix."""
    values, columns, starts = x
    for row in range(len(shares)):
        for cell in range(starts[row], starts[row + 1]):
            column = u(columns[u(cell)])
            _store(sums, column, _tallied(_load(sums, column), values[u(cell)], 0.0, shares[row]))


@kernel
def row_products(x: Array, amounts: Array, products: Array) -> None:
    for row in range(len(x)):
        products[row] = _product(x, row, amounts)


@summing
def _product(x: Array, row: int, amounts: Array) -> float:
    total = 0.0
    for column in range(len(amounts)):
        total += x[u(row), column] * amounts[column]
    return total


@kernel
def add_gram(x: Array, shift: Array, beside: Array, roots: Array, tile: Array, sums: Array) -> None:
    """Add the outer products of the rows of `[x - shift, beside] * roots`, below the diagonal.

    `tile` is zeros (columns rounded up to whole blocks, some rows), and `sums` is as wide.
    """
    width = x.shape[1]
    for first in range(0, len(x), tile.shape[1]):
        size = min(tile.shape[1], len(x) - first)
        for place in range(size):
            row = u(first + place)
            for column in range(width):
                tile[column, place] = (x[row, column] - shift[column]) * roots[row]
            for column in range(beside.shape[1]):
                tile[u(width + column), place] = beside[row, column] * roots[row]
        for down in range(0, len(tile), BLOCK):
            for across in range(0, down + 1, BLOCK):
                _add_block(tile, down, across, size, sums)


@inlined
def _four(tile: Array, first: int, place: int) -> tuple[float, ...]:
    rows = u(first), u(first + 1), u(first + 2), u(first + 3)
    return tile[rows[0], place], tile[rows[1], place], tile[rows[2], place], tile[rows[3], place]


@inlined
def _add_four(sums: Array, row: int, first: int, values: tuple[float, ...]) -> None:
    for offset in range(BLOCK):
        sums[u(row), u(first + offset)] += values[offset]


@summing
def _add_block(tile: Array, down: int, across: int, size: int, sums: Array) -> None:
    """Sixteen sums at once, since eight loads then serve sixteen products."""
    ap = aq = ar = at = bp = bq = br = bt = cp = cq = cr = ct = dp = dq = dr = dt = 0.0
    for place in range(size):
        (a, b, c, d), (p, q, r, t) = _four(tile, down, place), _four(tile, across, place)
        ap, aq, ar, at = ap + a * p, aq + a * q, ar + a * r, at + a * t
        bp, bq, br, bt = bp + b * p, bq + b * q, br + b * r, bt + b * t
        cp, cq, cr, ct = cp + c * p, cq + c * q, cr + c * r, ct + c * t
        dp, dq, dr, dt = dp + d * p, dq + d * q, dr + d * r, dt + d * t
    _add_four(sums, down, across, (ap, aq, ar, at))
    _add_four(sums, down + 1, across, (bp, bq, br, bt))
    _add_four(sums, down + 2, across, (cp, cq, cr, ct))
    _add_four(sums, down + 3, across, (dp, dq, dr, dt))
