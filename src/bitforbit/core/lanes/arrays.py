"""Renders a program as a NumPy function."""

from collections.abc import Callable
from typing import Any

import numpy as np

from bitforbit.core.lanes.expression import Expr, Program
from bitforbit.core.lanes.numpy_fma import multiply_add

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "abs": np.abs,
    "neg": np.negative,
    "sqrt": np.sqrt,
    "fma": multiply_add,
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "rint": np.rint,
    "copysign": np.copysign,
    "fmod": np.fmod,
    "quotient": lambda a, b: (a - np.fmod(a, b)) // b,
    "popcount": np.bitwise_count,
    "where": np.where,
    "convert": np.asarray,
}


def _saturate(x: Any, dtype: np.dtype) -> Any:
    info = np.iinfo(dtype)
    low, beyond = float(info.min), float(info.max + 1)
    inside = np.where(x < beyond, np.maximum(x, low), 0).astype(dtype)
    return np.where(x >= beyond, dtype.type(info.max), inside)


def _rarely(program: Program, *operands: Any) -> Any:
    condition, usual, *arguments = np.broadcast_arrays(*operands)
    result = usual.copy()
    if condition.any():
        (result[condition],) = program.render([argument[condition] for argument in arguments], _evaluate)
    return result


def _evaluate(step: Expr, *operands: Any) -> Any:
    match step.op:
        case "constant":
            return step.value
        case "shl":
            return operands[0] << step.value
        case "shl_each":
            return operands[0] << operands[1]
        case "shr":
            return operands[0] >> step.value
        case "shr_each":
            return operands[0] >> operands[1]
        case "saturate":
            return _saturate(operands[0], step.dtype)
        case "rarely":
            return _rarely(step.value, *operands)
        case "view":
            return operands[0].view(step.dtype)
    return _FUNCTIONS[step.op](*operands).astype(step.dtype, copy=False)


def to_numpy(program: Program) -> Callable[..., tuple[np.ndarray, ...]]:
    """A function of arrays that broadcast together. It takes a sequence for each group."""

    def function(*given: Any) -> tuple[np.ndarray, ...]:
        flat: list[Any] = []
        for parameter, value in zip(program.parameters.values(), given, strict=True):
            flat.extend(value if isinstance(parameter, tuple) else [value])
        arrays = [
            np.asarray(value, argument.dtype) for value, argument in zip(flat, program.arguments, strict=True)
        ]
        with np.errstate(all="ignore"):
            return tuple(program.render(arrays, _evaluate))

    return function
