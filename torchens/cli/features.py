"""The columns that a fit learns from, each in the kind that the user or its cells give it."""

import polars as pl

from torchens.cli.columns import ColumnReader
from torchens.cli.guessing import IF_CATEGORIES, guess_feature_kind
from torchens.cli.options import Roles
from torchens.cli.output import note
from torchens.cli.sheet import Sheet
from torchens.cli.spellings import rarer_spellings


def resolved(roles: Roles, sheet: Sheet) -> Roles:
    """The roles, with each name as the table spells it."""
    target = sheet.own_name(roles.target)
    drop, categories, numbers = (
        set(map(sheet.own_name, names)) for names in (roles.drop, roles.categories, roles.numbers)
    )
    if both := categories & numbers:
        raise ValueError(f"The column {min(both)!r} is named by both --category and --number.")
    task = "classification" if target in categories else roles.task
    return Roles(target, "regression" if target in numbers else task, drop, categories, numbers)


def feature_kinds(reader: ColumnReader, roles: Roles) -> dict[str, str | None]:
    """By name, in the table's order. None is for a column that keeps the type it has."""
    sheet, unused = reader.sheet, {roles.target, *roles.drop}
    _check_nameless(sheet)
    names = [name for name in sheet.cells.columns if name not in unused]
    if not names:
        raise ValueError(f"{sheet.source} has no columns to learn from besides {roles.target!r}.")
    given = dict.fromkeys(roles.categories, "category") | dict.fromkeys(roles.numbers, "number")
    return {name: given.get(name) or guess_feature_kind(reader, name) for name in names}


def read_feature(reader: ColumnReader, name: str, kind: str | None, roles: Roles) -> pl.Series:
    if kind is None:
        return reader.sheet.column(name)
    if name in roles.categories or name in roles.numbers or reader.sheet.is_parquet:
        return reader.read(name, kind, "" if name in roles.numbers else IF_CATEGORIES)
    values = reader.read(name, kind, IF_CATEGORIES)
    return one_spelling_each(values) if kind == "category" else values


def one_spelling_each(texts: pl.Series) -> pl.Series:
    """So that "Bern" and "bern" do not become two categories."""
    if not (changes := rarer_spellings(texts)):
        return texts
    rare, usual = next(iter(changes.items()))
    others = f", and {len(changes) - 1:,} more in the same way" if len(changes) > 1 else ""
    note(f"In column {texts.name!r}, {rare!r} is taken as {usual!r}{others}.")
    return texts.replace(changes)


def _check_nameless(sheet: Sheet) -> None:
    """Row numbers and side notes may be left out, but not a column of data that lacks its name."""
    for cells in sheet.nameless:
        values = cells.drop_nulls()
        is_index = cells.name in ("1", "A") and (
            values.is_unique().all() or values.cast(pl.Int64, strict=False).count() == len(values)
        )
        if 2 * len(values) > len(cells) and not is_index:
            raise ValueError(
                f"{sheet.source}: column {cells.name} has values, but no name in the header. "
                "Name it, or delete it."
            )
        if len(values):
            note(f"Left out column {cells.name} of {sheet.source}, which has no name.")
