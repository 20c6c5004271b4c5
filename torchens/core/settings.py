"""Checks of an estimator's arguments, made at `fit` as scikit-learn's convention has it."""

import math
import secrets
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any, NoReturn

import numpy as np
import torch

from torchens.data.limits import MOST_MEMBERS


def refuse(name: str, value: object, expected: str) -> NoReturn:
    raise ValueError(f"{name} must be {expected}, but it is {value!r}.")


def is_whole(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def whole(name: str, value: Any, least: int, most: int = 2**30) -> int:
    if not (is_whole(value) and least <= value <= most):
        refuse(name, value, f"a whole number from {least} to {most:,}")
    return int(value)


def n_estimators(value: Any, least: int = 1) -> int:
    return whole("n_estimators", value, least, MOST_MEMBERS)


def number(name: str, value: Any, least: float, most: float, above: bool = False) -> float:
    if not (is_number(value) and least <= value <= most) or (above and value == least):
        refuse(name, value, f"a number {'above' if above else 'from'} {least} and up to {most:g}")
    return float(value)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        refuse(name, value, "True or False")
    return bool(value)


def auto_flag[T](name: str, value: object, auto: T) -> bool | T:
    """A flag, or `auto` for "auto"."""
    if isinstance(value, str) and value == "auto":
        return auto
    if not isinstance(value, bool | np.bool_):
        refuse(name, value, "'auto', True or False")
    return bool(value)


def choice(name: str, value: object, options: Collection[str]) -> str:
    if not (isinstance(value, str) and value in options):
        refuse(name, value, f"one of {', '.join(map(repr, options))}")
    return value


def count_or_share(name: str, value: Any, total: int, least: int = 1, up: bool = False) -> int:
    """A count as it is, or a float as that share of `total`, rounded down or `up`."""
    if is_whole(value):
        return whole(name, value, least)
    if not (is_number(value) and 0 < value <= 1):
        refuse(name, value, f"a whole number from {least}, or a share above 0 and up to 1.0")
    return max(least, math.ceil(value * total) if up else int(value * total))


def folds(cv: Any) -> Any:
    is_share, is_count = is_number(cv) and 0 < cv < 1, is_whole(cv) and cv >= 2
    if not (is_share or is_count or hasattr(cv, "get_n_splits")):
        refuse("cv", cv, "a share to hold out, a number of folds from 2, or a splitter")
    return cv


def seed(random_state: Any) -> int:
    """The 32-bit key of a fit's random draws. It leaves the global generators alone."""
    if random_state is None:
        return secrets.randbits(32)
    if isinstance(random_state, np.random.RandomState | np.random.Generator):
        return int.from_bytes(random_state.bytes(4))
    if not (is_whole(random_state) and 0 <= random_state < 2**32):
        refuse(
            "random_state", random_state, "None, a NumPy generator or a seed from 0 to 2**32 - 1"
        )
    return int(random_state)


def device(value: Any) -> torch.device:
    """The device that `value` names, once it has been seen to work."""
    try:
        return torch.empty(0, dtype=torch.float64, device=torch.device(value)).device
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        cause = str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
        raise ValueError(f"device={value!r} cannot be used: {cause}.") from error
