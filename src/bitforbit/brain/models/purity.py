"""Finds what a model's methods read besides its fields, and which could change between two runs."""

import dis
import functools
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from bitforbit.brain.models.symbols import Line, is_users

_MUTABLE = list, dict, set, np.ndarray, np.random.Generator, np.random.RandomState
_GENERATED = "__init__", "__repr__", "__eq__", "__hash__"  # by `dataclass`; they load every field


@functools.lru_cache(256)
def _reads(code: CodeType, file: str) -> list[tuple[str, str, Line]]:
    """The operation, name and line of each global, closed-over variable and attribute that is loaded."""
    found = [
        (step.opname, step.argval, (file, (step.positions and step.positions.lineno) or code.co_firstlineno))
        for step in dis.get_instructions(code)
        if step.opname in ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD")
    ]
    return found + [
        read for inner in code.co_consts if isinstance(inner, CodeType) for read in _reads(inner, file)
    ]


def _unwrapped(function: Any) -> Any:
    for wrapped in "fget", "func", "__func__":  # a property, cached or not, or a static method
        function = getattr(function, wrapped, function)
    return function


def attributes_read(members: Iterable[Any]) -> set[str]:
    """The names that a class's methods load, and the functions that those call."""
    names: set[str] = set()
    waiting, seen = list(members), set()
    while waiting:
        function = _unwrapped(waiting.pop())
        if (
            isinstance(function, FunctionType)
            and function not in seen
            and function.__name__ not in _GENERATED
        ):
            seen.add(function)
            code = function.__code__
            loaded = {name for _, name, _ in _reads(code, code.co_filename) if is_users(code.co_filename)}
            names |= loaded
            waiting += [function.__globals__.get(name) for name in loaded]
    return names


def changeable_reads(cls: type, function: Any, seen: set[Any]) -> Iterator[tuple[str, Line]]:
    """Names and lines, in a function and in the user's functions and methods that it names."""
    function = _unwrapped(function)
    if not isinstance(function, FunctionType) or function in seen:
        return
    seen.add(function)
    code = function.__code__
    if not is_users(code.co_filename):
        return
    closure = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    for operation, name, line in _reads(code, code.co_filename):
        if operation in ("LOAD_ATTR", "LOAD_METHOD"):
            values = [vars(base)[name] for base in cls.__mro__ if name in vars(base)]
            can_change = any(isinstance(value, _MUTABLE) for value in values)
        else:
            if operation == "LOAD_GLOBAL":
                values = [function.__globals__[name]] if name in function.__globals__ else []
            else:
                values = [closure[name].cell_contents] if name in closure else []
            can_change = any(not (callable(value) or isinstance(value, ModuleType)) for value in values)
        if can_change:
            yield name, line
        for value in values:
            yield from changeable_reads(cls, value, seen)
