"""How many rounds a fit keeps: early stopping, warm starts, interruptions and bad settings."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import get_scorer, log_loss, make_scorer, max_error
from sklearn.model_selection import GroupKFold, KFold, TimeSeriesSplit

from torchens import GradientBoostingClassifier, GradientBoostingRegressor, load

COMMON = {"random_state": 0, "learning_rate": 0.3, "n_iter_no_change": 6}
Classifier = partial(GradientBoostingClassifier, **COMMON)
Regressor = partial(GradientBoostingRegressor, **COMMON)

_rng = np.random.default_rng(0)
X, HELD = _rng.normal(size=(2, 400, 4))
Y, HELD_Y = (x[:, 0] + x[:, 1] * x[:, 2] + _rng.normal(size=400) for x in (X, HELD))
LABELS, HELD_LABELS = (np.digitize(y, [-0.5, 0.5]) for y in (Y, HELD_Y))


def interrupt_at(last):
    def callback(step, metrics):
        if step == last:
            raise KeyboardInterrupt

    return callback


def test_the_best_round_of_eval_set_is_kept():
    model = Classifier().fit(X, LABELS, eval_set=(HELD, HELD_LABELS))
    curve = model.history_["eval/loss"]
    full = Classifier(n_estimators=len(curve), n_iter_no_change=None).fit(X, LABELS)
    stages = list(full.staged_predict_proba(HELD))
    assert_allclose(curve, [log_loss(HELD_LABELS, stage) for stage in stages])
    assert model.n_estimators_ == np.argmin(curve) + 1 == len(curve) - 6
    assert_allclose(model.predict_proba(HELD), stages[np.argmin(curve)])


@pytest.mark.parametrize("metric", ["accuracy", "roc_auc", "f1", "neg_brier_score", "r2"])
def test_any_metric_is_followed(metric):
    make, y, held = (Regressor, Y, HELD_Y) if metric == "r2" else (Classifier, Y > 0, HELD_Y > 0)
    model = make(metric=metric).fit(X, y, eval_set=(HELD, held))
    assert_allclose(get_scorer(metric)(model, HELD, held), max(model.history_["eval/score"]))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.UndefinedMetricWarning")
def test_folds_that_lack_a_rare_class_are_left_out_of_the_score():
    model = Classifier(metric="roc_auc", cv=5).fit(X, X[:, 0] > np.sort(X[:, 0])[-5])
    assert max(model.history_["validation/score"]) > 0.8


def test_a_metric_that_is_never_a_number_is_refused():
    with pytest.raises(ValueError, match="metric"):
        Regressor(metric=lambda model, X, y: np.nan).fit(X, Y)


@pytest.mark.parametrize("cv", [None, 0.3, 3, GroupKFold(3), KFold(2)], ids=str)
def test_copies_of_a_row_in_one_group_are_held_out_together(cv):
    groups, noise = np.arange(100).repeat(6), HELD_Y[:100] / HELD_Y[:100].std()
    model = Regressor(cv=cv, n_estimators=40, early_stopping=True)
    honest = min(model.fit(X[groups], noise[groups], groups=groups).history_["validation/loss"])
    leaked = min(model.set_params(cv=3).fit(X[groups], noise[groups]).history_["validation/loss"])
    assert leaked < 0.15 < 0.3 < honest  # Predicting the mean would lose 0.5.


def test_the_latest_rows_validate_and_are_then_learned():
    rows, y = np.arange(400.0)[:, None] // 100, np.repeat([0.0, 0, 0, 10], 100)
    model = Regressor(cv=TimeSeriesSplit(3), learning_rate=1.0, random_splits=0).fit(rows, y)
    assert_allclose(model.history_["validation/loss"], 10**2 / 2)
    assert_allclose(model.predict(rows), y, atol=0.1)


@pytest.mark.parametrize(("early_stopping", "patience"), [(False, 6), ("auto", None)])
def test_a_number_of_rounds_is_obeyed(early_stopping, patience):
    model = Classifier(n_estimators=70, early_stopping=early_stopping, n_iter_no_change=patience)
    model.fit(X, LABELS, eval_set=(HELD, HELD_LABELS))
    assert model.n_estimators_ == len(model.history_["train/loss"]) == 70


@pytest.mark.parametrize("reload", [False, True], ids=["in memory", "loaded"])
@pytest.mark.parametrize(
    ("make", "y"),
    [
        (partial(Classifier, subsample=0.7), LABELS),
        (partial(Classifier, vector_leaves=True), LABELS),
        (partial(Classifier, loss="exponential"), Y > 0),
        (partial(Regressor, random_splits=0.5), Y),
        (partial(Regressor, loss="quantile", quantile=[0.2, 0.7]), Y),
        (partial(Regressor, categorical_features=[4]), Y),
    ],
    ids=["classes", "vector leaves", "exponential", "values", "quantiles", "many levels"],
)
def test_a_warm_start_equals_one_fit(tmp_path, make, y, reload):
    rows, make = np.c_[X, np.arange(400) % 90], partial(make, n_iter_no_change=None)
    whole, model = make(n_estimators=9).fit(rows, y), make(n_estimators=4).fit(rows, y)
    if reload:
        model.save(tmp_path / "model")
        model = load(tmp_path / "model")
    model.set_params(warm_start=True, n_estimators=9).fit(rows, y)
    assert_allclose(model.predict_members(rows), whole.predict_members(rows), atol=1e-5)
    assert_allclose(model.history_["train/loss"], whole.history_["train/loss"], rtol=1e-5)


def test_a_warm_start_keeps_no_round_that_harms_eval_set():
    model = Regressor(n_estimators=3, n_iter_no_change=None).fit(X, Y)
    before = model.predict(HELD)  # As a target, this is fitted perfectly already.
    model.set_params(warm_start=True, n_estimators="auto").fit(X, Y, eval_set=(HELD, before))
    assert model.n_estimators_ == 3


def test_a_warm_start_keeps_the_learning_rate_that_was_chosen():
    model = GradientBoostingRegressor(random_state=0, n_iter_no_change=3, cv=0.3).fit(X, Y)
    rate = model.settings_["learning_rate"]
    model.set_params(warm_start=True, n_estimators=model.n_estimators_ + 1, early_stopping=False)
    model.fit(X, Y)
    assert model.settings_["learning_rate"] == rate


@pytest.mark.parametrize(
    "settings",
    [
        {"cv": TimeSeriesSplit(2)},
        {"metric": make_scorer(max_error, greater_is_better=False)},
        {"monotonic_cst": {0: 1}, "interaction_cst": [{0, 1}, (2, 3)]},
        {"loss": "quantile", "quantile": np.array([0.1, 0.9]), "max_leaf_nodes": np.int64(4)},
    ],
    ids=["splitter", "scorer", "constraints", "numpy"],
)
def test_any_settings_are_saved(tmp_path, settings, device):
    model = Regressor(n_estimators=4, early_stopping=True, **settings).fit(X, Y)
    model.save(tmp_path / "model")
    assert_array_equal(load(tmp_path / "model", device).predict(HELD), model.predict(HELD))


@pytest.mark.parametrize("y", [Y > 0, LABELS], ids=["two classes", "three"])
def test_stages_are_shorter_fits(y):
    model = Classifier(n_estimators=4, n_iter_no_change=None).fit(X, y)
    shorter = [Classifier(n_estimators=n, n_iter_no_change=None).fit(X, y) for n in range(1, 5)]
    for method in ("predict", "predict_proba", "decision_function"):
        stages = list(getattr(model, f"staged_{method}")(HELD))
        assert_allclose(stages, [getattr(short, method)(HELD) for short in shorter], atol=1e-12)
    rounds = [member.predict(HELD) for member in model.estimators_]
    assert_allclose(np.sum(rounds, axis=0), model.decision_function(HELD), atol=1e-12)


@pytest.mark.parametrize("n_estimators", [50, "auto"])
def test_an_interruption_keeps_the_finished_rounds(n_estimators):
    make = partial(Regressor, n_estimators=n_estimators, n_iter_no_change=None)
    model = make()
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, Y, callbacks=[interrupt_at(4)])
    stopped = make().fit(X, Y, callbacks=[lambda n, _: n == 4])
    assert model.n_estimators_ == 4
    assert_array_equal(model.predict(HELD), stopped.predict(HELD))


def test_an_interrupted_refit_keeps_the_best_round_of_the_search():
    calls = []

    def loss(raw, y):
        calls.append(None)
        if len(calls) == last_call:
            raise KeyboardInterrupt
        return (raw - y) ** 2

    model, last_call = Regressor(loss=loss, cv=0.3), 0
    best = np.argmin(model.fit(X, Y).history_["validation/loss"]) + 1
    last_call = 2 * len(calls)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, Y)
    assert model.n_estimators_ == best


@pytest.mark.parametrize(
    ("name", "values"),
    {
        "loss": ["log_loss", None, lambda raw, y: 1.0, lambda raw, y: y],
        "n_estimators": [0, 2.5, "many"],
        "learning_rate": [0, np.nan, "fast"],
        "max_depth": [0, "auto"],
        "max_leaf_nodes": [1, 2.5],
        "min_samples_leaf": [0, None],
        "l2_regularization": [-1, np.inf],
        "subsample": [0, 1.5],
        "max_features": [0, "half"],
        "random_splits": [2, None],
        "max_bins": [1, 256],
        "vector_leaves": ["yes"],
        "monotonic_cst": [[1], [2, 0, 0, 0], {"absent": 1}, 1, np.ones((4, 2))],
        "interaction_cst": ["all", [0, 1], [[9]]],
        "early_stopping": ["yes", 10],
        "metric": ["best", max_error, 3],
        "cv": [1, 1.0, "five"],
        "n_iter_no_change": [0],
        "quantile": [0, [], [0.5, 1], "median"],
    }.items(),
)
def test_bad_settings_are_refused_by_name(name, values):
    for value in values:
        model = Regressor(loss="quantile").set_params(**{name: value})
        with pytest.raises((TypeError, ValueError), match=name):
            model.fit(X, Y)


def test_a_round_that_samples_no_row_changes_nothing():
    X, y = np.arange(16.0)[:, None], np.arange(16.0)
    model = GradientBoostingRegressor(n_estimators=3, l2_regularization=0, subsample=1e-9)
    assert_allclose(model.fit(X, y).predict(X), y.mean())


def test_oblique_splits_follow_a_slanted_boundary():
    X = np.random.default_rng(0).normal(size=(2000, 2))
    y, settings = X[:, 0] > X[:, 1], {"n_estimators": 5, "max_depth": 1, "random_splits": 0}
    slanted = GradientBoostingClassifier(oblique=True, random_state=0, **settings)
    upright = GradientBoostingClassifier(random_state=0, **settings)
    assert slanted.fit(X[:1000], y[:1000]).score(X[1000:], y[1000:]) > 0.95
    assert upright.fit(X[:1000], y[:1000]).score(X[1000:], y[1000:]) < 0.9
    with pytest.raises(ValueError, match="oblique"):
        slanted.set_params(monotonic_cst=[1, 0]).fit(X, y)
