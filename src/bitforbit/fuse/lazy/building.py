"""Turns a tape's entries into a graph."""

from collections.abc import Callable
from typing import Any

import numpy as np

from bitforbit.fuse.ir.graph import Node
from bitforbit.fuse.ir.views import View
from bitforbit.fuse.lazy import templates
from bitforbit.fuse.lazy.array import Place
from bitforbit.fuse.lazy.tape import Entry
from bitforbit.fuse.tracer.array import Traced
from bitforbit.fuse.tracer.context import Storage, current


def traced(place: Place, writable: bool = True, is_scalar: bool = False) -> Traced:
    steps: list[Any] = []
    for step in place.steps:
        follows_view = steps and type(step) is View and type(steps[-1]) is View
        steps.append(steps.pop().then(step) if follows_view else step)
    return Traced(
        place.memory.storage, place.layout, tuple(steps), place.offset, writable=writable, is_scalar=is_scalar
    )


def add(entry: Entry, scalar: Callable[[Any, np.dtype], Node]) -> None:
    """Add an entry to the current trace. Its operands' memory must have storage there."""
    form, state = entry.form, current()
    state.count()
    loads = [traced(place).node if place.steps else place.memory.storage.value for place in entry.operands]
    nodes = templates.instantiate(form, loads, list(map(scalar, entry.scalars, form.scalars)), entry.line)
    for memory, position in zip(entry.made, form.made, strict=True):
        memory.storage = Storage(state, nodes[position], memory.layout.strides)
    for number, position in form.writes:
        nodes[position].origin = nodes[position].origin or entry.line
        traced(entry.operands[number]).assign(nodes[position])
