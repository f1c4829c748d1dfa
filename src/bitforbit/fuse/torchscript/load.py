"""Loads TorchScript text as callable graphs."""

import functools
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bitforbit.core.errors import Error
from bitforbit.fuse.explain import Explanation
from bitforbit.fuse.function import Fused
from bitforbit.fuse.torchscript import examples, extract, interpreter, lowering, validation
from bitforbit.fuse.torchscript.nodes import DTYPE_NAMED, ParsedGraph, Type, Value, error_at
from bitforbit.fuse.torchscript.promotion import category, exact_type, node_as
from bitforbit.fuse.torchscript.tensors import Tensor
from bitforbit.fuse.tracer import scalar
from bitforbit.fuse.tracer.array import Traced

_NUMBERS: dict[str, Any] = {"bool": bool, "int": int, "float": int | float, "Scalar": int | float}


class ScriptGraph(Fused):
    """A TorchScript graph that runs as fused kernels. `load_ir` makes these.

    Call it with NumPy, CuPy or PyTorch arrays and numbers, in the order of `inputs`. It returns one result or
    a tuple. Types and ranks must be the declared ones; sizes, strides and the device are free.

    Attributes:
        name: The file and the line that the graph starts on.
        notes: What to know about it, such as constants that became further arguments.
        problem: Why it cannot run, or None. Using such a graph raises this as an `Error`.
    """

    def __init__(
        self, parsed: ParsedGraph, threads: int | None = None, exact_constants: bool = False
    ) -> None:
        self.name, self._text, self._exact_constants = (
            f"{parsed.source}:{parsed.line}",
            parsed,
            exact_constants,
        )
        self.parsed, self.notes = validation.prepare(parsed, exact_constants)
        self.problem = self.parsed.problem
        run = functools.partial(_run, self.parsed, self.notes)
        super().__init__(run, name=self.name, guard_all=False, threads=threads)
        self.__doc__ = ScriptGraph.__doc__

    @property
    def inputs(self) -> tuple[Value, ...]:
        """The graph's inputs in order, each with its `name` and declared `type`."""
        return self.parsed.body.inputs

    @property
    def operations(self) -> int:
        """The number of `aten::` operations and function calls in the graph."""
        return sum(
            op.operation.startswith("aten::") or op.operation == "prim::CallFunction"
            for op in self.parsed.body.walk()
        )

    def example(self, seed: int = 0) -> list[Any]:
        """Make arguments with the declared types, sizes and strides.

        Floats are standard normal, or between 0.5 and 1.5 if the graph takes roots or logarithms. Sizes that
        are not declared make about a million elements.

        Args:
            seed: The seed of the values.

        Returns:
            NumPy arrays and numbers, one for each of `inputs`.

        Raises:
            Error: No value can be made up for an input, or one would not fit in memory.
        """
        return examples.arguments(self.parsed, seed)

    def explain(self, /, *args: Any, device: str | None = None, **kwargs: Any) -> Explanation:
        """Show what a call would do, without running it.

        Args:
            *args: The graph's arguments; those that it declares if left out.
            device: "cpu" or "cuda", which needs no GPU; where the arguments are if left out.
            **kwargs: Not accepted: a graph takes its arguments by position.

        Returns:
            The kernels with their sources, the bytes that they move, and the values that are not fused.

        Raises:
            Error: The arguments do not fit the graph, or the device is unknown.
        """
        return super().explain(*(args or examples.layouts(self.parsed)), device=device, **kwargs)

    def __reduce__(self) -> Any:
        return ScriptGraph, (self._text, self._threads, self._exact_constants)

    def __repr__(self) -> str:
        return f"<graph({', '.join(map(repr, self.inputs))}) from {self.name}>"


