import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats
from sklearn import ensemble

from torchens import IsolationForest
from torchens.data.dataset import read_dataset
from torchens.ensembles.unlabelled.random_trees import sample_rows

SKEWED = np.random.default_rng(0).lognormal(size=(400, 3))


def scores(X, new=None, **settings):
    model = IsolationForest(**{"random_state": 0, **settings}).fit(X)
    return model.score_samples(X if new is None else new)


@pytest.mark.parametrize("settings", [{}, {"max_features": 1, "max_samples": 0.1}], ids=str)
def test_scores_are_scikit_learns_up_to_chance(settings):
    theirs = ensemble.IsolationForest(n_estimators=200, random_state=0, **settings).fit(SKEWED)
    difference = scores(SKEWED, n_estimators=1000, **settings) - theirs.score_samples(SKEWED)
    assert abs(difference.mean()) < 0.005
    assert difference.std() < 0.01


def test_thresholds_are_even_in_value_and_columns_are_drawn_among_those_that_vary():
    X = np.zeros((4, 30))
    X[:, 3] = X[:, 4] = X[:, 20] = [0, 1, 2, 100]
    trees = IsolationForest(900, random_state=0).fit(X).to("cpu").trees_.trees
    roots = trees.node_starts[:-1]
    assert stats.kstest(trees.threshold[roots], stats.uniform(0, 100).cdf).pvalue > 0.001
    assert_allclose(trees.feature[roots].bincount()[[3, 4, 20]], 300, atol=60)


def test_path_lengths_match_a_count_by_hand():
    # The only cut leaves three equal rows, whose usual path is 2 (ln 2 + gamma) - 4 / 3.
    three, four = (2 * (np.log(n - 1) + np.euler_gamma - (n - 1) / n) for n in (3, 4))
    paths = np.array([1 + three] * 3 + [1])
    assert_allclose(scores([[5.0], [5.0], [5.0], [9.0]]), -(2 ** (-paths / four)))


@pytest.mark.parametrize("X", [np.ones((1, 2)), np.ones((9, 2)), np.full((9, 2), np.nan)])
def test_rows_that_cannot_be_parted_are_ordinary(X):
    model = IsolationForest(7).fit(X)
    assert_array_equal(model.score_samples([[1.0, 1.0], [7.0, np.nan]]), -0.5)
    assert_array_equal(model.predict(X), 1)


def test_containers_scales_threads_and_warm_starts_change_nothing():
    X = SKEWED * (SKEWED > 1)
    expected = scores(X, n_estimators=10, max_samples=20)
    for same in (sparse.csr_array(X), sparse.csc_array(X), X * 2.0**-200, torch.tensor(X)):
        assert_array_equal(scores(same, n_estimators=10, max_samples=20), expected)
    assert_array_equal(scores(X, n_estimators=300, n_jobs=2), scores(X, n_estimators=300, n_jobs=1))
    model = IsolationForest(4, max_samples=20, random_state=0, warm_start=True).fit(X)
    assert_array_equal(model.set_params(n_estimators=10).fit(X).score_samples(X), expected)


@pytest.mark.parametrize(
    "column",
    [
        [np.inf, *np.linspace(0, 1, 199)],
        [-np.inf, *np.linspace(0, 1, 199)],
        [np.nan, *np.ones(199)],
        [1_700_000_001, *[1_700_000_000] * 199],
        ["rare", *["a", "b", "c"] * 66, "a"],
        ["rare", *[f"level {i % 66}" for i in range(199)]],
    ],
    ids=["inf", "-inf", "gap", "large", "category", "many categories"],
)
def test_the_odd_row_scores_lowest(column):
    assert scores(pd.DataFrame({"x": column})).argmin() == 0


def test_an_unseen_category_is_as_odd_as_the_rarest():
    frame, new = pd.DataFrame({"x": ["a"] * 90 + ["b"] * 3}), pd.DataFrame({"x": ["a", "b", "z"]})
    common, rare, unseen = scores(frame, new)
    assert unseen == rare < common


def test_contamination_is_a_share_of_the_weight():
    model = IsolationForest(contamination=0.1, random_state=0)
    assert (model.fit_predict(SKEWED) == -1).sum() == 40
    weights = np.where(SKEWED[:, 0] > 2, 5.0, 1.0)
    is_odd = model.fit(SKEWED, sample_weight=weights).predict(SKEWED) == -1
    assert np.average(is_odd, weights=weights) == pytest.approx(0.1, abs=0.007)


@pytest.mark.parametrize("bootstrap", [False, True])
@pytest.mark.parametrize("weights", [None, np.arange(1, 8) / 10])
def test_rows_are_drawn_in_proportion_to_their_weight(weights, bootstrap):
    data = read_dataset(SKEWED[:7], None, weights, classification=None, owner="")
    rows = sample_rows(data, torch.arange(4000), 5, bootstrap)
    expected = np.full(7, 1 / 7) if weights is None else weights / weights.sum()
    assert_allclose(rows.flatten().bincount() / rows.numel(), expected, atol=0.01)
    if weights is None:
        assert bool((rows.sort().values.diff() == 0).any()) == bootstrap


def test_each_tree_is_a_forest_of_one():
    model = IsolationForest(5, random_state=0).fit(SKEWED)
    each = [tree.score_samples(SKEWED) for tree in model.estimators_]
    assert_allclose(-stats.gmean(np.negative(each)), model.score_samples(SKEWED))
    assert_array_equal(each[0], scores(SKEWED, n_estimators=1))
