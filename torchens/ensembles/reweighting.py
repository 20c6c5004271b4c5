"""The weights of the training rows as AdaBoost goes on."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from torchens import ranks
from torchens.core.metrics import root_mean_square, top_class
from torchens.data.dataset import Dataset
from torchens.data.limits import check_room_for_scores
from torchens.ensembles.staging import RunningMedian

R2_LOSSES: dict[str, Callable[[Tensor], Tensor]] = {
    "linear": lambda share: share,
    "square": torch.square,
    "exponential": lambda share: -torch.expm1(-share),
}
_MAX_DRIFT = 50.0
_CURVE_ROWS = 1024
_LEAST_ERROR = 2.0**-52


class Reweighting(ABC):
    """A row's log weight is its given one plus each member's vote times its loss on the row.

    That sum is what is kept, so no weight is ever lost to underflow. Losses and masks are floats,
    because torch vectorises those and not booleans.
    """

    chance = 0.5  # The error of a member that has learned nothing.

    def __init__(self, data: Dataset) -> None:
        self._target = data.target.double()
        self._given = data.row_weights() / ranks.most(data.row_weights().max())
        self._given_total = self._total = ranks.total(float(self._given.sum()))
        self.relative, self._wrong_vote = self._given.clone(), torch.zeros_like(self._given)
        self._losses, self._spare = torch.empty_like(self._given), torch.empty_like(self._given)
        self._whole_vote = self._log_scale = self._log_bound = 0.0
        self._answers: Tensor | None = None

    @abstractmethod
    def member_weight(self, error: float) -> float: ...

    @abstractmethod
    def update(self, answers: Tensor, alpha: float) -> float:
        """Take in a member's labels or values, and return the normalizer Z."""

    @abstractmethod
    def progress(self) -> dict[str, float]:
        """How well the ensemble so far does on these rows."""

    @abstractmethod
    def _fill_losses(self, answers: Tensor) -> None: ...

    def weights(self) -> Tensor:
        return self.relative / self._total

    def losses(self, answers: Tensor) -> Tensor:
        """From 0 to 1 for each row."""
        if answers is not self._answers:
            self._answers = answers
            self._fill_losses(answers)
        return self._losses

    def error(self, answers: Tensor) -> float:
        weighted = torch.mul(self.losses(answers), self.relative, out=self._spare)
        return ranks.total(float(weighted.sum())) / self._total

    def _exponentiate(self) -> None:
        log_weights = self._given.log() + self._wrong_vote
        self._log_scale = ranks.most(float(log_weights.max()))
        self.relative = log_weights.sub_(self._log_scale).exp_()

    def _normalize(self, forgiven: float) -> float:
        """Z, where a row without loss has had its log weight lowered by `forgiven` in all."""
        self._total, before = ranks.total(float(self.relative.sum())), self._log_bound
        self._log_bound = self._log_scale + math.log(self._total / self._given_total) - forgiven
        return math.exp(min(self._log_bound - before, 700.0))


class ClassReweighting(Reweighting):
    def __init__(self, data: Dataset) -> None:
        super().__init__(data)
        self._n_classes, self._drift = data.n_classes, 0.0
        self._class_votes = no_votes(data) if data.n_classes > 2 else None
        self.chance = 1 - 1 / max(2, data.n_classes)

    def member_weight(self, error: float) -> float:
        if self._n_classes > 2:
            return _log_odds(error) + math.log(self._n_classes - 1)
        return _log_odds(error) / 2

    def update(self, answers: Tensor, alpha: float) -> float:
        wrong, vote = self.losses(answers), 2 * alpha if self._class_votes is None else alpha
        self._wrong_vote.add_(wrong, alpha=vote)
        self._whole_vote += vote
        self._drift += vote
        if self._class_votes is not None:
            add_votes(self._class_votes, answers.long(), alpha)
        if self._drift < _MAX_DRIFT:  # Exponentials are slow, so multiply while that is in range.
            self.relative.addcmul_(self.relative, wrong, value=math.expm1(vote))
        else:
            self._drift = 0.0
            self._exponentiate()
        return self._normalize(self._whole_vote / 2)

    def progress(self) -> dict[str, float]:
        if self._class_votes is None:  # A tied vote goes to class 0, so class 1 is nudged over.
            nudge = math.ulp(self._whole_vote)
            vote = torch.add(self._wrong_vote, self._target, alpha=nudge, out=self._spare)
            wrong = vote.gt_(self._whole_vote / 2)
        else:
            wrong = (top_class(self._class_votes) != self._target).double()
        return {
            "train/error": ranks.total(float(wrong.mul_(self._given).sum())) / self._given_total,
            "train/error_bound": math.exp(min(self._log_bound, 0.0)),  # The product of the Z.
        }

    def _fill_losses(self, answers: Tensor) -> None:
        torch.ne(answers.double(), self._target, out=self._losses)


class ValueReweighting(Reweighting):
    def __init__(self, data: Dataset, loss: str, is_exact: bool) -> None:
        super().__init__(data)
        self._watched = slice(
            None, None, 1 if is_exact else math.ceil(len(self._given) / _CURVE_ROWS)
        )
        self._loss, self._median = R2_LOSSES[loss], RunningMedian()

    def member_weight(self, error: float) -> float:
        return _log_odds(error)

    def update(self, answers: Tensor, alpha: float) -> float:
        self._wrong_vote.add_(self.losses(answers), alpha=alpha)
        self._whole_vote += alpha
        self._median.add(answers[self._watched].clone(), alpha)
        self._exponentiate()
        return self._normalize(self._whole_vote)

    def progress(self) -> dict[str, float]:
        shares = (self._given[self._watched] / self._given[self._watched].mean()).sqrt()
        errors = (self._median.outputs() - self._target[self._watched]) * shares[:, None]
        return {"train/rmse": float(root_mean_square(ranks.sampled(errors)))}

    def _fill_losses(self, answers: Tensor) -> None:
        errors = (answers - self._target).abs().mean(1)
        self._losses = self._loss(errors / ranks.most(errors.max()).clamp(min=math.ulp(0.0)))


def no_votes(data: Dataset) -> Tensor:
    check_room_for_scores(len(data.target), data.n_classes, 8, data.target.device)
    return data.target.new_zeros(len(data.target), data.n_classes, dtype=torch.float64)


def add_votes(votes: Tensor, labels: Tensor, alpha: float) -> None:
    votes.scatter_add_(1, labels[:, None], votes.new_full((1, 1), alpha).expand(len(votes), 1))


def _log_odds(error: float) -> float:
    return math.log((1 - error) / max(error, _LEAST_ERROR))
