"""Finds the calls in which NumPy reads what it has just written. A kernel would read everything first.

Most of NumPy copies an operand that overlaps the output. These few calls do not.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from bitforbit.fuse.lazy.array import Place
from bitforbit.fuse.lazy.run import Run
from bitforbit.fuse.lazy.values import NUMBERS
from bitforbit.fuse.tracer.context import share_memory


def _place(run: Run, value: Any) -> Place | None:
    lazy = None if type(value) in NUMBERS else run.array(value)
    return None if lazy is None or lazy.is_scalar else lazy.place


def _places(run: Run, value: Any) -> Iterator[Place]:
    if type(value) in (list, tuple):
        for item in value:
            yield from _places(run, item)
    elif (place := _place(run, value)) is not None:
        yield place


def _distance(run: Run, target: Place, source: Place) -> int | None:
    """The bytes from one's first element to the other's, if they have an element in common."""
    if not run.tape.may_alias(target.memory, source.memory):
        return None
    gap = run.tape.distance(target.memory, source.memory) + source.offset - target.offset
    start = 1 << 40  # Any address will do.
    return gap if share_memory(target.layout, start, source.layout, start + gap) else None


def _is_overtaken(step: int, read: np.ndarray) -> bool:
    """Whether a loop that writes at 0, `step` and so on comes to one of these addresses before reading it."""
    turn, rest = np.divmod(read, step)
    return bool(((rest == 0) & (turn >= 0) & (turn < np.arange(len(read)))).any())


def in_line(run: Run, array: Any, value: Any) -> bool:
    """`x[::2] = x[:n]`. With one axis NumPy chooses a direction, which is enough only for equal strides."""
    target = _place(run, array)
    if target is None or len(target.layout.shape) != 1 or (source := _place(run, value)) is None:
        return False
    (count,), (step,) = target.layout.shape, target.layout.strides
    if source.layout.shape[-1:] != (count,) or (stride := source.layout.strides[-1]) == step:
        return False
    if stride * step <= 0 or (gap := _distance(run, target, source)) is None:
        return False
    last = gap + (count - 1) * (stride - step)
    low = gap if step > 0 else last
    if (step < 0) != (low < 0 < low + count * abs(stride)):
        gap, stride, step = last, -stride, -step
    is_ahead = gap * step >= 0 and abs(stride) > abs(step)
    return not is_ahead and _is_overtaken(step, gap + stride * np.arange(count))


def in_mask(run: Run, array: Any, key: Any) -> bool:
    """`alive[1:][alive[:-1]] = True`"""
    target = _place(run, array)
    return target is not None and target.layout.dtype == bool and _is_shifted(run, array, key)


def _is_shifted(run: Run, array: Any, choosing: Any) -> bool:
    """Whether a mask or indices overlap the output, other than element for element."""
    return (target := _place(run, array)) is not None and any(
        (gap := _distance(run, target, source)) is not None and (gap or source.layout != target.layout)
        for source in _places(run, choosing)
    )


def in_items(run: Run, array: Any, value: Any) -> bool:
    """`a[:2] = a[1], a[0]`. NumPy assigns a sequence of the array's own shape item by item."""
    if type(value) not in (list, tuple) or (target := _place(run, array)) is None:
        return False
    aliases = any(run.tape.may_alias(target.memory, item.memory) for item in _places(run, value))
    return aliases and _has_shape(run, value, target.layout.shape)


def _has_shape(run: Run, value: Any, shape: tuple[int, ...]) -> bool:
    if type(value) in (list, tuple):
        return shape[:1] == (len(value),) and all(_has_shape(run, item, shape[1:]) for item in value)
    lazy = run.array(value)
    return shape == (() if lazy is None else run.measure("shape", lazy))


def _in_diagonal(run: Run, /, a: Any = None, val: Any = None, *_: Any, **__: Any) -> bool:
    target, source = _place(run, a), _place(run, val)
    if target is None or source is None or (gap := _distance(run, target, source)) is None:
        return False
    turns = np.arange(min(target.layout.shape, default=0)) % np.prod(source.layout.shape, dtype=int)
    indices = np.unravel_index(turns, source.layout.shape or (1,))
    read = sum(map(np.multiply, indices, source.layout.strides or (0,)), gap)
    return _is_overtaken(sum(target.layout.strides) or 1, read)  # type: ignore[arg-type]


def _in_output(run: Run, out: Any, later: Any) -> bool:
    target = _place(run, out)
    return target is not None and any(
        _distance(run, target, part) is not None for part in _places(run, later)
    )


def _in_join(run: Run, /, arrays: Any = (), axis: Any = 0, out: Any = None, *_: Any, **__: Any) -> bool:
    return _in_output(run, out, arrays[1:] if type(arrays) in (list, tuple) else arrays)


def _in_range(run: Run, /, a: Any = None, axis: Any = 0, out: Any = None, *_: Any, **__: Any) -> bool:
    return _in_output(run, out, a)


def _in_copy(
    run: Run, /, dst: Any = None, src: Any = None, casting: Any = None, where: Any = True, *_: Any, **__: Any
) -> bool:
    return in_mask(run, dst, where) or in_line(run, dst, src)


def _in_take(
    run: Run, /, a: Any = None, indices: Any = None, axis: Any = 0, out: Any = None, *_: Any, **__: Any
) -> bool:
    return _is_shifted(run, out, indices)


def _in_choice(run: Run, /, a: Any = None, choices: Any = None, out: Any = None, *_: Any, **__: Any) -> bool:
    return _is_shifted(run, out, a)


# By function, or by the name of a method. Each takes the run and the call's arguments, even wrong ones.
IN_FUNCTION: dict[Any, Any] = {
    np.fill_diagonal: _in_diagonal,
    np.concatenate: _in_join,
    np.stack: _in_join,
    np.ptp: _in_range,
    np.copyto: _in_copy,
    **dict.fromkeys([np.take, "take"], _in_take),
    **dict.fromkeys([np.choose, "choose"], _in_choice),
}
