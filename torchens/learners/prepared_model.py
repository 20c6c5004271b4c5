"""What the learners that work on prepared features share."""

from dataclasses import dataclass, replace

import numpy as np

from torchens.core import settings
from torchens.core.estimator import Estimator
from torchens.core.model import Array
from torchens.data.dataset import Dataset
from torchens.data.table import Table
from torchens.features.preparation import Preparation, is_ordinary
from torchens.monitor.run import Run


@dataclass(eq=False, repr=False, kw_only=True)
class PreparedModel(Estimator):
    """
    Parameters
    ----------
    scale : "auto" or bool
        Whether to standardise ordered columns. "auto" leaves a table of finite numbers as it is,
        so that the model is scikit-learn's, unless they are of extreme size or the table is a
        frame whose columns differ more than tenfold in spread. `scaled_` tells which it was.
    """

    scale: str | bool = "auto"

    @property
    def scaled_(self) -> bool:
        """Whether the ordered columns were standardised."""
        return self._preparation().is_scaled

    @property
    def prepared_names_(self) -> Array:
        """A name for each prepared feature, such as "age", "city=Lima" or "age=nan"."""
        return np.array(self._preparation().names(self.schema_), object)

    def _learn(self, table: Table, data: Dataset, run: Run) -> None:
        """Fit to `table`, which holds the rows of `data` as `preparation_` is to read them."""
        raise NotImplementedError

    def _fit(self, data: Dataset, run: Run, validation: Dataset | None) -> None:
        scale = settings.auto_flag("scale", self.scale, None)
        self.check_settings(data)
        if data.weights is not None and not is_ordinary(mean := float(data.weights.mean())):
            data = replace(data, weights=data.weights / mean)  # They cannot be counts of rows.
        self.preparation_, table = Preparation.of(data, scale, self.seed_)
        self._learn(table, data, run)
        if not run.step:
            run.log({"model/features": self.preparation_.width})

    def _preparation(self) -> Preparation:
        self._schema()
        return self.preparation_
