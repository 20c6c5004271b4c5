"""A table's target column, and the task that it implies."""

from collections.abc import Sequence

import polars as pl

from torchens import ranks
from torchens.cli.columns import ColumnReader
from torchens.cli.features import one_spelling_each
from torchens.cli.guessing import IF_CATEGORIES, guess_kind
from torchens.cli.options import Roles, Task
from torchens.cli.output import counted, note
from torchens.cli.spellings import without_null_labels

_MOST_CONSECUTIVE_CODES = 30
_MOST_SCATTERED_CODES = 10


def target_values(reader: ColumnReader, roles: Roles, top: ColumnReader | None = None) -> pl.Series:
    """The column in the kind of its values, or of those in the table's `top` rows."""
    name, task = roles.target, roles.task
    is_text = reader.sheet.column(name).dtype == pl.String
    if is_text and name in roles.categories:
        return reader.texts(name)
    try:
        kind = "number" if task == "regression" else guess_kind(top or reader, name)
        advice = "" if task == "regression" else IF_CATEGORIES
        values = reader.read(name, kind, advice) if kind else reader.sheet.column(name)
    except ValueError:
        if task != "classification":
            raise
        values = reader.texts(name)  # Labels such as 1, 2 and 3+.
    if task != "classification" and (values.dtype.is_temporal() or values.dtype.is_nested()):
        raise ValueError(
            f"The target {name!r} holds {values.dtype.base_type()} values, not numbers or labels."
        )
    is_typed = reader.sheet.is_parquet or values.dtype != pl.String
    return values if is_typed else without_null_labels(values)


def infer_task(target: pl.Series) -> Task:
    """Numbers are quantities, unless they are a few whole numbers that recur as codes do."""
    if not target.dtype.is_numeric():
        return "classification"
    values = target.cast(pl.Float64).drop_nulls().drop_nans()
    own = values.unique().head(_MOST_CONSECUTIVE_CODES + 1).to_list()  # More would change nothing.
    distinct: Sequence[float] = sorted(set().union(*ranks.gather(own)))
    n_rows = ranks.total(len(values))
    if not all(value.is_integer() for value in distinct):
        return "regression"
    count = len(distinct)
    if count <= 2:
        return "classification"
    if distinct[-1] - distinct[0] < 2 * count:
        are_codes = count <= _MOST_CONSECUTIVE_CODES and n_rows >= 2 * count
    else:  # Such as 200, 404 and 500. Prices look the same until they have recurred often.
        are_codes = count <= _MOST_SCATTERED_CODES and n_rows >= 10 * count
    return "classification" if are_codes else "regression"


def as_labels(values: pl.Series, reader: ColumnReader, *, is_verbatim: bool) -> pl.Series:
    """The values as classes: text, unless their own type prints them just as the file does."""
    cells = reader.sheet.column(values.name)
    if reader.sheet.is_parquet and cells.dtype == pl.String:
        return cells.set(values.is_null(), None)
    if cells.dtype.is_integer() or cells.dtype == pl.Boolean:
        return cells
    if values.dtype == pl.String:
        return values if is_verbatim else one_spelling_each(values)
    texts = reader.texts(values.name).set(values.is_null(), None)
    plain = values.cast(pl.Int64, strict=False) if values.dtype.is_numeric() else values
    if plain.dtype in (pl.Int64, pl.Boolean) and plain.cast(pl.String).equals(texts):
        return plain
    # One spelling for each value, so that 1 and 1.0 do not become two classes.
    first = pl.col("text").first().over("value").alias(values.name)
    return pl.DataFrame({"value": values, "text": texts}).select(first).to_series()


def labelled_rows(target: pl.Series) -> pl.Series | None:
    """Which rows have a label; None if all do."""
    labelled = (target.fill_nan(None) if target.dtype.is_float() else target).is_not_null()
    n_labelled = int(labelled.sum())
    if not ranks.least(n_labelled):
        where = " of some rank's share" if ranks.total(n_labelled) else ""
        raise ValueError(f"No row{where} has a value in the target column {target.name!r}.")
    if n_others := ranks.total(len(target) - n_labelled):
        note(f"Left out {counted(n_others, 'row')} without a label in {target.name!r}.")
    return None if n_labelled == len(target) else labelled
