"""Python's own functions, done so that they stay within the hooks.

Each takes the run, the function and its arguments. It gives NotImplemented where Python must do it.
"""

import abc
import collections
import copy
import functools
import itertools
import operator
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from bitforbit.core import arrays
from bitforbit.fuse.lazy.array import ARITHMETIC, Lazy, Method, method_named
from bitforbit.fuse.lazy.operators import Managed
from bitforbit.fuse.lazy.run import callers_frame, current, is_in_numpy
from bitforbit.fuse.lazy.tape import library_of
from bitforbit.fuse.lazy.values import NUMBERS, Enumerate, Zip, is_atom, iterates_plainly, specialized
from bitforbit.fuse.tracer.scalar import Scalar, host

Answer = Callable[[Any, Any, tuple, dict], Any]
TABLE: dict[int, Answer] = {}  # By the function's id.


def _answers(*functions: Any, count: int | None = None) -> Callable[[Answer], Answer]:
    """With a `count`, only for calls with so many arguments and none by name."""

    def register(answer: Answer) -> Answer:
        def counted(run: Any, function: Any, args: tuple, kwargs: dict) -> Any:
            return (
                answer(run, function, args, kwargs) if len(args) == count and not kwargs else NotImplemented
            )

        TABLE.update(dict.fromkeys(map(id, functions), answer if count is None else counted))
        return answer

    return register


@_answers(
    int, float, complex, round, range, str, repr, format, sorted, np.dtype, np.finfo, np.iinfo, operator.index
)
def of_atoms(run: Any, function: Any, args: tuple, kwargs: dict) -> Any:
    """A function without effects, of numbers and the like. A lazy scalar's value is computed for it."""
    args = tuple(map(run.value, args))
    if not (is_atom(args) and is_atom(tuple(kwargs.values()))):
        return NotImplemented
    if all(type(arg) in NUMBERS for arg in (*args, *kwargs.values())):
        return host(function, *args, **kwargs)
    return function(*specialized(args), **{key: specialized(arg) for key, arg in kwargs.items()})


@_answers(np.errstate)
def _errstate(run: Any, function: Any, args: tuple, kwargs: dict) -> Any:
    if is_atom(tuple(kwargs.values())) and "raise" not in kwargs.values():
        return function(*args, **kwargs)
    run.unreported(None)


@_answers(np.seterr)
def _seterr(run: Any, function: Any, args: tuple, kwargs: dict) -> Any:
    return (
        run.unreported(None) if "raise" in (*args, *kwargs.values()) else run.foreign(function, args, kwargs)
    )


@_answers(np.ndarray)
def _ndarray(run: Any, function: Any, args: tuple, kwargs: dict) -> Any:
    is_empty = len(args) <= 2 and kwargs.keys() <= {"shape", "dtype", "order"}
    return run.invoke(np.empty, args, kwargs) if is_empty else NotImplemented


_BINARY = [*ARITHMETIC, *(f"i{name}" for name in ARITHMETIC), "lt", "le", "gt", "ge", "eq", "ne"]


@_answers(divmod, pow, *(getattr(operator, f"__{name}__") for name in _BINARY), count=2)
def _binary(run: Any, function: Any, args: tuple, kwargs: dict) -> Any:
    return run.binary(function, *args)


@_answers(abs, operator.abs, operator.neg, operator.pos, operator.invert, count=1)
def _unary(run: Any, function: Any, args: tuple, kwargs: dict) -> Any:
    return run.unary(function, *args)


_answers(bool, count=1)(lambda run, _, args, __: run.truth(None, *args))
_answers(operator.getitem, count=2)(lambda run, _, args, __: run.get_item(None, *args))
_answers(operator.setitem, count=3)(lambda run, _, args, __: run.set_item(None, args[2], *args[:2]))
_MANAGING = [getattr(kind, name) for kind in (Managed, np.errstate) for name in ("__enter__", "__exit__")]
_answers(slice, functools.partial, *_MANAGING)(lambda _, function, args, kwargs: function(*args, **kwargs))
_answers(operator.call)(lambda run, _, args, kwargs: run.invoke(args[0], args[1:], kwargs))
_answers(object.__init__, count=1)(lambda *_: None)


