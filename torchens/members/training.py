"""Fitting members to row weights one at a time, whatever kind of estimator they are."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import torch
from sklearn import get_config
from sklearn.utils import Tags, get_tags
from sklearn.utils.validation import has_fit_parameter
from torch import Tensor

from torchens.core import threads
from torchens.core.estimator import Estimator
from torchens.data.dataset import Dataset
from torchens.data.imported import is_instance
from torchens.data.inference import chosen_columns
from torchens.data.table import Table
from torchens.learners.tree_model import TreeModel
from torchens.members.copying import set_seeds, unfitted, unlogged
from torchens.members.decoding import Decoding
from torchens.members.fitted import Foreign, Members, ModuleMembers, TreeMembers, rows_for_foreign
from torchens.monitor.splitting import reads_groups
from torchens.trees.engines import engine_for
from torchens.trees.layout import Trees
from torchens.trees.packed import answers_of, join, window
from torchens.trees.quantise import has_whole_weights, whole_weights
from torchens.trees.rules import draw


class MemberTrainer[M](Protocol):
    takes_weights: bool

    def fit(self, weights: Tensor, key: int) -> M:
        """A member for float weights, or for int32 counts of how often each row was drawn."""

    def answers(self, member: M, table: Table | None = None) -> Tensor:
        """A member's class codes, or (rows, outputs) values; by default for the training rows."""

    def earlier_answers(self, earlier: Any) -> Iterator[Tensor]:
        """The same on the training rows, for each member of an earlier fit."""

    def pack(self, members: list[M], earlier: Any) -> Members:
        """The members as one module, after those of an earlier fit if there are any."""


def check_template(template: Any, data: Dataset) -> None:
    if isinstance(template, type) or not (
        hasattr(template, "fit") and hasattr(template, "predict")
    ):
        raise TypeError(
            "estimator must be a module, or an object with `fit` and `predict`, "
            f"but it is {template!r}."
        )
    wanted, other = ("classifier", "regressor")[:: 1 if data.n_classes else -1]
    if hasattr(template, "__sklearn_tags__") and get_tags(template).estimator_type == other:
        raise TypeError(f"estimator must be a {wanted}, but {template!r} is a {other}.")
    named = template.categorical_features if isinstance(template, Estimator) else None
    chosen = chosen_columns(named, [column.name for column in data.schema.columns])
    if any(data.schema.columns[index].kind != "category" for index in chosen):
        raise ValueError("Columns are read once: give categorical_features to the ensemble too.")


def take_input_tags(tags: Tags, template: Any) -> Tags:
    """An ensemble takes what its members take."""
    if hasattr(template, "__sklearn_tags__") and not isinstance(template, type):
        member = get_tags(template).input_tags
        tags.input_tags.allow_nan, tags.input_tags.sparse = member.allow_nan, member.sparse
    return tags


def member_trainer(template: Any, data: Dataset, seed: int, earlier: Any) -> MemberTrainer[Any]:
    check_template(template, data)
    if earlier is not None and isinstance(earlier, TreeMembers) != isinstance(template, TreeModel):
        raise ValueError("warm_start cannot mix our trees with another kind of estimator.")
    if isinstance(template, TreeModel):
        return TreeTraining(template, data, seed)
    return LoopTraining(template, data)


class TreeTraining:
    """Our stumps and trees, which share one sorting or binning of the rows."""

    takes_weights = True

    def __init__(self, template: TreeModel, data: Dataset, seed: int) -> None:
        self.template, self.trainer = template, template.trainer(data, seed)

    def fit(self, weights: Tensor, key: int) -> Trees:
        return self.trainer.grow(weights[None], weights.new_full((1,), key, dtype=torch.int64))

    def answers(self, member: Trees, table: Table | None = None) -> Tensor:
        if table is None:
            return self.trainer.training_answers(member)
        return answers_of(member.to(table.device), table, self.trainer.maps)

    def earlier_answers(self, earlier: TreeMembers) -> Iterator[Tensor]:
        table, trees = self.trainer.rows_for(earlier.packed), earlier.packed.trees
        return (answers_of(window(trees, slice(i, i + 1)), table) for i in range(earlier.size))

    def pack(self, members: list[Trees], earlier: TreeMembers | None) -> TreeMembers:
        if members:  # A prediction is explained against the rows as they came, and not as boosted.
            trees = join(members).to(self.trainer.table.device)
            members = [trees._replace(leaf_weights=self.trainer.weigh_leaves(trees))]
        packed = self.trainer.pack(members, None if earlier is None else earlier.packed)
        return TreeMembers.of(packed, [self.template], earlier)


