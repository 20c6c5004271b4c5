"""Columns with too many categories to split by subset become ordered columns of statistics.

A training row's statistic comes from other rows only, so a tree cannot read the label back out
of it, and a column that tells nothing about the target gets no statistic at all.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchens import ranks
from torchens.data.dataset import Dataset
from torchens.data.table import CPU, Table
from torchens.trees.derived import LevelMaps
from torchens.trees.layout import MAX_SUBSET_LEVELS
from torchens.trees.rules import LOW_32, draw, draw_below, exponent, power_of_two

_ALWAYS_SUBSET = 8
_ROWS_PER_LEVEL = 4  # With fewer, some subset separates any labels.
_FOLDS = 5
_BITS = 44
_MAX_SIGNALS = 8
_COMMON_LEVEL = 20


class TreeInput(NamedTuple):
    """What trees are trained on."""

    table: Table  # The caller's columns, then the derived ones, out of fold.
    used: Tensor  # (columns,) bool, on the host: all but those that were replaced
    maps: LevelMaps


def crowded_columns(table: Table) -> list[int]:
    most = min(MAX_SUBSET_LEVELS, max(_ALWAYS_SUBSET, ranks.total(table.n_rows) // _ROWS_PER_LEVEL))
    if max(table.levels, default=0) <= most:
        return []
    return [column for column, levels in enumerate(table.levels) if levels > most]


def prepare_input(data: Dataset, seed: int, by_size: bool = True) -> TreeInput:
    """A row of weight zero gets statistics, and its own label goes into none.

    With `by_size`, a column that tells nothing alone is kept as the rank of each level's size.
    """
    table, device = data.table, data.table.device
    crowded = crowded_columns(table)
    derived = [
        (column, *pair) for column in crowded for pair in _derive(data, column, seed, by_size)
    ]
    sizes = [0, *(len(numbers) for _, numbers, _ in derived)]
    none = torch.zeros(0, dtype=torch.float64, device=CPU)
    maps = LevelMaps.without_mixes(
        torch.tensor([column for column, _, _ in derived], dtype=torch.int64, device=device),
        torch.tensor(sizes, device=device).cumsum(0),
        torch.cat([none, *(numbers for _, numbers, _ in derived)]).to(device),
    )
    if derived:
        table = table.with_columns(torch.stack([rows for _, _, rows in derived], dim=1))
    used = torch.ones(table.n_columns, dtype=torch.bool, device=CPU)
    used[crowded] = False
    return TreeInput(table, used, maps)


def _derive(data: Dataset, column: int, seed: int, by_size: bool) -> list[tuple[Tensor, Tensor]]:
    """Pairs of a number for each level and one for each training row.

    This runs on the host, whose `bincount` needs no atomics.
    """
    n_rows, n_levels = data.table.n_rows, data.table.levels[column] + 1
    codes = data.table.to(CPU).column(column).nan_to_num(n_levels - 1).long()
    weights = codes.new_ones(n_rows).double() if data.weights is None else data.weights.cpu()
    weights = weights / ranks.most(weights.max())
    # So that they sum to the rows that they are worth.
    weights *= ranks.total(weights.sum()) / ranks.total(weights.square().sum())
    # A group stays in one fold, or a column that names it would seem to tell about new groups.
    units = torch.from_numpy(
        np.arange(n_rows) + ranks.first_row(n_rows) if data.groups is None else data.groups
    )
    cells = draw_below(seed, units, _FOLDS) * n_levels + codes

    def by_fold(amounts: Tensor) -> Tensor:
        # Whole numbers have one sum in any order, so levels that tie do so on any number of ranks.
        unit = power_of_two(exponent(ranks.total(amounts.abs().sum())).clamp(min=-900) - _BITS)
        sums = cells.bincount((amounts / unit).round_(), _FOLDS * n_levels)
        return ranks.add_up(sums).view(_FOLDS, n_levels) * unit

    sizes = by_fold(weights)
    size, pairs = sizes.sum(0), []
    for signal in _signals(data):
        signal = signal / ranks.most(signal.abs().max()).clamp(min=1e-300)
        signal = signal - ranks.total((signal * weights).sum()) / ranks.total(weights.sum())
        sums = by_fold(signal * weights)
        total = sums.sum(0)
        prior = _prior_weight(total, size, ranks.total(float((signal * signal * weights).sum())))
        if prior is not None:
            out_of_fold = (total - sums) / (size - sizes + prior)
            pairs.append((total / (size + prior), out_of_fold.view(-1)[cells]))
    if by_size and not pairs:  # Common levels may still matter together with other columns.
        rank = size.argsort(stable=True).argsort().double() * (size >= _COMMON_LEVEL)
        pairs.append((rank, rank[codes]))
    return pairs


def _signals(data: Dataset) -> list[Tensor]:
    """The target as a few numbers for each row: its outputs or classes, or random mixes of them."""
    target = data.target.cpu()
    width = data.n_classes or target.shape[1]
    if width <= _MAX_SIGNALS:
        mixes = torch.eye(width, dtype=torch.float64, device=CPU)[int(data.n_classes == 2) :]
    else:
        mixes = draw(0, torch.arange(_MAX_SIGNALS * width, device=CPU)).double() / LOW_32 - 0.5
    return [mix[target] if data.n_classes else target @ mix for mix in mixes.view(-1, width)]


def _prior_weight(totals: Tensor, sizes: Tensor, squares: float) -> float | None:
    """How many rows' worth to shrink a level's mean by, from a one-way analysis of variance.

    None if the levels differ by no more than chance: three standard errors of the F statistic.
    """
    totals, sizes = totals[sizes > 0], sizes[sizes > 0]
    n_rows, explained = float(sizes.sum()), float((totals * totals / sizes).sum())
    between_dof, within_dof = len(sizes) - 1, n_rows - len(sizes)
    if between_dof < 1 or within_dof < 0.5:
        return None
    between, within = explained / between_dof, max(squares - explained, 0.0) / within_dof
    if between <= within * (1 + 3 * (2 / between_dof + 2 / within_dof) ** 0.5):
        return None
    typical_size = (n_rows - float((sizes * sizes).sum()) / n_rows) / between_dof
    return max(within * typical_size / (between - within), 1e-9)
