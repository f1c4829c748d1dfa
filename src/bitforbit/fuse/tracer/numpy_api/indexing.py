"""Basic indexing, and boolean masks."""

import operator
from typing import Any

import numpy as np

from bitforbit.fuse.ir import graph
from bitforbit.fuse.ir.graph import Node
from bitforbit.fuse.ir.views import Axis, Window
from bitforbit.fuse.tracer.array import Traced, with_operators
from bitforbit.fuse.tracer.context import refuse
from bitforbit.fuse.tracer.numpy_api import dispatch
from bitforbit.fuse.tracer.numpy_api.operands import as_array, as_operand, fitted, new, typed
from bitforbit.fuse.tracer.scalar import HANDLERS, is_number, plain

_SELECTION = (
    "How many elements a mask selects depends on the data. They can only be combined with numbers or with "
    "elements under the same mask, and assigned under it. Otherwise use np.where."
)


class Selection:
    """`x[mask]`, kept at full size."""

    is_scalar = False

    def __init__(self, mask: Traced, selected: Traced) -> None:
        self.mask, self.selected, self.dtype = mask, selected, selected.dtype

    def under(self, mask: Traced, rank: int) -> Traced:
        if self.selected.ndim != rank or not _same(self.mask.node, mask.node):
            refuse(_SELECTION)
        return self.selected

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        def whole(value: Any) -> Any:
            if type(value) is Selection:
                return value.under(self.mask, self.selected.ndim)
            return value if is_number(value) or getattr(value, "ndim", 1) == 0 else refuse(_SELECTION)

        if method != "__call__" or ufunc.nout != 1 or not options.keys() <= {"out"}:
            refuse(_SELECTION)
        result = ufunc(*map(whole, inputs), **{key: tuple(map(whole, each)) for key, each in options.items()})
        return options["out"][0] if options else Selection(self.mask, result)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        refuse(_SELECTION)

    def _refuse(self, *args: Any, **kwargs: Any) -> Any:
        refuse(_SELECTION)

    __array__ = __array_function__ = __bool__ = __len__ = __iter__ = __getitem__ = __setitem__ = _refuse


with_operators(Selection)


def _same(first: Node, second: Node) -> bool:
    """As in `x[x < 0] = -x[x < 0]`, where the mask is computed twice."""
    pending, seen = [(first, second)], set()
    while pending:
        a, b = pair = pending.pop()
        if a is not b and pair not in seen:
            seen.add(pair)
            if (a.kind, a.shape, a.dtype, repr(a.value)) != (b.kind, b.shape, b.dtype, repr(b.value)):
                return False
            pending += zip(a.operands, b.operands, strict=True)
    return True


def _is_whole(item: Any) -> bool:
    if type(item) is Traced:
        return item.is_scalar and item.dtype.kind in "iu"
    return isinstance(plain(item), int | np.integer) and not isinstance(plain(item), bool)


def _window(shape: tuple[int, ...], items: tuple) -> Window | None:
    """None if the index is not basic."""
    if not all(each is None or each is ... or type(each) is slice or _is_whole(each) for each in items):
        return None
    count, gaps = (
        sum(each is not None and each is not ... for each in items),
        sum(each is ... for each in items),
    )
    if count > len(shape):
        raise IndexError(f"too many indices: the array is {len(shape)}-dimensional, but {count} were indexed")
    if gaps > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    sizes, axes = list[int](), list[Axis]()
    for item in (*items, *[...] * (not gaps)):
        for each in [slice(None)] * (len(shape) - count) if item is ... else [item]:
            if each is None:
                sizes.append(1)
            elif type(each) is slice:
                part = range(shape[len(axes)])[each]
                axes.append(Axis(part.start if part else 0, part.step, len(sizes)))
                sizes.append(len(part))
            else:
                index, size = operator.index(each), shape[len(axes)]
                if not -size <= index < size:
                    raise IndexError(f"index {index} is out of bounds for axis {len(axes)} with size {size}")
                axes.append(Axis(index % size))
    return Window.of(sizes, axes)


