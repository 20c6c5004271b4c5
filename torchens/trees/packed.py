"""All the trees of a model as a few flat tensors in one module."""

from typing import Any, Self

import torch
from torch import Tensor

from torchens.core.component import Component
from torchens.core.metrics import top_class
from torchens.data.table import LazyBlock, Table
from torchens.trees.derived import LevelMaps
from torchens.trees.engines import engine_for
from torchens.trees.engines.tensor.walk import member_outputs
from torchens.trees.layout import MAX_SUBSET_LEVELS, SUBSET, Trees
from torchens.trees.runs import spread_runs, starts_of

_USUAL_DEPTH = 64
_NODE_FIELDS = ("feature", "threshold", "flags", "links", "gain")
_CACHED_NODES = 1 << 16
_NARROWED_CELLS, _CELLS_PER_NODE = 1 << 20, 256


def window(trees: Trees, span: slice) -> Trees:
    """Some of the members, on the same arrays. It is for prediction, and costs no wait or copy."""
    start, stop, _ = span.indices(trees.n_members)
    ends = slice(start * trees.n_groups, stop * trees.n_groups + 1)
    return trees._replace(
        node_starts=trees.node_starts[ends], value_starts=trees.value_starts[ends]
    )


def select(trees: Trees, span: slice) -> Trees:
    """Some of the members, on views that hold nothing else."""
    first, trees = span.indices(trees.n_members)[0] * trees.n_groups, window(trees, span)
    nodes, values = (slice(int(s[0]), int(s[-1])) for s in (trees.node_starts, trees.value_starts))
    return trees._replace(
        node_starts=trees.node_starts - nodes.start,
        value_starts=trees.value_starts - values.start,
        values=trees.values[values],
        leaf_weights=trees.leaf_weights[nodes.start + first : nodes.stop + first + trees.n_trees],
        **{name: getattr(trees, name)[nodes] for name in _NODE_FIELDS},
    )


def join(parts: list[Trees]) -> Trees:
    """Join trees, emptying `parts` a field at a time so that no two whole copies are held."""
    fields = dict(zip(Trees._fields, zip(*parts, strict=True), strict=True))
    parts.clear()

    def starts(name: str) -> Tensor:
        return starts_of(torch.cat([part.diff() for part in fields[name]]))

    return Trees(
        node_starts=starts("node_starts"),
        value_starts=starts("value_starts"),
        n_classes=fields["n_classes"][0],
        n_groups=fields["n_groups"][0],
        has_subsets=any(fields["has_subsets"]),
        depth=max(fields["depth"]),
        **{name: torch.cat(fields.pop(name)) for name in (*_NODE_FIELDS, "values", "leaf_weights")},
    )


def sum_trees(
    trees: Trees,
    table: Table,
    weights: Tensor,
    vote: bool = False,
    skip: Tensor | None = None,
    maps: LevelMaps | None = None,
) -> Tensor:
    """The weighted sum (rows, outputs) of the trees' outputs, or of their votes for a class."""
    engine = engine_for(table.device)
    cells = engine.prediction_cells

    is_plain = len(table.blocks) == 1 and (maps is None or maps.source.shape[0] == 0)
    if is_plain and not isinstance(table.blocks[0], Tensor | LazyBlock):
        trees, table = _on_columns_read(trees, table)
        sums = engine.sum_sparse_trees(trees, table.blocks[0], weights) if skip is None else None
        if sums is not None:
            return sums
        cells //= 4  # Its trees are deep, and come back to each row often: it must stay in cache.

    def sum_rows(rows: slice, x: Tensor) -> Tensor:
        x = x if maps is None else maps.derive(x)
        return engine.sum_trees(trees, x, weights, vote, None if skip is None else skip[:, rows])

    return table.map_rows(
        sum_rows, cells if maps is None else maps.cells_for(table.n_columns, cells)
    )


def _on_columns_read(trees: Trees, table: Table) -> tuple[Trees, Table]:
    """A sparse table is made dense in pieces, which are fewer without the unread columns."""
    block: Any = table.blocks[0]
    if table.n_rows * table.n_columns < _NARROWED_CELLS + _CELLS_PER_NODE * len(trees.feature):
        return trees, table
    is_read = trees.feature.bincount() > 0
    read, places = is_read.nonzero()[:, 0].numpy(force=True), is_read.cumsum(0).int() - 1
    narrow = Table((block[:, read],), (0,) * len(read), table.device)
    return trees._replace(feature=places[trees.feature]), narrow


