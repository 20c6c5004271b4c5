"""AdaBoost: Freund and Schapire's for two classes, SAMME for more, and Drucker's R2 for values."""

import math
from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np
import torch
from sklearn.utils import Tags
from torch import Tensor

from torchens import ranks
from torchens.core import settings
from torchens.core.estimator import Deciding, Regressor
from torchens.core.metrics import eval_metrics, fetched, top_class, weighted_median
from torchens.core.model import CUDA_CELLS, Array, like_input
from torchens.data.dataset import Dataset
from torchens.data.table import Table
from torchens.ensembles.base import Ensemble, EnsembleClassifier
from torchens.ensembles.reweighting import (
    R2_LOSSES,
    ClassReweighting,
    Reweighting,
    ValueReweighting,
    add_votes,
    no_votes,
)
from torchens.ensembles.sampling import Bootstrap
from torchens.ensembles.staging import RunningMedian
from torchens.learners.stump import DecisionStumpClassifier
from torchens.learners.tree import DecisionTreeClassifier, DecisionTreeRegressor
from torchens.members.chance import NothingToBoostError
from torchens.members.training import MemberTrainer, member_trainer, take_input_tags
from torchens.members.wrapping import as_estimator, takes_samples
from torchens.monitor.run import Run
from torchens.trees.rules import draw

_DRAWS = 10  # How many samples to try before resampling gives up on beating chance.
_ROUNDING = 1e-12
_HISTOGRAMS = 50

type _Tally = Callable[[Tensor, list[float]], Tensor]


