"""The gradient boosting estimators: their settings, and what they predict."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor

from torchens import ranks
from torchens.core import settings
from torchens.core.class_weights import with_class_weights
from torchens.core.estimator import Deciding, Regressor
from torchens.core.model import CUDA_CELLS, like_input
from torchens.data.dataset import Dataset
from torchens.data.table import Table
from torchens.ensembles.base import Ensemble, EnsembleClassifier
from torchens.ensembles.gradient_boosting import defaults, losses
from torchens.ensembles.gradient_boosting.constraints import interaction_groups, monotonic_signs
from torchens.ensembles.gradient_boosting.custom_loss import CustomLoss
from torchens.ensembles.gradient_boosting.fitting import Course, central_quantile, dividing_threads
from torchens.ensembles.gradient_boosting.model import loss_target
from torchens.learners.tree import DecisionTreeRegressor, features_per_split
from torchens.members.fitted import TreeMembers
from torchens.monitor.run import Callback, Run
from torchens.monitor.splitting import Fold, is_one_group, make_folds
from torchens.trees.layout import GAP_BIN, NewtonRule
from torchens.trees.packed import PackedTrees

_LEAST_L2 = 1e-3  # For a loss whose Hessian can vanish.
_FIXED_RATE = 0.1
_NO_LIMIT = 1 << 30


@dataclass(eq=False, repr=False, kw_only=True)
class GradientBoosting(Ensemble):
    """
    Parameters
    ----------
    n_estimators : int or "auto"
        Rounds. With "auto", early stopping finds the number. A number is the most it may find.
    learning_rate : float or "auto"
        "auto" is 0.1 if `n_estimators` is given.
    max_depth : int, optional
        The most splits on the way to a leaf.
    max_leaf_nodes : int, None or "auto"
        Grow best first to this many leaves. "auto" is None if `max_depth` is given.
    min_samples_leaf : int, share or "auto"
        The fewest rows in a leaf.
    l2_regularization : float or "auto"
        Added to a leaf's sum of Hessians, which shrinks its value.
    max_bins : int, from 2 to 255
        A column with more distinct values is cut into this many bins of about equal weight.
    subsample : float
        The share of the rows that each tree learns from.
    max_features : int, share, "sqrt", "log2", None or "auto"
        How many features each node chooses among.
    random_splits : float or "auto"
        The share of rounds that draw one threshold for each feature, and do not search them all.
    oblique : bool
        Also split on random mixes of a few ordered columns.
    vector_leaves : bool or "auto"
        For several outputs or classes, grow one tree a round for all, and not one for each.
    monotonic_cst : a sign for each column, or a mapping from names to signs, optional
        +1 if the prediction may only rise with the column, -1 if it may only fall, and else 0.
    interaction_cst : lists of columns, "pairwise" or "no_interactions", optional
        The splits on the way to a leaf use the columns of one list only.
    early_stopping : bool or "auto"
        Stop by `eval_set` and keep its best round; or without one, find the best round on rows
        held out by `cv`, and refit on all rows. "auto" stops if `n_estimators` is "auto", or if
        `n_iter_no_change` is given.
    metric : a scikit-learn scorer or its name, optional
        What early stopping follows. By default it is the loss.
    cv : a share, a number of folds or a splitter, optional
        The rows that early stopping holds out. None goes by the number of rows.
    n_iter_no_change : int, optional
        How many rounds early stopping waits for a gain. None is 50.
    warm_start : bool
        Keep the rounds so far and add to them, on the same rows or new ones.

    Attributes
    ----------
    settings_ : dict
        What each "auto" setting became, given the data.
    """

    loss: str | Callable[[Tensor, Tensor], Tensor] = "log_loss"
    n_estimators: int | str = "auto"
    learning_rate: float | str = "auto"
    max_depth: int | None = None
    max_leaf_nodes: int | str | None = "auto"
    min_samples_leaf: int | float | str = "auto"
    l2_regularization: float | str = "auto"
    subsample: float = 1.0
    max_features: int | float | str | None = "auto"
    random_splits: float | str = "auto"
    max_bins: int = GAP_BIN
    oblique: bool = False
    vector_leaves: bool | str = "auto"
    monotonic_cst: Any = None
    interaction_cst: Any = None
    early_stopping: bool | str = "auto"
    metric: Any = None
    cv: Any = None
    n_iter_no_change: int | None = None
    warm_start: bool = False

    _cuda_cells = CUDA_CELLS
    _modes = ("rows",)

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        eval_set: Any = None,
        groups: Any = None,
        callbacks: Sequence[Callback] | None = None,
    ) -> Self:
        """As for every ensemble. Rows of one of `groups` are held out together.

        Ctrl-C leaves the model fitted with the rounds that were finished, and is then raised.
        """
        return self._read_and_fit(X, y, sample_weight, eval_set, callbacks, groups)

    @property
    def n_estimators_(self) -> int:
        """The number of rounds in the model."""
        return len(self.estimators_)

    def predict_members(self, X: Any, proba: bool = False) -> Any:
        """What each round adds to the raw scores: (rounds, rows), or (rounds, rows, outputs)."""
        if proba:
            raise ValueError("Boosted rounds have no probabilities; see staged_predict_proba.")
        return like_input(self._by_member(X, lambda own: own.squeeze(2)), X)

    def predict_leaves(self, X: Any) -> Any:
        """A number for the leaf that each row reaches in each tree, as (rows, trees)."""
        return like_input(self._by_rows(X, lambda table: self._trees().packed.leaves(table)), X)

    def _make_loss(self, data: Dataset) -> losses.Loss:
        raise NotImplementedError

    def _weighted(self, data: Dataset) -> Dataset:
        return data

    def _fit(self, data: Dataset, run: Run, validation: Dataset | None) -> None:
        data = self._weighted(data)
        loss = self._make_loss(data)
        earlier = self._trees().packed if hasattr(self, "members_") else None
        chosen = self._choose(data, loss)
        n_trees = 1 if chosen["vector_leaves"] else loss.n_outputs
        if earlier is not None and (loss.link, loss.n_outputs, n_trees) != (
            self.link_,
            self._width(),
            earlier.n_groups,
        ):
            raise ValueError("warm_start cannot change the kind of loss, or vector_leaves.")
        stops = chosen["early_stopping"]
        if earlier is not None and stops and validation is None:
            raise ValueError(
                "A warm start cannot hold out rows that earlier rounds have seen. "
                "Give a number for n_estimators with early_stopping=False, or pass eval_set."
            )
        rounds = self._new_members(chosen["n_estimators"])
        course = self._course(data, run, loss, chosen)
        if validation is not None:
            loss.check(loss_target(validation.target), "eval_set's y")
        run.resume_at(rounds.start)
        if stops and validation is None:
            packed = course.search_and_refit(
                rounds.stop, make_folds(settings.folds(chosen["cv"]), data, self.seed_)
            )
        else:
            packed = course.boost(rounds, earlier, validation, stops)
        self._replace_fitted_state(self._fitted_state() | _state(packed, loss, chosen))

    def _fit_folds(
        self, data: Dataset, folds: list[Fold], may_stop: bool, run: Run
    ) -> list[dict[str, Any]] | None:
        data = self._weighted(data)
        loss = self._make_loss(data)
        chosen = self._choose(data, loss)
        stops = chosen["early_stopping"]
        if stops and not may_stop:
            return None
        rounds = self._new_members(chosen["n_estimators"])
        with dividing_threads(data, loss, len(folds)) as parts:
            course = self._course(data, run, loss, chosen)
            models = course.boost_folds(rounds.stop, folds, stops, parts)
        return [_state(packed, loss, chosen) for packed in models]

    def _course(self, data: Dataset, run: Run, loss: losses.Loss, chosen: dict[str, Any]) -> Course:
        patience = defaults.PATIENCE if self.n_iter_no_change is None else self.n_iter_no_change
        return Course(
            data,
            run,
            loss,
            self._rule(chosen, data, loss),
            self.seed_,
            settings.whole("max_bins", self.max_bins, 2, GAP_BIN),
            1 if chosen["vector_leaves"] else loss.n_outputs,
            settings.number("random_splits", chosen["random_splits"], 0, 1),
            self.metric,
            settings.whole("n_iter_no_change", patience, 1),
            settings.flag("oblique", self.oblique),
        )

    def _choose(self, data: Dataset, loss: losses.Loss) -> dict[str, Any]:
        """The settings that can be "auto", with what they stand for on this data."""
        n_rows, has_count = ranks.total(data.table.n_rows), not _is_auto(self.n_estimators)
        auto = defaults.defaults_for(
            n_rows, data.n_classes, type(loss) is losses.Quantile
        )._asdict()
        has_patience = self.n_iter_no_change is not None
        can_stop = n_rows >= defaults.LEAST_ROWS_TO_STOP or self.cv is not None or has_patience
        if ranks.shares_rows() and auto["cv"] > 1:  # Each fold would multiply the ranks' meetings.
            auto["cv"] = 1 / auto["cv"]
        can_stop = can_stop and data.n_classes != 1 and not is_one_group(data)
        auto["early_stopping"] = can_stop and not has_count
        is_squared = type(loss) is losses.SquaredError
        if (
            is_squared
            and not has_count
            and defaults.is_ruled_by_outliers(ranks.sampled(data.target))
        ):
            auto |= defaults.FOR_OUTLIERS
        auto["early_stopping"] |= can_stop and has_patience
        stops = auto["early_stopping"] if _is_auto(self.early_stopping) else self.early_stopping
        if settings.flag("early_stopping", stops):
            auto["n_estimators"] = defaults.MAX_ROUNDS
        if has_count:
            auto["learning_rate"] = _FIXED_RATE
        if self.max_depth is not None:
            auto["max_leaf_nodes"] = None
        if hasattr(self, "settings_"):
            auto |= {name: self.settings_[name] for name in ("learning_rate", "vector_leaves")}
        elif self.monotonic_cst is not None or not data.n_classes:
            auto["vector_leaves"] = False
        given = {name: getattr(self, name) for name in auto if not _is_auto(getattr(self, name))}
        chosen = {**auto, **given, "cv": auto["cv"] if self.cv is None else self.cv}
        settings.flag("vector_leaves", chosen["vector_leaves"])
        return chosen

    def _fits_stored(self) -> bool:
        return True

    def _is_boosted(self) -> bool:
        return True

    def _rule(self, chosen: dict[str, Any], data: Dataset, loss: losses.Loss) -> NewtonRule:
        n_rows, n_columns, device = (
            ranks.total(data.table.n_rows),
            data.table.n_columns,
            data.table.device,
        )
        signs = monotonic_signs(self.monotonic_cst, data.schema)
        groups = interaction_groups(self.interaction_cst, data.schema)
        if signs is not None and loss.n_outputs > 1 and (data.n_classes or chosen["vector_leaves"]):
            raise ValueError("monotonic_cst needs two classes or values, and no vector_leaves.")
        if self.oblique and not (signs is None and groups is None):
            raise ValueError("oblique splits cannot keep to monotonic_cst or interaction_cst.")
        l2 = settings.number("l2_regularization", chosen["l2_regularization"], 0, 1e30)
        leaves = chosen["max_leaf_nodes"]
        none = torch.zeros(n_columns, 0, dtype=torch.int64, device=device)
        return NewtonRule(
            learning_rate=settings.number(
                "learning_rate", chosen["learning_rate"], 0, 100, above=True
            ),
            l2=l2 if loss.has_unit_hessians else max(l2, _LEAST_L2),
            max_step=loss.max_step,
            max_depth=_NO_LIMIT
            if self.max_depth is None
            else settings.whole("max_depth", self.max_depth, 1),
            max_leaves=0 if leaves is None else settings.whole("max_leaf_nodes", leaves, 2),
            min_samples_leaf=settings.count_or_share(
                "min_samples_leaf", chosen["min_samples_leaf"], n_rows, up=True
            ),
            max_features=features_per_split(chosen["max_features"], n_columns),
            sample_below=int(
                settings.number("subsample", self.subsample, 0, 1, above=True) * 2**32
            ),
            smoothing=0.0,
            monotone=none.flatten() if signs is None else signs.to(device),
            groups=none if groups is None else groups.to(device),
        )

    def _finish(self, sums: Tensor, size: int) -> Tensor:
        return losses.apply_link(self.link_, sums)

    def _stage_rule(self) -> Literal["sum"] | None:
        return None if self.link_ == "exp" or len(getattr(self, "quantiles_", ())) > 1 else "sum"


@dataclass(eq=False, repr=False, kw_only=True)
class GradientBoostingClassifier(Deciding, EnsembleClassifier, GradientBoosting):
    """Boosted trees for two classes or many.

    Parameters
    ----------
    loss : "log_loss", "exponential", or a torch function of logits and labels
        What is minimised. "exponential" is for two classes.
    class_weight : "balanced" or a mapping from labels to weights, optional
        Multiplies the weight of each class's rows. "balanced" gives every class the same total.
    """

    class_weight: Any = None

    def _decision(self, table: Table) -> Tensor:
        return self._sum(table).squeeze(1)

    def staged_decision_function(self, X: Any) -> Iterator[Any]:
        """Yield what `decision_function` would give with one round, with two, and so on."""
        return (like_input(sums.squeeze(1), X) for sums in self._staged_sums(self._table(X)))

    def _weighted(self, data: Dataset) -> Dataset:
        return with_class_weights(data, self.class_weight)

    def _make_loss(self, data: Dataset) -> losses.Loss:
        if callable(self.loss):
            return CustomLoss(self.loss, data.target, data.n_classes)
        named = {"log_loss": losses.LogLoss, "exponential": losses.Exponential}
        return named[settings.choice("loss", self.loss, named)](data.target, data.n_classes)

    def _width(self) -> int:
        return 1 if self.n_classes_ == 2 else self.n_classes_


@dataclass(eq=False, repr=False, kw_only=True)
class GradientBoostingRegressor(Regressor, GradientBoosting):
    """Boosted trees for one output or several.

    Parameters
    ----------
    loss : a name, or a torch function of predictions and targets
        "squared_error", "absolute_error", "huber", "quantile", "poisson" or "gamma".
    quantile : a share, or a list of them for `predict_quantiles`
        With several, `predict` gives the one nearest to the median.
    """

    loss: str | Callable[[Tensor, Tensor], Tensor] = "squared_error"
    quantile: float | Sequence[float] = 0.5

    def predict_quantiles(self, X: Any, q: Any = None) -> Any:
        """(rows, quantiles) for `q`, or else for all that were fitted. They never cross."""
        self._schema()
        if not self.quantiles_ or self.n_outputs_ > 1:
            raise ValueError("predict_quantiles needs loss='quantile' and a single target.")
        wanted = self.given_quantiles_ if q is None else np.ravel(q).tolist()
        if missing := [share for share in wanted if share not in self.quantiles_]:
            raise ValueError(f"q={missing[0]} was not fitted. The model has {self.quantiles_}.")
        ordered = self._by_rows(X, self._sum).sort(dim=1).values
        return like_input(ordered[:, [self.quantiles_.index(share) for share in wanted]], X)

    def _make_loss(self, data: Dataset) -> losses.Loss:
        y, shares = data.target.T, list[float]()
        named = {
            "squared_error": losses.SquaredError,
            "absolute_error": losses.AbsoluteError,
            "huber": losses.Huber,
            "poisson": losses.Poisson,
            "gamma": losses.Gamma,
        }
        if callable(self.loss):
            loss: losses.Loss = CustomLoss(self.loss, y, 0)
        elif settings.choice("loss", self.loss, [*named, "quantile"]) in named:
            loss = named[self.loss](y, len(y))
        else:
            shares = np.ravel(self.quantile).tolist()
            if not (
                shares and all(settings.is_number(share) and 0 < share < 1 for share in shares)
            ):
                settings.refuse("quantile", self.quantile, "a number between 0 and 1, or a list")
            if len(y) > 1 and len(set(shares)) > 1:
                raise ValueError("Several quantiles need a single target, but y has more columns.")
            loss = losses.Quantile(y, sorted(set(shares)) * len(y))
        if hasattr(self, "members_") and self.quantiles_ != sorted(set(shares)):
            raise ValueError("warm_start cannot change the quantiles.")
        self.quantiles_: list[float] = sorted(set(shares))
        self.given_quantiles_ = shares
        return loss

    def _width(self) -> int:
        return self.n_outputs_ * max(1, len(self.quantiles_))

    def _finish(self, sums: Tensor, size: int) -> Tensor:
        return (
            central_quantile(sums, self.quantiles_)
            if self.quantiles_
            else super()._finish(sums, size)
        )


def _state(packed: PackedTrees, loss: losses.Loss, chosen: dict[str, Any]) -> dict[str, Any]:
    members = TreeMembers.of(packed, [DecisionTreeRegressor()], None)
    return {"members_": members, "link_": loss.link, "settings_": chosen}


def _is_auto(value: object) -> bool:
    return isinstance(value, str) and value == "auto"
