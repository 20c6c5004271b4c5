"""The stump against a search of every split."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

from tests.trees.support import CATEGORIES, awkward_table, every_split, on_each_engine, target_for
from torchens import DecisionStumpClassifier, use_engine

HUGE = np.finfo(float).max


def least_error(X, y, weights, categories=()):
    by_class = np.eye(y.max() + 1)[y] * weights[:, None]
    rights = np.array([np.zeros(len(X), bool), *every_split(X, categories)])
    return weights.sum() - ((rights @ by_class).max(1) + (~rights @ by_class).max(1)).max()


def fitted_error(X, y, weights, categories=None):
    stump = DecisionStumpClassifier(categorical_features=categories).fit(X, y, weights)
    return weights @ (stump.predict(X) != y)


@on_each_engine
@pytest.mark.parametrize("container", [np.asarray, np.float32, sparse.csr_array])
@pytest.mark.parametrize("n_classes", [2, 5])
@pytest.mark.parametrize("n_rows", [1, 2, 7, 128, 129, 701])
def test_error_is_the_least_of_any_threshold(engine, container, n_classes, n_rows):
    X = awkward_table(n_rows, seed=n_rows).astype(np.float32).astype(float)
    y, weights = target_for(X, n_classes), np.random.default_rng(2).lognormal(size=n_rows)
    for columns in [X, *np.hsplit(X, X.shape[1])]:  # Alone, each kind of column has to win.
        with use_engine(engine):
            error = fitted_error(container(columns), y, weights)
        assert error == pytest.approx(least_error(columns, y, weights), abs=1e-9)


@on_each_engine
@pytest.mark.parametrize("common", [-np.inf, -9.0, 0.25, 9.0])
@pytest.mark.parametrize("n_classes", [2, 3])
def test_a_dominant_value_may_lie_anywhere_in_the_order(engine, common, n_classes):
    rng = np.random.default_rng(0)
    X = np.where(rng.random((900, 3)) < 0.6, common, rng.normal(size=(900, 3)))
    X[::11] = np.nan
    weights = rng.random(900)
    for y in (rng.integers(n_classes, size=900), (X[:, 1] == common) * (n_classes - 1)):
        with use_engine(engine):
            assert fitted_error(X, y, weights) == pytest.approx(least_error(X, y, weights))


@on_each_engine
@pytest.mark.parametrize("n_classes", [2, 3, 7])
@pytest.mark.parametrize("seed", range(4))
def test_error_is_the_least_of_any_subset(engine, n_classes, seed):
    X = awkward_table(61, seed)
    y, weights = target_for(X, n_classes, seed), np.random.default_rng(seed).random(61)
    for columns, categories in [(X, CATEGORIES), (X[:, [5]], [0]), (X[:, [6]], [0])]:
        with use_engine(engine):
            error = fitted_error(columns, y, weights, categories)
        assert error == pytest.approx(least_error(columns, y, weights, categories))


@on_each_engine
@pytest.mark.parametrize("last_left", [0, 126, 127, 128, 255, 256, 298])
def test_a_perfect_cut_is_found_at_the_edges_of_blocks(engine, last_left):
    x = np.random.default_rng(0).permutation(300).astype(float)
    with use_engine(engine):
        stump = DecisionStumpClassifier().fit(np.c_[x % 7, x], x <= last_left)
    assert (stump.feature_, stump.threshold_, stump.direction_) == (1, last_left + 0.5, -1)


@on_each_engine
def test_ties_go_to_the_first_feature_and_the_lowest_threshold(engine):
    x = np.arange(4.0)
    with use_engine(engine):
        stump = DecisionStumpClassifier().fit(np.c_[x, x], [0, 1, 0, 1], np.full(4, 0.1))
    assert (stump.feature_, stump.threshold_, stump.direction_) == (0, 0.5, 1)


@on_each_engine
@pytest.mark.parametrize(
    "pair",
    [
        (1.0, np.nextafter(1, 2)),
        (np.nextafter(1, 0), 1.0),
        (0.0, 5e-324),
        (HUGE / 1.5, HUGE),
        (HUGE, np.inf),
        (-np.inf, -HUGE),
        (-np.inf, np.inf),
        (np.inf, np.nan),
    ],
)
def test_any_two_values_are_told_apart(engine, pair):
    X = np.array(pair)[:, None]
    with use_engine(engine):
        assert_array_equal(DecisionStumpClassifier().fit(X, [0, 1]).predict(X), [0, 1])


@pytest.mark.parametrize("y", [[1, 1, 1, 0, 1, 1], [0, 1, 1, 1, 1, 1], [1, 0, 0, 0, 0, 0]])
def test_a_split_that_only_equals_one_class_is_not_made(y):
    X = np.repeat([[0.0], [1.0], [2.0]], 2, axis=0)
    stump = DecisionStumpClassifier().fit(X, y)
    assert stump.threshold_ == np.inf
    assert_array_equal(stump.predict(X), np.median(y))


def test_unseen_categories_and_gaps_follow_the_heavier_side():
    X = np.array([["ash"], ["elm"], ["oak"], ["oak"], ["yew"]])
    stump = DecisionStumpClassifier().fit(X, [1, 0, 1, 1, 0], [1, 9, 1, 1, 1])
    assert stump.categories_ == ("ash", "oak")
    assert_array_equal(stump.predict(np.array([["fir"], [None], ["oak"]])), [0, 0, 1])
