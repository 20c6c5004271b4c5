"""Trees that need no target: each cuts a random column at a value drawn evenly from its range.

They are grown on the raw values of a few rows each, since bins would keep only the ranks.
"""

from collections.abc import Callable

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from torchens.data.table import CPU, Table
from torchens.trees.frontier import grow_frontier
from torchens.trees.layout import GAPS_RIGHT, Trees
from torchens.trees.rules import draw, from_bits, gap_side, to_bits
from torchens.trees.runs import starts_of

_MOST_CELLS = 1 << 22
_LARGEST = torch.finfo(torch.float64).max

_TREE, _KEY, _SIZE, _DEPTH, _LINK = range(5)  # Columns of a frontier. A root has no _LINK.
_ORDER, _PLACE, _SHARE, _SIDE, _LEFT = range(5)  # A node's draws. Its right child's is the next.
_NO_GAPS = -1


def grow_random_trees(
    table: Table, rows: Tensor, columns: Tensor, orders: Tensor, keys: Tensor, max_depth: int
) -> Trees:
    """One tree for each key, on its own of (trees, samples) `rows` and (trees, some) `columns`.

    `orders` are shuffles of a tree's columns. A leaf's two values are its depth and its size.
    A pair of rows is never cut: its paths are known without that, and small trees score faster.
    """
    if rows.numel() < table.n_rows:
        table = table.take(rows.flatten())
        rows = torch.arange(rows.numel(), device=rows.device).view_as(rows)
    cutter = _Cutter(_cell_reader(table), rows, columns, orders)
    trees, zeros = torch.arange(len(keys), device=keys.device), torch.zeros_like(keys)
    roots = torch.stack([trees, keys, zeros + rows.shape[1], zeros, zeros - 1], dim=1)
    return cutter.harvest(grow_frontier(cutter, roots, max_depth))


