"""Proxies for modules, classes and instances, which report each attribute as it is read."""

import functools
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from bitforbit.fuse.ir import source_lines
from bitforbit.fuse.tracer import scalar
from bitforbit.fuse.tracer.array import Traced
from bitforbit.fuse.tracer.context import fail
from bitforbit.fuse.tracer.numpy_api import creation, dispatch
from bitforbit.fuse.tracer.numpy_api.operands import holds

_ABSENT = object()
_CHANGING = {
    "random", "secrets", "uuid", "time", "datetime", "os", "posix", "nt", "socket", "subprocess", "pathlib",
    "importlib",
}  # fmt: skip
_FOREIGN = ("torch", "cupy", "jax", "pandas", "numba", "scipy.stats")
_NUMPY_FILES = {np.load, np.loadtxt, np.genfromtxt, np.fromfile, np.save, np.savez, np.savetxt}
_FORWARDED = (
    "call getitem setitem len iter contains enter exit bool eq ne lt le gt ge hash neg abs index float "
    "add radd iadd sub rsub isub mul rmul imul truediv rtruediv itruediv matmul pow"
)


class Opaque:
    """Something whose changes we could not see. Using it in any way is an error."""

    def __init__(self, problem: str) -> None:
        vars(self)["_problem"] = problem

    def _fail(self, *args: Any, **kwargs: Any) -> Any:
        fail(vars(self)["_problem"])

    __getattr__ = __setattr__ = __array__ = __array_ufunc__ = __next__ = __str__ = _fail


def changing(name: str) -> Opaque:
    return Opaque(
        f"{name} would run once, while tracing, and never again. Call it outside and pass its result in."
    )


class Proxy:
    """A user's module, class or instance. One without a `name` was made during the trace, and is its own."""

    __slots__ = ("_proxied",)  # So that even `__dict__` is the original's.
    __dataclass_fields__ = property(lambda self: self._proxied.original.__dataclass_fields__)

    def __init__(self, builder: Any, original: Any, name: str | None, label: str, captured: bool) -> None:
        fields = {
            "builder": builder,
            "original": original,
            "name": name,
            "label": label,
            "captured": captured,
        }
        object.__setattr__(self, "_proxied", types.SimpleNamespace(**fields, assigned={}, read={}))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._proxied.original)

    def __getattr__(self, attribute: str) -> Any:
        proxied = self._proxied
        original, builder = proxied.original, proxied.builder
        if attribute in proxied.assigned:
            return proxied.assigned[attribute]
        if attribute in proxied.read:
            return proxied.read[attribute]
        found = inspect.getattr_static(original, attribute, _ABSENT)
        own = not isinstance(original, type) and attribute in getattr(original, "__dict__", ())
        if not own and isinstance(found, types.FunctionType | property | staticmethod | classmethod):
            if proxied.name and not isinstance(original, type) and hasattr(original, "__dict__"):
                builder.guard.require(f"{builder.guard.bind(attribute)} not in vars({proxied.name})")
            return builder.member(self, original, attribute)
        if found is _ABSENT and hasattr(type(original), "__getattr__") and not attribute.startswith("__"):
            return builder.member(self, original, "__getattr__")(attribute)
        if isinstance(found, functools.cached_property):
            found = builder.wrap_bound(found.func)(self)
        elif proxied.name is None and (
            own or isinstance(found, types.MemberDescriptorType | types.GetSetDescriptorType)
        ):
            return getattr(original, attribute)
        else:
            owner = proxied.name or builder.guard.bind(type(original))
            key = builder.guard.bind(attribute)
            if not hasattr(original, attribute):
                builder.guard.require(f"not hasattr({owner}, {key})")
            value, name = getattr(original, attribute), builder.guard.let(f"getattr({owner}, {key})")
            found = builder.wrap(value, name, f"{proxied.label}.{attribute}", proxied.captured)
        proxied.read[attribute] = found
        return found

    def __setattr__(self, attribute: str, value: Any) -> None:
        proxied = self._proxied
        found = inspect.getattr_static(type(proxied.original), attribute, None)
        if isinstance(found, property) and found.fset:
            proxied.builder.wrap_bound(found.fset)(self, value)
        elif proxied.name is None:
            setattr(proxied.original, attribute, value)
        elif getattr(getattr(proxied.original, "__dataclass_params__", None), "frozen", False):
            raise AttributeError(f"cannot assign to field {attribute!r}")
        elif attribute in proxied.assigned or proxied.read.get(attribute, _ABSENT) is not value:
            proxied.assigned[attribute] = value

    def __delattr__(self, attribute: str) -> None:
        fail("Deleting an attribute cannot be traced. Do it outside the function.")

    def __instancecheck__(self, value: Any) -> bool:
        return isinstance(value, self._proxied.original)

    def __repr__(self) -> str:
        return f"<proxy of {self._proxied.label}>"


