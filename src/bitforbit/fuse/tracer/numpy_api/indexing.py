"""Basic indexing, and boolean masks."""

import functools
import operator
from typing import Any

import numpy as np

from bitforbit.fuse.ir import graph, reductions
from bitforbit.fuse.ir.graph import Node
from bitforbit.fuse.ir.views import Axis, View
from bitforbit.fuse.tracer.array import Traced, with_operators
from bitforbit.fuse.tracer.context import fail
from bitforbit.fuse.tracer.numpy_api import dispatch
from bitforbit.fuse.tracer.numpy_api.index_arrays import picked
from bitforbit.fuse.tracer.numpy_api.operands import (
    as_array,
    as_mask,
    as_operand,
    converted,
    fit_to,
    insist,
    new,
    rank_of,
    typed,
)
from bitforbit.fuse.tracer.scalar import HANDLERS, is_number, plain

_SELECTION = (
    "How many elements a mask selects depends on the data. They can only be combined with numbers or with "
    "elements under the same mask, reduced, and assigned under it. Otherwise use np.where."
)
_REDUCTIONS = ("sum", "prod", "mean", "var", "std", "any", "all", "min", "max")


class Selection:
    """The result of `x[mask]`, kept at full size beside its mask."""

    is_scalar = False

    def __init__(self, mask: Traced, selected: Traced) -> None:
        self.mask, self.selected, self.dtype = mask, selected, selected.dtype

    def under(self, mask: Traced, rank: int) -> Traced:
        if self.selected.ndim != rank or not _same(self.mask.node, mask.node):
            fail(_SELECTION)
        return self.selected

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        def full_size(value: Any) -> Any:
            if type(value) is Selection:
                return value.under(self.mask, self.selected.ndim)
            return value if is_number(value) or getattr(value, "ndim", 1) == 0 else fail(_SELECTION)

        if method != "__call__" or ufunc.nout != 1 or not options.keys() <= {"out"}:
            fail(_SELECTION)
        if options and options["out"][0] is not inputs[0]:  # The tape follows only `selection += ...`.
            fail(_SELECTION)
        if ufunc is np.power and self.dtype.kind != "f" and type(inputs[1]) is Selection:
            fail(_SELECTION)  # A negative exponent is an error only where it is selected.
        result = ufunc(
            *map(full_size, inputs), **{key: tuple(map(full_size, arrays)) for key, arrays in options.items()}
        )
        return options["out"][0] if options else Selection(self.mask, result)

    def reduced(self, function: Any, *args: Any, **options: Any) -> Traced:
        """Reduce all the selected elements. The others count as the operation's identity."""
        name = {"amin": "min", "amax": "max"}.get(function.__name__, function.__name__)
        is_known = name in _REDUCTIONS and (self.dtype.kind != "c" or name in ("sum", "mean"))
        if not is_known or args or not options.keys() <= {"dtype", "ddof", "initial"}:
            fail(_SELECTION)
        if name in ("min", "max") and "initial" not in options:
            some = np.broadcast_to(self.mask, self.selected.shape).any()
            insist(some, ValueError(f"the mask selects no element to take the {name} of"))
            options["initial"] = reductions.identity(f"{name}imum", self.dtype)
        return getattr(self.selected, name)(where=self.mask, **options)

    def __array_function__(self, function: Any, types: Any, args: tuple, kwargs: dict) -> Any:
        return self.reduced(function, *args[1:], **kwargs) if args and args[0] is self else fail(_SELECTION)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return functools.partial(self.reduced, getattr(np, name)) if name in _REDUCTIONS else fail(_SELECTION)

    def _fail(self, *args: Any, **kwargs: Any) -> Any:
        fail(_SELECTION)

    __array__ = __bool__ = __len__ = __iter__ = __getitem__ = __setitem__ = _fail


with_operators(Selection)


def _same(first: Node, second: Node) -> bool:
    """Compare graphs structurally, since `x[x < 0] = -x[x < 0]` computes its mask twice."""
    pending, seen = [(first, second)], set()
    while pending:
        a, b = pair = pending.pop()
        if a is not b and pair not in seen:
            seen.add(pair)
            if (a.kind, a.shape, a.dtype, repr(a.value)) != (b.kind, b.shape, b.dtype, repr(b.value)):
                return False
            pending += zip(a.operands, b.operands, strict=True)
    return True


def _is_integer(item: Any) -> bool:
    if type(item) is Traced:
        return item.is_scalar and item.dtype.kind in "iu"
    return isinstance(plain(item), int | np.integer) and not isinstance(plain(item), bool)


