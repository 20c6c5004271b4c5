"""Engines: the few loops that touch every row. They hold no policy, and give equal results."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

import torch

from torchens.core.tracing import is_for_onnx
from torchens.trees.engines.tensor import TensorEngine as Engine

__all__ = ["Engine", "engine_for", "forcing", "use_engine"]

_NAMES = "numba", "tensor", "triton"
_DEFAULTS = {"cpu": "numba", "cuda": "triton"}
_forced: ContextVar[str | Engine | None] = ContextVar("engine", default=None)
_TENSOR = Engine()


@contextmanager
def use_engine(name: str) -> Iterator[None]:
    """Force a tree engine within a block, for tests and benchmarks.

    `name` is "numba", "tensor" or "triton". One that cannot run raises an error.
    """
    if name not in _NAMES:
        raise ValueError(f"There is no engine {name!r}. The engines are {_NAMES}.")
    with forcing(name):
        yield


@contextmanager
def forcing(engine: str | Engine) -> Iterator[None]:
    token = _forced.set(engine)
    try:
        yield
    finally:
        _forced.reset(token)


def engine_for(device: torch.device) -> Engine:
    if is_for_onnx() and isinstance(forced := _forced.get(), Engine):
        return forced
    if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
        return _TENSOR  # Only torch's own operations can be traced or mapped.
    forced = _forced.get()
    match forced or _DEFAULTS.get(device.type):
        case Engine() as engine:
            return engine
        case "numba" if device.type != "cpu":
            raise ValueError(f"The numba engine runs on the CPU, but the data is on {device}.")
        case "numba":
            return _numba_engine()
        case "triton":
            return _triton_engine(device, forced is not None)
    return _TENSOR


@cache
def _numba_engine() -> Engine:
    from torchens.trees.engines.numba import NumbaEngine

    return NumbaEngine()


@cache
def _triton_engine(device: torch.device, is_forced: bool) -> Engine:
    from torchens.trees.engines.checked import CheckedEngine

    return CheckedEngine(device, is_forced)
