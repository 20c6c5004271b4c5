"""What the grower and the stump search share: rows prepared once, for any number of trees."""

from abc import ABC, abstractmethod
from functools import cached_property
from itertools import compress

from torch import Tensor

from torchens.core.metrics import top_class
from torchens.data.dataset import Dataset
from torchens.data.table import Table
from torchens.trees.engines import engine_for
from torchens.trees.layout import Trees
from torchens.trees.levels import prepare_input
from torchens.trees.packed import PackedTrees, join, sum_trees


class TreeTrainer(ABC):
    def __init__(self, data: Dataset, seed: int) -> None:
        self.data, self.engine = data, engine_for(data.table.device)
        self.table, self.used, self.maps = prepare_input(data, seed)
        self.has_subsets = any(compress(self.table.levels, self.used.tolist()))

    @abstractmethod
    def grow(self, weights: Tensor, keys: Tensor) -> Trees:
        """One tree for each row of (trees, rows) weights, whose random draws follow its key.

        Bootstrap samples, folds and boosting weights are all such rows.
        """

    @cached_property
    def rows(self) -> Table:
        """The training rows, for trees to be walked on."""
        return self.table.for_rereading()

    def training_labels(self, tree: Trees) -> Tensor:
        """The class that one tree gives each training row, as integers or floats."""
        return top_class(sum_trees(tree, self.rows, tree.values.new_ones(1)))

    def pack(self, parts: list[Trees], earlier: PackedTrees | None = None) -> PackedTrees:
        if earlier is None:
            return PackedTrees.of(join(parts), self.maps, self.data.table.n_columns)
        return earlier.extended(join(parts), self.maps) if parts else earlier
