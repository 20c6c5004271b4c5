"""Time here is a clock that members advance, so no test depends on the machine's speed."""

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import RidgeClassifier
from sklearn.metrics import log_loss, mean_absolute_error
from sklearn.model_selection import TimeSeriesSplit

import torchens as te
from tests.ensembles.mixed.support import Broken, Spy, classes, values
from torchens.ensembles.mixed import auto, team
from torchens.ensembles.mixed.budget import Deadline
from torchens.ensembles.mixed.portfolio import Candidate
from torchens.members.folds import fit_folds
from torchens.members.views import calendar_parts

X, Y = values()


class Clock:
    def __init__(self, tick):
        self.now, self.tick = 0.0, tick

    def __call__(self):
        self.now += self.tick
        return self.now


class Slow(Spy):
    """Takes a second for every hundred rows."""

    def fit(self, X, y):
        team.clock.now += len(y) / 100
        return super().fit(X, y)


@pytest.mark.usefixtures("hasty_portfolio")
def test_the_portfolio_learns_a_raw_table_and_saves_as_one_file(tmp_path):
    rows, y = classes(500)
    frame = pd.DataFrame(rows).assign(city=np.array(list("abcd"))[np.arange(500) % 4])
    frame.iloc[::9, 2], y = np.nan, np.where(frame["city"] == "c", 1 - y, y)
    model = te.AutoEnsembleClassifier(cv=2, random_state=0).fit(frame[:300], y[:300])
    board, chances = model.leaderboard(), model.predict_proba(frame[300:])
    assert len(board) == 9
    assert not any(row.note for row in board)
    assert {row.name for row in board.members if row.weight} == set(model.named_estimators_)
    assert log_loss(y[300:], chances) == pytest.approx(board.ensemble.loss, abs=0.1)
    assert board.ensemble.loss < 0.58
    model.save(tmp_path / "model")
    assert_allclose(te.load(tmp_path / "model").predict_proba(frame[300:]), chances, atol=1e-6)


def test_members_that_fail_or_add_nothing_are_listed_and_dropped():
    members = [("broken", Broken()), ("line", te.Ridge()), ("useless", Spy())]
    model = te.AutoEnsembleRegressor(estimators=members, random_state=0).fit(X, X[:, 1])
    board = model.leaderboard()
    assert [(row.name, row.weight) for row in board.members] == [
        ("line", 1),
        ("useless", 0),
        ("broken", 0),
    ]
    assert board["broken"].note == "failed: ArithmeticError: out of luck"
    assert (len(model.estimators_), len(model.oof_predictions_)) == (1, 1)
    assert model.score(X, X[:, 1]) > 0.999


def test_a_member_without_probabilities_lends_its_scores():
    model = te.AutoEnsembleClassifier(estimators=[RidgeClassifier()], cv=2).fit(*classes())
    assert model.leaderboard()[0].loss < 0.6  # Its votes alone would have over 3.


def test_if_all_fail_the_first_error_is_raised():
    with pytest.raises(ArithmeticError, match="out of luck"):
        te.AutoEnsembleRegressor(estimators=[Broken()]).fit(X, Y)


def test_if_none_has_time_it_says_so_and_predicts_a_constant(monkeypatch):
    monkeypatch.setattr(team, "clock", Clock(tick=10))
    with pytest.warns(UserWarning, match="constant.*would not end in time"):
        model = te.AutoEnsembleRegressor(1, estimators=[Spy()]).fit(X, Y)
    assert_allclose(model.predict(X), Y.mean(), atol=0.05)


def test_a_long_member_is_cut_short_and_leaves_time_for_the_next(monkeypatch):
    monkeypatch.setattr(team, "clock", clock := Clock(tick=0.5))
    members = [("long", te.GradientBoostingRegressor(n_estimators=999)), ("line", te.Ridge())]
    model = te.AutoEnsembleRegressor(60, estimators=members, cv=2, random_state=0).fit(X, Y)
    assert clock.now < 60
    assert [model.leaderboard()[name].note for name in ("long", "line")] == ["cut short", ""]
    assert model.score(X, Y) > 0.9


def test_a_member_that_cannot_be_stopped_is_given_up_or_given_fewer_rows(monkeypatch, fits):
    monkeypatch.setattr(team, "clock", clock := Clock(tick=0))
    model = te.AutoEnsembleRegressor(4, estimators=[te.Ridge(), Slow()]).fit(X, Y)
    assert (model.leaderboard()["slow"].note[:7], len(fits)) == ("skipped", 1)
    assert clock.now < 4
    clock.now = 0
    model = te.AutoEnsembleRegressor(500, estimators=[Slow()]).fit(*values(20_000))
    assert model.leaderboard()["slow"].note == "cut short"
    assert clock.now < 500


