import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import ensemble, naive_bayes, svm, tree
from sklearn.base import clone
from sklearn.metrics import mean_absolute_error
from sklearn.model_selection import GridSearchCV

import torchens as te
from tests.ensembles.mixed.support import Broken, Says, classes, values

X, Y = classes(n_classes=3)
THEIRS = [
    ("bayes", naive_bayes.GaussianNB()),
    ("stump", tree.DecisionTreeClassifier(max_depth=1, random_state=0)),
    ("tree", tree.DecisionTreeClassifier(max_depth=4, random_state=0)),
]


def voters(*labels):
    return [
        (f"v{i}", Says(["a", "b", "c"], np.eye(3)["abc".index(k)])) for i, k in enumerate(labels)
    ]


@pytest.mark.parametrize("voting", ["soft", "hard"])
def test_weighted_votes_are_scikit_learns(voting):
    arguments = {"voting": voting, "weights": [2, 1.5, 1]}
    ours = te.VotingClassifier(THEIRS, **arguments).fit(X, Y)
    theirs = ensemble.VotingClassifier(THEIRS, **arguments).fit(X, Y)
    assert_array_equal(ours.predict(X), theirs.predict(X))
    assert_array_equal(ours.predict_members(X), [m.predict(X) for m in theirs.estimators_])
    assert_allclose(ours.transform(X), theirs.transform(X))
    assert_allclose(ours.weights_, np.array([2, 1.5, 1]) / 4.5)
    if voting == "soft":
        assert_allclose(ours.predict_proba(X), theirs.predict_proba(X))


def test_values_are_a_weighted_mean_at_every_stage():
    rows, y = values()
    members = [te.Ridge(), te.DecisionTreeRegressor(max_depth=2), te.KNeighborsRegressor()]
    model = te.VotingRegressor(members, weights=[1, 3, 4]).fit(rows, y)
    each = [member.fit(rows, y).predict(rows) for member in members]
    expected = [np.average(each[:k], 0, [1, 3, 4][:k]) for k in (1, 2, 3)]
    assert_allclose(list(model.staged_predict(rows)), expected)
    assert list(model.named_estimators_) == [
        "ridge",
        "decisiontreeregressor",
        "kneighborsregressor",
    ]


@pytest.mark.parametrize("weights", [None, [0.1, 0.2, 0.3]])
def test_ties_are_fair_and_do_not_depend_on_the_batch(weights):
    members = voters("a", "a", "b") if weights else voters("a", "b")
    model = te.VotingClassifier(
        members, voting="hard", weights=weights, prefit=True, random_state=0
    )
    answers = model.predict(X)
    assert set(answers) == {"a", "b"}
    assert np.mean(answers == "a") == pytest.approx(0.5, abs=0.1)
    assert_array_equal(model.predict(X[::-3]), answers[::-3])


@pytest.mark.parametrize("unit", [1e-30, 1e-15, 2.0**32, 1e22])
def test_ties_are_fair_in_any_unit_and_alike_for_sparse_rows(unit):
    rng = np.random.default_rng(0)
    shape = 1000, X.shape[1]
    rows = unit * rng.integers(1, 10**4, shape) * (rng.random(shape) < [1, *[0.5] * (shape[1] - 1)])
    model = te.VotingClassifier(voters("a", "b"), voting="hard", prefit=True, random_state=0)
    answers = model.predict(rows)
    assert np.mean(answers == "a") == pytest.approx(0.5, abs=0.06)
    assert_array_equal(model.predict(sparse.csr_array(rows)), answers)


@pytest.mark.parametrize(
    ("votes", "weights", "answer"),
    [("aab", None, "a"), ("abc", None, "?"), ("aabb", None, "?"), ("abc", [1, 3, 1], "b")],
)
def test_a_majority_needs_over_half_of_the_weight(votes, weights, answer):
    arguments = {"voting": "majority", "reject_label": "?"}
    model = te.VotingClassifier(voters(*votes), weights=weights, prefit=True, **arguments)
    assert model.predict(X[:2]).tolist() == [answer] * 2
    assert model.score(X[:2], ["a", "b"]) == (0 if answer == "?" else 0.5)
    assert te.vote([[vote] for vote in votes], weights, **arguments).tolist() == [answer]


def test_a_member_without_probabilities_gives_its_whole_vote():
    model = te.VotingClassifier([THEIRS[0], ("svm", svm.LinearSVC())]).fit(X, Y)
    bayes, machine = naive_bayes.GaussianNB().fit(X, Y), svm.LinearSVC().fit(X, Y)
    expected = (bayes.predict_proba(X) + np.eye(3)[machine.predict(X)]) / 2
    assert_allclose(model.predict_proba(X), expected)


