"""Writing values into the gaps of the caller's own table, whose other cells and dtypes are kept."""

from collections.abc import Iterator
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
import torch
from narwhals.dependencies import get_pandas, get_polars, get_pyarrow
from scipy import sparse
from torch import Tensor

from torchens.data.cells import Cells, Typed
from torchens.data.column import Column
from torchens.data.containers import as_array, open_source
from torchens.data.frames import ArrowFrame, PandasFrame, PolarsFrame
from torchens.data.schema import Schema
from torchens.data.sources import Source
from torchens.data.values import parse_number, plain

_TICKS = {"D": 86_400, "s": 1, "ms": 1e-3, "us": 1e-6}  # In seconds.


class _Fill(NamedTuple):
    gaps: np.ndarray
    values: np.ndarray
    is_untyped: bool  # The column is nothing but gaps, in a dtype that is not the values' own.

    def order(self, n_rows: int) -> np.ndarray:
        """The order that moves the values from after a column's end into its gaps."""
        order = np.arange(n_rows)
        order[self.gaps] = n_rows + np.arange(len(self.gaps))
        return order


def fill_gaps(X: Any, schema: Schema, encoded: Tensor) -> Any:
    """A copy of `X`, which has the schema's columns in order, with its gaps taken from `encoded`.

    An unseen category is encoded as a gap, but is none here. NaN in `encoded` leaves a gap open.
    """
    if isinstance(X, Tensor):
        if schema.holds_text_or_dates:
            filled = encoded.to(X.device, X.dtype)
        else:
            array = fill_gaps(as_array(X, "X"), schema, encoded)
            filled = torch.from_numpy(array).to(X.device, X.dtype)
        return filled if X.layout == torch.strided else filled.to_sparse(layout=X.layout)
    if sparse.issparse(X):
        return type(X)(fill_gaps(X.toarray(), schema, encoded))

    source = open_source(X)
    fills = _fills(source, schema, encoded.numpy(force=True))
    if isinstance(source, PandasFrame):
        frame = X.copy()
        for index, fill in fills:
            frame.isetitem(index, _fill_pandas(source.series[index], fill))
        return frame
    if isinstance(source, PolarsFrame):
        return X.with_columns(_fill_polars(source.series[index], fill) for index, fill in fills)
    if isinstance(source, ArrowFrame):
        for index, fill in fills:
            series = _fill_arrow(source.series[index], fill)
            X = X.set_column(index, X.field(index).with_type(series.type), series)
        return X
    array = source.native.copy()
    for index, (gaps, values, is_untyped) in fills:
        if array.dtype.kind in "SUT" or is_untyped:
            array = array.astype(object, copy=False)
        array[gaps, index] = _durations(values) if array.dtype.kind == "m" else values
    return array if np.ma.is_masked(array) else np.asarray(array)


def _fills(source: Source, schema: Schema, encoded: np.ndarray) -> Iterator[tuple[int, _Fill]]:
    matrix = source.matrix()
    is_numeric = isinstance(matrix, np.ndarray)
    may_have_gaps = np.isnan(matrix).any(0) if is_numeric else np.ones(source.n_columns)
    for index in np.flatnonzero(may_have_gaps).tolist():
        cells, column = source.column(index), schema.columns[index]
        gaps = np.flatnonzero(_gaps(cells, column) & ~np.isnan(encoded[:, index]))
        if len(gaps):
            is_untyped = len(gaps) == source.n_rows and not _suits(cells, column)
            yield index, _Fill(gaps, _decoded(encoded[gaps, index], column, cells), is_untyped)


def _suits(cells: Cells, column: Column) -> bool:
    if isinstance(cells, Typed):
        return column.families == {"dates" if cells.values.dtype.kind == "M" else "numbers"}
    return cells.categorical or column.families <= {"text", "bytes"}


def _gaps(cells: Cells, column: Column) -> np.ndarray:
    if isinstance(cells, Typed):
        return cells.gaps()
    is_spelled = cells.spelled and column.families == {"numbers"}
    levels = map(parse_number, cells.levels) if is_spelled else cells.levels
    is_gap = np.array([*(plain(level, column.subject) is None for level in levels), True])
    return is_gap[cells.codes]


