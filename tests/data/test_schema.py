import json
import pickle
import subprocess
import sys
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from itertools import product

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from numpy.testing import assert_array_equal
from scipy import sparse

from tests.optional import names_of, needs_polars, pl, polars_case
from torchens.data.column import Column
from torchens.data.dataset import read_dataset
from torchens.data.schema import Schema

NAN = np.nan


def fit(X, n_rows=None, **options):
    y = np.zeros(n_rows or np.shape(X)[0])
    return read_dataset(X, y, classification=False, owner="Model", **options)


def encode(schema, X):
    return schema.encode(X, "Model").dense().numpy()


def frame_of(series):
    if isinstance(series, pa.Array | pa.ChunkedArray):
        return pa.table({"a": series})
    return series.to_frame("a")


def repeat(frame, times):
    rows = np.tile(np.arange(len(frame)), times)
    return frame.take(rows) if isinstance(frame, pd.DataFrame | pa.Table) else frame[rows]


class ArrayLike:
    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        return self.array


def read_only(array):
    view = array[::-1, ::-1].copy()[::-1, ::-1]
    view.flags.writeable = False
    return view


MATRIX = np.array([[0, 1, 2], [3, 0, 0], [0, 7, 2], [3, 1, 0]] * 5)
DTYPES = ["i1", "u2", "u4", "u8", "q", "Q", "f2", "f4", ">f8", "g", "O", "U", "S", "T"]
SPARSE_FORMATS = ["bsr", "coo", "csc", "csr", "dia", "dok", "lil"]
MATRICES = {
    **{dtype: MATRIX.astype(dtype) for dtype in DTYPES},
    **{name: sparse.csr_array(MATRIX).asformat(name) for name in SPARSE_FORMATS},
    "spmatrix": sparse.csr_matrix(MATRIX),
    "matrix": sparse.csr_matrix(MATRIX).todense(),
    "read-only": read_only(MATRIX),
    "masked": np.ma.masked_array(MATRIX),
    "list": MATRIX.tolist(),
    "array-like": ArrayLike(MATRIX),
    "tensor": torch.tensor(MATRIX),
    "gradient": torch.tensor(MATRIX, dtype=torch.bfloat16, requires_grad=True),
    "sparse tensor": torch.tensor(MATRIX).to_sparse(),
    "pandas": pd.DataFrame(MATRIX),
    "pandas mixed": pd.DataFrame(MATRIX).astype({0: "f4", 1: "Int8", 2: "Sparse[int]"}),
    "polars": pl and pl.from_numpy(MATRIX),
    "polars lazy": pl and pl.from_numpy(MATRIX).lazy(),
    "arrow": pa.table(list(MATRIX.T), ["a", "b", "c"]),
    "batch": pa.record_batch(list(MATRIX.T), ["a", "b", "c"]),
}


@pytest.mark.parametrize("name", names_of(MATRICES))
@pytest.mark.parametrize("categorical", [None, [1], [False, True, False]])
def test_one_matrix_in_every_container(name, categorical):
    X, expected = MATRICES[name], np.where(MATRIX == 7, 2 if categorical else 7, MATRIX)
    data = fit(X, len(MATRIX), categorical_features=categorical)
    assert data.table.levels == (0, 3 if categorical else 0, 0)
    assert_array_equal(data.table.dense(), expected)
    assert_array_equal(encode(data.schema, X), expected)
    assert_array_equal(encode(data.schema, MATRIX[:2].astype(float)), expected[:2])

    part = data.take(torch.tensor([2, 2, 1]))
    assert_array_equal(part.table.dense(), expected[[2, 2, 1]])
    assert_array_equal(encode(data.schema, part.table.source), expected[[2, 2, 1]])


@pytest.mark.parametrize("is_named", [False, True])
def test_a_wide_table_of_numbers_has_the_columns_that_it_would_have_one_by_one(is_named):
    X = np.random.default_rng(0).normal(size=(3, 300))
    X = pd.DataFrame(X).add_prefix("n") if is_named else X
    schema, one_by_one = fit(X).schema, fit(X, categorical_features=[]).schema
    restored = Schema.from_json(json.loads(json.dumps(schema.to_json())))
    assert schema == one_by_one == restored
    assert restored.columns[-1] == Column("n299" if is_named else "x299", "number")
    assert_array_equal(encode(restored, X.iloc[:, ::-1] if is_named else X), X)


