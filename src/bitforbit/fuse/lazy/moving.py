"""Lets a rehearsal be replayed with another index, and with indices that an array from outside holds."""

from typing import Any

import numpy as np

from bitforbit.fuse.lazy.array import Lazy, Memory, Place
from bitforbit.fuse.lazy.reached import Guards
from bitforbit.fuse.lazy.tape import Tape
from bitforbit.fuse.tracer.returned import view_of
from bitforbit.fuse.tracer.scalar import Scalar, plain

_MAX_MOVED = 64
_MAX_PINNED_BYTES = 1 << 20


class Indices:
    """What a function's rehearsals have seen of each subscript, and which have been seen to move."""

    def __init__(self) -> None:
        self.first: dict[tuple, int] = {}  # The offset, by the site and the layouts.
        self.moving: set[tuple] = set()


class Indexing:
    def __init__(self, guards: Guards, tape: Tape, indices: Indices) -> None:
        self._guards, self._tape, self._indices = guards, tape, indices
        self.bases: set[int] = set()  # The buffers of the arrays that moving views are taken from.
        self._visited: set[Any] = set()
        self._views: dict[str, Lazy] = {}
        self._elements: dict[Memory, Place] = {}

    def moved(self, lazy: Lazy, key: Any, site: Any) -> Lazy | None:
        """Have the guards take a view such as `history[step]`, which the kernels then get as an argument."""
        guard, name = self._guards.guard, self._guards.names.get(id(lazy))
        if name is None or lazy.made is None or len(self._views) >= _MAX_MOVED:
            return None
        items = key if type(key) is tuple else (key,)
        parts = [(item.start, item.stop, item.step) if type(item) is slice else (item,) for item in items]
        flat = [each for part in parts for each in part]
        if not any(type(each) is Scalar for each in flat) or not all(map(_is_basic, flat)):
            return None
        if not any(each is ... for each in flat):
            parts.append((...,))
        values = [tuple(map(plain, part)) for part in parts]
        place = self._tape.view(lazy, tuple(part if len(part) > 1 else part[0] for part in values)).place
        subscript = site, lazy.place.layout, place.layout
        if (
            site not in self._visited
            and self._indices.first.setdefault(subscript, place.offset) != place.offset
        ):
            self._indices.moving.add(subscript)
        self._visited.add(site)
        if subscript not in self._indices.moving:
            return None
        texts = (":".join(e.name if type(e) is Scalar else guard.bind(e) for e in part) for part in parts)
        if (variable := guard.let(f"{name}[{', '.join(texts)},]")) not in self._views:
            real = lazy.made[tuple(slice(*part) if len(part) > 1 else part[0] for part in values)]
            base = next(each for each in self._guards.state.inputs if each.name == name)
            label = self._guards.state.buffers[base.buffer].name
            self._views[variable] = self._guards.wrap(real, variable, f"a part of {label}", base.captured)
            self.bases.add(base.buffer)
        return self._tape.view(self._views[variable], (...,))

    def note(self, element: Lazy, view: Lazy) -> None:
        """Remember where an integer came from, if that was an argument which nothing has changed."""
        storage, state = view.place.memory.storage, self._guards.state
        if view.place.layout.dtype.kind in "iu" and view.place.memory.array is not None:
            written = (each.buffer for each in state.inputs if each.written)
            if not any(
                buffer == storage.buffer or state.overlap(buffer, storage.buffer) for buffer in written
            ):
                self._elements[element.place.memory] = view.place

    def pinned(self, element: Lazy) -> int | None:
        """Read an index such as a sparse row's start. The guard is that its whole array is unchanged."""
        if element.place is None or (place := self._elements.get(element.place.memory)) is None:
            return None
        memory, guard = place.memory, self._guards.guard
        if type(memory.array) is not np.ndarray or memory.array.nbytes > _MAX_PINNED_BYTES:
            return None
        if memory not in self._visited:
            self._visited.add(memory)
            name = self._guards.variable(memory.array)
            guard.require(f"{name}.tobytes() == {guard.bind(memory.array.tobytes())}")
        return int(view_of(memory.library, memory.array, place.layout, place.offset, False))


def _is_basic(item: Any) -> bool:
    return item is None or item is ... or (isinstance(item, int | np.integer) and not isinstance(item, bool))
