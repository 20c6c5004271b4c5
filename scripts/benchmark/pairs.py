"""Every public estimator and function, beside the peers that do its job with like settings."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import lightgbm
import numpy as np
import scipy
import xgboost
from sklearn import calibration, ensemble, impute, inspection, linear_model, neighbors, svm, tree
from sklearn.cluster import KMeans
from sklearn.compose import make_column_transformer
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_selection import SelectFromModel
from sklearn.model_selection import cross_val_predict
from sklearn.naive_bayes import GaussianNB
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder
from tables import Split
from torch import nn

import torchens
from torchens import analysis

type Make = Callable[[], Any]

_TREES, _EPOCHS, _HIDDEN = 20, 5, 64


class Pair(NamedTuple):
    ours: Make
    peers: tuple[Make, ...]
    adds_columns: bool = False  # Whether peers need categories one-hot, and not as codes.
    methods: tuple[str, ...] = ("predict_proba", "predict", "transform")  # The first that exists.


def with_encoder(peer: Any, text_columns: list[str], adds_columns: bool) -> Any:
    """What a peer needs in order to read text."""
    encoder = (
        OneHotEncoder(handle_unknown="ignore", max_categories=256)
        if adds_columns
        else OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1)
    )
    columns = make_column_transformer((encoder, text_columns), remainder="passthrough")
    return make_pipeline(columns, peer)


def _namesake(module: Any, name: str, adds_columns: bool = False, **settings: Any) -> Pair:
    ours, theirs = (partial(getattr(home, name), **settings) for home in (torchens, module))
    return Pair(ours, (theirs,), adds_columns)


def _members(is_ours: bool, task: str) -> list[tuple[str, Any]]:
    linear = "Ridge" if task == "Regressor" else "LogisticRegression"
    forest = getattr(torchens if is_ours else ensemble, f"RandomForest{task}")
    return [
        ("forest", forest(n_estimators=5, max_features="sqrt")),
        ("linear", getattr(torchens if is_ours else linear_model, linear)()),
    ]


def _network(n_outputs: int) -> nn.Module:
    return nn.Sequential(nn.LazyLinear(_HIDDEN), nn.ReLU(), nn.Linear(_HIDDEN, n_outputs))


def _for_task(task: str, n_outputs: int) -> dict[str, Pair]:
    def ours(stem: str, *arguments: Any, **settings: Any) -> Make:
        return partial(getattr(torchens, stem + task), *arguments, **settings)

    def team(stem: str, **settings: Any) -> Pair:
        theirs = partial(getattr(ensemble, stem + task), _members(False, task), **settings)
        return Pair(ours(stem, _members(True, task), **settings), (theirs,))

    rounds = {"n_estimators": _TREES, "learning_rate": 0.1, "max_depth": 6}
    boosters = (
        partial(getattr(lightgbm, f"LGBM{task}"), **rounds, num_leaves=64, verbose=-1, n_jobs=1),
        partial(getattr(xgboost, f"XGB{task}"), **rounds, n_jobs=1),
    )
    is_values = task == "Regressor"
    layers = {"hidden_layer_sizes": (_HIDDEN,), "batch_size": 200}
    network = partial(MLPRegressor if is_values else MLPClassifier, **layers, max_iter=_EPOCHS)
    epochs = {"epochs": _EPOCHS, "batch_size": 200, "early_stopping": False}
    bagged = getattr(ensemble, f"Bagging{task}")
    module = partial(_network, 1 if is_values else n_outputs)
    pairs = {
        "AdaBoost": _namesake(ensemble, f"AdaBoost{task}", n_estimators=_TREES),
        "AutoEnsemble": Pair(ours("AutoEnsemble", time_limit=2), ()),
        "Bagging": _namesake(ensemble, f"Bagging{task}", n_estimators=3),
        "DecisionTree": _namesake(tree, f"DecisionTree{task}"),
        "DeepEnsemble": Pair(
            ours("DeepEnsemble", module, n_estimators=3, **epochs),
            (lambda: bagged(network(), 3, bootstrap=False),),
            adds_columns=True,
        ),
        "GradientBoosting": Pair(ours("GradientBoosting", **rounds, max_leaf_nodes=None), boosters),
        "KNeighbors": _namesake(neighbors, f"KNeighbors{task}", adds_columns=True),
        "MLP": Pair(ours("MLP", n_heads=1, **layers | epochs), (network,), adds_columns=True),
        "Neural": Pair(ours("Neural", module, **epochs), (network,), adds_columns=True),
        "Stacking": team("Stacking"),
        "Voting": team("Voting", **{} if is_values else {"voting": "soft"}),
    }
    for stem in ("ExtraTrees", "RandomForest"):
        pairs[stem] = _namesake(ensemble, stem + task, n_estimators=_TREES, max_features="sqrt")
    return {stem + task: pair for stem, pair in pairs.items()}


def _leaves_then(last: Make) -> Any:
    return make_pipeline(ensemble.RandomTreesEmbedding(_TREES), last())


def estimators(n_classes: int) -> dict[str, Pair]:
    forest = partial(ensemble.RandomForestClassifier, _TREES)
    our_forest = partial(torchens.RandomForestClassifier, _TREES)
    filler = {"n_estimators": 3, "max_features": 0.5, "min_samples_leaf": 5}
    filling = partial(impute.IterativeImputer, max_iter=1, skip_complete=True)
    pairs = {
        **_for_task("Classifier", n_classes),
        **_for_task("Regressor", n_classes),
        "CalibratedClassifier": Pair(
            lambda: torchens.CalibratedClassifier(our_forest()),
            (lambda: calibration.CalibratedClassifierCV(forest(), ensemble=False),),
        ),
        "DecisionStumpClassifier": Pair(
            torchens.DecisionStumpClassifier, (partial(tree.DecisionTreeClassifier, max_depth=1),)
        ),
        "ForestClustering": Pair(
            partial(torchens.ForestClustering, n_estimators=_TREES),
            (partial(_leaves_then, KMeans),),
        ),
        "ForestEmbedding": Pair(
            partial(torchens.ForestEmbedding, n_estimators=_TREES),
            (partial(_leaves_then, TruncatedSVD),),
        ),
        "ForestImputer": Pair(
            partial(torchens.ForestImputer, skip_complete=True, **filler),
            (lambda: filling(ensemble.RandomForestRegressor(**filler)),),
        ),
        "ForestSelector": Pair(
            lambda: torchens.ForestSelector(5, estimator=our_forest()),
            (lambda: SelectFromModel(forest(), max_features=5),),
        ),
        "GaussianNB": Pair(torchens.GaussianNB, (GaussianNB,)),
        "IsolationForest": _namesake(ensemble, "IsolationForest"),
        "LinearSVC": _namesake(svm, "LinearSVC", adds_columns=True),
    }
    for name in ("LogisticRegression", "Perceptron", "Ridge"):
        pairs[name] = _namesake(linear_model, name, adds_columns=True)
    for name in ("LinearSVC", "Perceptron"):  # The peers have no probabilities.
        pairs[name] = pairs[name]._replace(methods=("predict",))
    return dict(sorted(pairs.items()))


def _explained(split: Split, n_rows: int, is_ours: bool) -> Make:
    shared = {"n_estimators": _TREES, "max_depth": 6, "learning_rate": 0.1}
    rows = split.X_test[:n_rows]
    if is_ours:
        model = torchens.GradientBoostingClassifier(**shared, max_leaf_nodes=None)
        return partial(analysis.shap_values, model.fit(split.X, split.y), rows)
    booster = xgboost.XGBClassifier(**shared, n_jobs=1).fit(split.X, split.y).get_booster()
    return lambda: booster.predict(xgboost.DMatrix(rows), pred_contribs=True)


def _forest(split: Split, is_ours: bool) -> Any:
    return (torchens if is_ours else ensemble).RandomForestClassifier(_TREES).fit(split.X, split.y)


def _permuted(split: Split, is_ours: bool) -> Make:
    function = (analysis if is_ours else inspection).permutation_importance
    return partial(function, _forest(split, is_ours), split.X_test, split.y_test, n_repeats=1)


def _by_members(split: Split, is_ours: bool, name: str, *extra: Any) -> Make:
    """The peer only asks each tree, which any such measure must do first."""
    forest = _forest(split, is_ours)
    if is_ours:
        return partial(getattr(analysis, name), forest, split.X_test, *extra)
    return lambda: [member.predict_proba(split.X_test) for member in forest.estimators_]


def _decomposed(split: Split, is_ours: bool) -> Make:
    if is_ours:
        parts = split.X, split.y, split.X_test, split.y_test
        return partial(analysis.bias_variance, torchens.DecisionTreeClassifier(), *parts, 3)
    bag = ensemble.BaggingClassifier(n_estimators=3)
    return lambda: bag.fit(split.X, split.y).predict(split.X_test)


def _combined(split: Split, is_ours: bool, name: str) -> Make:
    """Functions of saved predictions, from ten members."""
    rng, y = np.random.default_rng(0), split.y
    chances = rng.dirichlet(np.ones(y.max() + 1), (10, len(y)))
    chances[:, np.arange(len(y)), y] += rng.random((10, len(y))) ** 4
    chances /= chances.sum(2, keepdims=True)
    labels, side_by_side = chances.argmax(2), np.hstack(chances)
    top = linear_model.LogisticRegression()

    def stacked() -> Any:  # Ours also scores the top out of fold.
        return cross_val_predict(top, side_by_side, y), top.fit(side_by_side, y)

    return {
        "average": (partial(np.average, chances, 0), partial(torchens.average, chances)),
        "diversity": (
            partial(scipy.spatial.distance.pdist, labels, "hamming"),
            partial(analysis.diversity, labels),
        ),
        "learn_weights": (
            partial(top.fit, side_by_side, y),
            partial(torchens.learn_weights, chances, y),
        ),
        "stack_predictions": (stacked, partial(torchens.stack_predictions, chances, y)),
        "vote": (partial(scipy.stats.mode, labels), partial(torchens.vote, labels)),
    }[name][is_ours]


# Each makes the call to time, from a split and whether the call is ours.
FUNCTIONS: dict[str, Callable[[Split, bool], Make]] = {
    "bias_variance": _decomposed,
    "margins": lambda split, is_ours: _by_members(split, is_ours, "margins", split.y_test),
    "permutation_importance": _permuted,
    "reliability": lambda split, is_ours: _by_members(split, is_ours, "reliability", split.y_test),
    "shap_values": lambda split, is_ours: _explained(split, 200, is_ours),
    "shap_values, one row": lambda split, is_ours: _explained(split, 1, is_ours),
    "uncertainty": partial(_by_members, name="uncertainty"),
    **{
        name: partial(_combined, name=name)
        for name in ("average", "diversity", "learn_weights", "stack_predictions", "vote")
    },
}
