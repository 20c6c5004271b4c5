"""A table as one member is shown it: with the parts of its dates, and categories as flags."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from torchens.core.component import Component, are_below
from torchens.data.column import Column
from torchens.data.dataset import Dataset
from torchens.data.narrowing import narrow_table
from torchens.data.table import Table
from torchens.trees.levels import crowded_columns

_PARTS = "month", "weekday", "hour"
_DAY = 86_400
_MARCH_OF_YEAR_0 = 719_468  # Days before 1970. A year that starts in March ends with its leap day.
_ERA = 146_097  # The days in 400 years.


def flaggable_columns(table: Table) -> list[int]:
    crowded = crowded_columns(table)
    return [j for j, levels in enumerate(table.levels) if levels > 2 and j not in crowded]


class View(Component):
    """The columns that are `kept`, then the parts of dates, then the flags. It reads no label."""

    kept: list[int]
    dates: list[list[int]]  # Of each: its column, its origin, and which of the parts vary.
    flag_source: Tensor  # (flags,)
    flag_value: Tensor

    @classmethod
    def of(cls, data: Dataset, with_flags: bool) -> Self | None:
        """None if it would be the table itself."""
        view, table = cls(), data.table
        view.dates, flagged = [], flaggable_columns(table) if with_flags else []
        for index, column in enumerate(data.schema.columns):
            if column.kind == "date":
                parts = calendar_parts(table.column(index) + column.origin)
                varying = [
                    k for k, part in enumerate(parts) if len(part[part == part].unique()) > 1
                ]
                view.dates += [[index, column.origin, *varying]] if varying else []
        view.kept = [j for j in range(table.n_columns) if j not in flagged]
        flags = [(j, code) for j in flagged for code in range(table.levels[j])]
        pairs = torch.tensor(flags, dtype=torch.int64, device=table.device).view(-1, 2)
        view.flag_source, view.flag_value = pairs[:, 0].clone(), pairs[:, 1].clone()
        return view if view.dates or flags else None

    @property
    def sources(self) -> list[int]:
        """The table's column that each of its own comes from."""
        dated = [index for index, _, *wanted in self.dates for _ in wanted]
        return [*self.kept, *dated, *self.flag_source.tolist()]

    def forward(self, table: Table) -> Table:
        shown, parts = table, []
        for index, origin, *wanted in self.dates:
            found = calendar_parts(table.column(index).detach() + origin)
            parts += [found[k].float() for k in wanted]
        if len(self.kept) < table.n_columns:
            shown = narrow_table(replace(table, source=None), self.kept)
        if parts:
            shown = shown.with_columns(torch.stack(parts, dim=1))
        if len(self.kept) < table.n_columns:
            shown = shown.with_columns(table.map_rows(self._flags, 1 << 18))
        return replace(table, blocks=shown.blocks, levels=shown.levels)

    def _flags(self, _: slice, x: Tensor) -> Tensor:
        return (x.index_select(1, self.flag_source) == self.flag_value).to(torch.uint8)

    def of_data(self, data: Dataset) -> Dataset:
        given = data.schema.columns
        names = [f"{given[j].name} ({_PARTS[k]})" for j, _, *wanted in self.dates for k in wanted]
        flags = zip(self.flag_source.tolist(), self.flag_value.tolist(), strict=True)
        names += [f"{given[j].name}={given[j].categories[code]}" for j, code in flags]
        columns = *(given[j] for j in self.kept), *(Column(name, "number") for name in names)
        return replace(data, table=self(data.table), schema=replace(data.schema, columns=columns))

    def by_source(self, importances: Any, n_columns: int) -> Any:
        return np.bincount(self.sources, importances, n_columns)

    def suits(self, n_columns: int, n_outputs: int) -> bool:
        return (
            are_below(torch.tensor(self.sources), n_columns)
            and self.kept == sorted(set(self.kept))
            and self.flag_value.shape == self.flag_source.shape
            and (len(self.kept) < n_columns) == bool(len(self.flag_source))
            and all(set(wanted) <= {0, 1, 2} for _, _, *wanted in self.dates)
        )


def calendar_parts(seconds: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Month from 1, weekday from Monday's 0, and hour. A gap stays one. In UTC."""

    def over(numbers: Tensor, divisor: int) -> Tensor:
        return (numbers / divisor).floor()

    days = over(seconds, _DAY)
    in_era = (days + _MARCH_OF_YEAR_0) % _ERA
    years = over(in_era - over(in_era, 1460) + over(in_era, 36_524) - over(in_era, _ERA - 1), 365)
    in_year = in_era - (365 * years + over(years, 4) - over(years, 100))
    month = (over(5 * in_year + 2, 153) + 2) % 12 + 1
    return month, (days + 3) % 7, over(seconds - days * _DAY, 3600)
