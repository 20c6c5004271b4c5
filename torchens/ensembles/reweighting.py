"""The weights of the training rows as AdaBoost goes on."""

import math

import torch
from torch import Tensor

from torchens.core.metrics import top_class
from torchens.data.dataset import Dataset

_MAX_DRIFT = 50.0


class Reweighting:
    """A row's log weight is its given one plus the vote of the members that got it wrong.

    That vote is what is kept, so no weight is ever lost to underflow. Exponentials are slow, so
    `relative` follows by multiplication, and is made anew before it can drift out of range.
    Masks are floats here, because torch vectorises those and not booleans.
    """

    def __init__(self, data: Dataset) -> None:
        self.n_classes, self._target = data.n_classes, data.target.double()
        self._given = data.row_weights() / data.row_weights().max()
        self.relative = self._given.clone()
        self._wrong, self._spare = torch.empty_like(self._given), torch.empty_like(self._given)
        self._given_total = self._total = float(self._given.sum())
        self._wrong_vote, self._whole_vote = torch.zeros_like(self._given), 0.0
        self._class_votes = no_votes(data) if self.n_classes > 2 else None
        self._log_scale = self._drift = self._log_bound = 0.0
        self._labels: Tensor | None = None

    def weights(self) -> Tensor:
        return self.relative / self._total

    def mistakes(self, labels: Tensor) -> Tensor:
        if labels is not self._labels:
            self._labels = labels
            torch.ne(labels.double(), self._target, out=self._wrong)
        return self._wrong

    def error(self, labels: Tensor) -> float:
        return (
            float(torch.mul(self.mistakes(labels), self.relative, out=self._spare).sum())
            / self._total
        )

    def update(self, labels: Tensor, alpha: float) -> float:
        """Take in a member's labels, and return the normalizer Z."""
        wrong, vote = self.mistakes(labels), 2 * alpha if self._class_votes is None else alpha
        self._wrong_vote.add_(wrong, alpha=vote)
        self._whole_vote += vote
        self._drift += vote
        if self._class_votes is not None:
            add_votes(self._class_votes, labels.long(), alpha)
        if self._drift < _MAX_DRIFT:
            self.relative.addcmul_(self.relative, wrong, value=math.expm1(vote))
        else:
            log_weights = self._given.log() + self._wrong_vote
            self._log_scale, self._drift = float(log_weights.max()), 0.0
            self.relative = log_weights.sub_(self._log_scale).exp_()
        self._total, before = float(self.relative.sum()), self._log_bound
        growth = self._log_scale + math.log(self._total / self._given_total)
        self._log_bound = growth - self._whole_vote / 2
        return math.exp(min(self._log_bound - before, 700.0))

    def progress(self) -> dict[str, float]:
        """The ensemble's training error, and its bound: the product of the normalizers."""
        if self._class_votes is None:  # A tied vote goes to class 0, so class 1 is nudged over.
            nudge = math.ulp(self._whole_vote)
            vote = torch.add(self._wrong_vote, self._target, alpha=nudge, out=self._spare)
            wrong = vote.gt_(self._whole_vote / 2)
        else:
            wrong = (top_class(self._class_votes) != self._target).double()
        return {
            "train/error": float(wrong.mul_(self._given).sum()) / self._given_total,
            "train/error_bound": math.exp(min(self._log_bound, 0.0)),
        }


def no_votes(data: Dataset) -> Tensor:
    return data.target.new_zeros(len(data.target), data.n_classes, dtype=torch.float64)


def add_votes(votes: Tensor, labels: Tensor, alpha: float) -> None:
    votes.scatter_add_(1, labels[:, None], votes.new_full((1, 1), alpha).expand(len(votes), 1))
