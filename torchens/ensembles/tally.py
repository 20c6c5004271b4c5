"""Combining members' outputs as they come: for held-out rows, or for those out of each bag."""

import math
from dataclasses import replace
from itertools import groupby

import torch
from torch import Tensor

from torchens.core import threads
from torchens.core.combining import median
from torchens.core.metrics import Metrics, fetched, root_mean_square, top_class
from torchens.data.dataset import Dataset
from torchens.data.limits import check_room_for_scores
from torchens.ensembles.sampling import some_rows
from torchens.ensembles.staging import StageScorer
from torchens.members.bags import Outputs, TreeOutputs

REPORTED_MEMBERS = 100  # The dashboard judges the first so many one by one.
_LEAST_WATCHED, _MOST_WATCHED = 2000, 10_000
_MOST_WAITING = 256


class Tally:
    def __init__(self, data: Dataset, takes_median: bool) -> None:
        self.target, self._each = data.target, list[Tensor]() if takes_median else None
        width = data.n_classes or data.target.shape[1]
        check_room_for_scores(len(self.target), width, 16, self.target.device)  # With one member's.
        self.sums = self.target.new_zeros(len(self.target), width, dtype=torch.float64)
        self.n_members = self.target.new_zeros(len(self.target), dtype=torch.int32)

    def add(self, outputs: Tensor, drawn: Tensor | None = None) -> None:
        """Take in a member's outputs, which are zero for the rows that it has `drawn`."""
        self.sums += outputs
        self.n_members += 1 if drawn is None else 1 - drawn
        if self._each is not None:
            self._each.append(
                outputs if drawn is None else outputs.where(drawn[:, None] == 0, torch.nan)
            )

    def outputs(self) -> Tensor:
        """NaN for a row that was in every bag."""
        return (
            median(torch.stack(self._each)) if self._each else self.sums / self.n_members[:, None]
        )


class OutOfBag(Tally):
    """Each row is judged by the members that did not draw it.

    A curve needs only a sample of the rows. On them, it can keep a record for the dashboard: the
    first members' own answers, and the ensemble's score at some sizes. If the dashboard is all
    that watches, later trees wait for the next of those sizes, and are walked together.
    """

    def __init__(
        self, data: Dataset, takes_median: bool, is_whole: bool, sizes: list[int], may_stop: bool
    ) -> None:
        n_rows, device = data.table.n_rows, data.table.device
        most = min(_MOST_WATCHED, max(_LEAST_WATCHED, n_rows // 100))
        sample = some_rows(n_rows, most).to(device) if n_rows > most else None
        self.rows: Tensor | None = None if is_whole else sample  # Those of the tally, if not all.
        self._noted: Tensor | None = sample if is_whole else None  # Those of the record, in them.
        self.data = data if self.rows is None else data.take(self.rows)
        super().__init__(self.data, takes_median)
        self._sizes, self.stages = set(sizes), dict[int, float]()
        self.answers, self.counted = list[Tensor](), list[Tensor]()
        self._may_wait = not (is_whole or may_stop or takes_median)
        self._waiting: list[tuple[TreeOutputs, Tensor]] = []
        self._metrics: Metrics = {}

    @property
    def noted(self) -> Dataset:
        """The rows of the record."""
        return self.data if self._noted is None else self.data.take(self._noted)

    def add_member(self, size: int, outputs: Outputs, vote: bool, weights: Tensor) -> None:
        """Take in the member that brings the ensemble to this size."""
        weights, is_recorded = _at(weights, self.rows), len(self.answers) < REPORTED_MEMBERS
        if self._may_wait and not is_recorded and isinstance(outputs, TreeOutputs):
            self._waiting.append((outputs, weights))
            if size not in self._sizes and self._metrics and len(self._waiting) < _MOST_WAITING:
                return
            self._add_waiting(vote)
        else:
            drawn = weights.sign().int()
            own = outputs(None, vote, drawn)
            self.add(own, drawn)
            if self._sizes and is_recorded:
                own = _at(own, self._noted)
                self.answers.append(top_class(own) if self.data.n_classes else own)
                self.counted.append(_at(drawn, self._noted) == 0)
        self._metrics = {}
        if size in self._sizes:
            self.stages[size] = self._score()

    def _add_waiting(self, vote: bool) -> None:
        """One walk for the trees of each batch, and each thread on trees of its own."""
        waiting, self._waiting = self._waiting, []

        def walk(share: slice) -> tuple[Tensor, Tensor]:
            sums, n_drawn = torch.zeros_like(self.sums), torch.zeros_like(self.n_members)
            for _, batch in groupby(waiting[share], lambda member: id(member[0].trees)):
                members, weights = zip(*batch, strict=True)
                drawn = torch.stack(weights).sign_().int()
                sums += members[0](None, vote, drawn)
                n_drawn += drawn.sum(0, dtype=torch.int32)
            return sums, n_drawn

        self.n_members += len(waiting)
        for sums, n_drawn in threads.run(walk, threads.shares(len(waiting), len(waiting), 2)):
            self.sums += sums
            self.n_members -= n_drawn

    def noted_outputs(self) -> Tensor:
        if self._each:
            return median(torch.stack([_at(own, self._noted) for own in self._each]))
        return _at(self.sums, self._noted) / _at(self.n_members, self._noted)[:, None]

    def metrics(self) -> Metrics:
        """The error over the rows that have been out of a bag, without the trees that wait."""
        self._metrics = self._metrics or self._errors()
        if self._waiting:  # It is repeated, so it is fetched only once.
            self._metrics = {**fetched([self._metrics])[0]}
        return self._metrics

    def _errors(self) -> Metrics:
        n_scored = self.n_members.count_nonzero()
        if self.target.is_floating_point():
            errors = (self.outputs() - self.target).nan_to_num_(0.0)
            return {"oob/rmse": root_mean_square(errors) * (len(errors) / n_scored.double()).sqrt()}
        n_wrong = ((top_class(self.sums) != self.target) & self.n_members.bool()).count_nonzero()
        return {"oob/error": n_wrong.double() / n_scored}

    def _score(self) -> float:
        """Accuracy or R² on the rows of the record that have been out of a bag."""
        if self._noted is None and self.data.n_classes:  # The curve needs this error anyway.
            return 1 - float(self.metrics()["oob/error"])
        counts, target = _at(self.n_members, self._noted), _at(self.target, self._noted)
        if len(known := counts.nonzero()[:, 0]) == 0:
            return math.nan
        scorer = StageScorer(replace(self.data, target=target[known], weights=None))
        return scorer(self.noted_outputs().index_select(0, known))


def _at(values: Tensor, rows: Tensor | None) -> Tensor:
    return values if rows is None else values.index_select(0, rows)
