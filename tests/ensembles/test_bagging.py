"""Bagging against members that record what they were given."""

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats
from sklearn import linear_model
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, clone
from sklearn.datasets import load_iris
from sklearn.linear_model import LinearRegression
from sklearn.metrics import accuracy_score
from sklearn.model_selection import cross_val_score

import torchens
from tests.trees.support import CATEGORIES, awkward_table, target_for, trees_of
from torchens import (
    AdaBoostClassifier,
    BaggingClassifier,
    BaggingRegressor,
    DecisionStumpClassifier,
    DecisionTreeClassifier,
    DecisionTreeRegressor,
    GradientBoostingClassifier,
    GradientBoostingRegressor,
    KNeighborsClassifier,
    LogisticRegression,
    RandomForestClassifier,
    Ridge,
)
from torchens.ensembles.sampling import Bootstrap

X = np.random.default_rng(0).normal(size=(200, 6))
VALUES = X[:, 0] + X[:, 1] ** 2
LABELS = np.array(["a", "b", "c"])[target_for(X, 3)]
ROWS = np.arange(200.0)[:, None]


class Witness(RegressorMixin, BaseEstimator):
    """Takes no weights, and predicts the mean of its targets."""

    def __init__(self, offset=0.0):
        self.offset = offset

    def fit(self, X, y):
        self.X_, self.y_ = X, y
        return self

    def predict(self, X):
        return np.full(X.shape[0], self.y_.mean() + self.offset)


class Labeller(ClassifierMixin, BaseEstimator):
    fit = Witness.fit

    def predict(self, X):
        return np.zeros(len(X), int)


def witnesses(X=ROWS, y=VALUES, weights=None, **settings):
    return BaggingRegressor(Witness(), random_state=0, **settings).fit(X, y, weights)


@pytest.mark.parametrize(
    ("bootstrap", "size", "n_rows"),
    [(True, None, 200), (True, 1.5, 300), (False, 0.4, 80), (False, 7, 7)],
)
def test_members_get_samples_of_the_size_that_was_asked_for(bootstrap, size, n_rows):
    samples = [m.X_[:, 0] for m in witnesses(bootstrap=bootstrap, max_samples=size).estimators_]
    assert {len(rows) for rows in samples} == {n_rows}
    assert all((len(set(rows)) < n_rows) == bootstrap for rows in samples)
    assert len(set(map(tuple, samples))) == 10


@pytest.mark.parametrize("bootstrap", [True, False])
def test_a_member_that_takes_no_weights_gets_rows_drawn_by_them(bootstrap):
    weights = np.where(np.arange(200) < 100, 9.0, 1.0)
    rows = np.concatenate(
        [m.X_ for m in witnesses(weights=weights, bootstrap=bootstrap).estimators_]
    )
    assert (rows < 100).mean() == pytest.approx(0.9, abs=0.03)


def test_without_replacement_a_member_keeps_the_weights():
    weights = np.linspace(1, 9, 200)
    model = BaggingRegressor(LinearRegression(), 2, bootstrap=False).fit(X, VALUES, weights)
    assert_allclose(model.predict(X), LinearRegression().fit(X, VALUES, weights).predict(X))


@pytest.mark.parametrize("voting", ["mean", "median"])
def test_out_of_bag_predictions_come_from_members_that_lacked_the_row(voting):
    model = witnesses(n_estimators=4, oob_score=True, voting=voting)
    outputs = pd.DataFrame(
        [np.where(np.isin(ROWS[:, 0], m.X_), np.nan, m.y_.mean()) for m in model.estimators_]
    )
    expected = outputs.agg(voting).to_numpy()
    known = ~np.isnan(expected)
    assert 0 < known.sum() < 200
    assert_allclose(model.oob_prediction_, expected)
    assert model.oob_score_ == pytest.approx(
        1 - ((expected - VALUES)[known] ** 2).mean() / VALUES[known].var()
    )


@pytest.mark.parametrize(
    "container", [np.asarray, pd.DataFrame, sparse.coo_array, np.ndarray.tolist]
)
def test_foreign_members_are_shown_their_columns_of_the_callers_table(container):
    model = BaggingRegressor(
        LinearRegression(), 4, max_features=0.5, bootstrap=False, random_state=0
    )
    model.fit(container(X), VALUES)
    assert len({tuple(columns) for columns in model.estimators_features_}) > 1
    expected = [
        LinearRegression().fit(X[:, own], VALUES).predict(X[:, own])
        for own in model.estimators_features_
    ]
    assert_allclose(model.predict_members(container(X)), expected, atol=1e-4)


