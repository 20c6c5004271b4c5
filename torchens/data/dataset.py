"""Features, target and weights of a fit, read once however many members use them."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchens.data import limits
from torchens.data.containers import materialize, open_source, read_from_disk, split_off, take_rows
from torchens.data.inference import infer_schema
from torchens.data.samples import Samples, is_loader, open_samples
from torchens.data.schema import SAMPLES, Schema
from torchens.data.stored import Stored
from torchens.data.table import Table
from torchens.data.targets import is_categorical, open_target, read_labels, read_values, to_numpy
from torchens.data.weights import moderated, read_weights


@dataclass(frozen=True, eq=False)
class Dataset:
    """The rows that a fit learns from. Target and weights are on the table's device."""

    table: Table
    target: Tensor  # int64 class codes (rows,), or float64 (rows, outputs).
    weights: Tensor | None  # float64, all positive.
    schema: Schema
    classes: np.ndarray | None
    kept: Tensor | None  # On the CPU: which of the caller's rows these are; None if all, in order.
    n_given: int  # How many rows the caller passed.
    target_name: str | None = None
    groups: np.ndarray | None = None  # Rows of one group are held out together.
    heaviest: float = 1.0  # Of the weights as they were given.

    @property
    def n_classes(self) -> int:
        return 0 if self.classes is None else len(self.classes)

    def to(self, device: torch.device) -> "Dataset":
        weights = None if self.weights is None else self.weights.to(device)
        table, target = self.table.to(device), self.target.to(device)
        return replace(self, table=table, target=target, weights=weights)

    def take(self, rows: Tensor) -> "Dataset":
        """The rows with these indices, which may repeat."""
        on_host, on_device = rows.to("cpu", torch.int64), rows.to(self.target.device)
        table, source = self.table.take(rows), self.table.source
        return replace(
            self,
            table=replace(
                table, source=None if source is None else take_rows(source, on_host.numpy())
            ),
            target=self.target[on_device],
            weights=None if self.weights is None else self.weights[on_device],
            groups=None if self.groups is None else self.groups[on_host.numpy()],
            kept=on_host if self.kept is None else self.kept[on_host],
        )

    def with_groups(self, groups: Any) -> "Dataset":
        """Attach a group for each row that the caller passed."""
        given = to_numpy(groups)
        if given.shape not in ((self.n_given,), (self.n_given, 1)):
            raise ValueError(f"groups has shape {given.shape}, but X has {self.n_given} rows.")
        try:
            codes = np.unique(given.ravel(), return_inverse=True)[1]
        except TypeError as error:
            raise ValueError("groups must be all text or all numbers, without gaps.") from error
        return replace(self, groups=codes if self.kept is None else codes[self.kept.numpy()])

    def row_weights(self) -> Tensor:
        if self.weights is not None:
            return self.weights
        return self.target.new_ones(len(self.target), dtype=torch.float64)

    def for_given_rows(self, values: Tensor, fill: float) -> Tensor:
        """Values for these rows, spread over all that the caller passed."""
        if self.kept is None:
            return values
        spread = values.new_full((self.n_given, *values.shape[1:]), fill)
        return spread.index_copy_(0, self.kept.to(values.device), values)


def read_dataset(
    X: Any,
    y: Any,
    sample_weight: Any = None,
    *,
    classification: bool | None,
    owner: str,
    categorical_features: Any = None,
    schema: Schema | None = None,
    classes: np.ndarray | None = None,
    unseen_labels_ok: bool = False,
) -> Dataset:
    """Check and encode the arguments of `owner.fit`, inferring `schema` and `classes` if absent.

    Rows of weight zero go first, so they leave no trace. A label outside the given `classes` is
    refused, or with `unseen_labels_ok` is coded as `len(classes)`. If `classification` is None,
    `y` is ignored and the target has no columns. `y` and `sample_weight` may name columns of `X`.
    Only a `Stored` table is left on disk.
    """
    if is_loader(X) or schema == SAMPLES:
        X = open_samples(X)
        sample_weight = X.weights if sample_weight is None else sample_weight
        if y is None and classification is not None:
            X, y = X.with_labels()
        X = X if schema == SAMPLES else X.as_matrix()
    X = X if isinstance(X, Samples | Stored) else materialize(read_from_disk(X))
    if isinstance(y, str):
        X, y = split_off(X, y, "y")
    if isinstance(sample_weight, str):
        X, sample_weight = split_off(X, sample_weight, "sample_weight")
    for check, size in zip(
        (limits.check_rows, limits.check_columns), getattr(X, "shape", ()), strict=False
    ):
        check(size)
    source = _source(X)
    n_given = len(X) if isinstance(X, Stored) else source.n_rows
    if classification is None:
        y = np.empty((n_given, 0))
    name = getattr(y, "name", None)
    if classification is not None:
        y = open_target(y, n_given, classification=classification, owner=owner)
    weights, kept = read_weights(sample_weight, n_given), None
    if weights is not None and not weights.all():
        kept = weights.nonzero()[:, 0]
        X, y, weights = take_rows(X, kept.numpy()), take_rows(y, kept.numpy()), weights[kept]
        source = _source(X)

    heaviest = 1.0 if weights is None else float(weights.max())
    if weights is not None:
        weights = moderated(weights)

    if classification:
        are_new = classes is None
        target, classes = read_labels(y, classes, unseen_ok=unseen_labels_ok)
        if are_new:
            limits.check_classes(classes, target, are_declared=is_categorical(y))
    else:
        target, classes = torch.from_numpy(y) if classification is None else read_values(y), None
    if schema is None:
        schema, table = infer_schema(source, categorical_features)
        table = replace(table, source=X)
    else:
        table = schema.encode(X, owner)
    data = Dataset(table, target, weights, schema, classes, kept, n_given)
    name = name if isinstance(name, str) and name else None
    return replace(data.to(table.device), target_name=name, heaviest=heaviest)


def _source(X: Any) -> Any:
    is_unread = isinstance(X, Samples) or (isinstance(X, Stored) and X.columns)
    return X if is_unread else open_source(X)
