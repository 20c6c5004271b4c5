"""Forests against their own members, first principles and scikit-learn."""

from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import ensemble
from sklearn.base import is_classifier
from sklearn.datasets import load_breast_cancer, load_diabetes, load_digits, load_wine
from sklearn.metrics import r2_score

from torchens import RandomForestClassifier, RandomForestRegressor

X, Y = load_wine(return_X_y=True)
both = pytest.mark.parametrize("cls", [RandomForestClassifier, RandomForestRegressor])


def outputs(model, X):
    return model.predict_proba(X) if is_classifier(model) else model.predict(X)


def drawn(forest, x, y):
    """Which rows each tree drew. With a target for each row, a tree recalls exactly those."""
    return np.isclose(forest.predict_members(x), y, rtol=0, atol=1e-9)


@both
def test_predictions_are_the_mean_of_the_members(cls):
    forest = cls(7, min_samples_leaf=3, random_state=0).fit(X[::2], Y[::2])
    each = np.array([outputs(tree, X) for tree in forest.estimators_])
    staged = forest.staged_predict_proba if is_classifier(forest) else forest.staged_predict
    assert len(np.unique(each, axis=0)) == 7
    assert_allclose(outputs(forest, X), each.mean(0))
    assert_allclose(list(staged(X)), [each[:size].mean(0) for size in range(1, 8)])
    assert_allclose(forest.predict_members(X, proba=is_classifier(forest)), each)
    assert_array_equal(forest.predict_members(X), [tree.predict(X) for tree in forest.estimators_])


@both
def test_a_leaf_predicts_the_weighted_mean_of_its_rows(cls):
    weights = np.linspace(1, 3, len(Y))
    forest = cls(4, bootstrap=False, max_features=2, min_samples_leaf=9, random_state=0)
    leaves = forest.fit(X, Y, weights).predict_leaves(X)
    target = np.eye(3)[Y] if is_classifier(forest) else Y
    for tree, leaf in zip(forest.estimators_, leaves.T, strict=True):
        assert_array_equal(tree.predict_leaves(X), leaf)
        mates = leaf[:, None] == leaf
        assert mates.sum(1).min() >= 9
        assert_allclose(outputs(tree, X), [np.average(target, 0, weights * row) for row in mates])


@both
@pytest.mark.parametrize("n_trees", [3, 25])
def test_out_of_bag_predictions_use_the_trees_that_did_not_draw_the_row(cls, n_trees):
    x, y = X[::4], np.random.default_rng(0).permutation(45)
    forest = cls(n_trees, oob_score=True, random_state=0).fit(x, y)
    each = np.array([outputs(tree, x).reshape(45, -1) for tree in forest.estimators_])
    out = ~drawn(forest, x, y)[..., None]
    with np.errstate(invalid="ignore"):
        expected = (each * out).sum(0) / out.sum(0)
    actual = forest.oob_decision_function_ if is_classifier(forest) else forest.oob_prediction_
    assert_allclose(actual, expected.squeeze())


def test_dropped_rows_keep_their_place_out_of_bag():
    kept = np.arange(len(Y)) % 4 > 0
    weighted = RandomForestRegressor(20, oob_score=True, random_state=0).fit(X, Y, kept)
    dropped = RandomForestRegressor(20, oob_score=True, random_state=0).fit(X[kept], Y[kept])
    assert np.isnan(weighted.oob_prediction_[~kept]).all()
    assert_array_equal(weighted.oob_prediction_[kept], dropped.oob_prediction_)
    assert weighted.oob_score_ == dropped.oob_score_


@pytest.mark.parametrize("n_levels", [30, 300, 10**9])
def test_a_text_column_leaks_no_labels_out_of_bag(n_levels):
    rng = np.random.default_rng(0)
    codes, y = rng.integers(n_levels, size=(1500, 1)).astype(str), rng.integers(2, size=1500)
    forest = RandomForestClassifier(30, oob_score=True, random_state=0).fit(codes, y)
    assert forest.oob_score_ == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize(
    ("max_samples", "n_draws"), [(None, 200), (0.25, 50), (1, 1), (600, 600), (1.5, 300)]
)
@pytest.mark.parametrize("heavy", [1, 4])
def test_rows_are_drawn_in_proportion_to_weight(max_samples, n_draws, heavy):
    y, weights = np.arange(200.0), np.resize([1, heavy], 200)
    forest = RandomForestRegressor(60, max_samples=max_samples, random_state=0)
    in_bag = drawn(forest.fit(y[:, None], y, weights), y[:, None], y)
    chances = 1 - (1 - weights[:2] / weights.sum()) ** n_draws
    assert in_bag.sum(1).max() <= n_draws
    assert_allclose(in_bag.reshape(-1, 2).mean(0), chances, atol=0.02)


