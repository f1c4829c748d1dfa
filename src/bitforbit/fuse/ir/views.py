"""What slicing, transposing and broadcasting do to indices."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

Shape = tuple[int, ...]


class Axis(NamedTuple):
    """An index of the source is `start + step * index[along]`, or just `start` where `along` is None."""

    start: int
    step: int = 0
    along: int | None = None


@dataclass(frozen=True)
class Window:
    """An array of `shape`, seen in another. An axis that nothing goes along is broadcast."""

    shape: Shape
    axes: tuple[Axis, ...]  # One for each axis of the source.

    @staticmethod
    def of(shape: Iterable[int], axes: Iterable[Axis]) -> "Window":
        """In the one form that equal windows share."""
        shape = tuple(shape)
        still = (None, *(axis for axis, size in enumerate(shape) if size == 1))
        return Window(shape, tuple(Axis(axis.start) if axis.along in still else axis for axis in axes))

    @staticmethod
    def whole(shape: Shape) -> "Window":
        return Window.permuting(shape, range(len(shape)))

    @staticmethod
    def permuting(shape: Shape, order: Sequence[int]) -> "Window":
        axes = (Axis(0, 1, order.index(axis)) for axis in range(len(shape)))
        return Window.of((shape[axis] for axis in order), axes)

    @staticmethod
    def slicing(shape: Shape, axis: int, part: range) -> "Window":
        axes = [Axis(0, 1, each) for each in range(len(shape))]
        axes[axis] = Axis(part.start, part.step, axis)
        return Window.of((*shape[:axis], len(part), *shape[axis + 1 :]), axes)

    @staticmethod
    def broadcasting(shape: Shape, wider: Shape) -> "Window":
        new = len(wider) - len(shape)
        axes = (Axis(0) if size == 1 else Axis(0, 1, new + axis) for axis, size in enumerate(shape))
        return Window.of(wider, axes)

    def then(self, inner: "Window") -> "Window":
        """A window on this one, as a window on its source."""
        axes = []
        for axis in self.axes:
            through = Axis(0) if axis.along is None else inner.axes[axis.along]
            axes.append(Axis(axis.start + axis.step * through.start, axis.step * through.step, through.along))
        return Window.of(inner.shape, axes)

    def ranges(self) -> list[range]:
        """The indices that it covers on each axis of the source, ascending."""
        found = []
        for start, step, along in self.axes:
            last = start if along is None else start + step * (self.shape[along] - 1)
            found.append(range(min(start, last), max(start, last) + 1, abs(step) or 1))
        return found

    def strides(self, of_source: Shape) -> Shape:
        found = [0] * len(self.shape)
        for axis, stride in zip(self.axes, of_source, strict=True):
            if axis.along is not None:
                found[axis.along] = axis.step * stride
        return tuple(found)

    def inverse(self, source: Shape) -> "Window":
        """Of a window that covers every element once."""
        axes = [Axis(0)] * len(self.shape)
        for index, (start, step, along) in enumerate(self.axes):
            if along is not None:
                axes[along] = Axis(-start * step, step, index)
        return Window.of(source, axes)