@pytest.mark.parametrize(
    "member",
    [DecisionStumpClassifier(), DecisionTreeClassifier(max_depth=1)],
    ids=["stump", "tree"],
)
def test_our_trees_on_some_columns_equal_those_fitted_to_them_alone(member):
    table = awkward_table(300)[:, :7]
    y, settings = target_for(table, 2), {"categorical_features": CATEGORIES, "random_state": 0}
    model = BaggingClassifier(member, 12, max_features=2, bootstrap=False, **settings).fit(table, y)
    for own, labels in zip(model.estimators_features_, model.predict_members(table), strict=True):
        alone = clone(member).set_params(categorical_features=np.isin(own, CATEGORIES))
        assert_array_equal(labels, alone.fit(table[:, own], y).predict(table[:, own]))


def test_stumps_in_one_batch_equal_stumps_on_the_same_samples():
    y = target_for(X, 2)
    model = BaggingClassifier(DecisionStumpClassifier(), random_state=0).fit(X, y)
    for stump, witness in zip(model.estimators_, witnesses().estimators_, strict=True):
        rows = witness.X_[:, 0].astype(int)
        alone = DecisionStumpClassifier().fit(X[rows], y[rows])
        assert (stump.feature_, stump.threshold_) == (alone.feature_, alone.threshold_)


def test_label_noise_swaps_its_share_of_labels_and_keeps_the_classes_shares():
    y = (np.arange(4000) % 4 == 0).astype(int)
    model = BaggingClassifier(Labeller(), 2, label_noise=0.3, bootstrap=False, random_state=0)
    first, second = (member.y_ for member in model.fit(np.zeros((4000, 1)), y).estimators_)
    assert (first != y).mean() == pytest.approx(0.3 * 2 * 0.25 * 0.75, abs=0.015)
    assert first.mean() == pytest.approx(0.25, abs=0.015)
    assert (first != second).any()


def test_label_noise_on_values_is_gaussian():
    y = np.arange(4000.0)
    noise = witnesses(y[:, None], y, label_noise=0.5, bootstrap=False).estimators_[0].y_ - y
    assert stats.kstest(noise / (0.5 * y.std()), "norm").pvalue > 0.001


def test_noisy_labels_reach_our_trees():
    model = BaggingRegressor(n_estimators=2, label_noise=1.0, bootstrap=False, random_state=0)
    errors = model.fit(X, VALUES).predict_members(X) - VALUES
    assert errors.std(1) == pytest.approx([VALUES.std()] * 2, rel=0.2)


def test_members_draw_their_own_settings(tmp_path):
    offsets = [
        m.offset for m in witnesses(param_distributions={"offset": stats.uniform(3, 1)}).estimators_
    ]
    assert len(set(offsets)) == 10
    assert 3 < min(offsets) < max(offsets) < 4
    for grid in {"max_depth": stats.randint(1, 5)}, {"max_depth": [1, 2, 3], "max_bins": [16, 32]}:
        BaggingRegressor(param_distributions=grid, random_state=0).fit(X, VALUES).save(
            tmp_path / "m"
        )
        trees = torchens.load(tmp_path / "m").estimators_
        assert [tree.get_depth() for tree in trees] == [tree.max_depth for tree in trees]
        assert len({tree.max_depth for tree in trees}) > 2


@pytest.mark.parametrize(
    "member",
    [DecisionTreeClassifier(max_depth=2), AdaBoostClassifier(n_estimators=2)],
    ids=["trees", "modules"],
)
def test_the_rules_of_voting(member):
    model = BaggingClassifier(member, 4, max_features=2, random_state=0).fit(X, LABELS)
    assert_allclose(model.predict_proba(X), model.predict_members(X, proba=True).mean(0))
    votes = (model.predict_members(X)[..., None] == model.classes_).sum(0)
    assert_allclose(model.set_params(voting="hard").predict_proba(X), votes / 4)
    expected = np.where(votes.max(1) > 2, model.classes_[votes.argmax(1)], "unsure")
    model.set_params(voting="majority", reject_label="unsure")
    assert 0 < (expected == "unsure").sum() < 200
    assert_array_equal(model.predict(X), expected)
    assert_array_equal([*model.staged_predict(X)][-1], expected)
    assert model.score(X, LABELS) == accuracy_score(LABELS, expected)
    assert_array_equal(model.set_params(reject_label=None).predict(X) == None, expected == "unsure")  # noqa: E711
    with pytest.raises(ValueError, match="different from every class"):
        model.set_params(reject_label=model.classes_[0]).predict(X)


