"""How much worse trees do when a group of features comes from another row."""

import torch
from torch import Tensor

from torchens.trees.engines.tensor.walk import step
from torchens.trees.layout import Swaps, Trees
from torchens.trees.rules import draw
from torchens.trees.runs import starts_of


def pair_unused(counts: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    tree, rows = (counts == 0).nonzero().unbind(1)
    rows = rows[((tree << 32) | draw(keys[tree], rows)).argsort()]  # A key's draws never tie.
    sizes = (counts == 0).sum(1)
    place = torch.arange(len(rows), device=rows.device) - (sizes.cumsum(0) - sizes)[tree]
    sizes = sizes & ~1
    return rows[place < sizes[tree]], starts_of(sizes)


def add_rises(trees: Trees, x: Tensor, swaps: Swaps, rises: Tensor, max_cells: int) -> None:
    n_samples = len(swaps.rows)
    owners = torch.repeat_interleave(swaps.starts.diff(), output_size=n_samples)
    size = max(1, max_cells // (trees.depth * max(1, swaps.targets.shape[1])))
    for first in range(0, n_samples, size):
        tree, rows, donors = (t[first : first + size] for t in (owners, swaps.rows, swaps.donors))
        exits, forks = _walk_own(trees, x, tree, rows, donors, swaps.groups)
        before = _errors(trees, swaps, tree, rows, exits)

        # A group may part from one path at several nodes, and is walked once.
        forks = forks.sort(dim=1).values
        sample, place = (forks[:, 1:] != forks[:, :-1]).nonzero().unbind(1)
        group, tree, rows, donors = (
            forks[sample, place + 1],
            *(t[sample] for t in (tree, rows, donors)),
        )
        node = roots = trees.node_starts[tree]
        for _ in range(trees.depth):
            feature = trees.feature[node]
            source = torch.where(swaps.groups[feature] == group, donors, rows)
            node, exits = step(trees, roots, node, x[source, feature])
        change = _errors(trees, swaps, tree, rows, exits) - before[sample]
        rises.view(-1).index_add_(0, tree * rises.shape[1] + group, change)


def _walk_own(
    trees: Trees, x: Tensor, tree: Tensor, rows: Tensor, donors: Tensor, groups: Tensor
) -> tuple[Tensor, Tensor]:
    """Each row's last link, and (rows, 1 + depth) groups where its donor turns off, or -1."""
    node = roots = trees.node_starts[tree]
    forks = [torch.full_like(rows, -1)]
    for _ in range(trees.depth):
        feature = trees.feature[node]
        _, other = step(trees, roots, node, x[donors, feature])
        node, link = step(trees, roots, node, x[rows, feature])
        forks.append(torch.where(other == link, -1, groups[feature]))
    return link, torch.stack(forks, dim=1)


def _errors(trees: Trees, swaps: Swaps, tree: Tensor, rows: Tensor, exits: Tensor) -> Tensor:
    code = -1 - trees.links.reshape(-1)[exits].long()
    leaf = trees.value_starts[tree] + code - trees.n_classes
    if trees.n_classes == 0:
        misses = trees.values[leaf] * swaps.scale - swaps.targets[rows] * swaps.scale
        return (misses * misses).long().sum(1)
    if len(trees.values):
        code = torch.where(code < trees.n_classes, code, trees.values.argmax(1)[leaf.clamp(min=0)])
    return (code != swaps.labels[rows]).long()
