"""Random forests (Breiman), and extremely randomised trees (Geurts, Ernst and Wehenkel)."""

from dataclasses import dataclass, fields
from typing import Any, ClassVar, cast

import torch
from torch import Tensor

from torchens.core.component import are_below
from torchens.core.model import CUDA_CELLS, Array, like_input
from torchens.data.dataset import Dataset
from torchens.ensembles.averaging import Averaging, AveragingClassifier, AveragingRegressor
from torchens.ensembles.permutation import permutation_importances
from torchens.ensembles.proximity import proximity
from torchens.ensembles.quantiles import predict_quantiles
from torchens.ensembles.sampling import Sampler
from torchens.learners.tree import DecisionTreeClassifier, DecisionTreeRegressor, TreeSettings
from torchens.members.bags import Draw, TreeBag
from torchens.monitor.run import Run
from torchens.monitor.splitting import Fold
from torchens.trees.grower import Grower
from torchens.trees.leaf_draws import LeafDrawer
from torchens.trees.levels import crowded_columns


@dataclass(eq=False, repr=False)
class Forest(TreeSettings, Averaging):
    n_estimators: int = 100

    _splitter: ClassVar[str] = "best"
    _cuda_cells = CUDA_CELLS

    def predict_leaves(self, X: Any) -> Any:
        """A number for the leaf that each row reaches in each tree, as (rows, trees)."""
        return like_input(self._by_rows(X, lambda table: self._trees().packed.leaves(table)), X)

    def proximity(self, X: Any, n_neighbors: int | str | None = "auto") -> Any:
        """The share of the trees in which two rows of `X` meet in a leaf, as a sparse matrix.

        Each row keeps its `n_neighbors` nearest, itself included. None keeps all, and "auto" as
        many as make 2**24 entries, which is all of them up to 4,096 rows.
        """
        return proximity(self, X, n_neighbors)

    @property
    def oob_permutation_importances_(self) -> Array:
        """The mean rise in a tree's out-of-bag error when each column is permuted.

        The error is the share of wrong classes, or the mean squared error.
        """
        if not hasattr(self, "oob_rises_"):
            raise AttributeError("oob_permutation_importances_ needs a fit with oob_score=True.")
        return self.oob_rises_.numpy(force=True)

    def _fits_stored(self) -> bool:
        return True

    def _sampler(self, data: Dataset) -> Sampler | None:
        if not self.bootstrap and self.max_samples is not None:
            raise ValueError("max_samples needs bootstrap=True. Bagging samples without it.")
        return super()._sampler(data)

    def _bag(self, data: Dataset, earlier: Any) -> TreeBag:
        shared = {field.name: getattr(self, field.name) for field in fields(TreeSettings)}
        kind = DecisionTreeClassifier if data.n_classes else DecisionTreeRegressor
        bag = TreeBag(kind(splitter=self._splitter, **shared), data, self.seed_, None)
        cast(Grower, bag.trainer).drawer = LeafDrawer.if_useful(bag.trainer)
        return bag

    def _fit_folds(
        self, data: Dataset, folds: list[Fold], may_stop: bool, run: Run
    ) -> list[dict[str, Any]] | None:
        """Tree by tree for all folds in turn, so that a stop leaves them equal in size."""
        if self.oob_score or getattr(self, "class_weight", None) is not None:
            return None
        self._rule()
        n_trees = len(self._new_members(self.n_estimators))
        # The statistics of a column with many categories must not know the held-out labels.
        shared = None if crowded_columns(data.table) else self._bag(data, None)
        bags, streams = [], []
        for index, (train, _) in enumerate(folds):
            rows = torch.from_numpy(train).to(data.table.device)
            own, places = data.take(rows), range(index * n_trees, (index + 1) * n_trees)
            bags.append(self._bag(own, None) if shared is None else shared.beside())
            draw = self._draws(own, self._sampler(own))
            draw = draw if shared is None else _among_all(draw, rows, data.table.n_rows)
            streams.append(bags[-1].fit(places, draw))
        for _ in zip(*streams, strict=True):
            if run.log({"trees": run.step + 1}):
                break
        states: list[dict[str, Any]] = []
        for index, bag in enumerate(bags):
            members = bag.pack(run.step, None)
            states.append({"members_": members})
            if drawer := cast(Grower, bag.trainer).drawer:
                keys = self._keys(range(index * n_trees, index * n_trees + run.step), data)
                states[-1]["leaf_draws_"] = drawer.pack(members.packed.trees, keys, None)
        return states

    def _review(self, bag: Any, sampler: Sampler | None) -> None:
        packed, trainer = self._trees().packed, bag.trainer
        keys = self._keys(range(self.members_.size), trainer.data)
        if trainer.drawer is not None:
            earlier = getattr(self, "leaf_draws_", None)
            self.leaf_draws_ = trainer.drawer.pack(packed.trees, keys, earlier)
        if sampler and self.oob_score:
            known = range(self.sampled_from_, len(keys))
            self.oob_rises_ = permutation_importances(packed, trainer, sampler, keys, known)
        elif hasattr(self, "oob_rises_"):  # They described fewer trees.
            del self.oob_rises_


@dataclass(eq=False, repr=False, kw_only=True)
class _ForestClassifier(AveragingClassifier, Forest):
    max_features: int | float | str | None = "sqrt"


@dataclass(eq=False, repr=False, kw_only=True)
class _ForestRegressor(AveragingRegressor, Forest):
    criterion: str = "squared_error"
    max_features: int | float | str | None = 1.0

    def suits(self, n_columns: int, n_outputs: int) -> bool:
        draws, n_leaves = getattr(self, "leaf_draws_", None), len(self._trees().packed.values)
        is_inside = draws is None or are_below(draws.leaves, n_leaves)
        return is_inside and super().suits(n_columns, n_outputs)

    def predict_quantiles(self, X: Any, q: Any = (0.05, 0.5, 0.95)) -> Any:
        """Quantiles `q` of the target for each row, as (rows, quantiles). They never cross."""
        return predict_quantiles(self, X, q)


@dataclass(eq=False, repr=False, kw_only=True)
class RandomForestClassifier(_ForestClassifier):
    """Classification trees on bootstrap samples, each split chosen among a few features."""


@dataclass(eq=False, repr=False, kw_only=True)
class RandomForestRegressor(_ForestRegressor):
    """Regression trees on bootstrap samples, for one output or several."""


@dataclass(eq=False, repr=False, kw_only=True)
class ExtraTreesClassifier(_ForestClassifier):
    """Classification trees on all rows, in which each drawn feature offers one random threshold."""

    bootstrap: bool | str = False

    _splitter = "random"


@dataclass(eq=False, repr=False, kw_only=True)
class ExtraTreesRegressor(_ForestRegressor):
    """Regression trees on all rows, in which each drawn feature offers one random threshold."""

    bootstrap: bool | str = False

    _splitter = "random"


def _among_all(draw: Draw, rows: Tensor, n_rows: int) -> Draw:
    """Samples of some rows, as weights of them all."""

    def spread(batch: range) -> tuple[Tensor, Tensor]:
        keys, weights = draw(batch)
        return keys, weights.new_zeros(len(keys), n_rows).index_copy_(1, rows, weights)

    return spread
