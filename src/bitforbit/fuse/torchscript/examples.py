"""Makes up arguments for a graph: what it declares, and a sensible choice where it is silent."""

import math
from typing import Any

import numpy as np
import psutil

from bitforbit.core.arrays import Layout
from bitforbit.core.errors import Error
from bitforbit.fuse.torchscript.nodes import ParsedGraph, Type, Value, error_at
from bitforbit.fuse.torchscript.ops.shape import checked
from bitforbit.fuse.torchscript.promotion import BOOL, FLOAT, is_float

_ELEMENTS_LOG2 = 20  # Of a tensor whose sizes are open.
# Which operand of an operation must be a mask.
_MASKS = {"aten::where": 0, "aten::masked_fill": 1, "aten::masked_fill_": 1}
_BITWISE = ("aten::__and__", "aten::__or__", "aten::__xor__", "aten::bitwise_")
_ROOTS = "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "batch_norm", "native_batch_norm"
_POSITIVE = {f"aten::{name}" for name in _ROOTS}


def layouts(parsed: ParsedGraph) -> list[Any]:
    """An argument for each input, with a `Layout` for each tensor."""
    parsed.check()
    inputs, masks = parsed.body.inputs, _masks(parsed)
    exponents = {op.inputs[1] for op in parsed.body.walk() if op.operation == "aten::pow"}
    tensors = [tensor for value in inputs for tensor in _tensors(value.type)]
    shapes = [tensor.sizes for tensor in tensors if tensor.sizes is not None]
    # Open sizes must broadcast with those that other inputs declare.
    known = {
        -1 - axis: size for shape in shapes for axis, size in enumerate(shape[::-1]) if size and size > 1
    }
    rank = max([2 * (len(shapes) < len(tensors)), *map(len, shapes)])
    widest = tuple(known.get(axis) for axis in range(-rank, 0))
    if not any(None in shape for shape in shapes) and any(len(shape) > 1 for shape in shapes):
        widest = tuple(size or 1 for size in widest)
    spare_log2 = _ELEMENTS_LOG2 - math.log2(math.prod(known.values()))
    side = 2 ** max(2, int(spare_log2 / (widest.count(None) or 1)))
    default_dtype = next(
        (tensor.dtype for tensor in tensors if tensor.dtype is not None and is_float(tensor.dtype)), FLOAT
    )

    def example(value: Value, kind: Type) -> Any:
        if kind.kind == "Tensor":
            sizes = widest if kind.sizes is None else kind.sizes
            shape = checked(
                [
                    known.get(axis, side) if size is None else size
                    for axis, size in enumerate(sizes, -len(sizes))
                ]
            )
            dtype = (BOOL if value in masks else default_dtype) if kind.dtype is None else kind.dtype
            if kind.strides is None or None in sizes:
                return Layout.dense(dtype, shape)
            return Layout(dtype, shape, tuple(dtype.itemsize * stride for stride in kind.strides))
        if kind.kind == "Optional":
            return example(value, kind.parts[0])
        if kind.kind == "Tuple":
            return tuple(example(value, part) for part in kind.parts)
        if kind.kind == "List" and kind.parts[0].kind == "Tensor":
            return [example(value, kind.parts[0])] * 2
        numbers = {"int": 1, "float": 0.75, "Scalar": 0.75, "bool": False, "NoneType": None}
        if kind.kind not in numbers:
            raise Error(
                f"no value can be made up for {value}. Make it a constant, or call the graph from Python."
            )
        # An int is nearly always an alpha of 1, and an exponent a square.
        number = numbers[kind.kind]
        return type(number)(2) if value in exponents and number else number

    try:
        return [example(value, value.type) for value in inputs]
    except Error as error:
        raise error_at(parsed.source, parsed.line, str(error)) from None


def _tensors(kind: Type) -> list[Type]:
    return [kind] if kind.kind == "Tensor" else [tensor for part in kind.parts for tensor in _tensors(part)]


def _masks(parsed: ParsedGraph) -> set[Value]:
    masks: set[Value] = set()
    for statement in parsed.body.walk():
        if statement.operation.startswith(_BITWISE):
            masks.update(statement.inputs)
        elif statement.operation in _MASKS:
            masks.add(statement.inputs[_MASKS[statement.operation]])
    return masks


def arguments(parsed: ParsedGraph, seed: int) -> list[Any]:
    """Draw standard normal values, or positive ones where a root or a logarithm would give mostly NaN."""
    rng = np.random.default_rng(seed)
    positive = any(
        op.operation.removesuffix("_") in _POSITIVE
        or (op.operation == "aten::pow" and op.inputs[1].type.kind != "int")
        for op in parsed.body.walk()
    )

    def filled(example: Any) -> Any:
        if not isinstance(example, Layout):
            return type(example)(map(filled, example)) if isinstance(example, list | tuple) else example
        count = example.span[1] // example.dtype.itemsize
        if 16 * count > psutil.virtual_memory().available:
            message = (
                f"an input spans {example.span[1]:,} bytes, more than is free here. Declare smaller sizes."
            )
            raise error_at(parsed.source, parsed.line, message)
        values: np.ndarray
        if is_float(example.dtype):
            values = rng.uniform(0.5, 1.5, count) if positive else rng.standard_normal(count)
        else:  # No zeros among integers, since eager raises on dividing by them.
            values = rng.integers(0, 2, count) if example.dtype == BOOL else rng.integers(1, 100, count)
        return np.ndarray(
            example.shape, example.dtype, values.astype(example.dtype).view(np.uint8), 0, example.strides
        )

    return filled(layouts(parsed))
