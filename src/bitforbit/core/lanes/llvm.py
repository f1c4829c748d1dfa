"""Programs as LLVM vector code that names no target."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from bitforbit.core.lanes.expression import COMPARISONS, Expr, Program
from bitforbit.core.machine import call

_ARITHMETIC = {
    "add": "add",
    "sub": "sub",
    "mul": "mul",
    "div": "div",
    "and": "and_",
    "or": "or_",
    "xor": "xor",
    "shl_each": "shl",
}
_INTRINSICS = {"abs": "fabs", "sqrt": "sqrt", "popcount": "ctpop"}


def vector_type(dtype: np.dtype, width: int) -> Any:
    if dtype.kind == "f":
        return ir.VectorType(ir.DoubleType() if dtype.itemsize == 8 else ir.FloatType(), width)
    return ir.VectorType(ir.IntType(1 if dtype.kind == "b" else 8 * dtype.itemsize), width)


def broadcast(builder: Any, scalar: Any, width: int) -> Any:
    empty = ir.VectorType(scalar.type, width)(ir.Undefined)
    first = builder.insert_element(empty, scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first, empty, ir.VectorType(ir.IntType(32), width)(None))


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


def emit(builder: Any, program: Program, arguments: Sequence[Any], width: int) -> list[Any]:
    """Emit the program on vectors of `width` lanes. No instruction carries a fast-math flag."""

    def instruction(step: Expr, *x: Any) -> Any:
        dtype, kind = step.dtype, vector_type(step.dtype, width)
        match step.op:
            case "constant":
                return broadcast(builder, kind.element(step.value.item()), width)
            case "shl" | "shr":
                shift = (
                    builder.shl if step.op == "shl" else builder.ashr if dtype.kind == "i" else builder.lshr
                )
                return shift(x[0], broadcast(builder, kind.element(step.value), width))
            case "abs" | "sqrt" | "popcount":
                suffix = f"v{width}{'f' if dtype.kind == 'f' else 'i'}{8 * dtype.itemsize}"
                return call(builder, f"llvm.{_INTRINSICS[step.op]}.{suffix}", kind, *x)
            case "where":
                return builder.select(*x)
            case "convert":
                return _convert(builder, x[0], step.operands[0].dtype, dtype, kind)
            case "view":
                return builder.bitcast(x[0], kind)
        if step.op in COMPARISONS:
            return _compare(builder, COMPARISONS[step.op], step.operands[0].dtype, *x)
        return getattr(builder, ("f" if dtype.kind == "f" else "") + _ARITHMETIC[step.op])(*x)

    return program.render(arguments, instruction)
