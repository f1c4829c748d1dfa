"""Tables of operations. An operation's overloads are told apart by their Python annotations."""

import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from types import UnionType
from typing import Any, NamedTuple, TypeVar, get_args, get_origin

from bitforbit.fuse.tracer.scalar import Scalar

_Function = TypeVar("_Function", bound=Callable[..., Any])


class _Overload(NamedTuple):
    function: Callable[..., Any]
    kinds: list[Any]
    required: int
    open_ended: bool

    def takes(self, count: int) -> bool:
        return self.required <= count and (self.open_ended or count <= len(self.kinds))


class Table:
    def __init__(self) -> None:
        self.overloads: dict[str, list[_Overload]] = {}
        self.results: dict[str, int] = {}  # of the operations that give several, as a tuple

    def __call__(self, names: str, results: int = 1) -> Callable[[_Function], _Function]:
        """Registers a function under names between spaces. Those without a namespace are aten's."""

        def register(function: _Function) -> _Function:
            parameters = list(inspect.signature(function).parameters.values())
            fixed = [parameter for parameter in parameters if parameter.kind != parameter.VAR_POSITIONAL]
            kinds = [object if p.annotation in (p.empty, Any) else p.annotation for p in fixed]
            required = sum(p.default is p.empty for p in fixed)
            for name in (name if "::" in name else f"aten::{name}" for name in names.split()):
                overload = _Overload(function, kinds, required, len(fixed) < len(parameters))
                self.overloads.setdefault(name, []).append(overload)
                if results > 1:
                    self.results[name] = results
            return function

        return register

    def takes(self, name: str, count: int) -> bool:
        return any(overload.takes(count) for overload in self.overloads.get(name, ()))

    def bind(self, name: str, operands: Sequence[Any]) -> Callable[[], Any] | None:
        for overload in self.overloads.get(name, ()):
            pairs = list(zip(operands, overload.kinds, strict=False))
            if overload.takes(len(operands)) and all(_fits(*pair) for pair in pairs):
                given = [*(_specialized(*pair) for pair in pairs), *operands[len(pairs) :]]
                return functools.partial(overload.function, *given)
        return None


def _fits(value: Any, kind: Any) -> bool:
    if isinstance(kind, UnionType):
        return any(_fits(value, option) for option in get_args(kind))
    if get_origin(kind) is list:
        return isinstance(value, list) and all(_fits(item, get_args(kind)[0]) for item in value)
    return isinstance(value, kind)  # A run-time number passes for one of its type.


def _specialized(value: Any, kind: Any) -> Any:
    """Specialize on sizes, axes and flags. They are part of the kernel, so another value compiles another."""
    kinds = get_args(kind) if isinstance(kind, UnionType) else (kind,)
    if isinstance(value, list) and list[int] in kinds:
        return [operator.index(item) for item in value]
    if isinstance(value, Scalar) and Scalar not in kinds and object not in kinds:
        return bool(value) if bool in kinds else operator.index(value)
    return value


TENSOR = Table()  # Filled by the modules that lowering.py imports.
