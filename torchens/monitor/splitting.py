"""Which rows to hold out, from a share, a number of folds or a splitter."""

from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any

import numpy as np

from torchens import ranks
from torchens.data.dataset import Dataset
from torchens.data.imported import is_instance

type Array = np.ndarray[Any, Any]
type Fold = tuple[Array, Array]  # The rows to train on, and those to hold out.


def make_folds(cv: Any, data: Dataset, seed: int) -> list[Fold]:
    """The folds to stop on. Of a time splitter's, that is the last: it is most like the future."""
    if not isinstance(cv, Real):
        ranks.refuse("A splitter", "Give cv a share or a number of folds, or pass eval_set.")
    folds = all_folds(cv, data, seed)
    if ranks.shares_rows():
        if ranks.anyone(len(folds) < (int(cv) if isinstance(cv, Integral) else 1)):
            raise ValueError(f"Some rank has too few rows to hold out for cv={cv!r}.")
        return folds
    if not folds:
        raise ValueError(
            f"cv={cv!r} leaves no rows to train on or none to hold out. Give more rows or groups, "
            "or pass early_stopping=False."
        )
    return folds[-1:] if follows_time(folds) else folds


def all_folds(cv: Any, data: Dataset, seed: int) -> list[Fold]:
    """From a share to hold out, a number of folds, a splitter or pairs of row numbers.

    Groups are never divided. Folds that this leaves empty are dropped.
    """
    target = data.target.numpy(force=True)
    if isinstance(cv, Real):
        places = _deal(data, target, np.random.default_rng(seed))
        if isinstance(cv, Integral):
            turns = [places % int(cv) == i for i in range(cv)]
        else:
            marks = np.arange(places.max() + 2) * float(cv)
            np.floor(marks, out=marks)
            if data.groups is not None:  # However few they are, one is held out.
                marks[-1] = max(1, marks[-1])
            turns = [(marks[1:] > marks[:-1])[places]]
            del marks
        folds = [(np.flatnonzero(~is_held), np.flatnonzero(is_held)) for is_held in turns]
    elif is_instance(cv, "sklearn.model_selection", "PredefinedSplit") or not hasattr(cv, "split"):
        folds = _among_kept_rows(cv.split() if hasattr(cv, "split") else cv, data)
    else:
        is_theirs = type(cv).__module__.startswith("sklearn")
        groups = data.groups if reads_groups(cv) or not is_theirs else None
        rows = None if is_theirs else data.table.source  # A user's own may go by a column.
        rows = np.empty((len(target), 0)) if rows is None else rows
        y = target[:, 0] if target.shape[1:] == (1,) else target
        folds = [(np.asarray(t), np.asarray(h)) for t, h in cv.split(rows, y, groups)]
    if data.groups is not None:
        folds = [(t[~np.isin(data.groups[t], data.groups[h])], h) for t, h in folds]
    folds = [(train, held) for train, held in folds if len(train) and len(held)]
    # A splitter without a seed would give each rank other folds.
    return ranks.agreed(folds) if ranks.mode() == "members" else folds


def reads_groups(cv: Any) -> bool:
    """Of scikit-learn's splitters, the others warn if they are given any."""
    return "Group" in type(cv).__name__


def is_one_group(data: Dataset) -> bool:
    """Then no row can be held out, as in a fold of a stack on two groups."""
    return data.groups is not None and bool((data.groups == data.groups[0]).all())


def follows_time(folds: list[Fold]) -> bool:
    """Whether every fold learns from earlier rows than it holds out."""
    return bool(folds) and all(train.max() < held.min() for train, held in folds)


def _among_kept_rows(pairs: Iterable[Any], data: Dataset) -> list[Fold]:
    """Folds that number the caller's rows, of which those without weight are gone."""
    kept = np.arange(data.n_given) if data.kept is None else data.kept.numpy()

    def places(rows: Any) -> Array:
        is_chosen = np.zeros(data.n_given, bool)
        is_chosen[np.asarray(rows) if len(rows) else []] = True
        return np.flatnonzero(is_chosen[kept])

    try:
        return [(places(train), places(held)) for train, held in pairs]
    except (IndexError, TypeError, ValueError) as error:
        raise ValueError(
            f"cv must give pairs of row numbers below {data.n_given}, to train on and to hold out."
        ) from error


def _deal(data: Dataset, target: Array, generator: np.random.Generator) -> Array:
    """A shuffled place for each row, shared by a group, or else with each class in one run."""
    if data.groups is not None:
        present, codes = np.unique(data.groups, return_inverse=True)
        return generator.permutation(len(present))[codes]
    order = generator.permutation(len(target))
    if data.n_classes:
        narrow = target.astype(np.min_scalar_type(data.n_classes))
        order = order[narrow[order].argsort(kind="stable")]
    places = np.empty_like(order)
    places[order] = np.arange(len(order))
    return places
