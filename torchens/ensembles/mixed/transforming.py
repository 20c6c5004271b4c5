"""Members' predictions as features, for the next step of a pipeline."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import TransformerMixin
from sklearn.utils import Tags, TransformerTags
from torch import Tensor

from torchens.core.model import Array, like_input
from torchens.data.table import Table
from torchens.ensembles.mixed.team import Team


@dataclass(eq=False, repr=False, kw_only=True)
class Transforming(TransformerMixin, Team):  # type: ignore[misc]
    def transform(self, X: Any) -> Any:
        """The members' predictions side by side, in scikit-learn's layout."""
        return like_input(self._by_rows(X, self._features), X)

    def fit_transform(self, X: Any, y: Any = None, **arguments: Any) -> Any:
        """These predictions are in sample. `oof_predictions_` holds those that are not."""
        return self.fit(X, y, **arguments).transform(X)

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        """Names for the columns of `transform`: this class, the member, and an output's number."""
        columns = [column.name for column in self._schema().columns]
        given = columns if input_features is None else list(input_features)
        if hasattr(self, "feature_names_in_") and given != columns:
            raise ValueError("input_features is not equal to feature_names_in_.")
        if columns and len(given) != len(columns):
            raise ValueError(f"input_features should have length equal to {len(columns)}.")
        own, width = type(self).__name__.lower(), self._features_per_member()
        numbers = range(width) if width > 1 else [""]
        names = [f"{own}_{name}{number}" for name in self.names_ for number in numbers]
        return np.array(names + given * self._passes_columns(), object)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags = TransformerTags(preserves_dtype=[])
        return tags

    def _features_per_member(self) -> int:
        return self._width()

    def _passes_columns(self) -> bool:
        return False

    def _features(self, table: Table) -> Tensor:
        return side_by_side(self._opinions(table))


def side_by_side(outputs: Tensor) -> Tensor:
    """(members, rows, width) to (rows, members * width)."""
    return outputs.transpose(0, 1).flatten(1)
