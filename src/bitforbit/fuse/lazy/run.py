"""Answers the hooks for operators, items, attributes and iteration.

Each is done directly if no array's values and no code without hooks can be involved, put on the tape if it is
NumPy's, and otherwise given to `foreign`.
"""

import collections
import enum
import functools
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np

from bitforbit.core.errors import Error
from bitforbit.fuse.ir import source_lines
from bitforbit.fuse.lazy import values
from bitforbit.fuse.lazy.array import Lazy, Method, method_named
from bitforbit.fuse.lazy.rewriting import OUTSIDE, Site, running
from bitforbit.fuse.lazy.tape import Tape
from bitforbit.fuse.lazy.templates import ForeignError
from bitforbit.fuse.lazy.values import ABSENT, NUMBERS, is_atom, is_users, lookup, specialized
from bitforbit.fuse.tracer.numpy_api import dispatch
from bitforbit.fuse.tracer.scalar import Scalar, host, plain

_MIRRORED = {"lt": "gt", "gt": "lt", "le": "ge", "ge": "le", "eq": "eq", "ne": "ne"}
_FROM_LAYOUT: dict[str, Callable[[Any], Any]] = {
    "shape": lambda layout: layout.shape, "dtype": lambda layout: layout.dtype,
    "ndim": lambda layout: len(layout.shape), "size": lambda layout: layout.nbytes // layout.dtype.itemsize,
    "strides": lambda layout: layout.strides, "itemsize": lambda layout: layout.dtype.itemsize,
    "nbytes": lambda layout: layout.nbytes,
}  # fmt: skip
_VIEWS = {name: operator.attrgetter(name) for name in ("T", "mT", "real", "imag")}
_PLAIN_SETTERS = (
    object.__setattr__,
    type.__setattr__,
    types.ModuleType.__setattr__,
    types.SimpleNamespace.__setattr__,
)
_SEQUENCES = (
    list.__getitem__,
    tuple.__getitem__,
    str.__getitem__,
    range.__getitem__,
    collections.deque.__getitem__,
)


def current() -> "Run":
    return running.get(OUTSIDE[0])


