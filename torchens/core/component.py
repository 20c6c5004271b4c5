"""A module whose state exists only once it is fitted, and which can rebuild that state."""

import json
from collections.abc import Callable, Collection
from typing import Any, Self

import torch
from torch import Tensor, nn

from torchens.core.description import describe, rebuild, register
from torchens.data.table import CPU


class Component(nn.Module):
    """Assigned tensors become buffers, modules become children, and the rest is kept as JSON.

    So `state_dict()` holds everything, and an unfitted twin can load it.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        nn.Module.__init__(self)  # The constructor of a dataclass would not call it.
        return self

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        register(cls)

    @property
    def training(self) -> bool:  # scikit-learn rejects a public attribute that is no argument.
        return bool(vars(self)["_training"])

    @training.setter
    def training(self, mode: bool) -> None:
        vars(self)["_training"] = mode

    @classmethod
    def _setting_names(cls) -> Collection[str]:
        """Attributes that are the user's: never buffers or children, and not fitted state."""
        return ()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._setting_names():
            object.__setattr__(self, name, value)
        elif isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
            self._buffers[name] = value
        else:
            super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        if (buffer := vars(self).get("_buffers", {}).get(name)) is not None:  # The usual case.
            return buffer
        if (child := vars(self).get("_modules", {}).get(name)) is not None:
            return child
        if hasattr(type(self), name):  # Module would hide the error that a property raised.
            return object.__getattribute__(self, name)
        return super().__getattr__(name)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def keep_dtype(tensor: Tensor) -> Tensor:  # `.half()` must not round thresholds.
            result = fn(tensor)
            return result if result.dtype == tensor.dtype else tensor.to(result.device)

        super()._apply(keep_dtype, recurse)
        return self

    def _fitted_attributes(self) -> dict[str, Any]:
        settings = self._setting_names()
        return {k: v for k, v in vars(self).items() if k[0] != "_" and k not in settings}

    def _fitted_state(self) -> dict[str, Any]:
        return {**self._fitted_attributes(), **self._parameters, **self._buffers, **self._modules}

    def _replace_fitted_state(self, state: dict[str, Any]) -> None:
        for name in self._fitted_state():
            delattr(self, name)
        for name, value in state.items():
            setattr(self, name, value)

    def suits(self, n_columns: int, n_outputs: int) -> bool:
        """Whether this loaded part can serve a model of that shape."""
        return True

    def suits_throughout(self, n_columns: int, n_outputs: int) -> bool:
        parts = (part for part in self.children() if isinstance(part, Component))
        return self.suits(n_columns, n_outputs) and all(
            part.suits_throughout(n_columns, n_outputs) for part in parts
        )

    def get_extra_state(self) -> Tensor:
        state = {
            "attributes": describe(self._fitted_attributes()),
            "children": describe(dict(self._modules)),
            "buffers": list(self._buffers),
        }
        return json_tensor(state | {"parameters": list(self._parameters)})

    def set_extra_state(self, state: Tensor) -> None:
        """Runs once the buffers are loaded, which makes it the place to check them."""

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        saved = from_json_tensor(state[f"{prefix}_extra_state"])
        buffers = {name: torch.empty_like(state[prefix + name]) for name in saved["buffers"]}
        for name in saved["parameters"]:
            buffers[name] = nn.Parameter(torch.empty_like(state[prefix + name]))
        fitted = {**rebuild(saved["attributes"]), **rebuild(saved["children"]), **buffers}
        if reserved := [name for name in fitted if name[0] == "_" or hasattr(type(self), name)]:
            raise ValueError(f"{type(self).__name__} has no fitted state called {reserved[0]!r}")
        self._replace_fitted_state(fitted)
        super()._load_from_state_dict(state, prefix, *args)


def first_buffer(module: nn.Module) -> Tensor | None:
    """The first of `module.buffers()`, whose generators would slow the prediction of one row."""
    for buffer in module._buffers.values():
        if buffer is not None:
            return buffer
    for child in module._modules.values():
        if child is not None and (buffer := first_buffer(child)) is not None:
            return buffer
    return None


def are_below(indices: Tensor, limit: int) -> bool:
    """Whether they are a vector of indices into so many items."""
    is_vector = indices.dtype == torch.int64 and indices.dim() == 1
    return is_vector and bool(((indices >= 0) & (indices < limit)).all())


def json_tensor(value: Any) -> Tensor:
    text = json.dumps(value, allow_nan=False, separators=(",", ":"))
    return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)


def from_json_tensor(tensor: Tensor) -> Any:
    return json.loads(tensor.to(CPU).numpy().tobytes())
