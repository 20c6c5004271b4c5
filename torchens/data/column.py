"""What a fit learned about one column, and how that turns its cells into numbers."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count, repeat
from typing import Any, Literal

import numpy as np

from torchens.data.cells import Cells, Coded, Typed, factorize
from torchens.data.times import array_seconds, seconds
from torchens.data.values import Family, are_text, family, parse_number, plain

type Kind = Literal["number", "boolean", "category", "date"]


@dataclass(frozen=True)
class Column:
    """A category becomes its index in `categories`, a date its seconds since 1970, a gap NaN.

    `origin` is subtracted first, where float64 could not otherwise keep the values apart.
    """

    name: str
    kind: Kind
    categories: tuple[Any, ...] = ()
    origin: int = 0

    @cached_property
    def families(self) -> frozenset[Family]:
        """The kinds of value that it takes. A category column without levels ignores them all."""
        if self.kind == "category":
            return frozenset(map(family, self.categories[: 1 if self._is_text else None]))
        return frozenset(["dates" if self.kind == "date" else "numbers"])

    @cached_property
    def is_verbatim(self) -> bool:
        """Whether its numbers are their own encoding."""
        return self.kind in ("number", "boolean") and not self.origin

    def encode(self, cells: Cells) -> np.ndarray:
        """The cells as a vector of numbers, which is their own array if nothing has to change."""
        if isinstance(cells, Typed) and self.kind != "category":
            holds_dates = cells.values.dtype.kind == "M"
            if holds_dates == (self.kind == "date"):
                return self._encode_typed(cells)
        return self._encode_coded(factorize(cells))

    def encode_cell(self, cell: Any) -> float:
        # The two shortcuts are what makes one row quick to predict.
        if self.is_verbatim and type(cell) in (float, int, bool):
            return float(cell)
        if type(cell) is str and cell in self._codes:
            return self._codes[cell]
        value = plain(cell, self.subject)
        if value is None or not self.families:
            return math.nan
        if family(value) not in self.families:
            expected = " or ".join(sorted(self.families))
            raise ValueError(
                f"The {self.subject} holds {cell!r}, but fit saw {expected} there. "
                f"Convert it to {expected}, or refit."
            )
        if self.kind == "category":
            return self._codes.get(value, math.nan)
        return seconds(value, self.origin) if self.kind == "date" else float(value - self.origin)

    @cached_property
    def subject(self) -> str:
        return f"column {self.name!r}"

    @cached_property
    def _codes(self) -> dict[Any, int]:
        if self._is_text:
            return dict(zip(self.categories, count(), strict=False))
        return {plain(level, self.subject): code for code, level in enumerate(self.categories)}

    @cached_property
    def _is_text(self) -> bool:
        return are_text(self.categories)

    def _encode_typed(self, cells: Typed) -> np.ndarray:
        values = cells.values
        if self.kind == "date":
            values = array_seconds(values, self.origin)
        elif self.origin:  # Python's integers neither overflow nor round.
            values = (values.astype(object) - self.origin).astype(np.float64)
        return values if cells.mask is None else np.where(cells.mask, np.float32("nan"), values)

    def _encode_coded(self, cells: Coded) -> np.ndarray:
        levels = cells.levels
        if cells.spelled and self.families == {"numbers"}:
            levels = list(map(parse_number, levels))
        if self._is_text and are_text(levels):
            numbers = map(self._codes.get, levels, repeat(math.nan))
        else:
            numbers = map(self.encode_cell, levels)
        encoded = np.array([*numbers, math.nan])  # Code -1 reads the last.
        if self.kind == "category":
            if cells.codes.min() >= 0:
                encoded = encoded[:-1]
            encoded = encoded.astype(_code_dtype(len(self.categories), np.isnan(encoded).any()))
        return encoded.take(cells.codes)


@dataclass(frozen=True, eq=False)
class NumberColumns(Sequence[Column]):
    """The columns of a wide table of plain numbers, which become objects only if they are read."""

    size: int
    names: list[str] | None  # None for x0, x1 and so on.

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: Any) -> Any:
        return self._all[index]

    def __iter__(self) -> Iterator[Column]:
        return iter(self._all)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and len(other) == self.size and self._all == tuple(other)

    def __hash__(self) -> int:
        return hash(self._all)

    @cached_property
    def _all(self) -> tuple[Column, ...]:
        return tuple(Column(name, "number") for name in self.names or usual_names(self.size))


def usual_names(n_columns: int) -> list[str]:
    return [f"x{index}" for index in range(n_columns)]


def _code_dtype(n_levels: int, has_gaps: bool | np.bool_) -> type[np.number[Any]]:
    if has_gaps:
        return np.float32 if n_levels <= 2**24 else np.float64
    return np.uint8 if n_levels <= 2**8 else np.int16 if n_levels <= 2**15 else np.int32
