"""Views as affine maps of indices: what slicing, transposing and broadcasting do."""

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
class View:
    """An array of `shape` that indexes into a source. An axis that no source axis follows is broadcast."""

    shape: Shape
    axes: tuple[Axis, ...]  # One for each axis of the source.

    @staticmethod
    def of(shape: Iterable[int], axes: Iterable[Axis]) -> "View":
        """Build a view in canonical form, so that equal views compare equal."""
        shape = tuple(shape)
        fixed = (None, *(axis for axis, size in enumerate(shape) if size == 1))
        return View(shape, tuple(Axis(axis.start) if axis.along in fixed else axis for axis in axes))

    @staticmethod
    def whole(shape: Shape) -> "View":
        return View.permuting(shape, range(len(shape)))

    @staticmethod
    def permuting(shape: Shape, order: Sequence[int]) -> "View":
        axes = (Axis(0, 1, order.index(axis)) for axis in range(len(shape)))
        return View.of((shape[axis] for axis in order), axes)

    @staticmethod
    def slicing(shape: Shape, axis: int, part: range) -> "View":
        axes = [Axis(0, 1, i) for i in range(len(shape))]
        axes[axis] = Axis(part.start, part.step, axis)
        return View.of((*shape[:axis], len(part), *shape[axis + 1 :]), axes)

    @staticmethod
    def broadcasting(shape: Shape, wider: Shape) -> "View":
        new = len(wider) - len(shape)
        axes = (Axis(0) if size == 1 else Axis(0, 1, new + axis) for axis, size in enumerate(shape))
        return View.of(wider, axes)

    def then(self, inner: "View") -> "View":
        """Compose: turn a view of this view into a view of its source."""
        axes = []
        for axis in self.axes:
            through = Axis(0) if axis.along is None else inner.axes[axis.along]
            axes.append(Axis(axis.start + axis.step * through.start, axis.step * through.step, through.along))
        return View.of(inner.shape, axes)

    def ranges(self) -> list[range]:
        """Return the indices that it covers on each axis of the source, ascending."""
        result = []
        for start, step, along in self.axes:
            last = start if along is None else start + step * (self.shape[along] - 1)
            result.append(range(min(start, last), max(start, last) + 1, abs(step) or 1))
        return result

    def strides(self, of_source: Shape) -> Shape:
        result = [0] * len(self.shape)
        for axis, stride in zip(self.axes, of_source, strict=True):
            if axis.along is not None:
                result[axis.along] += axis.step * stride
        return tuple(result)

    def inverse(self, source: Shape) -> "View":
        """Invert a view that covers every element of its source once."""
        axes = [Axis(0)] * len(self.shape)
        for index, (start, step, along) in enumerate(self.axes):
            if along is not None:
                axes[along] = Axis(-start * step, step, index)
        return View.of(source, axes)
