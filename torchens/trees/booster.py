"""Boosted trees: the state of one model as it grows, and packing its rounds."""

from contextlib import ExitStack
from typing import NamedTuple

import torch
from torch import Tensor

from torchens import ranks
from torchens.data.dataset import Dataset
from torchens.data.limits import check_room_for_scores
from torchens.data.memory import return_freed_memory
from torchens.data.table import CPU
from torchens.trees.binning import BinnedTable
from torchens.trees.engines.tensor.boosting import Losses
from torchens.trees.frontier import feature_orders
from torchens.trees.layout import Boosting, NewtonRule, Trees
from torchens.trees.packed import join
from torchens.trees.quantise import MAX_REPEATS, has_whole_weights, whole_weights
from torchens.trees.runs import starts_of
from torchens.trees.thinning import sparse_where_thin
from torchens.trees.trainer import TreeRows

_SLOT_NODES = 1 << 15  # Rounds are packed together once they could have this many nodes.
_SCORE_BYTES = 16  # A raw score, a gradient and a Hessian.


class Objective(NamedTuple):
    """What the engine needs to know about a loss."""

    kind: int  # One of those in `newton`.
    n_outputs: int
    unit: float
    has_unit_hessians: bool


class BoostingRows(TreeRows):
    """Rows that are binned once, for the models of every fold and the final one."""

    def __init__(
        self,
        data: Dataset,
        seed: int,
        max_bins: int,
        shape: tuple[int, int],
        known: Dataset | None = None,
        oblique: bool = False,
    ) -> None:
        """`shape` is a round's trees and outputs.

        Only the weighted rows of `known`, if it is given, lend their labels to statistics.
        """
        check_room_for_scores(data.table.n_rows, shape[1], _SCORE_BYTES, data.table.device)
        super().__init__(known or data, seed, oblique)
        may_thin = self.table.device == CPU and not ranks.shares_rows()  # Ranks need one layout.
        table = sparse_where_thin(self.table) if may_thin else self.table
        self.binned = BinnedTable(table, self.used, data.weights, max_bins, self.engine)
        self.rounds, self.n_trees = self.engine.boost(self.binned.bins, *shape), shape[0]
        if table.is_stored:
            self.rounds.save_memory()
            self.binned.forget_cells()
        self.feature_orders = feature_orders(seed, len(self.binned.columns), self.table.device)
        derived_from = torch.cat(
            [torch.arange(data.table.n_columns, device=self.table.device), self.maps.source]
        )
        self.source_columns = derived_from[self.binned.columns]


