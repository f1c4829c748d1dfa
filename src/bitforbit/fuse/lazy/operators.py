"""Answers the hooks for operators, truth tests and `with`."""

import operator
import types
from typing import Any

import numpy as np

from bitforbit.fuse.lazy.array import Lazy, method_named
from bitforbit.fuse.lazy.run import Run, current
from bitforbit.fuse.lazy.values import ABSENT, NUMBERS, is_atom, lookup, specialized
from bitforbit.fuse.tracer import tensors
from bitforbit.fuse.tracer.scalar import Scalar, host, plain

_MIRRORED = {"lt": "gt", "gt": "lt", "le": "ge", "ge": "le", "eq": "eq", "ne": "ne"}


class Operators(Run):
    def binary(self, function: Any, a: Any, b: Any) -> Any:
        first, second = type(a), type(b)
        if first in NUMBERS and second in NUMBERS:
            return host(function, a, b) if Scalar in (first, second) else function(a, b)
        left = a if first is Lazy else None if first in NUMBERS else self.array(a)
        right = b if second is Lazy else None if second in NUMBERS else self.array(b)
        if left is None and right is None:
            return self._binary_of_objects(function, a, b)
        if left is not None and right is not None:
            return self.arithmetic(function, a, b)
        other = first if left is None else second
        # A list times a NumPy integer is a longer list, and so is a list with an array added in place.
        is_scalar = any(each is not None and each.is_scalar for each in (left, right))
        is_listed = (
            other in (list, tuple) and not is_scalar and (left is not None or function is not operator.iadd)
        )
        if other in NUMBERS or is_listed or issubclass(other, int | float):
            return self.arithmetic(function, a, b)
        return self._binary_of_objects(function, a, b)

    def arithmetic(self, function: Any, a: Any, b: Any) -> Any:
        return self.operation(function, (a, b), {}, True)

    def _binary_of_objects(self, function: Any, a: Any, b: Any) -> Any:
        a, b = tensors.comparable(a, b)
        first, second, name = type(a), type(b), function.__name__.rstrip("_")
        if first in (list, tuple) and name in ("add", "iadd", "mul") and second in (first, int, Scalar):
            if name == "iadd" and first is list:
                self.stored(a, len(a), b)
            return function(a, specialized(b) if second is Scalar else b)
        if is_atom(a) and is_atom(b) and first not in (list, set):
            return function(specialized(a), specialized(b))
        if name in ("eq", "ne") and all(self._equals_by_identity(type(each)) for each in (a, b)):
            return self.identical(name == "ne", a, b)
        base = name.removeprefix("i")
        tries = [(a, name, b), (a, base, b)] if base != name else [(a, name, b)]
        tries.append((b, _MIRRORED.get(base, f"r{base}"), a))
        for owner, short, other in tries if first is second or not issubclass(second, first) else ():
            if method := self.special(owner, f"__{short}__"):
                if (result := self.invoke(method, (owner, other), {})) is not NotImplemented:
                    return result
            elif type(plain(owner)) not in (int, float) and lookup(type(owner), f"__{short}__") is not ABSENT:
                break
        for each in (a, b):
            self.check_arithmetic(each)
        return self.foreign(function, (a, b), {})

    def check_arithmetic(self, value: Any) -> None:
        """Refuse another library's array, whose arithmetic would silently have other bits."""
        kind = type(value)
        is_array = hasattr(kind, "__array_ufunc__") or hasattr(kind, "__torch_function__")
        if is_array and kind not in (Lazy, np.ndarray, *NUMBERS) and self.array(value) is None:
            self.refuse(
                f"A {kind.__name__} has arithmetic of its own. Pass a plain array, such as its `.values`, "
                "or do this step in fuse.outside."
            )

    def _equals_by_identity(self, kind: type) -> bool:
        return all(self.member(kind, name) is getattr(object, name) for name in ("__eq__", "__ne__"))

    def unary(self, function: Any, a: Any) -> Any:
        if type(a) in NUMBERS:
            return host(function, a)
        if self.array(a) is not None:
            return self.operation(function, (a,), {}, True)
        if method := self.special(a, f"__{function.__name__}__"):
            return self.invoke(method, (a,), {})
        self.check_arithmetic(a)
        return self.foreign(function, (a,), {})

    def identical(self, inverted: Any, a: Any, b: Any) -> bool:
        a, b = tensors.comparable(self._identity(a, b), self._identity(b, a))
        return (a is b) != bool(inverted)

    def _identity(self, value: Any, other: Any) -> Any:
        if type(value) is not Lazy:
            return value
        if type(other) in (np.bool_, Lazy) and value.is_scalar and self.measure("dtype", value).kind == "b":
            return self.value(value)
        return value if value.made is None else value.made

    def contains(self, inverted: Any, item: Any, container: Any) -> bool:
        item, container = tensors.comparable(self.value(item), container)
        if is_atom(item) and (type(container) is dict or is_atom(container)):
            found = specialized(item) in specialized(container)
        elif method := self.special(container, "__contains__"):
            found = self.truth(None, self.invoke(method, (container, item), {}))
        else:
            found = self.foreign(operator.contains, (container, item), {})
        return found != bool(inverted)

    def truth(self, _: Any, value: Any) -> bool:
        if value is True or value is False:
            return value
        value = self.value(value)
        kind = type(value)
        if kind in NUMBERS or kind in (list, tuple, dict, types.FunctionType) or is_atom(value):
            return bool(value)
        for name in ("__bool__", "__len__"):
            if method := self.special(value, name):
                return self.truth(None, self.invoke(method, (value,), {}))
            if self.member(kind, name) is not ABSENT:
                break
        else:
            return True
        return self.foreign(bool, (value,), {})

    def exposed(self, _: Any, value: Any) -> Any:
        """A value that the next instruction may look into."""
        value = self.value(value)
        return specialized(value) if is_atom(value) else self.foreign(lambda real: real, (value,), {})

    def mapping(self, _: Any, value: Any) -> Any:
        return value if type(value) is dict else self.exposed(None, value)

    def barrier(self, _: Any) -> None:
        """The next instruction may run anything."""
        self.foreign(tuple, (), {})

    def unguarded(self, _: Any) -> None:
        """The function does something that is safe beside lazy arrays, but has no guard."""

    def block(self, block: Any, *operands: Any) -> tuple | None:
        """The outputs of the statements that follow, if they need not run."""
        return None

    def unreported(self, _: Any) -> None:
        """The function counts on NumPy's raising an error where a kernel would go on."""
        self.refuse(
            "Kernels neither raise nor report floating-point errors. Test the results with np.isfinite."
        )

    def manager(self, _: Any, value: Any) -> Any:
        if type(value) is np.errstate or lookup(type(value), "__exit__") is ABSENT:
            return self.exposed(None, value) if type(value) is not np.errstate else value
        return Managed(value)


class Managed:
    """A context manager whose methods are called through the run."""

    def __init__(self, manager: Any) -> None:
        self._manager = manager

    def _call(self, name: str, *args: Any) -> Any:
        run = current()
        found = run.special(self._manager, name)
        return run.invoke(found or method_named(name), (self._manager, *args), {})

    def __enter__(self) -> Any:
        return self._call("__enter__")

    def __exit__(self, *raised: Any) -> Any:
        return self._call("__exit__", *raised)
