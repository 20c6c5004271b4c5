"""What voting, stacking and calibration share: members that are tried on held-out rows, and a
combiner that learns from those predictions.
"""

import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import torch
from sklearn.utils import Bunch, Tags, get_tags
from torch import Tensor

from torchens import ranks
from torchens.core import combining, settings
from torchens.core.description import describe
from torchens.core.estimator import Classifier
from torchens.core.metrics import eval_metrics, fetched
from torchens.core.model import Array
from torchens.data.dataset import Dataset
from torchens.data.limits import check_room_for_scores
from torchens.data.table import CPU, Table
from torchens.ensembles.base import Ensemble
from torchens.ensembles.mixed.holding_out import N_FOLDS, HeldOut, check_cv
from torchens.ensembles.mixed.leaderboard import ENSEMBLE, Leaderboard, Row, scored_row
from torchens.members.fitted import Foreign, ModuleMembers
from torchens.members.folds import fit_folds, fit_once, fold_average, out_of_fold, rows_of
from torchens.members.inheriting import inherit
from torchens.members.naming import Named, blaming
from torchens.members.prefit import Adopted, as_trained, is_frozen
from torchens.members.training import check_template
from torchens.members.wrapping import as_estimator, takes_samples
from torchens.monitor.run import Callback, Run
from torchens.monitor.scoring import Scorer, scorer_for
from torchens.monitor.splitting import Fold
from torchens.trees.rules import draw

clock = time.perf_counter


class Entry(NamedTuple):
    """A fitted member, with its (rows, width) outputs for held-out rows and NaN for the others."""

    member: Any
    held_out: Tensor | None
    row: Row


