"""What encoding needs from a table, and that for arrays, tensors and sparse matrices."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from torchens.data.cells import Cells, read_array
from torchens.data.table import CPU


class Source(ABC):
    """A two-dimensional container of the caller's."""

    device = CPU

    def __init__(self, native: Any) -> None:
        self.native = native
        self.n_rows, self.n_columns = native.shape

    @abstractmethod
    def matrix(self) -> Any:
        """The table as an array, tensor or sparse array if it is numbers of one type, else None."""

    @abstractmethod
    def column(self, index: int) -> Cells: ...

    def rows(self) -> Sequence[Sequence[Any]] | None:
        """Every cell as an object, or None if only reading by column is exact."""
        return None


class ArraySource(Source):
    def matrix(self) -> np.ndarray | None:
        array = self.native
        return array if array.dtype.kind in "biuf" and type(array) is np.ndarray else None

    def column(self, index: int) -> Cells:
        return read_array(self.native[:, index])

    def rows(self) -> Sequence[Sequence[Any]] | None:
        return self.native.tolist() if self.native.dtype.kind in "biufO" else None


class TensorSource(Source):
    def __init__(self, native: Tensor) -> None:
        super().__init__(native.detach())
        self.device = native.device

    def matrix(self) -> Tensor | None:
        return None if self.native.is_complex() else self.native

    def column(self, index: int) -> Cells:
        return read_array(tensor_to_numpy(self.native[:, index]))


class SparseSource(Source):
    def __init__(self, native: Any) -> None:
        if isinstance(native, Tensor):
            self.device = native.device
            entries = native.detach().to_sparse_coo().coalesce()
            where = tuple(tensor_to_numpy(entries.indices()))
            native = sparse.coo_array((tensor_to_numpy(entries.values()), where), entries.shape)
        native = (sparse.csc_array if native.format == "csc" else sparse.csr_array)(native)
        if not native.has_canonical_format:
            native = native.copy()  # Until now it shared the caller's buffers.
            native.sum_duplicates()
        super().__init__(native)

    def matrix(self) -> Any:
        return None if self.native.dtype.kind == "c" else self.native

    def column(self, index: int) -> Cells:
        return read_array(self._by_column[:, index : index + 1].toarray()[:, 0])

    @cached_property
    def _by_column(self) -> Any:
        return self.native.tocsc()


def tensor_to_numpy(tensor: Tensor) -> np.ndarray:
    if tensor.is_floating_point() and tensor.itemsize < 4:  # NumPy lacks most narrow floats.
        tensor = tensor.to(torch.float32)
    return tensor.detach().to_dense().numpy(force=True)
