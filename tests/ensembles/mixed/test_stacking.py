import pickle
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special
from sklearn import config_context, ensemble, linear_model, naive_bayes, svm, tree
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import accuracy_score, log_loss, roc_auc_score, root_mean_squared_error
from sklearn.model_selection import KFold, PredefinedSplit, RepeatedKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import torchens as te
from tests.ensembles.mixed.support import Broken, Spy, classes, values
from tests.optional import lightgbm, needs_lightgbm

X, Y = classes(n_classes=3)
THEIRS = [
    ("bayes", naive_bayes.GaussianNB()),
    ("tree", tree.DecisionTreeClassifier(max_depth=3, random_state=0)),
]
OURS = [("bayes", te.GaussianNB()), ("forest", te.RandomForestClassifier(5))]


@pytest.mark.parametrize("passthrough", [False, True])
@pytest.mark.parametrize("y", [Y, Y > 0], ids=["three classes", "two"])
def test_it_is_scikit_learns_stack(y, passthrough):
    arguments = {"cv": KFold(3), "passthrough": passthrough}
    final = linear_model.LogisticRegression()
    ours = te.StackingClassifier(THEIRS, final, **arguments).fit(X, y)
    theirs = ensemble.StackingClassifier(THEIRS, final, **arguments).fit(X, y)
    assert_allclose(ours.transform(X), theirs.transform(X))
    assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-9)
    assert_allclose(ours.final_estimator_.coef_, theirs.final_estimator_.coef_, atol=1e-9)
    assert_allclose(ours.decision_function(X), theirs.decision_function(X), atol=1e-9)
    assert_array_equal(ours.get_feature_names_out(), theirs.get_feature_names_out())
    assert ours.stack_method_ == theirs.stack_method_


@pytest.mark.parametrize(
    ("ours", "theirs", "settings"),
    [
        (te.VotingClassifier, ensemble.VotingClassifier, {"voting": "soft"}),
        (te.VotingClassifier, ensemble.VotingClassifier, {"voting": "hard"}),
        (te.VotingRegressor, ensemble.VotingRegressor, {}),
        (te.StackingRegressor, ensemble.StackingRegressor, {"cv": 2, "passthrough": True}),
    ],
    ids=["soft", "hard", "mean", "stack"],
)
def test_features_come_out_as_scikit_learns_frames(ours, theirs, settings):
    frame = pd.DataFrame(X, index=np.arange(len(X))[::-1], columns=list("abcd"))
    members = THEIRS if "voting" in settings else [("line", linear_model.Ridge())]
    own, expected = (
        cls(members, **settings).set_output(transform="pandas").fit(frame, Y)
        for cls in (ours, theirs)
    )
    pd.testing.assert_frame_equal(own.transform(frame), expected.transform(frame))
    with pytest.raises(ValueError, match="input_features"):
        own.get_feature_names_out(list("dcba"))


@pytest.mark.parametrize("final", [None, te.LogisticRegression()], ids=["blend", "linear"])
def test_raw_scores_are_log_odds_where_the_top_has_any(final):
    model = te.StackingClassifier(OURS[:1], final, cv=2).fit(X, Y > 0)
    assert_allclose(special.expit(model.decision_function(X)), model.predict_proba(X)[:, 1])
    assert not hasattr(te.StackingClassifier(OURS, te.GaussianNB()), "decision_function")


def test_stack_method_says_what_members_are_asked_for():
    def shown(member, method):
        model = te.StackingClassifier([("own", member)], cv=2, stack_method=method).fit(X, Y > 0)
        assert model.stack_method_ == [method]
        return model.transform(X)[:, 0]

    member = linear_model.SGDClassifier("modified_huber", random_state=0).fit(X, Y > 0)
    assert_allclose(shown(member, "predict_proba"), member.predict_proba(X)[:, 1])
    assert_allclose(shown(member, "decision_function"), special.expit(member.decision_function(X)))
    assert_array_equal(shown(member, "predict"), member.predict(X))
    with pytest.raises(ValueError, match=r"(?s)has no predict_proba"):
        shown(svm.LinearSVC(), "predict_proba")


def test_a_frozen_members_score_is_not_called_out_of_fold():
    frozen = "memory", FrozenEstimator(te.DecisionTreeClassifier().fit(X, Y))
    alone, mixed = (
        te.StackingClassifier(members, cv=2).fit(X, Y).leaderboard()
        for members in ([frozen], [frozen, OURS[0]])
    )
    assert alone.measured == "on the rows given to fit"
    assert "frozen members may have seen" in repr(mixed)
    assert not mixed.is_out_of_fold
    assert (mixed["memory"].score, mixed["memory"].note, mixed["bayes"].note) == (1, "frozen", "")


