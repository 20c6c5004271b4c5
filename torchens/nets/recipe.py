"""How one network is trained: for how long, in what batches, and by which optimiser."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim import lr_scheduler

from torchens.nets.adam import DirectAdam

OPTIMIZERS: dict[str, Any] = {
    "adam": partial(optim.Adam, fused=True),
    "adamw": partial(optim.AdamW, fused=True),
    "sgd": partial(optim.SGD, momentum=0.9),
    "rmsprop": optim.RMSprop,
}
SCHEDULERS = "cosine", "plateau"

# Each weight's step depends on that weight alone, so members can share one of these.
_ELEMENTWISE = {
    *(optim.Adam, optim.AdamW, optim.SGD, optim.RMSprop, optim.Adagrad, optim.Adadelta),
    *(optim.Adamax, optim.NAdam, optim.RAdam, optim.Rprop, DirectAdam),
}
_EVERY_STEP = lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR


def cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


@dataclass(frozen=True)
class Recipe:
    epochs: int
    n_steps: int  # In an epoch.
    batch_rows: int
    lr: float | None  # None is the optimiser's own.
    weight_decay: float | None
    optimizer: Any
    scheduler: Any
    scheduler_interval: str
    patience: int | None  # None if it does not stop early.
    is_mixed: bool
    averaging: float = 0.0  # The decay, for each step, of a running mean of the weights.
    rate: Callable[[float], float] | None = None  # A share of `lr`, by the share of steps done.

    def can_be_shared(self) -> bool:
        optimiser = Optimiser(self, [torch.zeros(1, 1, requires_grad=True, device="cpu")])
        return type(optimiser.optimizer) in _ELEMENTWISE and not optimiser.watches_loss


class Optimiser:
    """An optimiser with its schedule."""

    def __init__(self, recipe: Recipe, parameters: list[Tensor]) -> None:
        self.optimizer = _made(recipe, parameters)
        self._rate = recipe.rate or (cosine if recipe.scheduler == "cosine" else None)
        self._total = recipe.epochs * recipe.n_steps
        self._peaks = [group["lr"] for group in self.optimizer.param_groups]
        self._scheduler: Any = None
        if self._rate is None and recipe.scheduler == "plateau":
            patience = max(1, (recipe.patience or 12) // 3)
            self._scheduler = lr_scheduler.ReduceLROnPlateau(self.optimizer, "min", 0.3, patience)
        elif self._rate is None and recipe.scheduler is not None:
            _taken_by("scheduler", recipe.scheduler, {})
            self._scheduler = recipe.scheduler(self.optimizer)
        interval, is_cyclic = recipe.scheduler_interval, isinstance(self._scheduler, _EVERY_STEP)
        is_by_step = is_cyclic if interval == "auto" else interval == "step"
        self._is_by_step = is_by_step and self._scheduler is not None and not self.watches_loss
        self.lr = float(self.optimizer.param_groups[0]["lr"])  # That of the latest step.

    @property
    def watches_loss(self) -> bool:
        return isinstance(self._scheduler, lr_scheduler.ReduceLROnPlateau)

    def step(self, index: int) -> None:
        groups = self.optimizer.param_groups
        if self._rate is not None:
            for group, peak in zip(groups, self._peaks, strict=True):
                group["lr"] = peak * self._rate(index / self._total)
        self.lr = float(groups[0]["lr"])
        self.optimizer.step()
        if self._is_by_step:
            self._scheduler.step()
        for group in groups:  # As zero_grad does, in a tenth of the time.
            for parameter in group["params"]:
                parameter.grad = None

    def end_epoch(self, loss: float) -> None:
        if self._scheduler is not None and not self._is_by_step:
            self._scheduler.step(*[loss] * self.watches_loss)

    def follow_parameters(self) -> None:
        """Move its state to where they are now."""
        self.optimizer.load_state_dict(self.optimizer.state_dict())

    def state(self) -> list[Any]:
        return [part.state_dict() for part in (self.optimizer, self._scheduler) if part]

    def restore(self, state: list[Any]) -> None:
        for part, saved in zip((self.optimizer, self._scheduler), state, strict=False):
            part.load_state_dict(saved)


def _made(recipe: Recipe, parameters: list[Tensor]) -> Any:
    name, given = recipe.optimizer, {"lr": recipe.lr, "weight_decay": recipe.weight_decay}
    make = OPTIMIZERS[name] if isinstance(name, str) else name
    is_usual = name in ("adam", "adamw") and recipe.scheduler in (None, "cosine")
    if is_usual and all(part.is_cpu and part.dtype == torch.float32 for part in parameters):
        return DirectAdam(parameters, name == "adamw", recipe.lr or 1e-3, recipe.weight_decay)
    made = make(parameters, **_taken_by("optimizer", make, given))
    if not isinstance(made, optim.Optimizer):
        raise TypeError(f"optimizer must make a torch optimiser, but it made {made!r}.")
    if isinstance(made, optim.LBFGS):
        raise TypeError("optimizer cannot be LBFGS, which needs many passes for each step.")
    return made


def _taken_by(setting: str, make: Any, given: dict[str, float | None]) -> dict[str, float]:
    settings = {name: value for name, value in given.items() if value is not None}
    try:
        inspect.signature(make).bind([], **settings)
    except TypeError as error:
        raise TypeError(
            f"{setting} cannot be called with one argument and {settings}: {error}. "
            "Give its other arguments with functools.partial."
        ) from error
    return settings
