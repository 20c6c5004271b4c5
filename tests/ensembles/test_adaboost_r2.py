"""AdaBoost.R2 against Drucker's description, in NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.tree import DecisionTreeRegressor

from torchens import AdaBoostRegressor

LOSSES = {"linear": lambda e: e, "square": np.square, "exponential": lambda e: 1 - np.exp(-e)}

_rng = np.random.default_rng(0)
X = _rng.integers(20, size=(300, 3)).astype(float)
Y = np.sin(X[:, 0] / 3) + X[:, 1] / 10 + _rng.normal(size=300) / 5


def plain_r2(weights, loss, rate, n_rounds):
    """Yield each round's error, its member's weight, the next row weights and the prediction."""
    answers, alphas, weights = [], [], weights / weights.sum()
    for _ in range(n_rounds):
        answers.append(DecisionTreeRegressor(max_depth=3).fit(X, Y, weights).predict(X))
        misses = abs(answers[-1] - Y)
        losses = LOSSES[loss](misses / misses.max())
        error = weights @ losses
        alphas.append(rate * np.log((1 - error) / error))
        weights = weights * np.exp(-alphas[-1] * (1 - losses))
        weights /= weights.sum()
        median = np.quantile(answers, 0.5, axis=0, weights=alphas, method="inverted_cdf")
        yield error, alphas[-1], weights, median


@pytest.mark.parametrize("weights", [np.ones(300), np.linspace(1, 3, 300)], ids=["even", "uneven"])
@pytest.mark.parametrize("rate", [1.0, 0.3])
@pytest.mark.parametrize("loss", LOSSES)
def test_equals_the_plain_algorithm(loss, rate, weights):
    errors, alphas, row_weights, stages = zip(*plain_r2(weights, loss, rate, 6), strict=True)
    model = AdaBoostRegressor(n_estimators=6, loss=loss, learning_rate=rate).fit(X, Y, weights)
    assert_allclose(model.estimator_errors_, errors, rtol=1e-4)
    assert_allclose(model.estimator_weights_, alphas, rtol=1e-4)
    assert_allclose(list(model.staged_sample_weights(X, Y, weights)), row_weights, rtol=1e-4)
    assert_allclose(list(model.staged_predict(X)), stages, atol=1e-4)
    assert_allclose(model.predict(X), stages[-1], atol=1e-4)


def test_a_perfect_member_ends_the_fit():
    y = (X[:, 0] > 9) * 2.0
    model = AdaBoostRegressor().fit(X, y)
    assert len(model.estimators_) == 1
    assert_allclose(model.predict(X), y, atol=1e-12)


def test_a_warm_start_equals_one_fit():
    model = AdaBoostRegressor(n_estimators=3, warm_start=True).fit(X, Y)
    model.set_params(n_estimators=7).fit(X, Y, eval_set=(X, Y))
    expected = AdaBoostRegressor(n_estimators=7).fit(X, Y).predict(X)
    assert_allclose(model.predict(X), expected)
    assert_allclose(model.history_["eval/rmse"][-1], np.sqrt(np.mean((expected - Y) ** 2)))
