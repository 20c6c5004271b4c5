"""A table's columns as a fitted model takes them."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl

from torchens.cli.columns import ColumnReader
from torchens.cli.conventions import Conventions
from torchens.cli.options import Dialect
from torchens.cli.output import counted
from torchens.cli.sheet import Sheet
from torchens.cli.tables import read_sheets


def readers_for(
    model: Any, path: Path, dialect: Dialect, target_name: str | None = None
) -> Iterator[ColumnReader]:
    """A reader for each batch of the table in turn."""
    names = [column.name for column in model.schema_.columns] if model.schema_.named else []
    date_format = dialect.date_format or getattr(model, "date_format_", None)
    dialect = dialect._replace(date_format=date_format)
    read = partial(read_sheets, path, [*names, *filter(None, [target_name])], dialect)
    conventions = None
    for sheet in read():
        has_batches = sheet.is_parquet or sheet.separator is not None
        can_reread = has_batches and (path.is_file() or path.is_dir())
        conventions = conventions or Conventions(sheet, read if can_reread else tuple)
        yield ColumnReader(sheet, conventions)


def features_for(model: Any, reader: ColumnReader, target_name: str | None = None) -> pl.DataFrame:
    """The model's columns, each in the type that it had in training."""
    columns, sheet = model.schema_.columns, reader.sheet
    if model.schema_.named:
        names = _by_name(sheet, [column.name for column in columns])
    else:  # It was fitted on an array.
        names = _by_position(sheet, len(columns), target_name)
    values = (
        reader.categories(name, column.categories)
        if column.kind == "category"
        else reader.read(name, column.kind)
        for name, column in zip(names, columns, strict=True)
    )
    return pl.DataFrame(
        [own.alias(column.name) for own, column in zip(values, columns, strict=True)]
    )


def _by_name(sheet: Sheet, wanted: list[str]) -> list[str]:
    found: dict[str, str] = {}
    for name in wanted:
        if (other := found.setdefault(sheet.own_name(name), name)) != name:
            raise ValueError(f"{sheet.source} has only one column for {other!r} and {name!r}.")
    return list(found)


def _by_position(sheet: Sheet, n_wanted: int, target_name: str | None) -> list[str]:
    target = target_name and sheet.own_name(target_name)
    names = [name for name in sheet.cells.columns if name != target]
    if len(names) != n_wanted:
        raise ValueError(
            f"The model takes {counted(n_wanted, 'column')} by position, "
            f"but {sheet.source} has {len(names):,}."
        )
    is_numeric = not pl.Series(names).cast(pl.Float64, strict=False).has_nulls()
    if is_numeric and not sheet.is_parquet and names != [*map(str, range(n_wanted))]:
        raise ValueError(f"{sheet.source} begins with numbers. Put a row of column names above.")
    return names
