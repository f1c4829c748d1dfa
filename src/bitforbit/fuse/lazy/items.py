"""Answers the hooks for subscripts and iteration."""

import collections
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from bitforbit.fuse.lazy import overlaps, values
from bitforbit.fuse.lazy.array import Lazy
from bitforbit.fuse.lazy.operators import Operators
from bitforbit.fuse.lazy.run import current, numpy_function
from bitforbit.fuse.lazy.values import ABSENT, NUMBERS, is_atom, lookup, specialized
from bitforbit.fuse.tracer.scalar import plain

_SEQUENCES = (
    list.__getitem__,
    tuple.__getitem__,
    str.__getitem__,
    range.__getitem__,
    collections.deque.__getitem__,
)


class Items(Operators):
    def iterable(self, _: Any, value: Any) -> Any:
        if values.iterates_plainly(value):
            return value
        if (lazy := self.array(value)) is not None and (shape := self.measure("shape", lazy)):
            return (current().get_item(None, value, index) for index in range(shape[0]))
        if method := self.special(value, "__iter__"):
            return self.iterable(None, self.invoke(method, (value,), {}))
        iterator = self.foreign(iter, (value,), {})
        return iterator if values.iterates_plainly(iterator) else _foreign_items(iterator)

    def view(self, lazy: Lazy, key: Any, force: bool) -> Lazy | None:
        """What a basic index gives, or None for an advanced one. With `force`, data may decide an integer."""
        basic = self._basic_key(key, force)
        return None if basic is None else self.tape.view(lazy, basic)

    def _basic_key(self, key: Any, force: bool) -> tuple | None:
        """A basic index in the form that `Tape.view` takes, or None for an advanced one."""
        items = []
        for item in key if type(key) is tuple else (key,):
            kind = type(item)
            if kind is slice:
                bounds = item.start, item.stop, item.step
                item = tuple(
                    [bound if bound is None or type(bound) is int else self.index(bound) for bound in bounds]
                )
            elif kind is not int and item is not None and item is not ...:
                is_lazy = kind is Lazy and item.is_scalar and (force or item.made is not None)
                if is_lazy and self.measure("dtype", item).kind in "iu":
                    item = self.index(item)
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

    def index(self, value: Any) -> int:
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
            if (view := self.view(lazy, key, not is_element)) is not None:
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
            and (view := self.view(lazy, key, False)) is not None
        ):
            # `x[key] += y` ends by assigning a view to itself.
            if (
                type(value) is not Lazy
                or value.place is None
                or value.place[:3] != view.place[:3]
                or not view.writable
            ):
                self.assign(view, value)
        elif overlaps.in_mask(self, lazy, key):
            self.in_numpys_order(operator.setitem, (owner, key, value), {})
        else:
            self.indexed(operator.setitem, (owner, key, value))

    def assign(self, view: Lazy, value: Any) -> None:
        if overlaps.in_items(self, view, value):
            for index, item in enumerate(value):
                self.assign(self.tape.view(view, (index,)), item)
        elif overlaps.in_line(self, view, value):
            self.in_numpys_order(operator.setitem, (view, ..., value), {})
        else:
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


def _foreign_items(iterator: Any) -> Iterator[Any]:
    while (item := current().foreign(next, (iterator, ABSENT), {})) is not ABSENT:
        yield item
