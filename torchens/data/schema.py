"""The columns that a fit saw, kept so that later tables are encoded the same way."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self, get_args

import numpy as np
import torch
from torch import Tensor

from torchens.data.blocks import build_table
from torchens.data.column import Column, Kind, NumberColumns, usual_names
from torchens.data.containers import materialize, open_source, read_from_disk
from torchens.data.frames import Frame
from torchens.data.samples import is_loader, open_samples
from torchens.data.sources import Source
from torchens.data.stored import Stored
from torchens.data.stored_block import StoredBlock
from torchens.data.table import Table
from torchens.data.values import are_text, value_from_json, value_to_json

_FEW_ROWS = 16  # Up to here, a loop over cells is quicker than array calls for every column.


@dataclass(frozen=True)
class Schema:
    """The columns of a fit, in order. If it saw a frame, later frames are matched by name."""

    columns: Sequence[Column]
    named: bool
    text_names: bool = True  # False if the frame had other labels, such as pandas' 0, 1, 2.

    @property
    def feature_names(self) -> np.ndarray | None:
        return np.array(self._names, dtype=object) if self.named and self.text_names else None

    @cached_property
    def levels(self) -> tuple[int, ...]:
        levels = [0] * len(self.columns)
        for index, column in self.special.items():
            levels[index] = len(column.categories)
        return tuple(levels)

    @cached_property
    def special(self) -> dict[int, Column]:
        """The columns that are more than plain numbers, by their place."""
        columns = () if isinstance(self.columns, NumberColumns) else self.columns
        return {index: c for index, c in enumerate(columns) if c.kind != "number" or c.origin}

    @cached_property
    def holds_text_or_dates(self) -> bool:
        """A tensor cannot, so one is then taken as encoded already."""
        return any(self.columns[index].families - {"numbers"} for index in self._recoded)

    def encode(self, X: Any, owner: str) -> Table:
        """`X` as numbers. A tensor is taken as encoded already if it could not hold the values.

        Only a `Stored` table is left on disk.
        """
        if not self.columns:
            return open_samples(X).as_table()
        if isinstance(X, Stored):
            X = self.align_stored(X, owner)
            return Table(
                (StoredBlock(X, tuple(self.columns), _encode_batch),), self.levels, source=X
            )
        X = materialize(open_samples(X).as_matrix() if is_loader(X) else read_from_disk(X))
        source = self._align(open_source(X), owner)
        table = self._encode(source, isinstance(X, Tensor))
        rows = source.native if isinstance(source, Frame) else X
        return Table(table.blocks, table.levels, table.device, rows)

    def align_stored(self, X: Stored, owner: str) -> Stored:
        """`X` with exactly the columns of the fit, so that no others are read."""
        if self.named and X.names is not None:
            return X.select(self._positions(X.names))
        self._check_width(X.shape[1], owner)
        return X

    def _encode(self, source: Source, is_tensor: bool) -> Table:
        few_rows = source.n_rows <= _FEW_ROWS
        mixed_frame = isinstance(source, Frame) and self.holds_text_or_dates
        matrix = None if few_rows and mixed_frame else source.matrix()
        if matrix is not None and (not self._recoded or (is_tensor and self.holds_text_or_dates)):
            return build_table(source, matrix, {}, self.levels)
        if few_rows and (rows := source.rows()) is not None:
            cells = [list(map(Column.encode_cell, self.columns, row)) for row in rows]
            return Table((torch.from_numpy(np.array(cells, np.float64)),), self.levels)
        indices = range(len(self.columns)) if matrix is None else self._recoded
        encoded = {index: self.columns[index].encode(source.column(index)) for index in indices}
        return build_table(source, matrix, encoded, self.levels)

    def to_json(self) -> dict[str, Any]:
        naming = {"named": self.named, "text_names": self.text_names}
        if isinstance(self.columns, NumberColumns):
            return {"numbers": self.columns.names or self.columns.size, **naming}
        return {"columns": self.describe_columns(), **naming}

    def describe_columns(self) -> list[dict[str, Any]]:
        return list(map(_column_to_json, self.columns))

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        columns: Sequence[Column]
        match saved.get("numbers"):
            case int(size) if 0 < size < 2**31:
                columns = NumberColumns(size, None)
            case list(names):
                columns = NumberColumns(len(names), list(map(str, names)))
            case _:
                columns = tuple(map(_column_from_json, saved["columns"]))
        return cls(columns, saved["named"], saved["text_names"])

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle without the cached lookups, so that using a model never changes its bytes."""
        return self.from_json, (self.to_json(),)

    def _align(self, source: Source, owner: str) -> Source:
        """The source with exactly the columns of the fit, in their order."""
        if self.named and isinstance(source, Frame):
            names = list(map(str, source.labels()))
            return source if names == self._names else source.select(self._positions(names))
        self._check_width(source.n_columns, owner)
        return source

    def _check_width(self, n_columns: int, owner: str) -> None:
        if n_columns != len(self.columns):
            raise ValueError(
                f"X has {n_columns} features, but {owner} is expecting "
                f"{len(self.columns)} features as input. Pass the columns that fit saw, in order."
            )

    def _positions(self, names: list[str]) -> list[int]:
        position = {name: index for index, name in enumerate(names)}
        if missing := [name for name in self._names if name not in position]:
            more = f" and {len(missing) - 20} more" if len(missing) > 20 else ""
            raise ValueError(
                f"X lacks columns that fit saw: {missing[:20]}{more}. "
                "Add them, or refit without them."
            )
        if len(position) < len(names):
            check_distinct(filter(set(self._names).__contains__, names))
        return [position[name] for name in self._names]

    @cached_property
    def _names(self) -> list[str]:
        if isinstance(self.columns, NumberColumns):
            return self.columns.names or usual_names(len(self.columns))
        return [column.name for column in self.columns]

    @cached_property
    def _recoded(self) -> list[int]:
        return [index for index, column in self.special.items() if not column.is_verbatim]


SAMPLES = Schema((), named=False)  # That of a model which takes its input as it comes.


def check_distinct(names: Iterable[str]) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"X has more than one column named {repeated[0]!r}. Rename or drop one.")


def _encode_batch(columns: tuple[Column, ...], batch: Any) -> Table:
    return Schema(columns, named=False)._encode(open_source(batch), is_tensor=False)


def _column_to_json(column: Column) -> dict[str, Any]:
    saved: dict[str, Any] = {"name": column.name, "kind": column.kind}
    if column.categories:
        saved["categories"] = _unless_text(value_to_json, column.categories)
    if column.origin:
        saved["origin"] = column.origin
    return saved


def _unless_text(convert: Callable[[Any], Any], values: Sequence[Any]) -> list[Any]:
    return list(values if are_text(values) else map(convert, values))


def _column_from_json(saved: dict[str, Any]) -> Column:
    if saved["kind"] not in get_args(Kind.__value__):
        raise ValueError(f"it has a column of the unknown kind {saved['kind']!r}")
    categories = tuple(_unless_text(value_from_json, saved.get("categories", ())))
    name, origin = saved["name"], saved.get("origin", 0)
    are_values = {list, type(None)}.isdisjoint(map(type, categories))
    if not (isinstance(name, str) and isinstance(origin, int) and are_values):
        raise ValueError(f"it is damaged in the description of its column {name!r}")
    return Column(name, saved["kind"], categories, origin)
