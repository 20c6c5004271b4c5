"""`torchens evaluate`."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from sklearn import metrics

from torchens.cli.loading import load_predictor
from torchens.cli.matching import features_for, readers_for
from torchens.cli.options import Dialect
from torchens.cli.output import counted, listing, note, say, say_table
from torchens.cli.targets import labelled_rows
from torchens.cli.totals import Totals
from torchens.core.model import Array


def run_evaluate(
    model_path: Path, table: Path, dialect: Dialect, target_name: str | None, *, as_json: bool
) -> None:
    model = load_predictor(model_path)
    target_name = target_name or model.target_name_
    if target_name is None:
        raise ValueError("The model does not record its target's name. Pass it with --target.")
    is_classifier = hasattr(model, "classes_")
    batches: list[tuple[Any, ...]] = []
    totals = Totals()
    for reader in readers_for(model, table, dialect, target_name):
        features = features_for(model, reader, target_name)
        if is_classifier:
            labels = reader.texts(target_name)
            codes = reader.positions(target_name, model.classes_.tolist())
            unknown = labels.filter(codes == -1)
            batches.append((codes, model.predict(features), model.predict_proba(features), unknown))
        else:
            labels = reader.numbers(target_name).cast(pl.Float64)
            batches.append((labels, model.predict(features)))
        totals.add(reader.sheet, features, labels)
    totals.refuse()
    targets, *answers = zip(*batches, strict=True)
    target = pl.concat(targets)
    if is_classifier:
        _check_known(model, target, pl.concat(answers.pop()))
    outputs = list(map(np.concatenate, answers))
    if (labelled := labelled_rows(target)) is not None:
        target, outputs = target.filter(labelled), [own[labelled.to_numpy()] for own in outputs]
    scorer = partial(_classification_scores, model) if is_classifier else _regression_scores
    scores = {"rows": len(target), **scorer(target, *outputs)}
    if as_json:
        say(json.dumps(scores))
    else:
        say_table(scores.items())


def _check_known(model: Any, codes: pl.Series, unknown: pl.Series) -> None:
    """`codes` are positions in the model's classes, or -1 for the `unknown` labels."""
    if len(unknown):
        examples = listing(unknown.unique(maintain_order=True).to_list(), limit=5)
        if len(unknown) == codes.count():
            classes = listing(model.classes_.tolist())
            raise ValueError(
                f"Column {codes.name!r} holds {examples}, but the model's classes are {classes}."
            )
        note(f"Counted as wrong {counted(len(unknown), 'row')} of unknown classes: {examples}.")


def _classification_scores(
    model: Any, codes: pl.Series, labels: Array, probabilities: Array
) -> dict[str, float]:
    truth = codes.to_numpy()
    known = truth >= 0
    correct = known & (labels == model.classes_[truth])
    of_truth = np.where(known, probabilities[np.arange(len(truth)), truth], 0)
    scores = {
        "accuracy": correct.mean(),
        "balanced_accuracy": np.mean([correct[truth == code].mean() for code in np.unique(truth)]),
        "log_loss": 0 - np.log(of_truth.clip(np.finfo(float).eps)).mean(),
    }
    if len(model.classes_) == 2 and set(codes.unique()) == {0, 1}:
        scores["roc_auc"] = metrics.roc_auc_score(truth, probabilities[:, 1])
    return {name: float(score) for name, score in scores.items()}


def _regression_scores(target: pl.Series, predictions: Array) -> dict[str, float]:
    truth = target.to_numpy()
    measures = {"rmse": metrics.root_mean_squared_error, "mae": metrics.mean_absolute_error}
    if len(truth) > 1:
        measures = {"r2": metrics.r2_score, **measures}
    return {name: float(measure(truth, predictions)) for name, measure in measures.items()}