def answers_of(tree: Trees, table: Table, maps: LevelMaps | None = None) -> Tensor:
    """One member's class codes, or its (rows, outputs) values."""
    outputs = sum_trees(tree, table, tree.values.new_ones(1), maps=maps)
    return top_class(outputs) if tree.n_classes else outputs


def answers_by_member(trees: Trees, table: Table, maps: LevelMaps) -> Tensor:
    """Every member's class codes, (members, rows); or its values, (members, rows, outputs)."""
    each = (window(trees, slice(index, index + 1)) for index in range(trees.n_members))
    table = table.for_rereading()
    return torch.stack([answers_of(tree, table, maps) for tree in each])


def with_numbered_leaves(trees: Trees) -> Trees:
    """One member with an output for each tree: its leaf's place among its `leaf_weights`."""
    is_leaf, sizes = trees.links < 0, trees.node_starts.diff() + 1
    starts = starts_of(sizes)
    _, numbers = spread_runs(torch.zeros_like(sizes), sizes)
    return trees._replace(
        value_starts=starts,
        links=trees.links.masked_scatter(is_leaf, ~numbers.int()),
        values=numbers.double()[:, None],
        n_classes=0,
        n_groups=trees.n_trees,
    )


def true_depth(trees: Trees) -> int:
    links, roots = trees.links.numpy(force=True), trees.node_starts[:-1].numpy(force=True)
    nodes, depth = roots, 0
    while len(nodes):
        children = links.take(nodes, 0).ravel()
        (kept,) = (children >= 0).nonzero()
        roots, depth = roots[kept >> 1], depth + 1
        nodes = roots + children[kept]
    return depth


class PackedTrees(Component):
    """Trees, with the derived columns that they read beside a table's own."""

    n_columns: int
    n_groups: int

    @classmethod
    def of(cls, trees: Trees, maps: LevelMaps, n_columns: int) -> Self:
        packed = cls()
        packed._replace_fitted_state({**trees._asdict(), **maps._asdict(), "n_columns": n_columns})
        return packed

    @property
    def trees(self) -> Trees:
        state = {**vars(self), **self._buffers}
        return Trees(*[state[name] for name in Trees._fields])

    @property
    def n_members(self) -> int:
        return (self.node_starts.shape[0] - 1) // self.n_groups

    @property
    def maps(self) -> LevelMaps:
        state: dict[str, Any] = self._buffers
        return LevelMaps(*[state[name] for name in LevelMaps._fields])

    def select(self, span: slice) -> "PackedTrees":
        return PackedTrees.of(select(self.trees, span), self.maps, self.n_columns)

    def extended(self, trees: Trees, maps: LevelMaps) -> "PackedTrees":
        """These trees, then those. Trees fitted to other rows bring their own derived columns."""
        joined = self.maps if self.maps.ends_with(maps) else self.maps.then(maps)
        shift = (trees.feature >= self.n_columns).int() * (len(joined.source) - len(maps.source))
        trees, maps = trees._replace(feature=trees.feature + shift), joined
        return PackedTrees.of(join([self.trees, trees]), maps, self.n_columns)

    def total(self, table: Table, weights: Tensor, vote: bool, span: slice) -> Tensor:
        """The sum of the trees in `span`, each times its own of `weights`."""
        trees = self.trees if span == slice(None) else window(self.trees, span)
        return sum_trees(trees, table, weights[span], vote, maps=self.maps)

    def leaves(self, table: Table) -> Tensor:
        """A number for the leaf that each row reaches in each tree, as (rows, trees)."""
        engine, trees, maps = engine_for(table.device), self.trees, self.maps
        cells = maps.cells_for(table.n_columns, engine.prediction_cells)
        return table.map_rows(lambda _, x: engine.find_leaves(trees, maps.derive(x)).T, cells)

    def outputs(self, table: Table) -> Tensor:
        """Each tree's own output, as (trees, rows, outputs)."""
        return member_outputs(self.trees, self.leaves(table).T)

    def importances(self, weights: Tensor) -> Tensor:
        """Each column's share of the fall in impurity, as a weighted mean over the trees."""
        read = self.maps.columns_read(self.n_columns).cpu()  # A card's order of sums would vary.
        sizes = self.node_starts[:: self.n_groups].diff()
        is_even = bool((weights == 1).all())  # A forest has millions of nodes to spread them over.
        shares = self.gain if is_even else self.gain * weights.repeat_interleave(sizes)
        pieces = (own.cpu().split(max(_CACHED_NODES, len(read))) for own in (self.feature, shares))
        by_feature = torch.zeros(len(read), dtype=torch.float64, device=read.device)
        for features, gains in zip(*pieces, strict=True):
            by_feature += features.bincount(gains.double(), len(read))
        sums = read.flatten().bincount(by_feature.repeat_interleave(read.shape[1]), self.n_columns)
        return sums / sums.sum().clamp(min=torch.finfo(sums.dtype).tiny)

    def suits(self, n_columns: int, n_outputs: int) -> bool:
        return (self.n_columns, self.n_groups * self.values.shape[1]) == (n_columns, n_outputs)

    def set_extra_state(self, state: Tensor) -> None:
        is_sound = _is_well_formed(self.trees) and self.maps.is_sound(self.n_columns)
        if not (is_sound and _is_in_bounds(self)):
            raise ValueError("its trees are malformed, or point outside their arrays")
        if self.trees.depth > _USUAL_DEPTH:  # It is only a bound, but a walk may take every step.
            self.depth = max(_USUAL_DEPTH, true_depth(self.trees))


