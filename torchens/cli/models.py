"""The models that `torchens fit` offers, and their settings."""

import ast
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any

import torchens
from torchens.cli.options import Task
from torchens.cli.output import listing

# Classes go by name, so that listing the models in --help does not import them.
MODELS = {
    "auto": "AutoEnsemble",
    "stack": "Stacking",
    "boosting": "GradientBoosting",
    "forest": "RandomForest",
    "extra-trees": "ExtraTrees",
    "bagging": "Bagging",
    "adaboost": "AdaBoost",
    "mlp": "MLP",
}
_SUFFIXES: dict[Task, str] = {"classification": "Classifier", "regression": "Regressor"}


def check_model_name(name: str) -> None:
    if name not in MODELS:
        raise ValueError(f"There is no model called {name!r}. Choose from {listing([*MODELS])}.")


def parse_settings(pairs: Iterable[str]) -> dict[str, object]:
    """KEY=VALUE pairs, each value a Python literal or else text."""
    settings = {}
    for pair in pairs:
        key, equals, text = (part.strip() for part in pair.partition("="))
        if not (key and equals):
            raise ValueError(f"--set takes KEY=VALUE, such as n_estimators=200, not {pair!r}.")
        settings[key] = _literal(text)
    return settings


def make_model(name: str, task: Task, settings: dict[str, object], **defaults: object) -> Any:
    """An unfitted estimator. It takes those of the `defaults` that it knows, then the settings."""
    model = getattr(torchens, MODELS[name] + _SUFFIXES[task])()
    if name == "stack":  # Listed, so that --set reaches them as in forest__max_depth=8.
        from torchens.ensembles.mixed.portfolio import usual_members

        model.set_params(estimators=usual_members(task == "classification"))
    known = model.get_params()
    for key in settings:
        if key not in known:
            guess = "".join(f" Did you mean {near}?" for near in get_close_matches(key, known, 1))
            own = listing([*model.get_params(deep=False)])
            raise ValueError(f"{name} has no setting {key!r}.{guess} It has {own}.")
    model.set_params(**{key: defaults[key] for key in defaults.keys() & known} | settings)
    if "oob_score" in known and "oob_score" not in settings:
        model.set_params(oob_score=bool(model.bootstrap))
    return model


def _literal(text: str) -> object:
    # As text, "false" would be true.
    source = text.capitalize() if text.lower() in {"true", "false", "none"} else text
    try:
        return ast.literal_eval(source)
    except (ValueError, TypeError, SyntaxError):
        return text
