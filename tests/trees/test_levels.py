"""Columns with thousands of categories: learned if they tell something, harmless if not."""

import numpy as np
import pytest
from sklearn import ensemble
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import TargetEncoder

from torchens import (
    AdaBoostClassifier,
    DecisionStumpClassifier,
    RandomForestClassifier,
    RandomForestRegressor,
)

N_ROWS = 12_000
TRAIN, TEST = slice(8000), slice(8000, None)
FOLDS = KFold(5)
FOREST = RandomForestClassifier(40, oob_score=True, categorical_features=[0], random_state=0)


def held_out_score(model, X, y):
    return model.fit(X[TRAIN], y[TRAIN]).score(X[TEST], y[TEST])


def with_noise(labels, n_classes, rng):
    return np.where(rng.random(N_ROWS) < 0.2, rng.integers(n_classes, size=N_ROWS), labels)


@pytest.mark.parametrize("model", [FOREST, AdaBoostClassifier(categorical_features=[0])], ids=type)
@pytest.mark.parametrize("n_levels", [300, 3000, N_ROWS])
def test_meaningless_levels_cost_no_accuracy(model, n_levels):
    rng = np.random.default_rng(0)
    X = np.c_[rng.permutation(N_ROWS) % n_levels, rng.normal(size=(N_ROWS, 4))]
    y = with_noise(X[:, 1] + X[:, 2] > 0, 2, rng)
    model, without = clone(model), clone(model).set_params(categorical_features=None)
    score = held_out_score(model, X, y)
    assert score == pytest.approx(held_out_score(without, X[:, 1:], y), abs=0.01)
    assert getattr(model, "oob_score_", score) == pytest.approx(score, abs=0.02)


@pytest.mark.parametrize("n_levels", [300, 3000, N_ROWS])
def test_random_labels_stay_unpredictable_out_of_bag(n_levels):
    rng = np.random.default_rng(0)
    X, y = rng.permutation(N_ROWS)[:, None] % n_levels, rng.integers(2, size=N_ROWS)
    assert clone(FOREST).fit(X, y).oob_score_ == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize(("n_levels", "n_classes"), [(2000, 2), (1000, 5), (500, 30)])
def test_telling_levels_are_learned_as_well_as_by_target_encoding(n_levels, n_classes):
    rng = np.random.default_rng(0)
    level = rng.integers(n_levels, size=N_ROWS)
    y = with_noise(rng.integers(n_classes, size=n_levels)[level], n_classes, rng)
    X, forest = np.c_[level, rng.normal(size=N_ROWS)], clone(FOREST)
    encoder = make_column_transformer((TargetEncoder(cv=FOLDS), [0]), remainder="passthrough")
    peer = make_pipeline(encoder, ensemble.RandomForestClassifier(20, random_state=0))
    assert held_out_score(forest, X, y) > held_out_score(peer, X, y) - 0.02
    assert forest.feature_importances_[0] > 0.6


def test_level_effects_are_learned_in_regression_beside_a_large_offset():
    rng = np.random.default_rng(0)
    level = rng.integers(1000, size=N_ROWS)
    y = 1e9 + rng.normal(size=1000)[level] + 0.3 * rng.normal(size=N_ROWS)
    forest = RandomForestRegressor(20, categorical_features=[0], random_state=0)
    assert held_out_score(forest, level[:, None], y) > 0.87  # The noise allows 0.917.


def test_a_stump_names_the_levels_that_it_sends_right():
    level = np.arange(4000) % 200
    stump = DecisionStumpClassifier(categorical_features=[1], random_state=0)
    stump.fit(np.c_[level % 2, level], level % 3 == 0)
    assert (stump.feature_, stump.categories_) == (1, tuple(range(0, 200, 3)))
