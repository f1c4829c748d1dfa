"""Lowers a group's pieces to terms. A node that is not materialised is inlined at each of its uses."""

from dataclasses import dataclass
from typing import NamedTuple

from bitforbit.fuse.ir import reductions
from bitforbit.fuse.ir.graph import Node
from bitforbit.fuse.plan import indices
from bitforbit.fuse.plan.dependencies import Element, Position, exists, operands_at
from bitforbit.fuse.plan.fusion import Group, Grouping
from bitforbit.fuse.plan.indices import Box, Guard
from bitforbit.fuse.plan.pieces import Piece
from bitforbit.fuse.plan.terms import Term, Terms, in_order


class Read(NamedTuple):
    """A load before its address is known. An `old` one needs memory as it was at the start of the stage."""

    buffer: int
    position: Position | None  # None where it may be anywhere.
    old: bool


class Write(NamedTuple):
    piece: Piece
    value: Term
    when: Term


@dataclass(frozen=True, eq=False)
class Draft:
    """A kernel that may still read what it, or an earlier one, overwrites."""

    phase: int
    box: Box
    writes: list[Write]
    reads: list[Read]
    call: Node | None = None  # In place of a kernel. It has a read for each operand.


def call(node: Node, grouping: Grouping) -> Draft:
    true = Terms().true
    piece = Piece(grouping.spills[node].buffer, node, tuple(map(range, node.shape)))
    reads = [_whole(operand, grouping) for operand in node.operands]
    return Draft(grouping.calls[node], (), [Write(piece, true, true)], reads, node)


def _whole(operand: Node, grouping: Grouping) -> Read:
    base = grouping.bases[operand]
    return (
        Read(base.value, None, True)
        if base.kind == "load"
        else Read(grouping.spills[base].buffer, None, False)
    )


def lower(group: Group, grouping: Grouping) -> Draft:
    terms, lowered, spills = Terms(), dict[Element, Term](), grouping.spills
    spilled = (piece for piece in group.pieces if piece.node in spills)
    here = {piece.node for piece in spilled if spills[piece.node].buffer == piece.buffer}

    def term_of(root: Element) -> Term:
        pending: list[tuple[Element, tuple[list[Element], tuple[Guard, ...]] | None]] = [(root, None)]
        while pending:  # No recursion: a program may be deeper than Python's stack.
            element, reads = pending.pop()
            node, position = element
            if reads is not None and node.kind == "gather":
                source = _whole(node.operands[0], grouping), node.operands[0]
                lowered[element] = terms.make(
                    "gather", node.dtype, source, *map(lowered.__getitem__, reads[0])
                )
            elif reads is not None:
                lowered[element] = _combine(terms, element, [lowered[read] for read in reads[0]], reads[1])
            elif element in lowered:
                continue
            elif node in spills and node not in here:
                lowered[element] = terms.make("load", node.dtype, Read(spills[node].buffer, position, False))
            else:
                reads = operands_at(node, position, group.box)
                pending.append((element, reads))
                for operand, index in reads[0]:
                    if index is position or exists(operand, index, group.box):
                        pending.append(((operand, index), None))
                    else:
                        lowered[operand, index] = terms.constant(0, operand.dtype)
        return lowered[root]

    box = indices.hull(piece.box for piece in group.pieces) + group.box[len(group.pieces[0].box) :]
    writes = []
    for piece in group.pieces:
        unchanged = terms.make("load", piece.node.dtype, Read(piece.buffer, piece.position, True))
        value, when = _conditional_store(terms, term_of((piece.node, piece.position)), unchanged)
        edges = ((indices.variable(number), side[0], side[-1]) for number, side in enumerate(piece.box))
        when = terms.where(terms.guard(indices.guards(edges, box)), when, terms.false)
        writes += [Write(piece, value, when)] if when is not terms.false else []
    used = in_order(term for write in writes for term in write[1:])
    reads = [term.value for term in used if term.kind == "load"]
    return Draft(group.phase, box, writes, reads + [term.value[0] for term in used if term.kind == "gather"])


def _combine(terms: Terms, element: Element, operands: list[Term], guards: tuple[Guard, ...]) -> Term:
    node, position = element
    match node.kind:
        case "load":
            return terms.make("load", node.dtype, Read(node.value, position, True))
        case "scalar" | "constant":
            return terms.make(node.kind, node.dtype, node.value)
        case "iota":
            return terms.make("index", node.dtype, position[0])
        case "apply":
            return terms.apply(node.value, node.dtype, operands)
        case "fold":
            operands.append(terms.constant(reductions.identity(node.value.operation, node.dtype), node.dtype))
    return terms.where(terms.guard(guards), *operands) if guards else operands[0]


def _conditional_store(terms: Terms, value: Term, unchanged: Term) -> tuple[Term, Term]:
    """Return what to store, and when: an element that keeps its value is neither read nor written."""
    choices = []
    while value.kind == "apply" and value.value == "where":
        choices.append(value.operands[:2])
        value = value.operands[2]
    when = terms.false if value is unchanged else terms.true
    for condition, chosen in reversed(choices):
        value = chosen if when is terms.false else terms.where(condition, chosen, value)
        when = terms.where(condition, terms.true, when)
    return value, when
