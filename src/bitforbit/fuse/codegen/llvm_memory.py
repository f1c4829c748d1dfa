"""Indices, masks, loads and stores for one vector of points, in LLVM that names no target."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from bitforbit.core.lanes import llvm
from bitforbit.fuse.codegen.body import MemRef
from bitforbit.fuse.ir import ops
from bitforbit.fuse.plan.indices import Box, Division, Guard, Index

I1, I32, I64 = ir.IntType(1), ir.IntType(32), ir.IntType(64)
_LINE = 64  # bytes
MAX_STRIDE = 8  # Up to this many elements, whole vectors and shuffles beat gathers and scatters.

Points = tuple[int | None, ...]  # For each lane of memory, the point that it belongs to.
Mask = Any  # None where every lane counts.


class Memory:
    """Vectorizes along one loop variable. What depends only on outer ones is hoisted out of that loop."""

    def __init__(
        self, outer: Any, inner: Any, variables: list[Any], along: int, box: Box, width: int,
        bases: dict[int, Any],
    ) -> None:  # fmt: skip
        self.outer, self.inner, self.width = outer, inner, width
        self._variables, self._along, self._box, self._bases = variables, along, box, bases
        self._folds = along < len(box) - 1
        self._in_order: Points = tuple(range(width))
        self._cache: dict[tuple, Any] = {}

    def varies(self, *positions: Index) -> bool:
        return any(number >= self._along for index in positions for number in index.variables())

    def builder(self, *positions: Index) -> Any:
        return self.inner if self.varies(*positions) else self.outer

    def _memo(self, key: tuple, make: Callable[[], Any]) -> Any:
        if key not in self._cache:
            self._cache[key] = make()
        return self._cache[key]

    def _vector(self, kind: Any, values: Sequence[int]) -> Any:
        return ir.VectorType(kind, len(values))(list(values))

    def _splat(self, builder: Any, value: Any) -> Any:
        return llvm.broadcast(builder, value, self.width)

    def _divided(self, builder: Any, division: Division, value: Any, number: Callable[[int], Any]) -> Any:
        """Write a floor division. The dividend is shifted above zero, where machine division rounds down."""
        raised = max(0, -(division.dividend.bounds(self._box)[0] // division.divisor))
        value, divisor = builder.add(value, number(raised * division.divisor)), number(division.divisor)
        if division.remainder:
            return builder.urem(value, divisor)
        return builder.sub(builder.udiv(value, divisor), number(raised))

    def scalar(self, index: Index) -> Any:
        """Return an index's value at the first lane."""

        def make() -> Any:
            builder = self.builder(index)
            if index.constant or not index.terms:
                rest = self.scalar(Index(0, index.terms)) if index.terms else None
                return builder.add(rest, I64(index.constant)) if rest else I64(index.constant)
            atom, factor = index.terms[-1]
            if len(index.terms) > 1:
                return builder.add(
                    *(self.scalar(Index(0, part)) for part in (index.terms[:-1], index.terms[-1:]))
                )
            if isinstance(atom, Division):
                return builder.mul(self._divided(builder, atom, self.scalar(atom.dividend), I64), I64(factor))
            return self._variables[atom] if factor == 1 else builder.mul(self._variables[atom], I64(factor))

        return self._memo(("scalar", index), make)

    def vector(self, index: Index, kind: Any, points: Points | None = None) -> Any:
        lanes = tuple(point or 0 for point in points or self._in_order)

        def number(value: int) -> Any:
            return self._vector(kind, [value] * self.width)

        def make() -> Any:
            builder = self.builder(index)
            uneven = [term for term in index.terms if Index(0, (term,)).slope(self._along) is None]
            even = Index(index.constant, tuple(term for term in index.terms if term not in uneven))
            value = self._memo(
                ("splat", even, kind), lambda: self._splat(builder, builder.trunc(self.scalar(even), kind))
            )
            if slope := even.slope(self._along):
                value = builder.add(value, self._vector(kind, [slope * lane for lane in lanes]))
            for atom, factor in uneven:
                assert isinstance(atom, Division)
                part = self._divided(builder, atom, self.vector(atom.dividend, kind, points), number)
                value = builder.add(value, builder.mul(part, number(factor)))
            return value

        return self._memo(("vector", index, kind, lanes), make)

    def _index_type(self, index: Index) -> Any:
        """Choose 32 or 64 bits. Lanes past the box's end may wrap, but their loop variable masks them."""
        return I32 if index.magnitude(self._box) < 1 << 30 else I64

    def _holds(self, guards: Sequence[Guard]) -> Any:
        """Evaluate guards that are the same in every lane."""
        builder, (index, low, high) = self.builder(*(guard.position for guard in guards)), guards[-1]

        def make() -> Any:
            if len(guards) > 1:
                return builder.and_(self._holds(guards[:-1]), self._holds(guards[-1:]))
            return _between(builder, self.scalar(index), low, high, I64)

        return self._memo(("holds", *guards), make)

    def mask(self, guards: Sequence[Guard], points: Points | None = None) -> Mask:
        points = points or self._in_order
        builder = self.builder(*(guard.position for guard in guards))
        uniform = tuple(guard for guard in guards if guard.position.slope(self._along) == 0)
        others = _tightest(guard for guard in guards if guard not in uniform)

        def make() -> Mask:
            if None in points:
                used = self._vector(I1, [point is not None for point in points])
                rest = self.mask(guards, tuple(point or 0 for point in points))
                return used if rest is None else builder.and_(rest, used)
            if uniform and others:
                return builder.and_(self.mask(uniform), self.mask(others, points))
            if len(others) > 1:
                return builder.and_(self.mask(others[:-1], points), self.mask(others[-1:], points))
            if not others:
                return self._splat(builder, self._holds(uniform)) if uniform else None
            index, low, high = others[0]
            kind = self._index_type(index)
            value = self.vector(index, kind, points)
            return _between(builder, value, low, high, lambda n: self._vector(kind, [n] * self.width))

        return self._memo(("mask", uniform, others, points), make)

    def _address(self, ref: MemRef, plus: int = 0) -> Any:
        """Return the first lane's address. The constant is added last, where it costs nothing."""
        buffer, offset, _ = ref.access
        fixed = Index(0, tuple(term for term in offset.terms if not self.varies(Index(0, (term,)))))
        moving = Index(0, tuple(term for term in offset.terms if term not in fixed.terms))
        row = self._memo(
            ("row", buffer, fixed), lambda: self.outer.add(self._bases[buffer], self.scalar(fixed))
        )
        if moving.terms:
            row = self._memo(("at", buffer, fixed, moving), lambda: self.inner.add(row, self.scalar(moving)))
        return self.builder(offset).add(row, I64(offset.constant + plus))

    def _scattered(self, ref: MemRef, offsets: Any = None) -> Any:
        """Return each lane's address."""
        if offsets is None:
            offsets = self.vector(ref.access.offset, self._index_type(ref.access.offset))
            offsets = self.inner.sext(offsets, ir.VectorType(I64, self.width))
        return self.inner.add(self._splat(self.inner, self._bases[ref.access.buffer]), offsets)

    def gather(self, ref: MemRef, offsets: Any) -> Any:
        """Load at computed offsets. They lie inside the buffer, also past the loop's end."""
        kind = ir.VectorType(element_type(ref.dtype), self.width)
        return widened(self.inner, gather(self.inner, kind, self._scattered(ref, offsets), None), ref.dtype)

    def stride(self, ref: MemRef) -> int | None:
        """Return the stride in elements, if it is short and a whole number."""
        slope, size = ref.access.offset.slope(self._along), ref.dtype.itemsize
        short = slope is not None and slope % size == 0 and abs(slope) <= MAX_STRIDE * size
        return slope // size if short and slope is not None else None

    def load(self, ref: MemRef, tail: tuple[Guard, ...]) -> Any:
        """Load a vector. `tail` keeps lanes past the loop's end from reading."""
        element, stride, guards = element_type(ref.dtype), self.stride(ref), ref.access.guards
        kind, positions = ir.VectorType(element, self.width), [guard.position for guard in guards]
        builder = self.builder(ref.access.offset, *positions)
        if stride == 0 and all(index.slope(self._along) == 0 for index in positions):
            address = self._address(ref)
            if guards:
                address = builder.select(self._holds(guards), address, self._bases[ref.access.buffer])
            value = self._splat(
                builder, builder.load(builder.inttoptr(address, element.as_pointer()), align=1)
            )
        elif stride:
            value = self._load_strided(ref, stride, kind, guards + tail)
        elif self._folds and not guards + tail and (slope := ref.access.offset.slope(self._along)):
            value = self._load_singly(ref, slope, kind)
        else:
            mask = self.mask(guards + tail)
            value = gather(self.inner, kind, self._scattered(ref), mask)
        return widened(builder, value, ref.dtype)

    def prefetch(self, ref: MemRef, ahead: int, level: int) -> None:
        """Bring into a level of the cache what lies so many bytes past a contiguous vector."""
        for start in range(ahead, ahead + self.width * ref.dtype.itemsize, _LINE):
            pointer = self.inner.inttoptr(self._address(ref, start), ir.IntType(8).as_pointer())
            llvm.call(self.inner, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(4 - level), I32(1))

    def _load_singly(self, ref: MemRef, slope: int, kind: Any) -> Any:
        """Load lane by lane, which most processors do faster than they gather."""
        value = kind(None)
        for lane in range(self.width):
            pointer = self.inner.inttoptr(self._address(ref, lane * slope), kind.element.as_pointer())
            value = self.inner.insert_element(value, self.inner.load(pointer, align=1), I32(lane))
        return value

    def _load_strided(self, ref: MemRef, stride: int, kind: Any, guards: tuple[Guard, ...]) -> Any:
        """Load the vectors from the first lane's element to the last lane's, never past either."""
        width, low = self.width, min(0, stride * (self.width - 1))
        last = low + abs(stride) * (width - 1) + 1 - width
        parts, sources = list[Any](), dict[int | None, tuple[int, int]]()
        for start in dict.fromkeys(min(low + part * width, last) for part in range(abs(stride))):
            points = tuple(
                None if (start + lane) % stride else (start + lane) // stride for lane in range(width)
            )
            sources |= {point: (len(parts), lane) for lane, point in enumerate(points)}
            pointer = self.inner.inttoptr(self._address(ref, start * ref.dtype.itemsize), kind.as_pointer())
            if guards:
                parts.append(
                    masked(self.inner, "load", kind, pointer, I32(1), self.mask(guards, points), kind(None))
                )
            else:
                parts.append(self.inner.load(pointer, align=1))
        return self._shuffled(parts, [sources[point] for point in range(width)])

    def _shuffled(self, vectors: list[Any], sources: list[tuple[int, int] | None]) -> Any:
        """Take each lane from a (vector, lane) source. Where that is None, any value will do."""
        used = list(dict.fromkeys(source[0] for source in sources if source))
        value, lanes = vectors[used[0]], [source[1] if source else 0 for source in sources]
        if len(used) == 1 and lanes == list(range(self.width)):
            return value
        for number in used[1:] or used:
            picks = [
                self.width + source[1] if source and source[0] == number else lane
                for source, lane in zip(sources, lanes, strict=True)
            ]
            value = self.inner.shuffle_vector(value, vectors[number], self._vector(I32, picks))
            # Lanes of vectors yet to come hold anything for now.
            lanes = list(range(self.width))
        return value

    def store(self, run: list[tuple[MemRef, Any, tuple[Guard, ...], Mask]]) -> None:
        """Store neighbours within one stride, each with its value, its guards and any further mask."""
        first, builder, width = run[0][0], self.inner, self.width
        element, stride, size = element_type(first.dtype), self.stride(first), first.dtype.itemsize
        kind = ir.VectorType(element, width)
        values = [builder.trunc(value, kind) if size < 4 else value for _, value, _, _ in run]
        if not stride and first.access.offset.slope(self._along) == 0:
            stride = 1  # A loop of one point.
        if not stride:
            for (ref, _, guards, extra), value in zip(run, values, strict=True):
                scatter(builder, value, self._scattered(ref), self._both(self.mask(guards), extra))
            return
        offsets = [(ref.access.offset.constant - first.access.offset.constant) // size for ref, *_ in run]
        sources = {at + stride * lane: (k, lane) for k, at in enumerate(offsets) for lane in range(width)}
        for start in range(min(sources), max(sources) + 1, width):
            part = [sources.get(start + lane) for lane in range(width)]
            if not any(part):
                continue
            value, mask = self._shuffled(values, part), self._store_mask(run, part)
            pointer = builder.inttoptr(self._address(first, start * size), kind.as_pointer())
            if mask is None:
                builder.store(value, pointer, align=1)
            else:
                masked(self.inner, "store", kind, value, pointer, I32(1), mask)

    def _store_mask(self, run: list[tuple[MemRef, Any, tuple[Guard, ...], Mask]], part: list) -> Mask:
        """Members with the same guards share their comparisons."""
        masks = []
        for guards in dict.fromkeys(run[source[0]][2] for source in part if source):
            points = tuple(source[1] if source and run[source[0]][2] == guards else None for source in part)
            masks.append(self.mask(guards, points))
        mask = masks[0]
        for other in masks[1:]:
            mask = self.inner.or_(mask, other)
        if all(extra is None for *_, extra in run):
            return mask
        extras = [extra or self._vector(I1, [1] * self.width) for *_, extra in run]
        return self._both(mask, self._shuffled(extras, part))

    def _both(self, first: Mask, second: Mask) -> Mask:
        return self.inner.and_(first, second) if first and second else first or second


def masked(builder: Any, verb: str, kind: Any, *arguments: Any) -> Any:
    pointer = f"v{kind.count}p0" if verb in ("gather", "scatter") else "p0"
    name = f"llvm.masked.{verb}.v{kind.count}{kind.element.intrinsic_name}.{pointer}"
    return llvm.call(builder, name, kind if verb in ("load", "gather") else ir.VoidType(), *arguments)


def _pointers(builder: Any, kind: Any, addresses: Any, mask: Mask) -> tuple[Any, Any, Any]:
    pointers = builder.inttoptr(addresses, ir.VectorType(kind.element.as_pointer(), kind.count))
    return pointers, I32(1), mask or ir.VectorType(I1, kind.count)([1] * kind.count)


def gather(builder: Any, kind: Any, addresses: Any, mask: Mask) -> Any:
    return masked(builder, "gather", kind, *_pointers(builder, kind, addresses, mask), kind(None))


def scatter(builder: Any, value: Any, addresses: Any, mask: Mask) -> None:
    masked(builder, "scatter", value.type, value, *_pointers(builder, value.type, addresses, mask))


def widened(builder: Any, value: Any, dtype: np.dtype) -> Any:
    widen = builder.sext if dtype.kind == "i" else builder.zext
    return value if dtype.itemsize >= 4 else widen(value, ir.VectorType(I32, value.type.count))


def element_type(dtype: np.dtype) -> Any:
    if dtype.itemsize < 4:
        return ir.IntType(8 * dtype.itemsize)
    return llvm.vector_type(ops.stored_type(dtype), 1).element


def _tightest(guards: Any) -> tuple[Guard, ...]:
    """One guard for each index."""
    sides: dict[Index, tuple[list[int], list[int]]] = {}
    for index, *bounds in guards:
        for side, bound in zip(sides.setdefault(index, ([], [])), bounds, strict=True):
            side += [] if bound is None else [bound]
    return tuple(
        Guard(i, max(low, default=None), min(high, default=None)) for i, (low, high) in sides.items()
    )


def _between(
    builder: Any, value: Any, low: int | None, high: int | None, number: Callable[[int], Any]
) -> Any:
    sides = [(">=", low), ("<=", high)]
    tests = [builder.icmp_signed(sign, value, number(bound)) for sign, bound in sides if bound is not None]
    return builder.and_(*tests) if len(tests) == 2 else tests[0]
