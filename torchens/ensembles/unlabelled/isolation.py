"""Isolation forest (Liu, Ting and Zhou): an anomaly is a row that few random cuts set apart."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import torch
from sklearn.base import OutlierMixin, clone
from torch import Tensor

from torchens.core import settings
from torchens.core.model import like_input
from torchens.core.unlabelled import Unlabelled
from torchens.data.dataset import Dataset
from torchens.data.table import Table
from torchens.ensembles.base import MemberList
from torchens.ensembles.unlabelled.random_trees import mean_output, random_trees
from torchens.learners.tree import features_per_split
from torchens.monitor.run import Run
from torchens.trees.packed import PackedTrees
from torchens.trees.rules import log

_USUAL_SAMPLES = 256


@dataclass(eq=False, repr=False)
class IsolationForest(OutlierMixin, Unlabelled):  # type: ignore[misc]
    """Finds anomalies: the rows that few random cuts set apart from the rest.

    Parameters
    ----------
    n_estimators : int
        How many trees.
    max_samples : "auto", int, or a share of the rows
        The rows for each tree, and at most all of them. "auto" is 256.
    contamination : "auto", or a share up to 0.5
        The share of the training rows to call anomalies. "auto" draws the line at a score of -0.5.
    max_features : int, or a share of the columns
        The columns for each tree.
    bootstrap : bool
        Draw a tree's rows with replacement. Either way, a row's weight is its chance to be drawn.
    warm_start : bool
        Keep the trees so far and add to them, on the same rows or new ones.

    Attributes
    ----------
    offset_ : float
        The score below which a row is an anomaly.
    """

    n_estimators: int = 100
    _: KW_ONLY
    max_samples: int | float | str = "auto"
    contamination: float | str = "auto"
    max_features: int | float = 1.0
    bootstrap: bool = False
    warm_start: bool = False

    @property
    def estimators_(self) -> Sequence["IsolationForest"]:
        """Each tree as a forest of one, with this `offset_`. They are views, made on request."""
        self._schema()
        return MemberList(self, self.trees_.trees.n_trees)

    def score_samples(self, X: Any) -> Any:
        """From -1 for the most abnormal rows towards 0 for the most ordinary, as `model(x)` is."""
        return like_input(self._by_rows(X, self._outputs), X)

    def decision_function(self, X: Any) -> Any:
        """The score less `offset_`, so that anomalies are negative."""
        return self.score_samples(X) - self.offset_

    def predict(self, X: Any) -> Any:
        """-1 for an anomaly, and 1 for any other row."""
        return like_input(torch.where(self._by_rows(X, self._outputs) < self.offset_, -1, 1), X)

    def suits(self, n_columns: int, n_outputs: int) -> bool:
        return isinstance(self.offset_, float)

    def _estimator_at(self, index: int) -> "IsolationForest":
        tree = clone(self).set_params(n_estimators=1)
        own = {"history_": {}, "trees_": self.trees_.select(slice(index, index + 1))}
        tree._replace_fitted_state(self._fitted_state() | own)
        return tree.eval()

    def _fit(self, data: Dataset, run: Run, validation: Dataset | None) -> None:
        earlier: PackedTrees | None = getattr(self, "trees_", None)
        present = 0 if earlier is None else earlier.trees.n_trees
        places = range(present, settings.n_estimators(self.n_estimators, max(1, present)))
        n_samples, contamination = self._n_samples(data.table.n_rows), self._contamination()
        n_features = features_per_split(self.max_features, data.table.n_columns)
        bootstrap = settings.flag("bootstrap", self.bootstrap)

        if places:
            trees, maps = random_trees(
                data,
                self.seed_,
                places,
                n_samples=n_samples,
                n_features=n_features,
                max_depth=max(1, (n_samples - 1).bit_length()),
                bootstrap=bootstrap,
            )
            trees = trees._replace(values=_path_lengths(trees.values, n_samples))
            self.trees_: PackedTrees = (
                PackedTrees.of(trees, maps, data.table.n_columns)
                if earlier is None
                else earlier.extended(trees, maps)
            )
            self.max_samples_ = n_samples
            for n_leaves in trees.count_leaves().tolist():
                run.log({"tree/leaves": n_leaves})
        self.offset_ = -0.5 if contamination is None else self._quantile(data, contamination)

    def _n_samples(self, n_rows: int) -> int:
        if isinstance(self.max_samples, str):
            settings.choice("max_samples", self.max_samples, ["auto"])
            return min(n_rows, _USUAL_SAMPLES)
        return min(n_rows, settings.count_or_share("max_samples", self.max_samples, n_rows))

    def _contamination(self) -> float | None:
        if isinstance(self.contamination, str):
            settings.choice("contamination", self.contamination, ["auto"])
            return None
        return settings.number("contamination", self.contamination, 0, 0.5, above=True)

    def _quantile(self, data: Dataset, share: float) -> float:
        scores = self._outputs(data.table).numpy(force=True)
        if data.weights is None or bool((data.weights == data.weights[0]).all()):
            return float(np.quantile(scores, share))
        weights = data.weights.numpy(force=True)
        return float(np.quantile(scores, share, weights=weights, method="inverted_cdf"))

    def _outputs(self, table: Table) -> Tensor:
        return -torch.exp2(-mean_output(self.trees_, table)[:, 0])

    def _width(self) -> int:
        return 1

    def _resumes(self) -> bool:
        return settings.flag("warm_start", self.warm_start) and self.__sklearn_is_fitted__()


def _path_lengths(leaves: Tensor, n_samples: int) -> Tensor:
    """From leaves' depths and sizes, their paths as multiples of the usual one, (leaves, 1)."""
    depths, sizes = leaves[:, :1], leaves[:, 1:]
    if n_samples == 1:
        return torch.ones_like(depths)
    return (depths + _usual_path(sizes)) / _usual_path(sizes.new_full((1,), n_samples))


def _usual_path(sizes: Tensor) -> Tensor:
    """The mean depth of a leaf in a random tree that is grown in full on so many rows."""
    others = (sizes - 1).clamp(min=0)
    harmonic = log(others.clamp(min=1)) + np.euler_gamma
    return torch.where(sizes > 2, 2 * harmonic - 2 * others / sizes, others)
