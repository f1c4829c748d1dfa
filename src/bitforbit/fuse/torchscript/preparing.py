"""Checks a parsed graph, and settles what its text leaves implicit. No sizes are needed yet."""

import dataclasses
import math
from typing import Any

import numpy as np

from bitforbit.core.errors import Error, nearest
from bitforbit.fuse.torchscript import functional, lowering
from bitforbit.fuse.torchscript.nodes import Block, Parsed, Printed, Statement, Type, Value, refusal
from bitforbit.fuse.torchscript.promotion import DOUBLE, LONG, is_float

_NUMBERS = {"int": int, "float": float, "bool": bool}
_ARGUMENTS = {"Tensor", "Scalar", "str", "List", "Tuple", "Optional", "NoneType", *_NUMBERS}
_UNPACKING = {"prim::ListUnpack", "prim::TupleUnpack", "prim::ConstantChunk"}
_WRAPPING = {"add", "sub", "subtract", "mul", "multiply", "div", "divide", "true_divide", "floor_divide"}
ROUNDED = "PyTorch prints only a few digits of a tensor constant"
_INLINE = "Print `.inlined_graph` instead of `.graph`."


def prepare(parsed: Parsed) -> tuple[Parsed, tuple[str, ...]]:
    """The graph as it is walked, and what its user should know about it."""
    work = _Preparation(parsed)
    body = work.block(parsed.body)
    inputs = tuple(each for each in body.inputs if not _is_module(each))
    for value in inputs:
        if not _can_be_passed(value.type):
            message = f"input {value} is not supported. Use tensors, numbers, strings, lists and tuples."
            raise refusal(parsed.source, parsed.line, message)
    body = dataclasses.replace(body, inputs=(*inputs, *work.lifted))
    return dataclasses.replace(parsed, body=body), tuple(work.notes)


def _is_module(value: Value) -> bool:
    return value.type.kind.startswith("__torch__.")


def _can_be_passed(kind: Type) -> bool:
    return kind.kind in _ARGUMENTS and all(map(_can_be_passed, kind.parts))


class _Preparation:
    def __init__(self, parsed: Parsed) -> None:
        self._parsed = parsed
        self._constants: dict[Value, Any] = {}
        self._attributes: dict[tuple[Value, str], Value] = {}
        self._same: dict[Value, Value] = {}
        self.lifted: list[Value] = []  # What the text does not hold, so that the caller must pass it.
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
                raise refusal(self._parsed.source, statement.line, str(error)) from None
        try:
            return Block(block.inputs, tuple(statements), self._used(block.outputs))
        except Error as error:
            raise refusal(self._parsed.source, self._parsed.line, str(error)) from None

    def _used(self, values: tuple[Value, ...]) -> tuple[Value, ...]:
        if any(map(_is_module, values)):
            raise Error(f"a module is called or passed on, and its code is not in this text. {_INLINE}")
        return tuple(self._same.get(each, each) for each in values)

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
        if isinstance(given, Printed) and given.elements is None:
            self._lift(output, statement.line)
            return []
        value = self._constants[output] = _typed(given, output.type)
        if isinstance(given, Printed) and given.rounded:
            self.notes.append(
                f"line {statement.line}: {ROUNDED}, so %{output.name} may differ from the one that was "
                "traced. Scripting keeps every digit."
            )
        return [dataclasses.replace(statement, attributes={"value": value})]

    def _attribute(self, statement: Statement) -> None:
        (owner,), (output,) = statement.inputs, statement.outputs
        if not _is_module(owner) or not (_is_module(output) or _can_be_passed(output.type)):
            raise Error(f"attribute {output} is not supported. Pass it as an argument.")
        key = self._same.get(owner, owner), str(statement.attributes.get("name"))
        self._same[output] = self._attributes.setdefault(key, output)
        if self._same[output] is output and not _is_module(output):
            self._lift(output, statement.line)

    def _lift(self, value: Value, line: int) -> None:
        self.lifted.append(value)
        self.notes.append(f"line {line}: the text does not hold %{value.name}, so it is a further argument.")

    def _on_one_device(self, inputs: tuple[Value, ...]) -> tuple[Value, ...]:
        """Autocasting looks at the device. Going by the declared one gives the same types everywhere."""
        declared = [each.type.device for each in (inputs[0], *self._parsed.body.inputs) if each.type.device]
        on_cpu = declared[0] == "cpu" if declared else self._constants.get(inputs[1]) is False
        return (inputs[0], *(each for each in inputs[1 + on_cpu :: 2] for _ in range(2)))

    def _unwrapped(self, statement: Statement) -> list[Statement]:
        """Tracing prints the 0.5 of `x * 0.5` as a tensor. Only the result's type shows which it was."""
        first, second, *rest = statement.inputs
        value, declared = self._constants.get(second), statement.outputs[0].type.dtype
        wrapped = isinstance(value, np.ndarray) and not value.ndim and value.dtype in (LONG, DOUBLE)
        if not wrapped or declared is None or declared == second.type.dtype or first.type.kind != "Tensor":
            return [statement]
        number = Value(second.name, Type("Scalar"))
        made = Statement("prim::Constant", (), (number,), statement.line, {"value": np.asarray(value).item()})
        return [made, dataclasses.replace(statement, inputs=(first, number, *rest))]


def _check(statement: Statement) -> None:
    name, inputs, outputs = statement.operation, len(statement.inputs), len(statement.outputs)
    blocks = [(len(each.inputs), len(each.outputs)) for each in statement.blocks]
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
        fits = lowering.takes(name, inputs) and outputs <= 1 and not blocks
    else:
        space, _, short = name.partition("::")
        known = [each.partition("::")[2] for each in lowering.names() if each.startswith(space)]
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
    if isinstance(value, Printed) and kind.kind == "Tensor":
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
        return [_typed(each, kind.parts[0]) for each in value]
    if isinstance(value, tuple) and kind.kind == "Tuple" and len(value) == len(kind.parts):
        return tuple(map(_typed, value, kind.parts))
    raise Error(f"{value!r:.60} is no constant of type {kind}. Correct it, or pass it as an argument.")


def _array(printed: Printed, kind: Type) -> np.ndarray:
    elements = printed.elements or ()
    whole = all(isinstance(each, int) for each in elements)
    dtype = kind.dtype or (LONG if whole else DOUBLE)
    sizes = printed.sizes or tuple(1 if size is None else size for size in kind.sizes or ())
    if math.prod(sizes) != len(elements) or not (whole or is_float(dtype)):
        raise Error(f"{list(elements)} is no constant of type {kind}. Pass it as an argument.")
    with np.errstate(over="ignore"):
        return np.array(elements).astype(dtype).reshape(sizes)
