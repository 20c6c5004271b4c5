"""Any estimator as the top of a stack."""

from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from torchens.core.component import Component
from torchens.core.estimator import Estimator
from torchens.data.column import Column
from torchens.data.dataset import Dataset
from torchens.data.schema import Schema
from torchens.data.table import Table
from torchens.ensembles.mixed.transforming import side_by_side
from torchens.members.folds import fit_once

_LEAST_PROBABILITY = 1e-3
_COMPARED_ROWS = 1000


class Final(Component):
    """Its features are the members' outputs, and with `passthrough` the table's columns after them.

    Of two classes, each member gives the second only.
    """

    estimator: Any
    shares: Tensor  # (members,): how far the result moves when each is given other rows' outputs

    @classmethod
    def of(
        cls, template: Any, outputs: Tensor, data: Dataset, key: int, passthrough: bool, logs: bool
    ) -> Self:
        """With `logs`, probabilities become log odds, in which a linear model is calibrated."""
        final = cls()
        final.is_binary, final.passthrough, final.logs = data.n_classes == 2, passthrough, logs
        table = final.table(outputs, data.table)
        own = data.schema.columns if passthrough else ()
        added = [Column(f"prediction {k}", "number") for k in range(table.n_columns - len(own))]
        schema = Schema((*added, *own), named=False)
        final.estimator = fit_once(template, replace(data, table=table, schema=schema), key)
        some = torch.arange(
            0, table.n_rows, 1 + table.n_rows // _COMPARED_ROWS, device=table.device
        )
        final.shares = final._reliance(outputs[:, some], data.table.take(some))
        return final

    def table(self, outputs: Tensor, table: Table) -> Table:
        if self.logs:
            logs = (outputs + _LEAST_PROBABILITY).log()
            outputs = logs - logs.mean(2, keepdim=True)
        x = side_by_side(outputs[..., 1:] if self.is_binary else outputs)
        blocks, levels = (table.blocks, table.levels) if self.passthrough else ((), ())
        own = Table((x, *blocks), (0,) * x.shape[1] + levels, x.device)
        return replace(own, keeps_gradients=table.keeps_gradients)

    def forward(self, outputs: Tensor, table: Table) -> Tensor:
        return self.estimator._outputs(self._input(outputs, table))

    def class_codes(self, outputs: Tensor, table: Table) -> Tensor:
        return self.estimator.class_codes(self._input(outputs, table))

    def decision(self, outputs: Tensor, table: Table) -> Tensor:
        return self.estimator._decision(self._input(outputs, table))

    def suits_throughout(self, n_columns: int, n_outputs: int) -> bool:
        width = len(self.shares) * (n_outputs - self.is_binary) + n_columns * self.passthrough
        return self.estimator.suits_throughout(width, n_outputs)

    def _input(self, outputs: Tensor, table: Table) -> Table:
        own = self.table(outputs, table)
        passes_gradients = (
            isinstance(self.estimator, Estimator) and self.estimator._is_differentiable()
        )
        return own if passes_gradients else own.detached()

    def _reliance(self, outputs: Tensor, table: Table) -> Tensor:
        result, moves = self(outputs, table), []
        for index, own in enumerate(outputs):
            swapped = outputs.clone()
            swapped[index] = own.roll(len(own) // 2, 0)
            moves.append((self(swapped, table) - result).abs().mean().detach() + 1e-300)
        return torch.stack(moves) / sum(moves)
