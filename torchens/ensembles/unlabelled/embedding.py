"""A map of the rows, drawn from a forest's proximities, and clusters on that map."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import sklearn
import torch
from sklearn.base import ClassNamePrefixFeaturesOutMixin, ClusterMixin
from torch import Tensor

from torchens.core import settings
from torchens.core.model import Array, like_input
from torchens.core.unlabelled import Transformer, Unlabelled
from torchens.data.dataset import Dataset
from torchens.data.table import CPU, Table
from torchens.ensembles.proximity import membership
from torchens.ensembles.unlabelled.random_trees import mean_output, random_trees, sample_rows
from torchens.ensembles.unlabelled.scaling import leaf_coordinates
from torchens.monitor.run import Run
from torchens.trees.engines.tensor.walk import leaf_outputs
from torchens.trees.packed import PackedTrees

_TREE_SAMPLES = 256


@dataclass(eq=False, repr=False, kw_only=True)
class _Map(Unlabelled):
    """
    Parameters
    ----------
    n_estimators : int
        How many random trees the map is drawn from.
    max_depth : int
        Deeper trees follow finer detail.
    max_samples : int, or a share of the rows
        The most rows that the map is drawn from. Others are placed on it as new rows are.
    """

    n_estimators: int = 300
    max_depth: int = 5
    max_samples: int | float = 10_000

    def _fit_map(self, data: Dataset, run: Run, n_components: int) -> Dataset:
        """Grow random trees whose leaves hold coordinates. Returns the rows that they are from."""
        places = range(settings.n_estimators(self.n_estimators))
        max_depth, n_rows = settings.whole("max_depth", self.max_depth, 1), data.table.n_rows
        if (most := settings.count_or_share("max_samples", self.max_samples, n_rows)) < n_rows:
            key = torch.tensor([self.seed_], device=data.table.device)
            data, n_rows = replace(data.take(sample_rows(data, key, most)[0]), weights=None), most

        n_columns, n_samples = data.table.n_columns, min(n_rows, _TREE_SAMPLES)
        trees, maps = random_trees(
            data, self.seed_, places, n_samples=n_samples, n_features=n_columns, max_depth=max_depth
        )
        numbers = torch.arange(len(trees.values), device=data.table.device)[:, None]
        exits = PackedTrees.of(trees, maps, n_columns).leaves(data.table).T
        leaves = leaf_outputs(trees._replace(values=numbers), exits)[..., 0].T.numpy(force=True)
        members, weights = membership(leaves, len(numbers), np.float64), data.row_weights().to(CPU)
        values = leaf_coordinates(members, weights, n_components, self.seed_).to(numbers.device)
        self.trees_ = PackedTrees.of(trees._replace(values=values.contiguous()), maps, n_columns)
        for n_leaves in trees.count_leaves().tolist():
            run.log({"tree/leaves": n_leaves})
        return data


@dataclass(eq=False, repr=False)
class ForestEmbedding(ClassNamePrefixFeaturesOutMixin, Transformer, _Map):  # type: ignore[misc]
    """Gives each row `n_components` coordinates, so that rows that often share a leaf lie close.

    Parameters
    ----------
    n_components : int
        How many coordinates.
    """

    n_components: int = 2

    def transform(self, X: Any) -> Any:
        """The coordinates of these rows, which `fit` need not have seen. Tensors give tensors."""
        return like_input(self._by_rows(X, self._outputs), X)

    def _fit(self, data: Dataset, run: Run, validation: Dataset | None) -> None:
        self._fit_map(data, run, settings.whole("n_components", self.n_components, 1))

    def _outputs(self, table: Table) -> Tensor:
        return mean_output(self.trees_, table)

    def _width(self) -> int:
        self._schema()
        return self.trees_.values.shape[1]

    _n_features_out = property(_width)


@dataclass(eq=False, repr=False)
class ForestClustering(ClusterMixin, _Map):  # type: ignore[misc]
    """Finds `n_clusters` groups by k-means on a forest's map of the rows.

    Parameters
    ----------
    n_clusters : int
        How many groups.
    """

    n_clusters: int = 8

    def predict(self, X: Any) -> Any:
        """The cluster whose centre on the map is nearest to each row, as `model(x)` is."""
        return like_input(self._by_rows(X, self._outputs), X)

    @property
    def labels_(self) -> Array:
        """The cluster of each training row; -1 for one of weight zero."""
        self._schema()
        return self.codes_.numpy(force=True)

    def _fit(self, data: Dataset, run: Run, validation: Dataset | None) -> None:
        n_rows = data.table.n_rows
        most = min(n_rows, settings.count_or_share("max_samples", self.max_samples, n_rows))
        if settings.whole("n_clusters", self.n_clusters, 1) > most:
            settings.refuse("n_clusters", self.n_clusters, f"at most the rows, n_samples={most}")
        drawn = self._fit_map(data, run, max(1, self.n_clusters - 1))
        points = mean_output(self.trees_, drawn.table).numpy(force=True)
        means = sklearn.cluster.KMeans(self.n_clusters, n_init=10, random_state=self.seed_)
        means.fit(points, sample_weight=drawn.row_weights().numpy(force=True))
        self.centers_ = torch.from_numpy(means.cluster_centers_).to(data.table.device)
        self.codes_ = data.for_given_rows(self._outputs(data.table), fill=-1)

    def _outputs(self, table: Table) -> Tensor:
        points = mean_output(self.trees_, table)
        return (self.centers_.square().sum(1) - 2 * points @ self.centers_.T).argmin(1)

    def _width(self) -> int:
        return self.centers_.shape[1]
