"""From text to callables."""

import functools
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bitforbit.core.errors import Error
from bitforbit.fuse.explain import Explanation
from bitforbit.fuse.function import Fused
from bitforbit.fuse.torchscript import examples, extract, interpreter, lowering, preparing
from bitforbit.fuse.torchscript.nodes import DTYPE_NAMED, Parsed, Type, Value, refusal
from bitforbit.fuse.torchscript.promotion import category, exact_type, node_as
from bitforbit.fuse.torchscript.tensors import Tensor
from bitforbit.fuse.tracer import scalar
from bitforbit.fuse.tracer.array import Traced

_NUMBERS: dict[str, Any] = {"bool": bool, "int": int, "float": int | float, "Scalar": int | float}


class ScriptGraph(Fused):
    """Call it with an argument for each of `inputs`. Sizes and strides may differ from those declared."""

    def __init__(self, parsed: Parsed, threads: int | None = None) -> None:
        self.name, self._text = f"{parsed.source}:{parsed.line}", parsed
        self.parsed, self.notes = preparing.prepare(parsed)
        super().__init__(functools.partial(_run, self.parsed), name=self.name, watch=False, threads=threads)
        self.__doc__ = ScriptGraph.__doc__

    @property
    def inputs(self) -> tuple[Value, ...]:
        return self.parsed.body.inputs

    @property
    def operations(self) -> int:
        return sum(
            each.operation.startswith("aten::") or each.operation == "prim::CallFunction"
            for each in self.parsed.body.everything()
        )

    def example(self, seed: int = 0) -> list[Any]:
        """Seeded arguments: NumPy arrays with the declared types, sizes and strides, and numbers."""
        return examples.arguments(self.parsed, seed)

    def explain(self, /, *args: Any, device: str | None = None, **kwargs: Any) -> Explanation:
        """Without arguments, for those that the graph declares."""
        return super().explain(*(args or examples.layouts(self.parsed)), device=device, **kwargs)

    def __reduce__(self) -> Any:
        return ScriptGraph, (self._text, self._threads)

    def __repr__(self) -> str:
        return f"<graph({', '.join(map(repr, self.inputs))}) from {self.name}>"


def load_ir(path_or_text: str | os.PathLike[str], *, threads: int | None = None) -> list[ScriptGraph]:
    """A callable for each TorchScript graph in a file, a folder or a text. Nothing in it is executed."""
    graphs = list(load_some(path_or_text, None, threads).values())
    if rounded := [
        f"{each.parsed.source}, {note}" for each in graphs for note in each.notes if preparing.ROUNDED in note
    ]:
        warnings.warn(rounded[0], stacklevel=2)
    return graphs


def load_some(
    path_or_text: str | os.PathLike[str], ids: Sequence[int] | None, threads: int | None = None
) -> dict[int, ScriptGraph]:
    """The others must be well formed, but may hold operations that we lack."""
    found = extract.find(path_or_text)
    for number in ids or ():
        if not 0 <= number < len(found):
            raise Error(f"There is no graph {number}. Choose from 0 to {len(found) - 1}.")
    return {number: ScriptGraph(found[number], threads) for number in ids or range(len(found))}


def leaves(value: Any) -> list[Any]:
    return [leaf for each in value for leaf in leaves(each)] if type(value) in (list, tuple) else [value]


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """The same lists and tuples, around other leaves."""
    if type(value) in (list, tuple):
        return type(value)(mapped(function, each) for each in value)
    return function(value)


def _run(parsed: Parsed, *arguments: Any, **named: Any) -> Any:
    inputs = parsed.body.inputs
    if named or len(arguments) != len(inputs):
        wanted = ", ".join(map(repr, inputs))
        given = "takes none by name" if named else f"got {len(arguments)}"
        raise refusal(
            parsed.source,
            parsed.line,
            f"the graph takes {len(inputs)} arguments and {given}. Pass {wanted:.500}.",
        )
    operands = []
    for position, (value, argument) in enumerate(zip(inputs, arguments, strict=True)):
        try:
            operands.append(_operand(argument, value.type))
        except Error as error:
            raise refusal(
                parsed.source, parsed.line, f"argument {position} is for {value}, but {error}"
            ) from None
    results = interpreter.walk(parsed, operands, lowering.lower)
    outputs = results[0] if len(results) == 1 else tuple(results)
    return mapped(lambda each: each.array if type(each) is Tensor else each, outputs)


def _operand(argument: Any, kind: Type) -> Any:
    value = scalar.plain(argument)
    if argument is None and kind.kind in ("Optional", "NoneType"):
        return None
    if kind.kind == "Optional":
        return _operand(argument, kind.parts[0])
    if kind.kind == "List" and isinstance(value, list | tuple):
        return [_operand(each, kind.parts[0]) for each in argument]
    if kind.kind == "Tuple" and isinstance(value, list | tuple) and len(value) == len(kind.parts):
        return tuple(map(_operand, argument, kind.parts))
    if kind.kind == "str" and type(value) is str:
        return value
    if kind.kind == "Tensor" and type(argument) is Traced:
        return _checked(Tensor(argument), kind)
    if kind.kind == "Tensor" and isinstance(value, np.generic) and scalar.is_number(argument):
        return _checked(Tensor.of(scalar.node_of(argument, value.dtype), ()), kind)
    if scalar.is_number(argument):
        if isinstance(value, np.generic):
            argument = scalar.host(type(value).item, argument)
        if isinstance(scalar.plain(argument), _NUMBERS.get(kind.kind, ())):
            return (
                argument
                if kind.kind in ("Scalar", type(scalar.plain(argument)).__name__)
                else scalar.host({"int": int, "float": float}[kind.kind], argument)
            )
        if (
            kind.sizes == ()
            and kind.dtype is not None
            and category(exact_type(argument)) <= category(kind.dtype)
        ):
            return Tensor.of(node_as(argument, kind.dtype), ())
    got = "an array" if type(argument) is Traced else f"of type {type(value).__name__}"
    raise Error(f"it is {got}. Pass what the graph declares.")


def _checked(tensor: Tensor, kind: Type) -> Tensor:
    if tensor.dtype not in ([kind.dtype] if kind.dtype is not None else DTYPE_NAMED.values()):
        raise Error(f"it holds {tensor.dtype}. Convert it.")
    if kind.sizes is not None and len(kind.sizes) != len(tensor.shape):
        raise Error(f"its shape is {tensor.shape}. Give it {len(kind.sizes)} dimensions.")
    return tensor
