from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal
from scipy import sparse

from tests.optional import names_of, pl, polars_case
from torchens import ForestImputer

# Each column holds one value where `key` is 0 and another where it is 1, so its gaps are known.
PAIRS = {
    "text": ("Bern", "Lima"),
    "whole": (3, 2**60 + 1024),
    "small": (-4, 9),
    "fraction": (0.25, 1.5),
    "flag": (False, True),
    "day": (date(2024, 1, 31), date(1969, 5, 2)),
    "moment": (datetime(2024, 1, 1, 5, tzinfo=UTC), datetime(2020, 6, 1, tzinfo=UTC)),
    "span": (timedelta(hours=1), timedelta(days=2)),
    "clock": (time(1, 30), time(23)),
    "money": (Decimal("1.25"), Decimal("20.50")),
}
TRUTH = {"key": [0.0, 1.0] * 20, **{name: [*pair] * 20 for name, pair in PAIRS.items()}}
GAPPY = {name: [None] * 4 + v[4:] if name in PAIRS else v for name, v in TRUTH.items()}
NULLABLE = {"text": "category", "whole": "Int64", "small": "Int8", "fraction": "Float32"}
NULLABLE |= {"flag": "boolean", "day": "datetime64[s]", "span": "timedelta64[s]"}
NULLABLE |= {"moment": "datetime64[ns, Asia/Tokyo]"}
CONTAINERS = {
    "pandas objects": lambda columns: pd.DataFrame(columns, dtype=object),
    "pandas": lambda columns: pd.DataFrame(columns, [7] * 40, dtype=object).astype(NULLABLE),
    "pandas on Arrow": lambda columns: pa.table(columns).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": lambda columns: pl.DataFrame(columns),
    "polars enum": lambda columns: pl.DataFrame(columns, {**pl.DataFrame(TRUTH).schema, **ENUM}),
    "Arrow": pa.table,
    "Arrow batch": lambda columns: pa.record_batch(
        {**columns, "text": pa.array(columns["text"]).dictionary_encode()}
    ),
}
ENUM = pl and {"text": pl.Enum(["Oslo", "Lima", "Bern"]), "small": pl.Int8}


def imputer(**settings):
    return ForestImputer(
        **{"n_estimators": 2, "min_samples_leaf": 1, "random_state": 0, **settings}
    )


@pytest.mark.parametrize("name", names_of(CONTAINERS))
def test_a_frame_comes_back_whole_with_its_dtypes(name):
    gappy, truth = CONTAINERS[name](GAPPY), CONTAINERS[name](TRUTH)
    filled = imputer(max_features=None).fit_transform(gappy)
    assert type(filled) is type(truth)
    if isinstance(truth, pd.DataFrame):
        assert_frame_equal(filled, truth, check_exact=True)
    else:
        assert filled.schema == truth.schema
        assert filled.equals(truth)
    assert gappy.equals(CONTAINERS[name](GAPPY))


@pytest.mark.parametrize(
    "frame", [pd.DataFrame, polars_case(lambda: pl.DataFrame), pa.table], ids=["pd", "pl", "pa"]
)
@pytest.mark.parametrize("gap", [None, np.nan])
def test_a_new_row_is_filled_whatever_dtype_its_lone_gap_has(frame, gap):
    names = ["key", "text", "day", "fraction", "flag"]
    model = imputer(max_features=1, n_estimators=30).fit(frame({n: TRUTH[n] for n in names}))
    for name in names[1:]:
        filled = model.transform(frame({n: [gap] if n == name else TRUTH[n][1:2] for n in names}))
        assert_allclose(model.encode(filled), model.encode(frame(TRUTH))[1:2], rtol=0.3)


def test_categories_that_are_known_by_how_they_print_come_back_as_objects():
    truth = pd.DataFrame({"key": TRUTH["key"], "bin": pd.cut(TRUTH["key"], 2)})
    for frame in (truth, truth.astype({"bin": "interval"})):
        gappy = frame.assign(bin=frame["bin"].mask(frame.index < 2))
        assert_frame_equal(imputer().fit_transform(gappy), frame)


def test_unseen_categories_stay_and_absent_ones_are_added():
    model = imputer().fit(pd.DataFrame(TRUTH)[["key", "text"]])
    new = pd.DataFrame({"text": pd.Categorical(["Oslo", None]), "extra": 0, "key": [0.0, 1.0]})
    assert model.transform(new).to_dict("list") == {"key": [0.0, 1.0], "text": ["Oslo", "Lima"]}


@pytest.mark.parametrize(
    "convert", [np.float32, np.ma.masked_invalid, sparse.csr_array, torch.tensor, np.ndarray.tolist]
)
def test_matrices_get_their_own_categories_back(convert):
    truth = np.tile([[0.0, 70.0], [1.0, 0.0]], (20, 1))
    gappy = truth.copy()
    gappy[:4, 1] = np.nan
    given = convert(gappy)
    filled = imputer(categorical_features=[1]).fit_transform(given)
    assert isinstance(filled, np.ndarray if isinstance(given, list | np.ndarray) else type(given))
    assert_array_equal(filled.toarray() if sparse.issparse(filled) else filled, truth)


@pytest.mark.parametrize("max_iter", [1, 2])
def test_related_columns_are_filled_far_better_than_by_their_mean(max_iter):
    rng = np.random.default_rng(0)
    hidden = rng.uniform(-2, 2, (1000, 1))
    truth = np.hstack([hidden, hidden**3, np.tanh(hidden), -hidden]) + rng.normal(
        0, 0.05, (1000, 4)
    )
    is_gap = rng.random(truth.shape) < 0.2
    gappy = np.where(is_gap, np.nan, truth)
    filled = ForestImputer(10, max_iter=max_iter, random_state=0).fit(gappy[:600]).transform(gappy)
    assert_array_equal(filled[~is_gap], truth[~is_gap])
    error, plain = ((guess - truth)[600:][is_gap[600:]] for guess in (filled, truth.mean(0)))
    assert error.std() < 0.3 * plain.std()


def test_without_a_forest_a_gap_gets_the_weighted_mean_or_mode():
    frame = pd.DataFrame({"x": [1.0, 4.0, np.inf], "city": ["a", "b", "a"], "none": np.nan})
    model = imputer(skip_complete=True).fit(frame, sample_weight=[1, 5, 1])
    filled = model.transform(frame.mask(np.eye(3, dtype=bool)))
    assert filled["x"].tolist() == pytest.approx([3.5, 4.0, np.inf])
    assert filled["city"].tolist() == ["a", "b", "a"]
    assert filled["none"].isna().all()
    assert_array_equal(imputer().fit_transform([[1.0], [np.nan], [2.0]]), [[1.0], [1.5], [2.0]])
