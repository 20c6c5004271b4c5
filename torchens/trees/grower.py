"""Growing classification and regression trees, one or a batch, on any engine."""

import math
from copy import copy
from typing import NamedTuple, Self

import torch
from torch import Tensor

from torchens import ranks
from torchens.data.dataset import Dataset
from torchens.data.limits import check_room_for_bins
from torchens.trees import rules
from torchens.trees.binning import BinnedTable
from torchens.trees.frontier import feature_orders, grow_frontier
from torchens.trees.layout import GAP_BIN, HIGH, Bins, Growth, SparseBins, SplitRule, Trees
from torchens.trees.leaf_draws import LeafDrawer
from torchens.trees.packed import join
from torchens.trees.quantise import whole_weights
from torchens.trees.runs import spread_runs, starts_of
from torchens.trees.trainer import TreeTrainer


class Limits(NamedTuple):
    rule: SplitRule
    max_depth: int | None
    max_leaves: int = 0  # Grow best first to this many.
    min_weight_share: float = 0.0  # Of a tree's weight, in each leaf.


class Grower(TreeTrainer):
    drawer: LeafDrawer | None = None  # Shown the rows in the leaves of regression trees.

    def __init__(
        self,
        data: Dataset,
        seed: int,
        limits: Limits,
        max_bins: int,
        oblique: bool = False,
    ) -> None:
        n_dense = int((~data.table.sparse_columns()).sum())
        check_room_for_bins(data.table.n_rows, n_dense, data.table.device)
        super().__init__(data, seed, oblique)
        self.binned = BinnedTable(self.table, self.used, data.weights, max_bins, self.engine)
        self.bins = self._lay_out(self.binned.bins)
        self.feature_orders = feature_orders(seed, len(self.bins.n_bins), data.table.device)
        self._set_limits(limits)
        self._set_target(data.target)

    def retuned(self, limits: Limits) -> Self:
        twin = copy(self)
        twin._set_limits(limits)
        return twin

    def varied(self, columns: list[int] | None, target: Tensor | None) -> Self:
        twin, orders = copy(self), self.feature_orders
        if columns is not None:
            is_usable = self.may_read(columns)[self.used].to(orders.device)
            twin.feature_orders = orders[is_usable[orders]].view(len(orders), -1)
        if target is not None:
            twin._set_target(target)
        return twin

    def _lay_out(self, bins: SparseBins) -> Bins:
        return self.engine.lay_out(bins)

    def _set_limits(self, limits: Limits) -> None:
        rule, self.max_depth, self.max_leaves, self.min_weight_share = limits
        n_features, n_columns = len(self.bins.n_bins), self.data.table.n_columns
        count = rule.max_features
        if count == n_columns:  # All, though some became several.
            count = n_features
        elif self.maps.terms.shape[1]:  # There are many more mixes than columns.
            count = round(count * math.sqrt(n_features / n_columns))
        self.rule = rule._replace(max_features=count)

    def _set_target(self, target: Tensor) -> None:
        if self.data.n_classes:
            self.labels, self.unit = target.int(), target.new_ones(1).double()
            self.targets = self.unit.new_empty(0, 0)
        else:  # Targets near 1 keep their squares finite; a power of two changes no digit.
            self.unit = rules.power_of_two(
                rules.exponent(ranks.most(target.abs().max())).clamp(max=1023)
            )
            self.labels, self.targets = self.binned.columns[:0], target / self.unit

    def grow(self, weights: Tensor, keys: Tensor) -> Trees:
        # Best-first growth ranks the nodes of one tree, and a share is of one tree's weight.
        if (self.max_leaves or self.min_weight_share) and len(keys) > 1:
            return join(list(map(self.grow, weights.split(1), keys.split(1))))
        growth = self._plant(weights)
        starts, stops = growth.tree_starts[:-1], growth.tree_starts[1:]
        trees = torch.arange(len(keys), device=keys.device)
        frontier = torch.stack([starts, stops, trees, 2 * starts, keys], dim=1)
        depth = grow_frontier(self.engine.start(growth), frontier, self.max_depth, self.max_leaves)
        return self._harvest(growth, weights, keys, depth)

    def _plant(self, weights: Tensor) -> Growth:
        counts = whole_weights(weights, bits=30).int() if weights.is_floating_point() else weights
        samples, starts = self.engine.list_samples(counts)
        least = math.ceil(self.min_weight_share * int(counts.sum())) if self.min_weight_share else 0
        growth = Growth(
            self.bins,
            self.has_subsets,
            self.rule._replace(min_weight_leaf=least),
            self.labels,
            self.targets,
            self.feature_orders,
            samples,
            starts,
            n_nodes=starts.new_zeros(len(weights)),
            tests=starts.new_empty(len(samples), 4),
            gains=self.unit.new_empty(len(samples)),
            links=samples.new_empty(2 * len(samples)),
            leaf_starts=samples.new_empty(2 * len(samples)),
            leaf_stops=samples.new_empty(len(samples)),
        )
        # A tree that never splits keeps this first node, which sends every row left.
        growth.tests[starts[:-1]] = GAP_BIN * (torch.arange(4, device=starts.device) == HIGH)
        growth.gains[starts[:-1]] = 0.0
        growth.leaf_starts[2 * starts[:-1] + 1] = starts[:-1].int()
        return growth

    def _harvest(self, growth: Growth, weights: Tensor, keys: Tensor, depth: int) -> Trees:
        """Pack the grown nodes, with thresholds as values and with the leaves' outputs."""
        n_classes, sizes = self.rule.n_classes, growth.n_nodes.clamp(min=1)
        tree, nodes = spread_runs(growth.tree_starts[:-1], sizes)
        node_starts = starts_of(sizes)
        links, gains = growth.links.view(-1, 2).index_select(0, nodes), growth.gains[nodes]
        roots = node_starts[:-1]
        links[roots, 1] = torch.where(growth.n_nodes == 0, links[roots, 0], links[roots, 1])

        leaves = (links.view(-1) < 0).nonzero()[:, 0]
        leaf_weights = _leaf_weights(growth, nodes, leaves, roots)
        mixed = leaves[links.view(-1).index_select(0, leaves) < -n_classes] if n_classes else leaves
        owner, value_starts = tree[mixed >> 1], torch.searchsorted(mixed, 2 * node_starts)
        firsts = (~links.view(-1)[mixed]).long() - n_classes
        number = torch.arange(len(mixed), device=mixed.device) - value_starts[owner]
        links.view(-1)[mixed] = ~(n_classes + number).int()
        values = self._leaf_values(growth, firsts, owner, weights, keys)

        gains = gains.clamp(min=0)
        tree_gains = torch.segment_reduce(gains, "sum", offsets=node_starts, unsafe=True)
        return Trees(
            node_starts=node_starts,
            value_starts=value_starts,
            **self.binned.decode(growth.tests.index_select(0, nodes)),
            links=links,
            gain=(gains / tree_gains[tree]).nan_to_num_(0.0).float(),
            values=values,
            leaf_weights=leaf_weights,
            n_classes=n_classes,
            n_groups=1,
            has_subsets=self.has_subsets,
            depth=max(depth, 1),
        )

    def _leaf_values(
        self, growth: Growth, firsts: Tensor, owner: Tensor, weights: Tensor, keys: Tensor
    ) -> Tensor:
        """Class shares or mean targets of the leaves that start at `firsts`, from exact weights."""
        sizes, n_classes = growth.leaf_stops[firsts] - firsts, self.rule.n_classes
        (leaf, slots), starts = spread_runs(firsts, sizes), starts_of(sizes)
        rows, weight = growth.samples.index_select(0, slots).unbind(1)
        if weights.is_floating_point():
            weight = (weights[owner[leaf], rows] / weights.max()).clamp_(min=1e-290)
        weight, sum_runs = weight.double(), self.engine.sum_runs
        if n_classes:
            sums = sum_runs(weight, leaf, starts, self.labels[rows], n_classes)
            return sums / sums.sum(1, keepdim=True)
        base = self.targets[growth.samples[firsts, 0]]  # Makes a pure leaf's value exact.
        amounts = (self.targets[rows] - base[leaf]) * weight[:, None]
        totals = sum_runs(weight[:, None], leaf, starts, None, 1)
        means = (base + sum_runs(amounts, leaf, starts, None, base.shape[1]) / totals) * self.unit
        if self.drawer is not None:
            self.drawer.add(keys, owner, means, rows, weight, leaf, starts)
        return means


def _leaf_weights(growth: Growth, nodes: Tensor, leaves: Tensor, roots: Tensor) -> Tensor:
    """The weight at some links of these nodes. A leaf is a run of samples."""
    starts = growth.leaf_starts.view(-1, 2).index_select(0, nodes).view(-1).index_select(0, leaves)
    running = roots.new_zeros(len(growth.samples) + 1)
    torch.cumsum(growth.samples[:, 1], 0, dtype=torch.int64, out=running[1:])
    stops = growth.leaf_stops.index_select(0, starts)
    weights = (running.index_select(0, stops) - running.index_select(0, starts)).float()
    weights[roots + torch.arange(1, len(roots) + 1, device=roots.device)] *= growth.n_nodes > 0
    return weights
