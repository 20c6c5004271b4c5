"""One column, free of its container: either a typed array or codes into its distinct values."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from torchens.data.times import array_seconds


@dataclass(frozen=True, eq=False, slots=True)
class Typed:
    """Booleans, numbers or datetime64, with a mask where the dtype has no mark for a gap."""

    values: np.ndarray
    mask: np.ndarray | None = None

    def gaps(self) -> np.ndarray:
        marked: np.ndarray = self.values != self.values
        return marked if self.mask is None else marked | self.mask


@dataclass(frozen=True, eq=False, slots=True)
class Coded:
    """Each row's index into `levels`, or -1 for a gap. Every level occurs; some may be gaps too."""

    codes: np.ndarray
    levels: list[Any]
    categorical: bool = False  # Its dtype says that even numbers in it are categories.
    spelled: bool = False  # It is from a string array, where numbers are text as well.


type Cells = Typed | Coded


def read_array(values: np.ndarray, mask: np.ndarray | None = None) -> Cells:
    """The cells of a vector of any dtype."""
    if isinstance(values, np.ma.MaskedArray):
        values, mask = values.data, np.ma.getmaskarray(values)
    if mask is not None and not mask.any():
        mask = None
    if values.dtype.kind == "m":
        return Typed(array_seconds(values), mask)
    if values.dtype.kind in "biufM":
        return Typed(values, mask)
    objects = values if mask is None else np.where(mask, np.array(None), values)
    return read_objects(objects.tolist(), spelled=values.dtype.kind in "SUT")


def read_objects(objects: list[Any], *, spelled: bool = False) -> Cells:
    if objects and isinstance(objects[0], float) and set(map(type, objects)) <= {float, np.float64}:
        return Typed(np.array(objects))
    try:
        levels = list(dict.fromkeys(objects))
    except TypeError:  # Nested cells. They are refused later, where the column's name is known.
        return Coded(np.arange(len(objects)), objects)
    code_of = dict(zip(levels, range(len(levels)), strict=True))
    codes = np.fromiter(map(code_of.__getitem__, objects), np.intp, len(objects))
    return Coded(codes, levels, spelled=spelled)


def factorize(cells: Cells) -> Coded:
    if isinstance(cells, Coded):
        return cells
    gaps = cells.gaps()
    levels = np.unique(cells.values[~gaps])
    codes = np.where(gaps, -1, np.searchsorted(levels, cells.values))
    return Coded(codes, to_objects(levels))


def to_objects(values: np.ndarray) -> list[Any]:
    """Like `tolist`, which would turn times in nanoseconds into bare integers."""
    return list(values) if values.dtype.kind in "mM" else values.tolist()
