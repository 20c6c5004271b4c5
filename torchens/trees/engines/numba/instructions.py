"""The few instructions that numba lacks, in portable LLVM. Indices are flat, into C arrays."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

_I32, _I64 = ir.IntType(32), ir.IntType(64)


def _address(context: Any, builder: Any, signature: Any, args: Any, place: int = 0) -> Any:
    """Of the item that the arguments at `place` and after it name: an array, then an index."""
    array = context.make_array(signature.args[place])(context, builder, args[place])
    return builder.gep(array.data, [args[place + 1]])


@intrinsic
def prefetch(_typing: Any, array: Any, _index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer = ir.IntType(8).as_pointer()
        shape = ir.FunctionType(ir.VoidType(), [pointer, _I32, _I32, _I32])
        address = builder.bitcast(_address(context, builder, signature, args), pointer)
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer], shape)
        builder.call(function, [address, _I32(0), _I32(3), _I32(1)])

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


def _adder(n_words: int) -> Any:
    @intrinsic
    def add(_typing: Any, sums: Any, _at: Any, words: Any, _start: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            kind = ir.VectorType(_I64, n_words)
            into, source = (
                builder.bitcast(_address(context, builder, signature, args, i), kind.as_pointer())
                for i in (0, 2)
            )
            addends = (builder.load(pointer, align=8, typ=kind) for pointer in (into, source))
            builder.store(builder.add(*addends), into, align=8)

        return types.void(sums, types.int64, words, types.int64), emit

    return add


# sums[at : at + n] += words[start : start + n], as one vector.
add_two, add_four = _adder(2), _adder(4)


@intrinsic
def atomic_read(_typing: Any, array: Any, _index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load_atomic(_address(context, builder, signature, args), "acquire", 8)

    return types.int64(array, types.int64), emit


@intrinsic
def atomic_add(_typing: Any, array: Any, _index: Any, _amount: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.atomic_rmw("add", _address(context, builder, signature, args), args[2], "acq_rel")

    return types.void(array, types.int64, types.int64), emit


@intrinsic
def atomic_swap_if(_typing: Any, array: Any, _index: Any, _expected: Any, _new: Any) -> Any:
    """Replace an item if it is as expected, and say whether it was."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _address(context, builder, signature, args)
        return builder.extract_value(builder.cmpxchg(address, *args[2:], "acq_rel", "acquire"), 1)

    return types.boolean(array, types.int64, types.int64, types.int64), emit
