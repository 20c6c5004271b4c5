"""A table file's cells, before any text among them is given a type."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import polars as pl

from torchens.cli import spellings
from torchens.cli.options import Dialect
from torchens.cli.output import listing, quoted

PADDING = " \t\r\n\0\xa0\u2009\u200b\u200e\u200f\u202a\u202c\u202d\u202f\u3000\ufeff"


def filled_rows(table: pl.DataFrame) -> pl.Series:
    """Which rows have any value."""
    return table.select(pl.any_horizontal(pl.all().is_not_null())).to_series()


@dataclass(frozen=True)
class Sheet:
    source: str  # The file, as messages name it.
    cells: pl.DataFrame
    dialect: Dialect
    places: Sequence[int]  # Each row's number: its line in a text file.
    separator: str | None = None  # Only a text file has one.
    is_parquet: bool = False
    nameless: Sequence[pl.Series] = ()  # Columns with an empty header, named by their position.
    # Where a workbook's column mixes text and numbers: the latter, which `cells` has spelled out.
    stored_numbers: Mapping[str, pl.Series] = field(default_factory=dict)
    # A workbook's columns that have a formula without a result, and the first such row's number.
    uncalculated: Mapping[str, int] = field(default_factory=dict)

    def own_name(self, name: str) -> str:
        """This column name, or else the only one that differs just in case or spaces."""
        if self.cells.get_column(name, default=None) is not None:
            return name
        if len(similar := self._similar_names.get(spellings.name_key(name), [])) == 1:
            return similar[0]
        raise ValueError(
            f"{self.source} has no column {name!r}. Its columns are {listing(self.cells.columns)}."
        )

    def column(self, name: str) -> pl.Series:
        if (name := self.own_name(name)) in self.uncalculated:
            raise ValueError(
                f"{self.source}: row {self.uncalculated[name]}, column {name!r}: the formula was "
                "never calculated. Recalculate the workbook in a spreadsheet program, and save it."
            )
        return self.cells.get_column(name)

    def spelled(self, name: str) -> pl.Series:
        """The column as text, whatever its type."""
        cells = self.column(name)
        if cells.dtype.is_nested() or cells.dtype in (pl.Binary, pl.Duration):
            raise ValueError(f"Column {name!r} holds {cells.dtype}, which cannot be read as text.")
        return (cells.fill_nan(None) if cells.dtype.is_float() else cells).cast(pl.String)

    def values(self, name: str) -> pl.Series:
        """The column as text, with null for anything that is a gap among numbers."""
        return spellings.without_gaps(self.spelled(name), words=True)

    def text_columns(self) -> list[pl.Series]:
        """Those that hold nothing but text."""
        columns, mixed = self.cells.get_columns(), self.stored_numbers
        return [own for own in columns if own.dtype == pl.String and own.name not in mixed]

    def place(self, row: int) -> str:
        return f"{self.source}: {'line' if self.separator else 'row'} {self.places[row]}"

    def fault(self, cells: pl.Series, wrong: pl.Series, cause: str) -> ValueError:
        """An error that points at the first of `cells` where `wrong` is true."""
        row: int = wrong.arg_true()[0]
        return ValueError(f"{self.place(row)}, column {cells.name!r}: {quoted(cells[row])} {cause}")

    @cached_property
    def _similar_names(self) -> dict[str, list[str]]:
        names: dict[str, list[str]] = {}
        for name in self.cells.columns:
            names.setdefault(spellings.name_key(name), []).append(name)
        return names
