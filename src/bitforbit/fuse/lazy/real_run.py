"""Runs the user's function for real: on its own globals, objects and numbers, with all its effects."""

import dis
import functools
import operator
import re
import types
from typing import Any

import numpy as np

from bitforbit.fuse.lazy import replays, rewriting, values
from bitforbit.fuse.lazy.array import Lazy
from bitforbit.fuse.lazy.calls import Calling
from bitforbit.fuse.lazy.compiler import Compiler
from bitforbit.fuse.lazy.escapes import Escapes
from bitforbit.fuse.lazy.rewriting import OUTSIDE, running
from bitforbit.fuse.lazy.run import callers_frame
from bitforbit.fuse.lazy.segments import Segments
from bitforbit.fuse.lazy.values import NUMBERS, is_atom
from bitforbit.fuse.tracer import context

# Given only numbers and text, these reach no array.
_ARRAYLESS = re.compile(r"(time|_?random|numpy\.random)\b")
_REAL = {kind for kind in NUMBERS if not issubclass(kind, complex | np.complexfloating)}
_INTEGERS = {int, *(kind for kind in NUMBERS if issubclass(kind, np.integer))}
# The same on every machine, so NumPy may do them on scalars whose values are known.
_EXACT = {
    getattr(operator, f"__{prefix}{name}__")
    for name in ("add", "sub", "mul", "truediv", "and", "or", "xor", "lshift", "rshift")
    for prefix in ("", "i")
} | {operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne}


class RealRun(Calling):
    tape: Segments

    def __init__(self, compiler: Compiler | None) -> None:
        super().__init__()
        self.tape, self._escapes = Segments(compiler), Escapes()
        self._compiler = compiler
        self.tape.before_cut = self._escapes.drop_unused
        self._changing_cells: dict[int, types.CellType] = {}

    def run(self, function: Any, args: tuple, kwargs: dict, labels: list[str]) -> Any:
        named = [*zip(labels, args, strict=True), *kwargs.items()]
        self.tape.labels = {id(arg): label for label, arg in reversed(named)}
        self.tape.line = lambda: self.site.line if self.site else ""
        token, trace_token = running.set(self), context.active.set(None)
        result = None
        try:
            for _, arg in named:
                self.array(arg)  # New arrays are made where the arguments are.
            result = self.invoke(function, args, kwargs)
            if type(result) is types.GeneratorType:
                self.refuse("The function gives a generator, which would run unfused. Give a list.")
        except RecursionError:
            self.refuse("The function's calls nest too deeply. Use a loop, or raise sys.setrecursionlimit.")
        except Exception:
            if self.error is None:
                raise
        finally:
            try:
                result = self._settled(result, "")
            finally:
                running.reset(token)
                context.active.reset(trace_token)
                self.tape.line = str
        if self.error:
            raise self.error
        return result

    def _settled(self, value: Any, reason: str) -> Any:
        """Compute what is pending, and put real arrays in the value and wherever lazy ones were stored."""
        self.tape.place_expressions()
        self.tape.flush(reason)
        for cell in self._changing_cells.values():
            self._escapes.attribute(cell, "cell_contents")
        value = self._escapes.replace(value)
        self.tape.forget_arrays()
        return value

    def foreign(self, function: Any, args: tuple, kwargs: dict) -> Any:
        is_arrayless = function is print or _ARRAYLESS.match(values.module_of(function))
        if not (is_arrayless and is_atom((args, tuple(kwargs.values())))):
            name = getattr(function, "__name__", type(function).__name__)
            reason = "Python runs an instruction" if name in ("<lambda>", "tuple") else f"{name} is not fused"
            function, args, kwargs = self._settled((function, args, kwargs), reason)
        token = running.set(OUTSIDE[0])
        try:
            return function(*args, **kwargs)
        finally:
            running.reset(token)

    def unfused(self, function: Any, args: tuple, kwargs: dict) -> Any:
        """NumPy may work on constants. Data it may only move, or its bits would reach the result."""
        if not self._holds_data((args, kwargs)):
            made = self.foreign(function, args, kwargs)
            if type(made) is np.ndarray and not any(map(self._is_opaque, args)):
                self.tape.constants[id(made)] = made
            return made
        if function not in (operator.getitem, operator.setitem, np.array, np.asarray):
            name = getattr(function, "__name__", "This function")
            self.refuse(f"{name} cannot be fused with these arguments. Call it through fuse.outside.")
        return self.foreign(function, args, kwargs)

    def failed(self, error: Exception, function: Any, args: tuple, kwargs: dict) -> None:
        """Let NumPy raise its own. If it has none, ours would send the function down a wrong branch."""
        if self.tape.is_numpys() and not isinstance(error, MemoryError):
            try:
                self.foreign(function, args, kwargs)
            except Exception as own:
                raise own from None
            self.refuse(f"This cannot be fused ({error}). Do it in fuse.outside.")

    def _is_opaque(self, value: Any) -> bool:
        return not (is_atom(value) or callable(value) or self.array(value) is not None)

    def entered(self, function: types.FunctionType) -> types.FunctionType:
        code, closure = function.__code__, function.__closure__
        for position in rebinds(code) if closure else ():
            self._changing_cells[id(closure[position])] = closure[position]  # type: ignore[index]
        return rewriting.hooked(function, False, closure)

    def block(self, block: Any, *operands: Any) -> tuple | None:
        if self._compiler is None or self.error:
            return None
        return replays.replayed(block, operands, self.tape, self._compiler)

    def set_global(self, name: str, value: Any) -> None:
        self.stored(scope := callers_frame().f_globals, name, value)
        scope[name] = value

    def stored(self, holder: Any, key: Any, value: Any) -> None:
        if type(value) not in NUMBERS:
            self._escapes.item(holder, key)

    def write(self, owner: Any, name: str, value: Any) -> None:
        setter = type.__setattr__ if isinstance(owner, type) else object.__setattr__
        if hasattr(type(owner), "__del__"):  # A note of it would put off its end.
            self.foreign(setter, (owner, name, value), {})
            return
        setter(owner, name, value)
        if type(value) not in NUMBERS:
            self._escapes.attribute(owner, name)

    # Code that branches on single elements would launch a kernel for each. These do without.
    def get_item(self, _: Any, owner: Any, key: Any) -> Any:
        if (real := self._at_hand(owner, key, False)) is not None:
            return self.tape.known(real[_known(key)])
        return super().get_item(None, owner, key)

    def set_item(self, _: Any, value: Any, owner: Any, key: Any) -> None:
        number = _known(value)
        real = self._at_hand(owner, key, True) if type(number) in _REAL else None
        # Casts that may overflow are left to the kernels, which saturate.
        if real is not None and (real.dtype == type(number) or real.dtype.kind == "f" or type(number) is int):
            real[_known(key)] = number
        else:
            super().set_item(None, value, owner, key)

    def arithmetic(self, function: Any, a: Any, b: Any) -> Any:
        first, second = a.made if type(a) is Lazy else a, b.made if type(b) is Lazy else b
        if type(first) in _REAL and type(second) in _REAL and function in _EXACT:
            return self.tape.known(function(first, second))
        return super().arithmetic(function, a, b)

    def _at_hand(self, owner: Any, key: Any, to_write: bool) -> np.ndarray | None:
        """The NumPy array itself, if the key picks one element of it and nothing pending is in the way."""
        items = key if type(key) is tuple else (key,)
        for item in items:
            if type(item.made if type(item) is Lazy else item) not in _INTEGERS:
                return None
        if (lazy := self.array(owner)) is None or lazy.place is None:
            return None
        memory, layout = lazy.place[:2]
        if len(layout.shape) != len(items) or layout.dtype.type not in _REAL or layout.dtype.itemsize == 2:
            return None
        if not (self.tape.is_idle() or (not to_write and self.tape.is_current(memory))):
            return None
        if type(memory.array) is not np.ndarray or (to_write and not lazy.writable):
            return None
        return self.tape.real(lazy) if lazy.made is None else lazy.made


