"""Stored points, and the exact search for those nearest to some rows.

Chunks of all distances are the definition, and the path for other devices and for export. Large
searches on the CPU find the same keys sooner: with a k-d tree if there are few features, and else
by ruling most points out with a float32 product.
"""

from collections.abc import Callable
from typing import Self

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn.functional import embedding_bag

from torchens.core import threads
from torchens.core.component import Component, are_below
from torchens.core.tracing import is_for_onnx
from torchens.data.table import Table
from torchens.features.matrix import Matrix, chunk_cells, is_readable
from torchens.learners.neighbour_keys import FARTHEST, NEARLY_ONE, from_key, index_mask, to_key

_FEW_PAIRS, _FEW_QUERIES = 1 << 16, 4  # Not worth preparing for.
_TREE_WIDTH, _TREE_QUERIES, _LEAF = 15, 256, 16
_TILE_QUERIES, _TILE_POINTS = 256, 512
_THREAD_PAIRS, _DENSE_CELLS = 1 << 20, 1 << 22


class DensePoints(Component):
    points: Tensor

    @classmethod
    def of(cls, x: Tensor) -> Self:
        self = cls()
        self.points = x.new_empty(x.shape, dtype=torch.float64).copy_(x)
        return self

    def holds(self, n_points: int, width: int) -> bool:
        return self.points.shape == (n_points, width) and self.points.dtype == torch.float64

    def nearest(self, x: Matrix, k: int) -> tuple[Tensor, Tensor]:
        """Squared distances and indices (rows, k), the nearest first."""
        (n_points, width), mask = self.points.shape, index_mask(len(self.points))
        if not isinstance(x, Tensor):
            return _in_dense_chunks(self.nearest, x, k, self.points.device)
        x = x.double()
        if not is_readable(x.device) or len(x) <= max(_FEW_QUERIES, _FEW_PAIRS // n_points):
            return _nearest_of_all(self._squared_distances, x, n_points, k)
        best = _none_yet(self.points, len(x), k, mask)
        search = _search_tree if 0 < width <= _TREE_WIDTH and len(x) >= _TREE_QUERIES else _screen
        search(self.points, x.contiguous(), mask, best)
        return from_key(best, mask)

    def _squared_distances(self, x: Tensor) -> Tensor:
        if is_for_onnx():
            norms = x.square().sum(1, keepdim=True) + self.points.square().sum(1)
            return (norms * NEARLY_ONE - 2 * x @ self.points.T).clamp(min=0)
        return torch.cdist(x, self.points, compute_mode="donot_use_mm_for_euclid_dist").square()


class SparsePoints(Component):
    values: Tensor  # The three arrays of a CSR matrix
    columns: Tensor
    starts: Tensor
    norms: Tensor  # Squared

    @classmethod
    def of(cls, x: sparse.csr_array, device: torch.device) -> Self:
        self = cls()
        self.values = torch.tensor(x.data, device=device)
        self.columns = torch.tensor(x.indices, dtype=torch.int64, device=device)
        self.starts = torch.tensor(x.indptr, dtype=torch.int64, device=device)
        self.norms = torch.tensor(x.multiply(x).sum(1), device=device)
        return self

    def holds(self, n_points: int, width: int) -> bool:
        return (
            (self.norms.shape, self.starts.shape) == ((n_points,), (n_points + 1,))
            and self.values.shape == self.columns.shape == (int(self.starts[-1]),)
            and int(self.starts[0]) == 0
            and are_below(self.starts.diff(), width + 1)
            and are_below(self.columns, width)
        )

    def nearest(self, x: Matrix, k: int) -> tuple[Tensor, Tensor]:
        n_points, device = len(self.norms), self.norms.device
        if is_readable(device) and x.shape[0] > _FEW_QUERIES:
            return self._search(sparse.csr_array(x.numpy()) if isinstance(x, Tensor) else x, k)
        if isinstance(x, Tensor):
            return _nearest_of_all(self._squared_distances, x, n_points, k)
        return _in_dense_chunks(self.nearest, x, k, device)

    def _squared_distances(self, x: Tensor) -> Tensor:
        products = embedding_bag(
            self.columns, x.T, self.starts[:-1], mode="sum", per_sample_weights=self.values
        )
        sizes = NEARLY_ONE * (x.square().sum(1, keepdim=True) + self.norms)
        return sizes.sub_(products.T, alpha=2).clamp_(min=0)

    def _search(self, x: sparse.csr_array, k: int) -> tuple[Tensor, Tensor]:
        from torchens.learners.neighbour_kernels import search_sparse

        norms, mask, n_rows = self.norms.numpy(), index_mask(len(self.norms)), x.shape[0]
        arrays = self.values.numpy(), self.columns.numpy(), self.starts.numpy()
        points = sparse.csr_array(arrays, (len(norms), x.shape[1])).tocsc()
        by_column = points.data, points.indices, points.indptr
        best = _none_yet(self.norms, n_rows, k, mask)

        def search(rows: slice) -> None:
            queries = x.data, x.indices, x.indptr[rows.start :]
            search_sparse(by_column, norms, queries, mask, np.zeros_like(norms), best[rows].numpy())

        threads.run(search, threads.shares(n_rows, n_rows * len(norms), _THREAD_PAIRS))
        return from_key(best, mask)


def _none_yet(like: Tensor, n_rows: int, k: int, mask: int) -> Tensor:
    return to_key(like.new_full((n_rows, k), 2 * FARTHEST), 0, mask)


def _in_dense_chunks(
    nearest: Callable[[Tensor, int], tuple[Tensor, Tensor]],
    x: sparse.csr_array,
    k: int,
    device: torch.device,
) -> tuple[Tensor, Tensor]:
    chunks = Table((x,), (0,) * x.shape[1], device).row_chunks(_DENSE_CELLS)
    distances, indices = map(torch.cat, zip(*(nearest(c, k) for _, c in chunks), strict=True))
    return distances, indices


def _nearest_of_all(
    squared_distances: Callable[[Tensor], Tensor], x: Tensor, n_points: int, k: int
) -> tuple[Tensor, Tensor]:
    mask, indices = index_mask(n_points), torch.arange(n_points, device=x.device)

    def search(rows: Tensor) -> Tensor:
        distances = squared_distances(rows).nan_to_num_(FARTHEST).clamp_(max=FARTHEST)
        return to_key(distances.contiguous(), indices, mask).topk(k, largest=False).values

    if is_for_onnx():  # It cannot read a float's bits, but its own ties go to the first point.
        distances = squared_distances(x)
        found = distances.float().topk(k, largest=False).indices
        return distances.gather(1, found), found
    if torch.compiler.is_compiling():  # Chunks would fix the batch size.
        return from_key(search(x), mask)
    step = max(1, chunk_cells(x.device) // n_points)
    return from_key(torch.cat([search(rows) for rows in x.split(step)]), mask)


def _search_tree(points: Tensor, x: Tensor, mask: int, best: Tensor) -> None:
    from torchens.learners import neighbour_kernels as kernels

    depth = max(1, (len(points) // _LEAF).bit_length())
    spans, boxes = np.empty((2**depth - 1, 2), np.int64), np.empty((2**depth - 1, 2, x.shape[1]))
    tree = points.numpy().copy(), np.arange(len(points)), spans, boxes
    kernels.build_tree(*tree)

    def search(rows: slice) -> None:
        stack = np.empty(depth + 2, np.int64), np.empty(depth + 2)
        kernels.search_tree(tree, x[rows].numpy(), mask, *stack, best[rows].numpy())

    threads.run(search, threads.shares(len(x), len(x), _TREE_QUERIES))


def _screen(points: Tensor, x: Tensor, mask: int, best: Tensor) -> None:
    from torchens.learners import neighbour_kernels as kernels

    # Norms shrink by more than float32 can err, so that |p|² - 2 p·q + |q|² is never too large.
    centre, shrink = points.mean(0), 1 - (x.shape[1] + 8) * 2.0**-22
    tiles = []
    for part in points.split(_TILE_POINTS):
        part = part - centre
        tiles.append(torch.cat([-2 * part, shrink * part.square().sum(1, keepdim=True)], 1).float())
    stored = points.contiguous().numpy()

    def search(share: slice) -> None:
        for queries, keys in zip(
            x[share].split(_TILE_QUERIES), best[share].split(_TILE_QUERIES), strict=True
        ):
            centred = queries - centre
            norms = (shrink * centred.square().sum(1)).numpy()
            left = torch.cat([centred, centred.new_ones(len(centred), 1)], 1).float()
            rest, space = (
                (queries.numpy(), mask, keys.numpy()),
                left.new_empty(len(left) * _TILE_POINTS),
            )
            for index, tile in enumerate(tiles):
                bounds = space[: len(left) * len(tile)].view(len(left), -1)
                torch.mm(left, tile.T, out=bounds)
                kernels.screen(bounds.numpy(), norms, stored, index * _TILE_POINTS, *rest)

    threads.run(search, threads.shares(len(x), len(x) * len(points), _THREAD_PAIRS))
