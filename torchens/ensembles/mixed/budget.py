"""Fitting a member's folds within a time limit."""

import math
from dataclasses import dataclass, replace
from itertools import batched
from typing import Any

import numpy as np

from torchens.core.estimator import Estimator
from torchens.data.dataset import Dataset
from torchens.ensembles.mixed import team
from torchens.members.folds import fit_folds, folds_at_once, rows_of
from torchens.monitor.splitting import Fold

_PROBED_ROWS = 2000
_LEAST_STEPS = 4  # A member with no time for so many steps gets fewer rows.
_PREDICTING = 0.1  # Of the time that a member has trained, to keep for its held-out rows.


@dataclass
class Deadline:
    """A callback that ends a fit after `most_steps`, or before a step that there is no time for.

    The fit has a `share` of the time that is left until `end` once its first step is done, so that
    it does not bear alone the compiling of kernels.
    """

    end: float
    share: float = 1.0
    most_steps: float = math.inf

    def __post_init__(self) -> None:
        self.was_met, self._longest_step = False, 0.0
        self._start = self._last_call = math.nan

    def __call__(self, step: int, metrics: dict[str, float]) -> bool:
        now = team.clock()
        if math.isnan(self._start):
            self._start = self._last_call = now
        # Steps may be reported in batches, so the longest is forgotten only slowly.
        self._longest_step = max(0.9 * self._longest_step, now - self._last_call)
        self._last_call = now
        needed = (1 + _PREDICTING) * (now - self._start) + 1.5 * self._longest_step
        self.was_met |= needed > self.seconds_from(self._start)
        return self.was_met or step >= self.most_steps

    def seconds_from(self, moment: float) -> float:
        return self.share * (self.end - moment)


def fit_in_time(
    template: Any, data: Dataset, folds: list[Fold], key: int, deadline: Deadline
) -> tuple[list[Any], bool]:
    """Each fold's model and whether they were cut short, or else a TimeoutError."""
    if deadline.end == math.inf:
        callbacks = [deadline] if deadline.most_steps < math.inf else []
        return fit_folds(template, data, folds, key, True, callbacks), False
    row_share = _affordable_share(template, data, folds, key, deadline)
    folds = [(_thinned(train, row_share), held) for train, held in folds]
    models, is_short = list[Any](), row_share < 1
    for batch in batched(folds, folds_at_once(template, len(folds))):
        start = team.clock()
        own = replace(deadline, share=deadline.share * len(batch) / len(folds))
        models += fit_folds(template, data, list(batch), key, True, [own])
        is_short |= own.was_met
        now, n_left = team.clock(), len(folds) - len(models)
        if n_left and now + (now - start) * math.ceil(n_left / len(batch)) > deadline.end:
            raise TimeoutError("its folds would not end in time")
    return models, is_short


def _affordable_share(
    template: Any, data: Dataset, folds: list[Fold], key: int, deadline: Deadline
) -> float:
    """Of the training rows, going by how long one step takes on a few of them."""
    (train, held), n_rows = folds[0], sum(len(train) for train, _ in folds)
    if len(train) < 4 * _PROBED_ROWS:
        return 1.0
    rows = np.union1d(*(_thinned(part, _PROBED_ROWS / len(train)) for part in (train, held)))
    few, is_trained = rows_of(data, rows), np.isin(rows, train)
    fold = np.flatnonzero(is_trained), np.flatnonzero(~is_trained)
    has_long_steps = hasattr(template, "fit_many") or not isinstance(template, Estimator)
    n_steps = _LEAST_STEPS if has_long_steps else 1
    for _ in range(2):  # The first try may have paid for imports.
        start = team.clock()
        fit_folds(template, few, [fold], key, True, [lambda *_: True])[0]._outputs(few.table)
        now = team.clock()
        affordable = _PROBED_ROWS * deadline.seconds_from(now) / (n_steps * (now - start) + 1e-9)
        if affordable >= n_rows:
            return 1.0
    return min(1.0, max(affordable / n_rows, _PROBED_ROWS / len(train)))


def _thinned(rows: np.ndarray, share: float) -> np.ndarray:
    if share >= 1:
        return rows
    return np.sort(np.random.default_rng(0).choice(rows, math.ceil(share * len(rows)), False))
