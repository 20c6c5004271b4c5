"""What holds for any table, tried on random ones with gaps, categories and dates."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone, is_regressor

import torchens as te
from tests.zoo import MAKERS, answer, tiny_network
from torchens.trees import levels

SEEDS = range(4)
# Left to itself, boosting draws columns and cuts, and sizes its trees by the number of rows.
_FIXED = {"max_depth": 3, "min_samples_leaf": 1, "max_features": None, "random_splits": 0}
ORDINARY_TREES = {
    "stump": te.DecisionStumpClassifier(),
    "tree": te.DecisionTreeClassifier(),
    "tree of values": te.DecisionTreeRegressor(max_depth=5),
    "forest": te.RandomForestClassifier(3, bootstrap=False),
    "boosting": te.GradientBoostingClassifier(n_estimators=3, **_FIXED),
    "median boosting": te.GradientBoostingRegressor(
        n_estimators=3, loss="absolute_error", **_FIXED
    ),
    "adaboost": te.AdaBoostClassifier(n_estimators=4),
    "adaboost.r2": te.AdaBoostRegressor(n_estimators=3),
}
UNSAMPLED = ORDINARY_TREES | {
    "extra trees": te.ExtraTreesRegressor(3),
    "bayes": te.GaussianNB(),
    "ridge": te.Ridge(),
    "logistic": te.LogisticRegression(tol=1e-9, max_iter=1000),
    "bag": te.BaggingRegressor(te.Ridge(), 2, bootstrap=False),
}
_NUMBERS = {"normal": lambda z: z, "whole": lambda z: (3 * z).round(), "skewed": lambda z: 20**z}
_OTHERS = {
    # Up to eight categories are split by subsets for any number of rows.
    "text": lambda z: np.char.add("level ", (2 * z).clip(-3, 4).astype(int).astype(str)),
    "date": lambda z: pd.Timestamp("2024-01-01") + pd.to_timedelta((50 * z).round(), "D"),
    "flag": lambda z: z > 0,
}


@cache
def random_table(seed, with_many_levels=False):
    """Every kind of column in a random order, and values that depend on them all.

    Many levels become statistics of random folds, so a fit to them does sample.
    """
    rng = np.random.default_rng(seed)
    kinds = _NUMBERS | _OTHERS
    if with_many_levels:
        kinds |= {"many": lambda z: (25 * z).astype(int).astype(str)}
    n_rows, columns = [60, 700, 20, 200][seed % 4], {}
    hidden = rng.normal(size=(len(kinds), n_rows))
    for name, z in zip(rng.permutation(list(kinds)).tolist(), hidden, strict=True):
        is_gap = rng.random(n_rows) < rng.choice([0, 0.1, 0.5])
        columns[name] = pd.Series(kinds[name](z)).mask(is_gap)
    return pd.DataFrame(columns), rng.normal(size=len(kinds)) @ hidden


def target_for(model, values, seed):
    cuts = np.quantile(values, [0.3, 0.7] if seed % 2 else [0.5])
    return values if is_regressor(model) else np.digitize(values, cuts)


def fitted(model, *rows):
    return clone(model).set_params(random_state=0).fit(*rows)


@pytest.mark.parametrize("name", UNSAMPLED)
def test_whole_weights_are_repeated_rows(name):
    for seed in SEEDS:
        model, (X, values) = UNSAMPLED[name], random_table(seed)
        y, counts = target_for(model, values, seed), np.random.default_rng(seed).choice(4, len(X))
        rows = np.arange(len(X)).repeat(counts)
        expected = answer(fitted(model, X.iloc[rows], y[rows]), X)
        assert_allclose(answer(fitted(model, X, y, counts), X), expected, atol=1e-5)


@pytest.mark.parametrize("name", ORDINARY_TREES)
def test_a_rising_function_of_each_column_keeps_the_training_predictions(name, monkeypatch):
    # A row is learned by its category's mean in other folds, but predicted by the mean in all. It
    # may then reach a node as a new row does, between two values whose midpoint is the threshold.
    # Only that is set aside: here both are the mean in all folds.
    def in_sample(data, column, *arguments):
        codes = data.table.column(column).nan_to_num(data.table.levels[column]).long()
        return [(means, means[codes]) for means, _ in derive(data, column, *arguments)]

    derive = levels._derive
    monkeypatch.setattr(levels, "_derive", in_sample)
    for seed in range(6):
        model, (X, values) = ORDINARY_TREES[name], random_table(seed, with_many_levels=True)
        y = target_for(model, values, seed)
        bent = X.assign(**{column: 5 * np.arcsinh(X[column]) ** 3 + 2 for column in _NUMBERS})
        assert_array_equal(answer(fitted(model, bent, y), bent), answer(fitted(model, X, y), X))


@pytest.mark.parametrize(
    ("seed", "name"), [pair for pair in enumerate(MAKERS) if pair[1] != "prefit vote"]
)
def test_neither_saving_nor_the_order_of_columns_changes_an_answer(seed, name, tmp_path, device):
    model, (X, values) = MAKERS[name](), random_table(seed, with_many_levels=True)
    model = fitted(model, X, target_for(model, values, seed))
    model.save(tmp_path / "model")
    loaded = te.load(tmp_path / "model", device, tiny_network)
    reordered = random_table(seed + 100, with_many_levels=True)[0]
    assert list(reordered) != list(X)
    expected = answer(model, reordered[list(X)])
    assert_array_equal(answer(model, reordered), expected)
    assert_array_equal(answer(loaded, reordered), expected)
