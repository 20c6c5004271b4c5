"""What one network and an ensemble of them share: their settings, and the course of a fit."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from torchens import ranks
from torchens.core import settings
from torchens.core.estimator import Estimator, Regressor
from torchens.core.model import like_input
from torchens.data.dataset import Dataset
from torchens.data.table import Table
from torchens.monitor.run import Callback, Run, Unseen
from torchens.monitor.splitting import follows_time, is_one_group, make_folds
from torchens.nets.checkpoint import Checkpoint, outline_of_networks
from torchens.nets.curves import Curves
from torchens.nets.loop import Loop
from torchens.nets.methods import Independent
from torchens.nets.trainee import Trainee

_LEAST_ROWS_TO_HOLD = 50


class Part(NamedTuple):
    """The rows of one network."""

    train: Dataset
    held: Dataset | None


class Plan(NamedTuple):
    parts: list[Part]
    stops: bool = False
    calibrates: bool = False
    refit: Dataset | None = (
        None  # All the rows, if the latest are held out and must be learned too.
    )
    n_kept: int = 0  # Members from an earlier fit.
    share: slice = slice(None)  # Which of the new members this rank is to train.


@dataclass(eq=False, repr=False, kw_only=True)
class NetworkFit(Estimator):
    """
    Parameters
    ----------
    epochs : int, optional
        Exactly that many passes over all the rows. None trains until held-out rows stop improving.
    batch_size : int, optional
        The most rows in a step. None is a loader's own, and otherwise goes by the number of rows.
    lr, weight_decay : float, optional
        None is the optimiser's own, or for new weights and Adam a rate that suits their number.
    optimizer : "adam", "adamw", "sgd", "rmsprop", or a class or function of the parameters
        "sgd" has a momentum of 0.9. Give other settings with `functools.partial`.
    scheduler : "cosine", "plateau", or a function of the optimiser, optional
        How the learning rate changes.
    scheduler_interval : "auto", "epoch" or "step"
        When your scheduler steps. "auto" is each epoch, except for `OneCycleLR` and `CyclicLR`.
    loss : a function of outputs and targets, or for values "gaussian", optional
        None is the log loss or the squared error. With "gaussian" the network gives means and
        then variances.
    early_stopping : "auto" or bool
        Whether to keep the best epoch. "auto" does unless `epochs` is given.
    n_iter_no_change : int, optional
        How many epochs to wait for a gain. None goes by the steps in an epoch.
    cv : a share to hold out, a number of folds or a splitter, optional
        The rows that early stopping and calibration hold out. None is 10 to 20% of them.
    metric : a scikit-learn scorer or its name, optional
        What early stopping follows, in place of the loss.
    calibrate : "auto" or bool
        Whether to fit a temperature, or the size of variances, on held-out rows. "auto" does if
        early stopping holds some out.
    mixed_precision : "auto" or bool
        Whether to train in bfloat16. "auto" does for large networks on a card that has it.
    checkpoint_dir : path, optional
        The fit is saved there after each epoch, and the same call goes on from there.
    """

    epochs: int | None = None
    batch_size: int | None = None
    lr: float | None = None
    weight_decay: float | None = None
    optimizer: Any = "adamw"
    scheduler: Any = None
    scheduler_interval: str = "auto"
    loss: str | Callable[[Tensor, Tensor], Tensor] | None = None
    early_stopping: str | bool = "auto"
    n_iter_no_change: int | None = None
    cv: Any = None
    metric: Any = None
    calibrate: str | bool = "auto"
    mixed_precision: str | bool = "auto"
    checkpoint_dir: str | os.PathLike[str] | None = None

    _cuda_cells: ClassVar[float] = 200_000
    _is_ensemble: ClassVar[bool] = False

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        eval_set: Any = None,
        groups: Any = None,
        callbacks: Sequence[Callback] | None = None,
    ) -> Self:
        """Fit to a table, an array of any shape, a dict of arrays, a `Dataset` or a `DataLoader`.

        `eval_set`, a pair or a loader, takes the place of held-out rows. Rows of one of `groups`
        are held out together. Each of `callbacks` is called as `f(epoch, metrics)`, and ends the
        fit by returning true.
        """
        return self._read_and_fit(X, y, sample_weight, eval_set, callbacks, groups)

    def _enrol(self, plan: Plan) -> list[Trainee]:
        raise NotImplementedError

    def _graduate(self, trainees: list[Trainee], plan: Plan) -> None:
        """Take in those that were trained."""
        raise NotImplementedError

    def _calibrate(self, plan: Plan) -> None:
        raise NotImplementedError

    def _loop_settings(self) -> tuple[type[Independent], bool | None, bool]:
        """The method, whether to batch the members, and whether to offload them."""
        return Independent, None, False

    def _default_cv(self, n_rows: int) -> Any:
        return min(0.2, max(0.1, 1000 / n_rows), 10_000 / n_rows)

    def _is_differentiable(self) -> bool:
        return True

    def _fit(self, data: Dataset, run: Run, validation: Dataset | None) -> None:
        checkpoint = None
        if self.checkpoint_dir is not None:
            if ranks.mode():
                raise ValueError("checkpoint_dir cannot work in a distributed fit.")
            if not isinstance(self.checkpoint_dir, str | os.PathLike):
                settings.refuse("checkpoint_dir", self.checkpoint_dir, "a path or None")
            checkpoint = Checkpoint(self.checkpoint_dir, self, [data, validation])
            self.seed_: int = checkpoint.state.setdefault("seed", self.seed_)
        plan = self._plan(data, validation)
        fit_together([self], [plan], run, validation is not None, checkpoint)
        if len(plan.parts) == 1 and plan.refit is None and (held := plan.parts[0].held):
            run.unseen = [Unseen(held)]
        if checkpoint and not run.interruption:
            checkpoint.remove()

    def _plan(self, data: Dataset, validation: Dataset | None) -> Plan:
        n_rows, cv = ranks.total(data.table.n_rows), self.cv
        can_hold = (n_rows >= _LEAST_ROWS_TO_HOLD or cv is not None) and not is_one_group(data)
        can_hold = can_hold or validation is not None
        stops = settings.auto_flag(
            "early_stopping", self.early_stopping, self.epochs is None and can_hold
        )
        calibrates = settings.auto_flag("calibrate", self.calibrate, stops)
        if validation is not None:
            return Plan([Part(data, _of_known_classes(validation))], stops, calibrates)
        if not (stops or calibrates):
            return Plan([Part(data, None)])
        chosen = self._default_cv(n_rows) if cv is None else settings.folds(cv)
        folds = make_folds(chosen, data, self.seed_)
        is_timed = hasattr(cv, "split") and follows_time(folds)
        parts = [
            Part(*(data.take(torch.from_numpy(rows)) for rows in fold))
            for fold in folds[: 1 if self._is_ensemble else None]
        ]
        return Plan(parts, stops, calibrates, data if is_timed else None)


class VarianceRegressor(Regressor):
    def predict_variance(self, X: Any) -> Any:
        """The variance of the target about each prediction."""

        def total(table: Table) -> Any:
            means, variances = self.moments(table)
            return self._squeeze(variances.mean(0) + means.var(0, correction=0))

        return like_input(self._by_rows(X, total), X)

    def moments(self, table: Table) -> tuple[Tensor, Tensor]:
        """Each network's means and variances, as (networks, rows, outputs)."""
        raise NotImplementedError


