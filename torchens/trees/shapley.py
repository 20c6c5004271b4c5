"""Sharing the output of packed trees out among a table's columns."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from torchens.core.combining import as_votes
from torchens.data.table import CPU, Table
from torchens.trees.engines import engine_for
from torchens.trees.engines.tensor.shapley import leaf_paths
from torchens.trees.layout import Game, Trees
from torchens.trees.packed import PackedTrees

type Explained = tuple[Tensor, Tensor]  # Values (rows, columns, outputs) and their base (outputs,).

MOST_ENUMERATED = 14  # Columns, whose subsets are all tried.
_CELLS = 1 << 22


def explain_sum(
    packed: PackedTrees, table: Table, weights: Tensor, vote: bool = False
) -> Explained:
    """For a weighted sum of the members' outputs, or of their votes."""
    trees, maps, engine = packed.trees, packed.maps, engine_for(table.device)
    if vote:
        trees = trees._replace(values=as_votes(trees.values.argmax(1), trees.n_classes))
    is_pair = trees.n_classes == 2  # What one class gains, the other loses.
    players, terms = _players(packed)
    width = 1 if is_pair else trees.values.shape[1]
    game = Game(weights.contiguous(), players, packed.n_columns + len(terms), width)

    def share_out(_: slice, x: Tensor) -> Tensor:
        values = engine.shapley_values(trees, maps.derive(x), game)
        values = _by_column(values, terms)
        return torch.cat([values, 0 - values], dim=2) if is_pair else values

    cells = maps.cells_for(table.n_columns, engine.prediction_cells // (width * trees.n_groups))
    return table.map_rows(share_out, cells), _mean_output(trees, weights).to(table.device)


def explain_combined(
    packed: PackedTrees, table: Table, combine: Callable[[Tensor], Tensor]
) -> Explained:
    """For any rule on (trees, rows, outputs), such as a median, by trying every set of columns."""
    trees, (players, terms) = packed.trees, _players(packed)
    used = players[trees.feature].unique()
    if len(used) > MOST_ENUMERATED:
        raise ValueError(
            f"Exact SHAP values of a median need every subset of the {len(used)} columns that its "
            f"trees read, and {MOST_ENUMERATED} is the most. Use permutation_importance."
        )
    n_sets, width = 1 << len(used), trees.values.shape[1]
    chunks = list(
        leaf_paths(
            trees, torch.searchsorted(used, players), min(_CELLS, _CELLS // n_sets * trees.depth**2)
        )
    )
    credits, bases = _credits(len(used), trees.values), []

    def share_out(_: slice, x: Tensor) -> Tensor:
        x, own = packed.maps.derive(x), trees.values.new_zeros(trees.n_trees, len(x), n_sets, width)
        for paths in chunks:
            shares = paths.shares[None]
            z, o = (
                part.new_ones(*part.shape[:2], len(used))
                .scatter_reduce_(2, paths.players.expand_as(part), part, "prod")
                .transpose(0, 1)
                for part in (shares, paths.followed(trees, x))
            )
            reached = paths.values[:, None, None].expand(-1, len(x), 1, -1)
            for j in range(len(used)):  # Bit j of a set says whether column j is known.
                reached = torch.cat([reached * part[..., j, None, None] for part in (z, o)], dim=2)
            own.index_add_(0, paths.tree, reached)
        worth = combine(own.flatten(1, 2)).view(len(x), n_sets, width)
        bases.append(worth[0, 0].clone())
        values = worth.new_zeros(len(x), packed.n_columns + len(terms), width)
        return _by_column(values.index_copy_(1, used, credits @ (worth - worth[:, :1])), terms)

    n_rows = max(1, _CELLS // (n_sets * width * len(trees.leaf_weights)))
    return table.map_rows(share_out, n_rows * table.n_columns), bases[0]


def _credits(n_players: int, like: Tensor) -> Tensor:
    """Shapley's weight of each set's worth in each player's value, as (players, sets)."""
    sets, bits = (torch.arange(size, device=like.device) for size in (1 << n_players, n_players))
    has = sets >> bits[:, None] & 1
    by_others = like.new_tensor(
        [1 / n_players / math.comb(n_players - 1, k) for k in range(n_players)]
    )
    return by_others[has.sum(0) - has] * (2 * has - 1)


def _players(packed: PackedTrees) -> tuple[Tensor, Tensor]:
    """The player of each feature: its column, or an oblique mix itself. Also the mixes' columns."""
    maps, players = packed.maps, packed.maps.columns_read(packed.n_columns)[:, 0].clone()
    mixes = maps.is_mix().nonzero()[:, 0] if maps.terms.shape[1] else players[:0]
    players[packed.n_columns + mixes] = packed.n_columns + torch.arange(
        len(mixes), device=mixes.device
    )
    return players, maps.terms[mixes]


def _by_column(values: Tensor, terms: Tensor) -> Tensor:
    """Divide the value of each mix evenly among its terms."""
    own, mixed = values.split([values.shape[1] - len(terms), len(terms)], dim=1)
    for columns in terms.T:
        own.index_add_(1, columns, mixed, alpha=1 / terms.shape[1])
    return own


def _mean_output(trees: Trees, weights: Tensor) -> Tensor:
    """The weighted sum of each tree's mean leaf. Floats are summed on the host, in order."""
    trees, weights = trees.to(CPU), weights.cpu().repeat_interleave(trees.n_groups)
    tree = torch.repeat_interleave(trees.node_starts.diff() + 1)
    amounts = trees.leaf_weights.double()
    amounts *= (weights / tree.bincount(amounts))[tree]
    codes, n_classes = ~trees.links[trees.links < 0].long(), trees.n_classes
    cells = codes + torch.where(codes < n_classes, 0, trees.value_starts[tree])
    pure, mixed = cells.bincount(amounts, n_classes + len(trees.values)).tensor_split([n_classes])
    group = torch.repeat_interleave(trees.value_starts.diff()) % trees.n_groups
    means = trees.values.new_zeros(trees.n_groups, trees.values.shape[1])
    means.index_add_(0, group, trees.values * mixed[:, None])
    return means.view(-1) + (pure if n_classes else 0)
