"""A user's own network or function inside a model.

A file holds its weights and an outline, but no code. At load, the outline picks it out from what
the user supplies, so one list serves a whole nest of ensembles.
"""

import copy
import inspect
import json
import re
import warnings
from contextlib import suppress
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from torchens.core.component import Component, from_json_tensor, json_tensor
from torchens.core.offers import name_of, offered
from torchens.data.randomness import seeded


class Supplied(Component):
    part: Any  # A child, if it is a module.

    @classmethod
    def of(cls, part: Any, sizes: tuple[int, int] | None = None) -> Self:
        """`sizes` are the numbers of inputs and outputs that its factory was given."""
        holder = cls()
        holder.part, holder.sizes = part, sizes
        return holder

    def get_extra_state(self) -> Tensor:
        part = self.part
        is_module = isinstance(part, nn.Module)
        kinds = layer_kinds(part) if is_module else [name_of(part)]
        saved = {"is_module": is_module, "kinds": kinds, "details": details(part)}
        return json_tensor(saved | {"sizes": self.sizes})

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        saved, inside = from_json_tensor(state[f"{prefix}_extra_state"]), f"{prefix}part."
        self.sizes = saved["sizes"] and tuple(saved["sizes"])
        if saved["is_module"]:
            tensors = {k.removeprefix(inside): v for k, v in state.items() if k.startswith(inside)}
            likely = (
                item for item in offered() if _may_fit(item, self.sizes, saved["kinds"], tensors)
            )
            built = (_built(item, self.sizes) for item in likely)
            fitting = [m for m in built if m is not None and _fits(m, saved["kinds"], tensors)]
        else:
            fitting = [item for item in offered() if [name_of(item)] == saved["kinds"]]
        if not fitting:
            lack = (
                "none of `modules` has its layers and shapes" if offered() else "no code is saved"
            )
            raise ValueError(
                f"it holds your own {saved['kinds'][0]}, and {lack}. Pass that network, or its "
                "factory, as load(path, modules=...), in a list with any others and any transform"
            )
        self.part = max(
            fitting, key=lambda part: sum(map(str.__eq__, details(part), saved["details"]))
        )
        if saved["is_module"]:
            _warn_of_other_settings(self.part, saved["details"])
            self.part = copy.deepcopy(self.part)
            for name, tensor in self.part.state_dict(keep_vars=True).items():
                if isinstance(tensor, Tensor) and not is_lazy(tensor):
                    tensor.data = tensor.data.to(tensors[name].dtype)
        nn.Module._load_from_state_dict(self, state, prefix, *args)


def required_arguments(function: Any) -> int:
    parameters = inspect.signature(function).parameters.values()
    positional = (p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))
    return sum(p.default is p.empty for p in positional)


def layer_kinds(module: nn.Module) -> list[str]:
    return [
        (getattr(layer, "cls_to_become", None) or type(layer)).__name__
        for layer in module.modules()
    ]


def details(part: Any) -> list[str]:
    """Each layer's plain settings, which tell apart networks with weights of the same shapes."""
    if not isinstance(part, nn.Module):
        return [without_addresses(part)]

    def settings(layer: nn.Module) -> str:
        own = {k: v for k, v in vars(layer).items() if k[0] != "_" and k != "training"}
        plain = bool, int, float, str, tuple, partial
        shown = {k: v for k, v in own.items() if isinstance(v, plain) or inspect.isroutine(v)}
        return json.dumps(shown, default=without_addresses, sort_keys=True)

    return list(map(settings, part.modules()))


def without_addresses(value: Any) -> str:
    """A repr that is the same in another process."""
    return re.sub(r" at 0x\w+", "", repr(value))


def _warn_of_other_settings(module: nn.Module, saved: list[str]) -> None:
    """No error, since training may have changed such an attribute."""
    for layer, own, theirs in zip(module.modules(), details(module), saved, strict=True):
        now, then = json.loads(own), json.loads(theirs)
        changed = [name for name in now if then.get(name, now[name]) != now[name]]
        if changed and not isinstance(layer, nn.modules.lazy.LazyModuleMixin):
            name = changed[0]
            warnings.warn(
                f"The supplied {type(layer).__name__} has {name}={now[name]}, but the saved one "
                f"had {then[name]}. Its predictions may differ.",
                stacklevel=2,
            )


def _built(item: Any, sizes: tuple[int, int] | None) -> nn.Module | None:
    if isinstance(item, nn.Module):
        return item
    if required_arguments(item) != len(sizes or ()):
        return None
    with seeded(0):
        module = item(*sizes or ())
    return module if isinstance(module, nn.Module) else None


def _may_fit(
    item: Any, sizes: tuple[int, int] | None, kinds: list[str], tensors: dict[str, Tensor]
) -> bool:
    """Sizes beyond the saved weights are first tried without memory, as they could take all."""
    if sizes and max(sizes) > sum(tensor.numel() for tensor in tensors.values()):
        with suppress(Exception), torch.device("meta"):  # Not every factory can work there.
            return (outline := _built(item, sizes)) is not None and _fits(outline, kinds, tensors)
    return True


def _fits(module: nn.Module, kinds: list[str], tensors: dict[str, Tensor]) -> bool:
    own = module.state_dict(keep_vars=True)
    return (layer_kinds(module), own.keys()) == (kinds, tensors.keys()) and all(
        not torch.is_tensor(tensor) or is_lazy(tensor) or tensor.shape == tensors[name].shape
        for name, tensor in own.items()
    )
