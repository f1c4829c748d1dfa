"""Records operations on lazy arrays. A subclass decides when they are computed."""

import functools
import operator
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from bitforbit.core.arrays import NUMPY, Layout, Library
from bitforbit.core.errors import Error
from bitforbit.fuse.ir import ops
from bitforbit.fuse.ir.views import View
from bitforbit.fuse.lazy import templates
from bitforbit.fuse.lazy.array import Expression, Lazy, Memory, Place, method_named
from bitforbit.fuse.lazy.templates import ForeignError, Form, Number, Operand, Result, Template, Unevaluated
from bitforbit.fuse.tracer.array import Traced
from bitforbit.fuse.tracer.context import bare
from bitforbit.fuse.tracer.guard_code import MISS
from bitforbit.fuse.tracer.numpy_api.operands import as_array
from bitforbit.fuse.tracer.scalar import Scalar, is_number, plain

_MAX_TEMPLATES = 20_000
_MAX_VARIANTS = 8  # Of one call, for different numbers.
_MAX_TABLE_BYTES = 1 << 14  # Of a template that is kept.
_STATIC = (
    type(None),
    type(...),
    str,
    range,
    type,
    np.dtype,
    np.ufunc,
    int,
    float,
    complex,
    np.number,
    np.bool_,
)

_templates: dict[tuple, list[Template | None]] = {}


class Entry(NamedTuple):
    form: Form
    operands: list[Place]
    scalars: Any
    made: list[Memory]
    line: str