def _masked(array: Traced, items: tuple) -> tuple[Traced, Traced] | None:
    """The view that the other items give, and the mask with an axis for each of the view's."""
    masks = [at for at, each in enumerate(items) if type(each) in (Traced, np.ndarray) and each.dtype == bool]
    if len(masks) != 1:
        return None
    mask, before, after = as_array(items[masks[0]]), items[: masks[0]], items[masks[0] + 1 :]
    if (window := _window(array.shape, (*before, *[slice(None)] * mask.ndim, *after))) is None:
        return None
    view = array.seen(window)
    if any(each is ... for each in before):
        start = view.ndim - mask.ndim - sum(not _is_whole(each) for each in after)
    else:
        start = sum(not _is_whole(each) for each in before)
    if view.shape[start : start + mask.ndim] != mask.shape:
        raise IndexError(f"a boolean index of shape {mask.shape} does not match the array's {array.shape}")
    return view, mask[(*[None] * start, ..., *[None] * (view.ndim - start - mask.ndim))]


def _real(shape: tuple[int, ...], mask: Traced) -> np.ndarray:
    if mask.shape != shape:
        refuse(_SELECTION)
    return mask.concrete(_SELECTION)


def _get(array: Traced, key: Any) -> Any:
    items = key if type(key) is tuple else (key,)
    if (window := _window(array.shape, items)) is not None:
        view = array.seen(window)
        return (
            view if view.ndim or any(each is ... for each in items) else Traced.of(view.node, is_scalar=True)
        )
    masked = _masked(array, items)
    if masked is None or (masked[0].shape == masked[1].shape and all(map(Traced.is_constant, masked))):
        return dispatch.on_constants("Indexing with an array or a list", operator.getitem, array, key)
    return Selection(masked[1].copy(), masked[0].copy())


def _set(array: Traced, key: Any, value: Any) -> None:
    items = key if type(key) is tuple else (key,)
    if array.is_scalar:
        raise TypeError(f"'numpy.{array.dtype}' object does not support item assignment")
    if (window := _window(array.shape, items)) is not None:
        view = array.seen(window)
        # `x[key] += y` ends by assigning a view to itself.
        if not (type(value) is Traced and value.storage is view.storage and value.steps == view.steps):
            view.assign(fitted(typed(as_operand(value), array.dtype), view.shape))
        return
    if (masked := _masked(array, items)) is None:
        refuse("Assigning through an array or a list of indices cannot be traced. Use slices, or a mask.")
    view, mask = masked
    if type(value) is Selection:
        node = typed(value.under(mask, view.ndim), array.dtype)
    elif (node := typed(as_operand(value), array.dtype)).size == 1:
        node = graph.reshape(node, ())
    else:  # Constants under a constant mask can be spread out now.
        spread = np.zeros(view.shape, array.dtype)
        spread[_real(view.shape, mask)] = new(node).concrete(_SELECTION)
        node = as_array(spread).node
    view.assign(graph.apply("where", mask.node, fitted(node, view.shape), view.node))


@dispatch.implements(np.copyto)
def _copyto(dst: Traced, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    source = as_operand(src)
    kind = np.result_type(plain(source), dst.dtype) if is_number(source) else source.dtype
    if not np.can_cast(kind, dst.dtype, casting):
        raise TypeError(f"Cannot cast from {kind} to {dst.dtype} according to the rule {casting!r}")
    value = fitted(typed(source, dst.dtype), dst.shape)
    dst[...] = new(value if where is True else graph.apply("where", as_array(where).node, value, dst.node))


@dispatch.implements(np.ndarray.fill)
def _fill(array: Traced, value: Any) -> None:
    array[...] = value


HANDLERS["get"], HANDLERS["set"] = _get, _set
