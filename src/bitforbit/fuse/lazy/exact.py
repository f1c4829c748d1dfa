"""Proves from a function's code that NumPy alone would give it the fuser's bits.

Code that branches on single elements gains nothing from kernels, and hooks make it tens of times slower. If
all that it can reach is exact arithmetic, it may run as it is.
"""

import dis
import functools
import re
import types
from typing import Any

import numpy as np

from bitforbit.fuse.lazy.values import NUMBERS, is_users

_INSTRUCTIONS = re.compile(
    "(LOAD|STORE)_(FAST|DEREF).*|(POP_)?JUMP.*|UNARY_.*|RETURN_(VALUE|CONST)|CALL(_KW|_INTRINSIC_1)?|PRECALL|KW_NAMES"
    "|LOAD_(CONST|SMALL_INT|GLOBAL|ATTR|METHOD)|(BINARY|STORE)_(SUBSCR|SLICE)|(BINARY|COMPARE|IS)_OP|TO_BOOL"
    "|BUILD_(TUPLE|LIST|SLICE)|LIST_EXTEND|UNPACK_SEQUENCE|(GET|FOR|POP)_ITER|END_FOR|POP_TOP|PUSH_NULL|COPY|SWAP"
    "|RESUME|NOP|NOT_TAKEN|EXTENDED_ARG|COPY_FREE_VARS"
)
_INEXACT = ("**", "**=", "@", "@=")
_ATTRIBUTES = re.compile(
    r"shape|size|ndim|dtype|copy|append|abs|sqrt|(zeros|ones)(_like)?|inf|pi|u?int\d+|float(32|64)"
)
_BUILTINS = (range, len, min, max, abs, int, float, bool, enumerate, zip, reversed, divmod)


def is_exact(value: Any, seen: set[int]) -> bool:
    """Test a function, or a value that one is given."""
    kind = type(value)
    if kind is np.ndarray:
        return value.dtype.kind in "biuf"
    if kind in NUMBERS:
        return not isinstance(value, complex | np.complexfloating)
    if kind is tuple:
        return all(is_exact(item, seen) for item in value)
    if not is_users(value):
        return (
            value is None or value is np or kind in (str, slice) or any(value is each for each in _BUILTINS)
        )
    if id(value) in seen:
        return True
    seen.add(id(value))
    if (names := _globals(value.__code__)) is None:
        return False
    try:
        reached = [value.__globals__.get(name, value.__builtins__.get(name)) for name in names]
        reached += [cell.cell_contents for cell in value.__closure__ or ()]
    except ValueError:  # A cell is empty.
        return False
    defaults = value.__defaults__, *(value.__kwdefaults__ or {}).values()
    return is_exact((*reached, *defaults, value.__code__.co_consts), seen)


@functools.lru_cache(256)
def _globals(code: types.CodeType) -> tuple[str, ...] | None:
    """The globals that the code reads, or None if it does anything that may be inexact."""
    steps = list(dis.get_instructions(code))
    for step in steps:
        if not _INSTRUCTIONS.fullmatch(step.opname) or (
            step.opname == "BINARY_OP" and step.argrepr in _INEXACT
        ):
            return None
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD") and not _ATTRIBUTES.fullmatch(step.argval):
            return None
    return tuple({step.argval for step in steps if step.opname == "LOAD_GLOBAL"})
