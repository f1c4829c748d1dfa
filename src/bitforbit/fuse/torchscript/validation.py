"""Checks a parsed graph, and makes explicit what its text leaves out. No sizes are needed yet."""

import dataclasses
import math
from typing import Any

import numpy as np

from bitforbit.core.errors import Error, nearest
from bitforbit.fuse.torchscript import functional, lowering
from bitforbit.fuse.torchscript.nodes import (
    Block,
    ParsedGraph,
    Statement,
    TensorLiteral,
    Type,
    Value,
    error_at,
)
from bitforbit.fuse.torchscript.promotion import DOUBLE, HALVES, LONG, is_float

_NUMBERS = {"int": int, "float": float, "bool": bool}
_ARGUMENTS = {"Tensor", "Scalar", "str", "List", "Tuple", "Optional", "NoneType", *_NUMBERS}
_UNPACKING = {"prim::ListUnpack", "prim::TupleUnpack", "prim::ConstantChunk"}
_WRAPPING = {"add", "sub", "subtract", "mul", "multiply", "div", "divide", "true_divide", "floor_divide"}
_HALF_DIGITS = 5  # They tell any two values of a half type apart.
_INLINE = "Print `.inlined_graph` instead of `.graph`."


def prepare(parsed: ParsedGraph, exact_constants: bool) -> tuple[ParsedGraph, tuple[str, ...]]:
    """Return the graph in the form that is interpreted, and notes for its user."""
    try:
        return _prepared(parsed, _Checker(parsed, exact_constants))
    except Error as error:
        return ParsedGraph.refused(parsed.source, parsed.line, error), ()


def _prepared(parsed: ParsedGraph, checker: "_Checker") -> tuple[ParsedGraph, tuple[str, ...]]:
    body = checker.block(parsed.body)
    inputs = tuple(value for value in body.inputs if not _is_module(value))
    for value in inputs:
        if not _can_be_passed(value.type):
            message = f"input {value} is not supported. Use tensors, numbers, strings, lists and tuples."
            raise error_at(parsed.source, parsed.line, message)
    body = dataclasses.replace(body, inputs=(*inputs, *checker.extra_inputs))
    return dataclasses.replace(parsed, body=body), tuple(checker.notes)


def _is_module(value: Value) -> bool:
    return value.type.kind.startswith("__torch__.")


def _can_be_passed(kind: Type) -> bool:
    return kind.kind in _ARGUMENTS and all(map(_can_be_passed, kind.parts))


