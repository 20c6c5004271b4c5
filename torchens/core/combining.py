"""Rules for combining members' outputs, which come as (members, rows, ...) tensors."""

import math
import operator
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchens.core import settings

CLASS_RULES = "soft", "hard", "majority"
VALUE_RULES = "mean", "median"
_OVER_HALF = math.nextafter(0.5, 1) + 1e-12  # Shares are sums of floats.


def shares_of(weights: Any, n_members: int) -> Tensor:
    """A user's weights, checked and scaled to sum to 1, on the host. None is equal weights."""
    try:
        given = weights.tolist() if isinstance(weights, Tensor) else weights
        shares = np.ones(n_members) if weights is None else np.array(given, np.float64)
    except (TypeError, ValueError):
        shares = np.empty(0)
    if shares.shape != (n_members,):
        settings.refuse("weights", weights, f"a number for each of the {n_members} members")
    if not (np.isfinite(shares).all() and shares.min() >= 0 and shares.any()):
        settings.refuse("weights", weights, "finite, not negative and not all zero")
    shares /= shares.max()
    return torch.from_numpy(shares / shares.sum())


def weighted_mean(outputs: Tensor, shares: Tensor) -> Tensor:
    """Member by member, so that a row's sum is the same in any batch."""
    parts = (s * own for s, own in zip(shares.unbind(), outputs.unbind(), strict=True))
    return reduce(operator.iadd, parts)


def vote_shares(codes: Tensor, shares: Tensor, n_classes: int) -> Tensor:
    """The weighted mean of `as_votes` for (members, rows) codes, without making those."""
    sums = shares.new_zeros(codes.shape[1], n_classes)
    for share, own in zip(shares.unbind(), codes.unbind(), strict=True):
        sums.scatter_add_(1, own[:, None], share.expand(len(own), 1))
    return sums


def as_votes(codes: Tensor, n_classes: int) -> Tensor:
    """Class codes as probabilities of 0 and 1."""
    return (codes[..., None] == torch.arange(n_classes, device=codes.device)).double()


def median(outputs: Tensor) -> Tensor:
    """Over the members of (members, rows, outputs), midway in a tie. NaN is an absent member."""
    ordered = outputs.where(outputs == outputs, torch.inf).sort(dim=0).values
    count = (outputs == outputs).sum(0, keepdim=True)
    low, high = (
        ordered.gather(0, place)[0] for place in ((count - 1).clamp(min=0) // 2, count // 2)
    )
    return torch.where(count[0] > 0, torch.where(low == high, low, low / 2 + high / 2), torch.nan)


def with_abstention(shares: Tensor) -> Tensor:
    """Shares of the vote and two more columns. The last wins unless a class has over half.

    The other keeps the code of an unseen label, so that abstaining never counts as right.
    """
    blank = torch.zeros_like(shares[..., :1])
    return torch.cat([shares, blank, blank + _OVER_HALF], dim=-1)


def with_rejection(classes: np.ndarray, reject_label: Any) -> np.ndarray:
    """The label for each column of `with_abstention`."""
    rejected = np.array([reject_label] * 2)
    kinds = {labels.dtype.kind for labels in (classes, rejected)}
    is_alike = kinds <= set("iuf") or kinds == {"U"}
    return np.concatenate([classes, rejected], dtype=None if is_alike else object)
