"""SHAP values: how much each column moved a tree model's output away from its usual one."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchens.analysis.reading import column_names
from torchens.core import combining
from torchens.core.estimator import Classifier
from torchens.core.metrics import weighted_median
from torchens.core.model import Model, like_input
from torchens.data.narrowing import narrow_table
from torchens.data.table import Table
from torchens.ensembles.adaboost import AdaBoostClassifier, AdaBoostRegressor
from torchens.ensembles.averaging import Averaging
from torchens.ensembles.base import Ensemble
from torchens.ensembles.unlabelled.embedding import ForestEmbedding
from torchens.ensembles.unlabelled.isolation import IsolationForest
from torchens.learners.tree_model import TreeModel
from torchens.members.fitted import Foreign, Narrowed, TreeMembers
from torchens.trees.shapley import Explained, explain_combined, explain_sum


@dataclass(frozen=True, eq=False)
class ShapValues:
    """`values.sum(1) + base_values` is the model's raw output. A single output has no last axis.

    `values` is (rows, columns, outputs), in the order of `feature_names`. `base_values` is
    (rows, outputs): the output if no column is known, which is the same for every row.
    """

    values: Any
    base_values: Any
    feature_names: list[str]


def shap_values(model: Any, X: Any) -> ShapValues:
    """The Shapley value of each cell of `X`, for a tree or an ensemble of trees.

    Where a column is unknown, a tree goes both ways in proportion to its training weight. What is
    explained is `decision_function` for boosted classifiers, the scores before the link for other
    boosted models, an isolation forest's mean path, and otherwise `model(x)`.
    """
    if not isinstance(model, Model):
        raise TypeError(f"shap_values needs a torchens tree model, not a {type(model).__name__}.")
    values, base = model._call(X, lambda table: _explain(model, table))
    bases = base.repeat(len(values), 1)
    return ShapValues(
        like_input(values.squeeze(2), X), like_input(bases.squeeze(1), X), column_names(model, X)
    )


def _explain(model: Any, table: Table) -> Explained:
    if isinstance(model, TreeModel | IsolationForest | ForestEmbedding):
        size = model.trees_.n_members
        return explain_sum(model.trees_, table, model.trees_.values.new_full((size,), 1 / size))
    members = model.members_ if isinstance(model, Ensemble) else None
    if not isinstance(members, TreeMembers):
        return _explain_mean(model, table)
    packed, weights = members.packed, model._member_weights()
    if isinstance(model, AdaBoostRegressor):
        return explain_combined(packed, table, lambda own: weighted_median(own, weights))
    if isinstance(model, Averaging):
        if model.voting == "median":
            return explain_combined(packed, table, combining.median)
        weights = weights / members.size
    values, base = explain_sum(packed, table, weights, model._sums_votes)
    if isinstance(model, AdaBoostClassifier) and len(base) == 2:
        return values.diff(), base.diff()
    return values, base


def _explain_mean(model: Any, table: Table) -> Explained:
    """Members that are modules of their own, whose outputs are averaged."""
    if not (isinstance(model, Averaging) and model.voting in ("soft", "mean")):
        raise _refusal(f"{type(model).__name__} is not a sum of torchens trees")
    parts = [_explain_member(member, table) for member in model.members_.members]  # type: ignore[attr-defined]
    values, bases = (torch.stack(part).mean(0) for part in zip(*parts, strict=True))
    return values, bases


def _explain_member(member: Any, table: Table) -> Explained:
    if isinstance(member, Narrowed):
        own, base = _explain_member(member.member, narrow_table(table, member.columns))
        values: Tensor = own.new_zeros(len(own), table.n_columns, own.shape[2])
        values[:, member.columns] = own
        return values, base
    is_boosted = isinstance(member, Ensemble) and not isinstance(member, Averaging)
    has_link = getattr(member, "link_", "identity") != "identity" or isinstance(member, Classifier)
    if isinstance(member, Foreign) or (
        is_boosted and (has_link or len(getattr(member, "quantiles_", ())) > 1)
    ):
        name = type(member.model if isinstance(member, Foreign) else member).__name__
        raise _refusal(f"the output of a member, {name}, is not a sum of torchens trees")
    return _explain(member, table)


def _refusal(cause: str) -> TypeError:
    return TypeError(f"There are no exact SHAP values: {cause}. Use permutation_importance.")
