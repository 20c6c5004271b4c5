"""A seed gives one boosted model, whatever the engine, the threads or the form of the table."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from tests.trees.engines.modes import CARD, PretendCard
from tests.trees.support import CATEGORIES, assert_same_trees, awkward_table, target_for, trees_of
from torchens import GradientBoostingClassifier, GradientBoostingRegressor, use_engine

CPU_KERNELS = "torchens.trees.engines.numba.boosting"
CASES = {  # The number of classes, or minus the number of outputs, and the settings.
    "by depth": (2, {"max_depth": 4, "random_splits": 0, "max_features": None}),
    "best first": (-1, {"max_leaf_nodes": 9, "random_splits": 0}),
    "both limits": (2, {"max_leaf_nodes": 7, "max_depth": 3, "min_samples_leaf": 30}),
    "no limit": (-1, {"max_leaf_nodes": None, "min_samples_leaf": 25, "l2_regularization": 0}),
    "random splits": (2, {"random_splits": 1.0, "max_bins": 9}),
    "subsample": (-1, {"subsample": 0.6}),
    "many classes": (4, {"max_depth": 3, "vector_leaves": False}),
    "vector leaves": (5, {"vector_leaves": True, "min_samples_leaf": 4}),
    "two outputs": (-2, {"vector_leaves": True, "min_samples_leaf": 1}),
    "monotonic": (2, {"monotonic_cst": {0: 1, 2: -1, 4: 1}}),
    "interactions": (-1, {"interaction_cst": [[0, 1, 5], [1, 2]]}),
    "quantiles": (-1, {"loss": "quantile", "quantile": [0.2, 0.9], "monotonic_cst": {0: 1}}),
    "huber": (-1, {"loss": "huber"}),
    "custom": (-1, {"loss": lambda raw, y: (raw - y).cosh().log()}),
    "held out": (2, {"early_stopping": True, "cv": 2, "metric": "roc_auc"}),
}


def table(n_rows, seed=0):
    """The awkward columns, then a one-hot block."""
    return np.c_[awkward_table(n_rows, seed), np.eye(20)[np.arange(n_rows) * 7 % 20]]


def fit(case, X, weights=None, as_sparse=False, **more):
    width, settings = CASES[case]
    if width > 0:
        cls, y = GradientBoostingClassifier, target_for(X, width)
    else:
        cls = GradientBoostingRegressor
        y = np.stack([target_for(X, 0, seed) for seed in range(-width)], axis=1)
    rng = np.random.default_rng(0)
    weights = {"real": rng.lognormal(size=len(X)), "whole": rng.integers(4, size=len(X))}.get(
        weights
    )
    common = {"n_estimators": 3, "random_state": 0, "categorical_features": CATEGORIES}
    model = cls(**common | settings | more)
    return model.fit(sparse.csr_array(X) if as_sparse else X, y, weights)


@pytest.mark.parametrize("weights", [None, "real", "whole"])
@pytest.mark.parametrize("case", CASES)
def test_engines_grow_the_same_trees(case, weights):
    X = table(515)
    with use_engine("tensor"):
        plain = fit(case, X, weights)
    assert_same_trees(trees_of(fit(case, X, weights)), trees_of(plain), rtol=1e-6)


@pytest.mark.parametrize("as_sparse", [False, True], ids=["dense", "sparse"])
@pytest.mark.parametrize("case", CASES)
def test_threads_and_sparse_input_change_nothing(monkeypatch, case, as_sparse):
    monkeypatch.setattr(f"{CPU_KERNELS}._LEAST_WORK", 1)
    X, more = table(4100), {"categorical_features": None} if as_sparse else {}
    expected = trees_of(fit(case, X, "real", n_jobs=1, **more))
    for n_jobs in (2, 3):
        actual = fit(case, X, "real", as_sparse, n_jobs=n_jobs, **more)
        assert_same_trees(trees_of(actual), expected)


def test_engines_agree_on_a_wide_sparse_table():
    X = sparse.random_array((300, 400), density=0.05, rng=0).toarray()
    X[:, 50::3] = 0
    X[:, ::2] *= -1
    settings = {"as_sparse": True, "categorical_features": None}
    with use_engine("tensor"):
        plain = fit("by depth", X, **settings)
    assert_same_trees(trees_of(fit("by depth", X, **settings)), trees_of(plain), rtol=1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("case", ["by depth", "best first", "many classes", "vector leaves"])
def test_a_batch_is_predicted_as_its_rows_are(case, dtype):
    model = fit(case, awkward_table(600), n_estimators=12)
    trees, X = trees_of(model), awkward_table(333, seed=1).astype(dtype)
    X[::11, 5], X[::13, 0] = 17, np.nan  # An unseen category, and gaps where there were none.
    cuts = zip(trees.feature.tolist(), trees.threshold.tolist(), strict=True)
    cuts = [(column, cut) for column, cut in cuts if column < 5 and abs(cut) < 1e30]
    for place, (column, cut) in enumerate(cuts[:100]):
        on = dtype(cut)
        X[3 * place : 3 * place + 3, column] = np.nextafter(on, dtype([-np.inf, on, np.inf]))
    x = model.encode(X).to(torch.from_numpy(X).dtype)
    batch = model(x)
    torch.testing.assert_close(batch, torch.cat([model(row[None]) for row in x]))
    with use_engine("tensor"):
        torch.testing.assert_close(batch, model(x))


@pytest.mark.parametrize("form", [sparse.csr_array, sparse.csc_array])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int8])
def test_sparse_rows_are_predicted_as_dense_ones(monkeypatch, form, dtype):
    monkeypatch.setattr("torchens.trees.engines.numba._LEAST_WORK", 1)
    model = fit("many classes", table(600), categorical_features=None, n_jobs=2)
    X = table(333, seed=1)
    X = (np.nan_to_num(X).clip(-9, 9) if dtype is np.int8 else X).astype(dtype)
    assert_array_equal(model.predict_proba(form(X)), model.predict_proba(X))


@pytest.mark.parametrize("n_leaves", [256, 257])
def test_large_trees_are_predicted_alike(n_leaves):
    X = awkward_table(900)
    model = fit("best first", X, max_leaf_nodes=n_leaves, min_samples_leaf=1, l2_regularization=0)
    assert trees_of(model).count_leaves().tolist() == [n_leaves] * 3
    with use_engine("tensor"):
        expected = model.predict(X)
    assert_allclose(model.predict(X), expected, atol=1e-12)


@pytest.mark.parametrize("case", CASES)
def test_training_scores_are_what_the_trees_predict(case):
    X = table(515)
    model = fit(case, X, early_stopping=False)
    width = CASES[case][0]
    if width > 0:
        expected = -np.log(model.predict_proba(X)[np.arange(515), target_for(X, width)]).mean()
    else:
        y = np.stack([target_for(X, 0, seed) for seed in range(-width)], axis=1)
        errors = y - model.predict_members(X).sum(0).reshape(515, -1)
        shares = np.array([0.2, 0.9])
        losses = {
            "quantiles": np.maximum(errors * shares, errors * (shares - 1)),
            "huber": abs(errors),
            "custom": np.log(np.cosh(errors)),
        }
        expected = losses.get(case, errors**2 / 2).sum(1).mean()
    assert_allclose(model.history_["train/loss"][-1], expected, rtol=1e-6)


@pytest.mark.parametrize("case", CASES)
def test_host_and_device_tensors_are_never_mixed(case):
    X, settings = table(120), {"n_estimators": 2, "max_depth": 2}
    with use_engine("tensor"):
        on_host = fit(case, X, "real", **settings)
    with PretendCard(), use_engine("tensor"):
        model = fit(case, X, "real", device="cuda", **settings)
        assert {buffer.device for buffer in model.buffers()} == {CARD}
        predicted = model.predict(X)
        model.to("cpu")
    assert_same_trees(trees_of(model), trees_of(on_host))
    assert_array_equal(predicted, on_host.predict(X))


@pytest.mark.parametrize("dtype", [bool, np.int64, np.float32])
@pytest.mark.parametrize("order", ["C", "F"])
def test_thin_dense_columns_give_the_model_that_they_would_as_bytes(monkeypatch, dtype, order):
    X = np.asarray(np.eye(40)[np.arange(900) * 7 % 40], dtype, order)
    if dtype is np.float32:
        X[::50, 3], X[::31, 4] = np.nan, -2.5
    model = GradientBoostingRegressor(n_estimators=3, random_state=0)
    y = target_for(X.astype(float), 0)
    thinned = trees_of(model.fit(X, y))
    monkeypatch.setattr("torchens.trees.thinning._MOST_SHARE", 0)
    assert_same_trees(thinned, trees_of(model.fit(X, y)))
