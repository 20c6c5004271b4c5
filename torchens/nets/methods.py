"""The ways to make networks differ and to pool them, as strategies on the one training loop."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor

from torchens.data.batches import map_tensors, tensors_of
from torchens.data.table import CPU
from torchens.nets.losses import Loss, squared_error
from torchens.nets.recipe import cosine
from torchens.nets.stack import Stack, Step
from torchens.nets.trainee import Rows, Trainee
from torchens.trees.rules import draw, draw_below

type Steps = Sequence[tuple[Stack, Step]]

_SAMPLE_STREAM = -1
_ADVERSARY = 0.01  # Its reach, as a share of an input's range.
_CYCLE_STEPS = 600
_GAINS = [0.0, *(2 ** (power / 4) for power in range(-16, 9))]


class Independent:
    """Lakshminarayanan et al.: fresh weights and an order of rows for each member."""

    is_sequential: ClassVar[bool] = False
    is_joint: ClassVar[bool] = False
    continues: ClassVar[bool] = False  # Whether a member starts from the weights of the last.
    pools: ClassVar[str] = "predictions"  # Or the "mean" or the "sum" of logits and values.

    def __init__(self, trainees: list[Trainee], has_length: bool = True) -> None:
        """`has_length` is whether the user said how many epochs."""
        self.trainees, self.has_length = trainees, has_length

    def prepare(self, trainee: Trainee, place: int) -> None:
        """Called before it trains. In a sequence, those before it are finished."""

    def backward(self, steps: Steps) -> Tensor:
        """Fill the gradients, and return each member's loss."""
        ((stack, step),) = steps
        losses = step.mean(stack.first.loss(stack.outputs(step.inputs), step.goal))
        losses.sum().backward()
        return losses.detach()

    def weigh(self, trainee: Trainee) -> None:
        """Called when it has new held-out outputs."""

    def finish(self, trainee: Trainee) -> None:
        """Called when it has its final weights."""

    @classmethod
    def pool(cls, predictions: Tensor, is_classifier: bool) -> Tensor:
        """From the members' own (members, rows, width)."""
        if cls.pools == "predictions":
            return predictions.mean(0)
        terms = predictions.clamp(min=1e-300).log() if is_classifier else predictions
        pooled = terms.sum(0) if cls.pools == "sum" else terms.mean(0)
        return pooled.softmax(-1) if is_classifier else pooled


class Bagging(Independent):
    """Each member keeps one bootstrap sample throughout."""

    def prepare(self, trainee: Trainee, place: int) -> None:
        n_rows, key = trainee.train.samples.n_rows, draw(trainee.key, _SAMPLE_STREAM)
        trainee.drawn = draw_below(key, torch.arange(n_rows, device=CPU), n_rows)


class Adversarial(Independent):
    """Each batch is also learned as the fast gradient sign method of Goodfellow et al. moves it."""

    def backward(self, steps: Steps) -> Tensor:
        ((stack, step),) = steps
        inputs = map_tensors(
            lambda x: x.detach().to_dense().requires_grad_(x.is_floating_point()), step.inputs
        )
        if not any(part.requires_grad for part in tensors_of(inputs)):
            raise ValueError(
                f"method='adversarial' moves the inputs of {stack.first.name}, "
                "so they must be floats."
            )
        losses, rows = (
            super().backward([(stack, step._replace(inputs=inputs))]),
            len(stack.trainees) > 1,
        )

        def moved(x: Tensor) -> Tensor:
            if x.grad is None:
                return x.detach()
            least, most = x.detach().aminmax(dim=int(rows), keepdim=True)
            return x.detach() + _ADVERSARY * (most - least) * x.grad.sign()

        super().backward([(stack, step._replace(inputs=map_tensors(moved, inputs)))])
        return losses


class Snapshot(Independent):
    """Huang et al.: one run, whose rate falls to zero and starts again for each member."""

    is_sequential = continues = True

    def prepare(self, trainee: Trainee, place: int) -> None:
        total, size = trainee.recipe.epochs, len(self.trainees)
        share = total * (place + 1) // size - total * place // size
        self._go_on(trainee, place, share if self.has_length else self._cycle(trainee), cosine)

    def _cycle(self, trainee: Trainee) -> int:
        return min(max(math.ceil(_CYCLE_STEPS / trainee.recipe.n_steps), 4), 100)

    def _go_on(
        self, trainee: Trainee, place: int, epochs: int, rate: Callable[[float], float]
    ) -> None:
        trainee.change(epochs=max(1, epochs), rate=rate, patience=None)
        if place:
            for module in (trainee.module, trainee.judged):
                module.load_state_dict(self.trainees[place - 1].module.state_dict())