class _Checker:
    def __init__(self, parsed: ParsedGraph, exact_constants: bool) -> None:
        self._parsed, self._exact_constants = parsed, exact_constants
        self._numbers: dict[Value, Value] = {}  # The argument that a rounded constant is made from.
        self._constants: dict[Value, Any] = {}
        self._attributes: dict[tuple[Value, str], Value] = {}
        self._aliases: dict[Value, Value] = {}
        self.extra_inputs: list[Value] = []  # What the text does not hold, so that the caller must pass it.
        self.notes: list[str] = []

    def block(self, block: Block) -> Block:
        statements = []
        for statement in block.statements:
            blocks = tuple(map(self.block, statement.blocks))
            try:
                if statement.operation != "prim::GetAttr":
                    statement = dataclasses.replace(
                        statement, inputs=self._used(statement.inputs), blocks=blocks
                    )
                statements += self._statement(statement)
            except Error as error:
                raise error_at(self._parsed.source, statement.line, str(error)) from None
        try:
            return Block(block.inputs, tuple(statements), self._used(block.outputs))
        except Error as error:
            raise error_at(self._parsed.source, self._parsed.line, str(error)) from None

    def _used(self, values: tuple[Value, ...]) -> tuple[Value, ...]:
        if any(map(_is_module, values)):
            raise Error(f"a module is called or passed on, and its code is not in this text. {_INLINE}")
        return tuple(self._aliases.get(value, value) for value in values)

    def _statement(self, statement: Statement) -> list[Statement]:
        name, inputs = statement.operation, statement.inputs
        _check(statement)
        if name == "prim::Constant":
            return self._constant(statement)
        if name == "prim::GetAttr":
            self._attribute(statement)
            return []
        if name == "prim::CallFunction":
            called = self._constants.get(inputs[0]) if inputs[0].type.kind == "Function" else None
            if not (isinstance(called, str) and functional.is_known(called, len(inputs) - 1)):
                raise Error(f"the code of function {called!r:.80} is not in this text. {_INLINE}")
            return [dataclasses.replace(statement, attributes={"name": called})]
        if name.startswith("aten::_autocast_to_"):
            return [dataclasses.replace(statement, inputs=self._on_one_device(inputs))]
        if name.removeprefix("aten::").removesuffix("_") in _WRAPPING and statement.outputs:
            return self._unwrapped(statement)
        return [statement]

    def _constant(self, statement: Statement) -> list[Statement]:
        (output,) = statement.outputs
        given = statement.attributes.get("name" if output.type.kind == "Function" else "value")
        if isinstance(given, TensorLiteral) and given.elements is None:
            self._lift(output, statement.line)
            return []
        value = _typed(given, output.type)
        if isinstance(given, TensorLiteral) and not self._exact_constants and _may_be_rounded(given, value):
            return self._asked_for(statement, value)
        self._constants[output] = value
        return [dataclasses.replace(statement, attributes={"value": value})]

    def _asked_for(self, statement: Statement, printed: np.ndarray) -> list[Statement]:
        """Make a constant an argument. Tracing prints a Python float as a float64 tensor without axes."""
        (output,), is_number = statement.outputs, printed.dtype == DOUBLE and not printed.ndim
        shown = ", ".join(f"{element:g}" for element in printed.astype(float).flat)
        self.notes.append(
            f"line {statement.line}: PyTorch printed %{output.name} with few digits, as {shown}, so it is a "
            "further argument. If those digits are all that it has, load with exact_constants=True."
        )
        if not is_number:
            self._aliases[output] = Value(output.name, Type("Tensor", printed.dtype, printed.shape))
            self.extra_inputs.append(self._aliases[output])
            return []
        number = self._numbers[output] = Value(output.name, Type("float"))
        self.extra_inputs.append(number)
        return [Statement("prim::NumToTensor", (number,), (output,), statement.line)]

    def _attribute(self, statement: Statement) -> None:
        (owner,), (output,) = statement.inputs, statement.outputs
        if not _is_module(owner) or not (_is_module(output) or _can_be_passed(output.type)):
            raise Error(f"attribute {output} is not supported. Pass it as an argument.")
        key = self._aliases.get(owner, owner), str(statement.attributes.get("name"))
        self._aliases[output] = self._attributes.setdefault(key, output)
        if self._aliases[output] is output and not _is_module(output):
            self._lift(output, statement.line)

    def _lift(self, value: Value, line: int) -> None:
        self.extra_inputs.append(value)
        self.notes.append(f"line {line}: the text does not hold %{value.name}, so it is a further argument.")

    def _on_one_device(self, inputs: tuple[Value, ...]) -> tuple[Value, ...]:
        """Autocasting looks at the device. Going by the declared one gives the same types everywhere."""
        declared = [
            value.type.device for value in (inputs[0], *self._parsed.body.inputs) if value.type.device
        ]
        on_cpu = declared[0] == "cpu" if declared else self._constants.get(inputs[1]) is False
        return (inputs[0], *(value for value in inputs[1 + on_cpu :: 2] for _ in range(2)))

    def _unwrapped(self, statement: Statement) -> list[Statement]:
        """Tracing prints the 0.5 of `x * 0.5` as a tensor. Only the result's type shows which it was."""
        first, second, *rest = statement.inputs
        value, declared = self._constants.get(second), statement.outputs[0].type.dtype
        wrapped = isinstance(value, np.ndarray) and not value.ndim and value.dtype in (LONG, DOUBLE)
        if declared is None or declared == second.type.dtype or first.type.kind != "Tensor":
            return [statement]
        if second in self._numbers:
            return [dataclasses.replace(statement, inputs=(first, self._numbers[second], *rest))]
        if not wrapped:
            return [statement]
        number = Value(second.name, Type("Scalar"))
        made = Statement("prim::Constant", (), (number,), statement.line, {"value": np.asarray(value).item()})
        return [made, dataclasses.replace(statement, inputs=(first, number, *rest))]


