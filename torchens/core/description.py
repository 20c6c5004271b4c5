"""Settings and fitted state as strict JSON. Reading it builds only classes that we registered."""

import math
import os
from collections.abc import Set
from importlib import import_module
from typing import Any

import numpy as np
import torch
from narwhals.dependencies import get_pandas

import torchens
from torchens.core.offers import placeholder, with_offers
from torchens.data.schema import Schema
from torchens.data.values import value_from_json, value_to_json

_CLASSES: dict[str, type] = {}
_WIDEST_ITEM = 1024


def register(cls: type) -> None:
    if cls.__module__.startswith("torchens."):
        _CLASSES[cls.__name__] = cls


def describe(value: Any) -> Any:
    """`value` in JSON's types. All but lists and plain scalars are {kind: content}."""
    if isinstance(value, np.ndarray):
        dtype = "T" if value.dtype.kind == "T" else value.dtype.str
        items = value.view(np.int64) if value.dtype.kind in "mM" else value
        return {"array": [describe(items.tolist()), dtype]}
    if isinstance(value, np.generic):
        return describe(value.item())
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, list):
        return [describe(item) for item in value]
    if isinstance(value, tuple | range | Set):
        return {"tuple": describe(list(value))}
    if isinstance(value, dict):
        return {"dict": describe([list(pair) for pair in value.items()])}
    if isinstance(value, os.PathLike | torch.device):
        return str(value)
    if isinstance(value, np.random.RandomState | np.random.Generator):
        return None  # The seed that was drawn from it is part of the fitted state.
    if isinstance(value, Schema):
        return {"schema": value.to_json()}
    if _CLASSES.get(type(value).__name__) is type(value):
        settings = value.get_params(deep=False) if hasattr(value, "get_params") else {}
        return {"class": [type(value).__name__, describe(settings)]}
    is_training_aid = callable(value) or hasattr(value, "get_n_splits") or hasattr(value, "rvs")
    if is_training_aid and not hasattr(value, "fit"):  # A loss, scorer, splitter or distribution.
        return placeholder(value)
    if hasattr(value, "fit"):
        raise TypeError(
            f"{type(value).__name__} is not one of torchens's own classes, so a model that holds "
            "it cannot be saved without pickle. Use pickle or joblib for this model."
        )
    if (pandas := get_pandas()) and isinstance(value, pandas.Interval):
        return {"interval": describe([value.left, value.right, value.closed])}
    if pandas and isinstance(value, pandas.Period):
        return {"period": [str(value), value.freqstr]}
    if hasattr(value, "__array__"):
        return describe(np.asarray(value))
    return {"value": value_to_json(value)}


def rebuild(item: Any) -> Any:
    """The inverse of `describe`."""
    match item:
        case list():
            return [rebuild(part) for part in item]
        case {"array": [items, dtype]}:
            return np.array(rebuild(items), _plain_dtype(dtype))
        case {"float": text}:
            return float(text)
        case {"tuple": items}:
            return tuple(rebuild(items))
        case {"dict": pairs}:
            return dict(rebuild(pairs))
        case {"schema": schema}:
            return Schema.from_json(schema)
        case {"class": [name, settings]}:
            if name in torchens.__all__:
                getattr(torchens, name)  # Its module registers it, and the parts that it holds.
            if name not in _CLASSES:
                raise ValueError(f"it holds a {name!r}, which this version of torchens lacks")
            return _CLASSES[name](**with_offers(rebuild(settings)))
        case {"interval": parts}:
            return import_module("pandas").Interval(*rebuild(parts))
        case {"period": [text, frequency]}:
            return import_module("pandas").Period(text, frequency)
        case {"value": value}:
            return value_from_json(value)
        case dict():
            raise ValueError(f"its description has an entry of unknown kind {sorted(item)!r}")
    return item


def _plain_dtype(name: str) -> np.dtype[Any]:
    """So that a few bytes of a file cannot ask for gigabytes. Text is as wide as it needs to be."""
    dtype = np.dtype(name)
    if dtype.kind == "V":
        raise ValueError(f"it has an array of the unknown type {name!r}")
    return np.dtype(dtype.kind) if dtype.itemsize > _WIDEST_ITEM else dtype
