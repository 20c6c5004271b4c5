"""pandas, polars and Arrow frames.

Columns are read with each library's own calls: they find distinct values far faster than NumPy,
and a layer in between would cost more per column than predicting a row does. A library is looked
up among the loaded modules, never imported.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from narwhals.dependencies import get_pandas, get_polars, get_pyarrow

from torchens.data.cells import Cells, Coded, factorize, read_array, read_objects, to_objects
from torchens.data.sources import Source


class Frame(Source):
    """A table with named columns. The static methods also serve the library's lone series."""

    @abstractmethod
    def labels(self) -> list[Any]: ...

    @abstractmethod
    def select(self, indices: list[int]) -> Self: ...

    @abstractmethod
    def all_series(self) -> list[Any]: ...

    @staticmethod
    @abstractmethod
    def read(series: Any) -> Cells: ...

    @staticmethod
    @abstractmethod
    def take(native: Any, rows: np.ndarray) -> Any: ...

    @staticmethod
    def to_numpy(series: Any) -> np.ndarray:
        return np.asarray(series.to_numpy())

    @cached_property
    def series(self) -> list[Any]:
        return self.all_series()

    def column(self, index: int) -> Cells:
        return self.read(self.series[index])


class PandasFrame(Frame):
    def labels(self) -> list[Any]:
        return list(self.native.columns.tolist())

    def select(self, indices: list[int]) -> Self:
        return type(self)(self.native.take(indices, axis=1))

    def all_series(self) -> list[Any]:
        return [series for _, series in self.native.items()]

    def matrix(self) -> Any:
        first, *others = {id(dtype): dtype for dtype in self.native.dtypes.tolist()}.values()
        numeric = isinstance(first, np.dtype) and first.kind in "biuf"
        same = numeric and all(isinstance(dtype, np.dtype) and dtype == first for dtype in others)
        return self.native.to_numpy() if same else None

    def rows(self) -> Any:
        # A lone row is quicker to fetch, but is cast to a common type unless that is object.
        if self.n_rows == 1 and (row := self.native.iloc[0]).dtype == object:
            return [row.tolist()]
        return self.native.to_numpy(object).tolist()

    @staticmethod
    def read(series: Any) -> Cells:
        pandas, dtype = get_pandas(), series.dtype
        if isinstance(dtype, np.dtype | pandas.SparseDtype):
            return read_array(series.to_numpy())
        if isinstance(dtype, pandas.ArrowDtype):
            return ArrowFrame.read(series.array.__arrow_array__())
        if isinstance(dtype, pandas.DatetimeTZDtype):
            return read_array(series.array.tz_convert(None).to_numpy())
        if dtype.kind in "biuf" and hasattr(dtype, "numpy_dtype"):
            filled = series.to_numpy(dtype.numpy_dtype, na_value=dtype.type(0))
            return read_array(filled, series.array.isna())
        codes, levels = series.array.factorize()
        return Coded(codes, levels.tolist(), isinstance(dtype, pandas.CategoricalDtype))

    @staticmethod
    def take(native: Any, rows: np.ndarray) -> Any:
        return native.take(rows)


class PolarsFrame(Frame):
    def labels(self) -> list[Any]:
        return list(self.native.columns)

    def select(self, indices: list[int]) -> Self:
        return type(self)(get_polars().DataFrame([self.series[index] for index in indices]))

    def all_series(self) -> list[Any]:
        return list(self.native.get_columns())

    def matrix(self) -> Any:
        first, *others = self.native.dtypes
        if not self._numpy_holds(first) or set(map(type, others)) - {type(first)}:
            return None
        # NumPy has no gaps but in floats, and a cast to them could merge large integers.
        exact = first.is_float() or not any(series.has_nulls() for series in self.series)
        return self.native.to_numpy() if exact else None

    def rows(self) -> Sequence[Sequence[Any]]:
        rows = [list(row) for row in self.native.rows()]
        for index, dtype in enumerate(self.native.dtypes):
            if dtype.is_temporal():  # Python's own times would lose the nanoseconds.
                for row, cell in zip(rows, self._times(self.native.to_series(index)), strict=True):
                    row[index] = cell
        return rows

    def without_singletons(self, beyond: int) -> Self:
        """A lone column of text without the values that occur once, beyond the first so many.

        A column of identifiers would otherwise make a Python string of every row.
        """
        [series] = self.series
        if series.dtype != get_polars().String:
            return self
        is_single = series.is_unique() & series.is_not_null()
        return type(self)(series.filter(~is_single | (is_single.cum_sum() <= beyond)).to_frame())

    @staticmethod
    def read(series: Any) -> Cells:
        polars, dtype = get_polars(), series.dtype
        if dtype in (polars.String, polars.Categorical, polars.Enum):
            levels = series.unique().drop_nulls().cast(polars.String)
            codes = series.cast(polars.Enum(levels)).to_physical().cast(polars.Int32).fill_null(-1)
            return Coded(codes.to_numpy(), levels.to_list())
        if dtype.is_temporal():
            return read_array(PolarsFrame._times(series))
        if not PolarsFrame._numpy_holds(dtype):
            return read_objects(series.to_list())
        if dtype.is_float() or not series.has_nulls():
            return read_array(series.to_numpy())
        return read_array(series.fill_null(strategy="zero").to_numpy(), series.is_null().to_numpy())

    @staticmethod
    def take(native: Any, rows: np.ndarray) -> Any:
        return native[rows]

    @staticmethod
    def _numpy_holds(dtype: Any) -> bool:
        name = str(dtype)
        return name.startswith(("Boolean", "Float", "Int", "UInt")) and not name.endswith("128")

    @staticmethod
    def _times(series: Any) -> np.ndarray:
        if series.dtype == get_polars().Time:
            series = series.cast(get_polars().Duration("ns"))
        return np.asarray(series.to_numpy())