def _is_well_formed(trees: Trees) -> bool:
    n_nodes, n_trees, n_values = len(trees.feature), trees.n_trees, len(trees.values)
    expected = [
        (trees.node_starts, torch.int64, (n_trees + 1,)),
        (trees.value_starts, torch.int64, (n_trees + 1,)),
        (trees.feature, torch.int32, (n_nodes,)),
        (trees.threshold, torch.float64, (n_nodes,)),
        (trees.flags, torch.uint8, (n_nodes,)),
        (trees.links, torch.int32, (n_nodes, 2)),
        (trees.gain, torch.float32, (n_nodes,)),
        (trees.values, torch.float64, (n_values, trees.n_classes or trees.values.shape[1])),
        (trees.leaf_weights, torch.float32, (n_nodes + n_trees,)),
    ]
    divisions = [(trees.node_starts, n_nodes, 1), (trees.value_starts, n_values, 0)]
    return (
        type(trees.n_classes) is type(trees.n_groups) is type(trees.depth) is int
        and type(trees.has_subsets) is bool
        and n_trees >= trees.n_groups > 0 == n_trees % trees.n_groups
        and all(
            tensor.dtype == dtype and tensor.shape == shape for tensor, dtype, shape in expected
        )
        and all(
            starts[0] == starts.min() == 0
            and starts[-1] == starts.max() == size
            and (starts.diff() >= least).all()
            for starts, size, least in divisions
        )
    )


def _is_in_bounds(packed: PackedTrees) -> bool:
    """Kernels check no index, and every walk must end."""
    trees, source = packed.trees, packed.maps.source
    sizes = trees.node_starts.diff()
    tree = torch.repeat_interleave(sizes)[:, None]
    own = torch.arange(len(tree), device=tree.device)[:, None] - trees.node_starts[tree]
    is_later_node = (trees.links > own) & (trees.links < sizes[tree])
    is_leaf = (trees.links < 0) & (~trees.links < trees.n_classes + trees.value_starts.diff()[tree])
    masks = trees.threshold[(trees.flags & SUBSET) > 0]
    return bool(
        (is_later_node | is_leaf).all()
        and (trees.links + trees.node_starts[tree])[is_later_node].bincount(minlength=1).max() <= 1
        and (is_leaf.sum(1).cumsum(0)[trees.node_starts[1:] - 1] == (sizes + 1).cumsum(0)).all()
        and ((trees.leaf_weights >= 0) & trees.leaf_weights.isfinite()).all()
        and true_depth(trees) <= trees.depth < 1 << 30
        and (trees.has_subsets or len(masks) == 0)
        and ((trees.feature >= 0) & (trees.feature < packed.n_columns + len(source))).all()
        and ((masks >= 0) & (masks < 2.0**MAX_SUBSET_LEVELS)).all()
    )
