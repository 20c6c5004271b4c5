"""What the preparation step needs to know about the columns of a training table."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchens import ranks
from torchens.core.model import Array
from torchens.data.table import Table
from torchens.features.matrix import CHUNK_CELLS, as_sparse, is_readable

_COLUMN_CELLS = 1 << 17
_MOSTLY = 0.4901  # Clear of the shares, such as a half, that rounding would decide.


class Summary(NamedTuple):
    """Of each column's finite values, weighted. A column without any is taken for zeros."""

    low: Tensor
    high: Tensor
    mean: Tensor
    spread: Tensor  # The standard deviation
    is_mostly_zero: Tensor
    known: Tensor  # Their share of the weight
    oddities: Tensor  # (columns, 3): whether it holds each of `ODDITIES`


ODDITIES = math.nan, -math.inf, math.inf


def summarise(table: Table, weights: Tensor) -> Summary:
    own = _summarise_own(table, weights)
    if not ranks.shares_rows():
        return own
    parts = Summary(*map(torch.stack, zip(*ranks.gather(own), strict=True)))
    shares = ranks.joined(weights.sum(0, keepdim=True))[:, None]
    return _pooled(parts, parts.known * shares / shares.sum())


def _pooled(parts: Summary, shares: Tensor) -> Summary:
    """From those of the ranks, whose finite values have these shares of the weight."""
    known, is_absent = shares.sum(0), shares == 0
    low = parts.low.masked_fill(is_absent, math.inf).amin(0).nan_to_num(0, 0, 0)
    high = parts.high.masked_fill(is_absent, -math.inf).amax(0).nan_to_num(0, 0, 0)
    shares, size = shares / known.clamp(min=1e-300), torch.maximum(-low, high).clamp(min=1e-300)
    mean = (shares * parts.mean).sum(0).clamp(low, high)
    squares = (parts.spread / size).square() + (parts.mean / size - mean / size).square()
    spread = (shares * squares.masked_fill(is_absent, 0)).sum(0).sqrt() * size
    is_mostly_zero, oddities = parts.is_mostly_zero.all(0), parts.oddities.any(0)
    return Summary(low, high, mean, spread.where(low < high, 0), is_mostly_zero, known, oddities)


def _summarise_own(table: Table, weights: Tensor) -> Summary:
    shares, matrix = weights / weights.sum(), as_sparse(table)
    if is_readable(table.device):
        summary, is_sound = _in_one_pass(table, matrix, shares.numpy())
        if is_sound.all():
            return summary
        if matrix is not None:  # Only the others are made dense.
            rest = np.flatnonzero(~is_sound)
            found = _by_columns(Table((matrix[:, rest],), (0,) * len(rest)), shares)
            for whole, part in zip(summary, found, strict=True):
                whole[rest] = part
            return summary
    return _by_columns(table, shares)


def _by_columns(table: Table, shares: Tensor) -> Summary:
    parts = [_summarise(columns, shares) for columns in _column_runs(table)]
    return Summary(*map(torch.cat, zip(*parts, strict=True)))


@np.errstate(all="ignore")
def _in_one_pass(table: Table, matrix: Any, shares: Array) -> tuple[Summary, Array]:
    """And where it holds: not if a cell is not finite, or plain sums of squares lose the answer."""
    from torchens.features.matrix_kernels import tally_dense, tally_sparse

    origin, sums = np.zeros(table.n_columns), np.zeros((5, table.n_columns))
    if matrix is not None:
        sums[0], sums[1] = math.inf, -math.inf
        tally_sparse((matrix.data, matrix.indices, matrix.indptr), shares, sums)
        has_zeros = sums[4] < 1 - 1e-9
        np.minimum(sums[0], 0, out=sums[0], where=has_zeros)
        np.maximum(sums[1], 0, out=sums[1], where=has_zeros)
    else:
        for rows, x in table.row_chunks(16 * CHUNK_CELLS):
            cells = x.numpy()
            if not rows.start:
                origin[:] = sums[:2] = cells[0]
            tally_dense(cells, shares[rows], origin, sums)
    low, high, mean, square, not_zero = sums
    size = np.maximum(-low, high)
    variance = (square - mean**2) * (low < high)
    is_sound = np.isfinite(sums).all(0) & ((size == 0) | (size > 1e-100))
    is_sound &= (variance >= 1e-6 * square) | (low >= high)
    oddities = np.zeros((len(low), len(ODDITIES)), bool)
    mean, known = (origin + mean).clip(low, high), np.ones_like(low)
    parts = low, high, mean, np.sqrt(variance), not_zero < _MOSTLY, known, oddities
    return Summary(*map(torch.from_numpy, parts)), is_sound


def _column_runs(table: Table) -> Iterator[Tensor]:
    """The table as contiguous float64 (some columns, rows)."""
    step = max(1, _COLUMN_CELLS // table.n_rows)
    for _, run in table.column_chunks(_COLUMN_CELLS, _COLUMN_CELLS):
        for start in range(0, run.shape[1], step):
            part = run[:, start : start + step]
            part = part if isinstance(part, Tensor) else torch.from_numpy(part.toarray())
            yield part.T.to(table.device, torch.float64).contiguous()


def _summarise(x: Tensor, shares: Tensor) -> Summary:
    low, high, known = x.amin(1), x.amax(1), x.new_ones(len(x))
    oddities = x.new_zeros(len(x), len(ODDITIES), dtype=torch.bool)
    if not (low.isfinite() & high.isfinite()).all():
        finite = x.isfinite()
        oddities = torch.stack([low.isnan(), (x == -math.inf).any(1), (x == math.inf).any(1)], 1)
        low, high = x.where(finite, math.inf).amin(1), x.where(finite, -math.inf).amax(1)
        low, high, x = (part.nan_to_num(0, 0, 0) for part in (low, high, x))
        shares = shares * finite
        known = shares.sum(1)
        shares /= known[:, None].clamp(min=1e-300)
    size = torch.maximum(-low, high)
    size = size.where(size > 0, 1)
    x = x / size[:, None]  # Squares of extreme values would not fit.
    is_mostly_zero = (x.sign().abs_() * shares).sum(1) < _MOSTLY
    mean = (x * shares).sum(1)
    spread = x.sub_(mean[:, None]).square_().mul_(shares).sum(1).sqrt() * size
    mean, spread = (mean * size).clamp(low, high), spread.clamp(min=math.ulp(0))
    return Summary(low, high, mean, spread.where(low < high, 0), is_mostly_zero, known, oddities)
