"""Programs as LLVM vector code that names no target."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from bitforbit.core.lanes.expression import COMPARISONS, Expr, Program

_ARITHMETIC = {
    "add": "add",
    "sub": "sub",
    "mul": "mul",
    "div": "div",
    "neg": "neg",
    "fmod": "rem",
    "and": "and_",
    "or": "or_",
    "xor": "xor",
    "shl_each": "shl",
}
_INTRINSICS = {"abs": "fabs", "popcount": "ctpop"} | {
    op: op for op in ("sqrt", "fma", "floor", "ceil", "trunc", "rint", "copysign")
}


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Emit a call to an LLVM intrinsic or a C function."""
    function = builder.module.globals.get(name)
    if function is None:
        function = ir.Function(builder.module, ir.FunctionType(result, [x.type for x in arguments]), name)
    return builder.call(function, arguments)


@functools.cache
def vector_type(dtype: np.dtype, width: int) -> Any:
    if dtype.kind == "f":
        return ir.VectorType(ir.DoubleType() if dtype.itemsize == 8 else ir.FloatType(), width)
    return ir.VectorType(ir.IntType(1 if dtype.kind == "b" else 8 * dtype.itemsize), width)


def broadcast(builder: Any, scalar: Any, width: int) -> Any:
    empty = ir.VectorType(scalar.type, width)(ir.Undefined)
    first = builder.insert_element(empty, scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first, empty, ir.VectorType(ir.IntType(32), width)(None))


def constant(value: Any, dtype: np.dtype, width: int) -> Any:
    return _constant(dtype.type(value).tobytes(), dtype, width)  # As cache keys, 0.0 and -0.0 are equal.


@functools.lru_cache(4096)
def _constant(bits: bytes, dtype: np.dtype, width: int) -> Any:
    kind = vector_type(dtype, width)
    return kind([kind.element(np.frombuffer(bits, dtype).item())] * width)


def _convert(builder: Any, value: Any, old: np.dtype, new: np.dtype, kind: Any) -> Any:
    if old.kind == "f":
        return (builder.fpext if new.itemsize > old.itemsize else builder.fptrunc)(value, kind)
    if new.kind == "f":
        return (builder.sitofp if old.kind == "i" else builder.uitofp)(value, kind)
    if new.itemsize > old.itemsize:
        return (builder.sext if old.kind == "i" else builder.zext)(value, kind)
    return builder.trunc(value, kind) if new.itemsize < old.itemsize else value


def _compare(builder: Any, symbol: str, dtype: np.dtype, a: Any, b: Any) -> Any:
    if dtype.kind == "f":
        return (builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered)(symbol, a, b)
    return (builder.icmp_signed if dtype.kind == "i" else builder.icmp_unsigned)(symbol, a, b)


def _saturate(builder: Any, x: Any, old: np.dtype, new: np.dtype, width: int) -> Any:
    """Convert with saturation. LLVM's own saturating conversions are not vectorised on x86."""
    info = np.iinfo(new)
    low, beyond, zero = (constant(float(bound), old, width) for bound in (info.min, info.max + 1, 0))
    raised = builder.select(builder.fcmp_ordered(">", x, low), x, low)
    inside = builder.select(builder.fcmp_ordered("<", x, beyond), raised, zero)
    whole = (builder.fptosi if new.kind == "i" else builder.fptoui)(inside, vector_type(new, width))
    return builder.select(builder.fcmp_ordered(">=", x, beyond), constant(info.max, new, width), whole)


def _slow_path(module: Any, program: Program, width: int) -> Any:
    """Return the slow path's function, which is defined once in a module however many steps call it."""
    name = f"lanes.{program.digest}.v{width}"
    if name not in module.globals:
        given = [vector_type(argument.dtype, width) for argument in program.arguments]
        kind = ir.FunctionType(vector_type(program.results[0].dtype, width), given)
        function = ir.Function(module, kind, name)
        function.linkage = "internal"
        function.attributes.add("noinline")
        function.attributes.add("nounwind")
        builder = ir.IRBuilder(function.append_basic_block())
        builder.ret(*emit(builder, program, function.args, width))
    return module.globals[name]


def _rarely(builder: Any, program: Program, operands: Sequence[Any], width: int) -> Any:
    condition, usual, *arguments = operands
    mask = builder.bitcast(condition, ir.IntType(width))
    before, slow, after = builder.block, builder.append_basic_block(), builder.append_basic_block()
    builder.cbranch(builder.icmp_unsigned("!=", mask, mask.type(0)), slow, after).set_weights([1, 2000])
    builder.position_at_end(slow)
    rare = builder.call(_slow_path(builder.module, program, width), arguments)
    blended = builder.select(condition, rare, usual)
    builder.branch(after)
    builder.position_at_end(after)
    result = builder.phi(usual.type)
    result.add_incoming(usual, before)
    result.add_incoming(blended, slow)
    return result


def instruction(builder: Any, step: Expr, operands: Sequence[Any], width: int) -> Any:
    """Emit one step on vectors of `width` lanes, with no fast-math flag. It may end in a new basic block."""
    op, dtype, x = step.op, step.dtype, operands
    if op in _ARITHMETIC:
        return getattr(builder, ("f" if dtype.kind == "f" else "") + _ARITHMETIC[op])(*x)
    if op in COMPARISONS:
        return _compare(builder, COMPARISONS[op], step.operands[0].dtype, *x)
    if op in _INTRINSICS:
        suffix = f"v{width}{'f' if dtype.kind == 'f' else 'i'}{8 * dtype.itemsize}"
        return call(builder, f"llvm.{_INTRINSICS[op]}.{suffix}", vector_type(dtype, width), *x)
    match op:
        case "constant":
            return constant(step.value, dtype, width)
        case "shl":
            return builder.shl(x[0], constant(step.value, dtype, width))
        case "shr" | "shr_each":
            length = constant(step.value, dtype, width) if op == "shr" else x[1]
            return (builder.ashr if dtype.kind == "i" else builder.lshr)(x[0], length)
        case "quotient":
            return (builder.sdiv if dtype.kind == "i" else builder.udiv)(*x)
        case "where":
            return builder.select(*x)
        case "convert":
            return _convert(builder, x[0], step.operands[0].dtype, dtype, vector_type(dtype, width))
        case "saturate":
            return _saturate(builder, x[0], step.operands[0].dtype, dtype, width)
        case "view":
            return builder.bitcast(x[0], vector_type(dtype, width))
        case "rarely":
            return _rarely(builder, step.value, x, width)
    raise TypeError(f"lanes have no operation {op!r}")


def emit(builder: Any, program: Program, arguments: Sequence[Any], width: int) -> list[Any]:
    """Emit a program, and return its results."""
    return program.render(arguments, lambda step, *operands: instruction(builder, step, operands, width))