def test_numbers_are_not_copied():
    X = np.arange(60, dtype=np.float32).reshape(20, 3)
    for container in (X, torch.from_numpy(X), pd.DataFrame(X, copy=False)):
        [block] = fit(container).table.blocks
        assert np.shares_memory(block.numpy(), X)
    frame = pd.DataFrame({"n": np.arange(2, dtype=np.int16), "s": ["a", "b"], "g": ["a", None]})
    blocks = fit(frame).table.blocks
    assert [block.dtype for block in blocks] == [torch.int16, torch.uint8, torch.float32]
    assert np.shares_memory(blocks[0].numpy(), frame["n"].to_numpy())


def test_wide_mixed_frames_become_one_block():
    X = np.random.default_rng(0).integers(9, size=(20, 300))
    [block] = fit(pd.DataFrame(X).astype({0: "f4"})).table.blocks
    assert_array_equal(block, X)


def test_sparse_input_is_made_canonical_on_a_copy():
    X = sparse.csr_array(([1.0, 2.0, 4.0], [2, 0, 2], [0, 3, 3]), shape=(2, 3))
    [block] = fit(X).table.blocks
    assert (block.indices.tolist(), block.data.tolist()) == ([0, 2], [2, 5])
    assert (X.indices.tolist(), X.data.tolist()) == ([2, 0, 2], [1, 2, 4])


def test_a_tensor_stays_on_its_device():
    table = fit(MATRIX).schema.encode(torch.empty(2, 3, device="meta"), "Model")
    assert table.device == table.blocks[0].device == torch.device("meta")


def if_polars(make):
    """Without polars, the columns of the other libraries are still compared."""
    return make() if pl else []


def columns_of(values, pandas=(), polars=list, arrow=()):
    return [
        *(pd.Series(values, dtype=dtype) for dtype in (object, *pandas)),
        *if_polars(lambda: [pl.Series(values, dtype=dtype) for dtype in (pl.Object, *polars())]),
        *(pa.array(values, kind) for kind in arrow),
        *(pa.chunked_array([values[:1], values[1:]], kind) for kind in arrow),
        *(pd.Series(values, dtype=pd.ArrowDtype(kind)) for kind in arrow),
    ]


