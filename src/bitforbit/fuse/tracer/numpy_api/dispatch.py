"""Dispatches a NumPy function to its traced implementation. One without any may still run on constants."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from bitforbit.fuse.ir import ops
from bitforbit.fuse.tracer.array import Traced
from bitforbit.fuse.tracer.context import fail
from bitforbit.fuse.tracer.numpy_api.operands import UnfusedError, as_array, holds
from bitforbit.fuse.tracer.scalar import HANDLERS, Scalar, host, is_number, plain

Function = TypeVar("Function", bound=Callable[..., Any])

_REGISTRY: dict[Any, tuple[Callable[..., Any], inspect.Signature]] = {}
# Given plain numbers, these run on the host like any other arithmetic on numbers.
ON_NUMBERS = {np.clip, np.round, np.around, np.isclose, np.nan_to_num, np.real, np.imag}
ON_NUMBERS |= {np.sum, np.min, np.max, np.any, np.all}


def implements(*functions: Any) -> Callable[[Function], Function]:
    def register(implementation: Function) -> Function:
        _REGISTRY.update(dict.fromkeys(functions, (implementation, inspect.signature(implementation))))
        return implementation

    return register


def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if function in ON_NUMBERS and all(arg is None or is_number(arg) for arg in (*args, *kwargs.values())):
        return host(function, *args, **kwargs)
    for arg in args[:1]:
        if type(arg) is not Traced and hasattr(type(arg), "reduced"):  # A selection under a mask.
            return arg.reduced(function, *args[1:], **kwargs)
    is_method = getattr(function, "__objclass__", None) is np.ndarray
    package = {"numpy.linalg": "np.linalg", "numpy.fft": "np.fft"}.get(
        getattr(function, "__module__", ""), "np"
    )
    name = f".{function.__name__}()" if is_method else f"{package}.{function.__name__}"
    if function in _REGISTRY:
        kwargs.pop("device", None)  # The array API's. All arrays are made where the arguments are.
        implementation, signature = _REGISTRY[function]
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            name = f"{name} with these arguments ({error})"
        else:
            try:
                return implementation(*args, **kwargs)
            except UnfusedError as error:
                name = f"{name} {error}"
    return on_constants(name, function, *args, **kwargs)


def on_constants(name: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Let NumPy compute a function of constants, once, while tracing."""
    problem = f"{name} cannot be fused. Call it through fuse.outside, or write it with other functions."
    return _in_numpy(problem, function, args, kwargs)


def on_values(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Let NumPy compute a function of any arrays, whose values are computed first."""
    return _in_numpy(None, function, args, kwargs)


def _in_numpy(problem: str | None, function: Any, args: tuple, kwargs: dict) -> Any:
    inputs: list[np.ndarray] = []

    def concrete(value: Any) -> Any:
        if type(value) is Traced:
            inputs.append(value.concrete(problem) if problem else value.values())
            return inputs[-1][()] if value.is_scalar else inputs[-1]
        if type(value) is slice:
            return slice(*concrete((value.start, value.stop, value.step)))
        if type(value) in (list, tuple) and holds(value, (Traced, Scalar, slice)):
            return type(value)(map(concrete, value))
        return value.specialize() if type(value) is Scalar else value

    def traced(value: Any) -> Any:
        if type(value) is np.ndarray and value.dtype in ops.DTYPES:
            array = as_array(value)
            # It would be a view, and a write to our copy would not reach its base.
            array.writable = not any(np.may_share_memory(value, source) for source in inputs)
            return array
        return type(value)(map(traced, value)) if type(value) in (list, tuple) else value

    args, kwargs = concrete(args), {key: concrete(arg) for key, arg in kwargs.items()}
    if holds([args, kwargs], (Traced,)):
        fail(problem or "Arrays cannot be passed in a dict here. Pass them one by one.")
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
def _result_type(*inputs: Any) -> np.dtype:
    return np.result_type(*(arg.dtype if type(arg) is Traced else plain(arg) for arg in inputs))


implements(np.iscomplexobj)(lambda x: as_array(x).dtype.kind == "c")
implements(np.isrealobj)(lambda x: as_array(x).dtype.kind != "c")
implements(np.can_cast)(
    lambda from_, to, casting="safe": np.can_cast(getattr(from_, "dtype", from_), to, casting)
)

HANDLERS["function"] = call