class Booster(ExitStack):
    """One model. Every row goes down its trees; those with `weights` are also learned from."""

    def __init__(
        self,
        rows: BoostingRows,
        rule: NewtonRule,
        objective: Objective,
        weights: Tensor,
        held_weights: Tensor | None,
    ) -> None:
        super().__init__()
        self.rows, self.n_rounds, self._parts, self._n_packed = rows, 0, list[Trees](), 0
        self._n_seen = 0
        self.state = _new_state(rows, rule, objective, weights, held_weights)
        self._stepper = self.enter_context(rows.rounds.stepper(self.state))
        if rows.table.is_stored:  # The kernels may just have been compiled.
            return_freed_memory()

    @property
    def values(self) -> Tensor:
        """The leaves (trees, leaves, outputs) of the round that was grown and is not yet added."""
        return self.state.values[self.n_rounds - self._n_packed]

    def derive(self) -> Losses:
        """Derive a loss that the engine knows at `raw`, and sum it as `add` does."""
        return self._stepper.add(-1)

    def grow(self, key: int, is_random: bool, then_add: bool) -> Losses:
        if self.n_rounds - self._n_packed == self.state.shapes.shape[0]:
            self._pack()
        losses = self._stepper.grow(self.n_rounds - self._n_packed, key, is_random, then_add)
        self.n_rounds += then_add
        return losses

    def add(self) -> None:
        self._stepper.add(self.n_rounds - self._n_packed)
        self.n_rounds += 1

    def latest(self) -> Trees:
        """The rounds that were added since this was last called."""
        first, self._n_seen = self._n_seen, len(self.take_trees())
        return self._parts[-1] if first == self._n_seen - 1 else join(self._parts[first:])

    def take_trees(self) -> list[Trees]:
        if self.n_rounds > self._n_packed:
            self._pack()
        return self._parts

    def _pack(self) -> None:
        state, slots = self.state, slice(self.n_rounds - self._n_packed)
        sizes, depths = state.shapes[slots].flatten(0, 1).unbind(1)
        places = torch.arange(state.values.shape[2], device=sizes.device)
        nodes = (places[:-1] < sizes[:, None]).flatten().nonzero()[:, 0]
        leaves = (places <= sizes[:, None]).flatten().nonzero()[:, 0]
        node_starts = starts_of(sizes)
        weights = state.leaf_weights[slots]
        trees = Trees(
            node_starts=node_starts,
            value_starts=node_starts + torch.arange(len(node_starts), device=sizes.device),
            **self.rows.binned.decode(state.tests.view(-1, 4).index_select(0, nodes)),
            links=state.links.view(-1, 2).index_select(0, nodes),
            gain=state.gains.view(-1).index_select(0, nodes).float(),
            values=state.values.flatten(0, 2).index_select(0, leaves),
            leaf_weights=ranks.add_up(weights.sum(2)).view(-1).index_select(0, leaves).float(),
            n_classes=0,
            n_groups=self.rows.n_trees,
            has_subsets=self.rows.has_subsets,
            depth=int(depths.max()),
        )
        weights.zero_()
        self._parts, self._n_packed = [*self._parts, trees], self.n_rounds


def _new_state(
    rows: BoostingRows, rule: NewtonRule, objective: Objective, weights: Tensor, held: Tensor | None
) -> Boosting:
    target = rows.data.target
    n_rows = len(weights)
    n_trees = rows.n_trees
    n_outputs = objective.n_outputs
    n_all = ranks.total(n_rows)
    n_leaves = min(
        rule.max_leaves or n_all, 1 << min(rule.max_depth, 30), n_all // rule.min_samples_leaf
    )
    n_nodes, has_repeats = max(1, n_leaves - 1), has_whole_weights(weights)
    slots = max(1, _SLOT_NODES // (n_trees * n_nodes)), n_trees
    least, most = torch.stack(weights.aminmax()).tolist()
    hessians_count = objective.has_unit_hessians and has_repeats and ranks.most(most) == 1

    def empty(*shape: int, dtype: torch.dtype = torch.float64) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=target.device)

    is_regression = target.is_floating_point()
    return Boosting(
        rule=rule,
        loss=objective.kind,
        unit=objective.unit,
        has_counts=rule.min_samples_leaf > 1 and not (hessians_count and rule.l2 < MAX_REPEATS),
        has_repeats=has_repeats,
        is_even=least == most == 1,
        first_row=ranks.first_row(n_rows),
        feature_orders=rows.feature_orders,
        labels=empty(0, dtype=torch.int64) if is_regression else target,
        targets=target.T.contiguous() if is_regression else empty(0, 0),
        weights=weights,
        whole_weights=(weights if has_repeats else whole_weights(weights.double(), 30)).int(),
        held_weights=weights[:0] if held is None else held,
        raw=empty(n_outputs, n_rows),
        gradients=empty(n_outputs, n_rows, dtype=torch.float32),
        hessians=empty(n_outputs, n_rows, dtype=torch.float32).fill_(1),
        leaf_of=empty(n_trees, n_rows, dtype=torch.int32),
        bounds=empty(n_trees, n_nodes + 1, 2).zero_(),
        shapes=empty(*slots, 2, dtype=torch.int64),
        tests=empty(*slots, n_nodes, 4, dtype=torch.int64),
        gains=empty(*slots, n_nodes),
        links=empty(*slots, n_nodes, 2, dtype=torch.int32),
        values=empty(*slots, n_nodes + 1, n_outputs // n_trees),
        leaf_weights=empty(*slots, rows.rounds.n_parts, n_nodes + 1, dtype=torch.int32).zero_(),
    )
