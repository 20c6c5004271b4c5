"""Naive Bayes against scikit-learn's two kinds, and against its formula."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.stats import norm
from sklearn import naive_bayes
from sklearn.datasets import load_wine

from torchens import GaussianNB

X, Y = load_wine(return_X_y=True)


@pytest.mark.parametrize("settings", [{}, {"var_smoothing": 0.01}, {"priors": [0.1, 0.2, 0.7]}])
def test_it_is_scikit_learns(settings):
    ours, theirs = GaussianNB(**settings).fit(X, Y), naive_bayes.GaussianNB(**settings).fit(X, Y)
    for name in ("theta_", "var_", "class_prior_", "class_count_", "epsilon_"):
        assert_allclose(getattr(ours, name), getattr(theirs, name), rtol=1e-10)
    for name in ("predict_proba", "predict_log_proba", "predict_joint_log_proba"):
        assert_allclose(getattr(ours, name)(X), getattr(theirs, name)(X), atol=1e-10)


@pytest.mark.parametrize("scale", [False, True])
def test_weighted_moments_are_in_the_columns_units(scale):
    weights = np.random.default_rng(0).lognormal(size=len(Y))
    ours = GaussianNB(var_smoothing=0, scale=scale).fit(X, Y, weights)
    theirs = naive_bayes.GaussianNB(var_smoothing=0).fit(X, Y, weights)
    assert_allclose([ours.theta_, ours.var_], [theirs.theta_, theirs.var_])
    assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-10)


def test_many_classes_have_scikit_learns_moments():
    y, weights = np.arange(len(Y)) % 20, np.random.default_rng(0).lognormal(size=len(Y))
    ours = GaussianNB(var_smoothing=0).fit(X, y, weights)
    theirs = naive_bayes.GaussianNB(var_smoothing=0).fit(X, y, weights)
    assert_allclose([ours.theta_, ours.var_], [theirs.theta_, theirs.var_])
    assert_allclose(ours.class_count_, theirs.class_count_)


def test_a_large_sparse_table_has_scikit_learns_scores_for_its_dense_twin():
    x = sparse.random_array((len(Y), 6000), density=0.05, rng=0, format="csr")
    expected = naive_bayes.GaussianNB().fit(x.toarray(), Y).predict_joint_log_proba(x.toarray())
    assert_allclose(GaussianNB().fit(x, Y).predict_joint_log_proba(x), expected, rtol=1e-6)


def test_categories_are_counted_and_an_unseen_one_is_no_evidence():
    codes = np.column_stack([X[:, 0].round() - 11, X[:, 1] > 2]).astype(int)
    model = GaussianNB(categorical_features=[0, 1]).fit(codes, Y)
    expected = naive_bayes.CategoricalNB().fit(codes, Y).predict_proba(codes)
    assert_allclose(model.predict_proba(codes), expected)
    assert_allclose(model.predict_proba([[99, 99]])[0], np.bincount(Y) / len(Y))


def test_a_gap_is_left_out_of_the_normal_and_counted_instead():
    frame = pd.DataFrame({"x": [1, 3, np.nan, np.nan, 4, 8, 4, 8]})
    model = GaussianNB(var_smoothing=0).fit(frame, [0] * 4 + [1] * 4)
    gap = np.array([3 / 6, 1 / 6])
    odds = np.array([gap, (1 - gap) * norm.pdf(3.5, [2, 6], [1, 2])])
    found = model.predict_proba(pd.DataFrame({"x": [np.nan, 3.5]}))
    assert_allclose(found, odds / odds.sum(1, keepdims=True))