def test_a_limit_that_is_over_at_once_still_gives_a_model():
    model = te.AutoEnsembleRegressor(1e-9, random_state=0).fit(X, Y)
    assert list(model.named_estimators_) == ["boosting"]
    assert model.score(X, Y) > 0
    with pytest.raises(ValueError, match="time_limit"):
        model.set_params(time_limit=0).fit(X, Y)


def test_the_mix_follows_the_metric():
    y = np.random.default_rng(0).lognormal(sigma=1.5, size=200)
    members = [
        te.GradientBoostingRegressor(loss=k, n_estimators=1)
        for k in ("squared_error", "absolute_error")
    ]
    model = te.AutoEnsembleRegressor(estimators=members, cv=2, metric="neg_mean_absolute_error")
    error = mean_absolute_error(y, model.set_params(random_state=0).fit(X, y).predict(X))
    assert error < 1.02 * np.abs(y - np.median(y)).mean() < np.abs(y - y.mean()).mean()


def test_with_a_time_splitter_the_latest_rows_validate_and_are_then_learned():
    when = np.arange(200.0)[:, None]
    booster = te.GradientBoostingRegressor(learning_rate=0.5, n_iter_no_change=3, random_splits=0)
    model = te.AutoEnsembleRegressor(estimators=[booster], cv=TimeSeriesSplit(4))
    ((train, held),) = model.fit(when, when[:, 0]).folds_
    assert (train.max(), held.min()) == (159, 160)
    assert np.nanmax(model.oof_predictions_) < 160
    assert model.predict_members([[199.0]])[0, 0] > 190


def test_calendar_parts_are_those_of_pandas():
    seconds = np.random.default_rng(0).integers(-(10**10), 10**10, 5000)
    leap_days = pd.to_datetime(["2000-02-29 23:59:59", "1900-03-01 00:00:00"]).as_unit("s")
    times = pd.DatetimeIndex(seconds.astype("M8[s]")).append(leap_days)
    found = calendar_parts(torch.tensor([*times.asi8, np.nan], dtype=torch.float64))
    for part, expected in zip(found, (times.month, times.day_of_week, times.hour), strict=True):
        assert_array_equal(part, [*expected, np.nan])


def test_weekends_and_nights_are_learned_for_dates_that_are_still_to_come():
    when = pd.date_range("2024-01-01", periods=900, freq="7h")
    frame, y = pd.DataFrame({"when": when}), (when.day_of_week > 4) | (when.hour < 6)
    model = te.AutoEnsembleClassifier(estimators=[te.DecisionTreeClassifier(max_depth=2)], cv=2)
    assert model.fit(frame[:600], y[:600]).score(frame[600:], y[600:]) == 1
    assert model.feature_importances_.tolist() == pytest.approx([1])


@pytest.mark.parametrize(
    "member",
    [te.ExtraTreesRegressor(3), te.GradientBoostingRegressor(n_estimators=4, oblique=True)],
)
def test_joined_trees_predict_the_mean_of_their_folds(member, monkeypatch):
    shop = np.arange(200) % 60
    frame, y, each = pd.DataFrame(X).assign(shop=shop.astype(str)), Y + 5 * (shop % 2), []

    def recorded(*arguments):
        models = fit_folds(*arguments)
        each.extend(model.predict(frame) for model in models)
        return models

    monkeypatch.setattr("torchens.ensembles.mixed.budget.fit_folds", recorded)
    model = te.AutoEnsembleRegressor(estimators=[member], cv=3).fit(frame, y)
    assert_allclose(model.predict_members(frame)[0], np.mean(each, 0), atol=1e-12)
    assert len(each) == 3


def test_a_slow_member_keeps_to_five_folds_that_are_pairs_of_a_small_tables_ten(fits, monkeypatch):
    monkeypatch.setattr(auto, "portfolio", lambda *_: [Candidate("spy", Spy(), is_slow=True)])
    model = te.AutoEnsembleRegressor().fit(np.arange(200.0)[:, None], Y)
    trained = [set(fit["X"][:, 0]) for fit in fits]
    assert [len(rows) for rows in trained] == [160] * 5
    assert [sum(rows <= set(train) for rows in trained) for train, _ in model.folds_] == [1] * 10


def test_a_first_step_that_compiles_kernels_does_not_use_up_its_members_share(monkeypatch):
    monkeypatch.setattr(team, "clock", clock := Clock(tick=1))
    deadline, clock.now = Deadline(end=60, share=0.5), 30
    assert next(step for step in range(1, 60) if deadline(step, {})) == 13
