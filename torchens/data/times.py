"""Instants and durations as seconds, with the same bits whatever their unit, zone or type."""

from datetime import UTC, date, datetime, time, timedelta
from typing import Any

import numpy as np

type Instant = date | np.datetime64

_EPOCH = datetime(1970, 1, 1)
_NANOSECONDS = 10**9
_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": _NANOSECONDS}


def array_seconds(times: np.ndarray, origin: int = 0) -> np.ndarray:
    """A datetime64 or timedelta64 array as float64 seconds after `origin`; NaT becomes NaN."""
    unit, _ = np.datetime_data(times.dtype)
    if unit not in _TICKS_PER_SECOND:
        unit = "ns" if unit in ("ps", "fs", "as") else "s"
    ticks = times.astype(f"{times.dtype.kind}8[{unit}]", copy=False).view(np.int64)
    whole, rest = np.divmod(ticks, _TICKS_PER_SECOND[unit])
    return np.where(np.isnat(times), np.nan, (whole - origin) + rest / _TICKS_PER_SECOND[unit])


def seconds(value: Instant | time | timedelta | np.timedelta64, origin: int = 0) -> float:
    """What `array_seconds` gives for one duration, time of day or plain instant."""
    if isinstance(value, np.generic):
        return float(array_seconds(np.array([value]), origin)[0])
    if isinstance(value, time):
        value = datetime.combine(_EPOCH, value, tzinfo=None)
    if isinstance(value, date):
        value = value - _EPOCH if isinstance(value, datetime) else value - _EPOCH.date()
    return (value.days * 86_400 + value.seconds - origin) + value.microseconds / 10**6


def plain_instant(value: Any) -> Instant:
    """The one form of an instant: a date at midnight UTC, else a naive datetime if it fits."""
    if isinstance(value, np.datetime64):
        coarse = value.astype("M8[us]")
        if coarse != value or not isinstance(coarse.item(), datetime):
            return value
        value = coarse.item()
    if not isinstance(value, datetime):
        return date(value.year, value.month, value.day)
    moment = value if value.utcoffset() is None else value.astimezone(UTC)
    return moment.date() if moment.time() == time.min else moment.replace(tzinfo=None)
