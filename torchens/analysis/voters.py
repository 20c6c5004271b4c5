"""What a majority vote would achieve if its members erred independently."""

import math

import scipy

from torchens.core import settings


def vote_error(n_members: int, error: float) -> float:
    """The chance that most of `n_members` independent voters, each with that `error`, are wrong.

    A tie counts as wrong.
    """
    size, error = _checked(n_members, error)
    binomial_tail = scipy.special.betainc(size - size // 2, size // 2 + 1, error)
    return float(binomial_tail)


def hoeffding_bound(n_members: int, error: float) -> float:
    """exp(-`n_members` (1 - 2 `error`)² / 2), which `vote_error` never exceeds.

    From an error of ½ up, it is 1.
    """
    size, error = _checked(n_members, error)
    return math.exp(-size * max(0.0, 1 - 2 * error) ** 2 / 2)


def _checked(n_members: int, error: float) -> tuple[int, float]:
    return settings.whole("n_members", n_members, 1), settings.number("error", error, 0, 1)