def load_ir(
    path_or_text: str | os.PathLike[str], *, threads: int | None = None, exact_constants: bool = False
) -> list[ScriptGraph]:
    """Read TorchScript's printed graphs as fused functions.

    It needs no PyTorch, and executes none of the text.

    Args:
        path_or_text: `str(function.graph)` itself, or a file or folder of graphs: `.ir` files, JIT logs,
            Python lists or JSON.
        threads: The most CPU threads to use; all if left out.
        exact_constants: Whether you know that each float tensor constant has no more digits than were
            printed. PyTorch prints six at most, so otherwise each is a further argument.

    Returns:
        A callable for each graph, in order. One that cannot run keeps its place, has a `problem`, and causes
        a warning.

    Raises:
        Error: There is no graph that can run, or the text is cut short or too large. The message names the
            file and the line.

    Examples:
        >>> import numpy as np
        >>> from bitforbit import fuse
        >>> (relu,) = fuse.load_ir("graph(%x : Float(*)): %y : Float(*) = aten::relu(%x) return (%y)")
        >>> relu(np.float32([-1, 2])).tolist()
        [0.0, 2.0]
    """
    graphs = list(load_selected(path_or_text, None, threads, exact_constants).values())
    if problems := [graph.problem for graph in graphs if graph.problem]:
        warnings.warn(
            f"{len(problems)} of {len(graphs)} graphs cannot run. The first: {problems[0]}", stacklevel=2
        )
    return graphs


def load_selected(
    path_or_text: str | os.PathLike[str],
    ids: Sequence[int] | None,
    threads: int | None = None,
    exact_constants: bool = False,
) -> dict[int, ScriptGraph]:
    """Load the graphs with these ids, of which at least one must be able to run."""
    found = extract.find(path_or_text)
    for number in ids or ():
        if not 0 <= number < len(found):
            raise Error(f"There is no graph {number}. Choose from 0 to {len(found) - 1}.")
    graphs = {n: ScriptGraph(found[n], threads, exact_constants) for n in ids or range(len(found))}
    if all(problems := [graph.problem for graph in graphs.values()]):
        raise Error(problems[0])
    return graphs


def leaves(value: Any) -> list[Any]:
    return [leaf for item in value for leaf in leaves(item)] if type(value) in (list, tuple) else [value]


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply a function to each leaf of nested lists and tuples."""
    if type(value) in (list, tuple):
        return type(value)(map_leaves(function, item) for item in value)
    return function(value)


def _run(parsed: ParsedGraph, notes: Sequence[str], /, *arguments: Any, **named: Any) -> Any:
    parsed.check()
    inputs = parsed.body.inputs
    if named or len(arguments) != len(inputs):
        wanted = ", ".join(map(repr, inputs))
        given = "takes none by name" if named else f"got {len(arguments)}"
        raise error_at(
            parsed.source,
            parsed.line,
            f"the graph takes {len(inputs)} arguments and {given}. Pass {wanted:.500}."
            + "".join(f" On {note}" for note in notes[:3]),
        )
    operands = []
    for position, (value, argument) in enumerate(zip(inputs, arguments, strict=True)):
        try:
            operands.append(_operand(argument, value.type))
        except Error as error:
            raise error_at(
                parsed.source, parsed.line, f"argument {position} is for {value}, but {error}"
            ) from None
    results = interpreter.walk(parsed, operands, lowering.lower)
    outputs = results[0] if len(results) == 1 else tuple(results)
    return map_leaves(lambda leaf: leaf.array if type(leaf) is Tensor else leaf, outputs)


def _operand(argument: Any, kind: Type) -> Any:
    value = scalar.plain(argument)
    if argument is None and kind.kind in ("Optional", "NoneType"):
        return None
    if kind.kind == "Optional":
        return _operand(argument, kind.parts[0])
    if kind.kind == "List" and isinstance(value, list | tuple):
        return [_operand(item, kind.parts[0]) for item in argument]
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
            if kind.kind in ("Scalar", type(scalar.plain(argument)).__name__):
                return argument
            return scalar.host({"int": int, "float": float}[kind.kind], argument)
        dtype = kind.dtype
        if kind.sizes == () and dtype is not None and category(exact_type(argument)) <= category(dtype):
            return Tensor.of(node_as(argument, dtype), ())
    got = "an array" if type(argument) is Traced else f"of type {type(value).__name__}"
    raise Error(f"it is {got}. Pass what the graph declares.")


def _checked(tensor: Tensor, kind: Type) -> Tensor:
    if tensor.dtype not in ([kind.dtype] if kind.dtype is not None else DTYPE_NAMED.values()):
        raise Error(f"it holds {tensor.dtype}. Convert it.")
    if kind.sizes is not None and len(kind.sizes) != len(tensor.shape):
        raise Error(f"its shape is {tensor.shape}. Give it {len(kind.sizes)} dimensions.")
    return tensor
