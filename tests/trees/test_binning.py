"""What bins must be, whatever the engine, container or neighbouring columns."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from scipy import sparse

from tests.trees.support import awkward_table, dataset, on_each_engine
from torchens import use_engine
from torchens.trees.binning import BinnedTable
from torchens.trees.engines import engine_for
from torchens.trees.layout import GAP_BIN


def binned(X, max_bins=255, weights=None):
    data = dataset(X, np.zeros(X.shape[0]), weights)
    used, engine = torch.ones(X.shape[1], dtype=torch.bool), engine_for(data.table.device)
    table = BinnedTable(data.table, used, data.weights, max_bins, engine)
    return table.bins, table.ranges


def codes(X, max_bins=255, weights=None):
    return binned(X, max_bins, weights)[0].by_column().T.numpy()


@on_each_engine
@pytest.mark.parametrize("max_bins", [2, 3, 63, 64, 255])
@pytest.mark.parametrize("n_rows", [1, 256, 1501])
def test_bins_are_few_ordered_and_hold_their_ranges(engine, max_bins, n_rows):
    X = awkward_table(n_rows)
    with use_engine(engine):
        bins, ranges = binned(X, max_bins)
    assert_array_equal(bins.by_column().T == GAP_BIN, np.isnan(X))
    for index, (column, code) in enumerate(zip(X.T, bins.by_column().numpy(), strict=True)):
        n_bins, n_values = int(bins.n_bins[index]), len(np.unique(column[code != GAP_BIN]))
        assert n_bins == n_values if n_values <= max_bins else 2 <= n_bins <= max_bins
        own = slice(*ranges.starts[index : index + 2])
        lowest, highest = ranges.lowest[own], ranges.highest[own]
        assert lowest.tolist() == [column[code == k].min() for k in range(n_bins)]
        assert highest.tolist() == [column[code == k].max() for k in range(n_bins)]
        assert (highest[:-1] < lowest[1:]).all()


def test_bins_share_out_the_weight_evenly():
    rng = np.random.default_rng(0)
    x = rng.lognormal(size=5000)
    shares = np.bincount(codes(x[:, None], 10, weights=x)[:, 0], x) / x.sum()
    assert shares == pytest.approx([0.1] * 10, abs=0.01)


@pytest.mark.parametrize("max_bins", [16, 255])
@pytest.mark.parametrize("heavy_share", [0.3, 0.99])
def test_infinities_and_a_heavy_value_have_bins_of_their_own(max_bins, heavy_share):
    rng = np.random.default_rng(0)
    x = np.where(rng.random(50_000) < heavy_share, 0.25, rng.normal(size=50_000))
    x[:2] = -np.inf, np.inf
    code = codes(x[:, None], max_bins)[:, 0]
    for value in (-np.inf, 0.25, np.inf):
        assert set(x[code == code[x == value][0]]) == {value}
    assert code.max() > 0.5 * max_bins  # The rare values keep most of the bins.


@on_each_engine
@pytest.mark.parametrize("weights", [None, np.linspace(0.1, 3, 701)], ids=["even", "weighted"])
def test_sparse_and_float32_columns_are_binned_like_dense_ones(engine, weights):
    X = awkward_table(701).astype(np.float32)
    X[::5, 2], X[::7, 1] = -np.nan, -0.0
    expected = codes(X.astype(float), 32, weights)
    with use_engine(engine):
        for same in (X, sparse.csr_array(X)):
            assert_array_equal(codes(same, 32, weights), expected)


def test_only_ranks_matter():
    X = awkward_table(1501)
    assert_array_equal(codes(np.sinh(40 * X)), codes(X))


def test_a_column_is_binned_the_same_beside_any_other():
    rng = np.random.default_rng(0)
    x = np.where(rng.random(5000) < 0.012, 0.0, rng.normal(size=5000))  # Three bins' worth of 0.
    assert_array_equal(codes(np.c_[x, x > 0])[:, 0], codes(x[:, None])[:, 0])
