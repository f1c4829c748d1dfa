"""Interprets a graph. Branches, loops, numbers and lists are evaluated here, and tensors by a callback."""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from bitforbit.core.errors import Error
from bitforbit.fuse.torchscript import functional
from bitforbit.fuse.torchscript.nodes import Block, ParsedGraph, Statement, Value, error_at
from bitforbit.fuse.torchscript.ops.scalar import SCALAR

MAX_STEPS = 100_000  # With loops unrolled.

Call = Callable[[str, list[Any]], Any]
"""Carries out an operation on tensors. A constant is `prim::Constant` of a NumPy array."""


class _Located(Exception):
    """Carries an error past the statements around the one that it names."""


def walk(parsed: ParsedGraph, arguments: Sequence[Any], call: Call) -> list[Any]:
    try:
        return _Walk(call).block(parsed.body, arguments)
    except _Located as located:
        raise error_at(parsed.source, *located.args) from None


class _Walk:
    def __init__(self, call: Call) -> None:
        self._call, self._steps = call, itertools.count()
        self._values: dict[Value, Any] = {}

    def block(self, block: Block, arguments: Sequence[Any]) -> list[Any]:
        self._values.update(zip(block.inputs, arguments, strict=True))
        self._count()
        for statement in block.statements:
            try:
                self._count()
                results = self._results(statement, [self._values[value] for value in statement.inputs])
                if len(results) != len(statement.outputs):
                    raise Error(
                        f"it gives {len(results)} results, not {len(statement.outputs)}. Check the sizes."
                    )
            except (Error, ArithmeticError) as error:
                raise _Located(statement.line, f"in {statement.operation}, {error}") from None
            self._values.update(zip(statement.outputs, results, strict=True))
        return [self._values[output] for output in block.outputs]

    def _count(self) -> None:
        if next(self._steps) > MAX_STEPS:
            raise Error(f"loops unroll to more than {MAX_STEPS:,} operations. Loop in Python instead.")

    def _results(self, statement: Statement, operands: list[Any]) -> Sequence[Any]:
        name, attributes = statement.operation, statement.attributes
        if name == "prim::Constant":
            value = attributes["value"]
            if hasattr(value, "dtype"):
                return [self._call(name, [value])]
            return [list(value) if isinstance(value, list) else value]
        if name == "prim::If":
            return self.block(statement.blocks[0 if _flag(operands[0]) else 1], [])
        if name == "prim::Loop":
            return self._loop(statement.blocks[0], *operands)
        if name in ("prim::ListUnpack", "prim::TupleUnpack"):
            return self._do("aten::list", operands)
        if name == "prim::ConstantChunk":
            return self._do("aten::chunk", [*operands, attributes.get("chunks"), attributes.get("dim")])
        if name == "prim::CallFunction":
            name, operands = functional.to_aten(attributes["name"], operands[1:])
        result = self._do(name, operands)
        return result if len(statement.outputs) > 1 else [result][: len(statement.outputs)]

    def _do(self, name: str, operands: list[Any]) -> Any:
        if bound := SCALAR.bind(name, operands):
            return bound()
        return self._call(name, operands)

    def _loop(self, body: Block, trips: Any, proceed: Any, *carried: Any) -> Sequence[Any]:
        if not isinstance(trips, int):
            raise Error("the trip count is no int. Correct the graph.")
        state = list(carried)
        for trip in range(operator.index(trips)):
            if not _flag(proceed):
                break
            proceed, *state = self.block(body, [trip, *state])
        return state


def _flag(value: Any) -> bool:
    if not isinstance(value, int):
        raise Error("the condition is no bool. Correct the graph.")
    return bool(value)