def test_a_booster_at_chance_on_one_fold_gives_the_shares_of_the_classes():
    x, y = np.array([[0], [0], [1], [1], [0], [1]]), np.array([0, 1, 0, 1, 0, 1])
    folds = [([0, 1, 2, 3], [4, 5]), ([4, 5], [0, 1, 2, 3])]
    model = te.StackingClassifier([te.AdaBoostClassifier()], cv=folds).fit(x, y)
    assert_array_equal(model.oof_predictions_[0, 4:], np.full((2, 2), 0.5))


def test_the_leaderboard_is_what_cross_validation_gives():
    final, cv = linear_model.LogisticRegression(), KFold(4)
    model = te.StackingClassifier(THEIRS, final, cv=cv).fit(X, Y)
    each = [cross_val_predict(m, X, Y, cv=cv, method="predict_proba") for _, m in THEIRS]
    top = cross_val_predict(final, np.hstack(each), Y, cv=cv, method="predict_proba")
    board = model.leaderboard()
    assert_allclose(model.oof_predictions_, each)
    assert [row.name for row in board] == ["bayes", "tree", "ensemble"]
    for row, chances in zip(board, [*each, top], strict=True):
        assert row.loss == pytest.approx(log_loss(Y, chances))
        assert row.score == pytest.approx(accuracy_score(Y, chances.argmax(1)))
        assert row.fit_time > 0
    assert board["bayes"].weight > board["tree"].weight > 0
    assert f"{board.ensemble.loss:.4f}" in repr(board).splitlines()[-1]
    assert pd.DataFrame(board.rows)["rows"].tolist() == [200] * 3


def test_the_leaderboard_takes_a_metric_and_weights_and_prints_names_as_text():
    weights, members = np.linspace(0, 2, 200), [("a\x1b[0m\nb", te.GaussianNB())]
    model = te.StackingClassifier(members, metric="roc_auc", cv=2).fit(X, Y > 0, weights)
    chances = model.oof_predictions_[0, 1:, 1]
    assert np.isnan(model.oof_predictions_[0, 0]).all()
    expected = roc_auc_score(Y[1:] > 0, chances, sample_weight=weights[1:])
    assert model.leaderboard()[0].score == pytest.approx(expected)
    assert repr(model.leaderboard()).splitlines()[2].startswith(r"a\x1b[0m\nb")


def test_the_default_top_is_calibrated_above_members_that_are_not():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(4000, 1))
    truth = 1 / (1 + np.exp(1 - 1.5 * x[:, 0]))
    y, copies = rng.random(4000) < truth, np.repeat(x, 5, axis=1)  # Bayes counts each again.
    members = [te.GaussianNB(), te.KNeighborsClassifier(1)]
    model = te.StackingClassifier(members, cv=3, random_state=0).fit(copies[:3000], y[:3000])
    each = model.predict_members(copies[3000:], proba=True)[..., 1]
    assert np.abs(each - truth[3000:]).mean(1).min() > 0.12
    assert np.abs(model.predict_proba(copies[3000:])[:, 1] - truth[3000:]).mean() < 0.03


def test_the_default_top_adds_up_members_that_each_see_a_part():
    rng = np.random.default_rng(0)
    parts = rng.normal(size=(2, 2000))
    y = 50 + parts.sum(0) + rng.normal(0, 0.1, 2000)
    saved = {"left": 50 + parts[0], "right": 50 + parts[1]}
    saved["left"][:100] = np.nan  # As a time splitter leaves them.
    stack = te.stack_predictions(saved, y)
    assert stack.leaderboard()["left"].rows == 1900
    assert stack.leaderboard().ensemble.loss == pytest.approx(0.1, abs=0.01)
    assert_allclose(stack.predict({"right": [49.0, 52], "left": [50.0, 51]}), [49, 53], atol=0.03)


def test_without_a_refit_the_fold_models_are_averaged():
    rows, y = values()
    model = te.StackingRegressor([te.Ridge()], cv=3, refit=False).fit(rows, y)
    each = [linear_model.Ridge().fit(rows[t], y[t]).predict(rows) for t, _ in model.folds_]
    assert_allclose(model.predict_members(rows)[0], np.mean(each, 0))
    assert_allclose(model.estimators_[0].predict(rows), np.mean(each, 0))


@pytest.mark.parametrize(
    ("cv", "n_fits", "n_scored"),
    [
        (0.25, 2, 50),
        ("in_sample", 1, 200),
        (RepeatedKFold(n_splits=2, n_repeats=2, random_state=0), 5, 200),
        (PredefinedSplit(np.arange(200) % 4 - 1), 4, 150),
        ([(np.arange(120), np.arange(120, 200))], 2, 80),
    ],
)
def test_each_kind_of_cv(cv, n_fits, n_scored, fits):
    rows, y = values()
    model = te.StackingRegressor([Spy(), te.Ridge()], cv=cv).fit(rows, y)
    known = ~np.isnan(model.oof_predictions_[1])
    assert (len(fits), len(fits[-1]["X"]), known.sum()) == (n_fits, 200, n_scored)
    expected = root_mean_squared_error(y[known], model.oof_predictions_[1, known])
    assert model.leaderboard()["ridge"].loss == pytest.approx(expected)
    assert model.leaderboard().ensemble.loss == pytest.approx(expected, rel=0.3)


