"""Programs that were written for scikit-learn, XGBoost and Ensemble-Pytorch."""

import numpy as np
import pytest
from torch import nn

import torchens as te

X = np.random.default_rng(0).normal(size=(200, 3))
Y = np.random.default_rng(1).integers(2, size=200)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        (
            "GradientBoostingClassifier",
            {"max_depth": 3, "reg_lambda": 1, "gamma": 0, "max_iter": 5},
            "does not take reg_lambda, gamma, max_iter. For reg_lambda, use l2_regularization. "
            "For max_iter, use n_estimators.$",
        ),
        ("GradientBoostingRegressor", {"alpha": 0.9}, "For alpha, use quantile"),
        ("MLPClassifier", {"alpha": 0.1}, "For alpha, use weight_decay"),
        ("DeepEnsembleClassifier", {"max_iter": 5}, "For max_iter, use epochs"),
        (
            "DeepEnsembleClassifier",
            {"estimator": nn.Linear, "estimator_args": {}},
            "module.*partial",
        ),
        ("VotingClassifier", {"estimator": nn.Linear, "n_estimators": 2}, "use DeepEnsemble"),
        ("BaggingRegressor", {"n_estimators": 2, "cuda": False}, "use DeepEnsemble"),
        ("VotingClassifier", {"estimator": []}, "unexpected keyword argument 'estimator'"),
        ("RandomForestClassifier", {"reg_lambda": 1}, "unexpected keyword argument 'reg_lambda'"),
    ],
)
def test_another_librarys_argument_is_refused_with_its_counterpart(name, arguments, message):
    with pytest.raises(TypeError, match=message):
        getattr(te, name)(**arguments)


def test_a_search_over_another_librarys_setting_is_told_ours():
    model = te.BaggingRegressor(te.GradientBoostingRegressor())
    with pytest.raises(ValueError, match="For eta, use learning_rate"):
        model.set_params(estimator__eta=0.1)


def test_a_patience_turns_early_stopping_on_as_in_scikit_learn():
    def rounds(**settings):
        model = te.GradientBoostingClassifier(n_estimators=40, learning_rate=1, **settings)
        return model.fit(X[:100], Y[:100], eval_set=[(X[100:], Y[100:])]).n_estimators_

    assert rounds(n_iter_no_change=3, random_state=0) < 10  # The labels are noise.
    assert rounds(n_iter_no_change=None) == rounds(n_iter_no_change=3, early_stopping=False) == 40


@pytest.mark.parametrize(("n_rows", "outlier"), [(40, 0), (200, 1e6)])
def test_a_patience_is_obeyed_with_few_rows_and_with_outliers(n_rows, outlier):
    y = np.r_[outlier, X[1:n_rows, 0]]
    model = te.GradientBoostingRegressor(n_iter_no_change=3, random_state=0)
    model.fit(X[:n_rows], y, eval_set=(X[1:n_rows], -y[1:]))  # Every round makes these worse.
    assert model.settings_["early_stopping"]
    assert len(model.history_["eval/loss"]) < 200


def test_two_evaluation_sets_are_refused_as_such():
    with pytest.raises(ValueError, match="eval_set must be one pair"):
        te.GradientBoostingClassifier().fit(X, Y, eval_set=[(X, Y), (X, Y)])
