"""Predictions for each training row from the trees that did not draw it."""

import torch
from torch import Tensor

from torchens.core.metrics import top_class
from torchens.trees.layout import Trees
from torchens.trees.packed import sum_trees
from torchens.trees.trainer import TreeTrainer


class OutOfBag:
    def __init__(self, trainer: TreeTrainer) -> None:
        data = trainer.data
        self.table, self.target = trainer.rows, data.target
        width = data.n_classes or data.target.shape[1]
        self.sums = self.target.new_zeros(len(self.target), width, dtype=torch.float64)
        self.n_trees = self.target.new_zeros(len(self.target), dtype=torch.int32)

    def add(self, tree: Trees, counts: Tensor) -> None:
        """Take in a tree, with how often it drew each row."""
        self.sums += sum_trees(tree, self.table, self.sums.new_ones(1), skip=counts[None])
        self.n_trees += 1 - counts.sign()

    def outputs(self) -> Tensor:
        """NaN for a row that was in every bag."""
        return self.sums / self.n_trees[:, None]

    def metrics(self) -> dict[str, float]:
        """The error over the rows that have been out of a bag."""
        n_scored = self.n_trees.count_nonzero()
        if self.target.is_floating_point():
            squares = (self.outputs() - self.target).square_().nansum()
            return {"oob/rmse": float((squares / (n_scored * self.sums.shape[1])).sqrt())}
        n_wrong = ((top_class(self.sums) != self.target) & self.n_trees.bool()).count_nonzero()
        return {"oob/error": float(n_wrong.double() / n_scored)}