MOMENT, BIG, NANO = datetime(2024, 3, 5, 6, 7, 8, 123000), 2**62, 1_700_000_000 * 10**9
ZONED = MOMENT.replace(tzinfo=UTC).astimezone(timezone(timedelta(hours=9)))
ZONED_TIMES = [ZONED, datetime(1969, 12, 31, tzinfo=UTC), None]
NANO_TIMES = pd.Series(np.array([NANO + 1, NANO + 2, "NaT"], "M8[ns]"))
# Each group holds the same three values. With it go their kind and encoding.
SAME_VALUES = {
    "integers": (
        columns_of(
            [0, 5, None],
            ["Int64", "Float32", float],
            lambda: [pl.UInt8, pl.Int128, pl.Float32, pl.Decimal(5, 1)],
            [pa.int8(), pa.float64(), pa.decimal128(5, 1)],
        ),
        ("number", [0, 5, NAN]),
    ),
    "large integers": (
        columns_of([BIG + 1, BIG + 2, None], ["Int64", "UInt64"], lambda: [pl.Int64], [pa.int64()]),
        ("number", [1, 2, NAN]),
    ),
    "infinities": (
        columns_of([-np.inf, 1e-50, np.inf], [float], lambda: [pl.Float64], [pa.float64()]),
        ("number", [-np.inf, 1e-50, np.inf]),
    ),
    "booleans": (
        columns_of([True, False, None], ["boolean"], lambda: [pl.Boolean], [pa.bool_()]),
        ("boolean", [1, 0, NAN]),
    ),
    "text": (
        columns_of(
            ["Oslo", "Bern", None],
            ["str", "string[python]", pd.CategoricalDtype(["Oslo", "Lima", "Bern"])],
            lambda: [pl.String, pl.Categorical, pl.Enum(["Oslo", "Lima", "Bern"])],
            [pa.string(), pa.large_string(), pa.dictionary(pa.int8(), pa.string())],
        ),
        ("category", [1, 0, NAN]),
    ),
    "bytes": (
        columns_of([b"\xff", b"a", None], [], lambda: [pl.Binary], [pa.binary()]),
        ("category", [1, 0, NAN]),
    ),
    "instants": (
        [
            *columns_of(
                [MOMENT, datetime(1969, 12, 31), None],
                ["M8[ms]", "M8[ns]"],
                lambda: [pl.Datetime("us"), pl.Datetime("ns")],
                [pa.timestamp("ms"), pa.timestamp("ns", "UTC")],
            ),
            pa.array([MOMENT, datetime(1969, 12, 31), None], pa.timestamp("us", "Asia/Tokyo")),
            pd.Series([ZONED, date(1969, 12, 31), pd.NaT], dtype=object),
            pd.Series([ZONED, pd.Timestamp("1969-12-31 09:00+09:00"), None]),
            *if_polars(lambda: [pl.Series(ZONED_TIMES).dt.convert_time_zone("EST")]),
        ],
        ("date", [ZONED.timestamp(), -86_400, NAN]),
    ),
    "days": (
        columns_of(
            [date(1970, 1, 3), date(1970, 1, 1), None],
            ["M8[s]", "period[D]"],
            lambda: [pl.Date],
            [pa.date32(), pa.date64()],
        ),
        ("date", [172_800, 0, NAN]),
    ),
    "nanoseconds": (
        [
            NANO_TIMES,
            NANO_TIMES.astype(object),
            *if_polars(lambda: [pl.from_pandas(NANO_TIMES)]),
            pa.array(NANO_TIMES),
        ],
        ("date", [1e-9, 2e-9, NAN]),
    ),
    "durations": (
        columns_of(
            [timedelta(seconds=1.5), timedelta(hours=1), None],
            ["m8[ms]"],
            lambda: [pl.Duration("ns")],
            [pa.duration("us")],
        )
        + columns_of(
            [time(0, 0, 1, 500_000), time(1), None],
            polars=lambda: [pl.Time],
            arrow=[pa.time32("ms"), pa.time64("ns")],
        ),
        ("number", [1.5, 3600, NAN]),
    ),
}


@pytest.mark.parametrize("group", SAME_VALUES)
def test_the_same_values_in_every_dtype(group):
    columns, (kind, expected) = SAME_VALUES[group]
    schemas = set()
    for frame in map(frame_of, columns):
        data = fit(frame)
        schemas.add(data.schema)
        assert_array_equal(data.table.column(0), expected)
        assert_array_equal(encode(data.schema, repeat(frame, 1)[:1])[:, 0], expected[:1])
        for times in (1, 7):  # Few rows are encoded cell by cell, many column by column.
            assert_array_equal(encode(data.schema, repeat(frame, times))[:, 0], expected * times)
    [schema] = schemas
    assert schema.columns[0].kind == kind


@pytest.mark.parametrize("group", SAME_VALUES)
def test_any_values_can_be_categories(group):
    columns, (_, values) = SAME_VALUES[group]
    expected = (pd.Series(values).rank() - 1).tolist()
    frames = list(map(frame_of, columns))
    [schema] = {fit(frame, categorical_features=["a"]).schema for frame in frames}
    restored = Schema.from_json(json.loads(json.dumps(schema.to_json(), allow_nan=False)))
    for frame, times in product(frames, (1, 7)):
        assert_array_equal(encode(restored, repeat(frame, times))[:, 0], expected * times)


@pytest.mark.parametrize("group", SAME_VALUES)
def test_a_column_of_nulls_is_gaps_whatever_its_dtype(group):
    schema = fit(frame_of(SAME_VALUES[group][0][0])).schema
    nulls = columns_of(
        [None] * 20,
        [float, "str", "M8[s]", "Int8", pd.CategoricalDtype(["x"])],
        lambda: [pl.Null, pl.String, pl.Boolean, pl.Date],
        [pa.null(), pa.string(), pa.int8()],
    )
    for frame in map(frame_of, nulls):
        assert_array_equal(encode(schema, frame), np.full((20, 1), NAN))
        assert_array_equal(encode(schema, frame[:1]), [[NAN]])


@pytest.mark.parametrize("dictionary", [False, True])
def test_arrow_string_views(dictionary):
    views = pa.array(["b", None, "a"], pa.string_view())
    table = pa.table({"a": views.dictionary_encode() if dictionary else views})
    data = fit(table)
    assert_array_equal(data.table.column(0), [1, NAN, 0])
    assert data.take(torch.tensor([2, 2])).table.source.equals(pa.concat_tables([table[2:]] * 2))


