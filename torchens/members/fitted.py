"""Fitted members, as one module that answers for all of them."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NoReturn, Protocol, Self

import numpy as np
import torch
from sklearn.base import clone
from torch import Tensor

from torchens.core import threads
from torchens.core.combining import as_votes
from torchens.core.component import Component
from torchens.core.description import describe
from torchens.core.estimator import Classifier, Estimator
from torchens.core.offload import visiting
from torchens.data.narrowing import narrow_table
from torchens.data.table import CPU, Table
from torchens.learners.tree_model import TreeModel
from torchens.members.decoding import Decoding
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
    templates: list[tuple[int, TreeModel]]  # Each made the members from that index on.

    @classmethod
    def of(
        cls, packed: PackedTrees, templates: list[TreeModel], earlier: "TreeMembers | None"
    ) -> Self:
        """The new trees have one template each, or one for all."""
        members, kept = cls(), [] if earlier is None else list(earlier.templates)
        for index, template in enumerate(templates, 0 if earlier is None else earlier.size):
            if not kept or describe(kept[-1][1]) != describe(template):
                kept.append((index, clone(template)))
        members.packed, members.templates = packed, kept
        return members

    @property
    def size(self) -> int:
        return self.packed.n_members

    def total(self, table: Table, weights: Tensor, vote: bool, span: slice) -> Tensor:
        return self.packed.total(table, weights, vote, span)

    def outputs(self, table: Table) -> Tensor:
        return self.packed.outputs(table)

    def importances(self, weights: Tensor) -> Tensor:
        return self.packed.importances(weights)

    def estimator(self, index: int, owner: Estimator) -> TreeModel:
        tree: TreeModel = clone([made for first, made in self.templates if first <= index][-1])
        state: dict[str, Any] = {"schema_": owner.schema_, "target_name_": owner.target_name_}
        if isinstance(tree, Classifier):
            state |= {"classes_": owner.classes_, "n_classes_": owner.n_classes_}
        else:
            state["n_outputs_"] = self.packed.n_groups * self.packed.values.shape[1]
        tree._replace_fitted_state(
            {**state, "history_": {}, "trees_": self.packed.select(slice(index, index + 1))}
        )
        return tree.eval()


class ModuleMembers(Component):
    """Any other members: our estimators and wrapped foreign ones, each a child module."""

    offloads: bool  # Whether they wait on the CPU, wherever the model is.

    @classmethod
    def of(cls, members: Sequence[Component], offload: bool = False) -> Self:
        group = cls()
        group._replace_fitted_state({str(index): member for index, member in enumerate(members)})
        group.offloads = offload
        for member in members if offload else ():
            member.to(CPU)
        return group

    @property
    def members(self) -> list[Any]:
        return list(self._modules.values())

    @property
    def size(self) -> int:
        return len(self._modules)

    def is_differentiable(self) -> bool:
        return any(map(_is_differentiable, self.members))

    def visit(self, member: Any, device: torch.device) -> AbstractContextManager[None]:
        return visiting(member, device) if self.offloads else nullcontext()

    def ask[R](self, member: Any, method: Callable[[Table], R], table: Table) -> R:
        """Call a member's method, with the member on the table's device."""
        if table.keeps_gradients and not _is_differentiable(member):
            table = table.detached()
        with self.visit(member, table.device):
            return method(table)

    def total(self, table: Table, weights: Tensor, vote: bool, span: slice) -> Tensor:
        def share(member: Any, weight: Tensor) -> Tensor:
            if not vote:
                return weight * self.ask(member, member._outputs, table)
            return weight * as_votes(self.ask(member, member.class_codes, table), member.n_classes_)

        first, *others = zip(self.members[span], weights[span].unbind(), strict=True)
        return sum((share(*pair) for pair in others), share(*first))

    def outputs(self, table: Table) -> Tensor:
        return torch.stack([self.ask(member, member._outputs, table) for member in self.members])

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        return self if self.offloads else super()._apply(fn, recurse)

    def importances(self, weights: Tensor) -> Tensor:
        shares = np.array([member.feature_importances_ for member in self.members], np.float64)
        sums = weights @ torch.from_numpy(shares).to(weights.device)
        return sums / sums.sum().clamp(min=1e-300)

    def estimator(self, index: int, owner: Estimator) -> Any:
        member = self.members[index]
        member = member.member if isinstance(member, Narrowed) else member
        return member.model if isinstance(member, Foreign) else member


def _is_differentiable(member: Any) -> bool:
    return hasattr(member, "_is_differentiable") and member._is_differentiable()


class Narrowed(Component):
    """A member that is shown only some of the columns."""

    member: Any

    @classmethod
    def of(cls, member: Any, columns: list[int], n_columns: int) -> Self:
        narrowed = cls()
        narrowed.member, narrowed.columns, narrowed.n_columns = member, columns, n_columns
        return narrowed

    @property
    def n_classes_(self) -> int:
        return self.member.n_classes_

    @property
    def feature_importances_(self) -> Any:
        return np.bincount(self.columns, self.member.feature_importances_, self.n_columns)

    def class_codes(self, table: Table) -> Tensor:
        return self.member.class_codes(narrow_table(table, self.columns))

    def _outputs(self, table: Table) -> Tensor:
        return self.member._outputs(narrow_table(table, self.columns))

    def suits(self, n_columns: int, n_outputs: int) -> bool:
        is_inside = self.n_columns == n_columns and all(0 <= j < n_columns for j in self.columns)
        return is_inside and self.member.suits_throughout(len(self.columns), n_outputs)

    def suits_throughout(self, n_columns: int, n_outputs: int) -> bool:
        return self.suits(n_columns, n_outputs)


class Foreign(Component):
    """A fitted estimator from another library. It is shown rows of the caller's own table."""

    @classmethod
    def _setting_names(cls) -> set[str]:
        return {"model"}

    @classmethod
    def of(
        cls, model: Any, seen: Tensor | None, n_classes: int, decoding: Decoding | None = None
    ) -> Self:
        """A classifier knows the classes `seen`, coded from 0."""
        foreign = cls()
        foreign.model, foreign.seen, foreign.n_classes_ = model, seen, n_classes
        foreign.decoding = decoding
        return foreign

    @property
    def feature_importances_(self) -> Any:
        return self.model.feature_importances_

    def class_codes(self, table: Table) -> Tensor:
        return self.seen[self._ask("predict", table).long().view(-1)]

    def _outputs(self, table: Table) -> Tensor:
        if self.seen is None:
            return self._ask("predict", table).view(table.n_rows, -1)
        if not hasattr(self.model, "predict_proba"):
            return as_votes(self.class_codes(table), self.n_classes_)
        known = self._ask("predict_proba", table)
        return known.new_zeros(len(known), self.n_classes_).index_copy_(1, self.seen, known)

    def _decision(self, table: Table) -> Tensor:
        scores = self._ask("decision_function", table)
        if len(self.seen) == self.n_classes_:
            return scores
        scores = torch.stack([-scores, scores], 1) if scores.dim() == 1 else scores
        never = scores.new_full((len(scores), self.n_classes_), -torch.inf)
        return never.index_copy_(1, self.seen, scores)

    def _ask(self, method: str, table: Table) -> Tensor:
        if torch.compiler.is_exporting():
            self.refuse_export()
        with threads.released():
            answer = getattr(self.model, method)(self._rows(table))
        return torch.from_numpy(np.array(answer, np.float64, order="C")).to(table.device)

    def _rows(self, table: Table) -> Any:
        if self.decoding and self.decoding.is_needed(table):
            return self.decoding(table)
        return rows_for_foreign(table)

    def refuse_export(self) -> NoReturn:
        name = type(self.model).__name__
        raise TypeError(f"{name} is not made of tensors, so it cannot be exported.")

    def get_extra_state(self) -> NoReturn:
        describe(self.model)
        raise TypeError(f"{self.model!r} cannot be saved without pickle.")


def rows_for_foreign(table: Table) -> Any:
    rows = table.dense() if table.source is None else table.source
    return rows.numpy(force=True) if isinstance(rows, Tensor) else rows