@_answers(setattr, object.__setattr__, count=3)
def _setattr(run: Any, function: Any, args: tuple, kwargs: dict) -> Any:
    owner, name, value = args
    if type(name) is not str or isinstance(owner, type | Lazy):
        return NotImplemented
    return (
        run.set_attribute(name, value, owner) if function is setattr else run.set_plainly(owner, name, value)
    )


@_answers(getattr, hasattr)
def _getattr(run: Any, function: Any, args: tuple, kwargs: dict) -> Any:
    if kwargs or not 2 <= len(args) <= 2 + (function is getattr) or type(args[1]) is not str:
        return NotImplemented
    try:
        found = run.attribute(args[1], args[0])
    except AttributeError:
        if function is getattr and len(args) == 2:
            raise
        return args[2] if function is getattr else False
    return found if function is getattr else True


def _type_of(run: Any, value: Any) -> Any:
    if type(value) is Scalar:
        return type(value.value)
    is_disguised = type(value) is Lazy or arrays.library_of(value) not in (None, arrays.NUMPY)
    if not is_disguised or (lazy := run.array(value)) is None:
        return run.type_of(value)
    library = library_of(lazy).name
    library = "NumPy" if library != "NumPy" and is_in_numpy() else library
    if lazy.made is not None and library == library_of(lazy).name:
        return type(lazy.made)
    if library != "NumPy":
        return sys.modules["torch"].Tensor if library == "PyTorch" else sys.modules["cupy"].ndarray
    return lazy.place.layout.dtype.type if lazy.is_scalar else np.ndarray


_answers(type, count=1)(lambda run, _, args, __: _type_of(run, *args))


@_answers(isinstance, count=2)
def _isinstance(run: Any, function: Any, args: tuple, kwargs: dict) -> Any:
    value, kinds = args
    listed = kinds.__args__ if type(kinds) is types.UnionType else kinds if type(kinds) is tuple else (kinds,)
    if not all(type(kind).__instancecheck__ in _BY_CLASS for kind in listed if isinstance(kind, type)):
        return NotImplemented
    if not all(isinstance(kind, type) for kind in listed):
        return NotImplemented
    kind = _type_of(run, value)
    return isinstance(value, listed) if kind is type(value) else issubclass(kind, listed)


_BY_CLASS = (type.__instancecheck__, abc.ABCMeta.__instancecheck__)


@_answers(callable, count=1)
def _callable(run: Any, function: Any, args: tuple, kwargs: dict) -> Any:
    kind = _type_of(run, *args)
    return type(args[0]) is Method or callable(run.member(kind, "__call__"))


@_answers(len, count=1)
def _len(run: Any, function: Any, args: tuple, kwargs: dict) -> Any:
    (value,) = args
    if type(value) in (list, tuple, dict, str, range, collections.deque):
        return len(value)
    if run.array(value) is not None and (shape := run.attribute("shape", value)):
        return shape[0]
    method = run.special(value, "__len__")
    return run.exposed(None, run.invoke(method, args, {})) if method else NotImplemented


@_answers(copy.copy, copy.deepcopy, count=1)
def _copy(run: Any, function: Any, args: tuple, kwargs: dict) -> Any:
    lazy = run.array(args[0])
    if lazy is None or library_of(lazy).name == "PyTorch":  # A tensor's shallow copy shares its memory.
        return NotImplemented
    return run.operation(method_named("copy"), (*args, "K"), {}, False)


@_answers(list, tuple, iter, count=1)
def _collect(run: Any, function: Any, args: tuple, kwargs: dict) -> Any:
    items = run.iterable(None, *args)
    return NotImplemented if function is iter and items is not args[0] else function(items)


@_answers(next)
def _next(run: Any, function: Any, args: tuple, kwargs: dict) -> Any:
    return next(*args) if args and not kwargs and iterates_plainly(args[0]) else NotImplemented


@_answers(dict, types.SimpleNamespace)
def _dict(run: Any, function: Any, args: tuple, kwargs: dict) -> Any:
    if args and (function is not dict or type(args[0]) is not dict):
        return NotImplemented
    return function(*args, **kwargs) if function is dict else run.created(function(**kwargs))


