"""Members that were trained elsewhere, on columns and classes of their own."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from torchens.core import threads
from torchens.core.combining import as_votes
from torchens.core.component import Component, are_below
from torchens.core.estimator import Estimator
from torchens.core.metrics import top_class
from torchens.core.model import Array
from torchens.data.containers import take_columns
from torchens.data.frames import library_of
from torchens.data.imported import is_instance
from torchens.data.samples import Samples
from torchens.data.schema import Schema
from torchens.data.table import Table
from torchens.data.values import family, plain, sort_key
from torchens.learners.neural import NeuralClassifier
from torchens.members.fitted import Foreign
from torchens.members.recoding import Recoding
from torchens.members.wrapping import as_estimator


def as_trained(member: Any, is_classifier: bool, classes: Array | None) -> Any:
    """A plain module that does not tell how many outputs it has is taken to have `classes`."""
    try:
        return as_estimator(member, is_classifier, prefit=True)
    except ValueError as error:
        if not is_classifier or hasattr(member, "classes_"):
            raise
        if classes is None:
            raise ValueError(
                "It does not say how many classes it has. Give it a `classes_`, or call `fit`."
            ) from error
        return NeuralClassifier(member, prefit=True, classes=classes)


def is_frozen(member: Any) -> bool:
    """Whether it asks never to be trained, even among members that are."""
    return is_instance(member, "sklearn.frozen", "FrozenEstimator") or (
        hasattr(member, "module") and getattr(member, "prefit", False) is True
    )


def labels_of(member: Any) -> Array | None:
    """None for a network that names no classes: its outputs are the ensemble's, in order."""
    if is_frozen(member) and getattr(member, "classes", ()) is None:
        return None
    classes = getattr(member, "classes_", None)
    if isinstance(classes, Tensor):
        return classes.numpy(force=True)
    return None if classes is None else np.asarray(classes)


def joined_labels(each: list[Array]) -> Array:
    """All of the members' classes, sorted."""
    by_value = {plain(label, "classes_"): label for labels in each for label in labels}
    if len(families := set(map(family, by_value))) > 1:
        raise ValueError(f"The members' classes mix {' and '.join(sorted(families))}.")
    ordered = [by_value[value] for value in sorted(by_value, key=sort_key)]
    return np.array(ordered, np.result_type(*(labels.dtype for labels in each)))


class Adopted(Component):
    """Shows a trained member the columns that it knows, and matches its classes by label."""

    member: Any
    recoding: Recoding | None
    places: Tensor | None  # Where each of its classes is among the ensemble's; if not, past them.

    @classmethod
    def of(cls, member: Any, schema: Schema, classes: Array | None) -> Self:
        self, is_ours = cls(), isinstance(member, Estimator)
        self.n_classes_ = 0 if classes is None else len(classes)
        self.has_same_columns = is_ours and member._schema() == schema
        is_recoded = is_ours and not self.has_same_columns
        self.recoding = Recoding.between(schema, member._schema()) if is_recoded else None
        self.member = member.eval() if is_ours else _Labelled.around(member, classes is not None)
        self.places = None if classes is None else _places(labels_of(member), classes)
        return self

    @property
    def feature_importances_(self) -> Any:
        if not (self.has_same_columns or isinstance(self.member, Foreign)):
            raise AttributeError("Prefit members with other columns have no importances in common.")
        return self.member.feature_importances_

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def class_codes(self, table: Table) -> Tensor:
        assert self.places is not None
        own = self._own(table)
        if isinstance(own, Table) and self.n_classes_ not in self.places:
            return self.places[self.member.class_codes(own)]
        return top_class(self._outputs(table))

    def _outputs(self, table: Table) -> Tensor:
        own = self._own(table)
        outputs = self.member._outputs(own) if isinstance(own, Table) else self.member(own)
        if self.places is None:
            return outputs.reshape(outputs.shape[0], -1)
        if outputs.shape[1] != len(self.places):
            raise ValueError(
                f"It gives {outputs.shape[1]} probabilities for {len(self.places)} classes. "
                "Give it a `classes_` that names its outputs."
            )
        spread = outputs.new_zeros(outputs.shape[0], self.n_classes_ + 1)
        spread = spread.index_add(1, self.places, outputs)
        return spread[:, :-1] + spread[:, -1:] / self.n_classes_

    def _is_differentiable(self) -> bool:
        return isinstance(self.member, Estimator) and self.member._is_differentiable()

    def _own(self, table: Table) -> Any:
        """A table in the member's own terms, or else the input to call it on as a layer."""
        rows = table.source
        if self.has_same_columns:
            return table
        if self.recoding is not None and (self.recoding.is_lossless or rows is None):
            return self.recoding(table)
        if isinstance(self.member, Foreign):
            return replace(table, source=rows.as_matrix()) if isinstance(rows, Samples) else table
        if table.keeps_gradients:
            return table.dense() if rows is None else next(rows.in_order(rows.n_rows))
        return self.member._table(table.dense() if rows is None else rows)

    def suits_throughout(self, n_columns: int, n_outputs: int) -> bool:
        self.member.check_loaded()
        is_inside = self.places is None or (
            self.n_classes_ == n_outputs
            and are_below(self.places, n_outputs + 1)
            and len(self.places) == len(self.member.classes_)
        )
        if self.recoding is not None:
            return is_inside and self.recoding.suits(n_columns, self.member.n_features_in_)
        return is_inside and (not self.has_same_columns or self.member.n_features_in_ == n_columns)


