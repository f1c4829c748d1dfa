"""Finds our version of a NumPy function. One that has none may still run, on constants."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from bitforbit.fuse.tracer.array import Traced
from bitforbit.fuse.tracer.context import refuse
from bitforbit.fuse.tracer.numpy_api.operands import as_array, holds
from bitforbit.fuse.tracer.scalar import HANDLERS, Scalar, host, is_number, plain

Function = TypeVar("Function", bound=Callable[..., Any])

_OURS: dict[Any, tuple[Callable[..., Any], inspect.Signature]] = {}
_ON_NUMBERS = {
    np.clip,
    np.round,
    np.around,
    np.isclose,
    np.sum,
    np.min,
    np.max,
    np.nan_to_num,
    np.any,
    np.all,
}


def implements(*functions: Any) -> Callable[[Function], Function]:
    def register(ours: Function) -> Function:
        _OURS.update(dict.fromkeys(functions, (ours, inspect.signature(ours))))
        return ours

    return register


def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if function in _ON_NUMBERS and all(each is None or is_number(each) for each in (*args, *kwargs.values())):
        return host(function, *args, **kwargs)
    name = (
        f"np.{function.__name__}"
        if getattr(function, "__objclass__", 0) is not np.ndarray
        else f".{function.__name__}()"
    )
    if function in _OURS:
        ours, signature = _OURS[function]
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            name = f"{name} with these arguments ({error})"
        else:
            return ours(*args, **kwargs)
    return on_constants(name, function, *args, **kwargs)


def on_constants(name: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """NumPy itself computes it, once, while tracing."""
    problem = f"{name} cannot be traced on data. Do that step outside the function, or write it with slices."
    given: list[np.ndarray] = []

    def real(value: Any) -> Any:
        if type(value) is Traced:
            given.append(value.concrete(problem))
            return given[-1][()] if value.is_scalar else given[-1]
        if type(value) is slice:
            return slice(*real((value.start, value.stop, value.step)))
        if type(value) in (list, tuple) and holds(value, (Traced, Scalar, slice)):
            return type(value)(map(real, value))
        return value.pinned() if type(value) is Scalar else value

    def traced(value: Any) -> Any:
        if type(value) is np.ndarray and (value.dtype.kind in "biuf" and value.dtype.itemsize <= 8):
            array = as_array(value)
            # It would be a view, and a write to our copy would not reach its base.
            array.writable = not any(np.may_share_memory(value, each) for each in given)
            return array
        return type(value)(map(traced, value)) if type(value) in (list, tuple) else value

    args, kwargs = real(args), {key: real(each) for key, each in kwargs.items()}
    if holds([args, kwargs], (Traced,)):
        refuse(problem)
    return traced(function(*args, **kwargs))


@implements(np.shape)
def _shape(a: Any) -> tuple[int, ...]:
    return () if is_number(a) else as_array(a).shape


@implements(np.ndim)
def _ndim(a: Any) -> int:
    return len(_shape(a))


@implements(np.size)
def _size(a: Any, axis: Any = None) -> int:
    return as_array(a).size if axis is None else _shape(a)[axis]


@implements(np.isscalar)
def _isscalar(element: Any) -> bool:
    return element.is_scalar if type(element) is Traced else np.isscalar(plain(element))


@implements(np.result_type)
def _result_type(*given: Any) -> np.dtype:
    return np.result_type(*(each.dtype if type(each) is Traced else plain(each) for each in given))


HANDLERS["function"] = call
