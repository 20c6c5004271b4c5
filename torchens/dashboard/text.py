"""The tables of the Text tab, and the settings of the HParams tab."""

import html
import inspect
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from torch import nn

from torchens.analysis.reading import column_names
from torchens.core import settings
from torchens.core.model import Array
from torchens.dashboard.evidence import PERHAPS_SEEN, Evidence
from torchens.dashboard.writer import Setting
from torchens.data.dataset import Dataset
from torchens.ensembles.mixed.leaderboard import one_line
from torchens.ensembles.mixed.team import Team
from torchens.members.naming import with_names

_MARKUP = re.compile(r"[\\`*|\[\]]|(?<![^\W_])_|_(?![^\W_])")
_MOST_LISTED, _MOST_COLUMNS = 10, 20
_LONGEST_SETTING = 100
_NOT_OF_THE_MODEL = {"log_dir", "verbose", "checkpoint_dir"}


def plain(text: object) -> str:
    """Text that Markdown shows as it is."""
    return _MARKUP.sub(r"\\\g<0>", html.escape(one_line(str(text)), quote=False))


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [map(plain, header), ["---"] * len(header), *(map(_cell, row) for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def leaderboard(model: Any, evidence: Evidence) -> str:
    """A vote's or a stack's own, or else the ensemble and its best members."""
    if isinstance(model, Team) and (board := model.leaderboard()).ensemble.rows:
        header = "model", board.score_name, board.loss_name, "rows", "weight", "seconds", "note"
        width = len(header) - (not any(row.note for row in board))
        return f"Scored {board.measured}.\n\n" + table(header[:width], (r[:width] for r in board))
    trial, some = evidence.trial, ""
    rows = [("ensemble", *map(float, trial.ensemble_score()))]
    if trial.names:
        members = zip(trial.names, *(own.tolist() for own in trial.member_scores()), strict=True)
        ranked = sorted(members, key=lambda row: math.inf if math.isnan(row[1]) else -row[1])
        rows = ranked[:_MOST_LISTED] + rows
        if len(ranked) > _MOST_LISTED:
            some = f" These are the best {_MOST_LISTED} of the first {len(ranked)} members."
    elif best := trial.best_member():
        rows.insert(0, (*best, math.nan))
    measures = "model", trial.score_name, "standard error"
    return f"Scored on {trial.caption}.{some}\n\n" + table(measures, rows)


def summary(model: Any, evidence: Evidence | None, data: Dataset, seconds: float) -> str:
    facts: list[tuple[str, object]] = [("model", type(model).__name__)]
    if hasattr(model, "members_"):
        facts.append(("members", model.members_.size))
    facts += [("training rows", len(data.target)), ("columns", data.table.n_columns or "no table")]
    facts += [("target", data.target_name)] if data.target_name else []
    if data.classes is not None:
        more = ", …" * (data.n_classes > _MOST_LISTED)
        facts.append(("classes", ", ".join(map(str, data.classes[:_MOST_LISTED])) + more))
    facts.append(("seconds to fit", seconds))
    if evidence is None:
        return table(["this run", ""], facts)
    trial, final = evidence.trial, evidence.final
    facts += [("scored on", f"{final.rows:,} rows {trial.where}"), (trial.score_name, final.score)]
    facts.append(("log loss" if data.n_classes else "RMSE", final.loss))
    doubt = (
        "If prefit members learned from these rows,"
        if trial.where == PERHAPS_SEEN
        else "No rows were held out from every member, so"
    )
    warning = (
        f"**{doubt} these scores and the figures flatter the model.** "
        "Pass `eval_set=(X, y)` to `fit` to see it on unseen rows.\n\n"
    )
    return warning * (not evidence.is_unseen) + table(["this run", ""], facts)


def top_columns(model: Any, importances: Array) -> str:
    """With whole names, in any script, which a figure may lack the room or the font for."""
    names, order = column_names(model), np.argsort(-importances, kind="stable")[:_MOST_COLUMNS]
    rows = ((names[index], float(importances[index])) for index in order)
    return table(["column", "share of the fall in impurity or loss"], rows)


def hyper_parameters(model: Any) -> dict[str, Setting]:
    """Its settings, with what each "auto" became, and those that were given to its members."""
    own = model.get_params(deep=False) | getattr(model, "settings_", {})
    return {"model": type(model).__name__, **dict(_flattened("", own))}


def _flattened(prefix: str, params: dict[str, Any]) -> Iterator[tuple[str, Setting]]:
    for name, value in params.items():
        if name in _NOT_OF_THE_MODEL:
            continue
        members = with_names(value) if name == "estimators" else []
        if members:
            yield prefix + name, _setting(", ".join(own for own, _ in members))
        for own, member in members or [(name, value)]:
            yield one_line(prefix + own), _setting(member)
            if isinstance(member, BaseEstimator):
                yield from _flattened(f"{prefix}{own}__", _changed(member))


def _changed(member: Any) -> dict[str, Any]:
    usual = inspect.signature(type(member)).parameters
    given = member.get_params(deep=False).items()
    return {k: v for k, v in given if k not in usual or _setting(v) != _setting(usual[k].default)}


def _setting(value: Any) -> Setting:
    """Names stand for objects, whose own text would hold addresses that differ in every run."""
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if settings.is_number(value):
        return float(value)
    if isinstance(value, BaseEstimator | nn.Module):
        return type(value).__name__
    if isinstance(value, list | tuple):
        value = ", ".join(str(_setting(own)).removesuffix(".0") for own in value[:_LONGEST_SETTING])
    text = re.sub(r" at 0x\w+", "", str(getattr(value, "__name__", value)))
    return one_line(text[:_LONGEST_SETTING])


def _cell(value: object) -> str:
    if isinstance(value, float):
        form = ",.0f" if 1e4 <= abs(value) < 1e12 else "#.4g"
        return "-" if math.isnan(value) else format(value, form)
    return f"{value:,}" if isinstance(value, int) else plain(value)
