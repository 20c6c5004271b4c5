"""Columns that trees read beside a table's own: statistics of categories, and oblique mixes."""

import operator
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

_CACHED_ROWS = 256


class LevelMaps(NamedTuple):
    """Each derived column maps a category, or a gap, to a number; or it mixes ordered columns."""

    source: Tensor  # (derived,) int64: the column that it reads; for a mix, the first
    starts: Tensor  # (derived + 1,) int64
    numbers: Tensor  # (entries,) float64: one for each category, then one for a gap; a mix has one
    terms: Tensor  # (derived, terms) int64: the columns in a mix; without mixes, no terms
    mixing: Tensor  # (derived, terms, 2) float64: each term's centre and weight

    @classmethod
    def without_mixes(cls, source: Tensor, starts: Tensor, numbers: Tensor) -> "LevelMaps":
        size = len(source)
        return cls(
            source, starts, numbers, source.new_zeros(size, 0), numbers.new_zeros(size, 0, 2)
        )

    def is_sound(self, n_columns: int) -> bool:
        """Whether loaded maps are well formed, and point only within their arrays and the table."""
        size, width = len(self.source), self.terms.shape[1]
        shapes = (size,), (size + 1,), (len(self.numbers),), (size, width), (size, width, 2)
        dtypes = torch.int64, torch.int64, torch.float64, torch.int64, torch.float64
        return bool(
            [(own.shape, own.dtype) for own in self] == list(zip(shapes, dtypes, strict=True))
            and self.starts[0] == self.starts.min() == 0
            and self.starts[-1] == self.starts.max() == len(self.numbers)
            and (self.starts.diff() > 0).all()
            and all(((c >= 0) & (c < n_columns)).all() for c in (self.source, self.terms))
        )

    def ends_with(self, other: "LevelMaps") -> bool:
        mixing = self.mixing[:, : other.mixing.shape[1]], other.mixing
        pairs = (self.source, other.source), (self.numbers, other.numbers), mixing
        return all(torch.equal(mine[max(0, len(mine) - len(end)) :], end) for mine, end in pairs)

    def then(self, other: "LevelMaps") -> "LevelMaps":
        both, width = (self, other), max(self.terms.shape[1], other.terms.shape[1])
        return LevelMaps(
            torch.cat([self.source, other.source]),
            torch.cat([self.starts, other.starts[1:] + len(self.numbers)]),
            torch.cat([self.numbers, other.numbers]),
            torch.cat([pad(m.terms, (0, width - m.terms.shape[1])) for m in both]),
            torch.cat([pad(m.mixing, (0, 0, 0, width - m.terms.shape[1])) for m in both]),
        )

    def derive(self, x: Tensor) -> Tensor:
        """`x` with the derived columns on its right."""
        if self.source.shape[0] == 0:
            return x
        if self.terms.shape[1] and self.numbers.shape[0] == self.source.shape[0]:  # Only mixes.
            return torch.cat([x, self.mix(x)], dim=1)
        codes, gap = x[:, self.source].double(), self.starts.diff() - 1
        known = (codes >= 0) & (codes < gap)
        derived = self.numbers[self.starts[:-1] + torch.where(known, codes, gap).long()]
        if self.terms.shape[1]:
            derived = torch.where(self.is_mix(), self.mix(x), derived)
        return torch.cat([x.double(), derived], dim=1)

    def is_mix(self) -> Tensor:
        return self.starts.diff() == 1

    def mix(self, x: Tensor) -> Tensor:
        """Term by term, so that the sum is the same on any device and in any batch."""
        if not torch.compiler.is_compiling() and x.is_cpu and len(x) > _CACHED_ROWS:
            return torch.cat([self.mix(rows) for rows in x.split(_CACHED_ROWS)])
        by_column = x.T.double().contiguous()
        terms = (
            by_column.index_select(0, columns).sub_(mixing[:, :1]).mul_(mixing[:, 1:])
            for columns, mixing in zip(self.terms.unbind(1), self.mixing.unbind(1), strict=True)
        )
        return reduce(operator.iadd, terms).float().T

    def columns_read(self, n_columns: int) -> Tensor:
        """For the table's columns and then the derived ones, what each reads: (columns, terms)."""
        own = torch.cat([torch.arange(n_columns, device=self.source.device), self.source])
        read = own[:, None].repeat(1, max(1, self.terms.shape[1]))
        if self.terms.shape[1]:
            read[n_columns:] = torch.where(self.is_mix()[:, None], self.terms, read[n_columns:])
        return read

    def cells_for(self, n_columns: int, max_cells: int) -> int:
        """How many of a table's own cells make that many with the derived ones."""
        return max_cells * n_columns // (n_columns + self.source.shape[0])