class Tape:
    def __init__(self) -> None:
        self.line: Callable[[], str] = str  # The user's line that is running.
        self._expressions: weakref.WeakValueDictionary[int, Lazy] = weakref.WeakValueDictionary()
        self._definitions: dict[Memory, Entry] = {}  # Of what was made since the last write.

    # What a subclass provides.
    def append(self, entry: Entry) -> None:
        raise NotImplementedError

    def check(self, entry: Entry, errors: list[Exception]) -> None:
        """Append an entry, and see to it that the bools which it makes last are true."""
        raise NotImplementedError

    def lift(self, value: Any) -> Lazy | None:
        """The lazy array that stands for a real one. None for anything else."""
        raise NotImplementedError

    def table(self, array: np.ndarray) -> Place:
        raise NotImplementedError

    def values(self, lazy: Lazy) -> np.ndarray:
        """An array's values on the host."""
        raise NotImplementedError

    def compacted(self, selection: Expression) -> Lazy:
        """Compute `x[mask]`."""
        raise NotImplementedError

    def may_alias(self, first: Memory, second: Memory) -> bool:
        raise NotImplementedError

    def distance(self, first: Memory, second: Memory) -> int:
        """The bytes from one's start to the other's, where they may alias."""
        raise NotImplementedError

    def is_numpys(self) -> bool:
        """Whether it has met only NumPy's arrays, as far as it can tell."""
        return True

    def scalars(self, template: Template, numbers: list[Any]) -> Any:
        """The template's scalars for a call's numbers, or MISS."""
        return template.convert(*numbers) if template.convert else numbers

    def array(self, value: Any) -> Lazy | None:
        """The lazy array of this tape that a value stands for, if it is an array."""
        if type(value) is not Lazy:
            return self.lift(value)
        if value.tape is self and (value.made is None or value.is_scalar):
            return value
        real = value.made if value.tape is self else value.real()
        return self.known(real) if isinstance(real, np.generic) else self.lift(real)

    def known(self, number: Any) -> Lazy:
        """A scalar that came from data. It stays lazy, so that its functions have the fuser's bits."""
        lazy = Lazy(self, None, None, True, True)
        lazy.made = number
        return lazy

    def placed(self, lazy: Lazy) -> Lazy:
        """Give a place to an expression or a known scalar."""
        if lazy.place is None:
            expression, lazy.expression = lazy.expression, None
            self._expressions.pop(id(lazy), None)
            made = self._evaluated(expression) if expression else self.record(_scalar, (lazy.made,), {}, True)
            lazy.place, lazy.holders, lazy.is_scalar = made.place, made.holders, made.is_scalar
            lazy.place.memory.constant = False
        return lazy

    def _evaluated(self, value: Any) -> Any:
        if type(value) is not Expression:
            return tuple(map(self._evaluated, value)) if type(value) is tuple else value
        if value.function is operator.getitem and type(value.args[0]) is not Expression:
            return self.compacted(value)
        kwargs = {key: self._evaluated(item) for key, item in value.kwargs.items()}
        return self.placed(self.record(value.function, self._evaluated(value.args), kwargs, True))

    def place_expressions(self) -> None:
        for lazy in list(self._expressions.values()) if self._expressions else ():
            self.placed(lazy)

    def view(self, lazy: Lazy, key: tuple) -> Lazy:
        """Index with integers, None, `...` and slices, each given as (start, stop, step)."""
        memory, layout, offset, steps = lazy.place
        layout, further, view = _basic_view(layout, key)
        place = Place(memory, layout, offset + further, steps + view)
        return Lazy(self, place, lazy.holders, lazy.writable and not lazy.is_scalar, False)

    def record(self, function: Any, args: tuple, kwargs: dict, vary_integers: bool) -> Any:
        """Put a call on the tape, and return its lazy result.

        Floats reach kernels at run time, and so do integers with `vary_integers`. Otherwise each integer has
        its own template.
        """
        call = _Call(self, vary_integers)
        key = function, call.arguments(function, args), call.key(kwargs) if kwargs else None
        for template in _templates.get(key, ()):
            if template is None or (scalars := self.scalars(template, call.numbers)) is not MISS:
                break
        else:
            template = self._traced(key, call)
            scalars = template and self.scalars(template, call.numbers)
        if template is None:
            for lazy in call.expressions:
                self.placed(lazy)
            return self.record(function, args, kwargs, vary_integers)
        if type(template.result) is Unevaluated:
            return self._deferred(function, args, kwargs, template.result.argument)
        return self._entered(template, call, scalars)

    def _traced(self, key: tuple, call: "_Call") -> Template | None:
        """Make and keep a call's template. None means that its expressions must be computed first."""
        try:
            stand_ins = _stand_ins((Expression, *key))
            template = templates.trace(stand_ins, call.operands, [*map(plain, call.numbers)], self.values)
        except (Error, ForeignError, TypeError, ValueError, AttributeError):
            if not call.expressions:
                raise
            template = None
        if template is None or (
            template.reusable and sum(t.nbytes for t in template.tables) <= _MAX_TABLE_BYTES
        ):
            if len(_templates) >= _MAX_TEMPLATES:
                _templates.clear()
            _templates[key] = [*_templates.get(key, [])[1 - _MAX_VARIANTS :], template]
        return template

    def _entered(self, template: Template, call: "_Call", scalars: Any) -> Any:
        form, line, operands = template.form, self.line(), [lazy.place for lazy in call.operands]
        library, constant = NUMPY, True
        for place in operands:
            constant = constant and place.memory.constant
            library = library if place.memory.library is NUMPY else place.memory.library
        operands += map(self.table, template.tables)
        made = [Memory(layout, library, constant) for layout in template.made]
        wholes = [Lazy.whole(self, memory) for memory in made]
        if template.errors:
            flags = [Memory(Layout.dense(ops.BOOL, ()), library) for _ in template.errors]
            checked = flags if template.check else made + flags
            self.check(Entry(template.check or form, operands, scalars, checked, line), template.errors)
        if form.writes or (made and not template.errors):
            entry = Entry(form, operands, scalars, made, line)
            for number, _ in form.writes:
                self._before_write(operands[number].memory, constant)
            if len(made) == 1 and not form.writes:
                self._definitions[made[0]] = entry
            self.append(entry)
        return _filled(template.result, wholes, call, scalars)

    def _before_write(self, memory: Memory, constant: bool) -> None:
        def preserved(value: Any) -> Any:
            if type(value) is Lazy and not value.is_scalar and self.may_alias(value.place.memory, memory):
                if id(value) not in copies:
                    copies[id(value)] = self.record(method_named("copy"), (value,), {}, False)
                return copies[id(value)]
            return _mapped(preserved, value)

        copies: dict[int, Lazy] = {}
        for lazy in list(self._expressions.values()) if self._expressions else ():
            lazy.expression = preserved(lazy.expression)
        memory.constant = memory.constant and constant
        self._definitions.clear()

    def _deferred(self, function: Any, args: tuple, kwargs: dict, changed: int | None) -> Lazy:
        def captured(value: Any) -> Any:
            lazy = self.array(value)
            return _mapped(captured, value) if lazy is None else lazy.expression or lazy

        lazy = Lazy(self, None, None, True, False) if changed is None else args[changed]
        lazy.expression = Expression(function, captured(args), captured(kwargs))
        self._expressions[id(lazy)] = lazy
        return lazy

    def equal(self, first: Place, second: Place, depth: int = 8) -> bool:
        """Test for the same values, since `x[x < 0] = -x[x < 0]` computes its mask twice."""
        if first[1:3] != second[1:3] or first.memory is second.memory:
            return first[:3] == second[:3]
        a, b = self._definitions.get(first.memory), self._definitions.get(second.memory)
        if not (a and b and depth) or a.form is not b.form or first.memory.layout != second.memory.layout:
            return False
        names = [[getattr(number, "name", None) or repr(number) for number in e.scalars] for e in (a, b)]
        pairs = zip(a.operands, b.operands, strict=True)
        return names[0] == names[1] and all(self.equal(*pair, depth - 1) for pair in pairs)


