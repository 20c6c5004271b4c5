"""The network for tables. The shared checks also put it through awkward inputs."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.datasets import load_wine
from sklearn.model_selection import train_test_split

from tests.nets.support import NEW_X, QUICK, X, Y, network
from torchens import DeepEnsembleClassifier, MLPClassifier, MLPRegressor, NeuralClassifier
from torchens.data.dataset import read_dataset
from torchens.features import matrix
from torchens.nets import features


def test_its_defaults_learn_a_small_raw_table():
    train, test, y, y_test = train_test_split(*load_wine(return_X_y=True), random_state=0)
    assert MLPClassifier(random_state=0).fit(train, y).score(test, y_test) > 0.95


def test_one_wild_value_does_not_crush_its_column():
    x = np.random.default_rng(0).normal(size=(400, 1))
    rows = np.where(np.arange(400)[:, None] == 0, 1e9, x)
    model = MLPRegressor(32, **QUICK | {"epochs": 20}).fit(rows, np.sin(3 * x[:, 0]))
    assert model.score(x, np.sin(3 * x[:, 0])) > 0.9


def test_a_prediction_is_the_mean_over_the_heads(device):
    model = MLPClassifier(8, n_heads=3, **QUICK).fit(X, Y)
    (fitted,) = model.networks_.all
    x = fitted.features(torch.tensor(NEW_X, device=device)).float()
    heads = fitted.body.train()(x.repeat(3, 1)).softmax(1).view(3, -1, 3).numpy(force=True)
    assert_allclose(model.predict_proba(NEW_X), heads.mean(0), atol=1e-6)
    assert not np.allclose(heads[0], heads[1], atol=0.01)


def test_features_that_are_made_in_batches_are_the_same(monkeypatch):
    expected = MLPClassifier(8, **QUICK).fit(X, Y).predict_proba(NEW_X)
    monkeypatch.setattr(features, "_MOST_CELLS", 10)
    assert_array_equal(MLPClassifier(8, **QUICK).fit(X, Y).predict_proba(NEW_X), expected)


SPARSE_READERS = {
    "network": MLPClassifier((8, 4), n_heads=3, **QUICK),
    "no hidden layer": MLPClassifier((), **QUICK),
    "batched": DeepEnsembleClassifier(MLPClassifier(4), 2, batched=True, **QUICK),
    "adversarial": DeepEnsembleClassifier(MLPClassifier(4), 1, method="adversarial", **QUICK),
}


@pytest.mark.parametrize("name", SPARSE_READERS)
def test_wide_sparse_rows_give_the_model_of_their_dense_twin(name, monkeypatch):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(100, 1100)) * (rng.random((100, 1100)) < 0.03)
    x[:, :3] = rng.normal([-5, 0, 5], size=(100, 3)) * (rng.random((100, 3)) < [0.9, 0.6, 0.3])
    x[:9, 4], x[50:70] = np.nan, 0
    y, new = x[:, 1] > 0, x[::-1] * 2
    expected = clone(SPARSE_READERS[name]).fit(x, y).predict_proba(new)

    monkeypatch.setattr(matrix, "_LEAST_SPARSE_CELLS", 0)
    model = clone(SPARSE_READERS[name]).fit(sparse.csr_array(x), y)
    assert_allclose(model.predict_proba(new), expected, atol=1e-4)
    for rows in slice(None), slice(30, 50):  # The second have no stored cell.
        assert_allclose(model.predict_proba(sparse.csr_array(new[rows])), expected[rows], atol=1e-4)


@pytest.mark.parametrize("model", [MLPClassifier(8, **QUICK), NeuralClassifier(network(), **QUICK)])
def test_folds_in_one_batch_are_those_fitted_alone(model):
    data = read_dataset(X, Y, classification=True, owner="test")
    folds = [torch.arange(120)[torch.arange(120) % 4 != fold] for fold in range(3)]
    together = model.fit_many([data.take(rows) for rows in folds], [0, 1, 2])
    for seed, rows in enumerate(folds):
        alone = model.set_params(random_state=seed).fit(X[rows], Y[rows])
        assert_allclose(together[seed].predict_proba(NEW_X), alone.predict_proba(NEW_X), atol=1e-4)
