"""One encoding for models that were fitted on different columns or categories."""

import math
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from torchens.core.component import Component, are_below
from torchens.data.column import Column
from torchens.data.schema import Schema
from torchens.data.table import Table
from torchens.data.values import family
from torchens.trees.derived import LevelMaps


def joined_schema(schemas: list[Schema]) -> Schema | None:
    """Every column and category of these, or None if they disagree on what a column is."""
    first = schemas[0]
    if any(schema.named != first.named for schema in schemas):
        return None
    if not first.named and len({len(schema.columns) for schema in schemas}) > 1:
        return None
    columns: dict[str, Column] = {}
    for column in (column for schema in schemas for column in schema.columns):
        known = columns.setdefault(column.name, column)
        categories = tuple(dict.fromkeys(known.categories + column.categories))
        if known.kind != column.kind or len(set(map(family, categories))) > 1:
            return None
        columns[column.name] = replace(known, categories=categories)
    return replace(first, columns=tuple(columns.values()))


class Recoding(Component):
    """Rows of one schema, as another would have encoded them."""

    columns: Tensor  # For each column of the result, which it is of the given and the derived ones.
    shifts: Tensor
    is_lossless: bool  # Whether the given rows can hold every category that is wanted.

    @classmethod
    def between(cls, given: Schema, wanted: Schema) -> Self | None:
        """None if the given schema lacks a column, or has it as another kind."""
        place_of = {column.name: place for place, column in enumerate(given.columns)}
        sources = [place_of.get(column.name, -1) for column in wanted.columns]
        if not (given.named and wanted.named):
            sources = list(range(len(given.columns)))
        if not sources or -1 in sources or len(sources) != len(wanted.columns):
            return None
        pairs = [(given.columns[j], own) for j, own in zip(sources, wanted.columns, strict=True)]
        if any(column.kind != own.kind for column, own in pairs):
            return None

        self, coded = cls(), [k for k, (column, _) in enumerate(pairs) if column.kind == "category"]
        codes = [[*map(pairs[k][1].encode_cell, pairs[k][0].categories), math.nan] for k in coded]
        self.map_source = torch.tensor([sources[k] for k in coded], dtype=torch.int64)
        self.map_starts = torch.tensor([0, *map(len, codes)]).cumsum(0)
        self.map_numbers = torch.tensor(
            [code for own in codes for code in own], dtype=torch.float64
        )
        for derived, k in enumerate(coded, len(given.columns)):
            sources[k] = derived
        self.columns, self.levels = torch.tensor(sources), wanted.levels
        self.shifts = self.map_numbers.new_tensor([a.origin - b.origin for a, b in pairs])
        self.is_lossless = all(set(own.categories) <= set(c.categories) for c, own in pairs)
        return self

    @property
    def maps(self) -> LevelMaps:
        return LevelMaps.without_mixes(self.map_source, self.map_starts, self.map_numbers)

    def forward(self, table: Table) -> Table:
        x = self.maps.derive(table.dense())[:, self.columns] + self.shifts
        return replace(table, blocks=(x,), levels=self.levels)

    def suits(self, n_columns: int, n_outputs: int) -> bool:
        """Its outputs are the columns of the result."""
        return (
            len(self.columns) == len(self.shifts) == len(self.levels) == n_outputs
            and are_below(self.columns, n_columns + len(self.map_source))
            and self.maps.is_sound(n_columns)
        )
