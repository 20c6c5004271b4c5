"""Like networks along an axis, so that one call and one optimiser serve them all."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import get_ema_multi_avg_fn

from torchens import ranks
from torchens.core.offload import visiting
from torchens.data.batches import Batch, map_tensors
from torchens.nets import calling
from torchens.nets.batching import BatchedCall
from torchens.nets.losses import weighted_mean
from torchens.nets.recipe import Optimiser
from torchens.nets.trainee import Trainee

_AVERAGE_STEPS = 4  # A running mean that is updated this seldom is as good.


class Step(NamedTuple):
    """All but a lone network's inputs are (members, rows, ...)."""

    inputs: Batch
    goal: Tensor
    weights: Tensor | None
    rows: Tensor

    def mean(self, losses: Tensor) -> Tensor:
        return weighted_mean(losses, self.weights)


class _WithSpare(nn.Module):
    """A user's network may skip weights in any step, so ranks must look for those in every step.

    Torch warns if the first search finds none. This one weight is always there to be found.
    """

    def __init__(self, module: nn.Module, like: Tensor) -> None:
        super().__init__()
        self.module, self.spare = module, nn.Parameter(like.new_zeros(1))

    def forward(self, *inputs: Any, **named: Any) -> Any:
        return self.module(*inputs, **named)


class Stack:
    """One network, or several whose own tensors become views of the stacked ones."""

    def __init__(self, trainees: list[Trainee]) -> None:
        self.trainees, self.first = trainees, trainees[0]
        self.recipe, self.device = self.first.recipe, self.first.train.goal.device
        self.tensors = _stacked([trainee.module for trainee in trainees])
        self._batched = BatchedCall(self.first.network, self.tensors)
        learned = [part for part in self.tensors.values() if part.requires_grad]
        if not learned:
            raise ValueError(f"{self.first.name} has no weights to train. Pass prefit=True.")
        self._parallel: Any = None
        if ranks.shares_rows():  # It also gives every rank the starting weights of the first.
            may_skip, module = not self.first.network.is_ours, self.first.module
            self._parallel = DistributedDataParallel(
                _WithSpare(module, learned[0]) if may_skip else module,
                find_unused_parameters=may_skip,
            )
        self.optimiser, self._averaged = Optimiser(self.recipe, learned), list[Tensor]()
        if self.recipe.averaging:
            self._averaged = list(_stacked([trainee.judged for trainee in trainees]).values())

    def without_finished(self) -> "Stack":
        """The same stack, at the same point in training, of the members that go on."""
        kept = [place for place, trainee in enumerate(self.trainees) if not trainee.is_done]
        if len(kept) == len(self.trainees):
            return self
        stack, state = Stack([self.trainees[place] for place in kept]), self.optimiser.state()
        picked = kept if len(kept) > 1 else kept[0]
        moments = map_tensors(lambda x: x[picked].clone() if x.dim() else x, state[0]["state"])
        stack.optimiser.restore([state[0] | {"state": moments}, *state[1:]])
        return stack

    def steps(self, epoch: int) -> Iterator[Step]:
        for trainee in self.trainees:
            trainee.start_epoch()
        orders = torch.stack([trainee.order(epoch) for trainee in self.trainees], 1)
        rows = orders.to(self.device)
        own = list(zip((trainee.train for trainee in self.trainees), rows.unbind(1), strict=True))
        goals = torch.stack([train.goal[at] for train, at in own], 1)
        weights: Any = [None] * len(rows)
        if self.first.train.weights is not None:
            weights = torch.stack([train.weights[at] for train, at in own], 1)  # type: ignore[index]
        return map(Step, self._inputs(orders), goals, weights, rows)

    def outputs(self, inputs: Batch) -> Tensor:
        """Raw, as (members, rows, width)."""
        first, is_mixed = self.first, self.recipe.is_mixed
        with torch.autocast(self.device.type, torch.bfloat16) if is_mixed else nullcontext():
            if len(self.trainees) == 1:
                outputs = first.network.answer(inputs, first.module, self._parallel)[None]
            else:
                outputs = self._batched(inputs)
        return outputs.to(first.loss_dtype)

    def learn(self, index: int) -> None:
        """Take step number `index`, from the gradients."""
        self.optimiser.step(index)
        if self._averaged and (index + 1) % min(_AVERAGE_STEPS, self.recipe.n_steps) == 0:
            # At first the mean forgets faster, or it would be mostly the starting weights.
            decay = min(self.recipe.averaging, (index + 1) / (index + 10))
            update = get_ema_multi_avg_fn(decay ** min(_AVERAGE_STEPS, self.recipe.n_steps))
            update(self._averaged, list(self.tensors.values()), None)

    @contextmanager
    def visiting(self) -> Iterator[None]:
        """Bring a lone network and its optimiser to the device."""
        trainee = self.first
        try:
            with visiting(nn.ModuleList([trainee.module, trainee.judged]), self.device):
                self.optimiser.follow_parameters()
                yield
        finally:
            self.optimiser.follow_parameters()

    def _inputs(self, orders: Tensor) -> Iterator[Batch]:
        first, size = self.first, len(self.trainees)
        make = partial(first.network.inputs, dtype=first.dtype)
        if all(trainee.train.samples is first.train.samples for trainee in self.trainees):
            # One batch for all, so that a collate function pads every member's rows alike.
            batches = map(make, first.train.samples.batches(orders.flatten(1).unbind()))
            split = partial(map_tensors, lambda part: part.to_dense().unflatten(0, (size, -1)))
            return batches if size == 1 else map(split, batches)
        streams = (
            map(make, trainee.train.samples.batches(order.unbind()))
            for trainee, order in zip(self.trainees, orders.unbind(1), strict=True)
        )
        return map(partial(map_tensors, lambda *parts: torch.stack(parts).to_dense()), *streams)


def _stacked(modules: list[nn.Module]) -> dict[str, Tensor]:
    states = list(map(calling.state_of, modules))
    if len(states) == 1:
        return states[0]
    stacked = {}
    for name, part in states[0].items():
        whole = torch.stack([state[name].detach() for state in states])
        for state, view in zip(states, whole, strict=True):
            state[name].data = view
        stacked[name] = whole.requires_grad_(part.requires_grad)
    return stacked