def _known(value: Any) -> Any:
    if type(value) is tuple:
        return tuple([item.made if type(item) is Lazy else item for item in value])
    return value.made if type(value) is Lazy else value


class Outside(Calling):
    """Answers hooks and lazy arrays that are met outside a run, such as in a generator that outlives one."""

    def array(self, value: Any) -> None:
        return None

    def foreign(self, function: Any, args: tuple, kwargs: dict) -> Any:
        function, args, kwargs = Escapes().replace((function, args, kwargs))
        return function(*args, **kwargs)

    def invoke(self, function: Any, args: tuple, kwargs: dict) -> Any:
        if function in (super, globals, locals):
            return super().invoke(function, args, kwargs)
        return self.foreign(function, args, kwargs)

    def operation(self, function: Any, args: tuple, kwargs: dict, vary: bool, real: Any = None) -> Any:
        return self.foreign(real or function, args, kwargs)

    def binary(self, function: Any, a: Any, b: Any) -> Any:
        return self.foreign(function, (a, b), {})

    def unary(self, function: Any, a: Any) -> Any:
        return self.foreign(function, (a,), {})

    def attribute(self, name: str, owner: Any) -> Any:
        return self.foreign(getattr, (owner, name), {})

    def set_attribute(self, name: str, value: Any, owner: Any) -> None:
        self.foreign(setattr, (owner, name, value), {})

    def set_global(self, name: str, value: Any) -> None:
        callers_frame().f_globals[name] = self.exposed(None, value)


OUTSIDE.append(Outside())


@functools.lru_cache(4096)
def rebinds(code: types.CodeType) -> tuple[int, ...]:
    """The positions in a function's closure that it, or a function within it, assigns to."""

    def assigned(code: types.CodeType) -> set[str]:
        own = {
            step.argval
            for step in dis.get_instructions(code)
            if step.opname.endswith(("STORE_DEREF", "DELETE_DEREF"))
        }
        return own.union(*(assigned(inner) for inner in code.co_consts if type(inner) is types.CodeType))

    names = assigned(code)
    return tuple(position for position, name in enumerate(code.co_freevars) if name in names)
