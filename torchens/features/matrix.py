"""The few products that learners need, on a dense tensor or a sparse matrix.

A sparse matrix stays on the host, whatever the device of the tensors that meet it.
"""

import math

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from torchens.core import threads
from torchens.data.table import LazyBlock, Table, as_tensor

type Matrix = Tensor | sparse.csr_array  # (rows, features)

CHUNK_CELLS = 1 << 16  # Stays in cache as float64.
_GRAM_ROWS, _MANY_GRAMS = 1 << 15, 16
_TILE_ROWS = 136  # Not a power of two, whose columns would compete for the same lines of cache.
_LEAST_SPARSE_CELLS, _MOST_SPARSE_SHARE = 1 << 20, 0.125


def is_readable(device: torch.device) -> bool:
    """Whether code may branch on values there: they exist, and looking is no wait."""
    return device.type == "cpu" and not torch.compiler.is_compiling()


def chunk_cells(device: torch.device) -> int:
    return CHUNK_CELLS if device.type == "cpu" else CHUNK_CELLS << 8


def row_spans(x: Tensor, least: int = 1) -> list[slice]:
    """They do not depend on the number of threads, so neither do sums over them."""
    step = max(least, chunk_cells(x.device) // max(1, x.shape[1]))
    return [slice(start, start + step) for start in range(0, len(x), step)]


def combine_rows(amounts: Tensor, x: Matrix) -> Tensor:
    """`amounts @ x` as float64, for (k, rows) amounts."""
    if isinstance(x, Tensor):
        return (amounts.to(x.dtype) @ x).double()
    return as_tensor((x.T @ amounts.numpy(force=True).T).T).to(amounts.device)


def combine_columns(amounts: Tensor, x: Matrix) -> Tensor:
    """`amounts @ x.T` as float64, for (k, features) amounts."""
    if isinstance(x, Tensor):
        return (amounts.to(x.dtype) @ x.T).double()
    return as_tensor((x @ amounts.numpy(force=True).T).T).to(amounts.device).contiguous()


def row_products(table: Table, amounts: Tensor) -> Tensor:
    """Each row times a vector, on the CPU and in float64, with no float64 copy of the rows."""
    from torchens.features import matrix_kernels

    products = np.empty(table.n_rows)
    for rows, x in table.row_chunks(16 * CHUNK_CELLS):
        matrix_kernels.row_products(x.numpy(), amounts.contiguous().numpy(), products[rows])
    return torch.from_numpy(products)


def gram(
    x: Tensor, weights: Tensor, shift: Tensor | None = None, beside: Tensor | None = None
) -> Tensor:
    """The weighted sum of the outer products of the rows of `[x - shift, beside]`, as float64."""
    shift = weights.new_zeros(x.shape[1]) if shift is None else shift
    beside = weights.new_zeros(len(x), 0) if beside is None else beside.contiguous()
    roots = weights.sqrt()
    is_compiled = is_readable(x.device) and x.numel() > CHUNK_CELLS

    def products(rows: slice) -> Tensor:
        if is_compiled:
            return _compiled_gram(x[rows], shift, beside[rows], roots[rows])
        part = torch.cat([x[rows] - shift, beside[rows]], 1).mul_(roots[rows, None])
        return part.T @ part

    parts = threads.stream(products, row_spans(x, _GRAM_ROWS))
    return sum(parts, next(parts))


def grams(x: Tensor, weights: Tensor, beside: Tensor) -> Tensor:
    """`gram` for each row of (k, rows) weights. Many of them share the rows' outer products."""
    width = x.shape[1] + beside.shape[1]
    if len(weights) < max(_MANY_GRAMS, width // 2):
        return torch.stack([gram(x, own, beside=beside) for own in weights])
    down, across = torch.tril_indices(width, width, device=x.device)
    sums = weights.new_zeros(len(weights), len(down))
    step = max(64, 4 * chunk_cells(x.device) // len(down))
    for rows, others, own in zip(
        x.split(step), beside.split(step), weights.split(step, 1), strict=True
    ):
        part = torch.cat([rows, others], 1).T.contiguous()
        sums.addmm_(own, (part[down] * part[across]).T)
    whole = sums.new_empty(len(sums), width, width)
    whole[:, down, across] = whole[:, across, down] = sums
    return whole


def _compiled_gram(x: Tensor, shift: Tensor, beside: Tensor, roots: Tensor) -> Tensor:
    """Torch has no symmetric product, and its general one takes three times as long."""
    from torchens.features.matrix_kernels import BLOCK, add_gram

    width = x.shape[1] + beside.shape[1]
    padded = math.ceil(width / BLOCK) * BLOCK
    tile, sums = np.zeros((padded, _TILE_ROWS)), np.zeros((padded, padded))
    add_gram(x.numpy(), shift.numpy(), beside.numpy(), roots.numpy(), tile, sums)
    lower = torch.from_numpy(sums)[:width, :width]
    return lower.tril() + lower.tril(-1).T


def ranked_rows(x: sparse.csr_array, places: list[int]) -> Tensor:
    """These rows of the matrix that has each of x's columns in ascending order."""
    x, wanted = x.tocsc(), np.array(places)[:, None]
    sizes, columns = np.diff(x.indptr), x.tocoo().col
    ordered = np.r_[x.data[np.lexsort((x.data, columns))], 0]
    n_negative, n_zeros = np.bincount(columns, x.data < 0, len(sizes)), x.shape[0] - sizes
    is_zero = (n_negative <= wanted) & (wanted < n_negative + n_zeros)
    stored = x.indptr[:-1] + wanted - n_zeros * (wanted >= n_negative)
    return torch.from_numpy(ordered[np.where(is_zero, -1, stored)])


def stays_sparse(table: Table) -> bool:
    """Whether its features are worth keeping in a sparse matrix."""
    if all(isinstance(block, Tensor) for block in table.blocks):
        return False
    stored = sum(getattr(b, "nnz", b.shape[0] * b.shape[1]) for b in table.blocks)
    cells = table.n_rows * table.n_columns
    return cells > _LEAST_SPARSE_CELLS and stored < cells * _MOST_SPARSE_SHARE


def as_sparse(table: Table) -> sparse.csr_array | None:
    """The table, if it is one sparse matrix that is worth keeping so."""
    block, *others = table.blocks
    if others or isinstance(block, Tensor | LazyBlock) or not stays_sparse(table):
        return None
    rows = block.tocsr()
    values = rows.data.astype(np.float64, copy=False)  # The matrix's own astype copies indices too.
    return sparse.csr_array((values, rows.indices, rows.indptr), rows.shape)