class _Cutter:
    """A split is a column or -1, the bits of a threshold, and the side for gaps or _NO_GAPS."""

    def __init__(
        self,
        read: Callable[[Tensor, Tensor], Tensor],
        rows: Tensor,
        columns: Tensor,
        orders: Tensor,
    ) -> None:
        self.read, self.columns, self.orders = read, columns, orders
        self.rows = rows.flatten()  # The samples that are in open nodes, and which node has each.
        self.owners = torch.arange(rows.numel(), device=rows.device) // rows.shape[1]
        self.nodes: list[Tensor] = []
        self.leaves: list[Tensor] = []

    def best_splits(self, frontier: Tensor, may_split: bool) -> Tensor:
        """Each node takes the first column of a shuffle that is not constant in it."""
        found = frontier.new_full((len(frontier), 3), -1)
        nodes, rows, owners = torch.arange(len(found), device=found.device), self.rows, self.owners
        is_waiting, n_columns = frontier[:, _SIZE] > 2, self.columns.shape[1]
        tried = 0
        while may_split and tried < n_columns and is_waiting.any():
            nodes = nodes[is_waiting]
            rows, owners = _samples_of(is_waiting, rows, owners)
            width = min(max(1, min(3 * tried, _MOST_CELLS // len(rows))), n_columns - tried)
            splits = self._try(frontier[nodes], rows, owners, range(tried, tried + width))
            found[nodes], is_waiting, tried = splits, splits[:, 0] < 0, tried + width
        return found

    def _try(self, frontier: Tensor, rows: Tensor, owners: Tensor, places: range) -> Tensor:
        draws = draw(frontier[:, _KEY, None], torch.arange(_LEFT, device=rows.device))
        steps = torch.arange(places.start, places.stop, device=rows.device)
        n_orders, n_columns = self.orders.shape
        shuffled = self.orders[
            draws[:, _ORDER, None] % n_orders, (draws[:, _PLACE, None] + steps) % n_columns
        ]
        columns = self.columns[frontier[:, _TREE, None], shuffled]
        values = self.read(rows[:, None], columns.index_select(0, owners))
        low, high, has_gaps = _ranges(values, owners, len(frontier))
        varies, first = ((low < high) | (has_gaps & (low == high))).max(1, keepdim=True)
        column, low, high, has_gaps = (
            part.gather(1, first)[:, 0] for part in (columns, low, high, has_gaps)
        )
        threshold = _between(low, high, (draws[:, _SHARE].double() + 0.5) * 2.0**-32)
        side = torch.where(has_gaps, (low == high) | (draws[:, _SIDE] & 1), _NO_GAPS)
        return torch.stack([torch.where(varies[:, 0], column, -1), to_bits(threshold), side], dim=1)

    def open_children(self, frontier: Tensor, found: Tensor, n_splits: int | None = None) -> Tensor:
        # A root that cannot be split is still a node, which sends every row left.
        is_cut = found[:, 0] >= 0
        is_node = is_cut | (frontier[:, _LINK] < 0)
        self.leaves.append(frontier[~is_node])
        frontier, found, is_cut = frontier[is_node], found[is_node], is_cut[is_node]
        self.rows, owners = _samples_of(is_node, self.rows, self.owners)

        column, side = found[:, 0].clamp(min=0), torch.where(is_cut, found[:, 2], 0)
        threshold = torch.where(is_cut, from_bits(found[:, 1].contiguous()), torch.inf)
        values = self.read(self.rows, column.index_select(0, owners))
        is_right = values > threshold.index_select(0, owners)
        self.owners = 2 * owners + (
            is_right | (values.isnan() & (side > 0).index_select(0, owners))
        )
        sizes = self.owners.bincount(minlength=2 * len(frontier)).view(-1, 2)
        side = torch.where(side == _NO_GAPS, gap_side(sizes[:, 1], frontier[:, _SIZE]), side)

        first, sides = sum(map(len, self.nodes)), torch.arange(2, device=sizes.device)
        self.nodes.append(
            torch.cat([frontier, torch.stack([column, to_bits(threshold), side], 1)], 1)
        )
        children = frontier[:, None].repeat(1, 2, 1)
        children[..., _KEY] = draw(frontier[:, _KEY, None], _LEFT + sides)
        children[..., _SIZE] = sizes
        children[..., _DEPTH] += is_cut[:, None]
        children = children.flatten(0, 1)
        children[:, _LINK] = 2 * first + torch.arange(len(children), device=sizes.device)
        return children

    def harvest(self, depth: int) -> Trees:
        nodes, leaves, n_trees = torch.cat(self.nodes), torch.cat(self.leaves), len(self.columns)
        node_order, node_starts, node_numbers = _by_tree(nodes[:, _TREE], n_trees)
        leaf_order, value_starts, leaf_numbers = _by_tree(leaves[:, _TREE], n_trees)
        links = nodes.new_empty(2 * len(nodes))
        links[nodes[n_trees:, _LINK]] = node_numbers[n_trees:]
        links[leaves[:, _LINK]] = ~leaf_numbers
        sizes = torch.zeros_like(links).index_copy_(0, leaves[:, _LINK], leaves[:, _SIZE])
        links, sizes = (part.view(-1, 2)[node_order] for part in (links, sizes))
        column, bits, side = nodes[node_order, _LINK + 1 :].unbind(1)
        return Trees(
            node_starts=node_starts,
            value_starts=value_starts,
            feature=column.int(),
            threshold=from_bits(bits.contiguous()),
            flags=side.byte() * GAPS_RIGHT,
            links=links.int(),
            gain=torch.zeros_like(column, dtype=torch.float32),
            values=torch.stack([leaves[:, _DEPTH], leaves[:, _SIZE]], dim=1)[leaf_order].double(),
            leaf_weights=sizes[links < 0].float(),
            n_classes=0,
            n_groups=1,
            has_subsets=False,
            depth=depth,
        )


def _samples_of(is_kept: Tensor, rows: Tensor, owners: Tensor) -> tuple[Tensor, Tensor]:
    """The rows in the nodes that are kept, and their owners counted among those nodes."""
    if is_kept.all():
        return rows, owners
    kept = is_kept.index_select(0, owners).nonzero()[:, 0]
    numbers = is_kept.cumsum(0) - 1
    return rows.index_select(0, kept), numbers.index_select(0, owners.index_select(0, kept))


def _ranges(values: Tensor, owners: Tensor, n_nodes: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each node's least and greatest value in each column, and whether it has gaps there."""
    width = values.shape[1]
    cells = (owners[:, None] * width + torch.arange(width, device=owners.device)).view(-1)

    def reduce(amounts: Tensor, how: str, start: float) -> Tensor:
        result = amounts.new_full((n_nodes * width,), start)
        return result.scatter_reduce_(0, cells, amounts.reshape(-1), how).view(-1, width)

    low = reduce(values.nan_to_num(torch.inf, torch.inf, -torch.inf), "amin", torch.inf)
    high = reduce(values.nan_to_num(-torch.inf, torch.inf, -torch.inf), "amax", -torch.inf)
    return low, high, reduce(values.isnan().int(), "sum", 0) > 0


def _between(low: Tensor, high: Tensor, share: Tensor) -> Tensor:
    """A threshold with `low` at or below it and `high` above. An infinity is cut off first."""
    point = low.clamp(-_LARGEST, _LARGEST) * (1 - share) + high.clamp(-_LARGEST, _LARGEST) * share
    return torch.where((low <= point) & (point < high), point, low)


def _by_tree(trees: Tensor, n_trees: int) -> tuple[Tensor, Tensor, Tensor]:
    """The order that groups items by tree, where each tree starts, and each item's place in it."""
    order, sizes = trees.argsort(stable=True), trees.bincount(minlength=n_trees)
    starts = starts_of(sizes)
    places = torch.empty_like(order).scatter_(
        0, order, torch.arange(len(order), device=order.device)
    )
    return order, starts, places - starts[trees]


def _cell_reader(table: Table) -> Callable[[Tensor, Tensor], Tensor]:
    """A function from rows and columns to float64 cells. A sparse table stays sparse."""
    width = table.n_columns
    if not table.sparse_columns().any():
        matrix = next(table.row_chunks(table.n_rows * width))[1]
        return lambda rows, columns: matrix.take(rows * width + columns).double()

    blocks = [
        b.to(CPU, torch.float64).numpy() if isinstance(b, Tensor) else b for b in table.blocks
    ]
    stored = sparse.hstack(list(map(sparse.csr_array, blocks)), "csr", np.float64)
    stored = stored.sorted_indices().tocoo()
    places = np.append(stored.row.astype(np.int64) * width + stored.col, table.n_rows * width)
    cells, values = (
        torch.from_numpy(part).to(table.device) for part in (places, np.append(stored.data, 0.0))
    )

    def read(rows: Tensor, columns: Tensor) -> Tensor:
        wanted = rows * width + columns
        found = torch.searchsorted(cells, wanted)
        return torch.where(cells[found] == wanted, values[found], 0.0)

    return read
