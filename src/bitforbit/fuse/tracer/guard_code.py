"""Generates the guard function of a trace: it checks that nothing has changed, and then runs the kernels.

Its text holds only our own names. Whatever comes from the user, even a key, is bound as an object.
"""

import functools
from collections.abc import Callable, Iterable
from types import CodeType
from typing import Any

MISS = object()  # What it returns, having changed nothing, if the trace does not fit the call.


class GuardCode:
    def __init__(self) -> None:
        self._bound: dict[str, Any] = {"MISS": MISS}
        self._names: dict[object, str] = {}
        self._lines: dict[str, None] = {}

    def __len__(self) -> int:
        return len(self._lines)

    def bind(self, value: object) -> str:
        key = (type(value), repr(value)) if type(value) in (int, float, str) else id(value)
        if key not in self._names:
            self._names[key] = f"c{len(self._bound)}"
            self._bound[self._names[key]] = value
        return self._names[key]

    def let(self, expression: str) -> str:
        if expression not in self._names:
            self._names[expression] = f"v{len(self._lines)}"
            self._lines[f"{self._names[expression]} = {expression}"] = None
        return self._names[expression]

    def require(self, condition: str) -> None:
        self._lines[f"if not ({condition}): return MISS"] = None

    def require_type(self, name: str, value: object) -> None:
        self.require(f"type({name}) is {self.bind(type(value))}")

    def require_equal(self, name: str, value: Any) -> None:
        """Guard a value whose type is guarded already. Equality cannot tell -0.0 from 0.0, or match NaN."""
        if value == 0 or value != value:
            self.require(f"repr({name}) == {self.bind(repr(value))}")
        else:
            self.require(f"{name} == {self.bind(value)}")

    def function(self, given: str, afterwards: list[str]) -> Callable[..., Any]:
        """`f(args, kwargs, run)`. `run` takes `given`, and returns MISS or `results` for the last lines."""
        lines = [*self._checks(), f"results = run({given})", "if results is MISS: return MISS"]
        return self.defined("args, kwargs, run", lines + afterwards)

    def checked(self, parameters: Iterable[str], result: str) -> Callable[..., Any]:
        """A function of these parameters that gives the result, or MISS."""
        return self.defined(", ".join(parameters), [*self._checks(), f"return {result}"])

    def _checks(self) -> list[str]:
        """If the user's own arithmetic fails, running their function again says where."""
        return [
            "try:",
            *(f"    {line}" for line in [*self._lines, "pass"]),
            "except Exception:",
            "    return MISS",
        ]

    def defined(self, parameters: str, lines: list[str]) -> Callable[..., Any]:
        """A function of these lines, which may name whatever is bound."""
        scope = dict(self._bound)
        exec(_compiled("\n    ".join([f"def call({parameters}):", *lines])), scope)
        return scope.pop("call")


@functools.lru_cache(256)
def _compiled(text: str) -> CodeType:
    return compile(text, "<bitforbit.fuse>", "exec")


def listed(names: Iterable[str]) -> str:
    """Write a tuple of these names, of any length."""
    return f"({''.join(f'{name}, ' for name in names)})"
