"""What a kernel does at one point of its loops: loads, operations and stores, each written once."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from bitforbit.fuse.ir import ops
from bitforbit.fuse.ir.ops import BOOL
from bitforbit.fuse.plan import indices
from bitforbit.fuse.plan.indices import Box, Guard, Index


class Access(NamedTuple):
    """Where the guards fail, a load reads no memory and its value is never used."""

    buffer: int
    offset: Index  # In bytes.
    guards: tuple[Guard, ...] = ()


@dataclass(eq=False, repr=False, slots=True)
class Term:
    """`value` is an Access (load), guards (guard), an Index (index), a position (scalar), or as in a Node.

    A gather is a load whose operand is added to its offset, and which has no guards.
    """

    kind: str
    dtype: np.dtype
    operands: tuple["Term", ...]
    value: Any


class Store(NamedTuple):
    access: Access
    value: Term
    when: Term
    combine: str | None = None  # The operation that joins the values of all trips.


class Terms:
    """Interns terms, so that equal ones are one object. That eliminates common subexpressions."""

    def __init__(self) -> None:
        self._made: dict[tuple, Term] = {}
        self.true, self.false = self.constant(True, BOOL), self.constant(False, BOOL)

    def make(self, kind: str, dtype: np.dtype, value: Any, *operands: Term) -> Term:
        key = (kind, dtype, value.tobytes() if kind == "constant" else value, operands)
        if (term := self._made.get(key)) is None:
            term = self._made[key] = Term(kind, dtype, operands, value)
        return term

    def constant(self, value: Any, dtype: np.dtype) -> Term:
        return self.make("constant", dtype, dtype.type(value))

    def guard(self, guards: tuple[Guard, ...] | None) -> Term:
        return self.false if guards is None else self.make("guard", BOOL, guards) if guards else self.true

    def where(self, condition: Term, chosen: Term, otherwise: Term) -> Term:
        if condition is self.false or chosen is otherwise:
            return otherwise
        if condition is self.true:
            return chosen
        if chosen is self.true and otherwise is self.false:
            return condition
        if condition.kind == chosen.kind == "guard" and otherwise is self.false:
            return self.guard(tuple(dict.fromkeys(condition.value + chosen.value)))
        # Repeated `+=` on one slice asks the same question each time.
        if otherwise.kind == "apply" and otherwise.value == "where" and otherwise.operands[0] is condition:
            otherwise = otherwise.operands[2]
        return self.make("apply", chosen.dtype, "where", condition, chosen, otherwise)

    def apply(self, name: str, dtype: np.dtype, operands: Sequence[Term]) -> Term:
        if name == "where":
            return self.where(*operands)
        if name == "divide" and operands[1].kind == "constant":
            fraction, exponent = math.frexp(divisor := float(operands[1].value))
            if abs(fraction) == 0.5 and abs(exponent) < 14:  # Its reciprocal is exact in every type.
                name, operands = "multiply", (operands[0], self.constant(1 / divisor, dtype))
        return self.make("apply", dtype, name, *operands)


def in_order(roots: Iterable[Term]) -> list[Term]:
    """Return the terms that the roots depend on, operands first."""
    ordered: dict[Term, None] = {}
    pending = [(root, False) for root in reversed(list(roots))]
    while pending:
        term, expanded = pending.pop()
        if expanded:
            ordered[term] = None
        elif term not in ordered:
            pending += [(term, True), *((operand, False) for operand in reversed(term.operands))]
    return list(ordered)


@dataclass(frozen=True, eq=False)
class Kernel:
    """Stores, done at every point of a box. No point reads what another writes, so any order will do."""

    box: Box  # With a fold, the last variable is its trip counter: a loop inside each point.
    stores: tuple[Store, ...]

    @property
    def folds(self) -> bool:
        return any(store.combine for store in self.stores)

    @property
    def loops(self) -> Box:
        return self.box[:-1] if self.folds else self.box

    @cached_property
    def terms(self) -> list[Term]:
        return in_order(term for store in self.stores for term in (store.value, store.when))

    @cached_property
    def loads(self) -> list[Term]:
        return [term for term in self.terms if term.kind == "load"]

    @cached_property
    def reads(self) -> list[Term]:
        return [term for term in self.terms if term.kind in ("load", "gather")]

    @cached_property
    def buffers(self) -> list[int]:
        accesses = [*(store.access for store in self.stores), *(term.value for term in self.reads)]
        return list(dict.fromkeys(access.buffer for access in accesses))

    @cached_property
    def scalars(self) -> dict[int, np.dtype]:
        return {term.value: term.dtype for term in self.terms if term.kind == "scalar"}

    @cached_property
    def cost(self) -> int:
        """The cost of one point, in additions."""
        costs = {"load": 2, "gather": 8, "guard": 2, "index": 1}
        per_term = (ops.cost(t.value) if t.kind == "apply" else costs.get(t.kind, 0) for t in self.terms)
        return sum(per_term) + 2 * len(self.stores) + sum(len(term.value.guards) for term in self.loads)

    def guards(self) -> Iterator[Guard]:
        for term in self.terms:
            yield from (
                term.value if term.kind == "guard" else term.value.guards if term.kind == "load" else ()
            )

    def indices(self) -> Iterator[Index]:
        yield from (store.access.offset for store in self.stores)
        yield from (term.value.offset for term in self.loads)
        yield from (term.value for term in self.terms if term.kind == "index")
        yield from (guard.position for guard in self.guards())

    def with_leaves(self, leaf: Callable[..., Term], terms: Terms) -> tuple[Store, ...]:
        """Return its stores, with each load, gather, guard and index replaced by `leaf(term, *operands)`."""
        new: dict[Term, Term] = {}
        for term in self.terms:
            if term.kind == "apply":
                new[term] = terms.apply(term.value, term.dtype, [new[operand] for operand in term.operands])
            else:
                same = term.kind in ("constant", "scalar")
                operands = map(new.__getitem__, term.operands)
                new[term] = terms.make(term.kind, term.dtype, term.value) if same else leaf(term, *operands)
        stores = (store._replace(value=new[store.value], when=new[store.when]) for store in self.stores)
        return tuple(store for store in stores if store.when is not terms.false)

    def over(
        self, box: Box, variables: Sequence[Index] | None = None, terms: Terms | None = None
    ) -> "Kernel":
        """Move the kernel to a new box, with `variables` for the old ones, and simplify its guards there."""
        pool, known = terms or Terms(), dict[Index, Index]()
        given = [indices.variable(number) for number in range(len(box))] if variables is None else variables

        def moved(index: Index) -> Index:
            if index not in known:
                known[index] = index.substituted(given, box)
            return known[index]

        def simplified(guards: tuple[Guard, ...]) -> tuple[Guard, ...] | None:
            return indices.guards(((moved(index), low, high) for index, low, high in guards), box)

        def leaf(term: Term, *operands: Term) -> Term:
            if term.kind == "gather":
                return pool.make("gather", term.dtype, term.value, *operands)
            if term.kind == "guard":
                return pool.guard(simplified(term.value))
            if term.kind == "index":
                return pool.make("index", term.dtype, moved(term.value))
            if (guards := simplified(term.value.guards)) is None:
                return pool.constant(0, term.dtype)
            return pool.make("load", term.dtype, Access(term.value.buffer, moved(term.value.offset), guards))

        stores = self.with_leaves(leaf, pool)
        accesses = (Access(store.access.buffer, moved(store.access.offset)) for store in stores)
        return Kernel(box, tuple(s._replace(access=a) for s, a in zip(stores, accesses, strict=True)))
