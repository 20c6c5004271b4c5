"""A trained network with all that it needs to predict: its features, and its head."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from torchens.core import threads
from torchens.core.component import Component
from torchens.core.supplied import Supplied
from torchens.data.batches import Batch, count_rows, placed
from torchens.data.randomness import seeded, torch_states
from torchens.data.samples import Samples
from torchens.data.table import Table
from torchens.nets import calling
from torchens.nets.endings import Ending
from torchens.nets.features import Features, holds_whole_numbers
from torchens.nets.head import Head

_TABLE_ROWS = 1024
_PREFIT_ROWS = 64
_LARGE_WORK = 1 << 24  # Weights times rows, from which threads gain more than they cost.
_CONVOLUTIONS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)


class Network(Component):
    name: str
    n_inputs: int | None  # Of a tuple batch. None until a fit has seen one.
    batch_rows: int
    reads_ids: bool
    was_trained: bool  # Whether it started from the weights that it was given.
    draws: bool | None  # Whether it uses random numbers even to predict. None until it is called.
    columns: list[int] | None  # Which of the module's outputs is each class's.

    @classmethod
    def of(cls, name: str, body: nn.Module, features: Features, head: Head, transform: Any) -> Self:
        network = cls()
        network.head, network.features, network.body, network.name = head, features, body, name
        network.transform = None if transform is None else Supplied.of(transform)
        network.n_inputs, network.batch_rows, network.columns = None, _PREFIT_ROWS, None
        network.reads_ids, network.was_trained = calling.has_embedding(body), False
        network.draws = None
        return network

    @property
    def module(self) -> nn.Module:
        return self.body.part if isinstance(self.body, Supplied) else self.body

    @property
    def is_ours(self) -> bool:
        """Ours draws no random numbers, so it needs no turn at the global generators."""
        return not isinstance(self.body, Supplied)

    def is_large(self, n_rows: int) -> bool:
        """Whether a batch is worth several threads, at the price of sums in another order."""
        size = sum(part.numel() for part in self.module.parameters())
        return size * n_rows >= _LARGE_WORK or self.has_convolutions()

    def has_convolutions(self) -> bool:
        return any(isinstance(layer, _CONVOLUTIONS) for layer in self.module.modules())

    def count_inputs(self, batch: Batch, ends_with_labels: bool = False) -> int:
        first = self.module if self.transform is None else self.transform.part
        return self.n_inputs or calling.count_inputs(first, batch, ends_with_labels)

    def inputs(self, batch: Batch, dtype: torch.dtype) -> Batch:
        """What the module is called with."""
        device = self.head.gain.device
        batch = calling.without_labels(batch, self.count_inputs(batch))
        if self.transform is not None:
            transform = self.transform.part
            batch = placed(batch, device, dtype if isinstance(transform, nn.Module) else None)
            with calling.blaming(f"The transform of {self.name}", batch):
                batch = calling.call(transform, batch)
            batch = torch.from_numpy(batch) if isinstance(batch, np.ndarray) else batch
        if isinstance(batch, Tensor) and batch.dim() == 2 and not self.reads_ids:
            return batch.to(device, dtype)
        return placed(batch, device, dtype)

    def answer(self, inputs: Batch, module: nn.Module, wrapper: Any = None) -> Tensor:
        """Raw outputs (rows, width) of its module or a twin, perhaps through a wrapper."""
        if self.draws is None and not torch.compiler.is_compiling():
            output = self.examine(inputs, module)[0]
        else:
            output = self._call(inputs, module, wrapper)
        output = self.head.shaped(output, count_rows(inputs), self.name)
        return output if self.columns is None else output[:, self.columns]

    def examine(self, inputs: Batch, module: nn.Module) -> tuple[Any, str]:
        """A first call's output, and the name of any function that bounds it."""
        device = self.head.gain.device
        with ExitStack() as stack:
            if not self.is_ours:
                stack.enter_context(seeded(0, device))
            before = torch_states(device)
            with Ending() as watch:
                output = self._call(inputs, module)
            draws = not (self.is_ours or all(map(torch.equal, before, torch_states(device))))
        ending = watch.of(output)
        if self.head.n_classes and ending in ("softmax", "sigmoid"):  # Nothing else would show it.
            raise ValueError(
                f"{self.name} returns probabilities, but it must return logits. Drop its last "
                f"{ending}, and with it any loss that needs one."
            )
        self.draws = draws
        return output, ending

    def _call(self, inputs: Batch, module: nn.Module, wrapper: Any = None) -> Any:
        with calling.blaming(self.name, inputs):
            return calling.first_tensor(calling.call(module, inputs, wrapper))

    def raw(self, table: Table) -> Tensor:
        module, dtype = self.module, calling.precision_of(self.module)

        def answer(batch: Batch) -> Tensor:
            return self.answer(self.inputs(batch, dtype), module)

        is_ids = self.reads_ids and self.features.kind == "raw" and holds_whole_numbers(table)

        def answer_rows(_: slice, x: Tensor) -> Tensor:
            if self.is_ours:
                return answer(self.features.in_precision(x, dtype))
            return answer(x.long() if is_ids else self.features(x))

        with ExitStack() as stack:
            if not torch.compiler.is_compiling():
                self._make_ready(stack, table)
            if self.features.stay_sparse(table):
                return self.read(self.features.samples(table, dtype), module)
            if table.n_columns:
                step = self.batch_rows if self.reads_ids else max(self.batch_rows, _TABLE_ROWS)
                return table.map_rows(answer_rows, step * table.n_columns)
            if table.keeps_gradients:
                return answer(table.source.store.whole)
            return self.read(table.source, module)

    def read(self, samples: Samples, module: nn.Module) -> Tensor:
        """Raw outputs for samples that are its features already."""
        dtype, is_table = calling.precision_of(module), self.features.width and not self.reads_ids
        step = samples.batch_size or max(self.batch_rows, _TABLE_ROWS if is_table else 0)
        batches: Iterable[Batch] = samples.in_order(step)
        return torch.cat([self.answer(self.inputs(batch, dtype), module) for batch in batches])

    def _make_ready(self, stack: ExitStack, table: Table) -> None:
        if not table.keeps_gradients:
            stack.enter_context(torch.no_grad())
            for part in self, self.module:  # The module's owner may have switched it.
                stack.enter_context(calling.evaluating(part))
        is_augmented = not (table.n_columns or table.source.is_in_memory)
        if is_augmented or (self.draws and not table.keeps_gradients):  # So that it is repeatable.
            stack.enter_context(seeded(0, self.head.gain.device))
        if table.n_rows > 1 and self.is_large(min(table.n_rows, _TABLE_ROWS)):
            stack.enter_context(threads.released())
