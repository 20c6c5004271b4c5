"""One shallow tree on rows that ranks share out: each level's histograms are summed over them."""

from itertools import count

import torch
from torch import Tensor

from torchens import ranks
from torchens.trees import rules
from torchens.trees.engines import Engine
from torchens.trees.engines.tensor import splits
from torchens.trees.grower import Grower, Limits
from torchens.trees.layout import FEATURE, GAIN, GAP_BIN, HIGH, LOW, MIDDLE, Bins, SparseBins, Trees
from torchens.trees.quantise import whole_weights

_MOST_DEPTH = 8  # A level's histograms are dense.


class SharedGrower(Grower):
    """Its trees are those that one process grows on all the rows."""

    def _lay_out(self, bins: SparseBins) -> Bins:
        return Engine.lay_out(self.engine, bins)  # Its search is the tensor engine's.

    def _set_limits(self, limits: Limits) -> None:
        if limits.max_leaves or limits.rule.is_random or limits.min_weight_share:
            ranks.refuse("A tree with max_leaf_nodes, min_weight_fraction_leaf or random splits")
        if limits.max_depth is None or limits.max_depth > _MOST_DEPTH:
            ranks.refuse(f"A tree without a max_depth of at most {_MOST_DEPTH}")
        super()._set_limits(limits)

    def grow(self, weights: Tensor, keys: Tensor) -> Trees:
        (exact,), levels = weights, []
        counts, growth = whole_weights(exact, bits=30), self._plant(keys.new_ones(1, 1).int())
        row = counts.nonzero()[:, 0]
        node, exact = torch.zeros_like(row), exact.double() / ranks.most(exact.max())
        for depth in count():
            nodes = splits.describe(growth, row, node, counts[row], len(keys))
            found = splits.best_tests(growth, nodes, keys, depth != self.max_depth, 1 << 22)
            levels.append((found, self._values(nodes, exact[row]), nodes.totals[:, 1]))
            is_split = found[:, FEATURE] >= 0
            if not is_split.any():
                break
            child = 2 * (is_split.cumsum(0) - 1)[node] + splits.sides(growth, nodes, found)
            row, node = row[is_split[node]], child[is_split[node]]
            keys = rules.draw(keys[is_split, None], torch.arange(2, device=keys.device)).flatten()
        found, values, totals = map(torch.cat, zip(*levels, strict=True))
        return self._tree(found, values, totals, depth)

    def _values(self, nodes: splits.Nodes, weights: Tensor) -> Tensor:
        """Each node's class shares or mean targets, from exact weights."""
        n_classes, weights = self.rule.n_classes, weights.clamp(min=1e-290)
        width = n_classes or self.targets.shape[1]
        order = self.engine.group(nodes.node, len(nodes.totals))
        node, row, weights = nodes.node[order], nodes.row[order], weights[order]
        starts = torch.searchsorted(node, torch.arange(len(nodes.totals) + 1, device=row.device))
        if n_classes:
            sums = ranks.add_up(
                self.engine.sum_runs(weights, node, starts, self.labels[row], width)
            )
            return sums / sums.sum(1, keepdim=True)
        amounts = (self.targets[row] - nodes.least[node]) * weights[:, None]
        amounts = torch.cat([amounts, weights[:, None]], 1)
        sums = ranks.add_up(self.engine.sum_runs(amounts, node, starts, None, width + 1))
        return (nodes.least + sums[:, :-1] / sums[:, -1:]) * self.unit

    def _tree(self, found: Tensor, values: Tensor, weights: Tensor, depth: int) -> Trees:
        """From its nodes in level order, so that all but the root are in the order of its links."""
        is_split, n_classes = found[:, FEATURE] >= 0, self.rule.n_classes
        tests, gains = found[is_split, :MIDDLE], rules.from_bits(found[is_split, GAIN]).clamp(min=0)
        children = torch.arange(1, len(found), device=found.device)
        if not depth:  # A tree that never splits sends every row left.
            tests = GAP_BIN * (torch.arange(4, device=found.device) == HIGH)[None]
            children, gains = found.new_zeros(2), values.new_zeros(1)
        is_leaf, label = ~is_split[children], found[children, LOW]
        is_mixed = is_leaf & (label < 0)
        code = torch.where(is_mixed, n_classes + is_mixed.cumsum(0) - 1, label)
        links = torch.where(is_leaf, ~code, is_split.cumsum(0)[children] - 1)
        weights = weights[children[is_leaf]].float()
        weights[1] *= depth > 0
        return Trees(
            node_starts=found.new_tensor([0, len(tests)]),
            value_starts=found.new_tensor([0, int(is_mixed.sum())]),
            **self.binned.decode(tests),
            links=links.view(-1, 2).int(),
            gain=(gains / gains.sum()).nan_to_num_(0.0).float(),
            values=values[children[is_mixed]],
            leaf_weights=weights,
            n_classes=n_classes,
            n_groups=1,
            has_subsets=self.has_subsets,
            depth=max(depth, 1),
        )