def test_learned_weights_are_not_fooled_by_a_member_that_memorises():
    members = [("memory", te.KNeighborsClassifier(1)), ("linear", te.LogisticRegression())]
    model = te.VotingClassifier(members, weights="learn", random_state=0).fit(X, Y)
    assert 0 < model.weights_[0] < 0.15
    assert model.weights_.sum() == pytest.approx(1)
    assert_allclose(te.learn_weights(model.oof_predictions_, Y), model.weights_, atol=1e-6)


def test_learned_weights_find_the_true_mix_and_shrink_when_rows_are_few():
    rng = np.random.default_rng(0)
    each = rng.normal(size=(3, 4000))
    y = np.array([0.7, 0.3, 0]) @ each + rng.normal(size=4000)
    assert_allclose(te.learn_weights(each, y), [0.7, 0.3, 0], atol=0.04)
    assert te.learn_weights(each[:, :6], y[:6]).min() > 0.1


def test_learned_weights_follow_the_metric():
    y = np.random.default_rng(0).lognormal(sigma=1.5, size=1000)
    each = np.array([np.full(1000, y.mean()), np.full(1000, np.median(y))])
    weights = te.learn_weights(each, y, metric="neg_mean_absolute_error")
    assert mean_absolute_error(y, weights @ each) < 1.01 * mean_absolute_error(y, each[1])
    assert te.learn_weights(each, y)[0] > 0.7


def test_functions_of_saved_predictions_match_the_estimator():
    model = te.VotingClassifier(THEIRS, weights=[2, 1.5, 1]).fit(X, Y)
    chances, weights = model.predict_members(X, proba=True), model.weights
    assert_allclose(te.average(chances, weights), model.predict_proba(X))
    assert_array_equal(te.vote(chances, weights, voting="soft"), model.predict(X))
    hard = model.set_params(voting="hard").predict(X)
    assert_array_equal(te.vote(model.predict_members(X), weights), hard)
    assert torch.equal(te.vote(torch.tensor(chances), weights), torch.tensor(hard))
    tied = te.vote([["a"] * 400, ["b"] * 400], random_state=0)
    assert np.mean(tied == "a") == pytest.approx(0.5, abs=0.1)


def test_members_and_their_settings_can_be_searched():
    members = [("tree", te.DecisionTreeClassifier()), ("bayes", te.GaussianNB())]
    model = te.VotingClassifier(members, weights=[3, 1])
    grid = {"tree__max_depth": [2], "bayes": ["drop"]}
    best = GridSearchCV(model, grid, cv=2).fit(X, Y).best_estimator_
    assert (best.named_estimators_.tree.get_depth(), best.weights_.tolist()) == (2, [1])
    assert clone(model).get_params()["tree__max_depth"] is members[0][1].max_depth is None


def test_a_callback_ends_the_fit_with_the_members_so_far(tmp_path):
    model = te.VotingClassifier([*THEIRS[:2], ("late", Broken())], weights=[1, 3, 9])
    model.fit(X, Y, callbacks=[lambda step, _: step == 2], eval_set=(X, Y))
    assert model.weights_.tolist() == [0.25, 0.75]
    assert model.history_["eval/error"][-1] == pytest.approx(1 - model.score(X, Y))
    inner = te.RandomForestClassifier(2, log_dir=tmp_path)
    te.VotingClassifier([inner], log_dir=tmp_path).fit(X, Y)
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"weights": [1, 2]}, "each of the 3 members"),
        ({"weights": [1, -1, 1]}, "not negative"),
        ({"weights": "lern"}, "weights must be"),
        ({"voting": "loud"}, "voting must be"),
        ({"voting": "majority", "reject_label": 1}, "different from every class"),
        ({"estimators": []}, "at least one"),
        ({"estimators": [THEIRS[0], THEIRS[0]]}, "named 'bayes'"),
        ({"estimators": [("weights", te.GaussianNB())]}, "names no setting"),
        ({"estimators": [("line", te.Ridge())]}, "'line'.*is a regressor"),
        ({"weights": "learn", "cv": 1}, "cv must be"),
        ({"prefit": True}, "'bayes'.*not fitted"),
    ],
)
def test_bad_settings_are_refused(arguments, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        te.VotingClassifier(**{"estimators": THEIRS, **arguments}).fit(X, Y)