def test_add_fits_only_the_newcomer_and_equals_a_fresh_stack(fits, tmp_path):
    (rows, y), weights, groups = values(), np.arange(200) % 3, np.arange(200) // 5
    members = [("line", te.Ridge()), ("forest", te.ExtraTreesRegressor(4)), ("spy", Spy())]
    whole = te.StackingRegressor(members, random_state=0).fit(rows, y, weights, groups=groups)
    te.StackingRegressor(members[:1], random_state=0).fit(rows, y, weights, groups=groups).save(
        tmp_path / "model"
    )
    model = te.load(tmp_path / "model", whole._device())
    first = model.estimators_[0]
    fits.clear()
    for member in members[1:]:
        model.add(*member, rows, y, weights)
    assert model.estimators_[0] is first
    assert len(fits) == 6
    assert len(set(fits[-1]["groups"])) == 40
    assert [name for name, _ in model.estimators] == ["line", "forest", "spy"]
    assert_array_equal(model.predict(rows), whole.predict(rows))
    assert model.history_ == whole.history_


def test_a_failed_add_changes_nothing():
    model = te.StackingClassifier(OURS[:1], cv=2).fit(X, Y)
    expected = model.predict_proba(X)
    with pytest.raises(ArithmeticError, match="Member 'late' failed: out of luck"):
        model.add("late", Broken(), X, Y)
    with pytest.raises(ValueError, match="same X, y"):
        model.add("late", te.GaussianNB(), X[::-1], Y[::-1])
    with pytest.raises(ValueError, match="named 'bayes'"):
        model.add("bayes", te.GaussianNB(), X, Y)
    assert len(model.estimators) == 1
    assert_array_equal(model.predict_proba(X), expected)


def test_a_class_missing_from_a_fold_has_no_chance_there():
    y = np.where(np.arange(200) == 7, 1, 2 * (Y > 0))
    boosting = te.GradientBoostingClassifier(n_estimators=5)
    members = [THEIRS[1], ("svm", svm.LinearSVC()), OURS[1], ("boosting", boosting)]
    model = te.StackingClassifier(members, cv=2, random_state=0).fit(X, y)
    assert_allclose(
        model.oof_predictions_[:, 7, 1], 0, atol=0.5 / 100
    )  # Boosting grants half a row.
    assert_allclose(model.oof_predictions_.sum(2), 1)
    assert ((model.oof_predictions_.argmax(2) == y).mean(1) > 0.7).all()
    assert model.score(X, y) > 0.85


def test_a_member_without_probabilities_lends_its_scores():
    model = te.StackingClassifier([svm.LinearSVC()], cv=KFold(2)).fit(X, Y > 0)
    scores = cross_val_predict(svm.LinearSVC(), X, Y > 0, cv=KFold(2), method="decision_function")
    assert_allclose(model.oof_predictions_[0, :, 1], 1 / (1 + np.exp(-scores)))


@needs_lightgbm
def test_a_foreign_member_handles_categories_itself(tmp_path):
    frame = pd.DataFrame({"city": pd.Categorical(np.array(list("abc"))[Y]), "size": X[:, 2]})
    member = lightgbm.LGBMClassifier(n_estimators=3, verbose=-1, n_jobs=1)
    model = te.StackingClassifier([("theirs", member), OURS[0]], cv=2).fit(frame, Y.astype(str))
    assert model.estimators_[0].booster_.pandas_categorical == [["a", "b", "c"]]
    assert pickle.loads(pickle.dumps(model)).score(frame, Y.astype(str)) == 1
    with pytest.raises(TypeError, match=r"'theirs'.*pickle"):
        model.save(tmp_path / "model")
    with pytest.raises(TypeError, match=r"'theirs'.*exported"):
        torch.export.export(model, (model.encode(frame),))


def test_a_foreign_member_is_given_categories_by_value_when_the_rows_are_encoded():
    frame = pd.DataFrame({"city": np.array(["Oslo", "Bern", "Lima"])[Y], "size": X[:, 2]})
    flags = make_column_transformer((OneHotEncoder(), ["city"]), remainder="passthrough")
    model = te.VotingClassifier([make_pipeline(flags, THEIRS[1][1])]).fit(frame, Y)
    assert_array_equal(model(model.encode(frame)).argmax(1), Y)
    assert_array_equal(model.predict(model.encode(frame)), Y)
    model = te.VotingClassifier([THEIRS[0]], categorical_features=[0]).fit(Y[:, None] + 7, Y)
    with pytest.raises(TypeError, match="by value"):
        model(model.encode([[7]]))


