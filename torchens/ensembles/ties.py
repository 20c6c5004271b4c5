"""Breaking ties in a vote at random."""

import torch
from scipy import sparse
from torch import Tensor

from torchens.data.table import Table
from torchens.trees.rules import LOW_32, draw

_HASHED_CELLS = 1 << 20
_TIED = 1e-12  # Shares are sums of floats.


def with_ties_broken(shares: Tensor, table: Table, seed: int) -> Tensor:
    """Break ties in a vote by a hash of the row, so that its batch does not matter."""
    is_top = shares >= shares.amax(1, keepdim=True) - _TIED

    def chances(rows: Table) -> Tensor:
        keys = _row_keys(rows, seed) & LOW_32
        classes = torch.arange(shares.shape[1], device=shares.device)
        return draw(keys[:, None], classes).double() * 2.0**-32

    if torch.compiler.is_exporting():  # A graph cannot pick out the tied rows.
        return shares + chances(table) * is_top
    tied = (is_top.sum(1) > 1).nonzero()[:, 0]
    if len(tied) == 0:
        return shares
    return shares.index_add(0, tied, chances(table.take(tied)) * is_top[tied])


def _row_keys(rows: Table, seed: int) -> Tensor:
    """Sums over the cells that are not zero, so a sparse table need not be made dense."""
    first, *others = rows.blocks
    if others or not isinstance(first, sparse.csr_array | sparse.csc_array):
        places = torch.arange(rows.n_columns, device=rows.device)
        return rows.map_rows(lambda _, x: _keys(x, places, seed).sum(1), _HASHED_CELLS)
    cells = first.tocoo()
    x, owners, columns = (
        torch.from_numpy(part.astype(float)).to(rows.device) for part in (cells.data, *cells.coords)
    )
    keys = _keys(x, columns.long(), seed)
    return keys.new_zeros(rows.n_rows).index_add_(0, owners.long(), keys)


def _keys(x: Tensor, columns: Tensor, seed: int) -> Tensor:
    """From 32 bits on either side of each number's point, as ONNX cannot read a float's own."""
    x = x.double()
    x = x.where(x == x, 0.5)
    for step in 2.0**64, 2.0**32, 2.0**16:  # Brings the digits of any size to within those bits.
        x = torch.where(x.abs() < 1 / step, x * step, x.where(x.abs() < step * 2.0**16, x / step))
    x = x.clamp(-(2.0**62), 2.0**62)
    whole = x.floor()
    fraction = ((x - whole) * 2.0**32).long()
    return draw(draw(draw(seed, columns), whole.long() & LOW_32), fraction) * (x != 0)
