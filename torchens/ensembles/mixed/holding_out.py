"""Which rows an ensemble holds out from its members, and then from its combiner."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from torchens.core import settings
from torchens.data.dataset import Dataset
from torchens.ensembles.mixed.leaderboard import AS_GIVEN, OUT_OF_FOLD, PARTLY_FROZEN
from torchens.members.folds import out_of_fold, rows_of
from torchens.members.inheriting import LatestRows, heritable_cv
from torchens.monitor.splitting import Fold, all_folds, follows_time

N_FOLDS = 5
_TRAINED, _HELD = 1, 2


def check_cv(cv: Any) -> Any:
    is_pairs = isinstance(cv, Iterable) and not isinstance(cv, str)
    return cv if cv is None or is_pairs else settings.folds(cv)


@dataclass
class HeldOut:
    folds: list[Fold]  # The members'. None if they are fitted once, or not at all.
    is_scored: Tensor | None  # (rows,) those that the combiner learns from, if any.
    combiner_folds: list[Fold]  # Of the scored rows.
    heritable: Any  # The `cv` of members that have none.
    caption: str

    @classmethod
    def of(cls, cv: Any, data: Dataset, seed: int, is_trained_on: bool = True) -> Self:
        """Members that are not trained on these rows predict all of them."""
        folds = all_folds(cv, data, seed)
        if is_trained_on and not folds and len(data.target) > 1:
            raise ValueError(
                f"cv={cv!r} leaves no rows to train on or none to hold out. "
                "Give more rows or groups, or another cv."
            )
        if is_trained_on and folds:
            return cls.along(folds, cv, data, seed)
        is_scored = torch.ones_like(data.row_weights(), dtype=torch.bool)
        caption = "in sample" if is_trained_on else AS_GIVEN
        return cls([], is_scored, folds, heritable_cv(cv, data, folds), caption)

    @classmethod
    def along(cls, folds: list[Fold], cv: Any, data: Dataset, seed: int) -> Self:
        is_scored = np.zeros(len(data.target), bool)
        is_scored[np.concatenate([held for _, held in folds])] = True
        place = is_scored.cumsum() - 1
        inner = [(place[train[is_scored[train]]], place[held]) for train, held in folds]
        inner = [fold for fold in inner if len(fold[0])]
        if not inner or len(inner) > 2 * N_FOLDS:  # One share, or as many folds as rows.
            scored = rows_of(data, np.flatnonzero(is_scored))
            inner = all_folds(LatestRows() if follows_time(folds) else N_FOLDS, scored, seed)
        mask = torch.from_numpy(is_scored).to(data.table.device)
        return cls(folds, mask, inner, heritable_cv(cv, data, folds), OUT_OF_FOLD)

    @classmethod
    def nothing(cls) -> Self:
        return cls([], None, [], None, "on no rows: give `cv` to hold some out")

    def caption_for(self, are_frozen: list[bool]) -> str:
        """No fold keeps rows from a member that was trained elsewhere."""
        if self.caption != OUT_OF_FOLD or not any(are_frozen):
            return self.caption
        return AS_GIVEN if all(are_frozen) else PARTLY_FROZEN

    def scored(self, outputs: Tensor, data: Dataset) -> tuple[Tensor, Dataset]:
        """Members' outputs and the data, without the rows that were never held out."""
        if self.is_scored is None or self.is_scored.all():
            return outputs, data
        return outputs[:, self.is_scored], data.take(self.is_scored.nonzero()[:, 0])

    def cross_validate(
        self, learn: Callable[[Tensor, Dataset, Self], Any], outputs: Tensor, data: Dataset
    ) -> tuple[Any, Tensor | None]:
        """A combiner for all scored rows, and each row's outputs from one that did not see it."""
        known, scored = self.scored(outputs, data)
        combiner, folds = learn(known, scored, self), self.combiner_folds
        try:
            each = [
                learn(known[:, train], rows_of(scored, train), self)(
                    known[:, held], rows_of(scored, held).table
                )
                for train, held in folds
            ]
        except ValueError:  # Too few rows for this final estimator. The model itself is sound.
            each = []
        if not each:
            return combiner, None
        combined = torch.full_like(outputs[0], torch.nan)
        combined[self.is_scored] = out_of_fold(each, folds, known.shape[1]).detach()
        return combiner, combined

    def marks(self, data: Dataset) -> Tensor:
        """The folds as a (folds, the caller's rows) matrix, which can be saved."""
        marks = np.zeros((len(self.folds), data.n_given), np.uint8)
        given = np.arange(data.n_given) if data.kept is None else data.kept.numpy()
        for own, (train, held) in zip(marks, self.folds, strict=True):
            own[given[train]] = _TRAINED
            own[given[held]] |= _HELD
        return torch.from_numpy(marks).to(data.table.device)

    @staticmethod
    def folds_from(marks: Tensor) -> list[Fold]:
        rows = marks.numpy(force=True)
        return [(np.flatnonzero(own & _TRAINED), np.flatnonzero(own & _HELD)) for own in rows]
