"""Small members whose right answers are known."""

from typing import ClassVar

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin


def classes(n_rows=200, n_classes=2, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, 4))
    signal = X[:, 0] + X[:, 1] + rng.normal(0, 0.6, n_rows)
    return X, np.digitize(signal, np.linspace(-2, 2, n_classes + 1)[1:-1])


def values(n_rows=200, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, 4))
    return X, X[:, 0] + np.abs(X[:, 1]) + rng.normal(0, 0.2, n_rows)


class Says(ClassifierMixin, BaseEstimator):
    """A trained model that gives every row the same probabilities."""

    def __init__(self, labels, chances):
        self.labels, self.chances, self.classes_ = labels, chances, np.array(labels)

    def predict_proba(self, X):
        return np.tile(self.chances, (np.shape(X)[0], 1))

    def predict(self, X):
        return self.classes_[self.predict_proba(X).argmax(1)]


class Spy(RegressorMixin, BaseEstimator):
    """Predicts the largest first column that it has learned, and records its fits."""

    fits: ClassVar[list] = []

    def fit(self, X, y, sample_weight=None, groups=None):
        self.fits.append({"X": np.array(X), "weights": sample_weight, "groups": groups})
        self.latest_ = np.max(np.array(X)[:, 0])
        return self

    def predict(self, X):
        return np.full(len(X), self.latest_)


class Broken(BaseEstimator):
    def fit(self, X, y):
        raise ArithmeticError("out of luck")

    def predict(self, X):
        return np.zeros(len(X))
