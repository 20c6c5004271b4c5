"""What forests and bagging share: members fitted apart, on samples of the rows, with equal say."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from torchens.core import combining, settings
from torchens.core.checksum import checksum
from torchens.core.class_weights import with_class_weights
from torchens.core.estimator import Regressor
from torchens.core.metrics import Metrics, eval_metrics, fetched, score_outputs
from torchens.core.model import Array
from torchens.data.dataset import Dataset
from torchens.data.table import Table
from torchens.ensembles.ballot import Ballot
from torchens.ensembles.base import Ensemble
from torchens.ensembles.sampling import BalancedBootstrap, Bootstrap, Rebalanced, Sampler, Subsample
from torchens.ensembles.staging import curve_sizes
from torchens.ensembles.tally import OutOfBag, Tally
from torchens.members.bags import Bag, Draw
from torchens.monitor.run import Run
from torchens.trees.rules import draw


@dataclass(eq=False, repr=False, kw_only=True)
class Averaging(Ensemble):
    """
    Parameters
    ----------
    n_estimators : int
        How many members.
    bootstrap : bool, or for classes "balanced"
        Draw each sample with replacement; a row's weight is its chance to be drawn. "balanced"
        draws equally from each class, by default as many rows as the rarest has.
    max_samples : int, or a share of the rows, optional
        The size of a sample. By default it is the number of rows.
    oob_score : bool
        Score each row by the members that did not draw it, into `oob_score_`.
    voting : "mean" or "median"
        How the members' values are combined.
    warm_start : bool
        Keep the members so far and add to them, on the same rows or new ones.

    Attributes
    ----------
    oob_score_ : float
        With `oob_score`, the accuracy or R² of each row's prediction by the members that lacked it.
    """

    bootstrap: bool | str = True
    max_samples: int | float | None = None
    oob_score: bool = False
    voting: str = "soft"
    warm_start: bool = False

    def _bag(self, data: Dataset, earlier: Any) -> Bag:
        raise NotImplementedError

    def _review(self, bag: Any, sampler: Sampler | None) -> None:
        """Keep whatever else needs the training rows, once the members are in place."""

    def _keys(self, places: range, data: Dataset) -> Tensor:
        return draw(self.seed_, torch.arange(places.start, places.stop, device=data.table.device))

    _modes = ("members",)

    def _rule(self) -> str:
        raise NotImplementedError

    def _fit(self, data: Dataset, run: Run, validation: Dataset | None) -> None:
        places, sampler = self._new_members(self.n_estimators), self._sampler(data)
        earlier, takes_median = getattr(self, "members_", None), self._rule() == "median"
        bag, out_of_bag, held_out = self._bag(data, earlier), None, None
        self._note_samples(data, sampler, places)
        draw_samples = self._draws(data, sampler)

        if sampler and (self.oob_score or run.is_watched):
            sizes, first = curve_sizes(places.stop) if run.is_logged else [], self.sampled_from_
            out_of_bag = OutOfBag(data, takes_median, self.oob_score, sizes, run.may_stop)
            run.out_of_bag = out_of_bag
            if out_of_bag.rows is not None:
                bag.watch(out_of_bag.rows)
            # Earlier members count only if it is known which of these rows they drew.
            for place, outputs in enumerate(
                bag.earlier_outputs(earlier, first) if earlier else (), first
            ):
                weights = draw_samples(range(place, place + 1))[1][0]
                out_of_bag.add_member(place + 1, outputs, self._sums_votes, weights)
        if validation is not None:
            held_out = Tally(validation, takes_median)
            for outputs in bag.earlier_outputs(earlier, 0) if earlier else ():
                held_out.add(outputs(validation.table, self._sums_votes, None))

        run.expect(places.stop)
        size = 0
        for member in bag.fit(places, draw_samples):
            metrics: Metrics = {**member.metrics}
            if out_of_bag is not None:
                reached = places.start + size + 1
                out_of_bag.add_member(reached, member.outputs, self._sums_votes, member.weights())
                metrics |= out_of_bag.metrics()
            if held_out is not None and validation is not None:
                held_out.add(member.outputs(validation.table, self._sums_votes, None))
                metrics |= eval_metrics(held_out.outputs(), validation.target)
            size += 1
            if run.log(*fetched([metrics])):
                break
        self.members_ = bag.pack(size, earlier)
        self._keep_out_of_bag(data, out_of_bag if self.oob_score else None)
        self._review(bag, sampler)

    def _draws(self, data: Dataset, sampler: Sampler | None) -> Draw:
        every_row = (
            data.target.new_ones(len(data.target)).int() if data.weights is None else data.weights
        )

        def draw_samples(batch: range) -> tuple[Tensor, Tensor]:
            keys = self._keys(batch, data)
            return keys, sampler(keys) if sampler else every_row.expand(len(keys), -1)

        return draw_samples

    def _sampler(self, data: Dataset) -> Sampler | None:
        n_rows, size = data.table.n_rows, self.max_samples
        is_balanced = isinstance(self.bootstrap, str) and self.bootstrap == "balanced"
        if is_balanced and not data.n_classes:
            settings.refuse("bootstrap", self.bootstrap, "True or False for a regressor")
        if not (is_balanced or isinstance(self.bootstrap, bool | np.bool_)):
            settings.refuse("bootstrap", self.bootstrap, "True, False or, for classes, 'balanced'")
        replaces = bool(self.bootstrap)
        if is_balanced:
            counts = data.target.bincount()
            n_rows = int(counts[counts > 0].min() * counts.count_nonzero())
        if replaces and isinstance(size, float) and 1 < size < 2**30 / n_rows:
            size = int(size * n_rows)
        n_draws = settings.count_or_share("max_samples", n_rows if size is None else size, n_rows)
        wants_score = settings.flag("oob_score", self.oob_score)
        if replaces:
            return (
                BalancedBootstrap(data, n_draws)
                if is_balanced
                else Bootstrap(n_rows, n_draws, data.weights)
            )
        if n_draws > n_rows:
            settings.refuse("max_samples", size, f"at most the {n_rows} rows with bootstrap=False")
        if n_draws == n_rows and wants_score:
            raise ValueError("oob_score needs bootstrap=True, so that members leave rows out.")
        return Subsample(data, n_draws) if n_draws < n_rows else None

    def _note_samples(self, data: Dataset, sampler: Sampler | None, places: range) -> None:
        """Record from which member on the samples were drawn from these rows, in this way."""
        way = repr((self.bootstrap, sampler and sampler.n_draws))
        some_rows = next(data.table.row_chunks(1 << 12))[1].double()
        digest = checksum([data.target, data.row_weights(), some_rows], way)
        if digest != getattr(self, "sample_digest_", None):
            self.sample_digest_, self.sampled_from_ = digest, places.start

    def _keep_out_of_bag(self, data: Dataset, out_of_bag: Tally | None) -> None:
        if out_of_bag is not None:
            outputs, scored = out_of_bag.outputs(), out_of_bag.n_members > 0
            self.oob_outputs_ = data.for_given_rows(outputs, fill=math.nan)
            is_enough = int(scored.sum()) > (0 if data.n_classes else 1)
            ranked = self._ranked(outputs, data.table)[scored]
            self.oob_score_ = score_outputs(ranked, data.target[scored]) if is_enough else math.nan
        elif hasattr(self, "oob_score_"):  # It described fewer members.
            del self.oob_outputs_, self.oob_score_

    def _out_of_bag_outputs(self) -> Array:
        if not hasattr(self, "oob_outputs_"):
            raise AttributeError("Out-of-bag predictions need a fit with oob_score=True.")
        return self._squeeze(self.oob_outputs_).numpy(force=True)

    def _finish(self, sums: Tensor, size: int) -> Tensor:
        return sums / size

    def _stage_rule(self) -> Literal["mean"] | None:
        return "mean" if self._rule() in ("soft", "mean") else None


@dataclass(eq=False, repr=False, kw_only=True)
class AveragingClassifier(Ballot, Averaging):
    """
    Parameters
    ----------
    voting : "soft", "hard" or "majority"
        Average the probabilities, or count votes. "majority" predicts `reject_label` unless a
        class has over half of the votes, and `score` counts that as wrong.
    class_weight : "balanced", "balanced_subsample" or a mapping from labels to weights, optional
        Multiplies the weight of each class's rows. "balanced" gives every class the same total.
        "balanced_subsample" does so in each member's own sample.
    """

    reject_label: Any = None
    class_weight: Any = None

    @property
    def oob_decision_function_(self) -> Array:
        """Out-of-bag probabilities; NaN for a row that was in every bag or had weight zero."""
        return self._out_of_bag_outputs()

    @property
    def _sums_votes(self) -> bool:
        return self._rule() != "soft"

    def _fit(self, data: Dataset, run: Run, validation: Dataset | None) -> None:
        self._check_rule()
        if isinstance(self.class_weight, str):
            settings.choice("class_weight", self.class_weight, ("balanced", "balanced_subsample"))
        elif self.class_weight is not None and isinstance(self.bootstrap, str):
            settings.refuse("class_weight", self.class_weight, "None with bootstrap='balanced'")
        weighted = data if self._balances_samples() else with_class_weights(data, self.class_weight)
        super()._fit(weighted, run, validation)

    def _sampler(self, data: Dataset) -> Sampler | None:
        sampler = super()._sampler(data)
        if self._balances_samples():
            return Rebalanced(sampler or Subsample(data, data.table.n_rows), data)
        return sampler

    def _balances_samples(self) -> bool:
        return isinstance(self.class_weight, str) and self.class_weight == "balanced_subsample"


@dataclass(eq=False, repr=False, kw_only=True)
class AveragingRegressor(Regressor, Averaging):
    voting: str = "mean"

    @property
    def oob_prediction_(self) -> Array:
        """Out-of-bag predictions; NaN for a row that was in every bag or had weight zero."""
        return self._out_of_bag_outputs()

    def _rule(self) -> str:
        return settings.choice("voting", self.voting, combining.VALUE_RULES)

    def _outputs(self, table: Table) -> Tensor:
        if self._rule() == "mean":
            return super()._outputs(table)
        return self._combine_members(table, combining.median)

    def _staged_outputs(self, table: Table) -> Iterator[Tensor]:
        if self._rule() == "mean":
            return super()._staged_outputs(table)
        return self._staged_medians(table, None)
