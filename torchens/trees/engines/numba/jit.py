"""How kernels are compiled and cached.

Kernels index with `u(i)`, which spares numba's test for a negative index. The cast is made only
where it is used, because arithmetic that mixes signed and unsigned integers gives floats.
"""

import hashlib
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import numba
import numpy as np
from numba.extending import overload, register_jitable
from torch import Tensor

from torchens.trees import layout, newton, rules

type Array = np.ndarray[Any, Any]

u = numba.uint64
i64 = numba.int64

# Without the runtime there is no counting of references, which would cost more than small nodes
# do. So kernels allocate nothing: scratch arrays are passed in.
_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}

# numba's cache watches only a kernel's own file, so the cache is named after all that go into it.
_SOURCES = [
    Path(rules.__file__),
    Path(layout.__file__),
    Path(newton.__file__),
    *sorted(Path(__file__).parent.rglob("*.py")),
]
_DIGEST = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()[:8]


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls."""
    function.__qualname__ += f"_{_DIGEST}"
    try:
        return numba.njit(nogil=True, cache=True, **_OPTIONS)(function)
    except RuntimeError:  # Neither the install nor the home folder can be written to.
        return numba.njit(nogil=True, **_OPTIONS)(function)


def inlined(function: Callable[..., Any]) -> Any:
    """Compile a function into the kernels that call it."""
    return _for_kernels(function, forceinline=True)


def called(function: Callable[..., Any]) -> Any:
    """Compile a function that kernels call, for one that is large or seldom reached."""
    return _for_kernels(function, forceinline=False)


def summing(function: Callable[..., Any]) -> Any:
    """Compile a function whose float sums may be regrouped, so that they vectorise."""
    return _for_kernels(function, fastmath={"reassoc"})


def _for_kernels(function: Callable[..., Any], **options: Any) -> Any:
    # Unlike njit, this does not compile a function again for each constant that it is passed.
    return register_jitable(no_cpython_wrapper=True, **options, **_OPTIONS)(function)


def views(record: tuple[Any, ...]) -> Any:
    """The same record with NumPy views in place of its tensors."""
    fields = [
        field.numpy()
        if isinstance(field, Tensor)
        else views(field)
        if isinstance(field, tuple)
        else field
        for field in record
    ]
    return tuple(fields) if type(record) is tuple else cast(Any, record)._make(fields)


def _teach_rules() -> None:
    scalar_primitives: dict[Callable[..., Any], Callable[..., Any]] = {
        rules.where: lambda condition, chosen, otherwise: chosen if condition else otherwise,
        rules.to_float: lambda value: np.float64(value),
        rules.to_single: lambda value: np.float32(np.int32(value)),
        rules.to_int: lambda value: np.int64(value),
        rules.to_bits: lambda value: np.float64(value).view(np.int64),
        rules.from_bits: lambda bits: np.int64(bits).view(np.float64),
    }
    options = {**_OPTIONS, "forceinline": True, "no_cpython_wrapper": True}
    found = (inspect.getmembers(module, inspect.isfunction) for module in (rules, newton))
    for rule in {rule for members in found for _, rule in members}:
        if scalar := scalar_primitives.get(rule):
            overload(rule, options, strict=False)(lambda *_, scalar=scalar: scalar)
        else:
            inlined(rule)


_teach_rules()
