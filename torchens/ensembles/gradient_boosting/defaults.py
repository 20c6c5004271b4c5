"""What "auto" means, from the size and kind of the data."""

import math
from typing import NamedTuple

from torch import Tensor

MAX_ROUNDS = 3000
PATIENCE = 50
LEAST_ROWS_TO_STOP = 50  # With fewer, a held-out loss is mostly noise.


class Defaults(NamedTuple):
    n_estimators: int  # Without early stopping.
    learning_rate: float
    max_leaf_nodes: int
    min_samples_leaf: int
    l2_regularization: float
    max_features: float
    random_splits: float
    cv: int | float
    vector_leaves: bool


def defaults_for(n_rows: int, n_classes: int, is_quantile: bool) -> Defaults:
    has_many = n_classes > 2
    growth = max(1.0, n_rows / 8000)  # More rows bear larger trees and longer steps.
    n_leaves = min(31, max(6, math.sqrt(n_rows) / 3)) * (2 if has_many else 1) * growth**0.4
    least_leaf = 20 if is_quantile else 1 if n_classes else 5
    return Defaults(
        n_estimators=300,
        learning_rate=min(0.25, (0.1 if has_many else 0.03) * growth**0.4),
        max_leaf_nodes=min(255, round(n_leaves)),
        min_samples_leaf=max(1, min(least_leaf, n_rows // LEAST_ROWS_TO_STOP)),
        l2_regularization=0.3 if has_many else 1.0,
        max_features=0.5,
        random_splits=1.0 if has_many or n_rows < 2000 else 0.75,
        cv=5 if n_rows < 2000 else max(0.05, min(0.2, 50_000 / n_rows)),
        vector_leaves=has_many,
    )


# A few vast targets decide any held-out squared error, and random choices would smear them over
# ordinary leaves. So each may have a leaf to itself, and the fit goes on until the mean that they
# inflated is worked off.
FOR_OUTLIERS = {
    "early_stopping": False,
    "n_estimators": 200,
    "learning_rate": 0.1,
    "max_features": None,
    "random_splits": 0.0,
    "min_samples_leaf": 1,
}


def is_ruled_by_outliers(target: Tensor) -> bool:
    """Whether one row in 200 holds all but a thousandth of the squared deviation."""
    deviations = (target - target[:: 1 + len(target) // 1000].median(0).values).abs().amax(1)
    squares = (deviations / deviations.max()).square()
    rest = squares.sum() - squares.topk(len(target) // 200).values.sum()
    return bool(rest < 1e-3 * squares.sum())
