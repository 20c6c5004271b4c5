"""How kernels are compiled and cached, and the few instructions that numba lacks.

Kernels index with `u(i)`, which spares numba's test for a negative index. The cast is made only
where it is used, because arithmetic that mixes signed and unsigned integers gives floats.
"""

import hashlib
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, overload, register_jitable

from torchens.trees import layout, rules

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
    *sorted(Path(__file__).parent.glob("*.py")),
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
    return numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function)


def called(function: Callable[..., Any]) -> Any:
    """Compile a function that kernels call, for one that is large or seldom reached."""
    return numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function)


def _teach_rules() -> None:
    scalar_primitives: dict[Callable[..., Any], Callable[..., Any]] = {
        rules.where: lambda condition, chosen, otherwise: chosen if condition else otherwise,
        rules.to_float: lambda value: np.float64(value),
        rules.to_int: lambda value: np.int64(value),
        rules.to_bits: lambda value: np.float64(value).view(np.int64),
        rules.from_bits: lambda bits: np.int64(bits).view(np.float64),
    }
    options = {**_OPTIONS, "forceinline": True}
    for _, rule in inspect.getmembers(rules, inspect.isfunction):
        if scalar := scalar_primitives.get(rule):
            overload(rule, options, strict=False)(lambda *_, scalar=scalar: scalar)
        else:
            register_jitable(**options)(rule)


_teach_rules()


@intrinsic
def prefetch(_typing: Any, array: Any, index: Any) -> Any:
    """Start loading the item at a flat index of a contiguous array."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        data = context.make_array(signature.args[0])(context, builder, args[0]).data
        pointer, i32 = ir.IntType(8).as_pointer(), ir.IntType(32)
        shape = ir.FunctionType(ir.VoidType(), [pointer, i32, i32, i32])
        address = builder.bitcast(builder.gep(data, [args[1]]), pointer)
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer], shape)
        builder.call(function, [address, i32(0), i32(3), i32(1)])

    return types.void(array, types.int64), emit


@intrinsic
def lowest_bit(_typing: Any, _word: Any) -> Any:
    """The place of the lowest set bit; 64 if there is none."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], ir.IntType(1)(0))

    return types.int64(types.int64), emit


@intrinsic
def count_bits(_typing: Any, _word: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.ctpop(args[0])

    return types.int64(types.int64), emit


@intrinsic
def choose(_typing: Any, _condition: Any, chosen: Any, _otherwise: Any) -> Any:
    """`chosen if condition else otherwise`, never as a branch, for conditions that are random."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        selection = builder.select(*args)
        selection.set_metadata("unpredictable", builder.module.add_metadata([]))
        return selection

    chosen = types.unliteral(chosen)
    return chosen(types.boolean, chosen, chosen), emit
