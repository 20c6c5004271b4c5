"""Scoring, and what a user is told when a method is misused."""

import numpy as np
import pytest
import torch
from sklearn.datasets import load_iris
from sklearn.exceptions import NotFittedError
from sklearn.metrics import accuracy_score, r2_score

import torchens
from torchens import RandomForestClassifier, RandomForestRegressor

X, Y = load_iris(return_X_y=True)
ESTIMATORS = [name for name in torchens.__all__ if name[0].isupper()]


@pytest.mark.parametrize(
    ("cls", "metric"), [(RandomForestClassifier, accuracy_score), (RandomForestRegressor, r2_score)]
)
def test_score_is_scikit_learns_even_with_unseen_labels(cls, metric):
    model, weights = cls(5, random_state=0).fit(X[:100], Y[:100]), np.arange(150) % 4
    expected = metric(Y, model.predict(X), sample_weight=weights)
    assert model.score(X, Y, weights) == pytest.approx(expected)


@pytest.mark.parametrize("scale", [2.0**-700, 2.0**700])
def test_scores_do_not_depend_on_the_targets_scale(scale):
    def summary(scale):
        model = RandomForestRegressor(9, max_depth=1, oob_score=True, random_state=0)
        history = model.fit(X, Y * scale, eval_set=(X, Y * scale)).history_
        errors = [history[name][-1] / scale for name in ("oob/rmse", "eval/rmse")]
        return [model.score(X, Y * scale), model.oob_score_, *errors]

    assert summary(scale) == pytest.approx(summary(1))


def test_labels_of_another_type_are_refused_rather_than_all_counted_wrong():
    model = RandomForestClassifier(1).fit(X, Y)
    with pytest.raises(ValueError, match="labels"):
        model.score(X, Y.astype(str))
    with pytest.raises(ValueError, match="eval_set"):
        model.fit(X, Y, eval_set=(X, Y.astype(str)))


@pytest.mark.parametrize("name", ESTIMATORS)
def test_every_way_to_predict_says_when_there_was_no_fit(name):
    model = getattr(torchens, name)()
    for method in dir(model):
        if method.startswith(("predict", "staged_predict", "decision")) and hasattr(model, method):
            with pytest.raises(NotFittedError):
                list(getattr(model, method)(X))


@pytest.mark.parametrize(
    ("x", "advice"),
    [(X, "encode"), (torch.zeros(4), r"\(rows, 4\)"), (torch.zeros(1, 4, device="meta"), r"\.to")],
)
def test_calling_the_module_wrongly_says_what_to_do(x, advice):
    with pytest.raises((TypeError, ValueError), match=advice):
        RandomForestClassifier(1).fit(X, Y)(x)


def test_scikit_learns_apply_points_to_predict_leaves():
    with pytest.raises(TypeError, match="predict_leaves"):
        RandomForestClassifier(1).fit(X, Y).apply(X)