class FastGeometric(Snapshot):
    """Garipov et al.: a trained network, then short cycles in which the rate rises and falls."""

    def prepare(self, trainee: Trainee, place: int) -> None:
        if place:
            epochs = max(2, min(self._cycle(trainee), self.trainees[0].n_epochs) // 4)
            self._go_on(trainee, place, epochs, _triangle)


class Boosting(Independent):
    """Friedman's: each member fits the gradient of the loss at the sum of those before it."""

    is_sequential, pools = True, "sum"

    def prepare(self, trainee: Trainee, place: int) -> None:
        head, parts = trainee.network.head, [trainee.train, *filter(None, [trainee.held])]
        if not place:
            self._loss, self._parts = trainee.loss, parts
            like = trainee.train.goal.new_zeros(1, head.width, dtype=trainee.loss_dtype)
            self._sums = [like.repeat(rows.samples.n_rows, 1) for rows in parts]
        residuals = [
            _residuals(self._loss, sums, rows.goal, head.n_classes)
            for sums, rows in zip(self._sums, self._parts, strict=True)
        ]
        self._size = parts[0].mean(residuals[0].square().mean(1)).sqrt().clamp(min=1e-30)
        train, *held = (
            replace(rows, goal=own / self._size) for rows, own in zip(parts, residuals, strict=True)
        )
        trainee.train, trainee.held = train, next(iter(held), None)
        trainee.loss, trainee.score = squared_error, None
        head.centre = head.centre * (not place)

    def weigh(self, trainee: Trainee) -> None:
        self._search(trainee, trainee.outputs["held"], -1)

    def finish(self, trainee: Trainee) -> None:
        outputs = [trainee.read(rows) for rows in filter(None, [trainee.train, trainee.held])]
        judge = -1 if trainee.recipe.patience else 0  # Rows that are only watched decide nothing.
        gain = self._search(trainee, outputs[judge], judge)
        self._sums = [sums + gain * own for sums, own in zip(self._sums, outputs, strict=True)]

    def _search(self, trainee: Trainee, outputs: Tensor, part: int) -> float:
        rows: Rows = self._parts[part]
        gains = [gain * float(self._size) for gain in _GAINS]
        trials = ((self._sums[part] + gain * outputs)[None] for gain in gains)
        losses = torch.cat([rows.mean(self._loss(trial, rows.goal[None])) for trial in trials])
        gain = gains[int(losses.nan_to_num(math.inf).argmin())]
        trainee.network.head.gain.fill_(gain)
        return gain


class Fusion(Independent):
    """All members learn from one loss, on the mean of their outputs."""

    is_joint, pools = True, "mean"

    def prepare(self, trainee: Trainee, place: int) -> None:
        lead = self.trainees[0]
        trainee.key, trainee.loss = lead.key, lead.loss
        shared = "epochs", "n_steps", "batch_rows", "patience"
        trainee.change(**{name: getattr(lead.recipe, name) for name in shared})

    def backward(self, steps: Steps) -> Tensor:
        live = {
            trainee: own
            for stack, step in steps
            for trainee, own in zip(stack.trainees, stack.outputs(step.inputs), strict=True)
        }
        step = steps[0][1]
        step = Step(
            None, step.goal[:1], None if step.weights is None else step.weights[:1], step.rows[0]
        )
        if len(live) == len(self.trainees):
            outputs = torch.stack([live[trainee] for trainee in self.trainees])
        else:
            outputs = torch.stack([_recalled(other, live, step.rows) for other in self.trainees])
        losses, whole = self._losses(outputs, step)
        whole.backward()
        return losses.detach()[[self.trainees.index(trainee) for trainee in live]]

    def _losses(self, outputs: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        """Each member's own, and that which they learn from."""
        loss, goals = self.trainees[0].loss, step.goal.expand(len(outputs), *step.goal.shape[1:])
        whole = step.mean(loss(outputs.mean(0, keepdim=True), step.goal)).sum()
        return step.mean(loss(outputs.detach(), goals)), whole * len(outputs)


class SoftBoosting(Fusion):
    """Feng et al.: boosting in which all members take each step together."""

    pools = "sum"

    def prepare(self, trainee: Trainee, place: int) -> None:
        super().prepare(trainee, place)
        head = trainee.network.head
        head.centre = head.centre * (not place)
        head.gain.fill_(self._gain())

    def _gain(self) -> int:
        """The log loss curves by at most a half, so a step of two gradients is safe."""
        return 2 if self.trainees[0].network.head.n_classes else 1

    def _losses(self, outputs: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        lead, own = self.trainees[0], outputs.detach() * self._gain()
        before = torch.cat([torch.zeros_like(own[:1]), own[:-1].cumsum(0)])
        n_classes, goal = lead.network.head.n_classes, step.goal[0]
        residuals = torch.stack([_residuals(lead.loss, sums, goal, n_classes) for sums in before])
        losses = step.mean(squared_error(outputs, residuals))
        return losses, losses.sum()


METHODS: dict[str, type[Independent]] = {
    "independent": Independent,
    "bagging": Bagging,
    "snapshot": Snapshot,
    "fast_geometric": FastGeometric,
    "adversarial": Adversarial,
    "fusion": Fusion,
    "boosting": Boosting,
    "soft_boosting": SoftBoosting,
}


def _triangle(progress: float) -> float:
    return 1 - 0.99 * abs(2 * progress - 1)


def _residuals(loss: Loss, sums: Tensor, goal: Tensor, n_classes: int) -> Tensor:
    """Each row's negative gradient, in units that make it the error under a squared loss."""
    sums = sums.detach().requires_grad_()
    (gradient,) = torch.autograd.grad(loss(sums[None], goal[None]).sum(), sums)
    return -gradient if n_classes else gradient * (-sums.shape[1] / 2)


def _recalled(trainee: Trainee, live: dict[Trainee, Tensor], rows: Tensor) -> Tensor:
    """A member that is off the device stands in by what it gave for these rows on its last pass."""
    own = next(iter(live.values()))
    if "train" not in trainee.outputs:
        trainee.outputs["train"] = own.new_zeros(trainee.train.samples.n_rows, own.shape[1])
    if trainee not in live:
        return trainee.outputs["train"][rows]
    trainee.outputs["train"][rows] = live[trainee].detach()
    return live[trainee]
