"""Monotonic and interaction constraints, from the user's terms into a row for each column."""

from collections.abc import Iterable
from itertools import combinations
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchens.core import settings
from torchens.data.schema import Schema


def monotonic_signs(given: Any, schema: Schema) -> Tensor | None:
    """A sign for each column, from a sequence of them or a mapping from names or indices."""
    if given is None:
        return None
    name, n_columns = "monotonic_cst", len(schema.columns)
    if not hasattr(given, "items"):
        if not isinstance(given, Iterable) or len(given := list(given)) != n_columns:
            settings.refuse(name, given, f"a mapping, or a sign for each of {n_columns} columns")
        given = dict(enumerate(given))
    signs = np.zeros(n_columns, np.int64)
    for key, sign in given.items():
        index = _index(name, key, schema)
        if not settings.is_number(sign) or sign not in (-1, 0, 1):
            settings.refuse(f"{name} for {key!r}", sign, "-1, 0 or 1")
        if sign and schema.columns[index].kind == "category":
            raise ValueError(f"{name} cannot order {schema.columns[index].name!r}, a category.")
        signs[index] = sign
    return torch.from_numpy(signs) if signs.any() else None


def interaction_groups(given: Any, schema: Schema) -> Tensor | None:
    """(columns, words) bits of the groups that each column is in. A path stays within one group."""
    if given is None:
        return None
    name, columns = "interaction_cst", range(len(schema.columns))
    given = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else given
    if isinstance(given, str):
        size = {"no_interactions": 1, "pairwise": 2}[
            settings.choice(name, given, ("no_interactions", "pairwise"))
        ]
        groups = [list(group) for group in combinations(columns, size)]
    elif isinstance(given, Iterable) and all(
        isinstance(g, Iterable) and not isinstance(g, str) for g in given
    ):
        groups = [[_index(name, key, schema) for key in group] for group in given]
    else:
        settings.refuse(name, given, "'pairwise', 'no_interactions' or a list of lists of columns")
    groups.append(list(set(columns).difference(*groups)))  # Those not named may join each other.
    bits = np.zeros((len(columns), -(-len(groups) // 64)), np.uint64)
    for number, group in enumerate(groups):
        bits[group, number // 64] |= np.uint64(1 << number % 64)
    return torch.from_numpy(bits.view(np.int64))


def _index(name: str, key: Any, schema: Schema) -> int:
    if settings.is_whole(key) and 0 <= key < len(schema.columns):
        return int(key)
    names = [column.name for column in schema.columns]
    if key not in names:
        raise ValueError(f"{name} names {key!r}, which is not a column of X.")
    return names.index(key)
