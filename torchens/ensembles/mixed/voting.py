"""Voting and averaging of unlike members."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchens.core import combining, settings
from torchens.core.estimator import Regressor
from torchens.data.dataset import Dataset
from torchens.data.table import Table
from torchens.ensembles.ballot import Ballot
from torchens.ensembles.mixed.blending import Blend, learn_blend
from torchens.ensembles.mixed.holding_out import HeldOut
from torchens.ensembles.mixed.named import NamedTeam
from torchens.ensembles.mixed.ready import Ready
from torchens.ensembles.mixed.selection import select_greedily
from torchens.ensembles.mixed.transforming import Transforming
from torchens.members.naming import Named, with_names


@dataclass(eq=False, repr=False, kw_only=True)
class _Voting(Ready, Transforming, NamedTeam):
    """
    Parameters
    ----------
    weights : a number for each member, "learn" or None for equal ones
        "learn" finds the best by loss or `metric` out of fold, and shrinks them toward equal ones.
    prefit : bool
        The members are trained already. They are neither copied nor retrained, and the ensemble
        predicts without `fit`, which only learns and scores the weights.
    offload : bool
        Keep members on the CPU, and bring them to the device one at a time.
    """

    weights: Any = None
    prefit: bool = False
    offload: bool = False

    def _learns(self) -> bool:
        return isinstance(self.weights, str) and self.weights == "learn"

    def _checked(self, data: Dataset) -> Named:
        settings.flag("prefit", self.prefit)
        self._fixed_combiner(len(self._named()))
        return super()._checked(data)

    def _plan(self, data: Dataset) -> HeldOut:
        holds_out = self._learns() or self.cv is not None or self._is_prefit()
        return super()._plan(data) if holds_out else HeldOut.nothing()

    def _fixed_combiner(self, n_members: int) -> Blend:
        """For the first members, since a callback may have ended the fit."""
        names = [name for name, _ in with_names(self.estimators) or self._named()]
        shares = combining.shares_of(None if self._learns() else self.weights, len(names))
        kept = [names.index(name) for name, _ in self._named()[:n_members]]
        return Blend.of(combining.shares_of(shares[kept], len(kept)))

    def _learn_combiner(self, outputs: Tensor, data: Dataset, plan: HeldOut) -> Blend:
        if not self._learns():
            return self._fixed_combiner(len(outputs)).to(outputs.device)
        if self.metric is None:
            return learn_blend(outputs, data, calibrates=False)
        return Blend.of(select_greedily(outputs, data, self._scorer(), start=1))


@dataclass(eq=False, repr=False, kw_only=True)
class VotingClassifier(Ballot, _Voting):
    """A weighted vote of classifiers, whose classes are matched by label.

    Parameters
    ----------
    voting : "soft", "hard" or "majority"
        Average the probabilities, or count votes and break ties at random. "majority" predicts
        `reject_label` unless a class has over half of the weight, and `score` counts that as wrong.
    """

    voting: str = "soft"
    reject_label: Any = None

    def _checked(self, data: Dataset) -> Named:
        self._check_rule()
        return super()._checked(data)

    def _opinion(self, member: Any, table: Table) -> Tensor:
        if self._rule() == "soft":
            return member._outputs(table)
        return combining.as_votes(member.class_codes(table), self.n_classes_)

    def _features_per_member(self) -> int:
        return self.n_classes_ if self._rule() == "soft" else 1

    def _features(self, table: Table) -> Tensor:
        return super()._features(table) if self._rule() == "soft" else self._codes(table).T

    def _marks(self, outputs: Tensor, table: Table) -> Table:
        if self.schema_.columns:
            return table
        x = outputs
        if table.n_columns:  # Without a schema, the codes of categories vary with the batch.
            x = table.dense()[:, [j for j, levels in enumerate(table.levels) if not levels]]
            x = torch.cat([x, outputs], 1)
        return Table((x.detach(),), (0,) * x.shape[1], x.device)


@dataclass(eq=False, repr=False, kw_only=True)
class VotingRegressor(Regressor, _Voting):
    """A weighted mean of regressors."""
