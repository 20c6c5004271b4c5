"""Fitted members, as one module that answers for all of them."""

from typing import Any, NoReturn, Protocol, Self

import numpy as np
import torch
from sklearn.base import clone
from torch import Tensor

from torchens.core.component import Component
from torchens.core.description import describe
from torchens.core.estimator import Estimator
from torchens.data.table import Table
from torchens.learners.tree_model import TreeModel
from torchens.trees.packed import PackedTrees


class Members(Protocol):
    @property
    def size(self) -> int: ...

    def total(self, table: Table, weights: Tensor, vote: bool, span: slice) -> Tensor:
        """The weighted sum (rows, width) of the outputs or votes of the members in `span`."""

    def outputs(self, table: Table) -> Tensor:
        """Each member's own output, as (members, rows, width)."""

    def importances(self, weights: Tensor) -> Tensor: ...

    def estimator(self, index: int, owner: Estimator) -> Any:
        """One member as an estimator that can be used alone."""


class TreeMembers(Component):
    """Stumps or trees, packed together. A single one is made on request, as a view."""

    packed: PackedTrees
    template: TreeModel

    @classmethod
    def of(cls, packed: PackedTrees, template: TreeModel) -> Self:
        members = cls()
        members.packed, members.template = packed, clone(template)
        return members

    @property
    def size(self) -> int:
        return self.packed.trees.n_trees

    def total(self, table: Table, weights: Tensor, vote: bool, span: slice) -> Tensor:
        return self.packed.total(table, weights, vote, span)

    def outputs(self, table: Table) -> Tensor:
        return self.packed.outputs(table)

    def importances(self, weights: Tensor) -> Tensor:
        return self.packed.importances(weights)

    def estimator(self, index: int, owner: Estimator) -> TreeModel:
        tree: TreeModel = clone(self.template)
        shared = {"schema_", "classes_", "n_classes_", "n_outputs_", "target_name_"}
        state = {name: value for name, value in vars(owner).items() if name in shared}
        tree._replace_fitted_state({**state, "trees_": self.packed.select(slice(index, index + 1))})
        return tree.eval()


class ModuleMembers(Component):
    """Any other members: our estimators and wrapped foreign ones, each a child module."""

    @classmethod
    def of(cls, members: list["Estimator | Foreign"]) -> Self:
        group = cls()
        group._replace_fitted_state({str(index): member for index, member in enumerate(members)})
        return group

    @property
    def members(self) -> list[Any]:
        return list(self.children())

    @property
    def size(self) -> int:
        return len(self._modules)

    def total(self, table: Table, weights: Tensor, vote: bool, span: slice) -> Tensor:
        def share(member: Any, weight: Tensor) -> Tensor:
            if not vote:
                return weight * member._outputs(table)
            classes = torch.arange(member.n_classes_, device=weight.device)
            return weight * (member.class_codes(table)[:, None] == classes).double()

        first, *others = zip(self.members[span], weights[span].unbind(), strict=True)
        return sum((share(*pair) for pair in others), share(*first))

    def outputs(self, table: Table) -> Tensor:
        return torch.stack([member._outputs(table) for member in self.members])

    def importances(self, weights: Tensor) -> Tensor:
        models = [
            member.model if isinstance(member, Foreign) else member for member in self.members
        ]
        shares = np.array([model.feature_importances_ for model in models], np.float64)
        return weights @ torch.from_numpy(shares).to(weights.device) / weights.sum()

    def estimator(self, index: int, owner: Estimator) -> Any:
        member = self.members[index]
        return member.model if isinstance(member, Foreign) else member


class Foreign(Component):
    """A fitted classifier from another library. It is shown rows of the caller's own table."""

    @classmethod
    def _setting_names(cls) -> set[str]:
        return {"model"}

    @classmethod
    def of(cls, model: Any, seen: Tensor, n_classes: int) -> Self:
        """`model` knows the classes `seen`, coded from 0."""
        foreign = cls()
        foreign.model, foreign.seen, foreign.n_classes_ = model, seen, n_classes
        return foreign

    def class_codes(self, table: Table) -> Tensor:
        codes = np.asarray(self.model.predict(rows_for_foreign(table))).reshape(-1)
        return self.seen[torch.from_numpy(codes.astype(np.int64)).to(self.seen.device)]

    def _outputs(self, table: Table) -> Tensor:
        if not hasattr(self.model, "predict_proba"):
            return torch.nn.functional.one_hot(self.class_codes(table), self.n_classes_).double()
        known = np.array(self.model.predict_proba(rows_for_foreign(table)), np.float64)
        outputs = self.seen.new_zeros(table.n_rows, self.n_classes_, dtype=torch.float64)
        return outputs.index_copy_(1, self.seen, torch.from_numpy(known).to(self.seen.device))

    def get_extra_state(self) -> NoReturn:
        describe(self.model)
        raise TypeError(f"{self.model!r} cannot be saved without pickle.")


def rows_for_foreign(table: Table) -> Any:
    rows = table.dense() if table.source is None else table.source
    return rows.numpy(force=True) if isinstance(rows, Tensor) else rows