def test_the_median_of_members():
    model = BaggingRegressor(n_estimators=4, voting="median", random_state=0)
    members = model.fit(X, VALUES, eval_set=(X + 0.1, VALUES)).predict_members(X + 0.1)
    expected = [np.median(members[:size], axis=0) for size in range(1, 5)]
    assert_allclose(model.predict(X + 0.1), expected[-1])
    assert_allclose([*model.staged_predict(X + 0.1)], expected)
    assert_allclose(model.history_["eval/rmse"], np.sqrt(((expected - VALUES) ** 2).mean(1)))


@pytest.mark.parametrize(
    "member", [None, AdaBoostClassifier(n_estimators=2)], ids=["trees", "modules"]
)
def test_a_saved_model_goes_on_as_one_fit_would(member, device, tmp_path):
    settings = {"max_features": 4, "label_noise": 0.1, "oob_score": True, "random_state": 0}
    whole = BaggingClassifier(member, 5, **settings).fit(X, LABELS)
    BaggingClassifier(member, 2, warm_start=True, **settings).fit(X, LABELS).save(tmp_path / "m")
    resumed = torchens.load(tmp_path / "m", device).set_params(n_estimators=5).fit(X, LABELS)
    assert_array_equal(resumed.predict_proba(X), whole.predict_proba(X))
    assert_array_equal(resumed.oob_decision_function_, whole.oob_decision_function_)
    assert_array_equal(resumed.estimators_features_, whole.estimators_features_)
    assert_allclose(resumed.feature_importances_.sum(), 1)
    x = resumed.encode(X)
    program = torch.export.export(
        resumed, (x[:8],), dynamic_shapes={"x": {0: torch.export.Dim("n")}}
    )
    torch.testing.assert_close(program.module()(x), resumed(x))


def test_a_callback_ends_the_fit():
    model = BaggingRegressor(max_features=3).fit(X, VALUES, callbacks=lambda step, _: step == 3)
    assert trees_of(model).n_trees == len(model.estimators_features_) == 3


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"max_samples": 201, "bootstrap": False}, "max_samples"),
        ({"max_samples": 0}, "max_samples"),
        ({"max_features": 7}, "max_features"),
        ({"oob_score": True, "bootstrap": False}, "oob_score"),
        ({"bootstrap": "balanced"}, "bootstrap"),
        ({"voting": "soft"}, "voting"),
        ({"label_noise": -1}, "label_noise"),
        ({"param_distributions": {"depth": [1]}}, "param_distributions"),
        ({"param_distributions": {"max_depth": 3}}, "param_distributions"),
        ({"param_distributions": {"max_depth": [1, 1, 0]}}, "max_depth"),
        ({"estimator": Ridge(), "param_distributions": {"alpha": [1, 2, 3, -1]}}, "alpha"),
        ({"estimator": DecisionTreeClassifier()}, "must be a regressor"),
    ],
    ids=str,
)
def test_impossible_settings_are_refused_before_any_member_is_fitted(settings, name):
    steps, model = (
        [],
        BaggingRegressor(DecisionTreeRegressor(), 30, random_state=0).set_params(**settings),
    )
    with pytest.raises((TypeError, ValueError), match=name):
        model.fit(X, VALUES, callbacks=lambda step, _: steps.append(step))
    assert steps == []


@pytest.mark.parametrize(
    ("model", "y"),
    [
        (
            BaggingClassifier(GradientBoostingClassifier(n_estimators=2), 2, max_features=3),
            VALUES > 1,
        ),
        (
            AdaBoostClassifier(GradientBoostingClassifier(n_estimators=2), n_estimators=2),
            VALUES > 1,
        ),
        (
            BaggingRegressor(
                GradientBoostingRegressor(loss="quantile", quantile=[0.1, 0.5], n_estimators=2), 2
            ),
            VALUES,
        ),
    ],
    ids=["bagged", "boosted", "quantiles"],
)
def test_members_with_their_own_number_of_scores_load(model, y, device, tmp_path):
    fitted = clone(model).fit(X, y)
    fitted.save(tmp_path / "m")
    assert_array_equal(torchens.load(tmp_path / "m", device).predict(X), fitted.predict(X))


