"""An ensemble's `cv` and `metric`, handed down to the members that hold out rows of their own."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import clone

from torchens.core.estimator import Estimator
from torchens.data.dataset import Dataset
from torchens.data.imported import is_instance
from torchens.members.folds import rows_of
from torchens.monitor.splitting import Fold, all_folds, follows_time


@dataclass
class LatestRows:
    """A time splitter for any number of rows: it holds out the last fifth."""

    def get_n_splits(self, *_: Any) -> int:
        return 1

    def split(self, X: Any, y: Any, groups: Any = None) -> Iterator[Fold]:
        rows, n_earlier = np.arange(len(y)), len(y) * 4 // 5
        yield rows[:n_earlier], rows[n_earlier:]


def heritable_cv(cv: Any, data: Dataset, folds: list[Fold]) -> Any:
    """A share or a splitter, if it can also divide the smallest fold's rows.

    A number of folds says nothing about the rows, so each member keeps its own.
    """
    is_predefined = is_instance(cv, "sklearn.model_selection", "PredefinedSplit")
    is_splitter = hasattr(cv, "get_n_splits") and not is_predefined
    if is_splitter or isinstance(cv, float):
        smallest = min((train for train, _ in folds), key=len, default=None)
        if _divides(cv, data if smallest is None else rows_of(data, smallest)):
            return cv
    return LatestRows() if follows_time(folds) and not isinstance(cv, float) else None


def inherit(template: Any, cv: Any, metric: Any) -> Any:
    """A copy in which the settings that were left at None are these."""
    if not isinstance(template, Estimator) or (cv is None and metric is None):
        return template
    heir, names = clone(template), template._setting_names()
    for name, value in (("cv", cv), ("metric", metric)):
        if name in names and getattr(heir, name) is None:
            setattr(heir, name, value)
    if "estimator" in names and "cv" not in names:  # Bagging and AdaBoost hold nothing out.
        heir.estimator = inherit(heir.estimator, cv, metric)
    return heir


def _divides(cv: Any, data: Dataset) -> bool:
    try:
        return bool(all_folds(cv, data, 0))
    except (IndexError, ValueError):  # Such as more splits than it has groups.
        return False
