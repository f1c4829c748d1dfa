"""Operations that move no numbers but rearrange them: views, splits and joins."""

import functools
import itertools
import math

from bitforbit.core.arrays import Layout
from bitforbit.core.errors import Error
from bitforbit.core.sizes import ceil_div
from bitforbit.fuse.ir import graph
from bitforbit.fuse.ir.views import Axis, Shape, View
from bitforbit.fuse.torchscript.lexer import MAX_ITEMS
from bitforbit.fuse.torchscript.literals import MAX_RANK
from bitforbit.fuse.torchscript.overloads import TENSOR
from bitforbit.fuse.torchscript.promotion import expanded, node_as, promote
from bitforbit.fuse.torchscript.tensors import Tensor, order_like


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise Error(f"there is no dimension {axis} among {rank}. Check the ranks of the arguments.")
    return axis % rank


def checked(sizes: list[int] | Shape) -> Shape:
    too_large = len(sizes) > MAX_RANK or math.prod(max(size, 1) for size in sizes) >= 2**56
    if too_large or min(sizes, default=0) < 0:
        raise Error(f"no tensor can have sizes {list(sizes)!s:.200}. Check them.")
    return tuple(sizes)


def _inferred(x: Tensor, sizes: list[int]) -> Shape:
    count, rest = math.prod(x.shape), math.prod(size for size in sizes if size != -1)
    shape = [count // rest if size == -1 and rest and sizes.count(-1) == 1 else size for size in sizes]
    if math.prod(shape) != count:
        raise Error(
            f"shape {x.shape} cannot become {sizes}. Give arguments of the sizes that the graph declares."
        )
    return checked(shape)


def _select_axes(x: Tensor, fixed: dict[int, int]) -> Tensor:
    """With each of some axes fixed at an index."""
    kept = [axis for axis in range(len(x.shape)) if axis not in fixed]
    axes = (
        Axis(fixed[axis]) if axis in fixed else Axis(0, 1, kept.index(axis)) for axis in range(len(x.shape))
    )
    return x.view(View.of((x.shape[axis] for axis in kept), axes))


@TENSOR("size prim::shape")
def sizes_of(x: Tensor) -> list[int]:
    return list(x.shape)


@TENSOR("size")
def size(x: Tensor, axis: int) -> int:
    return x.shape[axis_of(axis, len(x.shape))]


@TENSOR("len")
def length(x: Tensor) -> int:
    return size(x, 0)


@TENSOR("dim")
def dim(x: Tensor) -> int:
    return len(x.shape)


@TENSOR("numel")
def numel(x: Tensor) -> int:
    return math.prod(x.shape)


@TENSOR("reshape view _unsafe_view")
def view(x: Tensor, sizes: list[int]) -> Tensor:
    """NumPy copies exactly where PyTorch's reshape does, and where its view would raise."""
    return Tensor(x.array.reshape(_inferred(x, sizes)))


@TENSOR("view_as reshape_as")
def view_as(x: Tensor, other: Tensor) -> Tensor:
    return view(x, list(other.shape))


@TENSOR("flatten")
def flatten(x: Tensor, first: int = 0, last: int = -1) -> Tensor:
    shape = x.shape or (1,)
    first, last = axis_of(first, len(shape)), axis_of(last, len(shape))
    return view(x, [*shape[:first], math.prod(shape[first : last + 1]), *shape[last + 1 :]])


@TENSOR("unflatten")
def unflatten(x: Tensor, axis: int, sizes: list[int]) -> Tensor:
    axis = axis_of(axis, len(x.shape))
    return view(x, [*x.shape[:axis], *sizes, *x.shape[axis + 1 :]])


@TENSOR("clone")
def clone(x: Tensor, memory_format: int | None = None) -> Tensor:
    return Tensor.of(x.node, _order(len(x.shape), memory_format))


@TENSOR("contiguous")
def contiguous(x: Tensor, memory_format: int = 0) -> Tensor:
    dense = Layout.dense(x.dtype, x.shape, _order(len(x.shape), memory_format)).strides
    already = all(size == 1 or a == b for size, a, b in zip(x.shape, x.array.strides, dense, strict=True))
    return x if already else clone(x, memory_format)


def _order(rank: int, memory_format: int | None) -> list[int] | None:
    """The formats are contiguous, preserved, and channels last in 4 and in 5 dimensions."""
    if memory_format in (2, 3) and rank > 2:
        return [0, *range(2, rank), 1]
    return list(range(rank)) if memory_format == 0 else None


@TENSOR("unsqueeze")
def unsqueeze(x: Tensor, axis: int) -> Tensor:
    axis = axis_of(axis, len(x.shape) + 1)
    axes = (Axis(0, 1, i + (i >= axis)) for i in range(len(x.shape)))
    return x.view(View.of(checked((*x.shape[:axis], 1, *x.shape[axis:])), axes))


@TENSOR("squeeze")
def squeeze(x: Tensor, axes: int | list[int] | None = None) -> Tensor:
    rank = len(x.shape)
    listed = range(rank) if axes is None else [axes] if isinstance(axes, int) else axes
    chosen = [axis_of(dim, rank or 1) for dim in listed]
    return _select_axes(x, {axis: 0 for axis in range(rank) if axis in chosen and x.shape[axis] == 1})


@TENSOR("expand broadcast_to")
def expand(x: Tensor, sizes: list[int], implicit: bool = False) -> Tensor:
    current = [-1] * (len(sizes) - len(x.shape)) + list(x.shape)
    shape = checked([kept if size == -1 else size for size, kept in zip(sizes, current, strict=False)])
    expanded(x.node, shape)
    return x.view(View.broadcasting(x.shape, shape))


@TENSOR("expand_as")
def expand_as(x: Tensor, other: Tensor) -> Tensor:
    return expand(x, list(other.shape))


@TENSOR("permute")
def permute(x: Tensor, order: list[int]) -> Tensor:
    order = [axis_of(axis, len(x.shape)) for axis in order]
    if sorted(order) != list(range(len(x.shape))):
        raise Error(f"{order} is no order of {len(x.shape)} dimensions. Check the ranks of the arguments.")
    return x.view(View.permuting(x.shape, order))


@TENSOR("transpose swapaxes swapdims")
def transpose(x: Tensor, one: int, other: int) -> Tensor:
    one, other = (axis_of(axis, len(x.shape) or 1) for axis in (one, other))
    return permute(x, [{one: other, other: one}.get(axis, axis) for axis in range(len(x.shape))])


@TENSOR("t numpy_T")
def reversed_axes(x: Tensor) -> Tensor:
    return permute(x, list(range(len(x.shape)))[::-1])


@TENSOR("mT")
def last_two(x: Tensor) -> Tensor:
    return transpose(x, -1, -2)


@TENSOR("slice")
def part(
    x: Tensor, axis: int = 0, start: int | None = None, stop: int | None = None, step: int = 1
) -> Tensor:
    axis = axis_of(axis, len(x.shape))
    if step < 1:
        raise Error(f"the step is {step}. Give one from 1 up.")
    indices = range(x.shape[axis])[start:stop:step]
    return x.view(View.slicing(x.shape, axis, indices or range(0)))


@TENSOR("narrow")
def narrow(x: Tensor, axis: int, start: int, count: int) -> Tensor:
    extent = size(x, axis)
    first = start + extent * (start < 0)
    if first < 0 or count < 0 or first + count > extent:
        raise Error(
            f"{count} elements from {start} do not fit in {extent}. Check the sizes of the arguments."
        )
    return part(x, axis, first, first + count)


@TENSOR("select")
def select(x: Tensor, axis: int, index: int) -> Tensor:
    extent = size(x, axis)
    if not -extent <= index < extent:
        raise Error(f"there is no index {index} among {extent}. Check the sizes of the arguments.")
    return _select_axes(x, {axis_of(axis, len(x.shape)): index % extent})


def _pieces(count: int) -> range:
    if count > MAX_ITEMS:
        raise Error(f"it makes {count:,} pieces. Keep to {MAX_ITEMS:,}.")
    return range(count)


@TENSOR("unbind")
def unbind(x: Tensor, axis: int = 0) -> list[Tensor]:
    return [select(x, axis, index) for index in _pieces(size(x, axis))]


@TENSOR("split split_with_sizes")
def split(x: Tensor, sizes: int | list[int], axis: int = 0) -> list[Tensor]:
    extent = size(x, axis)
    if isinstance(sizes, int):
        count = ceil_div(extent, sizes) if sizes > 0 else 0
        sizes = [min(sizes, extent - sizes * i) for i in _pieces(count)] or [0]
    if sum(sizes) != extent:
        raise Error(f"pieces of {sizes} do not add up to {extent}. Check the sizes of the arguments.")
    starts = itertools.accumulate(sizes, initial=0)
    return [narrow(x, axis, start, count) for start, count in zip(starts, sizes, strict=False)]


@TENSOR("chunk")
def chunk(x: Tensor, count: int, axis: int = 0) -> list[Tensor]:
    if count < 1:
        raise Error(f"it asks for {count} chunks. Give 1 or more.")
    return split(x, ceil_div(size(x, axis), count) or [0 for _ in _pieces(count)], axis)


@TENSOR("cat concat concatenate")
def cat(tensors: list[Tensor], axis: int = 0) -> Tensor:
    if not tensors:
        raise Error("the list is empty. Give at least one tensor.")
    dtype = functools.reduce(promote, (tensor.dtype for tensor in tensors))
    # For old programs' sake, PyTorch lets an empty vector join anything.
    joined = [tensor for tensor in tensors if tensor.shape != (0,)]
    if not joined:
        return Tensor.of(graph.full((0,), 0, dtype))
    axis = axis_of(axis, len(joined[0].shape))
    if len({(len(t.shape), t.shape[:axis], t.shape[axis + 1 :]) for t in joined}) > 1:
        shapes = ", ".join(str(t.shape) for t in joined)
        raise Error(f"shapes {shapes:.200} differ off dimension {axis}. Check the sizes of the arguments.")
    node = graph.concatenate([node_as(t, dtype) for t in joined], axis)
    rank = len(checked(node.shape))
    channels_last = rank in (4, 5) and all(order_like(t.shape, [t]) == _order(rank, 2) for t in joined)
    return Tensor.of(node, _order(rank, 2 if channels_last else 0))


@TENSOR("stack")
def stack(tensors: list[Tensor], axis: int = 0) -> Tensor:
    return cat([unsqueeze(tensor, axis) for tensor in tensors], axis)


@TENSOR("flip")
def flip(x: Tensor, axes: list[int]) -> Tensor:
    node = x.node
    for axis in axes:
        node = graph.part(node, axis_of(axis, len(x.shape)), range(size(x, axis))[::-1])
    return Tensor.of(node)


@TENSOR("roll")
def roll(x: Tensor, shifts: list[int], axes: list[int]) -> Tensor:
    if not axes:
        return Tensor.of(graph.reshape(roll(flatten(x), shifts, [0]).node, x.shape))
    if len(shifts) != len(axes):
        raise Error(f"there are {len(shifts)} shifts for {len(axes)} dimensions. Give one for each.")
    for shift, axis in zip(shifts, axes, strict=True):
        cut = -shift % (size(x, axis) or 1)
        x = cat([part(x, axis, cut), part(x, axis, 0, cut)], axis)
    return x