class LoopTraining:
    """Any other estimator. Each member is a clone with a seed of its own."""

    def __init__(self, template: Any, data: Dataset) -> None:
        self.template, self.data = template, data
        self.takes_weights = has_fit_parameter(template, "sample_weight")

    def fit_sample(self, weights: Tensor, key: int) -> Estimator | Foreign:
        """A member of a bag, for counts or weights that may be zero."""
        rows = weights.nonzero()[:, 0]
        weights = weights[rows]
        if weights.is_floating_point() and not (self.takes_weights and has_whole_weights(weights)):
            if (weights == weights[0]).all():
                weights = torch.ones_like(rows)
            elif self.takes_weights:
                weights = _with_mean_one(weights)
            else:
                odds, keys = whole_weights(weights, 30).cumsum(0), rows.new_full((1,), key)
                weights = engine_for(rows.device).bootstrap(keys, len(rows), len(rows), odds)[0]
        return self._fit_to(self._sample(rows, weights, key, self.takes_weights), key)

    def fit(self, weights: Tensor, key: int) -> Estimator | Foreign:
        if weights.is_floating_point():
            return self._fit_to(replace(self.data, weights=_with_mean_one(weights)), key)
        rows, is_ours = weights.nonzero()[:, 0], isinstance(self.template, Estimator)
        return self._fit_to(self._sample(rows, weights[rows], key, is_ours), key)

    def _sample(self, rows: Tensor, weights: Tensor, key: int, as_weights: bool) -> Dataset:
        """Counts are better as weights: copies of a row would cross a member's own folds."""
        is_once_each = bool((weights == 1).all())
        given = weights.double() if as_weights and not is_once_each else None
        if not (as_weights or is_once_each):
            rows = rows.repeat_interleave(weights.long())
        elif len(rows) == self.data.table.n_rows:
            return replace(self.data, weights=given)
        if getattr(self.template, "cv", None) is None:  # A splitter may go by the order.
            # Or every member would break its ties for the same rows.
            order = draw(key, torch.arange(len(rows), device=rows.device)).argsort()
            rows, given = rows[order], None if given is None else given[order]
        return replace(self.data.take(rows), weights=given)

    def _fit_to(self, data: Dataset, key: int) -> Estimator | Foreign:
        member = unfitted(self.template)
        set_seeds(member, key, keep_given=False)
        return fit_member(member, data)

    def answers(self, member: Any, table: Table | None = None) -> Tensor:
        table = self.data.table if table is None else table
        return member.class_codes(table) if self.data.n_classes else member._outputs(table)

    def earlier_answers(self, earlier: ModuleMembers) -> Iterator[Tensor]:
        return map(self.answers, earlier.members)

    def pack(self, members: list[Any], earlier: ModuleMembers | None) -> ModuleMembers:
        return ModuleMembers.of(members if earlier is None else earlier.members + members)


def fit_member(member: Any, data: Dataset) -> Estimator | Foreign:
    """Fit this very estimator, ours or a foreign one, to all of these rows."""
    if isinstance(member, Estimator):
        return member.set_params(log_dir=None, verbose=False).fit_dataset(data)

    seen, y = data.target.unique(return_inverse=True) if data.n_classes else (None, data.target)
    if seen is not None and len(seen) == 1:  # Many libraries refuse a single class.
        member = _OneClass(data.table.n_columns)
    elif seen is not None and data.classes is not None and hasattr(member, "get_params"):
        _recode_class_weights(member, data.classes.tolist(), seen.tolist())
    member = unlogged(member)
    extra = {}
    if data.weights is not None:
        weights = data.weights.numpy(force=True)
        extra[fit_keyword(member, "sample_weight") or "sample_weight"] = weights
    if data.groups is not None and (keyword := fit_keyword(member, "groups")):
        extra[keyword] = data.groups
    with threads.released():
        y = y if data.n_classes else y.squeeze(1)
        member.fit(rows_for_foreign(data.table), y.numpy(force=True), **extra)
    return Foreign.of(member, seen, data.n_classes, Decoding.of(data))


def fit_keyword(member: Any, name: str) -> str | None:
    """The keyword by which `fit` takes this argument, or hands it to a pipeline's last step."""
    is_pipeline = is_instance(member, "sklearn.pipeline", "Pipeline")
    if is_pipeline and not get_config()["enable_metadata_routing"]:
        step, last = member.steps[-1]
        keyword = fit_keyword(last, name)
        return keyword and f"{step}__{keyword}"
    # A search takes groups among any keywords, and only for a splitter that reads them.
    is_split_by = name == "groups" and reads_groups(getattr(member, "cv", None))
    is_taken = has_fit_parameter(member, name) or (
        is_split_by and has_fit_parameter(member, "params")
    )
    return name if is_taken else None


def _with_mean_one(weights: Tensor) -> Tensor:
    """That keeps the meaning of a member's penalties and least leaf weights."""
    return (weights / weights.mean()).clamp(min=1e-300)


def _recode_class_weights(member: Any, classes: list[Any], seen: list[int]) -> None:
    """A foreign member is given codes, but its `class_weight` names the caller's labels."""
    for name, weights in member.get_params().items():
        is_by_label = isinstance(weights, dict) and all(label in classes for label in weights)
        if name.endswith("class_weight") and is_by_label:
            coded = {code: weights.get(classes[k], 1) for code, k in enumerate(seen)}
            member.set_params(**{name: coded})


class _OneClass:
    def __init__(self, n_columns: int) -> None:
        self.feature_importances_ = np.zeros(n_columns)

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> None:
        """There is nothing to learn."""

    def predict(self, X: Any) -> Any:
        return np.zeros(X.shape[0] if hasattr(X, "shape") else len(X), np.int64)
