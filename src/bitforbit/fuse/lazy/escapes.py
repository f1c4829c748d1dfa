"""Puts real arrays wherever the user's code has left lazy ones."""

import collections
import contextlib
import functools
import sys
import types
from typing import Any

from bitforbit.fuse.lazy.array import Lazy, Method
from bitforbit.fuse.lazy.values import NUMBERS, lookup

_MAX_DEPTH = 100


class Escapes:
    """Every store of the user's code passes a hook, so only the places noted here need looking at."""

    def __init__(self) -> None:
        self._items: dict[int, tuple[Any, Any]] = {}  # A container, and its keys or its first position.
        self._attributes: dict[int, tuple[Any, Any]] = {}  # An object or a cell, and the names.

    def item(self, holder: Any, key: Any) -> None:
        if type(holder) is dict:
            self._items.setdefault(id(holder), (holder, set()))[1].add(key)
        else:
            self._items[id(holder)] = holder, min(key, self._items.get(id(holder), (holder, key))[1])

    def attribute(self, owner: Any, name: str) -> None:
        self._attributes.setdefault(id(owner), (owner, set()))[1].add(name)

    def drop_unused(self) -> None:
        """Forget what only this record keeps alive, so that the arrays in it are not computed."""
        for noted in (self._attributes, self._items, self._attributes):
            for key in list(noted):
                if sys.getrefcount(noted[key][0]) <= 2:
                    del noted[key]

    def replace(self, value: Any) -> Any:
        """Replace lazy arrays in every noted place, and in a value, which is returned."""
        replacer, items, attributes = _Replacer(), self._items, self._attributes
        self._items, self._attributes = {}, {}
        for holder, keys in items.values():
            if type(holder) is dict:
                replacer.within(holder, [key for key in keys if key in holder], 0)
            else:
                replacer.within(holder, range(keys, len(holder)), 0)
        for owner, names in attributes.values():
            for name in names:
                replacer.attribute(owner, name, 0)
        return replacer.real(value, 0)


class _Replacer:
    def __init__(self) -> None:
        self._seen: dict[int, tuple[Any, Any]] = {}

    def real(self, value: Any, depth: int) -> Any:
        """Change what is mutable in place, and rebuild the rest. An instance's own stores were noted."""
        kind = type(value)
        if kind is Lazy:
            return value.real()
        if kind in NUMBERS or depth > _MAX_DEPTH:
            return value
        if id(value) in self._seen:
            return self._seen[id(value)][1]
        self._seen[id(value)] = value, value
        made = self._rebuilt(value, depth + 1)
        self._seen[id(value)] = value, made
        return made

    def _rebuilt(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if issubclass(kind, tuple):
            items = [self.real(item, depth) for item in tuple.__iter__(value)]
            same = all(new is old for new, old in zip(items, tuple.__iter__(value), strict=True))
            return value if same else tuple.__new__(kind, items)
        if kind is Method:
            return getattr(self.real(value.array, depth), value.name)
        if kind is slice:
            return slice(*(self.real(bound, depth) for bound in (value.start, value.stop, value.step)))
        if kind in (list, collections.deque):
            self.within(value, range(len(value)), depth)
        elif kind in (dict, set) and any(type(key) is Lazy for key in value):
            before = value.copy()
            value.clear()
            value.update(
                {self.real(key, depth): self.real(item, depth) for key, item in before.items()}
                if kind is dict
                else [self.real(key, depth) for key in before]
            )
        elif kind in (dict, types.SimpleNamespace):
            entries = value if kind is dict else vars(value)
            self.within(entries, list(entries), depth)
        elif kind is functools.partial:
            parts = self.real((value.func, value.args, value.keywords), depth)
            value.__setstate__((*parts, vars(value)))
        elif kind is types.FunctionType:
            for name in ("__defaults__", "__kwdefaults__"):
                self.attribute(value, name, depth)
            for cell in value.__closure__ or ():
                self.attribute(cell, "cell_contents", depth)
        return value

    def within(self, holder: Any, keys: Any, depth: int) -> None:
        for key in keys:
            if (made := self.real(item := holder[key], depth)) is not item:
                holder[key] = made

    def attribute(self, owner: Any, name: str, depth: int) -> None:
        slot = lookup(type(owner), name)
        if type(slot) in (types.MemberDescriptorType, types.GetSetDescriptorType):
            with contextlib.suppress(AttributeError, ValueError):  # It is empty.
                if (made := self.real(value := slot.__get__(owner), depth)) is not value:
                    slot.__set__(owner, made)
        elif (
            name in (entries := vars(owner))
            and (made := self.real(entries[name], depth)) is not entries[name]
        ):
            if isinstance(owner, type):
                type.__setattr__(owner, name, made)
            else:
                entries[name] = made