@dataclass(eq=False, repr=False)
class _AdaBoost(Ensemble):
    """Boosting ends early at a member no better than chance (which is discarded), at a perfect one,
    or at `target_error`.

    Parameters
    ----------
    estimator : optional
        Ours, any other library's, or a plain module. The default is the exact stump, or for values
        a depth-3 tree.
    n_estimators : int
        The most members.
    learning_rate : float
        Multiplies each member's weight.
    resample : bool
        Fit each member to a sample drawn by weight, and draw again if it is no better than chance.
        An estimator that takes no `sample_weight` is always fitted so.
    target_error : float, optional
        Stop once the ensemble's training error, or for values its RMSE, is at most this.
    warm_start : bool
        Keep the members so far and add to them, on the same rows or new ones.

    Attributes
    ----------
    estimator_errors_ : array
        Each member's weighted error.
    normalizers_ : array
        What each round's row weights were divided by. For classes, their product bounds the
        training error.
    """

    estimator: Any = None
    _: KW_ONLY
    n_estimators: int = 50
    learning_rate: float = 1.0
    resample: bool = False
    target_error: float | None = None
    warm_start: bool = False

    _modes = ("rows",)

    def staged_sample_weights(self, X: Any, y: Any, sample_weight: Any = None) -> Iterator[Any]:
        """Yield the weights of these rows after each round. Each vector sums to 1."""
        data = self._read(X, y, sample_weight, self._fitted_like()).to(self._device())
        rows, ones = self._reweighting(data), torch.ones_like(self.alphas_)
        for index, alpha in enumerate(self.alphas_.tolist()):
            with self._threads():
                own = self.members_.total(
                    data.table, ones, self._sums_votes, slice(index, index + 1)
                )
                rows.update(top_class(own) if data.n_classes else own, alpha)
            yield like_input(data.for_given_rows(rows.weights(), fill=0.0), X)

    @property
    def estimator_weights_(self) -> Array:
        """Each member's weight in the vote or the median."""
        self._schema()
        return self.alphas_.numpy(force=True).copy()

    def suits(self, n_columns: int, n_outputs: int) -> bool:
        return self.alphas_.shape == (self.members_.size,) and self.alphas_.dtype == torch.float64

    def __sklearn_tags__(self) -> Tags:
        return take_input_tags(super().__sklearn_tags__(), self.estimator)

    def _is_boosted(self) -> bool:
        return True

    def _takes_samples(self) -> bool:
        return takes_samples(self.estimator)

    def _default_estimator(self) -> Any:
        raise NotImplementedError

    def _reweighting(self, data: Dataset) -> Reweighting:
        raise NotImplementedError

    def _tally(self, validation: Dataset) -> _Tally:
        """A function that takes in the next member's answers and gives the ensemble's outputs."""
        raise NotImplementedError

    def _fit(self, data: Dataset, run: Run, validation: Dataset | None) -> None:
        settings.flag("resample", self.resample)
        rate = settings.number("learning_rate", self.learning_rate, 0, 1e6, above=True)
        if self.target_error is not None:
            settings.number("target_error", self.target_error, 0, 1 if data.n_classes else 1e308)
        rounds, earlier = self._new_members(self.n_estimators), getattr(self, "members_", None)
        template = self._default_estimator() if self.estimator is None else self.estimator
        template = as_estimator(template, bool(data.n_classes))
        if self.resample or not isinstance(
            template, DecisionTreeClassifier | DecisionTreeRegressor
        ):
            ranks.refuse("AdaBoost that resamples, or whose estimator is no DecisionTree*,")
        trainer, rows = member_trainer(template, data, self.seed_, earlier), self._reweighting(data)
        members, alphas, errors, normalizers = [], list[float](), list[float](), list[float]()
        if earlier is not None:
            alphas = self.alphas_.tolist()
            errors, normalizers = list(self.estimator_errors_), list(self.normalizers_)
            for answers, alpha in zip(trainer.earlier_answers(earlier), alphas, strict=True):
                rows.update(answers, alpha)
            if not ranks.anyone(rows.losses(answers).any()) or self._is_reached(rows.progress()):
                rounds = rounds[:0]
        tally = None if validation is None else self._tally(validation)

        run.expect(rounds.stop)
        for index in rounds:
            member, answers, error = self._try_to_beat_chance(
                trainer, rows, draw(self.seed_, index)
            )
            is_weak = error >= rows.chance - _ROUNDING
            if is_weak and (alphas or data.n_classes):  # For values, any first member is of use.
                break
            is_perfect = error == 0 and not ranks.anyone(rows.losses(answers).any())
            alpha = rate * (1.0 if is_weak else rows.member_weight(error))
            if is_perfect:  # Its true weight is infinite, so it must outvote all the others.
                alpha = max(alpha, 2 * sum(alphas))
            members.append(member)
            alphas.append(alpha)
            errors.append(error)
            normalizers.append(rows.update(answers, alpha))

            metrics = {"member/error": error, "member/alpha": alpha}
            if data.n_classes or run.is_watched or self.target_error is not None:
                metrics |= rows.progress()
            if validation is not None and tally is not None:
                outputs = tally(trainer.answers(member, validation.table), alphas)
                metrics |= fetched([eval_metrics(outputs, validation.target)])[0]
            is_stopped = run.log(metrics)
            if run.is_logged and index % math.ceil(rounds.stop / _HISTOGRAMS) == 0:
                run.histogram("sample_weights", rows.weights())
            if is_stopped or is_weak or is_perfect or self._is_reached(metrics):
                break

        if not alphas:
            raise NothingToBoostError(
                f"{template!r} does no better than chance on these rows, so there is nothing to "
                "boost. Use a stronger estimator, such as DecisionTreeClassifier(max_depth=3)."
            )
        self.members_ = trainer.pack(members, earlier)
        self.alphas_: Tensor = torch.tensor(alphas, dtype=torch.float64, device=data.table.device)
        self.estimator_errors_: Array = np.array(errors)
        self.normalizers_: Array = np.array(normalizers)

    def _try_to_beat_chance(
        self, trainer: MemberTrainer[Any], rows: Reweighting, key: int
    ) -> tuple[Any, Tensor, float]:
        """A member, with its answers for the training rows and its weighted error."""
        n_rows, resamples = len(rows.relative), self.resample or not trainer.takes_weights
        member, answers, error = None, rows.relative, 1.0
        for attempt in range(_DRAWS if resamples else 1):
            weights, own_key = rows.relative, draw(key, attempt)
            if resamples:
                keys = weights.new_full((1,), own_key, dtype=torch.int64)
                weights = Bootstrap(n_rows, n_rows, weights)(keys)[0]
            try:
                member = trainer.fit(weights, own_key)
            except NothingToBoostError:  # The member is itself boosted, and is at chance.
                continue
            answers = trainer.answers(member)
            if (error := rows.error(answers)) < rows.chance - _ROUNDING:
                break
        return member, answers, error

    def _is_reached(self, metrics: dict[str, float]) -> bool:
        if self.target_error is None:
            return False
        return (
            metrics.get("train/error", metrics.get("train/rmse", 0))
            <= self.target_error + _ROUNDING
        )

    def _member_weights(self) -> Tensor:
        return self.alphas_