class _Call:
    """Takes a call's arguments apart into arrays, numbers, and a key that holds everything else."""

    __slots__ = ("expressions", "given", "masks", "numbers", "operands", "tape", "vary_integers")

    def __init__(self, tape: Tape, vary_integers: bool) -> None:
        self.tape, self.vary_integers = tape, vary_integers
        self.operands: list[Lazy] = []
        self.given: list[Any] = []  # The operands as they came.
        self.masks: list[int] = []  # The operands that are.
        self.numbers: list[Any] = []
        self.expressions: list[Lazy] = []

    def arguments(self, function: Any, args: tuple) -> tuple:
        if function is not operator.getitem and function is not operator.setitem:
            return tuple, *map(self.key, args)
        array, items = self.key(args[0]), args[1] if type(args[1]) is tuple else (args[1],)
        vary_integers, self.vary_integers = self.vary_integers, False
        index = tuple, *(self.key(item, True) for item in items)
        self.vary_integers = vary_integers
        return tuple, array, index, *map(self.key, args[2:])

    def key(self, value: Any, is_index: bool = False) -> tuple:
        kind = type(value)
        if kind is Lazy and value.tape is self.tape and value.made is None:
            return self._operand(value, value, is_index)
        if kind is tuple or kind is list:
            return kind, *map(self._item, value)
        if is_number(value):
            number = plain(value)
            is_integer = isinstance(number, int | np.integer)
            if isinstance(number, bool | np.bool_) or (is_integer and not self.vary_integers):
                return _fixed(value)
            self.numbers.append(value)
            return Number, len(self.numbers) - 1, type(number)
        if (lazy := self.tape.array(value)) is not None:
            return self._operand(lazy, value, is_index)
        if kind is dict:
            return dict, *((name, self.key(item)) for name, item in value.items())
        if kind is slice:
            return slice, *map(self._bound, (value.start, value.stop, value.step))
        if kind is Expression:
            return (
                Expression,
                value.function,
                self.arguments(value.function, value.args),
                self.key(value.kwargs),
            )
        if isinstance(value, _STATIC) or kind.__module__ == "numpy.lib._index_tricks_impl":
            return _fixed(value)
        raise ForeignError

    def _item(self, value: Any) -> tuple:
        """A list of numbers becomes a table, with the type that NumPy gives it as a whole."""
        varies = type(value) is Scalar and not isinstance(value.value, int | np.integer)
        return _fixed(value) if is_number(value) and not varies else self.key(value)

    def _bound(self, value: Any) -> tuple:
        if type(value) is Lazy:
            value = self.tape.values(self.tape.placed(value))[()]
        return _fixed(value) if isinstance(value, _STATIC) else self.key(value)

    def _operand(self, lazy: Lazy, given: Any, is_index: bool) -> tuple:
        if lazy.expression is not None:
            self.expressions.append(lazy)
            return self.key(lazy.expression)
        place = lazy.place or self.tape.placed(lazy).place
        number = len(self.operands)
        if is_index and place.layout.dtype.kind == "b":  # Selections go together only under one operand.
            number = next((i for i in self.masks if self.tape.equal(self.operands[i].place, place)), number)
            self.masks.append(number)
        if number == len(self.operands):
            self.operands.append(lazy)
            self.given.append(given)
        return Operand, number, place.layout, lazy.writable, lazy.is_scalar, place.memory.constant


