"""Breaking ties in a vote at random."""

import torch
from torch import Tensor

from torchens.data.table import Table
from torchens.trees.rules import LOW_32, draw

_HASHED_CELLS = 1 << 20
_TIED = 1e-12  # Shares are sums of floats.


def with_ties_broken(shares: Tensor, table: Table, seed: int) -> Tensor:
    """Break ties in a vote by a hash of the row, so that its batch does not matter."""
    is_top = shares >= shares.amax(1, keepdim=True) - _TIED

    def chances(rows: Table) -> Tensor:
        keys = rows.map_rows(lambda _, x: _keys(x, seed), _HASHED_CELLS)
        classes = torch.arange(shares.shape[1], device=shares.device)
        return draw(keys[:, None], classes).double() * 2.0**-32

    if torch.compiler.is_exporting():  # A graph cannot pick out the tied rows.
        return shares + chances(table) * is_top
    tied = (is_top.sum(1) > 1).nonzero()[:, 0]
    if len(tied) == 0:
        return shares
    return shares.index_add(0, tied, chances(table.take(tied)) * is_top[tied])


def _keys(x: Tensor, seed: int) -> Tensor:
    """From 32 bits on either side of each number's point, as ONNX cannot read a float's own."""
    x = x.double().clamp(-(2.0**62), 2.0**62)
    x = x.where(x == x, 0.5)
    whole = x.floor()
    fraction = ((x - whole) * 2.0**32).long()
    columns = draw(seed, torch.arange(x.shape[1], device=x.device))
    return draw(draw(columns, whole.long() & LOW_32), fraction).sum(1) & LOW_32
