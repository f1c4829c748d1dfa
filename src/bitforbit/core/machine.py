"""Numba intrinsics for instructions that it lacks, and for scratch arrays. Only kernels can call them."""

import sys
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from bitforbit.core.lanes.llvm import call
from bitforbit.core.lanes.vectors import address

# `platform.machine()` names the computer, which differs from the process where x64 Python is emulated on Arm.
_X86 = binding.get_process_triple().startswith("x86_64")
_ARM = binding.get_process_triple().startswith(("aarch64", "arm64"))
_I32, _I64, _VOID = ir.IntType(32), ir.IntType(64), ir.VoidType()

# MXCSR with every exception masked, or an empty FPCR: round to nearest, and keep subnormals.
DEFAULT_FLOAT_MODE = 0x1F80 if _X86 else 0


@intrinsic
def prefetch(typing: Any, array: Any, index: Any) -> Any:
    """Prefetch an element into the cache. The index may lie outside the array."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointer = builder.bitcast(address(context, builder, signature, values), cgutils.voidptr_t)
        call(builder, "llvm.prefetch.p0", _VOID, pointer, _I32(0), _I32(3), _I32(1))

    return types.void(array, index), emit


def _allocation(clears: bool) -> Any:
    """An intrinsic for a flat array that starts on a cache line. Numba's own take 0.2 s a type to compile."""

    def allocate(typing: Any, count: Any, dtype: Any) -> Any:
        kind = types.Array(dtype.dtype, 1, "C")

        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            size, itemsize = (
                context.cast(builder, values[0], count, types.int64),
                _I64(kind.dtype.bitwidth // 8),
            )
            memory = context.nrt.meminfo_alloc_aligned(builder, nbytes := builder.mul(size, itemsize), 64)
            array, data = (
                context.make_array(kind)(context, builder),
                context.nrt.meminfo_data(builder, memory),
            )
            if clears:
                cgutils.memset(builder, data, nbytes, 0)
            layout = {"shape": [size], "strides": [itemsize], "itemsize": itemsize, "meminfo": memory}
            context.populate_array(array, data=builder.bitcast(data, array.data.type), **layout)
            return array._getvalue()

        return kind(count, dtype), emit

    return intrinsic(allocate)


empty, zeros = _allocation(False), _allocation(True)


def _atomic(operation: str) -> Any:
    """An intrinsic for an atomic read-modify-write with acquire-release order. It returns the old value."""

    def fetch(typing: Any, array: Any, index: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            pointer = address(context, builder, signature, values)
            operand = context.cast(builder, values[2], value, array.dtype)
            return builder.atomic_rmw(operation, pointer, operand, "acq_rel")

        return array.dtype(array, index, value), emit

    return intrinsic(fetch)


fetch_add, fetch_max = _atomic("add"), _atomic("max")  # `max` is for signed integers.


@intrinsic
def acquire(typing: Any, array: Any, index: Any) -> Any:
    """Load an element with acquire order, which shows what other threads wrote before their `fetch_add`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = address(context, builder, signature, values)
        return builder.load_atomic(pointer, "acquire", array.dtype.bitwidth // 8)

    return array.dtype(array, index), emit


@intrinsic
def pause(typing: Any) -> Any:
    """Hint to the core that this is a spin-wait loop."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        if _X86:
            call(builder, "llvm.x86.sse2.pause", _VOID)

    return types.void(), emit


@intrinsic
def give_way(typing: Any) -> Any:
    """Yield the core to another thread."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        call(builder, "SwitchToThread" if sys.platform == "win32" else "sched_yield", _I32)

    return types.void(), emit


@intrinsic
def call_at(typing: Any, function: Any, words: Any, first: Any, last: Any) -> Any:
    """Call the machine code at an address, as `void f(int64_t *words, int64_t first, int64_t last)`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        data = context.make_array(words)(context, builder, values[1]).data
        prototype = ir.FunctionType(_VOID, [data.type, _I64, _I64])
        builder.call(builder.inttoptr(values[0], prototype.as_pointer()), [data, *values[2:]])

    return types.void(types.int64, words, types.int64, types.int64), emit


@intrinsic
def lowest_bit(typing: Any, word: Any) -> Any:
    """The position of the lowest set bit."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return context.cast(builder, builder.cttz(values[0], cgutils.true_bit), word, types.int64)

    return types.int64(word), emit


@intrinsic
def count_bits(typing: Any, word: Any) -> Any:
    """The number of set bits."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return context.cast(builder, builder.ctpop(values[0]), word, types.int64)

    return types.int64(word), emit


@intrinsic
def exchange_float_mode(typing: Any, mode: Any) -> Any:
    """Set this thread's floating-point control register and return what it held."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if _ARM:
            old = call(builder, "llvm.aarch64.get.fpcr", _I64)
            call(builder, "llvm.aarch64.set.fpcr", _VOID, values[0])
            return old
        if not _X86:
            return values[0]
        slot = cgutils.alloca_once(builder, _I32)
        pointer = builder.bitcast(slot, cgutils.voidptr_t)
        call(builder, "llvm.x86.sse.stmxcsr", _VOID, pointer)
        old = builder.load(slot)
        builder.store(builder.trunc(values[0], _I32), slot)
        call(builder, "llvm.x86.sse.ldmxcsr", _VOID, pointer)
        return builder.zext(old, _I64)

    return types.int64(types.int64), emit
