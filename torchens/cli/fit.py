"""`torchens fit`."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.model_selection import train_test_split

from torchens import ranks
from torchens.cli.describe import say_classes, say_columns, say_leaderboard, say_saved
from torchens.cli.examples import Examples
from torchens.cli.launch import unwinding_on_termination
from torchens.cli.models import make_model
from torchens.cli.options import Dialect
from torchens.cli.output import counted, note, say
from torchens.cli.sharing import jointly
from torchens.data.containers import split_off

_HELD_OUT_SHARE = 0.2
_FEWEST_ROWS_TO_SPLIT = 10


def run_fit(
    examples: Examples,
    dialect: Dialect,
    name: str,
    settings: dict[str, object],
    seed: int,
    out: Path,
    log_dir: Path,
) -> None:
    features, target, task = examples
    model = make_model(name, task, settings, random_state=seed, log_dir=str(log_dir))
    rows = counted(ranks.total(examples.n_rows), "row")
    shared = f", with the {ranks.mode()} shared among {ranks.size()} ranks" if ranks.mode() else ""
    note(f"Fitting {type(model).__name__} on {rows}{shared}.")
    with jointly():
        model.fit(features, target)
    if (dialect.date_format or "").startswith("%y"):  # A few such dates would pass for day first.
        model.date_format_ = dialect.date_format
    score = _score(model, examples, seed)
    if ranks.rank() == 0:
        with ranks.alone(), unwinding_on_termination():
            model.save(out)
            _report(model, f"Task: {task} of {model.target_name_!r}, from {rows}", score, out)


def _report(model: Any, title: str, score: str, out: Path) -> None:
    say(title)
    say_classes(model)
    say_columns(model)
    say_leaderboard(model)
    say()
    say(score)
    say_saved(model, out)


def _score(model: Any, examples: Examples, seed: int) -> str:
    """How well the model does on rows it has not seen, as a line of the report."""
    metric = "accuracy" if examples.task == "classification" else "R2"
    if math.isfinite(out_of_bag := getattr(model, "oob_score_", math.nan)):
        return f"Out-of-bag {metric}: {out_of_bag:.4f}"
    if hasattr(model, "leaderboard") and (board := model.leaderboard()).is_out_of_fold:
        return f"Out-of-fold {board.score_name}: {board.ensemble.score:.4f}"
    if ranks.least(examples.n_rows) < _FEWEST_ROWS_TO_SPLIT:
        return f"No score: holding rows out takes at least {_FEWEST_ROWS_TO_SPLIT} of them."
    train, test = map(examples.take, _split(examples, seed))
    n_held = ranks.total(len(test[0]))
    note(f"Fitting again without {n_held:,} of the rows, to score on them.")
    try:
        with jointly():
            twin = clone(model).set_params(log_dir=None).fit(*train)
    except (ValueError, ranks.RankError) as error:  # The model is sound, and still worth saving.
        return f"No score: the fit without the held-out rows failed. {error}"
    score = _joint_score(twin, *test) if ranks.shares_rows() else twin.score(*test)
    return f"Held-out {metric}: {score:.4f} ({counted(n_held, 'row')})"


def _joint_score(model: Any, features: Any, target: Any) -> float:
    """What `score` would give for the rows of all the ranks."""
    with ranks.together():
        if isinstance(target, str):
            features, target = split_off(features, target, "The target")
        truth, predictions = target.to_numpy(), model.predict(features)
    n_rows = ranks.total(len(truth))
    if hasattr(model, "classes_"):
        return ranks.total(int((predictions == truth).sum())) / n_rows
    mean = ranks.total(float(truth.sum())) / n_rows
    errors, spread = (ranks.total(float(np.square(truth - x).sum())) for x in (predictions, mean))
    return 1 - errors / spread if spread else float(errors == 0)


def _split(examples: Examples, seed: int) -> list[np.ndarray[Any, Any]]:
    """Row numbers to train and to test on, with classes in proportion where that is possible."""
    target, n_test = examples.target, math.ceil(_HELD_OUT_SHARE * examples.n_rows)
    if isinstance(target, str):  # So many rows need no strata, which take far more memory.
        is_held = np.random.default_rng(seed).permutation(np.arange(examples.n_rows) < n_test)
        return [np.flatnonzero(~is_held), np.flatnonzero(is_held)]
    sizes = target.unique_counts()
    stratify = examples.task == "classification" and len(sizes) <= n_test and (sizes > 1).all()
    strata = target.rank("dense").to_numpy() if stratify else None
    rows = np.arange(len(target))
    return list(train_test_split(rows, test_size=n_test, stratify=strata, random_state=seed))
