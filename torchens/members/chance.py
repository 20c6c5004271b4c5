"""A member that can learn nothing from its share of the rows."""

from typing import Any

import numpy as np
from torch import Tensor

from torchens.core.estimator import Classifier
from torchens.data.dataset import Dataset
from torchens.data.table import Table
from torchens.monitor.run import Run


class NothingToBoostError(ValueError):
    """Not even the first member was better than chance."""


class ClassShares(Classifier):
    """Stands in for a booster that is at chance on one sample or fold. It ignores the columns."""

    @property
    def feature_importances_(self) -> Any:
        """Zero for every column."""
        return np.zeros(self.n_features_in_)

    def suits(self, n_columns: int, n_outputs: int) -> bool:
        return self.shares_.shape == (n_outputs,)

    def _takes_samples(self) -> bool:
        return True

    def _fit(self, data: Dataset, run: Run, validation: Dataset | None) -> None:
        totals = data.target.cpu().bincount(data.row_weights().cpu(), data.n_classes)
        self.shares_: Tensor = (totals / totals.sum()).to(data.table.device)

    def _outputs(self, table: Table) -> Tensor:
        return self.shares_.repeat(table.n_rows, 1)
