"""Answers the hooks for attributes and imports."""

import enum
import functools
import operator
import sys
import types
from typing import Any

import numpy as np

from bitforbit.fuse.lazy.array import Lazy, Method
from bitforbit.fuse.lazy.items import Items
from bitforbit.fuse.lazy.run import FROM_LAYOUT, callers_frame
from bitforbit.fuse.lazy.values import ABSENT, is_users, lookup
from bitforbit.fuse.tracer.scalar import Scalar, host

_VIEWS = {name: operator.attrgetter(name) for name in ("T", "mT", "real", "imag")}
_PLAIN_SETTERS = (
    object.__setattr__,
    type.__setattr__,
    types.ModuleType.__setattr__,
    types.SimpleNamespace.__setattr__,
)


class Attributes(Items):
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
        if type(lookup(kind, "__getattribute__")) is types.FunctionType:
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
        if type(found) in (property, functools.cached_property):  # A class gives these as they are.
            return self.read(owner, name)
        found = lookup(kind, name) if found is ABSENT else found
        if type(found) is property and found.fget:
            return self.invoke(self.member(kind, name).fget, (owner,), {})
        if isinstance(owner, enum.Enum) and name in ("name", "value") and not is_users(found.fget):
            return self.read(owner, f"_{name}_")
        if type(found) is functools.cached_property:
            if name not in vars(owner):
                self.barrier(None)
                self.write(owner, name, self.invoke(found.func, (owner,), {}))
        elif type(lookup(type(found), "__get__")) is types.FunctionType and not hasattr(
            type(found), "_inlined"
        ):
            return self.foreign(kind.__getattribute__, (owner, name), {})
        return self.read(owner, name)

    def _attribute_of_array(self, name: str, owner: Any, lazy: Lazy) -> Any:
        if name in FROM_LAYOUT:
            return self.measure(name, lazy)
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
        lazy = self.array(owner) if name in ("real", "imag") else None
        if lazy is not None and not lazy.is_scalar and self.measure("dtype", lazy).kind == "c":
            self.set_item(None, value, self.attribute(name, owner), ...)
            return
        setter = ABSENT if type(owner) is Lazy else self.member(type(owner), "__setattr__")
        # With nowhere to put it, a compiled type may still take it, as f2py's modules do.
        has_place = type(owner).__dictoffset__ or lookup(type(owner), name) is not ABSENT
        if setter in _PLAIN_SETTERS and has_place:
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

    def import_module(self, name: str, level: int, names: tuple[str, ...] | None) -> Any:
        module = None if level else sys.modules.get(name)
        if type(module) is types.ModuleType and all(each in vars(module) for each in names or ()):
            return self.imported(__import__(name, fromlist=names or ()))  # Nothing is left to run.
        return self.foreign(__import__, (name, callers_frame().f_globals, None, names, level), {})

    def imported(self, module: types.ModuleType) -> types.ModuleType:
        return module

    def import_from(self, name: str, module: Any) -> Any:
        """A name that is absent is left to the instruction, which raises the ImportError."""
        if type(module) is types.ModuleType and name in vars(module):
            return types.SimpleNamespace(**{name: self.read(module, name)})
        return self.exposed(None, module)
