"""A strong model from one call: a portfolio fitted across folds, and the best mix of it."""

import math
import warnings
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Self

from torch import Tensor

from torchens.core import settings
from torchens.core.estimator import Estimator, Regressor
from torchens.core.model import CUDA_CELLS
from torchens.data.dataset import Dataset
from torchens.ensembles.base import EnsembleClassifier
from torchens.ensembles.mixed import selection, team
from torchens.ensembles.mixed.blending import Blend
from torchens.ensembles.mixed.budget import Deadline, fit_in_time
from torchens.ensembles.mixed.compacting import as_long_as, joined
from torchens.ensembles.mixed.holding_out import N_FOLDS, HeldOut, check_cv
from torchens.ensembles.mixed.leaderboard import Row, scored_row
from torchens.ensembles.mixed.named import NamedTeam
from torchens.ensembles.mixed.portfolio import Candidate, constant_member, portfolio
from torchens.ensembles.mixed.team import Entry, entry_metrics
from torchens.learners.prepared_model import PreparedModel
from torchens.members.fitted import ModuleMembers
from torchens.members.folds import fit_once, fold_average
from torchens.members.inheriting import inherit
from torchens.members.naming import Named
from torchens.members.prefit import Decided, is_frozen
from torchens.members.views import View
from torchens.monitor.run import Run
from torchens.monitor.splitting import all_folds, follows_time
from torchens.trees.rules import draw

_FEW_ROWS = 1000
_USUAL_SECONDS = 120  # A longer limit than this admits more members, and longer fits of them.


