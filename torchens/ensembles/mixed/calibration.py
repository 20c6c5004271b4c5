"""Calibrated probabilities and a decision threshold, as part of the model."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor

from torchens.core import combining, settings
from torchens.data.dataset import Dataset
from torchens.data.table import Table
from torchens.ensembles.base import EnsembleClassifier
from torchens.ensembles.gradient_boosting import GradientBoostingClassifier
from torchens.ensembles.mixed.blending import Blend, learn_blend
from torchens.ensembles.mixed.holding_out import HeldOut
from torchens.ensembles.mixed.ready import Ready
from torchens.ensembles.mixed.team import Entry
from torchens.members.naming import Named
from torchens.members.prefit import Decided
from torchens.monitor.scoring import Scorer, scorer_for

_TRIED_CUTS = 64


@dataclass(eq=False, repr=False)
class CalibratedClassifier(EnsembleClassifier, Ready):
    """A classifier whose probabilities are scaled to match its record on held-out rows.

    Parameters
    ----------
    estimator : optional
        Ours, another library's or a plain module. The default is gradient boosting.
    threshold : a number, or a scikit-learn scorer or its name, optional
        For two classes: the probability from which the second is predicted, or the metric that it
        is to maximise on held-out rows. It becomes `threshold_`.
    prefit : bool
        The estimator is trained already, on other rows than `fit` is given.
    """

    estimator: Any = None
    _: KW_ONLY
    threshold: Any = None
    prefit: bool = False

    @property
    def estimator_(self) -> Any:
        """The fitted classifier, before calibration."""
        return self.estimators_[0]

    def suits(self, n_columns: int, n_outputs: int) -> bool:
        is_number = isinstance(self.threshold_, float) and n_outputs == 2
        return (is_number or self.threshold_ is None) and super().suits(n_columns, n_outputs)

    def _named(self) -> Named:
        is_default = self.estimator is None and not self._is_prefit()
        return [("estimator", GradientBoostingClassifier() if is_default else self.estimator)]

    def _given(self) -> list[Any]:
        return [self.estimator]

    def _needs_no_fit(self) -> bool:
        return False

    def _as_member(self, fitted: Any) -> Any:
        return Decided.if_useful(fitted)

    def _checked(self, data: Dataset) -> Named:
        settings.flag("prefit", self.prefit)
        if isinstance(self.threshold, str) or callable(self.threshold):
            self._threshold_scorer()
        elif self.threshold is not None:
            settings.number("threshold", self.threshold, 0, 1)
        if self.threshold is not None and data.n_classes > 2:
            raise ValueError(f"threshold needs two classes, but y has {data.n_classes}.")
        return super()._checked(data)

    def _learn_combiner(self, outputs: Tensor, data: Dataset, plan: HeldOut) -> Blend:
        return learn_blend(outputs, data, calibrates=True)

    def _settle(self, entries: list[Entry], data: Dataset, plan: HeldOut) -> None:
        super()._settle(entries, data, plan)
        self.threshold_: float | None = None
        if self.threshold is not None and data.n_classes == 2:
            if settings.is_number(self.threshold):
                self.threshold_ = float(self.threshold)
            else:
                assert entries[0].held_out is not None
                outputs, scored = plan.scored(entries[0].held_out[None], data)
                chances = self.combiner_(outputs)[:, 1]
                self.threshold_ = best_threshold(chances, scored, self._threshold_scorer())

    def _threshold_scorer(self) -> Scorer:
        try:
            return scorer_for(self.threshold, self.classes_)
        except (TypeError, ValueError) as error:
            raise type(error)(str(error).replace("metric", "threshold", 1)) from error

    def _ranked(self, outputs: Tensor, table: Table) -> Tensor:
        if self.threshold_ is None:
            return outputs
        return combining.as_votes(outputs[:, 1] >= self.threshold_, 2)


def best_threshold(chances: Tensor, data: Dataset, score: Scorer) -> float:
    """The best cut between two of the chances: first of evenly spaced ones, then around that.

    Among equals it is the one nearest to a half.
    """
    values = chances.unique()
    cuts = torch.cat([values.new_zeros(1), values[:-1] / 2 + values[1:] / 2, values.new_ones(1)])

    def merit(place: int) -> tuple[float, float]:
        value = score(combining.as_votes(chances >= cuts[place], 2), data.target, data.weights)
        return value if value == value else -torch.inf, -abs(float(cuts[place]) - 0.5)

    low, high, best = 0, len(cuts) - 1, 0
    while True:
        step = max(1, (high - low) // _TRIED_CUTS)
        best = max({*range(low, high, step), high, best}, key=merit)
        if step == 1:
            return float(cuts[best])
        low, high = max(low, best - step), min(high, best + step)