def _fixed(value: Any) -> tuple:
    value = value.specialize() if type(value) is Scalar else value
    value = bare(value) if isinstance(value, np.dtype) else value
    is_float = isinstance(value, float | complex | np.inexact)
    return object, value, type(value), is_float and repr(value)  # -0.0 equals 0.0.


def _stand_ins(key: tuple) -> Any:
    """Rebuild a call from its key."""
    kind, *rest = key
    if kind in (Operand, Number):
        return kind(*rest)
    if kind is Expression:
        return Expression(rest[0], _stand_ins(rest[1]), _stand_ins(rest[2]) if rest[2] else {})
    if kind is dict:
        return {name: _stand_ins(item) for name, item in rest}
    if kind is slice:
        return slice(*map(_stand_ins, rest))
    return kind(map(_stand_ins, rest)) if kind in (list, tuple) else rest[0]


def _filled(result: Any, made: list[Lazy], call: _Call, scalars: Any) -> Any:
    """Put arrays and numbers in place of a result's stand-ins."""
    kind = type(result)
    if kind is Result:
        base = (made if result.is_new else call.operands)[result.number]
        place = base.place
        if result.steps:
            place = Place(
                place.memory, result.layout, place.offset + result.offset, place.steps + result.steps
            )
        return Lazy(base.tape, place, base.holders, result.writable, result.is_scalar)
    if kind is Operand:
        return call.given[result.number]
    if kind is Number:
        return scalars[result.number]
    if kind is list or isinstance(result, tuple):
        items = [_filled(item, made, call, scalars) for item in result]
        return items if kind is list else tuple.__new__(kind, items)
    return result


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply a function to the parts of an argument."""
    kind = type(value)
    if kind is Expression:
        return Expression(value.function, function(value.args), function(value.kwargs))
    if kind is dict:
        return {key: function(item) for key, item in value.items()}
    return kind(map(function, value)) if kind in (list, tuple) else value


def _scalar(number: Any) -> Traced:
    return Traced.of(as_array(number).node, is_scalar=True)


@functools.lru_cache(1 << 16)
def _basic_view(layout: Layout, key: tuple) -> tuple[Layout, int, tuple[View, ...]]:
    items = tuple(slice(*item) if type(item) is tuple else item for item in key)
    view = Traced(None, layout)[items if ... in key else (*items, ...)]  # type: ignore[arg-type]
    return view.layout, view.offset, view.steps


def library_of(lazy: Lazy) -> Library:
    return lazy.place.memory.library if lazy.place else NUMPY
