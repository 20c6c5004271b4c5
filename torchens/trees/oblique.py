"""Oblique splits: a forest draws sparse random mixes of columns, and its trees split on those too.

The mixes are Breiman's: a few columns, with weights from -1 to 1. Drawing them once for the forest
lets them be binned like any column.
"""

import torch

from torchens.data.table import CPU, Table
from torchens.trees.derived import LevelMaps
from torchens.trees.levels import TreeInput
from torchens.trees.rules import LOW_32, draw, draw_below

_TERMS = 4
_MIXES_PER_COLUMN, _LEAST_MIXES, _MOST_MIXES = 16, 64, 256
_PROBED_CELLS, _CHUNK_CELLS = 1 << 20, 1 << 20
_MIX_STREAM = -3


def with_mixes(given: TreeInput, own: Table, seed: int) -> TreeInput:
    """Add mixes of the ordered columns in `own`, each on the scale of its spread."""
    step = max(1, own.n_rows * own.n_columns // _PROBED_CELLS)
    probes = own.to(CPU).take(torch.arange(0, own.n_rows, step, device=CPU)).dense()
    probes = probes.where(probes.isfinite(), torch.nan)
    centres = probes.nanmedian(0).values
    distances = (probes / 2 - centres / 2).abs()
    weights = 1 / distances.where(distances > 0, torch.nan).nanmedian(0).values
    usable = (weights.isfinite() & (torch.tensor(own.levels, device=CPU) == 0)).nonzero()[:, 0]
    if len(usable) < 2:
        return given

    n_mixes = min(max(_LEAST_MIXES, _MIXES_PER_COLUMN * len(usable)), _MOST_MIXES)
    key = draw(seed, _MIX_STREAM)
    cells = torch.arange(n_mixes * _TERMS, device=CPU).view(-1, _TERMS)
    terms = usable[draw_below(draw(key, 0), cells, len(usable))]
    shares = draw(draw(key, 1), cells).double() * (2 / LOW_32) - 1
    parts = (
        terms[:, 0].clone(),
        torch.arange(n_mixes + 1, device=CPU),
        shares.new_zeros(n_mixes),
        terms,
        torch.stack([centres[terms], shares * weights[terms]], dim=2),
    )
    mixes = LevelMaps(*(part.to(own.device) for part in parts))
    columns = own.map_rows(lambda _, x: mixes.mix(x), mixes.cells_for(own.n_columns, _CHUNK_CELLS))
    used = torch.cat([given.used, given.used.new_ones(n_mixes)])
    return TreeInput(given.table.with_columns(columns), used, given.maps.then(mixes))
