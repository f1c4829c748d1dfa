"""Write-after-read hazards: kernels are ordered to read before they overwrite, and copies cover the rest."""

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
    result = []
    for phase in sorted(phases, reverse=True):
        reads = {draft: {read.buffer for read in draft.reads if read.old} for draft in phases[phase]}
        writes = {draft: {write.piece.buffer for write in draft.writes} for draft in reads}
        clobbers = {a: {b for b in reads if b is not a and writes[a] & reads[b]} for a in reads}
        while clobbers:
            result.append(first := min(clobbers, key=lambda draft: len(clobbers[draft])))
            del clobbers[first]
            for others in clobbers.values():
                others.discard(first)
    return result


def clobbered(drafts: list[Draft], graph: Graph) -> Iterator[tuple[Draft, Read, Box]]:
    """Yield each read that may find its element overwritten, with the part of the buffer that it covers."""
    written: dict[int, list[tuple[Draft, Piece]]] = defaultdict(list)
    shared: set[int] = set()
    for draft in drafts:
        for write in draft.writes:
            written[write.piece.buffer].append((draft, write.piece))
        shared |= {second for first, second in graph.overlaps if first in written}
        for read in draft.reads:
            if not read.old or (read.buffer not in written and read.buffer not in shared):
                continue
            covered = list(map(range, graph.buffers[read.buffer].layout.shape))
            for axis, index in enumerate(read.position or ()):
                covered[axis] = indices.clipped(index.values(draft.box), len(covered[axis]))
            # A point may read the very element that it then writes.
            writes = written.get(read.buffer, ())
            others = (p for writer, p in writes if writer is not draft or p.position != read.position)
            overwritten = (indices.may_meet(covered, part.ranges) for part in others)
            if all(covered) and (read.buffer in shared or any(overwritten)):
                yield draft, read, indices.hull([covered])


def parts_to_copy(covered: list[Box]) -> list[Box]:
    """Choose the boxes to copy: thin edges one by one, and anything larger as one box."""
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
    scattered = len(parts) <= _MAX_COPIES and 2 * sum(map(indices.volume, parts)) <= indices.volume(whole)
    return parts if scattered else [whole]
