"""The linear learners against scikit-learn, and against the conditions for an optimum."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import linear_model, svm
from sklearn.datasets import load_breast_cancer, load_wine, make_classification
from sklearn.exceptions import ConvergenceWarning

from torchens import LinearSVC, LogisticRegression, Perceptron, Ridge

RNG = np.random.default_rng(0)
X = RNG.normal(size=(300, 5)) * [1, 3, 0.2, 1, 10] + [0, 5, 0, -2, 1]
VALUES = X @ RNG.normal(size=(5, 3)) / 5 + RNG.normal(size=(300, 3))
WEIGHTS = RNG.lognormal(size=300)


def labels(n_classes):
    return (VALUES - VALUES.mean(0))[:, :n_classes].argmax(1)


def assert_same_model(ours, theirs, x, tolerance):
    method = "predict" if isinstance(ours, Ridge) else "decision_function"
    assert_allclose(ours.coef_, theirs.coef_, atol=tolerance, strict=True)
    assert_allclose(ours.intercept_, theirs.intercept_, atol=tolerance)
    assert_allclose(getattr(ours, method)(x), getattr(theirs, method)(x), atol=tolerance)


def exact_logistic(C=1, **settings):
    return linear_model.LogisticRegression(
        alpha=1 / C, solver="newton-cholesky", tol=1e-12, **settings
    )


def exact_svc(**settings):
    return svm.LinearSVC(tol=1e-12, dual=False, **settings)


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"C": 0.01},
        {"fit_intercept": False},
        {"class_weight": "balanced"},
        {"class_weight": {1: 4}},
    ],
    ids=str,
)
@pytest.mark.parametrize(
    ("cls", "peer"), [(LogisticRegression, exact_logistic), (LinearSVC, exact_svc)]
)
def test_the_optimum_is_scikit_learns(cls, peer, settings, n_classes):
    arguments = X, labels(n_classes), WEIGHTS
    ours, theirs = cls(tol=1e-9, **settings).fit(*arguments), peer(**settings).fit(*arguments)
    assert_same_model(ours, theirs, X, 1e-5)
    if cls is LogisticRegression:
        assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-6)


@pytest.mark.parametrize("load", [load_wine, load_breast_cancer])
def test_the_default_tolerance_reaches_the_optimum_whatever_the_units(load):
    x, y = load(return_X_y=True)
    expected = exact_logistic().fit(x, y).predict_proba(x)
    assert_allclose(LogisticRegression().fit(x, y).predict_proba(x), expected, atol=1e-3)


@pytest.mark.parametrize("shape", [(11_000, 24), (300, 410)], ids=["tall", "wide"])
def test_large_problems_are_solved_as_closely(shape):
    x, y = make_classification(*shape, n_informative=9, n_classes=2, random_state=0)
    expected = exact_logistic(C=0.1).fit(x, y).predict_proba(x)
    assert_allclose(LogisticRegression(C=0.1).fit(x, y).predict_proba(x), expected, atol=1e-3)


@pytest.mark.parametrize("settings", [{"C": np.inf}, {"alpha": 0}], ids=str)
def test_no_penalty_gives_the_odds_of_each_group(settings):
    x, y = np.repeat([[0], [1]], 4, axis=0), [0, 0, 0, 1, 0, 1, 1, 1]
    model = LogisticRegression(**settings).fit(x, y)
    assert_allclose([model.intercept_[0], model.coef_[0, 0]], np.log([1 / 3, 9]), atol=1e-6)


@pytest.mark.parametrize(("width", "n_classes"), [(450, 3), (20_000, 2)], ids=["dense", "sparse"])
def test_a_machine_with_more_columns_than_rows_reaches_the_optimum_at_once(width, n_classes):
    rng = np.random.default_rng(0)
    x = sparse.random_array((60, width), density=80 / width, rng=rng, format="csr")
    x, y = x if width > 450 else x.toarray(), rng.integers(n_classes, size=60)
    ours, theirs = LinearSVC().fit(x, y, WEIGHTS[:60]), exact_svc().fit(x, y, WEIGHTS[:60])
    assert_same_model(ours, theirs, x, 1e-3)
    assert ours.n_iter_ <= 3


def test_many_classes_are_solved_as_closely():
    y = VALUES[:, 0].argsort().argsort() // 15
    expected = exact_logistic().fit(X, y).predict_proba(X)
    assert_allclose(LogisticRegression().fit(X, y).predict_proba(X), expected, atol=1e-3)


@pytest.mark.parametrize("cls", [LogisticRegression, LinearSVC, Ridge])
def test_a_sparse_table_of_zeros_leaves_only_the_intercept(cls):
    y = np.arange(300) % 3 == 0
    model, expected = cls().fit(sparse.csr_array((300, 5000)), y), cls().fit(0 * X, y)
    assert not model.coef_.any()
    assert_allclose(model.intercept_, expected.intercept_, atol=1e-4)


def test_a_gap_in_a_long_table_still_gets_its_stand_in():
    model, x = Ridge().fit(X, VALUES[:, 0]), np.tile(X, (50, 1))
    assert_allclose(model.predict(x), x @ model.coef_ + model.intercept_)
    x[7, 1], filled = np.nan, np.r_[X[7, 0], X[:, 1].mean(), X[7, 2:]]
    assert_allclose(model.predict(x)[7], filled @ model.coef_ + model.intercept_)


def test_the_penalty_cannot_be_given_twice():
    with pytest.raises(ValueError, match=r"alpha.*when C is set"):
        LogisticRegression(C=2, alpha=2).fit(X, labels(2))


@pytest.mark.cpu_only("One thread feeds a card.")
def test_torchs_own_thread_count_does_not_change_the_model():
    x, before, found = np.tile(X, (30, 1)), torch.get_num_threads(), []
    try:
        for n_threads in (1, 2):
            torch.set_num_threads(n_threads)
            found.append(LogisticRegression().fit(x, np.tile(labels(3), 30)).coef_)
    finally:
        torch.set_num_threads(before)
    assert_array_equal(*found)


def test_running_out_of_steps_is_a_warning_and_each_step_is_in_the_history():
    with pytest.warns(ConvergenceWarning, match="max_iter=2"):
        model = LogisticRegression(max_iter=2).fit(X, labels(3))
    first, second = model.history_["train/loss"]
    assert model.n_iter_ == 2
    assert second < first < np.log(3)


@pytest.mark.parametrize("n_rows", [300, 4])
@pytest.mark.parametrize("outputs", [0, slice(None)], ids=["one", "three"])
@pytest.mark.parametrize("settings", [{}, {"alpha": 30}, {"fit_intercept": False}], ids=str)
@pytest.mark.parametrize("is_weighted", [False, True])
def test_ridge_is_scikit_learns(n_rows, outputs, settings, is_weighted):
    arguments = X[:n_rows], VALUES[:n_rows, outputs], WEIGHTS[:n_rows] if is_weighted else None
    theirs = linear_model.Ridge(**settings).fit(*arguments)
    assert_same_model(Ridge(**settings).fit(*arguments), theirs, X, 1e-10)


def test_ridge_sums_a_large_table_in_parts():
    x = np.random.default_rng(1).normal(size=(8500, 21))
    assert_same_model(
        Ridge().fit(x, x[:, -1] ** 3), linear_model.Ridge().fit(x, x[:, -1] ** 3), x, 1e-10
    )


def test_without_a_penalty_equal_columns_share_their_coefficient():
    model = Ridge(0).fit(X[:, [0, 0, 1]], 2 * X[:, 0] - X[:, 1] + 7)
    assert_allclose([*model.coef_, model.intercept_], [1, 1, -1, 7])


@pytest.mark.parametrize("cls", [LogisticRegression, Ridge])
def test_an_offset_costs_no_precision(cls):
    x, y = X.round(), labels(2)
    assert_allclose(cls().fit(x + 1.7e9, y).coef_, cls().fit(x, y).coef_, rtol=1e-5)


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"random_state": 5, "eta0": 0.3, "n_iter_no_change": 2},
        {"shuffle": False, "fit_intercept": False},
        {"class_weight": {1: 4}, "tol": None, "max_iter": 7},
    ],
    ids=str,
)
def test_the_perceptron_makes_scikit_learns_updates(settings, n_classes):
    ours, theirs = (
        cls(**settings).fit(X, labels(n_classes), sample_weight=WEIGHTS)
        for cls in (Perceptron, linear_model.Perceptron)
    )
    assert_same_model(ours, theirs, X, 1e-8)
    assert ours.n_iter_ == theirs.n_iter_


@pytest.mark.parametrize(
    ("cls", "scale"),
    [(LogisticRegression, False), (LinearSVC, True), (Perceptron, False), (Ridge, True)],
)
def test_a_large_sparse_table_gives_the_dense_tables_model(cls, scale):
    x = sparse.random_array((2100, 500), density=0.03, rng=0, format="csr")
    y = x @ np.random.default_rng(0).normal(size=500) > 0
    x.data[7] = np.nan if scale else 1
    settings = {"scale": scale, **({"C": 0.1, "tol": 1e-6} if hasattr(cls, "C") else {})}
    ours, dense = cls(**settings).fit(x, y), cls(**settings).fit(x.toarray(), y)
    assert_same_model(ours, dense, x, 1e-3)
    assert_array_equal(ours.predict(x).round(), ours.predict(x.toarray()).round())


@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize("cls", [Ridge, LogisticRegression, LinearSVC, Perceptron])
def test_forward_has_the_gradient_that_differences_give(cls, scale):
    rows = np.random.default_rng(0).normal(size=(60, 3))
    model = cls(scale=scale).fit(rows, np.arange(60) % 3)
    assert torch.autograd.gradcheck(model, model.encode(rows[:4]).clone().requires_grad_())
