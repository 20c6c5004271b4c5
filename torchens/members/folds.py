"""Fitting one member to each fold, so that every row is predicted by a model that never saw it."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import clone
from torch import Tensor

from torchens import ranks
from torchens.core import settings, threads
from torchens.core.estimator import Classifier, Estimator, Regressor
from torchens.data.dataset import Dataset
from torchens.data.table import Table
from torchens.learners.prepared_model import PreparedModel
from torchens.learners.tree_model import TreeModel
from torchens.members.chance import ClassShares, NothingToBoostError
from torchens.members.copying import seeded
from torchens.members.fitted import ModuleMembers
from torchens.members.training import LoopTraining, fit_keyword, fit_member
from torchens.members.views import View
from torchens.monitor.run import Callback, Run
from torchens.monitor.splitting import Fold, follows_time
from torchens.trees.rules import draw


def fit_once(template: Any, data: Dataset, key: int, callbacks: Sequence[Callback] = ()) -> Any:
    """A fitted copy. A seed that the user gave it is kept, and any other is drawn from `key`."""
    if isinstance(template, Estimator):
        return seeded(template, key).fit_dataset(data, None, callbacks)
    if data.weights is not None and not fit_keyword(template, "sample_weight"):
        return LoopTraining(template, data).fit_sample(data.weights, key)  # It resamples.
    return fit_member(seeded(template, key), data)


def fit_folds(
    template: Any,
    data: Dataset,
    folds: list[Fold],
    key: int,
    may_stop: bool = False,
    callbacks: Sequence[Callback] = (),
) -> list[Any]:
    """A fitted copy for each fold. Only if it `may_stop` do the held-out rows end its training."""
    # Trees that share their bins would know the range of the columns in the future.
    if (
        hasattr(template, "_fit_folds")
        and not ranks.mode()
        and (may_stop or not follows_time(folds))
    ):
        batch = _fit_in_one_batch(seeded(template, key), data, folds, may_stop, callbacks)
        if batch is not None:
            return batch
    keys = [draw(key, index) for index in range(len(folds))]
    if hasattr(template, "fit_many") and not ranks.mode():
        seeds = [settings.seed(seeded(template, own).random_state) for own in keys]
        held_out = [rows_of(data, held) for _, held in folds] if may_stop else None
        trained = [rows_of(data, train) for train, _ in folds]
        return seeded(template, key).fit_many(trained, seeds, held_out, callbacks)

    def fit(index: int) -> Any:
        trained = rows_of(data, folds[index][0])
        try:
            return fit_once(template, trained, keys[index], callbacks)
        except NothingToBoostError:
            return fit_once(ClassShares(), trained, keys[index])

    if ranks.mode():
        return ranks.share_out(fit, range(len(folds)))
    side_by_side = _is_thread_safe(template) and len(folds) > 1
    return list((threads.stream if side_by_side else map)(fit, range(len(folds))))


def folds_at_once(template: Any, n_folds: int) -> int:
    """How many of them `fit_folds` works on at a time."""
    if hasattr(template, "_fit_folds") or hasattr(template, "fit_many"):
        return n_folds
    return threads.count() if _is_thread_safe(template) else 1


def _is_thread_safe(template: Any) -> bool:
    return isinstance(template, PreparedModel | TreeModel) or hasattr(template, "_fit_folds")


def _fit_in_one_batch(
    model: Any, data: Dataset, folds: list[Fold], may_stop: bool, callbacks: Sequence[Callback]
) -> list[Any] | None:
    """`_fit_folds` gives the state that sets each fold's model apart, or None if it cannot."""
    model.seed_ = settings.seed(model.random_state)
    model.describe_data(data)
    with Run(type(model).__name__, callbacks=callbacks) as run:
        states = model._fit_folds(data, folds, may_stop, run)
    if states is None:
        return None
    twins = [clone(model) for _ in states]
    for twin, state in zip(twins, states, strict=True):
        twin._replace_fitted_state(
            {**model._fitted_state(), **state, "history_": {}, "log_path_": None}
        )
    return [twin.eval() for twin in twins]


def rows_of(data: Dataset, rows: np.ndarray[Any, Any]) -> Dataset:
    return data.take(torch.from_numpy(np.ascontiguousarray(rows)))


def out_of_fold(outputs: Sequence[Tensor], folds: list[Fold], n_rows: int) -> Tensor:
    """From each fold's outputs for its held-out rows: their mean for each row, or else NaN."""
    sums = outputs[0].new_zeros(n_rows, outputs[0].shape[1])
    counts = np.bincount(np.concatenate([held for _, held in folds]), minlength=n_rows)
    for own, (_, held) in zip(outputs, folds, strict=True):
        sums.index_add_(0, torch.tensor(held, device=sums.device), own)
    return sums / sums.new_tensor(counts)[:, None]


class _FoldAverage(Estimator):
    """The mean of one member's models. They are in `estimators_`, and fitted by their ensemble."""

    @classmethod
    def of(cls, models: list[Any], data: Dataset, view: View | None = None) -> Self:
        average = cls()
        average.describe_data(data)
        average.members_, average.view_ = ModuleMembers.of(models), view
        average.history_, average.log_path_ = {}, None
        return average.eval()

    @property
    def estimators_(self) -> list[Any]:
        return [self.members_.estimator(index, self) for index in range(self.members_.size)]

    @property
    def feature_importances_(self) -> Any:
        shares = np.mean([model.feature_importances_ for model in self.members_.members], 0)
        return shares if self.view_ is None else self.view_.by_source(shares, self.n_features_in_)

    def suits_throughout(self, n_columns: int, n_outputs: int) -> bool:
        n_shown = n_columns if self.view_ is None else len(self.view_.sources)
        return (
            (self.n_features_in_, self._width()) == (n_columns, n_outputs)
            and (self.view_ is None or self.view_.suits(n_columns, n_outputs))
            and self.members_.size > 0
            and self.members_.suits_throughout(n_shown, n_outputs)
        )

    def check_loaded(self) -> None:
        if not self.suits_throughout(self.n_features_in_, self._width()):
            raise ValueError("one of its parts does not suit its columns or outputs")

    def _is_differentiable(self) -> bool:
        return self.members_.is_differentiable()

    def _fit(self, data: Dataset, run: Run, validation: Dataset | None) -> None:
        raise TypeError("This is an average of fold models. Refit the ensemble that made it.")

    def _outputs(self, table: Table) -> Tensor:
        table = table if self.view_ is None else self.view_(table)
        team = self.members_
        first, *others = (team.ask(model, model._outputs, table) for model in team.members)
        return sum(others, first) / team.size if others else first


class FoldAverageClassifier(Classifier, _FoldAverage):
    pass


class FoldAverageRegressor(Regressor, _FoldAverage):
    pass


def fold_average(models: list[Any], data: Dataset, view: View | None = None) -> Estimator:
    kind = FoldAverageClassifier if data.n_classes else FoldAverageRegressor
    return kind.of(models, data, view)