@dataclass(eq=False, repr=False)
class AdaBoostClassifier(Deciding, EnsembleClassifier, _AdaBoost):
    """Fits classifiers in turn, each to weights that stress the rows its forerunners got wrong.

    At error e, a member weighs ½ ln((1 - e) / e) for two classes, and ln((1 - e) / e) + ln(K - 1)
    for K. `decision_function` is the weighted vote: Σ alpha h(x) with h = ±1, or for more classes
    one sum for each.
    """

    _cuda_cells = CUDA_CELLS

    def staged_decision_function(self, X: Any) -> Iterator[Any]:
        """Yield what `decision_function` would give with one member, with two, and so on."""
        return (like_input(_margins(sums), X) for sums in self._staged_sums(self._table(X)))

    @property
    def _sums_votes(self) -> bool:
        return True

    def _default_estimator(self) -> Any:
        if ranks.shares_rows():  # The exact stump would sort all ranks' rows together.
            return DecisionTreeClassifier(criterion="error", max_depth=1)
        return DecisionStumpClassifier()

    def _reweighting(self, data: Dataset) -> Reweighting:
        return ClassReweighting(data)

    def _tally(self, validation: Dataset) -> _Tally:
        votes = self._sum(validation.table) if hasattr(self, "members_") else no_votes(validation)

        def add(labels: Tensor, alphas: list[float]) -> Tensor:
            add_votes(votes, labels, alphas[-1])
            return self._finish(votes, len(alphas))

        return add

    def _decision(self, table: Table) -> Tensor:
        return _margins(self._sum(table))

    def _scores(self, table: Table) -> Tensor:
        return self._sum(table)  # Very light votes would all round to even odds.

    def _stage_rule(self) -> Literal["sum"]:
        return "sum"

    def _finish(self, sums: Tensor, size: int) -> Tensor:
        """The probabilities at which these votes would minimise the exponential loss."""
        if self.n_classes_ != 2:
            return sums.softmax(1)
        score = 2 * _margins(sums)
        return torch.stack([-score, score], dim=1).sigmoid()


@dataclass(eq=False, repr=False, kw_only=True)
class AdaBoostRegressor(Regressor, _AdaBoost):
    """AdaBoost.R2: a row's loss is its share of the worst error, and members' median predicts.

    Parameters
    ----------
    loss : "linear", "square" or "exponential"
        How a share of the worst error becomes a row's loss.
    """

    loss: str = "linear"

    def _staged_outputs(self, table: Table) -> Iterator[Tensor]:
        return self._staged_medians(table, self.alphas_)

    def _default_estimator(self) -> Any:
        return DecisionTreeRegressor(max_depth=3)

    def _reweighting(self, data: Dataset) -> Reweighting:
        loss = settings.choice("loss", self.loss, R2_LOSSES)
        return ValueReweighting(data, loss, is_exact=self.target_error is not None)

    def _tally(self, validation: Dataset) -> _Tally:
        median = RunningMedian()
        if hasattr(self, "members_"):
            for earlier in zip(
                self.members_.outputs(validation.table), self.alphas_.tolist(), strict=True
            ):
                median.add(*earlier)

        def add(values: Tensor, alphas: list[float]) -> Tensor:
            median.add(values, alphas[-1])
            return median.outputs()

        return add

    def _outputs(self, table: Table) -> Tensor:
        return self._combine_members(table, lambda own: weighted_median(own, self.alphas_))


def _margins(votes: Tensor) -> Tensor:
    return votes[:, 1] - votes[:, 0] if votes.shape[1] == 2 else votes
