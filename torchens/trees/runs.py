"""Lists of unequal length, laid end to end in one tensor."""

import torch
from torch import Tensor


def starts_of(sizes: Tensor) -> Tensor:
    """Where each run starts, and then where the last one ends."""
    return torch.cat([sizes.new_zeros(1), sizes.cumsum(0)])


def spread_runs(firsts: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
    """For runs of consecutive indices: which run each belongs to, and the indices."""
    run = torch.repeat_interleave(sizes)
    shifts = firsts - (sizes.cumsum(0) - sizes)
    return run, torch.arange(len(run), device=run.device) + shifts[run]