@pytest.mark.parametrize("wrap", [np.array, torch.tensor, sparse.csr_array, list])
def test_large_integers_in_a_matrix_stay_apart(wrap):
    X = wrap([[BIG + 1, 1_700_000_000, BIG], [BIG + 2, 1_700_000_001, 0]])
    data = fit(X)
    assert [column.origin for column in data.schema.columns] == [BIG, 0, 0]
    expected = [[1, 1_700_000_000, BIG], [2, 1_700_000_001, 0]]
    assert_array_equal(data.table.dense(), expected)
    assert_array_equal(encode(data.schema, X), expected)


def test_rows_of_mixed_values():
    rows = [[1, "b", Decimal("0.1"), MOMENT], [2.5, "a", None, None], [pd.NA, NAN, 3, MOMENT]]
    seconds = ZONED.timestamp()
    expected = [[1, 1, 0.1, seconds], [2.5, 0, NAN, NAN], [NAN, NAN, 3, seconds]]
    assert_array_equal(fit(rows).table.dense(), expected)
    assert_array_equal(fit([[1, "1"], [5, "5"]]).table.dense(), [[1, 0], [5, 1]])


@pytest.mark.parametrize("dtype", [int, float, object, str])
def test_masked_cells_are_gaps(dtype):
    X = np.ma.masked_array(np.array([[1, 2], [3, 4]]).astype(dtype), [[0, 1], [0, 0]])
    data = fit(X)
    assert_array_equal(data.table.dense(), [[1, NAN], [3, 4]])
    assert_array_equal(encode(data.schema, X), [[1, NAN], [3, 4]])


def test_a_string_array_holds_numbers_only_where_a_whole_column_does():
    data = fit(np.array([["1.5", "7"], ["", "x"]]))
    assert_array_equal(data.table.dense(), [[1.5, 0], [NAN, 1]])
    assert_array_equal(encode(data.schema, np.array([["7", "7"]])), [[7, 0]])


def test_categories_match_by_value_and_unseen_ones_are_gaps():
    frame = pd.DataFrame({"a": pd.Categorical([30, 4], [30, 9, 4]), "b": pd.cut([1, 9], [0, 5, 9])})
    schema = fit(frame).schema
    assert [column.categories for column in schema.columns] == [(4, 30), ("(0, 5]", "(5, 9]")]
    later = frame.iloc[[0, 0, 1]].assign(a=[4.0, 9.0, 30.0])
    assert_array_equal(encode(schema, later), [[0, 0], [NAN, 0], [1, 1]])


@needs_polars
def test_identifiers_are_not_kept():
    ids = [f"id{i}" for i in range(300)]
    data = fit(pl.DataFrame({"id": ids, "mostly": [*ids[:298], "id7", "id7"]}))
    assert [column.categories for column in data.schema.columns] == [(), ("id7",)]
    assert data.table.levels == (0, 1)
    assert data.table.dense().isfinite().nonzero().tolist() == [[7, 1], [298, 1], [299, 1]]


def test_many_levels_get_wider_codes():
    names = [f"{i:03}" for i in range(300)] * 2
    [block] = fit(pd.DataFrame({"a": names})).table.blocks
    assert block.dtype == torch.int16
    assert block[:, 0].tolist() == list(map(int, names))


@pytest.mark.parametrize(
    "make", [pd.DataFrame, polars_case(lambda: pl.DataFrame), pa.table], ids=["pd", "pl", "pa"]
)
def test_columns_are_matched_by_name(make):
    schema = fit(make({"income": [1, 2], "city": ["b", "a"]})).schema
    assert schema.feature_names.tolist() == ["income", "city"]
    assert_array_equal(encode(schema, make({"x": [[0]], "city": ["b"], "income": [5]})), [[5, 1]])
    assert_array_equal(encode(schema, [[5, "b"]]), [[5, 1]])
    with pytest.raises(ValueError, match=r"lacks .*'income'"):
        encode(schema, make({"wage": [5], "city": ["b"]}))
    with pytest.raises(ValueError, match="X has 1 features, but Model is expecting 2 features"):
        encode(schema, [[5]])


