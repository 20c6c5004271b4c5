"""The k nearest neighbours, by Euclidean distance."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor

from torchens.core import settings
from torchens.core.component import are_below
from torchens.core.estimator import Classifier, Regressor
from torchens.core.model import like_input
from torchens.data.dataset import Dataset
from torchens.data.table import Table
from torchens.learners.neighbour_search import DensePoints, SparsePoints
from torchens.learners.prepared_model import PreparedModel
from torchens.monitor.run import Run

_USUAL_NEIGHBOURS = 5


@dataclass(eq=False, repr=False)
class _KNeighbors(PreparedModel):
    """
    Parameters
    ----------
    n_neighbors : int
        Among rows at the same distance, the heaviest are taken, and then the first.
    weights : "uniform" or "distance"
        A neighbour counts by its sample weight, or by that over its distance.
    """

    n_neighbors: int = _USUAL_NEIGHBOURS
    _: KW_ONLY
    weights: str = "uniform"

    @property
    def n_samples_fit_(self) -> int:
        """How many training rows are kept."""
        self._schema()
        return len(self.target_)

    def kneighbors(
        self, X: Any, n_neighbors: int | None = None, return_distance: bool = True
    ) -> Any:
        """Distances between prepared rows, and indices into the `X` of the fit, nearest first."""
        most = self.n_samples_fit_
        k = self.k_ if n_neighbors is None else settings.whole("n_neighbors", n_neighbors, 1, most)
        squares, found = self._call(X, lambda table: self._nearest(table, k))
        rows = like_input(self.rows_[found], X)
        return (like_input(squares.sqrt(), X), rows) if return_distance else rows

    def suits(self, n_columns: int, n_outputs: int) -> bool:
        n_points, is_coded = len(self.target_), isinstance(self, Classifier)
        return (
            self.points_.holds(n_points, self.preparation_.width)
            and 1 <= self.k_ <= n_points
            and self.rows_.shape == self.row_weights_.shape == (n_points,)
            and self.target_.shape[1:] == (() if is_coded else (n_outputs,))
            and (not is_coded or are_below(self.target_, n_outputs))
        )

    def check_settings(self, data: Dataset) -> None:
        settings.choice("weights", self.weights, ("uniform", "distance"))
        n_rows = data.table.n_rows  # The default suits any table: a tiny one uses all its rows.
        if settings.whole("n_neighbors", self.n_neighbors, 1) > max(n_rows, _USUAL_NEIGHBOURS):
            settings.refuse("n_neighbors", self.n_neighbors, f"at most the {n_rows} rows of X")

    def _learn(self, table: Table, data: Dataset, run: Run) -> None:
        order = torch.arange(table.n_rows, device=table.device)
        if data.weights is not None:
            order = data.weights.argsort(descending=True, stable=True)
            table = table.take(order)
        x = self.preparation_.matrix(table, is_training=True)
        self.points_: DensePoints | SparsePoints = (
            DensePoints.of(x) if isinstance(x, Tensor) else SparsePoints.of(x, table.device)
        )
        self.target_, self.row_weights_ = data.target[order], data.row_weights()[order]
        self.rows_ = order if data.kept is None else data.kept.to(table.device)[order]
        self.k_ = min(int(self.n_neighbors), table.n_rows)
        self.by_distance_ = self.weights == "distance"

    def _nearest(self, table: Table, k: int) -> tuple[Tensor, Tensor]:
        return self.points_.nearest(self.preparation_.matrix(table), k)

    def _votes(self, table: Table) -> tuple[Tensor, Tensor]:
        """The neighbours' targets, and their (rows, k) weights."""
        squares, found = self._nearest(table, self.k_)
        votes = self.row_weights_[found]
        if self.by_distance_:  # Rows at no distance have all the say.
            votes = votes * torch.where(squares > 0, squares[:, :1] / squares, 1).sqrt()
        return self.target_[found], votes / votes.amax(1, keepdim=True)


@dataclass(eq=False, repr=False)
class KNeighborsClassifier(Classifier, _KNeighbors):
    """Each class's share of the votes of the nearest training rows."""

    def _outputs(self, table: Table) -> Tensor:
        labels, votes = self._votes(table)
        totals = votes.new_zeros(votes.shape[0], self.n_classes_).scatter_add(1, labels, votes)
        return totals / totals.sum(1, keepdim=True)


@dataclass(eq=False, repr=False)
class KNeighborsRegressor(Regressor, _KNeighbors):
    """The mean target of the nearest training rows, for one output or several."""

    def _outputs(self, table: Table) -> Tensor:
        values, votes = self._votes(table)
        return (values * (votes / votes.sum(1, keepdim=True))[:, :, None]).sum(1)
