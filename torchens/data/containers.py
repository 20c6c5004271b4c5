"""Recognising what the caller passed, and taking rows of it without changing its type."""

from typing import Any

import narwhals as nw
import numpy as np
import torch
from narwhals.dependencies import get_pandas
from scipy import sparse
from torch import Tensor

from torchens.data.frames import Frame, library_of
from torchens.data.parquet import ParquetStore, is_paths, is_query, open_query
from torchens.data.sources import ArraySource, Source, SparseSource, TensorSource, tensor_to_numpy
from torchens.data.stored import Stored, open_mapped
from torchens.data.values import MAX_EXACT_INTEGER


def materialize(X: Any) -> Any:
    """`X` itself if its rows can be taken, else the frame or array that it stands for."""
    if isinstance(X, Stored):
        return X.collect()
    if isinstance(X, (np.ndarray, Tensor, list, tuple)) or sparse.issparse(X) or library_of(X):
        return X
    if (pandas := get_pandas()) and isinstance(X, pandas.api.extensions.ExtensionArray):
        return pandas.Series(X)
    frame = nw.from_native(X, pass_through=True)
    if isinstance(frame, nw.LazyFrame):
        frame = frame.collect()
    if not isinstance(frame, nw.DataFrame):
        return np.asarray(X)
    return frame.to_native() if library_of(frame.to_native()) else frame.to_arrow()


def keep_on_disk(X: Any) -> Any:
    """A large table in files as a `Stored` one, a small one in memory, and any other as it is."""
    if is_paths(X):
        X = Stored.of(ParquetStore.of(X))
    X = open_query(X) if is_query(X) else open_mapped(X) or X
    return X.collect() if isinstance(X, Stored) and X.is_small else X


def read_from_disk(X: Any) -> Any:
    """A table in Parquet files as a frame, and any other as it is."""
    X = Stored.of(ParquetStore.of(X)) if is_paths(X) else X
    return X.collect() if isinstance(X, Stored) else X


def split_off(X: Any, name: str, role: str) -> tuple[Any, Any]:
    """An opened table without the column of this name, and that column."""
    library = library_of(X)
    names = library(X).labels() if library else X.names if isinstance(X, Stored) else None
    if names is None or name not in names:
        known = f"Its columns begin {names[:20]}." if names else "Its columns have no names."
        raise ValueError(f"{role} is {name!r}, which is not a column of X. {known}")
    column = open_source(take_columns(X, [names.index(name)]))
    assert isinstance(column, Frame)
    return take_columns(X, [j for j, other in enumerate(names) if other != name]), column.series[0]


def open_source(X: Any) -> Source:
    """A reader for the table `X`, which must have at least one row and one column."""
    X = materialize(read_from_disk(X))
    if isinstance(X, (np.ndarray, list, tuple)):
        X = as_array(X, "X")
        _check_shape(X.shape)
        return ArraySource(X)
    _check_shape(shape_of(X))
    if isinstance(X, Tensor):
        is_sparse = X.layout != torch.strided and X.dense_dim() == 0
        return SparseSource(X) if is_sparse else TensorSource(X.to_dense())
    return (library_of(X) or SparseSource)(X)


def as_array(values: Any, subject: str) -> np.ndarray:
    """A plain array, or a masked one if any cell is masked, holding each value as it was given."""
    if type(values) is np.ndarray:
        return values
    if isinstance(values, Tensor):
        return tensor_to_numpy(values)
    if np.ma.is_masked(values):
        return np.ma.MaskedArray(np.asarray(values.data), values.mask)
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise ValueError(
            f"The rows of {subject} differ in length or hold nested values. "
            "Give every row the same number of single values."
        ) from error
    if isinstance(values, (list, tuple)) and _may_be_coerced(array):
        return np.array(values, dtype=object)
    return array


def _may_be_coerced(array: np.ndarray) -> bool:
    """Whether NumPy may have made text or durations of numbers, or floats of large integers."""
    if array.dtype == np.float64:
        return bool((np.isfinite(array) & (np.abs(array) >= MAX_EXACT_INTEGER)).any())
    return array.dtype.kind in "SUm"


def shape_of(container: Any) -> tuple[int, ...]:
    return tuple(container.shape) if hasattr(container, "shape") else (len(container),)


def take_rows(container: Any, rows: np.ndarray) -> Any:
    """These rows of a materialized table or series, with its names and dtypes."""
    if isinstance(container, Stored):
        return container.take(rows)
    if library := library_of(container):
        return library.take(container, rows)
    if isinstance(container, (list, tuple)):
        return [container[row] for row in rows.tolist()]
    if isinstance(container, Tensor):
        return _take_along(container, 0, rows)
    if sparse.issparse(container) and container.format != "csc":
        return container.tocsr()[rows]
    return container[rows]


def take_columns(container: Any, columns: list[int]) -> Any:
    """These columns of a materialized table, with their names and dtypes."""
    if isinstance(container, Stored):
        return container.select(columns)
    if library := library_of(container):
        return library(container).select(columns).native
    if isinstance(container, Tensor):
        return _take_along(container, 1, columns)
    if sparse.issparse(container):
        return (container if container.format == "csc" else container.tocsr())[:, columns]
    return as_array(container, "X")[:, columns]


def _take_along(tensor: Tensor, dim: int, indices: np.ndarray | list[int]) -> Tensor:
    tensor = tensor if tensor.layout == torch.strided else tensor.to_sparse_coo()
    return tensor.index_select(dim, torch.tensor(indices, device=tensor.device))


def _check_shape(shape: tuple[int, ...]) -> None:
    if len(shape) != 2:
        raise ValueError(
            f"X must be a table of rows and columns, but its shape is {shape}. Reshape your data: "
            "X.reshape(-1, 1) for a single feature, X.reshape(1, -1) for a single row."
        )
    if 0 in shape:
        lacking = "feature" if shape[1] == 0 else "sample"
        raise ValueError(
            f"X has 0 {lacking}(s) (shape={shape}) while a minimum of 1 is required. "
            "Pass a table that is not empty."
        )
