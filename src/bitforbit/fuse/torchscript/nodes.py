"""A graph as its text states it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np

from bitforbit.core.errors import Error

# The name in a type, and the number that stands for it in `aten::to`.
_ELEMENTS: dict[str, tuple[int, Any]] = {
    "Byte": (0, np.uint8),
    "Char": (1, np.int8),
    "Short": (2, np.int16),
    "Int": (3, np.int32),
    "Long": (4, np.int64),
    "Half": (5, np.float16),
    "Float": (6, np.float32),
    "Double": (7, np.float64),
    "Bool": (11, np.bool_),
    "BFloat16": (15, ml_dtypes.bfloat16),
}
DTYPE_NAMED = {name: np.dtype(kind) for name, (_, kind) in _ELEMENTS.items()}
DTYPE_NUMBERED = {number: np.dtype(kind) for number, kind in _ELEMENTS.values()}


@dataclass(frozen=True)
class Type:
    """`kind` is Tensor, List, Tuple, Optional, or a name such as int. What the text leaves open is None."""

    kind: str = "Tensor"
    dtype: np.dtype | None = None
    sizes: tuple[int | None, ...] | None = None
    strides: tuple[int, ...] | None = None  # In elements.
    device: str | None = None  # "cpu" or "cuda", say. Only autocasting asks.
    parts: tuple["Type", ...] = ()

    def __str__(self) -> str:
        inner = ", ".join(map(str, self.parts))
        if self.kind != "Tensor":
            forms = {"List": f"{inner}[]", "Optional": f"{inner}?", "Tuple": f"({inner})"}
            return forms.get(self.kind, self.kind)
        name = "Tensor" if self.dtype is None else self.dtype.name
        if self.sizes is None:
            return name
        return f"{name}({', '.join('*' if size is None else str(size) for size in self.sizes)})"


@dataclass(frozen=True, eq=False)
class Value:
    name: str
    type: Type

    def __repr__(self) -> str:
        return f"%{self.name} : {self.type}"


@dataclass(frozen=True)
class TensorLiteral:
    """The elements of a tensor constant. `sizes` is None where only the type has them."""

    elements: tuple[int | float, ...] | None  # None for <Tensor>.
    sizes: tuple[int, ...] | None = None
    digits: int | None = None  # The significant digits that printing kept for sure; None if it kept all.


@dataclass(frozen=True)
class Statement:
    operation: str
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    line: int
    attributes: Mapping[str, Any] = field(default_factory=dict)
    blocks: tuple["Block", ...] = ()


@dataclass(frozen=True)
class Block:
    inputs: tuple[Value, ...]
    statements: tuple[Statement, ...]
    outputs: tuple[Value, ...]

    def walk(self) -> Iterator[Statement]:
        """Its statements, and those of the blocks inside it."""
        for statement in self.statements:
            yield statement
            for block in statement.blocks:
                yield from block.walk()


@dataclass(frozen=True)
class ParsedGraph:
    body: Block
    source: str
    line: int
    problem: str | None = None  # Why it cannot run, in which case its body is empty.

    @staticmethod
    def refused(source: str, line: int, error: Error) -> "ParsedGraph":
        return ParsedGraph(Block((), (), ()), source, line, str(error))

    def check(self) -> None:
        if self.problem:
            raise Error(self.problem)


def error_at(source: str, line: int, message: str) -> Error:
    return Error(f"{source}, line {line}: {message}")
