"""Which rows a report judges a model by: the best that the fit has to offer."""

from copy import copy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from torchens.analysis.trial import Trial, ranked_for, try_model, try_out_of_bag, try_out_of_fold
from torchens.core.metrics import score_outputs
from torchens.data.dataset import Dataset
from torchens.data.table import CPU
from torchens.ensembles.mixed.leaderboard import ENSEMBLE, Row, scored_row
from torchens.ensembles.mixed.team import Team
from torchens.ensembles.sampling import some_rows
from torchens.ensembles.tally import REPORTED_MEMBERS
from torchens.members.fitted import TreeMembers
from torchens.members.prefit import Adopted, is_frozen
from torchens.monitor.run import Run, Unseen
from torchens.monitor.splitting import Fold

_MOST_ROWS, _MOST_SAMPLES = 5000, 500  # Of a table, and of images or the like.
_LEAST_SEEN_ROWS = 1000
_MOST_FOLDS = 20
EVAL_SET = "of eval_set"
SEEN, PERHAPS_SEEN = "seen in training", "perhaps seen in training"


@dataclass
class Evidence:
    trial: Trial
    is_unseen: bool
    final: Row  # The score and the loss, which may be from more rows than the trial.
    folds: list[Trial]


def gather(model: Any, run: Run, data: Dataset, validation: Dataset | None) -> Evidence:
    """`eval_set`; or rows out of bag, out of fold or held out; or at last the training rows."""
    trial, whole, folds = None, None, list[Trial]()
    has_prefit = is_frozen(model) or any(isinstance(part, Adopted) for part in model.modules())
    if isinstance(model, Team) and hasattr(model, "oof_combined_"):
        trial = try_out_of_fold(model, data)
        trial = replace(trial, where=PERHAPS_SEEN) if has_prefit else trial
        folds = _by_fold(trial, model.folds_)
    if validation is not None:
        trial = try_model(model, sampled(validation), EVAL_SET, REPORTED_MEMBERS)
        if len(trial.outputs) < len(validation.target):
            outputs = model._outputs(validation.table)
            whole = validation, outputs, ranked_for(model, outputs, validation.table)
    elif (tally := run.out_of_bag) is not None and tally.answers:
        trial = try_out_of_bag(model, tally)
        outputs = tally.outputs()
        whole = replace(tally.data, weights=None), outputs, model._ranked(outputs, tally.data.table)
    elif (unseen := run.unseen[:_MOST_FOLDS]) and not run.resumes:  # Earlier members may know them.
        folds = [_try_unseen(model, own, _MOST_ROWS // len(unseen)) for own in unseen]
        trial = folds.pop() if len(folds) == 1 else _pooled(folds, data)
    if trial is None or len(trial.outputs) == 0:
        rows = sampled(data, min(_MOST_ROWS, max(_LEAST_SEEN_ROWS, len(data.target) // 50)))
        where = PERHAPS_SEEN if has_prefit else SEEN
        trial, whole = try_model(model, rows, where, REPORTED_MEMBERS), None
    final = _final(*(whole or (trial.data, trial.outputs, trial.ranked)))
    return Evidence(trial, trial.where not in (SEEN, PERHAPS_SEEN, "in sample"), final, folds)


def sampled(data: Dataset, most: int = _MOST_ROWS) -> Dataset:
    most = most if data.table.n_columns else _MOST_SAMPLES
    return data if len(data.target) <= most else data.take(some_rows(len(data.target), most))


def _by_fold(trial: Trial, folds: list[Fold]) -> list[Trial]:
    if not 1 < len(folds) <= _MOST_FOLDS:
        return []
    kept = trial.data.kept
    given = torch.arange(trial.data.n_given, device=CPU) if kept is None else kept
    places = (torch.isin(given, torch.from_numpy(held)).nonzero()[:, 0] for _, held in folds)
    return [trial.take(rows) for rows in places if len(rows)]


def _try_unseen(model: Any, unseen: Unseen, most_rows: int) -> Trial:
    if unseen.trees is not None:
        model, templates = copy(model), [model.members_.templates[0][1]]
        model._modules = {"members_": TreeMembers.of(unseen.trees, templates, None)}
    return try_model(model, sampled(unseen.data, most_rows), "held out", REPORTED_MEMBERS)


def _pooled(folds: list[Trial], data: Dataset) -> Trial:
    """Boosted folds as one trial. They have stopped at the same round."""
    given = torch.cat([fold.data.kept for fold in folds])  # type: ignore[misc]
    rows = given if data.kept is None else torch.searchsorted(data.kept, given)
    outputs = torch.cat([fold.outputs for fold in folds])
    stages = {n: sum(fold.stages[n] for fold in folds) / len(folds) for n in folds[0].stages}
    return Trial("out of fold", data.take(rows), outputs, outputs, outputs, stages)


def _final(data: Dataset, outputs: Tensor, ranked: Tensor) -> Row:
    if not data.n_classes:
        return scored_row(ENSEMBLE, outputs, data, None)
    known, weights = ~outputs[:, 0].isnan(), data.row_weights()
    score = score_outputs(ranked[known], data.target[known], weights[known])
    padded = torch.nn.functional.pad(outputs, (0, 1))  # For labels that the model lacks.
    return scored_row(ENSEMBLE, padded, data, None)._replace(score=score)
