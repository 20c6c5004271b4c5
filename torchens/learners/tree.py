"""Decision trees on binned columns."""

import math
from dataclasses import KW_ONLY, dataclass

from torchens import ranks
from torchens.core import settings
from torchens.core.estimator import Classifier, Regressor
from torchens.data.dataset import Dataset
from torchens.learners.tree_model import TreeModel
from torchens.trees import rules
from torchens.trees.grower import Grower, Limits
from torchens.trees.layout import GAP_BIN, SplitRule
from torchens.trees.shared_grower import SharedGrower

_CLASS_CRITERIA = {
    "gini": rules.GINI,
    "entropy": rules.ENTROPY,
    "log_loss": rules.ENTROPY,
    "error": rules.ERROR,
}
_VALUE_CRITERIA = {"squared_error": rules.SQUARED_ERROR}


@dataclass(eq=False, repr=False)
class TreeSettings:
    """
    Parameters
    ----------
    criterion : "gini", "entropy" or "error"; for regression, "squared_error"
        The impurity that splits lower. "log_loss" is another name for "entropy".
    max_depth : int, optional
        By default a tree grows until its leaves are pure.
    max_leaf_nodes : int, optional
        Grow best first, to this many leaves.
    min_samples_split, min_samples_leaf : int, or a share of the rows
        The fewest distinct rows in a node that is split, and in a leaf.
    min_weight_fraction_leaf : float
        The least share of a tree's weight in a leaf.
    max_features : int, share, "sqrt", "log2" or None for all
        How many features each split chooses among. Those constant in the node do not count.
    max_bins : int, from 2 to 255
        A column with more distinct values is cut into this many bins of about equal weight.
    oblique : bool
        Also split on random mixes of a few ordered columns.
    """

    _: KW_ONLY
    criterion: str = "gini"
    max_depth: int | None = None
    max_leaf_nodes: int | None = None
    min_samples_split: int | float = 2
    min_samples_leaf: int | float = 1
    min_weight_fraction_leaf: float = 0.0
    max_features: int | float | str | None = None
    max_bins: int = GAP_BIN
    oblique: bool = False


@dataclass(eq=False, repr=False, kw_only=True)
class _DecisionTree(TreeSettings, TreeModel):
    """
    Parameters
    ----------
    splitter : "best" or "random"
        "random" tries one random threshold in each drawn feature.
    """

    splitter: str = "best"

    def trainer(self, data: Dataset, seed: int) -> Grower:
        return (SharedGrower if ranks.shares_rows() else Grower)(
            data, seed, self._limits(data), *self._binning()
        )

    def retune(self, trainer: Grower) -> Grower:
        return trainer.retuned(self._limits(trainer.data))

    def check_settings(self, data: Dataset) -> None:
        self._limits(data)
        self._binning()

    def _fits_stored(self) -> bool:
        return True

    def _binning(self) -> tuple[int, bool]:
        return settings.whole("max_bins", self.max_bins, 2, GAP_BIN), settings.flag(
            "oblique", self.oblique
        )

    def _limits(self, data: Dataset) -> Limits:
        criteria, n_rows = (
            _CLASS_CRITERIA if data.n_classes else _VALUE_CRITERIA,
            ranks.total(data.table.n_rows),
        )
        rule = SplitRule(
            criteria[settings.choice("criterion", self.criterion, criteria)],
            data.n_classes,
            features_per_split(self.max_features, data.table.n_columns),
            settings.count_or_share(
                "min_samples_split", self.min_samples_split, n_rows, 2, up=True
            ),
            settings.count_or_share("min_samples_leaf", self.min_samples_leaf, n_rows, up=True),
            settings.choice("splitter", self.splitter, ("best", "random")) == "random",
        )
        depth = None if self.max_depth is None else settings.whole("max_depth", self.max_depth, 1)
        leaves = (
            0
            if self.max_leaf_nodes is None
            else settings.whole("max_leaf_nodes", self.max_leaf_nodes, 2)
        )
        share = settings.number("min_weight_fraction_leaf", self.min_weight_fraction_leaf, 0, 0.5)
        return Limits(rule, depth, leaves, share)


def features_per_split(max_features: object, n_columns: int) -> int:
    if max_features is None:
        return n_columns
    if isinstance(max_features, str):
        named = {"sqrt": math.isqrt(n_columns), "log2": max(1, n_columns.bit_length() - 1)}
        return named[settings.choice("max_features", max_features, named)]
    count = settings.count_or_share("max_features", max_features, n_columns)
    if count > n_columns:
        settings.refuse("max_features", count, f"at most the number of columns, {n_columns}")
    return count


@dataclass(eq=False, repr=False)
class DecisionTreeClassifier(Classifier, _DecisionTree):
    """A classification tree that splits categories natively and learns a side for gaps."""


@dataclass(eq=False, repr=False, kw_only=True)
class DecisionTreeRegressor(Regressor, _DecisionTree):
    """A regression tree, for one output or several, with native categories and gaps."""

    criterion: str = "squared_error"