def _may_be_rounded(printed: TensorLiteral, value: np.ndarray) -> bool:
    """Even {1} may be: that is how 1.0000001 is printed."""
    if printed.digits is None or not is_float(value.dtype):
        return False
    return value.dtype not in HALVES or printed.digits < _HALF_DIGITS


def _check(statement: Statement) -> None:
    name, inputs, outputs = statement.operation, len(statement.inputs), len(statement.outputs)
    blocks = [(len(block.inputs), len(block.outputs)) for block in statement.blocks]
    if name == "prim::If":
        fits = inputs == 1 and blocks == [(0, outputs)] * 2
    elif name == "prim::Loop":
        fits = inputs == outputs + 2 and blocks == [(outputs + 1, outputs + 1)]
    elif name in _UNPACKING:
        fits = inputs == 1 and not blocks
    elif name in ("prim::Constant", "prim::GetAttr"):
        fits = (inputs, outputs, blocks) == (name == "prim::GetAttr", 1, [])
    elif name == "prim::CallFunction":
        fits = inputs > 0 and outputs == 1 and not blocks
    elif (lowering.out_of_place(name) or name) in lowering.names():
        fits = lowering.takes(name, inputs) and lowering.gives(name, outputs) and not blocks
    else:
        space, _, short = name.partition("::")
        known = [name.partition("::")[2] for name in lowering.names() if name.startswith(space)]
        similar = ", ".join(nearest(short, known, 3)) or "none"
        raise Error(f"{name} is not supported (nearest: {similar}). Run it outside the graph.")
    if not fits:
        raise Error(
            f"{name} with {inputs} operands and {outputs} results is not supported. Write it another way."
        )


def _typed(value: Any, kind: Type) -> Any:
    """A bool is printed as 1, and a float that was written by hand may lack its point."""
    if value is None and kind.kind in ("NoneType", "Optional", "Tensor"):
        return None
    if isinstance(value, TensorLiteral) and kind.kind == "Tensor":
        return _array(value, kind)
    if isinstance(value, str) and kind.kind in ("str", "Device", "Function"):
        return value
    if isinstance(value, int | float) and kind.kind in ("float", "Scalar"):
        return float(value) if kind.kind == "float" else value
    if isinstance(value, int) and kind.kind in ("int", "bool"):
        return _NUMBERS[kind.kind](value)
    if kind.kind == "Optional":
        return _typed(value, kind.parts[0])
    if isinstance(value, list) and kind.kind == "List" and kind.parts[0].kind in ("str", *_NUMBERS):
        return [_typed(item, kind.parts[0]) for item in value]
    if isinstance(value, tuple) and kind.kind == "Tuple" and len(value) == len(kind.parts):
        return tuple(map(_typed, value, kind.parts))
    raise Error(f"{value!r:.60} is no constant of type {kind}. Correct it, or pass it as an argument.")


def _array(printed: TensorLiteral, kind: Type) -> np.ndarray:
    elements = printed.elements or ()
    integral = all(isinstance(element, int) for element in elements)
    dtype = kind.dtype or (LONG if integral else DOUBLE)
    sizes = printed.sizes or tuple(1 if size is None else size for size in kind.sizes or ())
    if math.prod(sizes) != len(elements) or not (integral or is_float(dtype)):
        raise Error(f"{list(elements)} is no constant of type {kind}. Pass it as an argument.")
    with np.errstate(over="ignore"):
        return np.array(elements).astype(dtype).reshape(sizes)
