"""Which networks train as one batch. It goes by size and not by a timing, so it is repeatable."""

import warnings
from collections import defaultdict
from collections.abc import Hashable

import torch
from torch import nn

from torchens.data.batches import map_tensors
from torchens.data.randomness import seeded
from torchens.data.table import CPU
from torchens.nets import calling
from torchens.nets.batching import BatchedCall
from torchens.nets.losses import OwnLoss
from torchens.nets.stack import Stack
from torchens.nets.trainee import Trainee

# Weights times rows in one member's batch. Beyond it the arithmetic outweighs Python's overhead.
_MOST_WORK = {"cpu": 1 << 23, "cuda": 1 << 29}
_NOT_SETTINGS = {
    "training",
    "_parameters",
    "_buffers",
    "_modules",
    "_flat_weights",
    "_flat_weight_refs",
}


def form_stacks(trainees: list[Trainee], batched: bool | None) -> list[Stack]:
    """`batched` is None to choose by size."""
    groups: dict[Hashable, list[Trainee]] = defaultdict(list)
    for trainee in trainees:
        is_wanted = len(trainees) > 1 and (_gains(trainee) if batched is None else batched)
        groups[_likeness(trainee) if is_wanted else trainee].append(trainee)
    stacks = []
    for group in groups.values():
        obstacle = _obstacle(group[0]) if len(group) > 1 else None
        if obstacle and batched:
            raise ValueError(f"batched=True cannot work for {group[0].name}: {obstacle}")
        stacks += [Stack([trainee]) for trainee in group] if obstacle else [Stack(group)]
    return stacks


def _gains(trainee: Trainee) -> bool:
    size, device = (
        sum(part.numel() for part in trainee.module.parameters()),
        trainee.train.goal.device,
    )
    is_small = size * trainee.recipe.batch_rows <= _MOST_WORK.get(device.type, 0)
    # Token ids cost their length again, and convolutions their area.
    reads_sequences = trainee.network.reads_ids and device == CPU
    return is_small and not (reads_sequences or trainee.network.has_convolutions())


def _likeness(trainee: Trainee) -> tuple[object, ...]:
    """A stack runs its first member's code, so even plain attributes must agree."""

    def attributes(layer: nn.Module) -> str:
        own = {k: v for k, v in vars(layer).items() if k not in _NOT_SETTINGS}
        own |= {k: [*v.values()] for k, v in own.items() if k.endswith("_hooks")}
        return repr({k: id(v) if isinstance(v, torch.Tensor) else v for k, v in own.items()})

    layers = tuple((type(layer), attributes(layer)) for layer in trainee.module.modules())
    state, train, loss = calling.state_of(trainee.module), trainee.train, trainee.loss
    shapes = tuple((k, v.shape, v.dtype, v.requires_grad) for k, v in state.items())
    transform = trainee.network.transform
    reading = train.samples.is_in_memory or id(train.samples), transform and id(transform.part)
    judging = loss.likeness() if isinstance(loss, OwnLoss) else loss, train.weights is None
    return layers, shapes, trainee.recipe, reading, judging


def _obstacle(trainee: Trainee) -> str | None:
    """Why its kind cannot be batched, found by trying on copies of its weights."""
    if not trainee.recipe.can_be_shared():
        return "its optimiser or scheduler would mix the members."
    if any(isinstance(layer, nn.RNNBase | nn.RNNCellBase) for layer in trainee.module.modules()):
        return "torch.func cannot batch recurrent layers."
    twice = {
        name: torch.stack([part.detach()] * 2).requires_grad_(part.requires_grad)
        for name, part in calling.state_of(trainee.module).items()
    }
    try:
        with seeded(0, trainee.train.goal.device), warnings.catch_warnings():
            warnings.filterwarnings("error", "There is a performance drop")
            batch = next(trainee.train.samples.batches([trainee.order(0)[0]]))
            inputs = trainee.network.inputs(batch, trainee.dtype)
            trainee.start_epoch()
            both = map_tensors(lambda part: torch.stack([part, part]).to_dense(), inputs)
            BatchedCall(trainee.network, twice)(both).sum().backward()
    except Exception as error:
        return str(error).partition("\n")[0]
    return None
