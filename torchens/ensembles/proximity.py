"""How often two rows meet in a leaf, found a few rows at a time so that no square table is held."""

from itertools import pairwise
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from torchens.core import settings, threads
from torchens.core.model import Array
from torchens.data.table import as_sparse_tensor

_AUTO_ENTRIES = 1 << 24
_LEAST_NEIGHBORS = 16
_CHUNK_ENTRIES = 1 << 21
_CROWDED = 0.25  # If a row visits this share of the rows, counting for every pair is quicker.


def proximity(forest: Any, X: Any, n_neighbors: int | str | None) -> Any:
    """A SciPy CSR array, or for a tensor a sparse COO tensor on its device."""
    if isinstance(n_neighbors, str):
        settings.choice("n_neighbors", n_neighbors, ["auto"])
    elif n_neighbors is not None:
        settings.whole("n_neighbors", n_neighbors, 1)
    leaves = forest.predict_leaves(X)
    leaves = leaves.numpy(force=True) if isinstance(leaves, Tensor) else leaves
    n_rows, n_trees = leaves.shape
    if isinstance(n_neighbors, str):
        n_neighbors = max(_LEAST_NEIGHBORS, _AUTO_ENTRIES // n_rows)

    sizes = leaves.max(0) + 1
    members = membership(leaves + (sizes.cumsum() - sizes), int(sizes.sum()), np.float32)
    with threads.using(forest.n_jobs):
        shares = _meetings(members, min(n_rows, n_neighbors or n_rows))
    shares.data = np.divide(shares.data, n_trees, dtype=np.float64)
    shares.sort_indices()
    return as_sparse_tensor(shares).to(X.device) if isinstance(X, Tensor) else shares


def membership(leaves: Array, n_leaves: int, dtype: Any) -> sparse.csr_array:
    """Ones at (row, leaf), from (rows, trees) leaves that are numbered through the forest."""
    starts = np.arange(0, leaves.size + 1, leaves.shape[1])
    ones = np.ones(leaves.size, dtype)
    return sparse.csr_array((ones, leaves.ravel(), starts), shape=(len(leaves), n_leaves))


def _meetings(members: sparse.csr_array, most: int) -> sparse.csr_array:
    """How often each row meets the `most` rows that it meets most often."""
    n_rows = members.shape[0]
    visits = members @ np.bincount(members.indices, minlength=members.shape[1])
    if visits.mean() > _CROWDED * n_rows:
        return _nearest_of_all(members, most)
    rows_of, chunks = members.T.tocsr(), np.minimum(visits, n_rows).cumsum() // _CHUNK_ENTRIES
    parts = threads.stream(
        lambda run: _nearest_of_met(members[run[0] : run[1]] @ rows_of, run[0], most),
        pairwise([0, *np.flatnonzero(np.diff(chunks)) + 1, n_rows]),
    )
    return sparse.vstack(list(parts), "csr")


def _nearest_of_all(members: sparse.csr_array, most: int) -> sparse.csr_array:
    n_rows, step = members.shape[0], max(32, _CHUNK_ENTRIES // max(members.shape))
    leaves = torch.from_numpy(members.indices).view(n_rows, -1)
    # Made at once: small results between large temporaries would keep their memory from reuse.
    kept, columns = np.empty((n_rows, most), np.float32), np.empty((n_rows, most), np.int32)

    def search(first: int) -> None:
        rows = slice(first, first + step)
        by_leaf = torch.from_numpy(members[rows].T.toarray("C"))
        counts = torch.nn.functional.embedding_bag(leaves, by_leaf, mode="sum").T.contiguous()
        counts.diagonal(first).add_(0.5)  # A row comes before any that it ties with.
        values, places = counts.topk(most, sorted=False)
        kept[rows], columns[rows] = values.floor_().numpy(), places.numpy()

    list(threads.stream(search, range(0, n_rows, step)))
    starts = np.arange(0, kept.size + 1, most, dtype=sparse.get_index_dtype(maxval=kept.size))
    nearest = sparse.csr_array((kept.ravel(), columns.ravel(), starts), shape=(n_rows, n_rows))
    nearest.eliminate_zeros()
    return nearest


def _nearest_of_met(counts: sparse.csr_array, first: int, most: int) -> sparse.csr_array:
    sizes = np.diff(counts.indptr)
    if sizes.max() <= most:
        return counts
    rows = np.repeat(np.arange(len(sizes)), sizes)
    nearness = counts.data.astype(np.int64) + (counts.indices == rows + first)
    order = np.argsort((rows << 32) - nearness, kind="stable")
    counts.data[order[np.arange(len(order)) - counts.indptr[rows] >= most]] = 0
    counts.eliminate_zeros()
    return counts.copy()  # Without the room that the others took.
