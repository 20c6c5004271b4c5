"""Working out what each column of a training table is, and encoding it in the same pass."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from torchens.data.blocks import build_table
from torchens.data.cells import Cells, Coded, Typed, factorize
from torchens.data.column import Column, Kind, NumberColumns, usual_names
from torchens.data.containers import open_source
from torchens.data.frames import Frame, PolarsFrame
from torchens.data.schema import Schema, check_distinct
from torchens.data.sources import Source, tensor_to_numpy
from torchens.data.stored import Stored
from torchens.data.table import Table
from torchens.data.values import MAX_EXACT_INTEGER, are_text, family, parse_number, plain, sort_key

MANY_LEVELS = 256  # Beyond this, a level that is seen once is taken for an identifier.
_WIDE = 256  # Columns


def infer_schema(source: Source | Stored, categorical_features: Any = None) -> tuple[Schema, Table]:
    if isinstance(source, Stored):
        schema = _infer_stored(source, categorical_features)
        return schema, schema.encode(source, "fit")
    labels = source.labels() if isinstance(source, Frame) else None
    text_names = all(isinstance(label, str) for label in labels or ())
    matrix = source.matrix()
    if source.n_columns > _WIDE and categorical_features is None and _is_plain(matrix):
        numbers = NumberColumns(source.n_columns, labels and _names(labels, source.n_columns))
        schema = Schema(numbers, labels is not None, text_names)
        return schema, build_table(source, matrix, {}, schema.levels)

    names = _names(labels, source.n_columns)
    categorical = chosen_columns(categorical_features, names)
    usual: Kind
    if matrix is None:
        unknown, usual = set(range(len(names))), "number"
    else:
        unknown = categorical | _large_integer_columns(matrix)
        usual = "boolean" if _is_boolean(matrix) else "number"
    columns, encoded = [], {}
    for index, name in enumerate(names):
        if index not in unknown:
            columns.append(Column(name, usual))
            continue
        cells = factorize(source.column(index)) if index in categorical else source.column(index)
        columns.append(column := _infer_column(name, cells, index in categorical))
        if matrix is None or not column.is_verbatim:
            encoded[index] = column.encode(cells)

    schema = Schema(tuple(columns), labels is not None, text_names)
    return schema, build_table(source, matrix, encoded, schema.levels)


def _is_plain(matrix: Any) -> bool:
    return matrix is not None and not (_is_boolean(matrix) or _large_integer_columns(matrix))


def _is_boolean(matrix: Any) -> bool:
    return str(matrix.dtype).endswith("bool")


def _names(labels: list[Any] | None, n_columns: int) -> list[str]:
    names = list(map(str, labels)) if labels else usual_names(n_columns)
    check_distinct(names)
    return names


def _infer_stored(stored: Stored, categorical_features: Any) -> Schema:
    """A column at a time, of which only the first row is read if its dtype says all."""
    names = _names(stored.names, stored.shape[1])
    categorical, columns = chosen_columns(categorical_features, names), []
    first_row = open_source(stored.within(slice(1)))
    for index, name in enumerate(names):
        cells, is_chosen = first_row.column(index), index in categorical
        if is_chosen or not (isinstance(cells, Typed) and _is_exact(cells.values.dtype)):
            source = open_source(stored.select([index]))
            if isinstance(source, PolarsFrame):
                source = source.without_singletons(beyond=MANY_LEVELS + 1)
            cells = source.column(0)
        columns.append(_infer_column(name, factorize(cells) if is_chosen else cells, is_chosen))
    return Schema(tuple(columns), stored.names is not None)


def _is_exact(dtype: np.dtype[Any]) -> bool:
    """Whether float64 keeps all its values apart."""
    return dtype.kind in "bf" or (dtype.kind in "iu" and dtype.itemsize < 8)


def _infer_column(name: str, cells: Cells, categorical: bool) -> Column:
    if isinstance(cells, Typed):
        kinds: dict[str, Kind] = {"b": "boolean", "M": "date"}
        column = Column(name, kinds.get(cells.values.dtype.kind, "number"))
        if not _may_round(cells.values):
            return column
        return _with_origin(column, cells, len(np.unique(cells.values[~cells.gaps()])))

    values = _plain_levels(cells, f"column {name!r}")
    sample = values[:1] if are_text(values) else values
    examples = {family(value): value for value in reversed(sample) if value is not None}
    if categorical or cells.categorical or examples.keys() <= {"text", "bytes"}:
        return Column(name, "category", categories_of(_counted(values, cells.codes)))
    if len(examples) > 1:
        mixture = " and ".join(f"{kind} such as {value!r}" for kind, value in examples.items())
        raise ValueError(
            f"The column {name!r} mixes {mixture}. Convert it to one type, with None or NaN for "
            "gaps, or name it in categorical_features."
        )
    distinct = set(values) - {None}
    if all(isinstance(value, bool) for value in distinct):
        return Column(name, "boolean")
    column = Column(name, "date" if "dates" in examples else "number")
    return _with_origin(column, cells, len(distinct))


def _plain_levels(cells: Coded, subject: str) -> list[Any]:
    levels = cells.levels
    if cells.spelled:
        numbers = list(map(parse_number, levels))
        if not any(isinstance(number, str | bytes) for number in numbers):
            levels = numbers
    return levels if are_text(levels) else [plain(level, subject) for level in levels]


def count_levels(cells: Cells, name: str) -> Counter[Any]:
    coded = factorize(cells)
    return _counted(_plain_levels(coded, f"column {name!r}"), coded.codes)


def categories_of(counts: Counter[Any]) -> tuple[Any, ...]:
    least = 2 if len(counts) > MANY_LEVELS else 0
    kept = [level for level, n in counts.items() if n >= least]
    return tuple(sorted(kept, key=None if are_text(kept) else sort_key))


def _counted(values: list[Any], codes: np.ndarray) -> Counter[Any]:
    """Two levels, such as "1" and "01", can be one value."""
    counts, sizes = Counter[Any](), np.bincount(codes[codes >= 0], minlength=len(values))
    for value, size in zip(values, sizes.tolist(), strict=True):
        if value is not None:
            counts[value] += size
    return counts


def _with_origin(column: Column, cells: Cells, n_distinct: int) -> Column:
    """The column measured from its middle value, if that keeps more of its values apart."""

    def encoded_values(candidate: Column) -> np.ndarray:
        values = np.unique(candidate.encode(cells).astype(np.float64))
        return values[~np.isnan(values)]

    rounded = encoded_values(column)
    finite = rounded[np.isfinite(rounded)]
    if len(rounded) == n_distinct or not len(finite):
        return column
    shifted = replace(column, origin=int(finite[len(finite) // 2]))
    return shifted if len(encoded_values(shifted)) > len(rounded) else column


def _may_round(values: np.ndarray) -> bool:
    """Whether float64 could give two different ones of these values the same encoding."""
    if values.dtype.kind == "M":
        return bool((values.astype("M8[us]") != values)[~np.isnat(values)].any())
    if values.dtype.kind not in "iu" or _is_exact(values.dtype) or not values.size:
        return False
    return max(int(values.max()), -int(values.min())) > MAX_EXACT_INTEGER


def _large_integer_columns(matrix: Any) -> set[int]:
    if isinstance(matrix, Tensor):
        if matrix.dtype not in (torch.int64, torch.uint64):
            return set()
        matrix = tensor_to_numpy(matrix)
    if not _may_round(matrix.data if sparse.issparse(matrix) else matrix):
        return set()
    return set((abs(matrix.astype(np.float64)) >= MAX_EXACT_INTEGER).nonzero()[1].tolist())


def chosen_columns(choice: Any, names: list[str]) -> set[int]:
    """The indices that `categorical_features` stands for."""
    if choice is None:
        return set()
    choice = choice.tolist() if hasattr(choice, "tolist") else choice
    items = [choice] if isinstance(choice, str) or not isinstance(choice, Iterable) else [*choice]
    if items and all(isinstance(item, bool | np.bool_) for item in items):
        if len(items) != len(names):
            raise ValueError(
                f"categorical_features is a mask of {len(items)} values, but X has {len(names)} "
                "columns. Give one for each column, or list names or indices."
            )
        return {index for index, chosen in enumerate(items) if chosen}
    position = {name: index for index, name in enumerate(names)}
    indices = set()
    for item in items:
        if isinstance(item, str) and item in position:
            indices.add(position[item])
        elif isinstance(item, Integral) and -len(names) <= int(item) < len(names):
            indices.add(int(item) % len(names))
        else:
            raise ValueError(
                f"categorical_features holds {item!r}, which is not a column of X. "
                f"Use names, such as {names[0]!r}, or indices from 0 to {len(names) - 1}."
            )
    return indices
