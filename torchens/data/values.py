"""Single cells in a form that compares, sorts and saves the same whichever library held them."""

import math
from collections.abc import Callable, Iterable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from numbers import Complex, Integral, Real
from typing import Any, Literal
from uuid import UUID

import numpy as np
from narwhals.dependencies import get_pandas

from torchens.data.times import plain_instant, seconds

type Family = Literal["numbers", "dates", "text", "bytes"]

MAX_EXACT_INTEGER = 2**53
_TICK = timedelta(microseconds=1)


def plain(value: Any, subject: str) -> Any:
    """A number, instant, str or bytes equal to `value`, or None for a gap.

    `subject` names where the value came from, should it be refused.
    """
    if value is None or type(value) in (str, int, bool, bytes):
        return value
    match value:
        case float() | np.floating():
            return None if value != value else float(value)
        case np.datetime64() | np.timedelta64() if np.isnat(value):
            return None
        case np.bool_() | np.str_() | np.bytes_():
            return value.item()
        case str():
            return str.__str__(value)  # The text of a subclass, such as an enum's.
        case _ if value is np.ma.masked:
            return None
    if pandas := get_pandas():
        if value is pandas.NA or value is pandas.NaT:
            return None
        if isinstance(value, pandas.Period):
            value = value.start_time
        if isinstance(value, pandas.Timestamp | pandas.Timedelta):
            value = value.to_numpy()  # Keeps the nanoseconds.
    match value:
        case date() | np.datetime64():
            return plain_instant(value)
        case time() | timedelta() | np.timedelta64():
            return seconds(value)
        case Integral():
            return int(value)
        case Decimal():
            return _plain_decimal(value)
        case Real():
            return float(value)
        case Complex():
            raise ValueError(
                f"Complex data not supported: {subject} holds {value}. "
                "Give real and imaginary parts as separate columns."
            )
    if hasattr(value, "__len__") or not _prints_its_value(value):
        raise TypeError(
            f"Cannot read {subject}, which holds a {type(value).__name__}: each cell of the "
            "argument must be a string, a number, a date or a gap. Flatten or drop it."
        )
    return str(value)  # Intervals, UUIDs, enums and the like are known by how they print.


def _prints_its_value(value: Any) -> bool:
    return any("__str__" in vars(base) for base in type(value).__mro__[:-1])


def _plain_decimal(value: Decimal) -> Decimal | float | None:
    """The float that is written the same, if there is one, so that Decimal("0.1") matches 0.1."""
    if value.is_nan():
        return None
    rounded = float(value)
    return rounded if abs(rounded) < MAX_EXACT_INTEGER and Decimal(str(rounded)) == value else value


def are_text(values: Iterable[Any]) -> bool:
    """Text is plain as it is, which spares thousands of categories a call each."""
    return set(map(type, values)) == {str}


def family(value: Any) -> Family:
    """Which plain values this one can be compared with."""
    if isinstance(value, str):
        return "text"
    if isinstance(value, bytes):
        return "bytes"
    return "dates" if isinstance(value, date | np.datetime64) else "numbers"


def sort_key(value: Any) -> tuple[Any, ...]:
    """Orders plain values of any mix of families."""
    kind = family(value)
    return (kind, seconds(value), str(value)) if kind == "dates" else (kind, value)


def parse_number(text: Any) -> Any:
    """The number that `text` spells, None if it is blank, or else the text itself."""
    if not isinstance(text, str | bytes):
        return text
    if not text.strip():
        return None
    if "_" not in str(text):  # Python would read 1_2 as 12.
        for convert in (int, float):
            try:
                return convert(text)
            except ValueError:
                continue
    return text


# For each type that strict JSON lacks: its tag, and how it becomes text and comes back.
_TAGGED: dict[str, tuple[type, Callable[[Any], str], Callable[[str], Any]]] = {
    "float": (float, str, float),
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "decimal": (Decimal, str, Decimal),
    "datetime": (datetime, datetime.isoformat, datetime.fromisoformat),
    "date": (date, date.isoformat, date.fromisoformat),
    "datetime64": (np.datetime64, str, np.datetime64),
    "time": (time, time.isoformat, time.fromisoformat),
    "timedelta": (timedelta, lambda span: str(span // _TICK), lambda text: int(text) * _TICK),
    "uuid": (UUID, str, UUID),
}


def value_to_json(value: Any) -> Any:
    """A plain value as strict JSON, from which `value_from_json` restores it exactly."""
    if isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    for tag, (kind, write, _) in _TAGGED.items():
        if isinstance(value, kind):
            return {tag: write(value)}
    raise TypeError(f"Cannot save {value!r}. Use text, a number or a date in its place.")


def value_from_json(saved: Any) -> Any:
    if not isinstance(saved, dict):
        return saved
    [(tag, text)] = saved.items()
    _, _, read = _TAGGED[tag]
    return read(text)
