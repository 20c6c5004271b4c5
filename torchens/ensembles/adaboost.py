"""AdaBoost (Freund and Schapire), and SAMME (Zhu et al.) for more than two classes."""

import math
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import torch
from sklearn.utils import Tags, get_tags
from torch import Tensor

from torchens.core import settings
from torchens.core.estimator import Array, like_input
from torchens.core.metrics import curve_point, top_class
from torchens.data.dataset import Dataset
from torchens.ensembles.base import EnsembleClassifier
from torchens.ensembles.reweighting import Reweighting, add_votes, no_votes
from torchens.ensembles.sampling import Bootstrap
from torchens.learners.stump import DecisionStumpClassifier
from torchens.members.training import MemberTrainer, member_trainer
from torchens.monitor.run import Run
from torchens.trees.rules import draw

_DRAWS = 10  # How many samples to try before resampling gives up on beating chance.
_LEAST_ERROR = 2.0**-52
_ROUNDING = 1e-12
_HISTOGRAMS = 50


@dataclass(eq=False, repr=False)
class AdaBoostClassifier(EnsembleClassifier):
    """Fits members in turn, each to weights that stress the rows its forerunners got wrong.

    Boosting ends early at a member no better than chance (which is discarded), at a perfect one,
    or at `target_error`.

    Parameters
    ----------
    estimator : classifier, optional
        Ours or any other library's. The default is the exact `DecisionStumpClassifier`.
    n_estimators : int
    learning_rate : float
        Multiplies each member's weight.
    resample : bool
        Fit each member to a sample drawn by weight, and draw again if it is no better than chance.
        An estimator that takes no `sample_weight` is always fitted so.
    target_error : float, optional
        Stop once the ensemble's training error is at most this.
    warm_start : bool
        Keep the members so far and add to them, on the same rows or new ones.

    Attributes
    ----------
    estimator_weights_ : ½ ln((1 - e) / e) for two classes; ln((1 - e) / e) + ln(K - 1) for K
    estimator_errors_ : each member's weighted error e
    normalizers_ : the sums Z that the weights were divided by; their product bounds training error
    """

    estimator: Any = None
    _: KW_ONLY
    n_estimators: int = 50
    learning_rate: float = 1.0
    resample: bool = False
    target_error: float | None = None
    warm_start: bool = False

    _sums_votes = True
    _cuda_cells = DecisionStumpClassifier._cuda_cells

    def decision_function(self, X: Any) -> Any:
        """The weighted vote: Σ alpha h(x) with h = ±1, or for more classes one sum for each."""
        return like_input(_decision(self._call(X, self._sum)), X)

    def staged_decision_function(self, X: Any) -> Iterator[Any]:
        return (like_input(_decision(sums), X) for _, sums in self._stages(X))

    def staged_sample_weights(self, X: Any, y: Any, sample_weight: Any = None) -> Iterator[Any]:
        """Yield the weights of these rows after each round. Each vector sums to 1."""
        data = self._read(X, y, sample_weight, self._fitted_like()).to(self._device())
        rows = Reweighting(data)
        for index, alpha in enumerate(self.alphas_.tolist()):
            with self._threads():
                labels = top_class(self._sum(data.table, slice(index, index + 1)))
                rows.update(labels, alpha)
            yield like_input(data.for_given_rows(rows.weights(), fill=0.0), X)

    @property
    def estimator_weights_(self) -> Array:
        self._schema()
        return self.alphas_.numpy(force=True).copy()

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        if hasattr(self.estimator, "__sklearn_tags__") and not isinstance(self.estimator, type):
            member = get_tags(self.estimator).input_tags
            tags.input_tags.allow_nan, tags.input_tags.sparse = member.allow_nan, member.sparse
        return tags

    def _fit(self, data: Dataset, run: Run, validation: Dataset | None) -> None:
        self._check_settings()
        rounds, earlier = self._new_members(), getattr(self, "members_", None)
        template = DecisionStumpClassifier() if self.estimator is None else self.estimator
        trainer, rows = member_trainer(template, data, self.seed_, earlier), Reweighting(data)
        members, alphas, errors, normalizers = [], list[float](), list[float](), list[float]()
        if earlier is not None:
            alphas = self.alphas_.tolist()
            errors, normalizers = list(self.estimator_errors_), list(self.normalizers_)
            for index, alpha in enumerate(alphas):
                rows.update(trainer.earlier_labels(earlier, index), alpha)
        if validation is not None:
            held_out = no_votes(validation) if earlier is None else self._sum(validation.table)

        run.expect(rounds.stop)
        for index in rounds:
            if not (learned := self._beat_chance(trainer, rows, draw(self.seed_, index))):
                break
            member, labels, error = learned
            is_perfect = error == 0 and not rows.mistakes(labels).any()
            alpha = self._alpha(error, data.n_classes)
            if is_perfect:  # Its true weight is infinite, so it must outvote all the others.
                alpha = max(alpha, 2 * sum(alphas))
            members.append(member)
            alphas.append(alpha)
            errors.append(error)
            normalizers.append(rows.update(labels, alpha))

            metrics = {"member/error": error, "member/alpha": alpha, **rows.progress()}
            if validation is not None:
                add_votes(held_out, trainer.labels(member, validation.table), alpha)
                point = curve_point(self._finish(held_out, len(alphas)), validation.target)
                metrics |= {f"eval/{name}": value for name, value in point.items()}
            is_stopped = run.log(metrics)
            if run.log_path and index % math.ceil(rounds.stop / _HISTOGRAMS) == 0:
                run.histogram("sample_weights", rows.weights())
            is_reached = self.target_error is not None and (
                metrics["train/error"] <= self.target_error + _ROUNDING
            )
            if is_stopped or is_perfect or is_reached:
                break

        if not alphas:
            raise ValueError(
                f"{template!r} does no better than chance on these rows, so there is nothing to "
                "boost. Use a stronger estimator, such as DecisionTreeClassifier(max_depth=3)."
            )
        self.members_ = trainer.pack(members, earlier)
        self.alphas_: Tensor = torch.tensor(alphas, dtype=torch.float64, device=data.table.device)
        self.estimator_errors_: Array = np.array(errors)
        self.normalizers_: Array = np.array(normalizers)

    def _beat_chance(
        self, trainer: MemberTrainer[Any], rows: Reweighting, key: int
    ) -> tuple[Any, Tensor, float] | None:
        """A member that is better than chance, with its labels for the rows and its error."""
        n_rows, resamples = len(rows.relative), self.resample or not trainer.takes_weights
        for attempt in range(_DRAWS if resamples else 1):
            weights, own_key = rows.relative, draw(key, attempt)
            if resamples:
                weights = Bootstrap(n_rows, n_rows, weights)(
                    weights.new_full((1,), own_key, dtype=torch.int64)
                )[0]
            member = trainer.fit(weights, own_key)
            labels = trainer.labels(member)
            error = rows.error(labels)
            if error < 1 - 1 / max(2, rows.n_classes) - _ROUNDING:
                return member, labels, error
        return None

    def _alpha(self, error: float, n_classes: int) -> float:
        log_odds = math.log((1 - error) / max(error, _LEAST_ERROR))
        return self.learning_rate * (
            log_odds + math.log(n_classes - 1) if n_classes > 2 else log_odds / 2
        )

    def _check_settings(self) -> None:
        settings.flag("resample", self.resample)
        if not (settings.is_number(self.learning_rate) and 0 < self.learning_rate <= 1e6):
            settings.refuse("learning_rate", self.learning_rate, "above 0 and at most a million")
        target = self.target_error
        if not (target is None or (settings.is_number(target) and 0 <= target <= 1)):
            settings.refuse("target_error", target, "None or a number from 0 to 1")

    def _member_weights(self) -> Tensor:
        return self.alphas_

    def _finish(self, sums: Tensor, size: int) -> Tensor:
        """The probabilities at which these votes would minimise the exponential loss."""
        if self.n_classes_ != 2:
            return sums.softmax(1)
        score = 2 * _decision(sums)
        return torch.stack([-score, score], dim=1).sigmoid()

    def suits(self, n_columns: int, n_outputs: int) -> bool:
        return self.alphas_.shape == (self.members_.size,) and self.alphas_.dtype == torch.float64


def _decision(votes: Tensor) -> Tensor:
    return votes[:, 1] - votes[:, 0] if votes.shape[1] == 2 else votes