@dataclass(eq=False, repr=False)
class _AutoEnsemble(NamedTeam):
    """
    Parameters
    ----------
    time_limit : seconds, optional
        Members are cut short or left out to keep to it. Without one, a seed repeats the model.
    estimators : a list of (name, member) pairs, optional
        A portfolio of your own, the most promising first.
    cv : a number of folds, a share to hold out, a splitter or pairs of row numbers, optional
        By default five shuffled folds, or ten under 1,000 rows. Groups are never divided.
    metric : a scikit-learn scorer or its name, optional
        What the mix is to maximise. By default it minimises the log loss or the squared error.
    """

    time_limit: float | None = None
    _: KW_ONLY
    estimators: Any = field(default=None, kw_only=True)

    _cuda_cells = CUDA_CELLS

    def _read_and_fit(self, *arguments: Any) -> Self:
        self._start = team.clock()  # Reading the table counts too.
        try:
            return super()._read_and_fit(*arguments)
        finally:
            del self._start

    _modes = ()  # Which members it tries goes by each rank's own clock.

    def _named(self) -> Named:
        return [] if self.estimators is None else super()._named()

    def _takes_samples(self) -> bool:
        return self.estimators is not None and super()._takes_samples()

    def _usual_folds(self, data: Dataset) -> int:
        """A model on nine tenths of a small table is some percent better than on four fifths."""
        return 2 * N_FOLDS if data.table.n_rows < _FEW_ROWS else N_FOLDS

    def _plan(self, data: Dataset) -> HeldOut:
        plan = super()._plan(data)
        if len(plan.folds) > 1 and follows_time(plan.folds):  # The latest are most like the future.
            return HeldOut.along(plan.folds[-1:], check_cv(self.cv), data, self.seed_)
        return plan

    def _fit(self, data: Dataset, run: Run, validation: Dataset | None) -> None:
        start, limit = vars(self).get("_start", team.clock()), self._limit()
        named, plan = self._checked(data), self._plan(data)
        self._check_room(data, 1)
        generosity = 1 if limit == math.inf else max(1, limit / _USUAL_SECONDS)
        candidates = [Candidate(*pair) for pair in named] or portfolio(data, generosity)
        end = start + 0.98 * limit
        if limit < math.inf:
            end -= self._seconds_to_settle(data, plan, len(candidates))
        entries, absent, faults = list[Entry](), list[Row](), list[Exception]()
        run.expect(len(candidates))
        with run.keeping_progress():
            for place, candidate in enumerate(candidates):
                now, efforts = team.clock(), sum(own.effort for own in candidates[place:])
                deadline = Deadline(end, candidate.effort / efforts, candidate.most_steps)
                try:
                    if now >= end and entries:
                        raise TimeoutError("no time was left")
                    entries.append(self._try(candidate, place, data, plan, deadline))
                    row = entries[-1].row
                except Exception as error:
                    if not (entries or faults or isinstance(error, TimeoutError)):
                        faults.append(error)
                    row = Row(candidate.name, weight=0.0, note=_excuse(error))
                    absent.append(row._replace(fit_time=team.clock() - now))
                if run.log(entry_metrics(row)):
                    break
        if not entries:
            if run.interruption:
                raise run.interruption
            if faults:  # Only a lack of time excuses a model that has learned nothing.
                raise faults[0]
            reasons = "; ".join(f"{row.name} {row.note}" for row in absent)
            warnings.warn(f"With no member, the model is a constant: {reasons}", stacklevel=2)
            entries.append(self._enter("constant", constant_member(data), 0, data, plan))
        self._settle(entries, data, plan)
        self._drop_the_unused(absent, team.clock() - start)
        self._report(run, validation)

    def _limit(self) -> float:
        if self.time_limit is None:
            return math.inf
        return settings.number("time_limit", self.time_limit, 0, 1e12, above=True)

    def _seconds_to_settle(self, data: Dataset, plan: HeldOut, n_members: int) -> float:
        each = selection.seconds_to_choose(data, n_members, self._scorer())
        return min(each * (1 + len(plan.combiner_folds)), self._limit() / 2)

    def _try(
        self, candidate: Candidate, place: int, data: Dataset, plan: HeldOut, deadline: Deadline
    ) -> Entry:
        if is_frozen(candidate.template) or not plan.folds:
            return self._enter(candidate.name, candidate.template, place, data, plan)
        start, key = team.clock(), draw(self.seed_, place)
        template = inherit(candidate.template, plan.heritable, self.metric)
        view = View.of(data, candidate.takes_flags) if isinstance(template, Estimator) else None
        shown = data if view is None else view.of_data(data)
        # Each of the five folds is two of the ten, so the mix is still scored on unseen rows.
        is_coarse = candidate.is_slow and self.cv is None and len(plan.folds) > N_FOLDS
        folds = all_folds(N_FOLDS, data, self.seed_) if is_coarse else plan.folds
        # One fold's rows would never be learned, and five linear models are no better than one.
        refits = len(folds) == 1 or isinstance(template, PreparedModel)
        share = deadline.share * len(folds) / (len(folds) + 1.5 * refits)
        models, is_short = fit_in_time(template, shown, folds, key, replace(deadline, share=share))
        models = list(map(self._as_member, models))
        held_out = self._held_out(models, shown, folds)
        if refits and (len(folds) == 1 or not is_short):
            whole = fit_once(as_long_as(models[0], template), shown, key, [deadline])
            models = [self._as_member(whole)]
        member = fold_average(joined(models), data, view)
        row = scored_row(candidate.name, held_out, data, self._scorer())
        note = "cut short" if is_short or deadline.was_met else ""
        return Entry(member, held_out, row._replace(fit_time=team.clock() - start, note=note))

    def _as_member(self, fitted: Any) -> Any:
        return Decided.if_useful(fitted)

    def _learn_combiner(self, outputs: Tensor, data: Dataset, plan: HeldOut) -> Blend:
        return selection.choose(outputs, data, self._scorer())

    def _drop_the_unused(self, absent: list[Row], seconds: float) -> None:
        is_used = self.combiner_.shares > 0
        places = is_used.nonzero()[:, 0].tolist()
        self.members_ = ModuleMembers.of([self._team().members[place] for place in places])
        self.names_ = [self.names_[place] for place in places]
        self.combiner_.shares = self.combiner_.shares[is_used]
        self.oof_outputs_ = self.oof_outputs_[is_used]
        whole = Row(*self.standings_.pop())._replace(fit_time=seconds)
        self.standings_ += map(tuple, [*absent, whole])


@dataclass(eq=False, repr=False, kw_only=True)
class AutoEnsembleClassifier(EnsembleClassifier, _AutoEnsemble):
    """Boosted trees, forests, networks and linear models, mixed by their record out of fold."""


@dataclass(eq=False, repr=False, kw_only=True)
class AutoEnsembleRegressor(Regressor, _AutoEnsemble):
    """Boosted trees, forests, networks and linear models, mixed by their record out of fold."""


def _excuse(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return f"skipped: {error}"
    return f"failed: {type(error).__name__}: {str(error).partition(chr(10))[0]}"