@torch.enable_grad()
def fit_together(
    models: Sequence[NetworkFit],
    plans: list[Plan],
    run: Run,
    has_eval_set: bool,
    checkpoint: Checkpoint | None = None,
) -> None:
    """Train the networks of models with the same settings, in one loop.

    Several with an eval set each are folds, to be scored on those very rows. So they stop at one
    epoch: each one's own best would flatter it.
    """
    lead = models[0]
    make_method, batched, offload = lead._loop_settings()

    def train(groups: list[list[Trainee]], run: Run, phase: str) -> bool:
        method = make_method(
            [trainee for group in groups for trainee in group], lead.epochs is not None
        )
        curves = Curves(method, run, lead._is_ensemble, "eval" if has_eval_set else "validation")
        phase += outline_of_networks([t.module for t in method.trainees]) if checkpoint else ""
        are_folds = has_eval_set and len(models) > 1
        loop = Loop(method, run, curves, batched, offload, checkpoint, phase, are_folds)
        trained = loop.train()
        for group in groups:
            group[:] = [trainee for trainee in group if trainee in trained]
        return not (loop.is_stopped or run.interruption)

    groups = [model._enrol(plan) for model, plan in zip(models, plans, strict=True)]
    is_whole = train(groups, run, "fit")
    for model, plan, group in zip(models, plans, groups, strict=True):
        model._graduate(group, plan)
        model._calibrate(plan)
    for model, plan, group in zip(models, plans, groups, strict=True):
        if plan.refit is None or not is_whole or run.interruption:
            continue
        again = model._enrol(Plan([Part(plan.refit, None)], n_kept=plan.n_kept))
        for new, old in zip(again, group, strict=True):
            if old.recipe.patience:
                new.change(epochs=old.best_epoch)
        with Run(type(model).__name__) as quiet:
            train([again], quiet, "refit")
        run.interruption = quiet.interruption
        for new, old in zip(again, group, strict=False):
            new.network.head.noise = old.network.head.noise
            new.network.head.temperature = old.network.head.temperature
        if not run.interruption:
            model._graduate(again, plan)


def _of_known_classes(rows: Dataset) -> Dataset:
    is_known = rows.target < rows.n_classes if rows.n_classes else None
    if is_known is None or is_known.all():
        return rows
    if not is_known.any():
        raise ValueError("In eval_set: none of its labels is among the classes of y.")
    return rows.take(is_known.nonzero()[:, 0])
