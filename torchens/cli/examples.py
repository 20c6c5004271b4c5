"""From a table file to what a model takes: features, a target, and the task that it implies."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from torchens.cli.columns import ColumnReader
from torchens.cli.dialect import Dialect
from torchens.cli.models import Task
from torchens.cli.output import counted, note
from torchens.cli.sheet import read_sheet

_MOST_CONSECUTIVE_CODES = 30
_MOST_SCATTERED_CODES = 10


class Examples(NamedTuple):
    features: pl.DataFrame
    target: pl.Series
    task: Task


def training_examples(
    path: Path,
    dialect: Dialect,
    target_name: str,
    task: Task | None = None,
    drop: Collection[str] = (),
    categories: Collection[str] = (),
) -> Examples:
    """The table's labelled rows, with each column's type inferred."""
    sheet = read_sheet(path, [target_name], dialect)
    reader = ColumnReader(sheet)
    left_out = {sheet.column(name).name for name in (target_name, *drop)}
    as_text = {sheet.column(name).name for name in categories}
    if sheet.column(target_name).name in as_text:
        task = "classification"
    target, task = _target(reader, target_name, task)
    names = [name for name in sheet.cells.columns if name not in left_out]
    features = pl.DataFrame(
        [reader.texts(n) if n in as_text else reader.inferred(n) for n in names]
    )
    if not features.width:
        raise ValueError(f"{path} has no columns to learn from besides {target.name!r}.")
    return Examples(*labelled_rows(features, target), task)


def features_for(model: Any, reader: ColumnReader, target_name: str | None = None) -> pl.DataFrame:
    """The model's columns, each in the type that it had in training."""
    columns = model.schema_.columns
    names = [column.name for column in columns]
    if not model.schema_.named:  # It was fitted on an array, so only the order can tell.
        names = [name for name in reader.sheet.cells.columns if name != target_name]
        if len(names) != len(columns):
            raise ValueError(
                f"The model takes {counted(len(columns), 'column')} by position, "
                f"but {reader.sheet.path} has {len(names):,}."
            )
    typed = {"number": reader.numbers, "boolean": reader.booleans, "date": reader.dates}
    return pl.DataFrame(
        {
            column.name: reader.categories(name, column.categories)
            if column.kind == "category"
            else typed[column.kind](name)
            for name, column in zip(names, columns, strict=True)
        }
    )


def reader_for(model: Any, path: Path, dialect: Dialect) -> ColumnReader:
    names = [column.name for column in model.schema_.columns]
    return ColumnReader(read_sheet(path, names, dialect))


def labelled_rows(features: pl.DataFrame, target: pl.Series) -> tuple[pl.DataFrame, pl.Series]:
    labelled = (target.fill_nan(None) if target.dtype.is_float() else target).is_not_null()
    if not labelled.any():
        raise ValueError(f"No row has a value in the target column {target.name!r}.")
    if labelled.all():
        return features, target
    note(f"Left out {counted(int((~labelled).sum()), 'row')} without a label in {target.name!r}.")
    return features.filter(labelled), target.filter(labelled)


def infer_task(target: pl.Series) -> Task:
    """Numbers are quantities, unless they are a few whole numbers that recur as codes do."""
    if not target.dtype.is_numeric():
        return "classification"
    values = target.cast(pl.Float64).drop_nulls().drop_nans()
    distinct: Sequence[float] = values.unique().sort().to_list()
    if not all(value.is_integer() for value in distinct):
        return "regression"
    count = len(distinct)
    if count <= 2:
        return "classification"
    if distinct[-1] - distinct[0] < 2 * count:
        are_codes = count <= _MOST_CONSECUTIVE_CODES and len(values) >= 2 * count
    else:  # Such as 200, 404 and 500. Prices look the same until they have recurred often.
        are_codes = count <= _MOST_SCATTERED_CODES and len(values) >= 10 * count
    return "classification" if are_codes else "regression"


def _target(reader: ColumnReader, name: str, task: Task | None) -> tuple[pl.Series, Task]:
    try:
        values = reader.numbers(name) if task == "regression" else reader.inferred(name)
    except ValueError:
        if task != "classification":
            raise
        values = reader.texts(name)  # Labels such as 1, 2 and 3+.
    if task != "classification" and (values.dtype.is_temporal() or values.dtype.is_nested()):
        raise ValueError(
            f"The target {name!r} holds {values.dtype.base_type()} values, not numbers or labels."
        )
    task = task or infer_task(values)
    if task == "regression":
        return values.cast(pl.Float64), task
    return _as_written(values, reader.texts(name)), task


def _as_written(labels: pl.Series, texts: pl.Series) -> pl.Series:
    """The labels, as text unless their own type prints them just as the file does."""
    is_whole = labels.dtype.is_numeric() and (labels.cast(pl.Float64).fill_nan(0) % 1 == 0).all()
    if (is_whole or labels.dtype == pl.Boolean) and (labels.cast(pl.String) == texts).all():
        return labels
    # One spelling for each value, so that 1 and 1.0 do not become two classes.
    first = pl.when(pl.col("label").is_not_null()).then(pl.col("text").first().over("label"))
    return pl.DataFrame({"label": labels, "text": texts}).select(first.alias(labels.name))[:, 0]
