"""Trees and forests with `max_leaf_nodes` split the leaves that scikit-learn's do."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import ensemble, tree

import torchens
from tests.trees.support import on_each_engine, trees_of

_rng = np.random.default_rng(0)
X = _rng.integers(30, size=(500, 4)).astype(float)
Y = np.sin(X[:, 0] / 4) + X[:, 1] * X[:, 2] / 300 + _rng.normal(size=500) / 2
WEIGHTS = _rng.uniform(0.5, 2, 500)  # So that no two splits tie.


@on_each_engine
@pytest.mark.parametrize(
    "limits",
    [
        {"max_leaf_nodes": 2},
        {"max_leaf_nodes": 13},
        {"max_leaf_nodes": 11, "max_depth": 4},
        {"max_leaf_nodes": 999, "min_samples_leaf": 40},
    ],
    ids=str,
)
@pytest.mark.parametrize("task", ["Classifier", "Regressor"])
@pytest.mark.parametrize("kind", ["DecisionTree", "RandomForest"])
def test_equals_scikit_learn(engine, kind, task, limits):
    is_forest, is_class = kind == "RandomForest", task == "Classifier"
    if is_forest:
        limits = limits | {"n_estimators": 2, "bootstrap": False, "max_features": None}
    y, method = (np.digitize(Y, [0, 1]), "predict_proba") if is_class else (Y, "predict")
    with torchens.use_engine(engine):
        ours, theirs = (
            getattr(getattr(home, kind + task)(**limits).fit(X, y, WEIGHTS), method)(X)
            for home in (torchens, ensemble if is_forest else tree)
        )
    assert_allclose(ours, theirs, atol=1e-5)


@on_each_engine
def test_every_tree_of_a_forest_has_the_leaves_asked_for(engine):
    with torchens.use_engine(engine):
        forest = torchens.RandomForestRegressor(5, max_leaf_nodes=9, random_state=0).fit(X, Y)
    assert (trees_of(forest).node_starts.diff() + 1).tolist() == [9] * 5
