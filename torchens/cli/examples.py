"""From a table file to what `fit` takes: the labelled rows, or this rank's share of them."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from torchens import ranks
from torchens.cli.columns import ColumnReader
from torchens.cli.conventions import Conventions
from torchens.cli.features import feature_kinds, read_feature, resolved
from torchens.cli.options import Dialect, Roles, Task
from torchens.cli.retyping import Retyped, conversion
from torchens.cli.sharing import own_rows
from torchens.cli.sheet import Sheet
from torchens.cli.tables import open_parquet, parquet_sheet, parquet_sheets, read_sheet
from torchens.cli.targets import as_labels, infer_task, labelled_rows, target_values
from torchens.cli.totals import Totals
from torchens.data.containers import take_rows
from torchens.data.stored import Stored

_TOP_ROWS, _TOP_CELLS = 10_000, 1 << 20


class Examples(NamedTuple):
    """Labelled rows. A large table stays on disk with its target, which then goes by its name."""

    features: pl.DataFrame | Stored
    target: pl.Series | str
    task: Task

    @property
    def n_rows(self) -> int:
        return len(self.features)

    def take(self, rows: np.ndarray[Any, Any]) -> tuple[Any, Any]:
        """These rows as `fit` takes them."""
        target = self.target if isinstance(self.target, str) else self.target[rows]
        return take_rows(self.features, rows), target


def training_examples(path: Path, dialect: Dialect, roles: Roles) -> Examples:
    with ranks.together():
        stored = open_parquet(path)
    if stored is not None:
        return _parquet_examples(path, stored, dialect, roles)
    with ranks.together():  # Each rank reads all the rows, so that they agree on the types.
        features, target, task = _whole_table(read_sheet(path, [roles.target], dialect), roles)
    share = own_rows(target)
    return _labelled(features[share], target[share], task)


def _whole_table(sheet: Sheet, roles: Roles) -> tuple[pl.DataFrame, pl.Series, Task]:
    reader, roles = ColumnReader(sheet), resolved(roles, sheet)
    values = target_values(reader, roles)
    kinds = feature_kinds(reader, roles)
    features = pl.DataFrame([read_feature(reader, *column, roles) for column in kinds.items()])
    totals = Totals()
    totals.add(sheet, features, values)
    totals.refuse()
    return features, *_target_and_task(values, reader, roles)


def _parquet_examples(path: Path, stored: Stored, dialect: Dialect, roles: Roles) -> Examples:
    """Each rank reads only its share, and the table's top rows to tell what its text holds."""
    own = stored.within(share := own_rows(stored))
    with ranks.together():
        top = parquet_sheet(path, _top_rows(stored), dialect)
        conventions = Conventions(top, partial(parquet_sheets, path, stored, dialect))

        def reader_of(cells: pl.DataFrame, n_above: int) -> ColumnReader:
            return ColumnReader(parquet_sheet(path, cells, dialect, n_above), conventions)

        roles, top_reader = resolved(roles, top), reader_of(top.cells, 0)
        place = {name: index for index, name in enumerate(top.cells.columns)}
        labels = reader_of(own.select([place[roles.target]]).collect(), share.start)
        values = target_values(labels, roles, top_reader)
        kinds = feature_kinds(top_reader, roles)
    target, task = _target_and_task(values, labels, roles)
    to_target = conversion(labels.sheet.cells.to_series(), target)

    def retype(cells: pl.DataFrame, n_above: int) -> pl.DataFrame:
        changed = _retyped(reader_of(cells, n_above), kinds, roles)
        return (
            changed.with_columns(to_target(cells[roles.target]))
            if roles.target in cells
            else changed
        )

    own = replace(own, store=Retyped(own.store, retype))
    columns = [place[name] for name in kinds]
    with ranks.together():
        features = own.select(columns).collect() if own.is_small else None
    if features is not None:
        return _labelled(features, target, task)
    own, labelled = own.select([*columns, place[roles.target]]), labelled_rows(target)
    kept = own if labelled is None else own.within(labelled.arg_true().to_numpy())
    return Examples(kept, roles.target, task)


def _top_rows(stored: Stored) -> pl.DataFrame:
    empty: pl.DataFrame = stored.within(slice(0)).collect()
    n_rows = min(_TOP_ROWS, _TOP_CELLS // empty.width + 1)
    return stored.within(slice(n_rows)).collect() if pl.String in empty.dtypes else empty


def _retyped(reader: ColumnReader, kinds: Mapping[str, str | None], roles: Roles) -> pl.DataFrame:
    """One batch. Its numbers are floats, so that all batches have the same types."""
    cells = reader.sheet.cells
    read = (
        read_feature(reader, name, kinds[name], roles) for name in cells.columns if kinds.get(name)
    )
    return cells.with_columns(
        own.cast(pl.Float64) if own.dtype.is_integer() else own for own in read
    )


def _target_and_task(
    values: pl.Series, reader: ColumnReader, roles: Roles
) -> tuple[pl.Series, Task]:
    task = roles.task or infer_task(values)
    with ranks.together():
        if task == "regression":
            return values.cast(pl.Float64), task
        return as_labels(values, reader, is_verbatim=roles.target in roles.categories), task


def _labelled(features: pl.DataFrame, target: pl.Series, task: Task) -> Examples:
    if (labelled := labelled_rows(target)) is None:
        return Examples(features, target, task)
    return Examples(features.filter(labelled), target.filter(labelled), task)
