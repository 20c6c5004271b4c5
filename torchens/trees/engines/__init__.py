"""Engines: the few loops that touch every row. They hold no policy, and give equal results."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

import torch

from torchens.trees.engines.tensor import TensorEngine as Engine

__all__ = ["Engine", "engine_for", "use_engine"]

_forced: ContextVar[str | None] = ContextVar("engine", default=None)
_TENSOR = Engine()


@contextmanager
def use_engine(name: str) -> Iterator[None]:
    """Force a tree engine, "numba" or "tensor", within a block. For tests and benchmarks."""
    if name not in ("numba", "tensor"):
        raise ValueError(f"There is no engine {name!r}. The engines are 'numba' and 'tensor'.")
    token = _forced.set(name)
    try:
        yield
    finally:
        _forced.reset(token)


def engine_for(device: torch.device) -> Engine:
    if torch.compiler.is_compiling():  # Only torch's own operations can be traced.
        return _TENSOR
    name = _forced.get() or ("numba" if device.type == "cpu" else "tensor")
    if name == "tensor":
        return _TENSOR
    if device.type != "cpu":
        raise ValueError(f"The numba engine runs on the CPU, but the data is on {device}.")
    return _numba_engine()


@cache
def _numba_engine() -> Engine:
    from torchens.trees.engines.numba import NumbaEngine

    return NumbaEngine()