def _forwarded(name: str) -> Callable[..., Any]:
    def method(self: Proxy, *args: Any, **kwargs: Any) -> Any:
        proxied = self._proxied
        if isinstance(proxied.original, type) and name == "__call__":
            return proxied.builder.construct(proxied.original, *args, **kwargs)
        if isinstance(inspect.getattr_static(type(proxied.original), name, None), types.FunctionType):
            return proxied.builder.member(self, type(proxied.original), name)(*args, **kwargs)
        if name in ("__eq__", "__ne__") and proxied.name is not None and isinstance(proxied.original, type):
            return (original_of(args[0]) is proxied.original) == (name == "__eq__")
        defaults = {"__bool__": True, "__hash__": id(proxied.original)}
        if name in defaults or (len(args) == 1 and name not in ("__call__", "__getitem__", "__contains__")):
            return defaults.get(name, NotImplemented)
        raise TypeError(f"{proxied.label} has no {name}")

    return method


for _name in _FORWARDED.split():
    setattr(Proxy, f"__{_name}__", _forwarded(f"__{_name}__"))
    setattr(Opaque, f"__{_name}__", Opaque._fail)


def original_of(value: Any) -> Any:
    return value._proxied.original if type(value) is Proxy else value


class Library:
    """A module that is trusted not to change. Its functions learn to take traced values."""

    def __init__(self, module: types.ModuleType) -> None:
        vars(self)["_module"] = module

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return types.ModuleType

    def __getattribute__(self, name: str) -> Any:
        if name in ("__class__", "__dict__"):
            return object.__getattribute__(self, name)
        module = vars(self)["_module"]
        if module is sys and isinstance(getattr(sys, name), dict | list):
            return Opaque(f"sys.{name} can change unseen. Read it outside the function.")
        return adapted(getattr(module, name), source_lines.is_called(sys._getframe(1)))


def adapted(value: Any, called: bool) -> Any:
    """A library's own object. A type stays itself, to be compared with, unless it is `called` at once."""
    if isinstance(value, types.ModuleType):
        return Library(value)
    owner = getattr(value, "__self__", None)
    module = getattr(value, "__module__", None) or type(owner).__module__
    if not callable(value) or isinstance(value, np.ufunc) or type(module) is not str:
        return changing("os.environ") if type(value).__module__ == "os" else value
    if (
        module.lstrip("_").partition(".")[0] in _CHANGING
        or module.startswith("numpy.random")
        or value in (open, input)
    ):
        return changing(f"{module}.{getattr(value, '__name__', '')}")
    if isinstance(value, type):
        return _converter(value) if called else value
    if module.startswith(_FOREIGN):
        return Opaque(f"{module}.{getattr(value, '__name__', '')} cannot be traced. Use NumPy's function.")
    if module in ("math", "cmath"):
        return functools.partial(_mathematical, value)
    if module.partition(".")[0] == "numpy" and hasattr(value, "__name__"):
        return (
            changing(f"np.{value.__name__}")
            if value in _NUMPY_FILES
            else functools.partial(dispatch.call, value)
        )
    return value


def _mathematical(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if all(map(scalar.is_number, args)):
        return scalar.host(function, *args, **kwargs)
    return function(*args, **kwargs)


def _converter(kind: type) -> Callable[..., Any]:
    """`float(dt)` and `np.float32(dt)` stay run-time numbers."""

    def convert(*args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs:
            if kind is type:
                return args[0].__class__
            numeric = kind in (float, int) or issubclass(kind, np.number | np.bool_)
            if numeric and type(args[0]) is scalar.Scalar:
                return scalar.host(kind, args[0])
            if numeric and issubclass(kind, np.generic) and holds(args[0], (Traced,)):
                return creation.convert(kind, args[0])
        return kind(*args, **kwargs)

    return convert if kind in (float, int, type) or issubclass(kind, np.generic) else kind
