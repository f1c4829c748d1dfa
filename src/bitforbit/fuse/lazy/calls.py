"""Answers the hooks for calls."""

import collections
import functools
import inspect
import operator
import re
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from bitforbit.core.arrays import TORCH
from bitforbit.core.errors import Error
from bitforbit.fuse.lazy import builtin_calls, overlaps, tensor_methods, values
from bitforbit.fuse.lazy.array import Method, method_named
from bitforbit.fuse.lazy.attributes import Attributes
from bitforbit.fuse.lazy.rewriting import NO_SELF
from bitforbit.fuse.lazy.run import is_in_numpy, numpy_function
from bitforbit.fuse.lazy.tape import library_of
from bitforbit.fuse.lazy.values import ABSENT, NUMBERS, is_atom, is_users, lookup
from bitforbit.fuse.tracer.numpy_api import creation, dispatch
from bitforbit.fuse.tracer.scalar import HANDLERS, host

_NUMPY = ("numpy", "numpy.linalg", "numpy.fft", "numpy.lib.stride_tricks")
# NumPy's functions that use files, settings, addresses or raw bits, and compute nothing.
_NOT_ARITHMETIC = re.compile(
    "load|save|genfrom|from(file|regex|buffer|_dlpack|iter|pyfunc)|set(err|buf|_)|get|show_|info|test|printoptions|"
    "packbits|unpackbits|shares_memory|may_share_memory|as_strided|array2string|array_repr|array_str|iterable|nested_iters"
)
# Their integers are values, which may change without another template. Elsewhere integers are axes or sizes.
_OF_VALUES = {np.where, np.clip, np.copyto, np.array, np.asarray, np.full, np.full_like, "clip", "fill"}
_TAKE_LIKE = {
    np.array, np.asarray, np.asanyarray, np.ascontiguousarray, np.asfortranarray, np.require, np.arange,
    np.empty, np.zeros, np.ones, np.full, np.eye, np.identity, np.tri, np.fromfunction,
}  # fmt: skip
# Methods that move values out of an array, or are about its memory.
_EXPORTS = {
    "tolist",
    "tobytes",
    "tofile",
    "dump",
    "dumps",
    "setflags",
    "resize",
    "view",
    "get",
    "numpy",
    "cpu",
}
# Libraries whose arithmetic has bits of its own.
_NUMERICAL = re.compile(r"(numpy(?!\.(random|testing))|scipy|torch|cupyx?|jax|jaxlib|numba|sklearn)\b")
_ARRAY_API = ("array_api_compat", "scipy")
_CONTAINER_METHODS: dict[Any, dict[str, bool]] = {
    list: {"append": True, "extend": True, "insert": True, "pop": True, "copy": False},
    collections.deque: {"append": True, "appendleft": True, "pop": True, "popleft": True},
    dict: {"get": False, "items": False, "keys": False, "values": False, "copy": False},
}  # Each with whether it changes its container.
_UFUNC_OPTIONS = {
    "reduce": ("axis", "dtype", "out", "keepdims", "initial", "where"),
    "accumulate": ("axis", "dtype", "out"),
}  # In the order in which these methods take them, after the array.
_RAW_CONCATENATE = inspect.unwrap(np.concatenate)  # As np.block calls it.
_ARRAY_METHODS = (types.BuiltinMethodType, types.MethodType)