class Run:
    """A hook takes the instruction's own argument, and then its operands in the order of the stack."""

    tape: Tape

    def __init__(self) -> None:
        self.site: Site | None = None
        self.error: Error | None = None

    # What a subclass provides.
    def foreign(self, function: Any, args: tuple, kwargs: dict) -> Any:
        """Leave a call to Python, with real arrays that hold their values."""
        raise NotImplementedError

    def invoke(self, function: Any, args: tuple, kwargs: dict) -> Any:
        raise NotImplementedError

    def stored(self, holder: Any, key: Any, value: Any) -> None:
        """Note that a list, deque or dict is about to change. In a sequence, `key` is the first position."""

    def read(self, owner: Any, name: str) -> Any:
        """An attribute that runs no Python."""
        return type(owner).__getattribute__(owner, name)

    def write(self, owner: Any, name: str, value: Any) -> None:
        """Set an attribute that runs no Python."""
        raise NotImplementedError

    def member(self, kind: type, name: str, after: type | None = None) -> Any:
        return lookup(kind, name, after)

    def type_of(self, value: Any) -> type:
        return type(value)

    def array(self, value: Any) -> Lazy | None:
        try:
            return self.tape.array(value)
        except Error as error:
            self.refuse(str(error))

    def refuse(self, message: str) -> NoReturn:
        """Raise an `Error`. The call fails even if the function catches it, since it may then branch wrongly."""
        where = f"\nAt {source_lines.described(self.site.file, self.site.number)}" if self.site else ""
        error = Error(message + where)
        self.error = self.error or error
        raise error from None

    def operation(self, function: Any, args: tuple, kwargs: dict, vary: bool, real: Any = None) -> Any:
        """Put a call on the tape. If it cannot be, Python gets `real`, or else `function`."""
        try:
            return self.tape.record(function, args, kwargs, vary)
        except ForeignError:
            pass
        except Error as error:
            self.refuse(str(error))
        except Exception as error:
            self.failed(error, real or function, args, kwargs)
            raise
        return self.unfused(real or function, args, kwargs)

    def failed(self, error: Exception, function: Any, args: tuple, kwargs: dict) -> None:
        """Tracing a call has raised an exception, which the function might catch."""

    def unfused(self, function: Any, args: tuple, kwargs: dict) -> Any:
        """Leave NumPy's own work to it."""
        return self.foreign(function, args, kwargs)

    def value(self, value: Any) -> Any:
        """A lazy scalar's value. Anything else is given back."""
        if type(value) is not Lazy or not value.is_scalar or (lazy := self.array(value)) is None:
            return value
        return lazy.made if isinstance(lazy.made, np.generic) else self.tape.values(lazy)[()]

    def special(self, value: Any, name: str) -> Any:
        """The user's own method of this name, if the value's class has one."""
        return self.member(type(value), name) if is_users(lookup(type(value), name)) else None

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
        array, other = (right, first) if left is None else (left, second)
        is_listed = (
            other in (list, tuple)
            and not array.is_scalar
            and not (left is None and function is operator.iadd)
        )  # type: ignore[union-attr]
        if other in NUMBERS or is_listed or issubclass(other, int | float):
            return self.arithmetic(function, a, b)
        return self._binary_of_objects(function, a, b)

    def arithmetic(self, function: Any, a: Any, b: Any) -> Any:
        return self.operation(function, (a, b), {}, True)

    def _binary_of_objects(self, function: Any, a: Any, b: Any) -> Any:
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
        """Refuse another library's array: its arithmetic would silently be neither fused nor have our bits."""
        kind = type(value)
        is_array = hasattr(kind, "__array_ufunc__") or hasattr(kind, "__torch_function__")
        if is_array and kind not in (Lazy, np.ndarray, *NUMBERS) and self.array(value) is None:
            self.refuse(
                f"A {kind.__name__} has arithmetic of its own. Pass a plain array, such as its `.values`, or do "
                "this step in fuse.outside."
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
        a, b = (self._identity(each, other) for each, other in ((a, b), (b, a)))
        return (a is b) != bool(inverted)

    def _identity(self, value: Any, other: Any) -> Any:
        if type(value) is not Lazy:
            return value
        if type(other) in (np.bool_, Lazy) and value.is_scalar and self.attribute("dtype", value) == bool:
            return self.value(value)
        return value if value.made is None else value.made

    def contains(self, inverted: Any, item: Any, container: Any) -> bool:
        item = self.value(item)
        if is_atom(item) and (type(container) is dict or is_atom(container)):
            found = specialized(item) in specialized(container)
        elif method := self.special(container, "__contains__"):
            found = self.truth(None, self.invoke(method, (container, item), {}))
        else:
            found = self.foreign(operator.contains, (container, item), {})
        return found != bool(inverted)

    def truth(self, _: Any, value: Any) -> bool:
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
        return specialized(value) if is_atom(value) else self.foreign(lambda real: real, (value,), {})

    def key(self, _: Any, value: Any) -> Any:
        return self.exposed(None, value)

    def mapping(self, _: Any, value: Any) -> Any:
        return value if type(value) is dict else self.exposed(None, value)

    def barrier(self, _: Any) -> None:
        """The next instruction may run anything."""
        self.foreign(tuple, (), {})

    def unguarded(self, _: Any) -> None:
        """The function does something that is safe beside lazy arrays, but has no guard."""

    def manager(self, _: Any, value: Any) -> Any:
        if type(value) is np.errstate or lookup(type(value), "__exit__") is ABSENT:
            return self.exposed(None, value) if type(value) is not np.errstate else value
        return Managed(value)

    def iterable(self, _: Any, value: Any) -> Any:
        if values.iterates_plainly(value):
            return value
        if (lazy := self.array(value)) is not None and (shape := self.attribute("shape", lazy)):
            return (current().get_item(None, value, index) for index in range(shape[0]))
        if method := self.special(value, "__iter__"):
            return self.iterable(None, self.invoke(method, (value,), {}))
        iterator = self.foreign(iter, (value,), {})
        return iterator if values.iterates_plainly(iterator) else _foreign_items(iterator)

    def _basic_key(self, key: Any, force: bool) -> tuple | None:
        """A basic index in the form that `Tape.view` takes, or None for an advanced one."""
        items = []
        for item in key if type(key) is tuple else (key,):
            kind = type(item)
            if kind is slice:
                bounds = item.start, item.stop, item.step
                item = tuple(
                    [bound if bound is None or type(bound) is int else self._index(bound) for bound in bounds]
                )
            elif kind is not int and item is not None and item is not ...:
                is_lazy = kind is Lazy and item.is_scalar and (force or item.made is not None)
                if is_lazy and self.attribute("dtype", item).kind in "iu":
                    item = self._index(item)
                elif (
                    kind in NUMBERS
                    and isinstance(plain(item), int | np.integer)
                    and type(plain(item)) is not bool
                ):
                    item = operator.index(item)
                else:
                    return None
            items.append(item)
        return tuple(items)

    def _index(self, value: Any) -> int:
        value = self.value(value)
        return operator.index(value) if type(value) in NUMBERS else self.foreign(operator.index, (value,), {})

    def get_item(self, _: Any, owner: Any, key: Any) -> Any:
        if (lazy := self.array(owner)) is None:
            return self._item_of_object(owner, key)
        items = key if type(key) is tuple else (key,)
        if lazy.expression is None and not lazy.is_scalar:
            rank = len(lazy.place.layout.shape)
            # An index from data is read at run time, unless the result is a view.
            is_element = len(items) == rank and all(
                type(item) in NUMBERS or type(item) is Lazy for item in items
            )
            if (basic := self._basic_key(key, not is_element)) is not None:
                view = self.tape.view(lazy, basic)
                return self.element(view) if is_element else view
        return self.indexed(operator.getitem, (owner, key))

    def element(self, view: Lazy) -> Any:
        return self.tape.record(operator.getitem, (view, ()), {}, False)

    def indexed(self, function: Any, args: tuple) -> Any:
        return self.operation(function, args, {}, True)

    def _item_of_object(self, owner: Any, key: Any) -> Any:
        kind, getter = type(owner), lookup(type(owner), "__getitem__")
        if getter in _SEQUENCES or getter is dict.__getitem__:
            key = self.value(key)
            if is_atom(key) and (
                getter is not dict.__getitem__ or kind is dict or dict.__contains__(owner, key)
            ):
                return owner[specialized(key)]
        elif method := self.special(owner, "__getitem__"):
            return self.invoke(method, (owner, key), {})
        elif owner is np.s_ or owner is np.index_exp:
            return owner[key]
        elif kind.__module__ in ("numpy", "numpy.lib._index_tricks_impl") and kind.__name__.endswith("Class"):
            return self.operation(numpy_function(kind.__getitem__), (owner, key), {}, False, operator.getitem)
        return self.foreign(operator.getitem, (owner, key), {})

    def set_item(self, _: Any, value: Any, owner: Any, key: Any) -> None:
        if (lazy := self.array(owner)) is None:
            self._set_item_of_object(value, owner, key)
        elif (
            lazy.expression is None
            and not lazy.is_scalar
            and (basic := self._basic_key(key, False)) is not None
        ):
            view = self.tape.view(lazy, basic)
            # `x[key] += y` ends by assigning a view to itself.
            if (
                type(value) is not Lazy
                or value.place is None
                or value.place[:3] != view.place[:3]
                or not view.writable
            ):
                self.assign(view, value)
        else:
            self.indexed(operator.setitem, (owner, key, value))

    def assign(self, view: Lazy, value: Any) -> None:
        self.operation(operator.setitem, (view, ..., value), {}, True)

    def _set_item_of_object(self, value: Any, owner: Any, key: Any) -> None:
        key = self.value(key)
        if (type(owner) is dict and is_atom(key)) or (type(owner) is list and type(key) in NUMBERS):
            key = specialized(key)
            self.stored(owner, key % len(owner) if type(owner) is list and owner else key, value)
            owner[key] = value
        elif method := self.special(owner, "__setitem__"):
            self.invoke(method, (owner, key, value), {})
        else:
            self.foreign(operator.setitem, (owner, key, value), {})

    def delete_item(self, _: Any, owner: Any, key: Any) -> None:
        self.foreign(operator.delitem, (owner, key), {})

    def method(self, name: str, owner: Any) -> Any:
        """An attribute that is called at once."""
        lazy = self.array(owner)
        return self.attribute(name, owner) if lazy is None else Method(owner, name)

    def attribute(self, name: str, owner: Any) -> Any:
        if (lazy := self.array(owner)) is not None:
            return self._attribute_of_array(name, owner, lazy)
        kind = type(owner)
        if kind is types.ModuleType:
            return self.read(owner, name) if name in vars(owner) else self.foreign(getattr, (owner, name), {})
        if kind is super:
            return self.inherited(name, super, owner.__thisclass__, owner.__self__)
        if kind is Scalar:
            return (
                host(getattr, owner, name) if name in ("real", "imag") else getattr(owner.specialize(), name)
            )
        if is_users(lookup(kind, "__getattribute__")):
            return self.foreign(getattr, (owner, name), {})
        try:
            return self._attribute_of_object(name, owner)
        except AttributeError:
            if (fallback := self.member(kind, "__getattr__")) is ABSENT:
                raise
        if fallback in (dict.__getitem__, dict.get) and dict.__contains__(owner, name):
            return fallback(owner, name)
        return self.invoke(fallback, (owner, name), {})

    def _attribute_of_object(self, name: str, owner: Any) -> Any:
        kind = type(owner)
        found = lookup(owner, name) if isinstance(owner, type) else ABSENT
        if type(found) is not property and type(found) is not functools.cached_property:
            found = lookup(kind, name) if found is ABSENT else found
            if type(found) is property and found.fget:
                return self.invoke(self.member(kind, name).fget, (owner,), {})
            if type(found) is functools.cached_property and name not in vars(owner):
                self.barrier(None)
                self.write(owner, name, self.invoke(found.func, (owner,), {}))
            elif isinstance(owner, enum.Enum) and name in ("name", "value") and not is_users(found.fget):
                return self.read(owner, f"_{name}_")
            elif (
                type(lookup(type(found), "__get__")) is types.FunctionType
                and type(found) is not functools.cached_property
            ):
                if not hasattr(type(found), "_inlined"):
                    return self.foreign(kind.__getattribute__, (owner, name), {})
        if type(lookup(kind, "__getattribute__")) is types.FunctionType:
            return self.foreign(getattr, (owner, name), {})
        return self.read(owner, name)

    def _attribute_of_array(self, name: str, owner: Any, lazy: Lazy) -> Any:
        if name in _FROM_LAYOUT:
            if lazy.place is None and lazy.expression is None:
                return getattr(lazy.made, name)
            return _FROM_LAYOUT[name](self.tape.placed(lazy).place.layout)
        if name in _VIEWS:
            return self.operation(_VIEWS[name], (owner,), {}, False)
        if callable(getattr(np.ndarray, name, None)) and (name[:1] != "_" or name == "__array_namespace__"):
            return Method(owner, name)
        return self.foreign(getattr, (owner, name), {})

    def inherited(self, name: str, factory: Any, after: type, owner: Any) -> Any:
        """`super().name`"""
        if factory is super and not isinstance(owner, type):
            found = self.member(type(owner), name, after)
            if type(found) is types.FunctionType:
                return types.MethodType(found, owner)
            if type(found) is property and found.fget:
                return self.invoke(found.fget, (owner,), {})
            if found in (object.__init__, object.__setattr__):
                return types.MethodType(found, owner)
        return self.foreign(lambda: getattr(factory(after, owner), name), (), {})

    def set_attribute(self, name: str, value: Any, owner: Any) -> None:
        setter = ABSENT if type(owner) is Lazy else self.member(type(owner), "__setattr__")
        if setter in _PLAIN_SETTERS:
            self.set_plainly(owner, name, value)
        elif is_users(setter):
            self.invoke(setter, (owner, name, value), {})
        else:
            self.foreign(setattr, (owner, name, value), {})

    def set_plainly(self, owner: Any, name: str, value: Any) -> None:
        """`object.__setattr__`"""
        found = self.member(type(owner), name)
        if type(found) is property and found.fset:
            self.invoke(found.fset, (owner, value), {})
        elif type(found) is types.MemberDescriptorType or not hasattr(type(found), "__set__"):
            self.write(owner, name, value)
        else:
            self.foreign(type(found).__set__, (found, owner, value), {})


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


def _foreign_items(iterator: Any) -> Iterator[Any]:
    while (item := current().foreign(next, (iterator, ABSENT), {})) is not ABSENT:
        yield item


@functools.lru_cache(4096)
def numpy_function(function: Any) -> Callable[..., Any]:
    """One of NumPy's functions, as the traced arrays know it."""
    return functools.partial(dispatch.call, function)
