"""Trees against a search of every split, and against scikit-learn where ties cannot matter."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, special
from sklearn import tree as peer

from tests.trees.support import (
    CATEGORIES,
    assert_same_trees,
    awkward_table,
    every_split,
    on_each_engine,
    target_for,
    trees_of,
)
from torchens import DecisionTreeClassifier, DecisionTreeRegressor, use_engine

IMPURITIES = {
    "gini": lambda shares: 1 - shares @ shares,
    "entropy": lambda shares: special.entr(shares).sum(),
    "error": lambda shares: 1 - shares.max(),
}
TASKS = [("squared_error", 0), *((name, n) for name in IMPURITIES for n in (2, 5))]


def tree_for(criterion, **settings):
    cls = DecisionTreeRegressor if criterion == "squared_error" else DecisionTreeClassifier
    return cls(criterion=criterion, random_state=0, **settings)


def outputs(model, X):
    return getattr(model, "predict_proba", model.predict)(X)


def split_cost(criterion, y, weights, right):
    def cost(y, weights):
        if criterion == "squared_error":
            return weights @ (y - np.average(y, weights=weights)) ** 2
        return weights.sum() * IMPURITIES[criterion](np.bincount(y, weights) / weights.sum())

    return sum(cost(y[side], weights[side]) for side in (right, ~right) if side.any())


@on_each_engine
@pytest.mark.parametrize("least", [1, 20])
@pytest.mark.parametrize(("criterion", "n_classes"), TASKS)
def test_the_root_split_is_the_best_of_all(engine, least, criterion, n_classes):
    X = awkward_table(83)
    y, weights = target_for(X, n_classes), np.random.default_rng(2).lognormal(size=83)
    cases = [(X, []), *((X[:, [column]], []) for column in range(5))]
    if n_classes <= 2 and least == 1:  # Only then is ordering categories by their mean exact.
        cases += [(X, CATEGORIES), (X[:, [5]], [0]), (X[:, [6]], [0])]
    for columns, categories in cases:
        tree = tree_for(criterion, max_depth=1, min_samples_leaf=least)
        with use_engine(engine):
            tree.set_params(categorical_features=categories).fit(columns, y, weights)
            leaves = tree.predict_leaves(columns)
        allowed = (r for r in every_split(columns, categories) if least <= r.sum() <= 83 - least)
        best = min(split_cost(criterion, y, weights, r) for r in [leaves < 0, *allowed])
        assert split_cost(criterion, y, weights, leaves == leaves[0]) == pytest.approx(best)


@on_each_engine
@pytest.mark.parametrize(
    ("criterion", "n_classes", "n_outputs"),
    [("gini", 2, 1), ("gini", 6, 1), ("entropy", 6, 1), *(("squared_error", 0, n) for n in (1, 3))],
)
def test_trees_match_scikit_learn(engine, criterion, n_classes, n_outputs):
    rng = np.random.default_rng(0)
    X = rng.integers(200, size=(1001, 5)).astype(float)
    y = np.squeeze([target_for(X / 99, n_classes, seed) for seed in range(n_outputs)]).T
    weights = rng.integers(1, 10_000, size=1001)  # Unequal weights leave no ties.
    settings = {"max_depth": 5, "min_samples_leaf": 25, "min_samples_split": 70}
    ours = tree_for(criterion, **settings)
    theirs = getattr(peer, type(ours).__name__)(criterion=criterion, random_state=0, **settings)
    theirs.fit(X, y, weights)
    with use_engine(engine):
        ours.fit(X, y, weights)
        for rows in (X, rng.uniform(-9, 209, size=(500, 5))):
            assert_allclose(outputs(ours, rows), outputs(theirs, rows), atol=1e-12)
    assert_allclose(ours.feature_importances_, theirs.feature_importances_, atol=1e-6)
    assert (ours.get_n_leaves(), ours.get_depth()) == (theirs.get_n_leaves(), theirs.get_depth())


@on_each_engine
@pytest.mark.parametrize(("criterion", "n_classes"), TASKS)
def test_a_full_tree_recalls_its_rows_exactly(engine, criterion, n_classes):
    X = awkward_table(201)
    y = target_for(X, n_classes)
    with use_engine(engine):
        tree = tree_for(criterion, max_features=1, categorical_features=CATEGORIES).fit(X, y)
        assert_array_equal(tree.predict(X), y)


@pytest.mark.parametrize(("criterion", "n_classes"), TASKS)
def test_whole_weights_act_as_repeated_rows(criterion, n_classes):
    X = awkward_table(601)
    y, counts = target_for(X, n_classes), np.random.default_rng(2).integers(4, size=601)
    settings = {"max_depth": 6, "max_bins": 20, "categorical_features": CATEGORIES}
    weighted = tree_for(criterion, **settings).fit(X, y, counts)
    repeated = tree_for(criterion, **settings).fit(X.repeat(counts, 0), y.repeat(counts))
    assert_same_trees(trees_of(weighted), trees_of(repeated), rtol=1e-9)


@on_each_engine
def test_sparse_rows_give_the_tree_of_dense_ones(engine):
    X = awkward_table(401)
    y = target_for(X, 3)
    with use_engine(engine):
        dense, stored = (tree_for("gini").fit(rows, y) for rows in (X, sparse.csc_array(X)))
    assert_same_trees(trees_of(stored), trees_of(dense))


@pytest.mark.parametrize(("scale", "offset"), [(2.0**-900, 0), (2.0**900, 0), (1, 2.0**45)])
def test_the_scale_and_offset_of_targets_change_no_split(scale, offset):
    X = awkward_table(201)
    y = (8 * target_for(X, 0)).round()
    plain, moved = (tree_for("squared_error").fit(X, t) for t in (y, y * scale + offset))
    assert_array_equal(moved.predict_leaves(X), plain.predict_leaves(X))
    assert_allclose(moved.feature_importances_, plain.feature_importances_)


def test_an_outlier_costs_other_nodes_no_precision():
    x = np.arange(101.0)
    y = np.where(x == 100, 1e30, 1e-6 * (x > 36))
    assert_array_equal(
        tree_for("squared_error", max_depth=2).fit(x[:, None], y).predict(x[:, None]), y
    )


@pytest.mark.parametrize("criterion", ["gini", "squared_error"])
def test_a_leaf_of_very_light_rows_has_their_mean(criterion):
    X, y, weights = [[0], [1], [1]], [0, 0, 1], [1e25, 1e-300, 1e-300]
    assert_allclose(outputs(tree_for(criterion).fit(X, y, weights), [[1]]), 0.5)


@on_each_engine
def test_all_53_categories_of_a_subset_keep_their_side(engine):
    X = np.arange(53 * 4)[:, None] % 53
    y = X[:, 0] % 3 == 1
    with use_engine(engine):
        for labels in (y, ~y):
            tree = tree_for("gini", max_depth=1, categorical_features=[0]).fit(X, labels)
            assert_array_equal(tree.predict(X), labels)