def _basic_view(shape: tuple[int, ...], items: tuple) -> View | None:
    """Return the view that a basic index gives, or None for an advanced one."""
    if not all(item is None or item is ... or type(item) is slice or _is_integer(item) for item in items):
        return None
    ellipses = sum(item is ... for item in items)
    count = sum(item is not None for item in items) - ellipses
    if count > len(shape):
        raise IndexError(f"too many indices: the array is {len(shape)}-dimensional, but {count} were indexed")
    if ellipses > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    sizes, axes = list[int](), list[Axis]()
    for item in (*items, *[...] * (not ellipses)):
        for entry in [slice(None)] * (len(shape) - count) if item is ... else [item]:
            if entry is None:
                sizes.append(1)
            elif type(entry) is slice:
                part = range(shape[len(axes)])[entry]
                axes.append(Axis(part.start if part else 0, part.step, len(sizes)))
                sizes.append(len(part))
            else:
                index, size = operator.index(entry), shape[len(axes)]
                if not -size <= index < size:
                    raise IndexError(f"index {index} is out of bounds for axis {len(axes)} with size {size}")
                axes.append(Axis(index % size))
    return View.of(sizes, axes)


def _masked(array: Traced, items: tuple) -> tuple[Traced, Traced] | None:
    """The view that the other items give, and the mask with an axis for each of the view's."""
    masks = [i for i, item in enumerate(items) if type(item) in (Traced, np.ndarray) and item.dtype == bool]
    advanced = [i for i, item in enumerate(items) if i in masks or _is_integer(item)]
    # An integer that stands apart from the mask moves the selected axis to the front.
    if len(masks) != 1 or advanced[-1] - advanced[0] >= len(advanced):
        return None
    mask, before, after = as_array(items[masks[0]]), items[: masks[0]], items[masks[0] + 1 :]
    if (view := _basic_view(array.shape, (*before, *[slice(None)] * mask.ndim, *after))) is None:
        return None
    target = array.viewed(view)
    if any(item is ... for item in before):
        start = target.ndim - mask.ndim - sum(not _is_integer(item) for item in after)
    else:
        start = sum(not _is_integer(item) for item in before)
    if target.shape[start : start + mask.ndim] != mask.shape:
        raise IndexError(f"a boolean index of shape {mask.shape} does not match the array's {array.shape}")
    return target, mask[(*[None] * start, ..., *[None] * (target.ndim - start - mask.ndim))]


def _get(array: Traced, key: Any) -> Any:
    items = key if type(key) is tuple else (key,)
    if (view := _basic_view(array.shape, items)) is not None:
        target = array.viewed(view)
        is_array = target.ndim or any(item is ... for item in items)
        return target if is_array else Traced.of(target.node, is_scalar=True)
    masked = _masked(array, items)
    if masked is None:
        chosen = picked(array, items).read()
        return chosen[...] if any(item is ... for item in items) else chosen
    return Selection(masked[1].copy(), masked[0].copy())


def _set(array: Traced, key: Any, value: Any) -> None:
    items = key if type(key) is tuple else (key,)
    if array.is_scalar:
        raise TypeError(f"'numpy.{array.dtype}' object does not support item assignment")
    if (view := _basic_view(array.shape, items)) is not None:
        target = array.viewed(view)
        # `x[key] += y` ends by assigning a view to itself.
        if not (type(value) is Traced and value.storage is target.storage and value.steps == target.steps):
            target.assign(fit_to(converted(value, array.dtype), target.shape))
        return
    masked = _masked(array, items)
    if type(value) is Selection:
        target, mask = masked or fail(_SELECTION)
        node = typed(value.under(mask, target.ndim), array.dtype)
    elif (node := converted(value, array.dtype)).size == 1 and masked:
        (target, mask), node = masked, graph.reshape(node, ())
    else:
        picked(array, items).write(node)
        return
    target.assign(graph.apply("where", mask.node, fit_to(node, target.shape), target.node))


@dispatch.implements(np.copyto)
def _copyto(dst: Traced, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    source = as_operand(src)
    kind = np.result_type(plain(source), dst.dtype) if is_number(source) else source.dtype
    if not np.can_cast(kind, dst.dtype, casting):
        raise TypeError(f"Cannot cast from {kind} to {dst.dtype} according to the rule {casting!r}")
    value = fit_to(typed(source, dst.dtype), dst.shape)
    dst[...] = new(value if where is True else graph.apply("where", as_mask(where).node, value, dst.node))


@dispatch.implements(np.ndarray.fill)
def _fill(array: Traced, value: Any) -> None:
    if rank_of(value):
        raise ValueError("setting an array element with a sequence.")
    array[...] = value


HANDLERS["get"], HANDLERS["set"] = _get, _set
