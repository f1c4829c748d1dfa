"""Programs as NumPy functions."""

from collections.abc import Callable
from typing import Any

import numpy as np

from bitforbit.core.lanes.expression import Expr, Program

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
    "sqrt": np.sqrt,
    "popcount": np.bitwise_count,
    "where": np.where,
    "convert": np.asarray,
}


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
        case "view":
            return operands[0].view(step.dtype)
    return _FUNCTIONS[step.op](*operands).astype(step.dtype, copy=False)


def to_numpy(program: Program) -> Callable[..., tuple[np.ndarray, ...]]:
    """A function of arrays that broadcast together. It takes a sequence for each group."""

    def function(*given: Any) -> tuple[np.ndarray, ...]:
        flat: list[Any] = []
        for parameter, value in zip(program.parameters.values(), given, strict=True):
            flat.extend(value if isinstance(parameter, tuple) else [value])
        arrays = [np.asarray(value, each.dtype) for value, each in zip(flat, program.arguments, strict=True)]
        with np.errstate(all="ignore"):
            return tuple(program.render(arrays, _evaluate))

    return function