class Calling(Attributes):
    def entered(self, function: types.FunctionType) -> types.FunctionType:
        """A copy of the user's function that has hooks."""
        raise NotImplementedError

    def created(self, instance: Any) -> Any:
        return instance

    def call(self, keywords: tuple[str, ...] | None, function: Any, second: Any, *args: Any) -> Any:
        if keywords is None:
            keywords, args = args[-1], args[:-1]
        if function is NO_SELF:
            function = second
        elif second is not NO_SELF:
            args = (second, *args)
        if not keywords:
            return self.invoke(function, args, {})
        return self.invoke(
            function, args[: -len(keywords)], dict(zip(keywords, args[-len(keywords) :], strict=True))
        )

    def call_unpacked(self, _: Any, first: Any, second: Any, args: Any, kwargs: Any = NO_SELF) -> Any:
        named = {} if kwargs is NO_SELF else dict(self.mapping(None, kwargs))
        return self.invoke(second if first is NO_SELF else first, tuple(self.iterable(None, args)), named)

    def invoke(self, function: Any, args: tuple, kwargs: dict) -> Any:
        kind = type(function)
        if kind is Method:
            return self._array_method(function.array, function.name, args, kwargs)
        if kind is np.ufunc:
            return self._ufunc(function, "__call__", args, kwargs)
        is_namespace = kind is types.FunctionType and function.__name__ == "array_namespace"
        if is_namespace and function.__module__.startswith(_ARRAY_API) and self._holds_data(args, True):
            return np
        if is_users(function):
            site = self.site
            result = self.entered(function)(*args, **kwargs)
            self.site = site
            return result
        if kind is types.MethodType:
            return self._bound(function, args, kwargs)
        if kind is functools.partial:
            return self.invoke(function.func, (*function.args, *args), {**function.keywords, **kwargs})
        if (inlined := getattr(kind, "_inlined", None)) and (inner := inlined(function)) is not None:
            return self.invoke(self.adopted(inner), args, kwargs)
        if (answer := builtin_calls.TABLE.get(id(function))) is not None:
            if (result := answer(self, function, args, kwargs)) is not NotImplemented:
                return result
        elif isinstance(function, type):
            return self._construct(function, args, kwargs)
        elif method := self.special(function, "__call__"):
            return self.invoke(method, (function, *args), kwargs)
        return self._library(function, args, kwargs)

    def _bound(self, method: types.MethodType, args: tuple, kwargs: dict) -> Any:
        owner = method.__self__
        function = method.__func__
        if (
            is_users(function)
            or type(function) is not types.FunctionType
            or id(function) in builtin_calls.TABLE
        ):
            return self.invoke(function, (owner, *args), kwargs)
        if isinstance(owner, tuple) and method.__name__ == "_replace" and self._is_record(type(owner)):
            return method(*args, **kwargs)
        return self._library(method, args, kwargs)

    def _library(self, function: Any, args: tuple, kwargs: dict) -> Any:
        name, module = getattr(function, "__name__", type(function).__name__), values.module_of(function)
        owner = function.__self__ if type(function) in _ARRAY_METHODS else None
        if type(owner) is np.ufunc:
            return self._ufunc(owner, name, args, kwargs)
        if owner is not None and self.array(owner) is not None:
            return self._array_method(owner, name, args, kwargs)
        if name in _CONTAINER_METHODS.get(type(owner), ()) and (type(owner) is not dict or is_atom(args[:1])):
            return self._container_method(owner, name, args, kwargs)
        if function is _RAW_CONCATENATE:
            return self._numpy(np.concatenate, args, kwargs)
        if (
            module in _NUMPY
            and type(function) in _FUNCTIONS
            and (owner is None or type(owner) is types.ModuleType)
        ):
            if _NOT_ARITHMETIC.match(name):
                return self.foreign(function, args, kwargs)
            return self._numpy(function, args, kwargs)
        of_atom = owner is not None and type(owner) not in (list, set) and is_atom(owner)
        is_pure = of_atom or module in ("math", "cmath")
        if is_pure and (result := builtin_calls.of_atoms(self, function, args, kwargs)) is not NotImplemented:
            return result
        is_numerical = _NUMERICAL.match(module) and not isinstance(function, type | np.vectorize)
        is_numerical = (
            is_numerical and type(owner).__name__ != "_array_converter"
        )  # NumPy's, which only wraps.
        if is_numerical and self._holds_data((args, kwargs)):
            problem = (
                f"{module.partition('._')[0]}.{name} cannot be fused, and has bits of its own. "
                "Call it through fuse.outside, or use NumPy's functions."
            )
            return self._or_numpys_python(lambda: self.refuse(problem), function, args, kwargs)
        return self.foreign(function, args, kwargs)

    def _or_numpys_python(self, attempt: Callable[[], Any], function: Any, args: tuple, kwargs: dict) -> Any:
        """Where we refuse a function that NumPy has written in Python, run that with hooks."""
        earlier = self.error
        try:
            return attempt()
        except Error as refusal:
            if earlier or (found := _numpys_python(function)) is None:
                raise
            self.error = None
            try:
                return self.entered(found[0])(*found[1:], *args, **kwargs)
            except Exception as error:
                # Its compiled helpers take only NumPy's arrays.
                if not isinstance(error, Error) and self.tape.is_numpys():
                    raise
                self.error = refusal  # It names what the user wrote.
                raise refusal from None

    def _holds_data(self, value: Any, or_constants: bool = False) -> bool:
        """Whether it holds an array from data. A scalar is a number, which Python may do anything with."""
        if type(value) in (list, tuple, dict):
            items = value.values() if type(value) is dict else value
            return any(self._holds_data(item, or_constants) for item in items if type(item) not in NUMBERS)
        lazy = self.array(value)
        if lazy is None or or_constants:
            return lazy is not None
        return not lazy.is_scalar and (lazy.place is None or not lazy.place.memory.constant)

    def _numpy(self, function: Any, args: tuple, kwargs: dict) -> Any:
        if function in dispatch.ON_NUMBERS and all(type(arg) in NUMBERS for arg in (*args, *kwargs.values())):
            return host(function, *args, **kwargs)
        if function not in (np.asarray, np.array):
            for arg in args:
                self.check_arithmetic(arg)
        if "like" in kwargs and function in _TAKE_LIKE and self.array(kwargs["like"]) is not None:
            kwargs = _without("like", kwargs)  # All arrays are made where the arguments are.
        if function in overlaps.IN_FUNCTION and overlaps.IN_FUNCTION[function](self, *args, **kwargs):
            return self.in_numpys_order(function, args, kwargs)
        traced, varies = numpy_function(function), function in _OF_VALUES
        return self._or_numpys_python(
            lambda: self.operation(traced, args, kwargs, varies, function), function, args, kwargs
        )

    def _ufunc(self, ufunc: np.ufunc, method: str, args: tuple, kwargs: dict) -> Any:
        if ufunc.ntypes == 1 and ufunc.types[0][0] == "O":  # From np.frompyfunc.
            return self.foreign(getattr(ufunc, method), args, kwargs)
        if kwargs.get("out") is ...:  # It asks for arrays in place of scalars.
            made = self._ufunc(ufunc, method, args, _without("out", kwargs))
            results = tuple(
                self._numpy(np.asarray, (each,), {}) for each in (made if ufunc.nout > 1 else [made])
            )
            return results if ufunc.nout > 1 else results[0]
        if method == "__call__":
            if all(type(arg) in NUMBERS for arg in args) and all(map(is_atom, kwargs.values())):
                return host(ufunc, *args, **kwargs)
            if len(args) > ufunc.nin and "out" not in kwargs:
                out = args[ufunc.nin :] + (None,) * (ufunc.nargs - len(args))
                args, kwargs = args[: ufunc.nin], {**kwargs, "out": out}
        elif 1 < len(args) <= 1 + len(names := _UFUNC_OPTIONS.get(method, ())):
            args, kwargs = args[:1], dict(zip(names, args[1:], strict=False), **kwargs)
        if "out" in kwargs and type(kwargs["out"]) is not tuple:
            kwargs = {**kwargs, "out": (kwargs["out"],)}
        if "out" in kwargs and all(out is None for out in kwargs["out"]):
            kwargs = _without("out", kwargs)
        for arg in args:
            self.check_arithmetic(arg)
        varies = method == "__call__"
        return self.operation(_traced_ufunc(ufunc, method), args, kwargs, varies, getattr(ufunc, method))

    def _array_method(self, array: Any, name: str, args: tuple, kwargs: dict) -> Any:
        lazy, method = self.array(array), method_named(name)
        if name == "__array_namespace__":
            return np
        if lazy is None or name in _EXPORTS:
            return self.foreign(method, (array, *args), kwargs)
        if name == "item":
            return (
                self.value(array).item()
                if lazy.is_scalar and not args
                else self.foreign(method, (array, *args), kwargs)
            )
        if library_of(lazy) is TORCH and not is_in_numpy():
            return tensor_methods.call(self, array, name, args, kwargs)
        if name in ("__getitem__", "__setitem__") and len(args) == 1 + (name == "__setitem__"):
            return self.invoke(getattr(operator, name), (array, *args), kwargs)
        if not hasattr(np.ndarray, name):
            return self.foreign(method, (array, *args), kwargs)
        if name in overlaps.IN_FUNCTION and overlaps.IN_FUNCTION[name](self, array, *args, **kwargs):
            return self.in_numpys_order(method, (array, *args), kwargs)
        return self.operation(method, (array, *args), kwargs, name in _OF_VALUES)

    def _container_method(self, owner: Any, name: str, args: tuple, kwargs: dict) -> Any:
        if name == "extend" and len(args) == 1:
            args = (list(self.iterable(None, args[0])),)
        elif name in ("get", "insert", "pop") and args:
            args = (self.exposed(None, args[0]), *args[1:])
        if _CONTAINER_METHODS[type(owner)][name]:
            appends = type(owner) is list and (name in ("append", "extend") or not args)
            self.stored(owner, max(len(owner) - 1, 0) if appends else 0, args)
        return getattr(owner, name)(*args, **kwargs)

    def _construct(self, kind: type, args: tuple, kwargs: dict) -> Any:
        if issubclass(kind, np.number | np.bool_) or kind in NUMBERS:
            if len(args) == 1 and self._holds_data(args, True):
                return self.operation(creation.convert, (kind, *args), kwargs, False, operator.call)
            if (result := builtin_calls.of_atoms(self, kind, args, kwargs)) is not NotImplemented:
                return result
        elif self._is_record(kind):
            return kind(*args, **kwargs)
        elif (
            lookup(type(kind), "__call__") is type.__call__
            and self.member(kind, "__new__") is object.__new__
            and self.member(kind, "__del__") is ABSENT
            and is_users(initialise := self.member(kind, "__init__"))
        ):
            self.invoke(initialise, (instance := self.created(object.__new__(kind)), *args), kwargs)
            return instance
        return self.foreign(kind, args, kwargs)

    def _is_record(self, kind: type) -> bool:
        """Whether it is a named tuple that is made without the user's code."""
        if (
            not issubclass(kind, tuple)
            or type(kind) is not type
            or self.member(kind, "__init__") is not object.__init__
        ):
            return False
        make = getattr(self.member(kind, "__new__"), "__func__", None)
        return getattr(make, "__globals__", {}).get("__name__", "").startswith("namedtuple_")


_FUNCTIONS = (types.FunctionType, types.BuiltinFunctionType, type(np.sum))


def _without(name: str, kwargs: dict) -> dict:
    return {key: value for key, value in kwargs.items() if key != name}


def _numpys_python(function: Any) -> tuple | None:
    """NumPy's Python function behind a callable, and then the object that it is a method of, if any."""
    if type(function) is types.MethodType:
        found = function.__func__, function.__self__
    elif type(function) in _FUNCTIONS:
        found = (getattr(function, "_implementation", function),)  # type: ignore[assignment]
    else:
        found = lookup(type(function), "__call__"), function
    module = found[0].__globals__.get("__name__", "") if type(found[0]) is types.FunctionType else ""
    return found if module.startswith("numpy.") and module != "numpy.fft._pocketfft" else None


@functools.lru_cache(1024)
def _traced_ufunc(ufunc: np.ufunc, method: str) -> Any:
    return functools.partial(HANDLERS["ufunc"], ufunc, method)
