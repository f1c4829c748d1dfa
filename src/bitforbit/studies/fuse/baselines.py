"""A NumPy program's own source, run on PyTorch's or JAX's arrays.

The compilers trace through these adapters, so they see the operations of a port by hand, and a call pays
nothing for them.
"""

import importlib.util
import operator
import sys
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

Function = Callable[..., Any]
_SAME_NAME = ("abs", "mean", "sqrt", "sum", "tanh", "where", "zeros_like")


def _rebound(library: str, names: dict[str, Any], function: Function) -> Function:
    """The function from a second copy of its module, in which `np` has these names."""
    source = sys.modules[function.__module__].__file__
    spec = importlib.util.spec_from_file_location(f"{function.__module__}_in_{library}", source)
    assert spec and spec.loader
    # Dynamo finds a helper's globals by importing its module.
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    vars(module)["np"] = SimpleNamespace(newaxis=None, **names)
    return getattr(module, function.__name__)


def eager(function: Function) -> Function:
    import torch

    names = {name: getattr(torch, name) for name in _SAME_NAME}
    # The programs pass a number first, which PyTorch's own minimum and maximum refuse.
    names["minimum"] = lambda bound, x: torch.clamp(x, max=bound)
    names["maximum"] = lambda bound, x: torch.clamp(x, min=bound)
    names["max"] = torch.amax
    return _rebound("torch", names, function)


def inductor(function: Function) -> Function:
    import torch

    return torch.compile(eager(function), fullgraph=True, dynamic=False)


def _unwrapped(value: Any) -> Any:
    return value.array if isinstance(value, _Assignable) else value


def _lifted(function: Function) -> Function:
    return lambda *arguments, **named: _Assignable(function(*map(_unwrapped, arguments), **named))


def _reflected(function: Function) -> Function:
    return _lifted(lambda one, other: function(other, one))


def _in_place(function: Function) -> Function:
    def update(target: Any, other: Any) -> Any:
        target.array = function(target.array, _unwrapped(other))
        return target

    return update


class _Assignable:
    """A JAX array for which `x[i] = y` means `x = x.at[i].set(y)`. Its slices are no views."""

    def __init__(self, array: Any) -> None:
        self.array, self.shape = array, array.shape

    def __setitem__(self, index: Any, value: Any) -> None:
        self.array = self.array.at[index].set(_unwrapped(value))

    __getitem__, __neg__ = _lifted(operator.getitem), _lifted(operator.neg)
    __pow__, __gt__ = _lifted(operator.pow), _lifted(operator.gt)
    __matmul__ = _lifted(operator.matmul)
    __add__, __radd__ = _lifted(operator.add), _reflected(operator.add)
    __sub__, __rsub__ = _lifted(operator.sub), _reflected(operator.sub)
    __iadd__, __isub__ = _in_place(operator.add), _in_place(operator.sub)
    __mul__, __rmul__ = _lifted(operator.mul), _reflected(operator.mul)
    __truediv__, __rtruediv__ = _lifted(operator.truediv), _reflected(operator.truediv)


def xla(function: Function, updated: Sequence[int], numbers: Sequence[int]) -> Function:
    """It returns the `updated` arguments, whose buffers are donated. `numbers` are compiled in."""
    import jax

    names = {name: _lifted(getattr(jax.numpy, name)) for name in (*_SAME_NAME, "minimum", "maximum", "max")}
    ported = _rebound("jax", names, function)

    def pure(*arguments: Any) -> Any:
        given = [x if i in numbers else _Assignable(x) for i, x in enumerate(arguments)]
        result = ported(*given)
        return tuple(given[i].array for i in updated) if updated else result.array

    return jax.jit(pure, donate_argnums=tuple(updated), static_argnums=tuple(numbers))