class _Labelled(Foreign):
    """A foreign model that answers with its own labels, and not with codes."""

    @classmethod
    def around(cls, model: Any, is_classifier: bool) -> Self:
        labels = labels_of(model)
        if is_classifier and labels is None:
            raise ValueError("It has no `classes_`. Fit it first, or do not ask for prefit.")
        size = len(labels) if is_classifier and labels is not None else 0
        return cls.of(model, torch.arange(size) if size else None, size)

    def class_codes(self, table: Table) -> Tensor:
        with threads.released():
            answers = np.ravel(self.model.predict(self._rows(table)))
        labels = np.asarray(self.model.classes_)
        return torch.from_numpy((answers[:, None] == labels).argmax(1)).to(table.device)

    def _rows(self, table: Table) -> Any:
        return _columns_known_to(self.model, super()._rows(table))


class Decided(Foreign):
    """A foreign classifier without probabilities, whose scores tell a stack more than its votes."""

    @classmethod
    def if_useful(cls, member: Any, insists: bool = False) -> Any:
        """If the caller `insists`, also for one that has probabilities."""
        model = member.model if isinstance(member, Foreign) and member.seen is not None else None
        is_by_pairs = getattr(model, "decision_function_shape", None) == "ovo"
        has_better = hasattr(model, "predict_proba") and not insists
        if is_by_pairs or has_better or not hasattr(model, "decision_function"):
            return member
        return cls.of(model, member.seen, member.n_classes_, member.decoding)

    def class_codes(self, table: Table) -> Tensor:
        return top_class(self._outputs(table))

    def _outputs(self, table: Table) -> Tensor:
        scores = self._ask("decision_function", table).view(table.n_rows, -1)
        if scores.shape[1] == 1:
            scores = torch.cat([torch.zeros_like(scores), scores], 1)
        return scores.softmax(1) @ as_votes(self.seen, self.n_classes_)


def _columns_known_to(model: Any, rows: Any) -> Any:
    """Those of a frame that it names, in its order. LightGBM would take them by position."""
    names = getattr(model, "feature_names_in_", getattr(model, "feature_names_", None))
    if names is None or not (library := library_of(rows)):
        return rows
    given = {label: place for place, label in enumerate(library(rows).labels())}
    # LightGBM writes underscores for spaces.
    place_of = {k.replace(" ", "_"): j for k, j in given.items() if isinstance(k, str)} | given
    places = [place_of.get(name, -1) for name in names]
    return rows if -1 in places or places == [*range(len(given))] else take_columns(rows, places)


def _places(own: Array | None, classes: Array) -> Tensor:
    if own is None:
        return torch.arange(len(classes))
    code_of = {plain(label, "classes_"): code for code, label in enumerate(classes)}
    places = [code_of.get(plain(label, "classes_"), len(classes)) for label in own]
    if min(places) == len(classes):
        raise ValueError(
            f"Its classes {own.tolist()} are none of the target's, {classes.tolist()}."
        )
    return torch.tensor(places)