@dataclass(eq=False, repr=False, kw_only=True)
class Team(Ensemble):
    """
    Parameters
    ----------
    cv : a number of folds, a share to hold out, a splitter or pairs of row numbers, optional
        By default five shuffled folds, with classes in proportion. Groups are never divided.
    metric : a scikit-learn scorer or its name, optional
        The leaderboard's score. Members inherit it, and a share or splitter, unless they have one.
    """

    cv: Any = None
    metric: Any = None

    _modes: ClassVar[tuple[str, ...]] = ("members",)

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
        """As for every ensemble. Rows of one of `groups` are held out together, at every level."""
        return self._read_and_fit(X, y, sample_weight, eval_set, callbacks, groups)

    def leaderboard(self) -> Leaderboard:
        """Each member's score, weight and fit time, and the ensemble's on rows it had not seen."""
        self._schema()
        return Leaderboard([Row(*row) for row in self.standings_], *self.captions_)

    @property
    def named_estimators_(self) -> Bunch:
        """The fitted members, by name."""
        return Bunch(**dict(zip(self._names(), self.estimators_, strict=True)))

    @property
    def weights_(self) -> Array:
        """Each member's share, in the order of `estimators_`. They sum to 1."""
        self._schema()
        return self._member_weights().numpy(force=True)

    @property
    def oof_predictions_(self) -> Array:
        """(members, rows, classes), or (members, rows) values. NaN for a row never held out."""
        if not hasattr(self, "oof_outputs_"):
            raise AttributeError("oof_predictions_ exists only after a fit that holds rows out.")
        return self._squeeze(self.oof_outputs_).numpy(force=True)

    @property
    def folds_(self) -> list[Fold]:
        """For each fold, the numbers of the rows that it trained on and that it held out."""
        if not hasattr(self, "fold_marks_"):
            raise AttributeError("folds_ exists only after a fit that holds rows out.")
        return HeldOut.folds_from(self.fold_marks_)

    def predict_members(self, X: Any, proba: bool = False) -> Any:
        """Each member's labels or values, (members, rows); or (members, rows, classes)."""
        if proba or not isinstance(self, Classifier):
            return super().predict_members(X, proba)
        return self._labels_for(
            self._by_rows(X, lambda table: self._codes(table).T).T, self.classes_, X
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        for name, member in self._named():
            with blaming(f"Saving member {name!r}"):
                describe(member)
        super().save(path)

    def suits(self, n_columns: int, n_outputs: int) -> bool:
        return 0 < self.members_.size == len(self.names_) == len(self.combiner_.shares)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        for member in self._given():
            if hasattr(member, "__sklearn_tags__") and not isinstance(member, type):
                tags.input_tags.allow_nan &= get_tags(member).input_tags.allow_nan
                tags.input_tags.sparse &= get_tags(member).input_tags.sparse
        return tags

    def _named(self) -> Named:
        """The members that the settings ask for."""
        raise NotImplementedError

    def _given(self) -> list[Any]:
        """Those that the user gave, unchecked."""
        raise NotImplementedError

    def _learn_combiner(self, outputs: Tensor, data: Dataset, plan: HeldOut) -> Any:
        """A module from members' outputs and a table to outputs. It has the members' `shares`."""
        raise NotImplementedError

    def _is_prefit(self) -> bool:
        return bool(getattr(self, "prefit", False) == 1)  # Not yet checked, so maybe no flag.

    def _refits(self) -> bool:
        return True

    def _offloads(self) -> bool:
        return settings.flag("offload", getattr(self, "offload", False))

    def _resumes(self) -> bool:
        return False

    def _takes_samples(self) -> bool:
        return all(takes_samples(member) for _, member in self._named())

    def _is_differentiable(self) -> bool:
        return self._team().is_differentiable()

    def _plan(self, data: Dataset) -> HeldOut:
        if isinstance(self.cv, Iterator):  # It can be read only once, and cannot be saved.
            self.cv = list(self.cv)
        cv = self._usual_folds(data) if self.cv is None else check_cv(self.cv)
        return HeldOut.of(cv, data, self.seed_, is_trained_on=not self._is_prefit())

    def _usual_folds(self, data: Dataset) -> int:
        return N_FOLDS

    def _fit(self, data: Dataset, run: Run, validation: Dataset | None) -> None:
        named, plan, entries = self._checked(data), self._plan(data), []
        if plan.is_scored is not None:
            self._check_room(data, len(named))
        run.expect(len(named))
        for entry in self._entries(named, data, plan):
            entries.append(entry)
            if run.log(entry_metrics(entry.row)):
                break
        with ranks.alone():
            self._settle(entries, data, plan)
        for name in ("combiner_", "standings_"):  # Each rank's rounding and clock are its own.
            setattr(self, name, ranks.agreed(getattr(self, name)))
        self._report(run, validation)

    def _check_room(self, data: Dataset, n_members: int) -> None:
        """Members' held-out predictions are held apart, and stacked twice."""
        check_room_for_scores(len(data.target), self._width(), 24 * n_members, data.target.device)

    def _entries(self, named: Named, data: Dataset, plan: HeldOut) -> Iterable[Entry]:
        """Ranks take whole members if there are enough, and otherwise each member's folds."""

        def enter(place: int) -> Entry:
            return self._enter(*named[place], place, data, plan)

        is_trained = self._is_prefit() or any(is_frozen(member) for _, member in named)
        if ranks.mode() and len(named) >= ranks.size() and not is_trained:
            return ranks.share_out(enter, range(len(named)))
        return map(enter, range(len(named)))

    def _checked(self, data: Dataset) -> Named:
        """So that no mistake in the last member waits until the others are fitted."""
        self._scorer()
        self._offloads()
        return [(name, self._template(name, member, data)) for name, member in self._named()]

    def _template(self, name: str, member: Any, data: Dataset) -> Any:
        with blaming(f"Member {name!r}"):
            if self._is_prefit():
                return as_trained(member, bool(data.n_classes), data.classes)
            template = as_estimator(member, bool(data.n_classes))
            if not is_frozen(template):
                check_template(template, data)
            return template

    def _enter(self, name: str, template: Any, place: int, data: Dataset, plan: HeldOut) -> Entry:
        start, key, held_out = clock(), draw(self.seed_, place), None
        member: Any = None
        with blaming(f"Member {name!r}"):
            if self._is_prefit() or is_frozen(template):
                member = self._adopt(template, data)
            else:
                template = inherit(template, plan.heritable, self.metric)
                if plan.folds:
                    models = list(map(self._as_member, fit_folds(template, data, plan.folds, key)))
                    held_out = self._held_out(models, data, plan.folds)
                    member = None if self._refits() else fold_average(models, data)
                if member is None:
                    (fitted,) = ranks.share_out(partial(fit_once, template, data), [key])
                    member = self._as_member(fitted)
            if held_out is None and plan.is_scored is not None:
                held_out = self._tried(member, data).where(plan.is_scored[:, None], torch.nan)
        row = scored_row(name, held_out, data, self._scorer())
        row = row._replace(
            fit_time=clock() - start,
            note="frozen" if is_frozen(template) and not self._is_prefit() else "",
        )
        return Entry(member.to(CPU) if self._offloads() else member, held_out, row)

    def _adopt(self, template: Any, data: Dataset) -> Adopted:
        adopted = Adopted.of(template, data.schema, data.classes)
        adopted.member = self._as_member(adopted.member)
        return adopted.to(data.table.device)

    def _as_member(self, fitted: Any) -> Any:
        return fitted

    def _held_out(self, models: list[Any], data: Dataset, folds: list[Fold]) -> Tensor:
        pairs = zip(models, folds, strict=True)
        outputs = [self._tried(model, rows_of(data, held)) for model, (_, held) in pairs]
        return out_of_fold(outputs, folds, data.table.n_rows)

    def _tried(self, member: Any, data: Dataset) -> Tensor:
        outputs = self._opinion(member, data.table).detach()
        if outputs.shape != (shape := (len(data.target), data.n_classes or data.target.shape[1])):
            raise ValueError(f"Its predictions have shape {tuple(outputs.shape)}, not {shape}.")
        if not outputs.isfinite().all():
            raise ValueError("Its predictions hold NaN or infinity.")
        return outputs

    def _opinion(self, member: Any, table: Table) -> Tensor:
        """What a member gives to the combiner."""
        return member._outputs(table)

    def _settle(self, entries: list[Entry], data: Dataset, plan: HeldOut) -> None:
        """Learn the combination, and score it on rows that it is kept from."""
        start, score = clock(), self._scorer()
        each = [entry.held_out for entry in entries if entry.held_out is not None]
        outputs, combined = torch.stack(each) if each else None, None
        if outputs is None:
            self.combiner_ = self._fixed_combiner(len(entries)).to(data.table.device)
        else:
            self.combiner_, combined = plan.cross_validate(self._learn_combiner, outputs, data)
        self._seat([entry.row for entry in entries], [entry.member for entry in entries], plan)
        seconds = clock() - start + sum(entry.row.fit_time for entry in entries)
        row = scored_row(ENSEMBLE, combined, data, score)._replace(weight=1.0, fit_time=seconds)
        self.standings_[-1] = tuple(row)
        if outputs is not None:
            self.oof_outputs_ = torch.stack([data.for_given_rows(o, math.nan) for o in outputs])
            self.fold_marks_ = plan.marks(data)
            combined = torch.full_like(outputs[0], math.nan) if combined is None else combined
            self.oof_combined_ = data.for_given_rows(combined, math.nan)

    def _fixed_combiner(self, n_members: int) -> Any:
        """That of a fit which holds no rows out."""
        raise NotImplementedError

    def _seat(self, rows: list[Row], members: list[Any], plan: HeldOut) -> None:
        self.members_ = ModuleMembers.of(members, self._offloads())
        self.names_: list[str] = [row.name for row in rows]
        shares = zip(rows, self.combiner_.shares.tolist(), strict=True)
        weighted = [row._replace(weight=share) for row, share in shares]
        self.standings_: list[Any] = list(map(tuple, [*weighted, Row(ENSEMBLE, weight=1.0)]))
        score, loss = ("accuracy", "log loss") if isinstance(self, Classifier) else ("R2", "RMSE")
        if self.metric is not None:
            score = self.metric if isinstance(self.metric, str) else "score"
        measured = plan.caption_for([isinstance(member, Adopted) for member in members])
        self.captions_ = score, loss, measured, "loss" if self.metric is None else "score"

    def _report(self, run: Run, validation: Dataset | None) -> None:
        for name, value in entry_metrics(self.leaderboard().ensemble, ENSEMBLE).items():
            run.log_aside(name, value)
        for outputs in () if validation is None else self._staged_outputs(validation.table):
            assert validation is not None
            for name, value in fetched([eval_metrics(outputs, validation.target)])[0].items():
                run.log_aside(name, value)

    def _scorer(self) -> Scorer | None:
        classes = getattr(self, "classes_", None)
        return None if self.metric is None else scorer_for(self.metric, classes)

    def _names(self) -> list[str]:
        self._schema()
        return self.names_

    def _team(self) -> ModuleMembers:
        assert isinstance(self.members_, ModuleMembers)
        return self.members_

    def _estimator_at(self, index: int) -> Any:
        member = self._team().members[index]
        member = member.member if isinstance(member, Adopted) else member
        return member.model if isinstance(member, Foreign) else member

    def _member_weights(self) -> Tensor:
        return self.combiner_.shares

    def _ask_all(self, question: Callable[[Any, Table], Tensor], table: Table) -> Tensor:
        team, answers = self._team(), []
        for name, member in zip(self.names_, team.members, strict=True):
            with blaming(f"Member {name!r}"):
                answers.append(team.ask(member, partial(question, member), table))
        return torch.stack(answers)

    def _opinions(self, table: Table) -> Tensor:
        return self._ask_all(self._opinion, table)

    def _codes(self, table: Table) -> Tensor:
        return self._ask_all(lambda member, rows: member.class_codes(rows), table)

    def _outputs(self, table: Table) -> Tensor:
        return self.combiner_(self._opinions(table), table)

    def _staged_outputs(self, table: Table) -> Iterator[Tensor]:
        """The mean of the members so far stands in for the later ones."""
        with self._threads():
            outputs = self._opinions(table)
        for size in range(1, len(outputs) + 1):
            shares = self._member_weights()[:size] + 1e-300
            mean = combining.weighted_mean(outputs[:size], shares / shares.sum())
            stage = torch.cat([outputs[:size], mean.expand_as(outputs[size:])])
            with self._threads():
                result = self.combiner_(stage, table)
            yield result


def entry_metrics(row: Row, prefix: str = "member") -> dict[str, float]:
    """Times stay out of the history, which a seed repeats exactly."""
    scores = {f"{prefix}/loss": row.loss, f"{prefix}/score": row.score}
    return {k: v for k, v in scores.items() if not math.isnan(v)} | {f"{prefix}/rows": row.rows}
