"""Row weights, checked once."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchens.data.targets import to_floats, to_numpy


def read_weights(sample_weight: Any, n_rows: int) -> Tensor | None:
    """One float64 weight for each row, zeros included. A single number applies to every row."""
    if sample_weight is None:
        return None
    weights = to_floats(to_numpy(sample_weight, "sample_weight"), "sample_weight")
    if weights.ndim == 0:
        weights = np.full(n_rows, weights)
    if weights.shape != (n_rows,):
        raise ValueError(
            f"sample_weight has shape {weights.shape}, but X has {n_rows} rows. "
            f"Give one weight for each row, in shape ({n_rows},)."
        )
    for problem, bad in (("non-finite", ~np.isfinite(weights)), ("negative", weights < 0)):
        if bad.any():
            row = int(bad.argmax())
            raise ValueError(
                f"sample_weight holds a {problem} value, {weights[row]}, at row {row}. "
                "Use finite weights of 0 or more; 0 drops a row."
            )
    if not weights.any():
        raise ValueError("sample_weight is zero for every row. Give some row a positive weight.")
    return torch.from_numpy(weights)


def moderated(weights: Tensor) -> Tensor:
    """Positive weights in the same ratios, at a scale where no sum or product of them overflows."""
    heaviest = float(weights.max())
    if 1e-30 < heaviest < 1e30:
        return weights
    return (weights / heaviest).clamp_(min=math.ulp(0.0))
