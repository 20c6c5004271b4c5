"""The schema and the classes that ranks share, when each has seen only its own rows."""

import math
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from torchens import ranks
from torchens.data.column import Column
from torchens.data.containers import open_source, take_columns
from torchens.data.dataset import Dataset
from torchens.data.inference import categories_of, count_levels
from torchens.data.schema import Schema
from torchens.data.targets import read_labels


def shared_schema(data: Dataset) -> Schema:
    """That of all the rows together, with the columns in rank 0's order."""
    schemas = ranks.gather(data.schema)
    by_name = [{column.name: column for column in schema.columns} for schema in schemas]
    for rank, columns in enumerate(by_name):
        if odd := sorted(columns.keys() ^ by_name[0].keys()):
            raise ValueError(f"Ranks 0 and {rank} have different columns: only one has {odd[0]!r}.")
    rows, own = data.table.source, dict[str, Counter[Any] | bool]()
    for index, column in enumerate(data.schema.columns):
        if column.kind == "category":
            cells = open_source(take_columns(rows, [index])).column(0)
            own[column.name] = count_levels(cells, column.name)
        else:  # Where the ranks disagree, it may be for want of any value here.
            is_disputed = any(other[column.name].kind != column.kind for other in by_name)
            own[column.name] = not (is_disputed and data.table.column(index).isnan().all())
    contents = ranks.gather(own)
    merged = (
        _merged([columns[name] for columns in by_name], [part[name] for part in contents])
        for name in by_name[0]
    )
    return replace(schemas[0], columns=tuple(merged))


def as_shared(data: Dataset) -> Dataset:
    """With rank 0's name for the target, and with weights on one scale."""
    heaviest, weights = ranks.most(data.heaviest), data.weights
    is_scaled = weights is not None and float(weights.max()) != data.heaviest
    if ranks.anyone(is_scaled) and weights is not None:
        weights = (weights / weights.max() * (data.heaviest / heaviest)).clamp(min=math.ulp(0.0))
    return replace(data, weights=weights, target_name=ranks.agreed(data.target_name))


def shared_classes(data: Dataset) -> Any:
    parts = ranks.gather(data.classes)
    if data.classes is None:
        return None
    if len({part.dtype.kind in "biuf" for part in parts}) > 1:  # type: ignore[union-attr]
        raise ValueError("The target y holds numbers on some ranks, and other labels on others.")
    return read_labels(np.concatenate(parts))[1]  # type: ignore[arg-type]


def _merged(columns: list[Column], contents: list[Counter[Any] | bool]) -> Column:
    """A column that is all gaps on some rank takes its kind from the others."""
    known = [c for c, own in zip(columns, contents, strict=True) if own]
    kinds = {"number" if column.kind == "boolean" else column.kind for column in known}
    if len(kinds) > 1:
        raise ValueError(
            f"The column {columns[0].name!r} is a {' on some ranks and a '.join(sorted(kinds))} "
            "on others. Give it one type, or name it in categorical_features."
        )
    if kinds != {"category"}:
        return max(known or columns, key=lambda c: (c.origin != 0, c.kind == "number"))
    counts = sum((own for own in contents if isinstance(own, Counter)), Counter[Any]())
    return replace(known[0], categories=categories_of(counts))
