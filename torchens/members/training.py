"""Fitting classifiers to row weights one at a time, whatever kind of estimator they are."""

from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import torch
from sklearn.base import clone
from sklearn.utils import get_tags
from sklearn.utils.validation import has_fit_parameter
from torch import Tensor, nn

from torchens.core.estimator import Estimator
from torchens.core.metrics import top_class
from torchens.data.dataset import Dataset
from torchens.data.table import Table
from torchens.learners.tree_model import TreeModel
from torchens.members.fitted import Foreign, Members, ModuleMembers, TreeMembers, rows_for_foreign
from torchens.trees.layout import Trees
from torchens.trees.packed import sum_trees


class MemberTrainer[M](Protocol):
    takes_weights: bool

    def fit(self, weights: Tensor, key: int) -> M:
        """A member for float weights, or for int32 counts of how often each row was drawn."""

    def labels(self, member: M, table: Table | None = None) -> Tensor:
        """The class code that a member gives each row of a table; by default the training rows."""

    def earlier_labels(self, earlier: Any, index: int) -> Tensor:
        """The same on the training rows, for one of the members of an earlier fit."""

    def pack(self, members: list[M], earlier: Any) -> Members:
        """The members as one module, after those of an earlier fit if there are any."""


def member_trainer(template: Any, data: Dataset, seed: int, earlier: Any) -> MemberTrainer[Any]:
    if isinstance(template, type) or not (
        hasattr(template, "fit") and hasattr(template, "predict")
    ):
        kind = "a module without them" if isinstance(template, nn.Module) else repr(template)
        raise TypeError(f"estimator must be an object with `fit` and `predict`, but it is {kind}.")
    if hasattr(template, "__sklearn_tags__") and get_tags(template).estimator_type == "regressor":
        raise TypeError(f"estimator must be a classifier, but {template!r} is a regressor.")
    if earlier is not None and isinstance(earlier, TreeMembers) != isinstance(template, TreeModel):
        raise ValueError("warm_start cannot mix our trees with another kind of estimator.")
    return (TreeTraining if isinstance(template, TreeModel) else LoopTraining)(template, data, seed)


class TreeTraining:
    """Our stumps and trees, which share one sorting or binning of the rows."""

    takes_weights = True

    def __init__(self, template: TreeModel, data: Dataset, seed: int) -> None:
        self.template, self.trainer = template, template.trainer(data, seed)

    def fit(self, weights: Tensor, key: int) -> Trees:
        return self.trainer.grow(weights[None], weights.new_full((1,), key, dtype=torch.int64))

    def labels(self, member: Trees, table: Table | None = None) -> Tensor:
        if table is None:
            return self.trainer.training_labels(member)
        return top_class(
            sum_trees(member, table, member.values.new_ones(1), maps=self.trainer.maps)
        )

    def earlier_labels(self, earlier: TreeMembers, index: int) -> Tensor:
        tree = earlier.packed.select(slice(index, index + 1))
        if tree.maps.equals(self.trainer.maps):  # The same rows, so they are read out of fold.
            return self.labels(tree.trees)
        return top_class(tree.outputs(self.trainer.data.table)[0])

    def pack(self, members: list[Trees], earlier: TreeMembers | None) -> TreeMembers:
        packed = self.trainer.pack(members, None if earlier is None else earlier.packed)
        return TreeMembers.of(packed, self.template)


class LoopTraining:
    """Any other classifier. Each member is a clone with a seed of its own."""

    def __init__(self, template: Any, data: Dataset, seed: int) -> None:
        self.template, self.data = template, data
        self.takes_weights = has_fit_parameter(template, "sample_weight")

    def fit(self, weights: Tensor, key: int) -> Estimator | Foreign:
        member, data = clone(self.template, safe=False), self.data
        if hasattr(member, "get_params"):
            seeded = [name for name in member.get_params() if name.endswith("random_state")]
            member.set_params(**dict.fromkeys(seeded, key >> 1))  # Some libraries take 31 bits.
        if not weights.is_floating_point():
            data = replace(data.take(torch.repeat_interleave(weights.long())), weights=None)
        else:  # A mean of 1 keeps the meaning of a member's penalties and least leaf weights.
            data = replace(data, weights=(weights / weights.mean()).clamp(min=1e-300))
        if isinstance(member, Estimator):
            return member.set_params(log_dir=None, verbose=False).fit_dataset(data)

        seen, codes = data.target.unique(return_inverse=True)
        if len(seen) == 1:  # Many libraries refuse a single class.
            member = _OneClass()
        extra = {} if data.weights is None else {"sample_weight": data.weights.numpy(force=True)}
        member.fit(rows_for_foreign(data.table), codes.numpy(force=True), **extra)
        return Foreign.of(member, seen, data.n_classes)

    def labels(self, member: Estimator | Foreign, table: Table | None = None) -> Tensor:
        return member.class_codes(self.data.table if table is None else table)

    def earlier_labels(self, earlier: ModuleMembers, index: int) -> Tensor:
        return self.labels(earlier.members[index])

    def pack(self, members: list[Any], earlier: ModuleMembers | None) -> ModuleMembers:
        return ModuleMembers.of(members if earlier is None else earlier.members + members)


class _OneClass:
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> None:
        """There is nothing to learn."""

    def predict(self, X: Any) -> Any:
        return np.zeros(X.shape[0] if hasattr(X, "shape") else len(X), np.int64)
