"""What the stump and the decision trees share."""

from typing import Any

import torch
from torch import Tensor

from torchens.core.estimator import Estimator
from torchens.core.model import Array, like_input
from torchens.data.dataset import Dataset
from torchens.data.table import Table
from torchens.monitor.run import Run
from torchens.trees.packed import PackedTrees, true_depth
from torchens.trees.trainer import TreeTrainer


class TreeModel(Estimator):
    """One tree. Ensembles call `trainer` to fit many from rows that are prepared once."""

    trees_: PackedTrees

    def trainer(self, data: Dataset, seed: int) -> TreeTrainer:
        raise NotImplementedError

    def retune(self, trainer: Any) -> TreeTrainer:
        """The trainer of a model of this class, with this one's settings, except for binning."""
        return trainer

    def predict_leaves(self, X: Any) -> Any:
        """A number for the leaf that each row reaches."""
        return like_input(self._by_rows(X, lambda table: self.trees_.leaves(table))[:, 0], X)

    def get_n_leaves(self) -> int:
        """How many leaves the tree has."""
        self._schema()
        return int(self.trees_.trees.count_leaves().sum())

    def get_depth(self) -> int:
        """The most splits on the way to a leaf."""
        return 0 if self.get_n_leaves() == 1 else true_depth(self.trees_.trees)

    @property
    def feature_importances_(self) -> Array:
        """Each column's share of the fall in impurity."""
        self._schema()
        return self.trees_.importances(self.trees_.values.new_ones(1)).numpy(force=True)

    def suits(self, n_columns: int, n_outputs: int) -> bool:
        return self.trees_.n_members == 1

    def _fit(self, data: Dataset, run: Run, validation: Dataset | None) -> None:
        trainer = self.trainer(data, self.seed_)
        keys = torch.tensor([self.seed_], device=data.table.device)
        self.trees_ = trainer.pack([trainer.grow(data.row_weights()[None], keys)])
        run.log({"tree/leaves": self.get_n_leaves()})

    def _outputs(self, table: Table) -> Tensor:
        return self.trees_.total(table, self.trees_.values.new_ones(1), False, slice(None))
