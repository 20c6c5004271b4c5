"""Stacked generalisation (Wolpert): a final estimator learns from members' held-out predictions."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self

import torch
from sklearn.utils.metaestimators import available_if
from torch import Tensor

from torchens.core import combining, settings
from torchens.core.checksum import checksum
from torchens.core.estimator import Deciding, Regressor
from torchens.data.dataset import Dataset
from torchens.data.table import Table
from torchens.ensembles.base import EnsembleClassifier
from torchens.ensembles.mixed.blending import Blend, learn_blend
from torchens.ensembles.mixed.final import Final
from torchens.ensembles.mixed.holding_out import N_FOLDS, HeldOut
from torchens.ensembles.mixed.leaderboard import Row
from torchens.ensembles.mixed.named import NamedTeam
from torchens.ensembles.mixed.portfolio import linear_member
from torchens.ensembles.mixed.ready import Ready
from torchens.ensembles.mixed.selection import select_greedily
from torchens.ensembles.mixed.team import Entry, entry_metrics
from torchens.ensembles.mixed.transforming import Transforming, side_by_side
from torchens.members.fitted import Foreign
from torchens.members.inheriting import inherit
from torchens.members.naming import Named, blaming, checked_names, with_names
from torchens.members.prefit import Decided
from torchens.members.training import check_template
from torchens.members.wrapping import as_estimator
from torchens.monitor.run import Run
from torchens.trees.rules import draw

_FINAL_STREAM = -1
_DIGESTED_ROWS = 64
_METHODS = "predict_proba", "decision_function", "predict"


@dataclass(eq=False, repr=False)
class _Stacking(Ready, Transforming, NamedTeam):
    """
    Parameters
    ----------
    final_estimator : optional
        Ours, another library's or a plain module. The default is a calibrated weighted mean, or
        with `passthrough` a linear model.
    cv : a number of folds, a share, a splitter, pairs of row numbers, "prefit" or "in_sample"
        None is five shuffled folds, with classes in proportion. Groups are never divided.
        "prefit" members are trained already. "in_sample" shows the final estimator predictions for
        the very rows that the members learned, which flatters those that overfit.
    passthrough : bool
        The final estimator sees the table's columns too, after the members' predictions.
    refit : bool
        Fit each member again on all rows. Otherwise its fold models are averaged.
    offload : bool
        Keep members on the CPU, and bring them to the device one at a time.
    """

    final_estimator: Any = None
    _: KW_ONLY
    passthrough: bool = False
    refit: bool = True
    offload: bool = False

    @property
    def final_estimator_(self) -> Any:
        """The default is a module with `shares`, and the `slope` and `offsets` that calibrate."""
        self._schema()
        top = self.combiner_.estimator if isinstance(self.combiner_, Final) else self.combiner_
        return top.model if isinstance(top, Foreign) else top

    def add(
        self, name: str, estimator: Any, X: Any, y: Any = None, sample_weight: Any = None
    ) -> Self:
        """Fit one more member and the final estimator, on the rows and weights that `fit` had.

        The folds, the groups and the other members' predictions are those that were kept.
        """
        self._schema()
        listed = [*(with_names(self.estimators) or self._named()), (name, estimator)]
        checked_names(listed, self._setting_names())
        if not hasattr(self, "digest_"):
            raise ValueError("add needs a stack that has been fitted. Call `fit` first.")
        before = self._fitted_state()
        with self._threads():
            data = self._read(X, y, sample_weight, self._fitted_like()).to(self._device())
            if _digest(data) != self.digest_:
                raise ValueError("add needs the same X, y and sample_weight as fit, in that order.")
            try:
                with Run(type(self).__name__, self.log_dir, self.verbose, (), self.history_) as run:
                    self._extend(name, estimator, data, run)
                    run.report(self.eval(), data, None)
            except BaseException:
                self._replace_fitted_state(before)
                raise
        self.estimators, self.history_, self.log_path_ = listed, run.history, run.log_path
        return self.eval()

    def _extend(self, name: str, estimator: Any, data: Dataset, run: Run) -> None:
        kept = slice(None) if data.kept is None else data.kept.to(self._device())
        if self.groups_ is not None:
            data = replace(data, groups=self.groups_.numpy(force=True))
        folds = HeldOut.folds_from(self.fold_marks_[:, kept])
        plan = HeldOut.along(folds, self.cv, data, self.seed_) if folds else self._plan(data)
        rows = (Row(*row) for row in self.standings_)
        entries = list(map(Entry, self._team().members, self.oof_outputs_[:, kept], rows))
        template = self._template(name, estimator, data)
        entries.append(self._enter(name, template, len(entries), data, plan))
        self._settle(entries, data, plan)
        run.history = {k: v for k, v in run.history.items() if k.startswith("member/")}
        run.log(entry_metrics(entries[-1].row))
        self._report(run, None)

    def _features_per_member(self) -> int:
        return 1 if getattr(self, "n_classes_", 0) == 2 else self._width()

    def _passes_columns(self) -> bool:
        return isinstance(self.combiner_, Final) and self.combiner_.passthrough

    def _features(self, table: Table) -> Tensor:
        outputs = self._opinions(table)
        if isinstance(self.combiner_, Final):
            return self.combiner_.table(outputs, table).dense()
        return side_by_side(outputs[..., -self._features_per_member() :])

    def _is_prefit(self) -> bool:
        return isinstance(self.cv, str) and self.cv == "prefit"

    def _needs_no_fit(self) -> bool:
        return self._is_prefit() and self.final_estimator is None and self.passthrough is False

    def _refits(self) -> bool:
        return settings.flag("refit", self.refit)

    def _checked(self, data: Dataset) -> Named:
        self._refits()
        if settings.flag("passthrough", self.passthrough) and not data.table.n_columns:
            raise ValueError("passthrough needs X to be a table.")
        if self.final_estimator is not None:
            with blaming("final_estimator"):
                check_template(as_estimator(self.final_estimator, bool(data.n_classes)), data)
        self.digest_ = _digest(data)
        self.groups_ = None if data.groups is None else data.target.new_tensor(data.groups).long()
        return super()._checked(data)

    def _plan(self, data: Dataset) -> HeldOut:
        if not isinstance(self.cv, str):
            return super()._plan(data)
        settings.choice("cv", self.cv, ("prefit", "in_sample"))
        plan = HeldOut.of(N_FOLDS, data, self.seed_, is_trained_on=False)
        return plan if self._is_prefit() else replace(plan, caption="in sample")

    def _fixed_combiner(self, n_members: int) -> Blend:
        return Blend.of(combining.shares_of(None, n_members))

    def _learn_combiner(self, outputs: Tensor, data: Dataset, plan: HeldOut) -> Blend | Final:
        is_default, has_classes = self.final_estimator is None, bool(data.n_classes)
        if is_default and not self.passthrough:
            if has_classes or self.metric is None:
                return learn_blend(outputs, data, calibrates=True)
            # Calibration would undo what the metric asks for, such as a median.
            return Blend.of(select_greedily(outputs, data, self._scorer(), start=1))
        given = linear_member(has_classes) if is_default else self.final_estimator
        template = inherit(as_estimator(given, has_classes), plan.heritable, self.metric)
        key, logs = draw(self.seed_, _FINAL_STREAM), is_default and has_classes
        with blaming("final_estimator"):
            return Final.of(template, outputs, data, key, bool(self.passthrough), logs)


@dataclass(eq=False, repr=False, kw_only=True)
class StackingClassifier(Deciding, EnsembleClassifier, _Stacking):
    """Classifiers under a final one, which learns from their probabilities out of fold.

    Parameters
    ----------
    stack_method : "auto", "predict_proba", "decision_function" or "predict"
        What members are asked for; "auto" is the first of these that each has. Raw scores go
        through a softmax, and a label is a probability of 1.
    """

    stack_method: str = "auto"

    @property
    def stack_method_(self) -> list[str]:
        """What each member is asked for."""
        is_auto = self.stack_method == "auto"
        return [self._method_of(own) if is_auto else self.stack_method for own in self.estimators_]

    @available_if(lambda self: self._top_decides())
    def decision_function(self, X: Any) -> Any:
        """The final estimator's raw scores. The default's are log odds, or log probabilities."""
        return super().decision_function(X)

    def _top_decides(self) -> bool:
        is_fitted = self.__sklearn_is_fitted__()
        top = self.final_estimator_ if is_fitted else self.final_estimator
        return isinstance(top, Blend | None) or hasattr(top, "decision_function")

    def _decision(self, table: Table) -> Tensor:
        if isinstance(self.combiner_, Final):
            return self.combiner_.decision(self._opinions(table), table)
        logs = self._outputs(table).clamp(min=1e-300).log()
        return logs.diff()[:, 0] if self.n_classes_ == 2 else logs

    def _method_of(self, member: Any) -> str:
        wanted = settings.choice("stack_method", self.stack_method, ("auto", *_METHODS))
        for method in _METHODS if wanted == "auto" else [wanted]:
            if hasattr(member, method):
                return method
        raise ValueError(f"It has no {wanted}. Choose another stack_method.")

    def _template(self, name: str, member: Any, data: Dataset) -> Any:
        template = super()._template(name, member, data)
        with blaming(f"Member {name!r}"):
            self._method_of(template)
        return template

    def _as_member(self, fitted: Any) -> Any:
        return Decided.if_useful(fitted, insists=self.stack_method == "decision_function")

    def _opinion(self, member: Any, table: Table) -> Tensor:
        if self.stack_method == "predict":
            return combining.as_votes(member.class_codes(table), self.n_classes_)
        return member._outputs(table)

    def _scores(self, table: Table) -> Tensor:
        if not isinstance(self.combiner_, Final):
            return self._outputs(table)
        codes = self.combiner_.class_codes(self._opinions(table), table)
        return combining.as_votes(codes, self.n_classes_)


@dataclass(eq=False, repr=False, kw_only=True)
class StackingRegressor(Regressor, _Stacking):
    """Regressors under a final one, which learns from their predictions out of fold."""


def _digest(data: Dataset) -> int:
    n_rows, parts = data.table.n_rows, [data.target, data.row_weights()]
    if data.table.n_columns:
        some = torch.arange(0, n_rows, 1 + n_rows // _DIGESTED_ROWS)
        parts.append(data.table.take(some).dense().nan_to_num(0.5) + 0.0)
    return checksum(parts)
