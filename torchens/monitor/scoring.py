"""scikit-learn's scorers, applied to predictions that are already made."""

import inspect
import math
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import sklearn
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from torch import Tensor

type Array = np.ndarray[Any, Any]
type Scorer = Callable[[Tensor, Tensor, Tensor | None], float]


def scorer_for(metric: Any, classes: Array | None) -> Scorer:
    """A function of outputs, target and weights, from a scikit-learn scorer or its name."""
    if not (isinstance(metric, str) or callable(metric)):
        raise TypeError(f"metric must be a scikit-learn scorer or its name, but it is {metric!r}.")
    if inspect.isfunction(metric) and metric.__module__.startswith("sklearn.metrics"):
        raise TypeError(f"metric must be a scorer: pass make_scorer({metric.__name__}).")
    try:
        scorer = sklearn.metrics.get_scorer(metric)
    except ValueError as error:
        raise ValueError(
            f"metric={metric!r} is not one of sklearn.metrics.get_scorer_names()."
        ) from error

    takes_weights = (
        not inspect.isfunction(scorer) or "sample_weight" in inspect.signature(scorer).parameters
    )

    def score(outputs: Tensor, target: Tensor, weights: Tensor | None) -> float:
        extra = (
            {}
            if weights is None or not takes_weights
            else {"sample_weight": weights.numpy(force=True)}
        )
        if classes is None:
            y, X = target.squeeze(1).numpy(force=True), outputs.squeeze(1).numpy(force=True)
            return float(scorer(_KnownValues(), X, y, **extra))
        is_known = target < len(classes)
        y = classes[target[is_known].numpy(force=True)]
        extra = {name: value[is_known.numpy(force=True)] for name, value in extra.items()}
        X = outputs[is_known].numpy(force=True)
        try:
            return float(scorer(_KnownProbabilities(classes), X, y, **extra))
        except ValueError:
            is_present = np.isin(classes, y)
            if is_present.all():
                raise
            return _score_without_some(scorer, classes, is_present, X, y, extra)

    return score


def _score_without_some(
    scorer: Any, classes: Array, is_present: Array, X: Array, y: Array, extra: dict[str, Array]
) -> float:
    """Scorers of probabilities want every class, but held-out rows may lack a rare one.

    A row of no weight stands in for it. An AUC needs real rows, so it goes by the other classes.
    """
    absent = classes[~is_present]
    weights = np.r_[extra.get("sample_weight", np.ones(len(y))), np.zeros(len(absent))]
    padded = np.r_[X, X[[0] * len(absent)]], np.r_[y, absent]
    with suppress(ValueError), warnings.catch_warnings(action="ignore"):
        value = float(scorer(_KnownProbabilities(classes), *padded, sample_weight=weights))
        if not math.isnan(value):
            return value
    if is_present.sum() < 2:
        return math.nan
    X = X[:, is_present] + 1e-300
    return float(
        scorer(_KnownProbabilities(classes[is_present]), X / X.sum(1)[:, None], y, **extra)
    )


class _KnownValues(RegressorMixin, BaseEstimator):  # type: ignore[misc]
    """A scorer wants an estimator. These are given the finished predictions in place of X."""

    def predict(self, X: Array) -> Array:
        return X


class _KnownProbabilities(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    def __init__(self, classes_: Array) -> None:
        self.classes_ = classes_

    def predict_proba(self, X: Array) -> Array:
        return X

    def predict(self, X: Array) -> Array:
        return self.classes_[X.argmax(1)]
