"""What all the answers to hooks share. `operators`, `items`, `attributes` and `calls` each add theirs.

An instruction is done directly if no array's values and no code without hooks can be involved, put on the
tape if it is NumPy's, and otherwise given to `foreign`.
"""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from bitforbit.core.errors import Error
from bitforbit.fuse.ir import source_lines
from bitforbit.fuse.lazy.array import Lazy
from bitforbit.fuse.lazy.rewriting import NUMPY_FOLDER, OUTSIDE, Site, is_rewritten, running
from bitforbit.fuse.lazy.tape import Tape
from bitforbit.fuse.lazy.templates import ForeignError
from bitforbit.fuse.lazy.values import ABSENT, is_users, lookup
from bitforbit.fuse.tracer.numpy_api import dispatch

FROM_LAYOUT: dict[str, Callable[[Any], Any]] = {
    "shape": lambda layout: layout.shape, "dtype": lambda layout: layout.dtype,
    "ndim": lambda layout: len(layout.shape), "size": lambda layout: layout.nbytes // layout.dtype.itemsize,
    "strides": lambda layout: layout.strides, "itemsize": lambda layout: layout.dtype.itemsize,
    "nbytes": lambda layout: layout.nbytes,
}  # fmt: skip


def callers_frame() -> types.FrameType:
    """The frame of the user's code that is running."""
    frame: Any = sys._getframe()
    while not is_rewritten(frame.f_code) and frame.f_back:
        frame = frame.f_back
    return frame


def is_in_numpy() -> bool:
    """Whether the running code is NumPy's own, to which every array must look like one of its own."""
    return callers_frame().f_code.co_filename.startswith(NUMPY_FOLDER)


def current() -> Any:
    return running.get(OUTSIDE[0])


class Run:
    """A hook takes the instruction's own argument, and then its operands in the order of the stack."""

    tape: Tape

    def __init__(self) -> None:
        self.site: Site | None = None
        self.error: Error | None = None

    # What a subclass provides.
    def foreign(self, function: Any, args: tuple, kwargs: dict) -> Any:
        """Leave a call to Python, with real arrays that hold their values."""
        raise NotImplementedError

    def invoke(self, function: Any, args: tuple, kwargs: dict) -> Any:
        raise NotImplementedError

    def stored(self, holder: Any, key: Any, value: Any) -> None:
        """Note that a list, deque or dict is about to change. In a sequence, `key` is the first position."""

    def read(self, owner: Any, name: str) -> Any:
        """An attribute that runs no Python."""
        kind: Any = type(owner)
        if lookup(kind, "__getattr__") is ABSENT:  # A compiled type's own lookup may have no name, as f2py's.
            return getattr(owner, name)
        return kind.__getattribute__(owner, name)

    def write(self, owner: Any, name: str, value: Any) -> None:
        """Set an attribute that runs no Python."""
        raise NotImplementedError

    def member(self, kind: type, name: str, after: type | None = None) -> Any:
        return lookup(kind, name, after)

    def adopted(self, value: Any) -> Any:
        """Something that cannot be replaced in the object that holds it."""
        return value

    def type_of(self, value: Any) -> type:
        return type(value)

    def array(self, value: Any) -> Lazy | None:
        try:
            return self.tape.array(value)
        except Error as error:
            self.refuse(str(error))

    def refuse(self, message: str) -> NoReturn:
        """Raise an `Error`. The call fails even if the function catches it, and so cannot branch wrongly."""
        where = f"\nAt {source_lines.described(self.site.file, self.site.number)}" if self.site else ""
        error = Error(message + where)
        self.error = self.error or error
        raise error from None

    def operation(self, function: Any, args: tuple, kwargs: dict, vary: bool, real: Any = None) -> Any:
        """Put a call on the tape. If it cannot be, Python gets `real`, or else `function`."""
        try:
            return self.tape.record(function, args, kwargs, vary)
        except ForeignError:
            pass
        except Error as error:
            self.refuse(str(error))
        except Exception as error:
            self.failed(error, real or function, args, kwargs)
            raise
        return self.unfused(real or function, args, kwargs)

    def failed(self, error: Exception, function: Any, args: tuple, kwargs: dict) -> None:
        """Tracing a call has raised an exception, which the function might catch."""

    def unfused(self, function: Any, args: tuple, kwargs: dict) -> Any:
        """Leave NumPy's own work to it."""
        return self.foreign(function, args, kwargs)

    def in_numpys_order(self, function: Any, args: tuple, kwargs: dict) -> Any:
        """Leave NumPy a call that reads what it has just written, since its order decides the result."""
        if not self.tape.is_numpys():
            self.refuse("This reads elements while it overwrites them. Read from a copy.")
        return self.foreign(function, args, kwargs)

    def value(self, value: Any) -> Any:
        """A lazy scalar's value. Anything else is given back."""
        if type(value) is not Lazy or not value.is_scalar:
            return value
        if isinstance(value.made, np.generic):
            return value.made
        return value if (lazy := self.array(value)) is None else self.tape.values(lazy)[()]

    def measure(self, name: str, lazy: Lazy) -> Any:
        """An array's shape, dtype or the like."""
        if lazy.place is None and lazy.expression is None:
            return getattr(lazy.made, name)
        return FROM_LAYOUT[name](self.tape.placed(lazy).place.layout)

    def special(self, value: Any, name: str) -> Any:
        """The user's own method of this name, if the value's class has one."""
        return self.member(type(value), name) if is_users(lookup(type(value), name)) else None


@functools.lru_cache(4096)
def numpy_function(function: Any) -> Callable[..., Any]:
    """One of NumPy's functions, as the traced arrays know it."""
    return functools.partial(dispatch.call, function)
