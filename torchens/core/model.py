"""The base of every model: a scikit-learn estimator and an `nn.Module` at once.

A subclass is a dataclass of its settings that writes `_fit(data, run)` and `_outputs(table)`, and
sees only tensors. Predicting and saving live here, on top of `Fitting`.
"""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import ClassifierMixin
from sklearn.exceptions import NotFittedError
from torch import Tensor

from torchens.core import saving
from torchens.core.component import Component, first_buffer
from torchens.core.fitting import Fitting
from torchens.core.offers import supplying
from torchens.data.batches import tensors_of
from torchens.data.portions import in_portions, is_short, joined
from torchens.data.samples import Arrays, Samples
from torchens.data.table import CPU, Table

type Array = np.ndarray[Any, Any]

CUDA_CELLS = 10_000_000  # Far beyond where a card should repay its start-up and its launches.


class Model(Fitting):
    def encode(self, X: Any) -> Tensor:
        """The float64 tensor that `model(x)` takes: category codes, seconds for dates, NaN gaps."""
        table = self._table(X)
        if not table.n_columns:
            raise TypeError("This model was not fitted on a table. Pass it batches as they are.")
        return table.dense()

    def forward(self, x: Tensor) -> Tensor:
        """Encoded rows to float64 probabilities (rows, classes), or to predictions."""
        levels, device = self._schema().levels, self._device()
        if not levels:
            n_rows = tensors_of(x)[0].shape[0]
            table = replace(Samples(Arrays(x), n_rows).as_table(), device=device)
        elif not isinstance(x, Tensor):
            raise TypeError(f"x is a {type(x).__name__}. Pass `model.encode(x)`, or call predict.")
        elif x.dim() != 2 or x.shape[1] != len(levels):
            raise ValueError(f"x has shape {tuple(x.shape)}, not (rows, {len(levels)}).")
        elif x.device != device:
            raise ValueError(f"x is on {x.device} and the model on {device}. Move one with `.to`.")
        else:
            table = Table((x,), levels, device)
        table = replace(table, keeps_gradients=True)
        table = table if self._is_differentiable() else table.detached()
        if torch.compiler.is_compiling():
            return self._squeeze(self._outputs(table))
        with self._threads():
            return self._squeeze(self._outputs(table))

    def apply(self, fn: Any) -> Self:
        """`nn.Module.apply`. What scikit-learn calls `apply` is `predict_leaves` here."""
        if not callable(fn):
            raise TypeError("apply is nn.Module's, and takes a function. Use predict_leaves(X).")
        return super().apply(fn)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file for `torchens.load`. A failure leaves an old one intact."""
        self._schema()
        saving.save(self, path)

    def load_state_dict(self, state_dict: Any, strict: bool = True, assign: bool = False) -> Any:
        with supplying(self):
            return super().load_state_dict(state_dict, strict, assign)

    @property
    def n_features_in_(self) -> int:
        """How many columns the fit saw."""
        return len(self._schema().columns)

    @property
    def feature_names_in_(self) -> Array:
        """Their names, if they had any."""
        names = self._schema().feature_names
        if names is None:
            raise AttributeError("feature_names_in_ exists only after a fit on named columns.")
        return names

    def check_loaded(self) -> None:
        """Refuse loaded state whose parts do not belong together."""
        if not Component.suits_throughout(self, self.n_features_in_, self._width()):
            raise ValueError("one of its parts does not suit its columns or outputs")

    def suits_throughout(self, n_columns: int, n_outputs: int) -> bool:
        """As a member. Its own parts may give another number of scores than it has outputs."""
        own = self.n_features_in_, Model._width(self)
        return own == (n_columns, n_outputs) and super().suits_throughout(n_columns, self._width())

    def set_extra_state(self, state: Tensor) -> None:
        if "classes_" in vars(self) and self.classes_.shape != (self.n_classes_,):
            raise ValueError("it is damaged, as it has another number of classes than it says")

    def _is_differentiable(self) -> bool:
        """Whether `model(x)` has a gradient in x."""
        return False

    def _width(self) -> int:
        """How many numbers the model's parts give for a row."""
        return len(self.classes_) if isinstance(self, ClassifierMixin) else self.n_outputs_

    def _outputs(self, table: Table) -> Tensor:
        """Probabilities (rows, classes) or predictions (rows, outputs), in float64."""
        raise NotImplementedError

    def _scores(self, table: Table) -> Tensor:
        """The outputs, or for a classifier anything that ranks the classes alike."""
        return self._outputs(table)

    def _answer(self, outputs: Tensor, X: Any) -> Any:
        """What `predict` returns for (..., rows, width) outputs."""
        raise NotImplementedError

    def _squeeze(self, outputs: Tensor) -> Tensor:
        return outputs

    def _device(self) -> torch.device:
        if (buffer := first_buffer(self)) is not None:
            return buffer.device
        if self._modules:  # Foreign regressors hold no tensor.
            return CPU
        raise NotFittedError(f"This {type(self).__name__} cannot predict until its fit has ended.")

    def _table(self, X: Any) -> Table:
        return self._schema().encode(X, type(self).__name__).to(self._device())

    def _call[R](self, X: Any, method: Callable[[Table], R]) -> R:
        with self._threads():
            return method(self._table(X))

    def _by_rows(self, X: Any, method: Callable[[Table], Any]) -> Any:
        """`_call` in bounded memory, for a method that gives an array or tensor by row."""
        if is_short(X):
            return self._call(X, method)
        schema, n_outputs = self._schema(), getattr(self, "n_classes_", 1)
        n_rows, portions = in_portions(X, schema, type(self).__name__, n_outputs, self._device())
        with self._threads():
            return joined((method(self._table(portion)) for portion in portions), n_rows)


def like_input(result: Tensor, X: Any) -> Any:
    """A tensor on the input's device for tensor input, and otherwise a NumPy array."""
    return result.to(X.device) if isinstance(X, Tensor) else result.numpy(force=True)
