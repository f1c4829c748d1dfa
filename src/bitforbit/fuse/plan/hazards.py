"""Updating in place: kernels go in an order that reads before it overwrites, and copies cover the rest."""

from collections import defaultdict
from collections.abc import Iterator

from bitforbit.fuse.ir.graph import Graph
from bitforbit.fuse.plan import indices
from bitforbit.fuse.plan.indices import Box
from bitforbit.fuse.plan.lowering import Draft, Read
from bitforbit.fuse.plan.pieces import Piece

_MAX_COPIES = 16  # of one buffer's parts


def ordered(drafts: list[Draft]) -> list[Draft]:
    phases: dict[int, list[Draft]] = defaultdict(list)
    for draft in drafts:
        phases[draft.phase] += [draft] if draft.writes else []
    found = []
    for phase in sorted(phases, reverse=True):
        reads = {draft: {read.buffer for read in draft.reads if read.old} for draft in phases[phase]}
        writes = {draft: {write.piece.buffer for write in draft.writes} for draft in reads}
        spoils = {a: {b for b in reads if b is not a and writes[a] & reads[b]} for a in reads}
        while spoils:
            found.append(first := min(spoils, key=lambda draft: len(spoils[draft])))
            del spoils[first]
            for others in spoils.values():
                others.discard(first)
    return found


def spoilt(drafts: list[Draft], graph: Graph) -> Iterator[tuple[Draft, Read, Box]]:
    """Each read that may find its element overwritten, with the part of the buffer that it covers."""
    written: dict[int, list[tuple[Draft, Piece]]] = defaultdict(list)
    shared: set[int] = set()
    for draft in drafts:
        for write in draft.writes:
            written[write.piece.buffer].append((draft, write.piece))
        shared |= {second for first, second in graph.overlaps if first in written}
        for read in draft.reads:
            if not read.old or (read.buffer not in written and read.buffer not in shared):
                continue
            pairs = zip(read.position, graph.buffers[read.buffer].layout.shape, strict=True)
            covered = [indices.clipped(index.values(draft.box), size) for index, size in pairs]
            # A point may read the very element that it then writes.
            if all(covered) and (
                read.buffer in shared
                or any(
                    indices.may_meet(covered, piece.ranges)
                    for writer, piece in written[read.buffer]
                    if writer is not draft or piece.position != read.position
                )
            ):
                yield draft, read, indices.hull([covered])


def parts_to_copy(covered: list[Box]) -> list[Box]:
    """Edges are copied one by one, anything more as one box."""
    parts: list[Box] = []
    for box in sorted(dict.fromkeys(covered), key=indices.volume, reverse=True):
        for number, other in enumerate(parts):
            joined = indices.hull([box, other])
            if indices.volume(joined) <= indices.volume(box) + indices.volume(other):
                parts[number] = joined
                break
        else:
            parts.append(box)
    whole = indices.hull(parts)
    return (
        [whole]
        if len(parts) > _MAX_COPIES or 2 * sum(map(indices.volume, parts)) > indices.volume(whole)
        else parts
    )
