"""Arrays while a function is traced: views of storage, which alias as NumPy's do."""

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from bitforbit.core.arrays import Layout
from bitforbit.fuse import reference
from bitforbit.fuse.ir import graph, ops, source_lines
from bitforbit.fuse.ir.graph import Node, Step
from bitforbit.fuse.ir.views import Shape, View
from bitforbit.fuse.tracer.context import Storage, active, current, fail
from bitforbit.fuse.tracer.scalar import HANDLERS, is_number, plain


class Traced:
    """A traced array. `steps` lead from its storage to it: each is a view, a new shape or a part."""

    def __init__(
        self, storage: Storage, layout: Layout, steps: tuple[Step, ...] = (), offset: int = 0, *,
        writable: bool = True, is_scalar: bool = False,
    ) -> None:  # fmt: skip
        self.storage, self.layout, self.steps, self.offset = storage, layout, steps, offset
        self.writable, self.is_scalar = writable, is_scalar  # A NumPy scalar is never changed in place.
        self._read: tuple[Node, Node] | None = None

    @staticmethod
    def of(node: Node, strides: Shape | None = None, is_scalar: bool = False) -> "Traced":
        """Make a new array. `strides` are in bytes, and leave no gaps."""
        state = current()
        state.count()
        node.origin = node.origin or source_lines.line()
        layout = Layout.dense(node.dtype, node.shape)
        layout = layout if strides is None else layout._replace(strides=strides)
        return Traced(Storage(state, node, layout.strides), layout, is_scalar=is_scalar and not node.shape)

    def _nodes(self) -> list[Node]:
        if self.storage.state is not active.get():
            fail("This array was made while a function was traced, and has no data. Return it instead.")
        nodes = [self.storage.value]
        for step in self.steps:
            nodes.append(graph.through(nodes[-1], step))
        return nodes

    @property
    def node(self) -> Node:
        storage = self.storage
        if not self._read or self._read[0] is not storage.value or storage.state is not active.get():
            self._read = self.storage.value, self._nodes()[-1]
        return self._read[1]

    def assign(self, value: Node) -> None:
        if not self.writable:
            fail("This array is read-only, or its elements overlap in memory. Write to a copy.")
        value, state = graph.broadcast(value, self.shape), current()
        state.count()
        for step, base in zip(self.steps[::-1], self._nodes()[-2::-1], strict=True):
            value = graph.assigned(base, step, value)
        value.origin = value.origin or source_lines.line()
        state.write(self.storage, value)

    def viewed(self, view: View) -> "Traced":
        last = self.steps[-1] if self.steps else None
        steps = (*self.steps[:-1], last.then(view)) if isinstance(last, View) else (*self.steps, view)
        start = sum(axis.start * stride for axis, stride in zip(view.axes, self.strides, strict=True))
        layout = Layout(self.dtype, view.shape, view.strides(self.strides))
        return Traced(
            self.storage, layout, steps, self.offset + start, writable=self.writable and not self.is_scalar
        )

    def reshaped(self, layout: Layout) -> "Traced":
        return Traced(self.storage, layout, (*self.steps, layout.shape), self.offset, writable=self.writable)

    def half(self, name: str) -> "Traced":
        """View the "real" or the "imag" part of a complex array."""
        layout = self.layout._replace(dtype=ops.part_type(self.dtype))
        offset, steps = self.offset + layout.dtype.itemsize * (name == "imag"), (*self.steps, name)
        view = Traced(self.storage, layout, steps, offset, writable=self.writable)
        return Traced.of(view.node, is_scalar=True) if self.is_scalar else view

    def is_constant(self) -> bool:
        """Test whether it depends on no argument's data."""
        loads = (node for node in graph.in_order([self.node]) if node.kind == "load")
        return all(current().is_constant(node.value) for node in loads)

    def concrete(self, message: str) -> np.ndarray:
        """Return the values of a constant. If it depends on data, fail with the message."""
        if not self.is_constant():
            fail(message)
        return self.values()

    def values(self) -> np.ndarray:
        """Return the values on the host. If they depend on data, whatever is pending runs first."""
        state, nodes = current(), graph.in_order([self.node])
        numbers = {
            node.value: state.numbers[node.value].specialize() for node in nodes if node.kind == "scalar"
        }
        memory = {node.value: state.contents(node.value) for node in nodes if node.kind == "load"}
        (values,) = reference.evaluate([self.node], memory, numbers)
        values.flags.writeable = False
        return values

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.dtype.type if self.is_scalar else np.ndarray

    dtype = property(lambda self: self.layout.dtype)
    shape = property(lambda self: self.layout.shape)
    strides = property(lambda self: self.layout.strides)
    ndim = property(lambda self: len(self.shape))
    size = property(lambda self: math.prod(self.shape))
    itemsize = property(lambda self: self.dtype.itemsize)
    nbytes = property(lambda self: self.layout.nbytes)
    real, imag = property(np.real), property(np.imag)
    T = property(np.transpose)
    mT = property(lambda self: np.swapaxes(self, -1, -2))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        return HANDLERS["get"](self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        HANDLERS["set"](self, key, value)

    def __bool__(self) -> bool:
        return bool(self.values())

    def __int__(self) -> int:
        return int(self.values())

    def __float__(self) -> float:
        return float(self.values())

    def __index__(self) -> int:
        return operator.index(self.values())

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        values = self.concrete(
            "This needs a real array, and so cannot be traced. Do it outside the function."
        )
        return np.array(values, dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return HANDLERS["ufunc"](ufunc, method, *inputs, **options)

    def __array_function__(self, function: Any, types: Any, args: tuple, kwargs: dict) -> Any:
        return HANDLERS["function"](function, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"'numpy.ndarray' object has no attribute {name!r}")
        if not callable(getattr(np.ndarray, name)):
            fail(f"An array's .{name} cannot be traced. Use it outside the function.")
        return lambda *args, **kwargs: HANDLERS["function"](getattr(np.ndarray, name), self, *args, **kwargs)

    def __repr__(self) -> str:
        return f"<traced {self.dtype}{list(self.shape)}>"

    __hash__ = None  # type: ignore[assignment]


def _operator(ufunc: np.ufunc, prefix: str) -> Callable[..., Any]:
    def method(self: Any, other: Any) -> Any:
        supported = is_number(other) or type(other) in (list, tuple)
        if not (supported or hasattr(type(other), "__array_ufunc__")):
            return NotImplemented
        function, inputs = ufunc, (other, self) if prefix == "r" else (self, other)
        of_bools = ufunc is np.power and prefix != "r" and self.dtype == bool and not self.is_scalar
        if of_bools and type(plain(other)) is int and other == 2:  # NumPy's shortcut gives another type.
            function, inputs = np.square, (self,)  # type: ignore[assignment]
        options = {"out": (self,)} if prefix == "i" and not self.is_scalar else {}
        return self.__array_ufunc__(function, "__call__", *inputs, **options)

    return method


def with_operators(kind: type) -> None:
    arithmetic = (
        "add:add sub:subtract mul:multiply truediv:divide floordiv:floor_divide mod:remainder pow:power "
        "and:bitwise_and or:bitwise_or xor:bitwise_xor lshift:left_shift rshift:right_shift divmod:divmod "
        "matmul:matmul"
    )
    comparisons = "lt:less le:less_equal gt:greater ge:greater_equal eq:equal ne:not_equal"
    for pairs, prefixes in ((arithmetic, ("", "r", "i")), (comparisons, ("",))):
        for short, name in (pair.split(":") for pair in pairs.split()):
            for prefix in prefixes:
                setattr(kind, f"__{prefix}{short}__", _operator(getattr(np, name), prefix))
    for short, ufunc in ("neg", np.negative), ("pos", np.positive), ("abs", np.abs), ("invert", np.invert):
        setattr(kind, f"__{short}__", lambda self, ufunc=ufunc: ufunc(self))


with_operators(Traced)