class ArrowFrame(Frame):
    def labels(self) -> list[Any]:
        return list(self.native.schema.names)

    def select(self, indices: list[int]) -> Self:
        return type(self)(self.native.select(indices))

    def all_series(self) -> list[Any]:
        return list(self.native.columns)

    def matrix(self) -> Any:
        types = get_pyarrow().types
        first, *others = self.native.schema.types
        if any(kind != first for kind in others):
            return None
        whole = types.is_integer(first) or types.is_boolean(first)
        if types.is_floating(first) or (whole and not any(s.null_count for s in self.series)):
            return np.stack([self.to_numpy(series) for series in self.series]).T
        return None

    def rows(self) -> Sequence[Sequence[Any]]:
        return list(zip(*map(self._objects, self.series), strict=True))

    @staticmethod
    def read(series: Any) -> Cells:
        pyarrow, kind = get_pyarrow(), series.type
        types = pyarrow.types
        if types.is_dictionary(kind):  # Its dictionary may hold unused, repeated or null entries.
            cells = ArrowFrame.read(ArrowFrame.decoded(series))
            return replace(factorize(cells), categorical=True)
        if types.is_temporal(kind) and not types.is_interval(kind):
            return read_array(ArrowFrame._times(series))
        if types.is_primitive(kind) and not types.is_null(kind):
            if types.is_floating(kind) or not series.null_count:
                return read_array(ArrowFrame.to_numpy(series))
            filled = series.fill_null(pyarrow.scalar(0).cast(kind))
            return read_array(ArrowFrame.to_numpy(filled), ArrowFrame.to_numpy(series.is_null()))
        if "string" not in str(kind) or types.is_nested(kind):
            return read_objects(series.to_pylist())
        chunks = getattr(series, "chunks", [series])
        coded = pyarrow.chunked_array(chunks, kind).dictionary_encode().combine_chunks()
        return Coded(coded.indices.fill_null(-1).to_numpy(), coded.dictionary.to_pylist())

    @staticmethod
    def take(native: Any, rows: np.ndarray) -> Any:
        if hasattr(native, "columns"):
            columns = [ArrowFrame.take(series, rows) for series in native.columns]
            return type(native).from_arrays(columns, schema=native.schema)
        return native.cast(_without_views(native.type)).take(rows).cast(native.type)

    @staticmethod
    def to_numpy(series: Any) -> np.ndarray:
        return np.asarray(ArrowFrame.decoded(series).to_numpy(zero_copy_only=False))

    @staticmethod
    def decoded(series: Any) -> Any:
        pyarrow, kind = get_pyarrow(), series.type
        if not pyarrow.types.is_dictionary(kind):
            return series
        values = _without_views(kind.value_type)
        return series.cast(pyarrow.dictionary(kind.index_type, values)).cast(values)

    @staticmethod
    def _times(series: Any) -> np.ndarray:
        kind = series.type
        if get_pyarrow().types.is_time(kind):
            series = (
                series.cast(f"int{kind.bit_width}").cast("int64").cast(f"duration[{kind.unit}]")
            )
        return ArrowFrame.to_numpy(series)

    @staticmethod
    def _objects(series: Any) -> Any:
        if hasattr(series.type, "unit"):  # Python's own times would lose the nanoseconds.
            return to_objects(ArrowFrame._times(series))
        return series.to_pylist()


def _without_views(kind: Any) -> Any:
    """The nearest type whose rows Arrow can take."""
    names = {"string_view": "large_string", "binary_view": "large_binary"}
    return get_pyarrow().type_for_alias(names[str(kind)]) if str(kind) in names else kind


def library_of(container: Any) -> type[Frame] | None:
    """The reader for a frame or series, or None if it is from none of these libraries."""
    if (pandas := get_pandas()) and isinstance(
        container, (pandas.DataFrame, pandas.Series, pandas.Index)
    ):
        return PandasFrame
    if (polars := get_polars()) and isinstance(container, (polars.DataFrame, polars.Series)):
        return PolarsFrame
    if (pyarrow := get_pyarrow()) and isinstance(
        container, (pyarrow.Table, pyarrow.RecordBatch, pyarrow.Array, pyarrow.ChunkedArray)
    ):
        return ArrowFrame
    return None
