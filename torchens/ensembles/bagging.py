"""Bagging (Breiman) of any estimator. Members differ in rows, columns, labels or settings."""

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import sklearn
import torch
from sklearn.utils import Tags
from torch import Tensor

from torchens.core import settings
from torchens.core.estimator import Estimator
from torchens.core.metrics import root_mean_square
from torchens.core.model import Array
from torchens.data.dataset import Dataset
from torchens.data.table import CPU
from torchens.ensembles.averaging import Averaging, AveragingClassifier, AveragingRegressor
from torchens.ensembles.sampling import choose
from torchens.learners.tree import DecisionTreeClassifier, DecisionTreeRegressor, features_per_split
from torchens.learners.tree_model import TreeModel
from torchens.members.bags import Bag, LoopBag, TreeBag, Variation
from torchens.members.copying import unfitted
from torchens.members.fitted import TreeMembers
from torchens.members.training import check_template, take_input_tags
from torchens.members.wrapping import as_estimator, takes_samples
from torchens.trees.rules import draw, draw_below

_COLUMN_STREAM, _NOISE_STREAM, _SETTING_STREAM = -(1 << 20), -(2 << 20), -(3 << 20)
_BINNING = {"max_bins", "oblique"}  # Trees that differ in these cannot share their rows.


@dataclass(eq=False, repr=False)
class _Bagging(Averaging):
    """
    Parameters
    ----------
    estimator : optional
        Ours, any other library's, or a plain module. The default is a fully grown tree.
    max_features : int, share, "sqrt", "log2" or None for all
        How many columns each member sees.
    label_noise : float
        For classes, the share of a member's labels that are swapped for a random row's. For
        values, the size of the Gaussian noise that is added, as a share of their deviation.
    param_distributions : a mapping from the estimator's settings to lists or distributions
        Each member draws its own, as in scikit-learn's `RandomizedSearchCV`.
    """

    estimator: Any = None
    n_estimators: int = 10
    _: KW_ONLY
    max_features: int | float | str | None = 1.0
    label_noise: float = 0.0
    param_distributions: Any = None

    @property
    def estimators_features_(self) -> list[Array]:
        """The columns that each member reads. Our trees are still given whole rows."""
        self._schema()
        counts = enumerate(self.n_member_columns_)
        return [self._columns(draw(self.seed_, place), count).numpy() for place, count in counts]

    def __sklearn_tags__(self) -> Tags:
        return take_input_tags(super().__sklearn_tags__(), self.estimator)

    def _takes_samples(self) -> bool:
        return takes_samples(self.estimator)

    def _fits_stored(self) -> bool:
        return isinstance(self.estimator, DecisionTreeClassifier | DecisionTreeRegressor | None)

    def _bag(self, data: Dataset, earlier: Any) -> Bag:
        default = DecisionTreeClassifier if data.n_classes else DecisionTreeRegressor
        template = default() if self.estimator is None else self.estimator
        template = as_estimator(template, bool(data.n_classes))
        check_template(template, data)
        n_columns = data.table.n_columns and features_per_split(
            self.max_features, data.table.n_columns
        )
        if not n_columns and not (self.max_features is None or self.max_features == 1.0):
            raise ValueError("max_features picks columns, so it needs X to be a table.")
        noise = settings.number("label_noise", self.label_noise, 0, 1 if data.n_classes else 1e6)
        places = self._new_members(self.n_estimators)
        templates = {place: self._template(template, draw(self.seed_, place)) for place in places}
        for own in templates.values() if self.param_distributions else ():
            check_template(own, data)
            if isinstance(own, Estimator):
                own.check_settings(data)
        known = getattr(self, "n_member_columns_", [])[: places.start]
        self.n_member_columns_: list[int] = known + [n_columns] * len(places)

        def vary(place: int) -> Variation:
            key, narrows = draw(self.seed_, place), n_columns < data.table.n_columns
            columns = self._columns(key, n_columns).tolist() if narrows else None
            return Variation(
                templates[place], columns, _with_noise(data, noise, key) if noise else None
            )

        shares_rows = isinstance(template, TreeModel) and not _BINNING & _names(
            self.param_distributions
        )
        if earlier is not None and isinstance(earlier, TreeMembers) != shares_rows:
            raise ValueError("warm_start cannot mix our trees with another kind of estimator.")
        varies = n_columns < data.table.n_columns or noise or self.param_distributions
        if shares_rows:
            return TreeBag(template, data, self.seed_, vary if varies else None)
        return LoopBag(template, data, vary if varies else None)

    def _review(self, bag: Any, sampler: Any) -> None:
        self.n_member_columns_ = self.n_member_columns_[: self.members_.size]

    def _columns(self, key: int, count: int) -> Tensor:
        keys = torch.tensor([draw(key, _COLUMN_STREAM)], device=CPU)
        return choose(keys, count, self.n_features_in_)[0].nonzero()[:, 0]

    def _template(self, template: Any, key: int) -> Any:
        if not self.param_distributions:
            return template
        sampler = sklearn.model_selection.ParameterSampler
        sample = partial(sampler, n_iter=1, random_state=draw(key, _SETTING_STREAM))
        try:
            return unfitted(template).set_params(**next(iter(sample(self.param_distributions))))
        except (TypeError, ValueError) as error:
            raise ValueError(f"param_distributions cannot be used: {error}") from error


@dataclass(eq=False, repr=False, kw_only=True)
class BaggingClassifier(AveragingClassifier, _Bagging):
    """Copies of a classifier, each fitted to its own sample, that vote."""


@dataclass(eq=False, repr=False, kw_only=True)
class BaggingRegressor(AveragingRegressor, _Bagging):
    """Copies of a regressor, each fitted to its own sample, whose predictions are averaged."""


def _names(distributions: Any) -> set[str]:
    grids = [distributions] if isinstance(distributions, Mapping) else distributions or []
    return {name for grid in grids for name in grid}


def _with_noise(data: Dataset, noise: float, key: int) -> Tensor:
    """Breiman's flipping, which keeps the classes' shares, or his smearing."""
    target, key = data.target, draw(key, _NOISE_STREAM)
    cells = torch.arange(target.numel(), device=target.device).view_as(target)
    chances = (draw(draw(key, 0), cells).double() + 0.5) / 2**32
    if data.n_classes:
        return torch.where(
            chances < noise, target[draw_below(draw(key, 1), cells, len(target))], target
        )
    deviations = torch.stack([root_mean_square(column - column.mean()) for column in target.T])
    return target + (noise * math.sqrt(2)) * deviations * (2 * chances - 1).erfinv()
