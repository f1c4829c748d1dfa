"""From a group's pieces to terms: every node without a home is written out at the positions that want it."""

from dataclasses import dataclass
from typing import NamedTuple

from bitforbit.fuse.ir import reductions
from bitforbit.fuse.ir.graph import Node
from bitforbit.fuse.plan import indices
from bitforbit.fuse.plan.dependencies import Element, Position, exists, needs
from bitforbit.fuse.plan.fusion import Group, Home
from bitforbit.fuse.plan.indices import Box, Guard
from bitforbit.fuse.plan.pieces import Piece
from bitforbit.fuse.plan.terms import Term, Terms, in_order


class Read(NamedTuple):
    """A load's value until its address is known. An `old` one wants memory as the stage found it."""

    buffer: int
    position: Position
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


def lower(group: Group, homes: dict[Node, Home]) -> Draft:
    terms, made = Terms(), dict[Element, Term]()
    here = {
        piece.node
        for piece in group.pieces
        if piece.node in homes and homes[piece.node].buffer == piece.buffer
    }

    def term_of(wanted: Element) -> Term:
        pending: list[tuple[Element, tuple[list[Element], tuple[Guard, ...]] | None]] = [(wanted, None)]
        while pending:  # No recursion: a program may be deeper than Python's stack.
            element, found = pending.pop()
            node, position = element
            if found is not None:
                made[element] = _joined(terms, element, [made[each] for each in found[0]], found[1])
            elif element in made:
                continue
            elif node in homes and node not in here:
                made[element] = terms.make("load", node.dtype, Read(homes[node].buffer, position, False))
            else:
                found = needs(node, position, group.box)
                pending.append((element, found))
                for operand, at in found[0]:
                    if at is position or exists(operand, at, group.box):
                        pending.append(((operand, at), None))
                    else:
                        made[operand, at] = terms.constant(0, operand.dtype)
        return made[wanted]

    box = indices.hull(piece.box for piece in group.pieces) + group.box[len(group.pieces[0].box) :]
    writes = []
    for piece in group.pieces:
        unchanged = terms.make("load", piece.node.dtype, Read(piece.buffer, piece.position, True))
        value, when = _changes(terms, term_of((piece.node, piece.position)), unchanged)
        edges = ((indices.variable(number), each[0], each[-1]) for number, each in enumerate(piece.box))
        when = terms.where(terms.guard(indices.guards(edges, box)), when, terms.false)
        writes += [Write(piece, value, when)] if when is not terms.false else []
    used = in_order(term for write in writes for term in write[1:])
    return Draft(group.phase, box, writes, [term.value for term in used if term.kind == "load"])


def _joined(terms: Terms, element: Element, operands: list[Term], guards: tuple[Guard, ...]) -> Term:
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


def _changes(terms: Terms, value: Term, unchanged: Term) -> tuple[Term, Term]:
    """What to store, and when: an element that keeps its value is neither read nor written."""
    choices = []
    while value.kind == "apply" and value.value == "where":
        choices.append(value.operands[:2])
        value = value.operands[2]
    when = terms.false if value is unchanged else terms.true
    for condition, chosen in reversed(choices):
        value = chosen if when is terms.false else terms.where(condition, chosen, value)
        when = terms.where(condition, terms.true, when)
    return value, when
