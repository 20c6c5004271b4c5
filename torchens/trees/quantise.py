"""Weights as integers, whose sums do not depend on order, threads, engine or device."""

import torch
from torch import Tensor

from torchens import ranks
from torchens.trees.rules import exponent, power_of_two

STUMP_BITS = 60
MAX_REPEATS = 1 << 24


def scaled_weights(weights: Tensor, bits: int) -> Tensor:
    """Scale each vector in (..., rows) by a power of two, to a sum just below 2**bits."""
    return weights * power_of_two(bits - exponent(ranks.total(weights.sum(-1, keepdim=True))))


def stump_weights(weights: Tensor) -> Tensor:
    return scaled_weights(weights.double(), STUMP_BITS).long()


def whole_weights(weights: Tensor, bits: int) -> Tensor:
    """Round (..., rows) weights up to int64 that sum to below 2**bits + rows.

    No positive weight becomes zero and equal weights stay equal. Small whole numbers are kept as
    they are, so that they act exactly as repeated rows.
    """
    if not weights.is_floating_point():
        return weights.long()
    is_whole = (weights.frac() == 0).all(-1, keepdim=True)
    is_small = ranks.total(weights.sum(-1, keepdim=True)) < 2.0**bits
    keep = ranks.least(is_whole.byte()).bool() & is_small
    if weights.is_cpu and keep.all():  # The usual case. A card would have to be waited for.
        return weights.long()
    rounded = scaled_weights(weights, bits).ceil_().maximum(weights.sign())
    return torch.where(keep, weights, rounded).long()


def has_whole_weights(weights: Tensor) -> bool:
    """Whether they can act exactly as repeated rows."""
    heaviest, total = ranks.most(float(weights.max())), ranks.total(float(weights.sum()))
    return (heaviest == 1 or total <= MAX_REPEATS) and not ranks.most(int(weights.frac().any()))