def _decoded(numbers: np.ndarray, column: Column, cells: Cells) -> np.ndarray:
    """Values like those among `cells`: rounded if they are whole numbers, or whole days."""
    dtype: Any = cells.values.dtype if isinstance(cells, Typed) else np.dtype(object)
    levels = [] if isinstance(cells, Typed) else cells.levels
    seen = [level for level in levels if plain(level, column.subject) is not None]
    types = set(map(type, seen))
    if column.kind == "category":
        own = {column.encode_cell(level): level for level in seen}
        categories = [own.get(code, level) for code, level in enumerate(column.categories)]
        return np.array(categories, object)[numbers.astype(np.intp)]
    if column.kind == "boolean":
        return numbers.astype(bool)
    if column.kind == "date":
        unit = np.datetime_data(dtype)[0] if dtype.kind == "M" else "D" if types == {date} else "us"
        unit = unit if unit in _TICKS else "us"
        tick = _TICKS[unit]
        times = np.rint((numbers + column.origin) / tick).astype(np.int64).view(f"M8[{unit}]")
        if zone := seen and getattr(seen[0], "tzinfo", None):
            return np.array([t.replace(tzinfo=UTC).astimezone(zone) for t in times.tolist()])
        return times
    if dtype.kind in "iu" or types == {int}:
        return np.array([round(number) + column.origin for number in numbers.tolist()], object)
    numbers = numbers + column.origin
    if types == {time}:
        return np.array([(datetime.min + span).time() for span in _durations(numbers).tolist()])
    if types == {timedelta}:
        return _durations(numbers).astype(object)
    return np.array(list(map(Decimal, map(str, numbers)))) if types == {Decimal} else numbers


def _durations(seconds: np.ndarray) -> np.ndarray:
    return np.rint(seconds.astype(np.float64) * 1e6).astype(np.int64).view("m8[us]")


def _fill_pandas(series: Any, fill: _Fill) -> Any:
    pandas, dtype, values = get_pandas(), series.dtype, fill.values
    if isinstance(dtype, pandas.ArrowDtype):
        filled = _fill_arrow(series.array.__arrow_array__(), fill)
        return pandas.Series(pandas.arrays.ArrowExtensionArray(filled), series.index)
    if fill.is_untyped:
        return pandas.Series(values, series.index).infer_objects()
    fills = pandas.Series(_durations(values) if dtype.kind == "m" else values)
    if isinstance(dtype, pandas.CategoricalDtype):
        own = {plain(level, "X"): level for level in dtype.categories}
        fills = pandas.Series([own.get(plain(value, "X"), value) for value in values])
        series = series.cat.add_categories(fills[~fills.isin(dtype.categories)].unique())
    elif isinstance(dtype, pandas.DatetimeTZDtype):
        fills = pandas.to_datetime(fills, utc=True)
    elif pandas.api.types.is_object_dtype(dtype):
        fills = pandas.Series(values.astype(object), dtype=object)
    both = pandas.concat([series, fills.astype(series.dtype)], ignore_index=True)
    return both.take(fill.order(len(series))).set_axis(series.index)


def _fill_polars(series: Any, fill: _Fill) -> Any:
    polars, dtype = get_polars(), series.dtype
    if dtype in (polars.Duration, polars.Time):
        fills = polars.Series(series.name, _durations(fill.values))
        fills = fills.dt.total_nanoseconds() if dtype == polars.Time else fills
    else:
        fills = polars.Series(series.name, fill.values.tolist(), strict=False)
    if fill.is_untyped or dtype == polars.Null:
        return fills
    if dtype == polars.Enum:
        series = series.cast(polars.Enum(list(dict.fromkeys([*dtype.categories, *fills]))))
    return polars.concat([series, fills.cast(series.dtype)]).gather(fill.order(len(series)))


def _fill_arrow(series: Any, fill: _Fill) -> Any:
    pyarrow, kind = get_pyarrow(), series.type
    types = pyarrow.types
    if types.is_dictionary(kind):
        return _fill_arrow(ArrowFrame.decoded(series), fill).dictionary_encode().cast(kind)
    if fill.is_untyped or types.is_null(kind):
        return pyarrow.array(fill.values.tolist())
    if types.is_duration(kind) or types.is_time(kind):
        ticks = _durations(fill.values).astype(f"m8[{kind.unit}]").view(np.int64)
        fills = pyarrow.array(ticks).cast(f"int{kind.bit_width}")
    else:
        fills = pyarrow.array(fill.values.tolist())
    chunks = [*getattr(series, "chunks", [series]), fills.cast(kind, safe=False)]
    filled = ArrowFrame.take(pyarrow.chunked_array(chunks), fill.order(len(series)))
    return filled if hasattr(series, "chunks") else filled.combine_chunks()