@_answers(zip, itertools.product, enumerate)
def _zip(run: Any, function: Any, args: tuple, kwargs: dict) -> Any:
    count = 1 if function is enumerate else len(args)
    if not is_atom((args[count:], tuple(kwargs.values()))):
        return NotImplemented
    args = (*(run.iterable(None, arg) for arg in args[:count]), *specialized(args[count:]))
    made = {zip: Zip, enumerate: Enumerate}.get(function, function)(*args, **kwargs)
    return (items for items in made) if function is itertools.product else made


@_answers(reversed, count=1)
def _reversed(run: Any, function: Any, args: tuple, kwargs: dict) -> Any:
    (value,) = args
    if type(value) in (list, range, tuple):
        return reversed(list(value) if type(value) is tuple else value)
    lazy = run.array(value) if type(value) in (Lazy, np.ndarray) else None
    if lazy is None or not (shape := run.measure("shape", lazy)):
        return NotImplemented
    # Each element is read at its turn, since the loop may write to the array.
    return (current().get_item(None, value, index) for index in reversed(range(shape[0])))


@_answers(map)
def _map(run: Any, function: Any, args: tuple, kwargs: dict) -> Any:
    if len(args) < 2 or kwargs:
        return NotImplemented
    return (current().invoke(args[0], items, {}) for items in _zip(run, zip, args[1:], {}))


@_answers(any, all, count=1)
def _any(run: Any, function: Any, args: tuple, kwargs: dict) -> Any:
    return function(run.truth(None, item) for item in run.iterable(None, *args))


@_answers(functools.reduce)
def _reduce(run: Any, function: Any, args: tuple, kwargs: dict) -> Any:
    if len(args) < 2 or kwargs:
        return NotImplemented
    return function(lambda *pair: run.invoke(args[0], pair, {}), run.iterable(None, args[1]), *args[2:])


@_answers(sum)
def _sum(run: Any, function: Any, args: tuple, kwargs: dict) -> Any:
    if not args or len(args) + len(kwargs) > 2 or not kwargs.keys() <= {"start"}:
        return NotImplemented
    items = [*args[1:], *kwargs.values()] or [0]
    for item in run.iterable(None, args[0]):
        items.append(item)
        # An iterator may give the same array each time, with other values.
        if type(item) not in NUMBERS or type(items[0]) not in NUMBERS:
            items = [run.binary(operator.add, _total(items[:-1]), item)]
    return _total(items)


def _total(items: list[Any]) -> Any:
    return host(_sum_from_first, *items) if len(items) > 1 else items[0]


def _sum_from_first(start: Any, *numbers: Any) -> Any:
    return sum(numbers, start)  # Python may add floats more exactly than one by one.


@_answers(min, max)
def _extreme(run: Any, function: Any, args: tuple, kwargs: dict) -> Any:
    if kwargs or not args:
        return NotImplemented
    items = list(run.iterable(None, args[0])) if len(args) == 1 else args
    if len(items) < 2:
        return function(items)
    if all(type(item) in NUMBERS for item in items):
        return host(function, *items)
    best = items[0]
    for item in items[1:]:
        wins = run.binary(operator.lt if function is min else operator.gt, item, best)
        # Between scalars of one type a kernel can choose. Otherwise the result's type depends on the data.
        is_pending = type(wins) is Lazy and wins.is_scalar and wins.made is None
        if is_pending and issubclass(kind := _type_of(run, best), np.generic) and kind is _type_of(run, item):
            best = run.get_item(None, run.invoke(np.where, (wins, item, best), {}), ())
        elif run.truth(None, wins):
            best = item
    return best


@_answers(super)
def _super(run: Any, function: Any, args: tuple, kwargs: dict) -> Any:
    if not args:
        frame = callers_frame()
        args = frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]]
    return super(*args)


@_answers(globals, locals, vars, dir, eval, exec)
def _in_frame(run: Any, function: Any, args: tuple, kwargs: dict) -> Any:
    """These look at the frame that calls them, which would be ours."""
    if len(args) != (function in (eval, exec)):
        return NotImplemented
    frame = callers_frame()
    scopes = frame.f_globals, run.exposed(None, dict(frame.f_locals))
    if args:
        return run.foreign(function, (*args, *scopes), kwargs)
    return sorted(scopes[1]) if function is dir else scopes[function is not globals]
