"""Growing an ensemble in several fits gives what one fit would have."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone, is_classifier

import torchens
from torchens import (
    AdaBoostClassifier,
    DecisionTreeClassifier,
    RandomForestClassifier,
    RandomForestRegressor,
)

MODELS = {
    "stumps": AdaBoostClassifier(),
    "resampled": AdaBoostClassifier(DecisionTreeClassifier(max_depth=2), resample=True),
    "boosted forests": AdaBoostClassifier(RandomForestClassifier(3, max_depth=2)),
    "forest": RandomForestClassifier(oob_score=True),
    "regression": RandomForestRegressor(oob_score=True, max_samples=0.8),
}


def table(seed):
    rng = np.random.default_rng(seed)
    size, shop = rng.normal(size=500), rng.integers(90, size=500)
    y = (size + 2 * (shop % 2) + rng.normal(0, 0.7, 500) > 1).astype(int)
    return pd.DataFrame({"size": size, "shop": [f"shop {number}" for number in shop]}), y


OLD, NEW, HELD_OUT = map(table, range(3))


@pytest.fixture(params=MODELS)
def model(request):
    return clone(MODELS[request.param]).set_params(warm_start=True, random_state=0)


@pytest.fixture(params=[["size"], ["size", "shop"]], ids=["numbers", "many levels"])
def grow(request):
    def grow(model, size, rows):
        frame, held_out = rows[0][request.param], (HELD_OUT[0][request.param], HELD_OUT[1])
        return model.set_params(n_estimators=size).fit(frame, rows[1], eval_set=held_out)

    return grow


def members(model):
    return model.predict_members(HELD_OUT[0], proba=is_classifier(model))


def assert_same(model, expected):
    assert_array_equal(members(model), members(expected))
    assert model.history_.keys() == expected.history_.keys()
    for name, values in expected.history_.items():
        assert_allclose(model.history_[name], values, err_msg=name)
    assert getattr(model, "oob_score_", 0) == pytest.approx(getattr(expected, "oob_score_", 0))


@pytest.mark.parametrize("reload", [False, True])
def test_two_fits_equal_one(model, grow, reload, tmp_path):
    whole = grow(clone(model), 9, OLD)
    grow(model, 4, OLD).save(tmp_path / "model")
    model = torchens.load(tmp_path / "model") if reload else model
    assert_same(grow(model, 9, OLD), whole)
    assert_same(grow(model, 9, OLD), whole)


def test_new_rows_add_members_and_keep_the_old_ones(model, grow):
    before = members(grow(model, 4, OLD))
    on_old_rows = members(grow(clone(model), 9, OLD))
    after = members(grow(model, 9, NEW))
    assert_array_equal(after[:4], before)
    assert len(after) == 9
    assert not np.array_equal(after[4], on_old_rows[4])
    if is_classifier(model):
        assert model.history_["eval/error"][-1] == pytest.approx(1 - model.score(*HELD_OUT))


def test_two_fits_on_new_rows_equal_one(model, grow):
    whole = grow(grow(clone(model), 3, OLD), 9, NEW)
    assert_same(grow(grow(grow(model, 3, OLD), 6, NEW), 9, NEW), whole)


def test_shuffled_rows_are_not_scored_by_trees_that_saw_them():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(600, 3)), rng.integers(2, size=600)
    forest = RandomForestClassifier(30, oob_score=True, warm_start=True, random_state=0).fit(X, y)
    forest.set_params(n_estimators=40).fit(X[::-1], y[::-1])
    assert forest.oob_score_ == pytest.approx(0.5, abs=0.07)


def test_a_score_can_be_asked_for_afterwards_and_does_not_go_stale(grow):
    expected = grow(RandomForestClassifier(oob_score=True, random_state=0), 9, OLD).oob_score_
    forest = grow(RandomForestClassifier(warm_start=True, random_state=0), 9, OLD)
    assert grow(forest.set_params(oob_score=True), 9, OLD).oob_score_ == expected
    assert not hasattr(grow(forest.set_params(oob_score=False), 12, OLD), "oob_score_")


@pytest.mark.parametrize(
    ("y", "target_error"),
    [([0] * 5 + [1] * 5, None), ([1, 1, 1, 0, 0, 0, 1, 1, 1, 0], 0)],
    ids=["perfect member", "target error"],
)
def test_boosting_that_has_finished_adds_nothing(y, target_error):
    x = np.arange(10)[:, None]
    model = AdaBoostClassifier(n_estimators=5, target_error=target_error, warm_start=True).fit(x, y)
    expected = model.estimator_weights_
    assert_array_equal(model.set_params(n_estimators=9).fit(x, y).estimator_weights_, expected)


def test_members_keep_the_class_and_settings_they_were_fitted_with():
    model = AdaBoostClassifier(n_estimators=2, warm_start=True).fit(*OLD)
    model.set_params(estimator=DecisionTreeClassifier(max_depth=3), n_estimators=3).fit(*OLD)
    assert [getattr(member, "max_depth", None) for member in model.estimators_] == [None, None, 3]


def test_a_refused_warm_start_keeps_the_model(model):
    before = members(model.set_params(n_estimators=4).fit(*OLD))
    with pytest.raises(ValueError, match="n_estimators must be at least 4"):
        model.set_params(n_estimators=3).fit(*OLD)
    with pytest.raises(ValueError, match="'shop'"):
        model.set_params(n_estimators=9).fit(OLD[0][["size"]], OLD[1])
    with pytest.raises(ZeroDivisionError):
        model.fit(*NEW, callbacks=[lambda step, _: 0 / (step - 7)])
    assert_array_equal(members(model), before)
    assert {len(values) for values in model.history_.values()} == {4}