def test_levels_nest_under_a_network_and_save_as_one(tmp_path):
    network = te.MLPClassifier(8, epochs=10, lr=0.05)
    top = te.VotingClassifier([network, te.LogisticRegression()], weights=[1, 2])
    inner = te.StackingClassifier(OURS, cv=2, refit=False)
    model = te.StackingClassifier([inner, te.LogisticRegression()], top, cv=2, passthrough=True)
    model.set_params(random_state=0).fit(X, Y).save(tmp_path / "model")
    new_rows, new_labels = classes(n_classes=3, seed=1)
    loaded = te.load(tmp_path / "model")
    assert_allclose(loaded.predict_proba(new_rows), model.predict_proba(new_rows), atol=1e-6)
    assert loaded.score(new_rows, new_labels) > 0.7
    assert loaded.leaderboard().rows == model.leaderboard().rows


def test_the_gradient_of_a_stack_is_right():
    rows, y = values()
    model = te.StackingRegressor([te.Ridge(), te.Ridge(50)], cv=2, passthrough=True).fit(rows, y)
    assert torch.autograd.gradcheck(model, model.encode(rows[:3]).requires_grad_())


@pytest.mark.parametrize("seed", [0, 236, 343])  # With the last two, the search for a blend stalls.
def test_several_outputs_are_stacked(seed):
    rows, _ = values()
    y = rows[:, :2] * [1, 1e6]
    members = [te.Ridge(0), te.DecisionTreeRegressor()]
    model = te.StackingRegressor(members, cv=2, random_state=seed).fit(rows, y)
    assert model.oof_predictions_.shape == (2, 200, 2)
    assert model.score(rows / 2, y / 2) > 0.999


def test_a_member_that_copies_its_settings_as_catboost_does(fits):
    class Copying(Spy):
        def __init__(self, cat_features):
            self.cat_features = list(cat_features)

    given = Copying(["city"])
    model = clone(te.StackingRegressor([given], cv=2)).fit(*values())
    assert (model.estimators_[0].cat_features, len(fits)) == (["city"], 3)
    for kind in te.BaggingRegressor, te.AdaBoostRegressor:
        model = clone(kind(given, n_estimators=1)).fit(*values())
        assert model.estimators_[0].cat_features == ["city"]
    assert not hasattr(given, "latest_")


def test_a_clone_keeps_its_request_for_groups():
    with config_context(enable_metadata_routing=True):
        model = clone(te.StackingRegressor().set_fit_request(groups=True))
        assert model.get_metadata_routing().fit.requests["groups"] is True


@pytest.mark.parametrize("metric", ["neg_log_loss", "roc_auc_ovr"])
def test_a_metric_is_measured_on_rows_that_lack_a_class(metric):
    y, cv = np.r_[3, Y[1:]], [(np.arange(100), np.arange(100, 200))]
    model = te.StackingClassifier([te.LogisticRegression()], cv=cv, metric=metric).fit(X, y)
    chances, row = model.oof_predictions_[0, 100:], model.leaderboard()[0]
    present = chances[:, :3] / chances[:, :3].sum(1, keepdims=True)
    area = roc_auc_score(y[100:], present, multi_class="ovr")
    assert row.score == pytest.approx(-row.loss if metric == "neg_log_loss" else area)


def test_a_final_network_may_hold_out_rows_of_its_own():
    top = te.MLPClassifier(8, epochs=5, lr=0.1, early_stopping=True, cv=0.2)
    model = te.StackingClassifier(OURS[:1], top, cv=2, random_state=0).fit(X, Y)
    assert model.score(*classes(n_classes=3, seed=1)) > 0.7


def test_the_otto_example_has_three_levels_that_learn(tmp_path):
    pytest.importorskip("polars")
    example = runpy.run_path(str(Path(te.__file__).parents[1] / "examples" / "otto.py"))
    model = example["three_levels"](n_trees=6, epochs=1, n_folds=2).fit(X, Y)
    assert len(model.estimators_) == 10
    assert list(model.final_estimator_.named_estimators_) == ["boosting", "network", "adaboost"]
    model.save(tmp_path / "model")
    assert te.load(tmp_path / "model").score(*classes(n_classes=3, seed=1)) > 0.65


def test_folds_that_are_boosted_side_by_side_give_the_same_model(monkeypatch):
    monkeypatch.setattr("torchens.ensembles.gradient_boosting.fitting._LEAST_CELLS", 1)
    members = [te.GradientBoostingClassifier(n_estimators=9)]
    one, two = (te.StackingClassifier(members, n_jobs=n, random_state=0).fit(X, Y) for n in (1, 2))
    assert_array_equal(one.oof_predictions_, two.oof_predictions_)