def test_labels_that_are_not_text_match_but_are_not_feature_names():
    frame = pd.DataFrame(MATRIX)
    schema = fit(frame).schema
    assert schema.feature_names is None
    assert_array_equal(encode(schema, frame[[2, 0, 1]]), MATRIX)


def test_a_tensor_is_already_encoded_only_if_it_could_not_hold_the_values():
    frame, row = pd.DataFrame({"n": [1, 5], "s": ["a", "b"]}), torch.tensor([[1.0, 1.0]])
    assert_array_equal(encode(fit(frame, categorical_features=["n"]).schema, row), [[1, 1]])
    numeric = fit(frame.assign(s=0), categorical_features=["n"]).schema
    assert_array_equal(encode(numeric, row), [[0, 1]])


@pytest.mark.parametrize("n_rows", [1, 20])
@pytest.mark.parametrize(
    ("seen", "given"), [(1.5, "2"), (MOMENT, "2024"), (MOMENT, 3), ("a", 0), (1, MOMENT)]
)
def test_a_column_of_another_kind_is_refused(seen, given, n_rows):
    schema = fit(pd.DataFrame({"a": [seen]})).schema
    with pytest.raises(ValueError, match=r"column 'a' holds .* but fit saw"):
        encode(schema, pd.DataFrame({"a": [given] * n_rows}))


@pytest.mark.parametrize(
    ("X", "error", "message"),
    [
        (pd.DataFrame({"a": [1, "n/a"]}), ValueError, "'a' mixes .*'n/a'"),
        (pd.DataFrame({"a": [1j, 2j]}), ValueError, "Complex data not supported: column 'a'"),
        (torch.ones(2, 1) * 1j, ValueError, "Complex data not supported: column 'x0'"),
        (sparse.eye_array(2) * 1j, ValueError, "Complex data not supported: column 'x0'"),
        polars_case(
            lambda: pl.DataFrame({"a": [[1], [2]]}), TypeError, "column 'a', which holds a list"
        ),
        (pa.table({"a": [["x"], ["y"]]}), TypeError, "column 'a', which holds a list"),
        (np.array([[{}], [1]]), TypeError, "argument must be .* string.* number"),
        (pd.DataFrame(np.eye(2), columns=["a", "a"]), ValueError, "more than one .* 'a'"),
        ([[1, 2], [3]], ValueError, "differ in length"),
        (np.ones(2), ValueError, "Reshape your data"),
        polars_case(lambda: pl.Series([1, 2]), ValueError, "Reshape your data"),
        (None, ValueError, "must be a table"),
        (np.ones((2, 0)), ValueError, r"0 feature\(s\) \(shape=\(2, 0\)\) while a minimum of 1"),
        (np.ones((0, 2)), ValueError, r"0 sample\(s\)"),
    ],
)
def test_unreadable_tables_are_refused(X, error, message):
    with pytest.raises(error, match=message):
        fit(X, 2)


@pytest.mark.parametrize("choice", [["y"], [3], [0.5], [True]])
def test_categorical_features_must_be_columns(choice):
    with pytest.raises(ValueError, match="categorical_features"):
        fit(MATRIX, categorical_features=choice)


def test_a_mixed_column_may_be_declared_categorical():
    data = fit(pd.DataFrame({"a": ["x", 10, 9.0, 9]}), categorical_features="a")
    assert data.table.column(0).tolist() == [2, 1, 0, 0]


def test_saving_loses_nothing():
    values = ("1", 2**70, 0.1, np.inf, True, b"\xff", MOMENT, date.min, Decimal("0.10"))
    schema = Schema((Column("a", "category", values), Column("b", "date", origin=BIG + 1)), True)
    saved = json.dumps(schema.to_json(), allow_nan=False)
    for copy in (Schema.from_json(json.loads(saved)), pickle.loads(pickle.dumps(schema))):
        assert repr(copy) == repr(schema)


def test_frame_libraries_are_not_imported():
    # Blocked, since scikit-learn itself loads pandas where it can.
    script = """
import sys
sys.modules.update(pandas=None, polars=None, pyarrow=None)
from torchens.data.dataset import read_dataset
read_dataset([[1, "a"], [2, None]], ["x", "y"], classification=True, owner="Model")
"""
    subprocess.run([sys.executable, "-c", script], check=True)