@pytest.mark.parametrize(
    ("max_features", "count"),
    [(1, 1), (0.01, 1), ("log2", 5), ("sqrt", 6), (0.5, 18), (30, 30), (1.0, 36), (None, 36)],
)
def test_a_split_sees_max_features_columns(max_features, count):
    x = np.random.default_rng(0).normal(size=(60, 36))
    forest = RandomForestClassifier(2000, max_depth=1, max_features=max_features, random_state=0)
    share = forest.fit(x, x[:, 17] > 0).feature_importances_[17]  # It wins whenever it is seen.
    chance = count / 36
    assert share == pytest.approx(chance, abs=4 * np.sqrt(chance * (1 - chance) / 2000) + 1e-6)


@both
def test_importances_match_scikit_learn(cls):
    rng = np.random.default_rng(0)
    x = rng.integers(6, size=(400, 4)) * [1, 1, 1, 0]
    y = (2 * x[:, 0] + x[:, 1] + rng.integers(3, size=400)) // 6
    ours, peer = (
        forest(300, max_depth=4, max_features=None, random_state=0).fit(x, y)
        for forest in (cls, getattr(ensemble, cls.__name__))
    )
    each = [tree.feature_importances_ for tree in ours.estimators_]
    assert_allclose(ours.feature_importances_, np.mean(each, axis=0), rtol=1e-6)
    assert_allclose(ours.feature_importances_, peer.feature_importances_, atol=0.025)
    assert ours.feature_importances_[3] == 0


def test_several_outputs_share_their_splits():
    x, y = load_diabetes(return_X_y=True)
    one, two = (
        RandomForestRegressor(20, max_depth=3, oob_score=True, random_state=0).fit(x, target)
        for target in (y, np.column_stack([y, 5 - y]))
    )
    assert_allclose(two.predict(x), np.column_stack([one.predict(x), 5 - one.predict(x)]))
    assert two.predict_members(x).shape == (20, len(x), 2)
    assert two.oob_score_ == pytest.approx(one.oob_score_)


def test_unrelated_outputs_are_all_learned():
    x = np.random.default_rng(0).uniform(size=(600, 3))
    forest = RandomForestRegressor(20, random_state=0).fit(x[:400], x[:400, :2])
    assert r2_score(x[400:, :2], forest.predict(x[400:]), multioutput="raw_values").min() > 0.98


@pytest.mark.parametrize(
    ("cls", "load"),
    [
        (RandomForestClassifier, load_breast_cancer),
        (RandomForestClassifier, load_digits),
        (RandomForestRegressor, load_diabetes),
    ],
)
def test_scores_are_near_scikit_learns(cls, load):
    x, y = load(return_X_y=True)
    ours, peer = (
        forest(100, oob_score=True, random_state=0).fit(x[::2], y[::2])
        for forest in (cls, getattr(ensemble, cls.__name__))
    )
    margin = 0.02 if is_classifier(ours) else 0.04
    assert ours.score(x[1::2], y[1::2]) > peer.score(x[1::2], y[1::2]) - margin
    assert ours.oob_score_ == pytest.approx(peer.oob_score_, abs=margin)


@both
def test_several_threads_can_predict_at_once(cls):
    forest = cls(30, n_jobs=2, random_state=0).fit(X, Y)
    batches = [np.resize(X[start:], (size, 13)) for start, size in enumerate([1, 20_000, 70] * 4)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda batch: outputs(forest, batch), batches))
    for batch, result in zip(batches, results, strict=True):
        assert_array_equal(result, outputs(forest, batch))


@both
@pytest.mark.parametrize(
    ("name", "value"),
    [
        *product(["n_estimators", "max_depth", "min_samples_leaf"], [0, 2.5, True, "9"]),
        *product(["max_features"], [0, 14, 1.5, "auto", np.nan]),
        *product(["max_samples"], [0, 0.0, -1, "all"]),
        *product(["max_bins"], [1, 256]),
        *product(["bootstrap", "oob_score", "warm_start", "verbose", "n_jobs"], ["no"]),
        *[("criterion", "mse"), ("min_samples_split", 1), ("random_state", -1), ("log_dir", 3)],
    ],
)
def test_bad_settings_are_refused_by_name(cls, name, value):
    with pytest.raises(ValueError, match=f"^{name} must be"):
        cls(**{name: value}).fit(X, Y)


@pytest.mark.parametrize(("name", "value"), [("oob_score", True), ("max_samples", 0.5)])
def test_settings_that_need_a_bootstrap_say_so(name, value):
    with pytest.raises(ValueError, match=f"{name} needs bootstrap=True"):
        RandomForestClassifier(bootstrap=False, **{name: value}).fit(X, Y)
