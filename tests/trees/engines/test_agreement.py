"""A seed gives one model, whatever the engine, the number of threads or the size of chunks."""

import math

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats
from sklearn.base import clone, is_classifier

from tests.trees.support import (
    CATEGORIES,
    ENGINES,
    assert_same_trees,
    awkward_table,
    on_each_engine,
    target_for,
    trees_of,
)
from torchens import (
    AdaBoostClassifier,
    BaggingClassifier,
    DecisionStumpClassifier,
    DecisionTreeClassifier,
    DecisionTreeRegressor,
    ExtraTreesClassifier,
    ExtraTreesRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
    use_engine,
)
from torchens.core import threads
from torchens.trees.engines import Engine, engine_for

CASES = {  # A model, and its number of classes or outputs.
    "gini": (DecisionTreeClassifier(), 2),
    "gini, many classes": (
        DecisionTreeClassifier(min_samples_leaf=3, min_weight_fraction_leaf=0.005),
        23,
    ),
    "entropy": (DecisionTreeClassifier(criterion="entropy", max_features=2), 2),
    "entropy, many classes": (DecisionTreeClassifier(criterion="entropy", max_bins=7), 9),
    "error": (DecisionTreeClassifier(criterion="error", max_depth=9), 3),
    "squared error": (DecisionTreeRegressor(min_samples_split=5), 1),
    "three outputs": (DecisionTreeRegressor(min_samples_leaf=2), 3),
    "forest": (RandomForestClassifier(5, oob_score=True), 4),
    "forest of every row": (RandomForestClassifier(3, bootstrap=False, max_features=1), 2),
    "regression forest": (RandomForestRegressor(3, max_samples=0.5, oob_score=True), 2),
    "extra forest": (ExtraTreesClassifier(3, max_features=4, min_weight_fraction_leaf=0.1), 2),
    "extra forest, many classes": (ExtraTreesClassifier(2, criterion="entropy"), 5),
    "extra regression forest": (ExtraTreesRegressor(2, min_samples_leaf=2), 1),
    "oblique forest": (RandomForestRegressor(2, max_features=2, oblique=True), 1),
    "bagged trees": (
        BaggingClassifier(DecisionTreeClassifier(max_depth=3, max_features=3), 2, max_features=0.6),
        3,
    ),
    "bagged stumps": (BaggingClassifier(DecisionStumpClassifier(), oob_score=True), 2),
    "stumps": (AdaBoostClassifier(n_estimators=20), 2),
    "stumps, many classes": (AdaBoostClassifier(n_estimators=9), 4),
    "resampled stumps": (AdaBoostClassifier(n_estimators=9, resample=True), 2),
    "boosted trees": (AdaBoostClassifier(DecisionTreeClassifier(max_depth=3), n_estimators=4), 3),
}


def fit(case, X, weighted=False, **settings):
    model, width = CASES[case]
    if is_classifier(model):
        y = target_for(X, width)
    else:
        y = np.stack([target_for(X, 0, seed) for seed in range(width)], axis=1)
    weights = np.random.default_rng(0).lognormal(size=len(X)) if weighted else None
    model = clone(model).set_params(random_state=0, categorical_features=CATEGORIES, **settings)
    return model.fit(X, y, weights)


def with_each_engine(function):
    return [use_engine(engine)(function)() for engine in ENGINES]


@pytest.mark.parametrize("weighted", [False, True], ids=["even", "weighted"])
@pytest.mark.parametrize("case", CASES)
def test_engines_grow_the_same_trees_and_predict_alike(case, weighted):
    X = awkward_table(515)
    compiled, plain = with_each_engine(lambda: fit(case, X, weighted))
    assert_same_trees(trees_of(plain), trees_of(compiled))
    for name, values in compiled.history_.items():
        assert_allclose(plain.history_[name], values, rtol=1e-12)

    x = compiled.encode(awkward_table(1030, seed=1))
    x[:6, 5] = torch.tensor([math.nan, -1, 52, 53, 64, math.inf])  # No category that fit saw.
    assert_allclose(*with_each_engine(lambda: compiled(x)), atol=1e-12)
    if hasattr(compiled, "predict_leaves"):
        assert_array_equal(*with_each_engine(lambda: compiled.predict_leaves(X)))


@pytest.mark.parametrize("case", ["gini", "three outputs", "forest", "stumps"])
def test_engines_agree_on_a_wide_table_of_mostly_constant_columns(case):
    rng = np.random.default_rng(0)
    others = rng.normal(size=(131, 600)) * (rng.random(600) < 0.1)
    X = np.c_[awkward_table(131), others]
    assert_same_trees(*with_each_engine(lambda: trees_of(fit(case, X))))