@pytest.mark.parametrize(
    ("member", "expected", "tolerance"),
    [
        (DecisionTreeClassifier(criterion="entropy", max_depth=1), 0.675, 0.03),
        (KNeighborsClassifier(n_neighbors=1), 0.655, 0.04),
    ],
    ids=["stumps", "neighbours"],
)
def test_bagging_on_two_columns_of_iris_scores_as_scikit_learns(member, expected, tolerance):
    iris, species = load_iris(return_X_y=True)
    models = (
        BaggingClassifier(member, max_samples=0.8, max_features=0.8, random_state=s)
        for s in range(20)
    )
    scores = [cross_val_score(model, iris[:, :2], species, cv=3) for model in models]
    assert np.mean(scores) == pytest.approx(expected, abs=tolerance)


def test_members_do_not_all_break_ties_for_the_first_rows():
    x, y = np.arange(1000)[:, None] % 5, np.repeat([0, 1], 500)
    model = BaggingClassifier(KNeighborsClassifier(), 30, random_state=0).fit(x, y)
    assert model.predict_proba(x[:5])[:, 1].mean() == pytest.approx(0.5, abs=0.1)


def test_a_row_that_is_drawn_twice_does_not_cross_a_members_own_folds():
    rng = np.random.default_rng(0)
    x, y = rng.integers(200, size=(1500, 3)), rng.integers(2, size=1500)
    settings = {"categorical_features": [0, 1, 2], "random_state": 0}
    forest = RandomForestClassifier(15, oob_score=True)
    (member,) = BaggingClassifier(forest, 1, **settings).fit(x, y).estimators_
    assert member.oob_score_ == pytest.approx(0.5, abs=0.05)
    members = BaggingClassifier(LogisticRegression(), 4, **settings).fit(x, y).estimators_
    assert sum(len(member.prepared_names_) for member in members) <= 1


def test_tied_votes_go_either_way_and_do_not_depend_on_the_batch():
    rng = np.random.default_rng(0)
    model = BaggingClassifier(n_estimators=2, voting="hard", random_state=0)
    rows = rng.normal(size=(2000, 6)).astype(np.float32)
    tied = rows[model.fit(X, rng.integers(2, size=200)).predict_proba(rows)[:, 0] == 0.5]
    labels = model.predict(tied)
    assert stats.binomtest(labels.sum(), len(labels)).pvalue > 0.001
    assert_array_equal(model.predict(tied[::-3].astype(float)), labels[::-3])
    assert_array_equal([*model.staged_predict(tied)][-1], labels)


def test_a_member_that_could_abstain_still_votes():
    forest = RandomForestClassifier(4, voting="majority")
    model = BaggingClassifier(forest, 3, voting="hard", oob_score=True).fit(X, LABELS)
    assert_allclose(model.predict_proba(X + 0.5).sum(1), 1)


@pytest.mark.parametrize("labels", [[1, 2], ["no", "yes"]], ids=str)
def test_a_foreign_members_class_weight_names_the_callers_labels(labels):
    y, member = (
        np.array(labels)[(VALUES > 1) * 1],
        linear_model.LogisticRegression(class_weight={labels[0]: 9}),
    )
    model = BaggingClassifier(member, 1, bootstrap=False).fit(X, y)
    assert_allclose(model.predict_proba(X), member.fit(X, y).predict_proba(X))


def test_class_weights_that_a_balanced_bootstrap_would_undo_are_refused():
    with pytest.raises(ValueError, match="class_weight"):
        BaggingClassifier(bootstrap="balanced", class_weight={"a": 9}).fit(X, LABELS)


def test_a_booster_at_chance_on_its_columns_leaves_the_bag_whole(tmp_path):
    y = np.arange(20) % 2
    rows = np.c_[y, np.ones(20)]
    model = BaggingClassifier(AdaBoostClassifier(), 6, max_features=1, bootstrap=False)
    model.set_params(random_state=0).fit(rows, y).save(tmp_path / "model")
    is_blind = np.concatenate(model.estimators_features_) == 1
    assert 0 < is_blind.sum() < 6
    assert (torchens.load(tmp_path / "model").predict_members(rows, True)[is_blind] == 0.5).all()
    assert_array_equal(model.predict(rows), y)
    assert_array_equal(model.feature_importances_, [1, 0])


def test_each_sample_is_drawn_once(monkeypatch):
    draws, draw = [], Bootstrap.__call__
    monkeypatch.setattr(Bootstrap, "__call__", lambda *args: draws.append(1) or draw(*args))
    BaggingRegressor(Ridge(), 3, oob_score=True).fit(X, VALUES)
    assert len(draws) == 3