@pytest.mark.parametrize("case", [case for case in CASES if "stump" not in case])
def test_a_sparse_tables_stored_cells_give_the_dense_tables_trees(monkeypatch, case):
    monkeypatch.setattr("torchens.trees.engines.numba._FEW_CELLS", 0)
    monkeypatch.setattr("torchens.trees.packed._NARROWED_CELLS", -math.inf)
    rng, (model, width) = np.random.default_rng(0), CASES[case]
    X = rng.normal(size=(211, 130)).round(1) * (rng.random((211, 130)) < 0.04)
    X[:, 0], X[:, 1] = rng.integers(1, 4, 211), 0  # No zeros, and nothing else.
    X[::7, 2:6] = math.nan
    y = rng.integers(width, size=211) if is_classifier(model) else rng.normal(size=(211, width))
    dense, stored = (
        clone(model).set_params(random_state=0).fit(table, y) for table in (X, sparse.csr_array(X))
    )
    assert_same_trees(trees_of(stored), trees_of(dense))
    assert_array_equal(stored.predict(sparse.csr_array(X[::-1])), dense.predict(X[::-1]))


def test_engines_agree_on_a_long_table_with_a_fairly_common_value():
    X = awkward_table(40_000)
    X[::83, 0] = 0.0
    assert_same_trees(*with_each_engine(lambda: trees_of(fit("gini", X, max_depth=6))))


@pytest.mark.parametrize("case", ["gini, many classes", "three outputs", "forest"])
def test_tiny_chunks_change_no_tree(monkeypatch, case):
    X = awkward_table(67)
    expected = trees_of(fit(case, X, weighted=True))
    monkeypatch.setattr(Engine, "chunk_cells", 150)
    monkeypatch.setattr(Engine, "batch_samples", 150)
    with use_engine("tensor"):
        assert_same_trees(trees_of(fit(case, X, weighted=True)), expected)


@pytest.mark.parametrize("case", CASES)
def test_one_and_two_threads_grow_the_same_trees(monkeypatch, case):
    shared, run = set(), threads.run

    def spy(task, items):
        shared.add((task.__name__, len(items)))
        return run(task, items)

    monkeypatch.setattr("torchens.trees.engines.numba._LEAST_WORK", 1)
    monkeypatch.setattr(type(engine_for(torch.device("cpu"))), "chunk_cells", 1)
    monkeypatch.setattr(threads, "run", spy)
    X = awkward_table(5003)
    one, two = (fit(case, X, weighted=True, n_jobs=n_jobs) for n_jobs in (1, 2))
    assert_same_trees(trees_of(two), trees_of(one))
    assert_array_equal(two(two.encode(X)), one(one.encode(X)))
    assert {("score" if "stumps" in case else "search", 2), ("add", 2)} <= shared


def test_threads_that_share_out_a_forest_grow_the_same_trees():
    X = awkward_table(30_011)
    one, two = (fit("forest", X, n_estimators=9, n_jobs=n_jobs) for n_jobs in (1, 2))
    assert_same_trees(trees_of(two), trees_of(one))
    assert_array_equal(two.oob_decision_function_, one.oob_decision_function_)


@on_each_engine
def test_an_empty_batch_has_empty_outputs(engine):
    forest = fit("forest", awkward_table(67))
    with use_engine(engine):
        assert forest(torch.empty(0, 9)).shape == (0, 4)


def bootstraps(n_keys, n_draws, n_rows, odds=None):
    keys = torch.arange(n_keys)
    compiled, plain = with_each_engine(
        lambda: engine_for(keys.device).bootstrap(keys, n_draws, n_rows, odds)
    )
    assert_array_equal(compiled, plain)
    assert (compiled.sum(1) == n_draws).all()
    return compiled


def test_a_bootstrap_sample_holds_63_percent_of_the_rows():
    shares = (bootstraps(20, 10_007, 10_007) > 0).double().mean(1)
    assert shares.tolist() == pytest.approx([1 - 1 / math.e] * 20, abs=0.012)


@pytest.mark.parametrize("unit", [1, 2**26])
def test_rows_are_drawn_in_proportion_to_their_weights(unit):
    weights = torch.tensor([0, 1, 7, 0, 0, 2, 5, 0])
    counts = bootstraps(30, 1025, 8, (unit * weights).cumsum(0)).sum(0)
    assert counts[weights == 0].sum() == 0
    expected = 30 * 1025 * weights[weights > 0].double() / 15
    assert stats.chisquare(counts[weights > 0], expected).pvalue > 0.001


def test_a_model_can_be_mapped_over_batches():
    forest = fit("forest", awkward_table(67))
    x = forest.encode(awkward_table(12, seed=1))
    torch.testing.assert_close(torch.vmap(forest)(x.view(3, 4, 9)).flatten(0, 1), forest(x))
