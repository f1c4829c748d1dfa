"""Rewrites bytecode so that each instruction that could touch an array calls a hook of the current run.

A hook is called as `site << (operands)`. That needs none of the calling conventions, which change with each
version of Python. For the same reason `NO_SELF` stands wherever the interpreter would push a null.
"""

import contextvars
import functools
import itertools
import operator
import os
import sys
import weakref
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import numpy as np
from bytecode import BinaryOp, Bytecode, Instr, Label
from bytecode.instr import InstrLocation, TryBegin

from bitforbit.fuse.lazy import blocks

running: contextvars.ContextVar[Any] = contextvars.ContextVar("run")
NO_SELF = object()

_REWRITTEN: weakref.WeakValueDictionary[int, CodeType] = weakref.WeakValueDictionary()
_OPERATORS = {
    "ADD": "add", "AND": "and", "FLOOR_DIVIDE": "floordiv", "LSHIFT": "lshift", "MATRIX_MULTIPLY": "matmul",
    "MULTIPLY": "mul", "REMAINDER": "mod", "OR": "or", "POWER": "pow", "RSHIFT": "rshift", "SUBTRACT": "sub",
    "TRUE_DIVIDE": "truediv", "XOR": "xor",
}  # fmt: skip
_UNARY = {"UNARY_NEGATIVE": operator.neg, "UNARY_POSITIVE": operator.pos, "UNARY_INVERT": operator.invert}
# A hook takes the place of these. It gets so many operands, and gives so many results.
_REPLACED = {
    "BINARY_SUBSCR": ("get_item", 2, 1),
    "STORE_SUBSCR": ("set_item", 3, 0),
    "DELETE_SUBSCR": ("delete_item", 2, 0),
    "LOAD_ATTR": ("attribute", 1, 1),
    "STORE_ATTR": ("set_attribute", 2, 0),
    "STORE_GLOBAL": ("set_global", 1, 0),
    "IS_OP": ("identical", 2, 1),
    "CONTAINS_OP": ("contains", 2, 1),
    "IMPORT_NAME": ("import_module", 2, 1),
}
# Before these, a hook replaces the operand on top of the stack.
_PREPARED = {
    name: hook
    for hook, names in {
        "iterable": "GET_ITER GET_YIELD_FROM_ITER UNPACK_SEQUENCE UNPACK_EX LIST_EXTEND",
        "truth": "UNARY_NOT TO_BOOL",
        "mapping": "DICT_MERGE DICT_UPDATE",
        "manager": "BEFORE_WITH LOAD_SPECIAL",
        "exposed": "FORMAT_SIMPLE CONVERT_VALUE MATCH_SEQUENCE MATCH_MAPPING SET_UPDATE",
    }.items()
    for name in names.split()
}
# Instructions that start with these run no code of an operand's, and change nothing outside the frame.
_HARMLESS = (
    "NOP", "NOT_TAKEN", "RESUME", "POP_TOP", "POP_ITER", "COPY", "SWAP", "LOAD_CONST", "LOAD_SMALL_INT",
    "LOAD_FAST", "STORE_FAST", "DELETE_FAST", "LOAD_CLOSURE", "LOAD_DEREF", "STORE_DEREF", "MAKE_CELL",
    "MAKE_FUNCTION", "SET_FUNCTION_ATTRIBUTE", "RETURN_", "YIELD_VALUE", "SEND", "END_", "FOR_ITER",
    "JUMP_FORWARD", "JUMP_BACKWARD", "POP_JUMP", "BUILD_TUPLE", "BUILD_LIST", "BUILD_SLICE", "BUILD_STRING",
    "BUILD_CONST_KEY_MAP", "LIST_APPEND", "LIST_TO_TUPLE", "LOAD_ASSERTION_ERROR", "LOAD_COMMON_CONSTANT",
    "POP_EXCEPT", "RERAISE", "RAISE_VARARGS", "CHECK_EXC_MATCH", "WITH_EXCEPT_START", "CLEANUP_THROW",
    "CALL_INTRINSIC",
)  # fmt: skip
_EXTRA_STACK = 4
_FLOATING_POINT_ERRORS = [(False, "FloatingPointError"), (False, "RuntimeWarning")]  # As they are loaded.
NUMPY_FOLDER = f"{Path(np.__file__).parent}{os.sep}"


class Site:
    """One hook in the code."""

    __slots__ = ("argument", "file", "hook", "is_users", "line", "number")

    def __init__(self, hook: str, argument: Any, file: str, number: int) -> None:
        self.hook, self.argument, self.file, self.number = hook, argument, file, number
        self.line, self.is_users = f"{Path(file).name}:{number}", not file.startswith(NUMPY_FOLDER)

    def __lshift__(self, operands: tuple) -> Any:
        run = running.get(OUTSIDE[0])
        if self.is_users:
            run.site = self
        return getattr(run, self.hook)(self.argument, *operands)


OUTSIDE: list[Any] = []  # The run that answers when no fused function is running. `real_run` provides it.


def is_rewritten(code: CodeType) -> bool:
    return id(code) in _REWRITTEN


def hooked(function: FunctionType, watch_globals: bool, closure: tuple | None) -> FunctionType:
    """Return a copy of the function with hooks. Nested functions get theirs when they are called."""
    code = function.__code__
    code = _rewritten(code, code.co_filename, watch_globals)  # Codes from different files can be equal.
    copy = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__, copy.__qualname__ = function.__kwdefaults__, function.__qualname__
    return copy


@functools.lru_cache(4096)
def _rewritten(code: CodeType, file: str, watch_globals: bool) -> CodeType:
    program = Bytecode.from_code(code, conserve_exception_block_stackdepth=True)
    _drop_far_columns(program)
    rewriter, items = _Rewriter(code, watch_globals), list[Any]()
    handlers = list(_floating_point_handlers(program))
    for item in program if watch_globals or file.startswith(NUMPY_FOLDER) else blocks.grouped(program, code):
        if isinstance(item, TryBegin) and item.target in handlers:
            items += rewriter.unreported()
        items += rewriter.expand(item)
    program[:] = items
    variables = (
        code.co_nlocals + len(code.co_cellvars) + len(code.co_freevars)
    )  # A block's hook may take all.
    made = program.to_code(
        stacksize=code.co_stacksize + _EXTRA_STACK + variables, compute_exception_stack_depths=False
    )
    _REWRITTEN[id(made)] = made
    return made


def _drop_far_columns(program: Bytecode) -> None:
    """`bytecode` packs columns from 128 on wrongly. Lines then shift, and a debugger overruns its memory."""
    for item in program:
        if isinstance(item, Instr) and (at := item.location) and (at.end_col_offset or 0) >= 128:
            item.location = InstrLocation(at.lineno, at.lineno, None, None)


def _floating_point_handlers(program: Bytecode) -> Iterator[Any]:
    """Yield the labels of the handlers that name an error which only NumPy's own arithmetic raises."""
    label, is_named = None, False
    for before, item in itertools.pairwise(each for each in program if isinstance(each, Instr | Label)):
        name, argument = (item.name, item.arg) if isinstance(item, Instr) else ("", None)
        label = before if name == "PUSH_EXC_INFO" else label
        if name == "CHECK_EXC_MATCH" and is_named:
            yield label
        is_named = name in ("LOAD_GLOBAL", "BUILD_TUPLE") and (is_named or argument in _FLOATING_POINT_ERRORS)


class _Rewriter:
    def __init__(self, code: CodeType, watch_globals: bool) -> None:
        self._code, self._watch_globals = code, watch_globals
        self._keywords: tuple[str, ...] = ()

    def expand(self, item: Any) -> list[Any]:
        if isinstance(item, blocks.Block):
            return list(self._block(item))
        if not isinstance(item, Instr):
            return [item]
        self._location = item.location
        return list(self._calls(item)) or list(self._operations(item))

    def _block(self, block: blocks.Block) -> Iterator[Any]:
        """A hook gives the block's outputs, or else None, and then its statements run."""
        self._location, statements, end = block.instructions[0].location, Label(), Label()
        if block.is_heavy:
            yield from itertools.starmap(self._make, block.operands())
            yield from self._hook("block", len(block.inputs) + len(block.cells), block)
            jump = "POP_JUMP_FORWARD_IF_NONE" if sys.version_info < (3, 12) else "POP_JUMP_IF_NONE"
            yield from (self._make("COPY", 1), self._make(jump, statements))
            yield self._make("UNPACK_SEQUENCE", len(block.outputs))
            yield from (self._make("STORE_FAST", name) for name in block.outputs)
            yield from (self._make("JUMP_FORWARD", end), statements, self._make("POP_TOP"))
        for part in block.halves or block.instructions:
            yield from self.expand(part)
        yield from [end] * block.is_heavy

    def unreported(self) -> Iterator[Instr]:
        return self._hook("unreported", 0, results=0)

    def _make(self, name: str, *argument: Any) -> Instr:
        return Instr(name, *argument, location=self._location)

    def _hook(self, name: str, operands: int, argument: Any = None, results: int = 1) -> Iterator[Instr]:
        number = (self._location and self._location.lineno) or self._code.co_firstlineno
        yield self._make("BUILD_TUPLE", operands)
        yield self._make("LOAD_CONST", Site(name, argument, self._code.co_filename, number))
        yield self._make("SWAP", 2)
        yield self._make("BINARY_OP", BinaryOp.LSHIFT)
        if not results:
            yield self._make("POP_TOP")

    def _beneath(self, name: str, depth: int) -> Iterator[Instr]:
        """Replace an operand that is not on top."""
        yield from (self._make("SWAP", depth), *self._hook(name, 1), self._make("SWAP", depth))

    def _calls(self, instruction: Instr) -> Iterator[Instr]:
        """Calls, and whatever prepares one."""
        name, no_self = instruction.name, self._make("LOAD_CONST", NO_SELF)
        argument: Any = instruction.arg
        if name == "PUSH_NULL":
            yield no_self
        elif name == "LOAD_GLOBAL":
            null_first = sys.version_info < (3, 13)
            yield from [no_self] * (argument[0] and null_first)
            yield self._make(name, (False, argument[1]))
            yield from self._hook("get_global", 1, argument[1]) if self._watch_globals else ()
            yield from [no_self] * (argument[0] and not null_first)
        elif name == "LOAD_METHOD" or (name == "LOAD_ATTR" and type(argument) is tuple):
            called, attribute = argument if type(argument) is tuple else (True, argument)
            yield from self._hook("method" if called else "attribute", 1, attribute)
            yield from [no_self] * called
        elif name == "LOAD_SUPER_ATTR":
            yield from self._hook("inherited", 3, argument[2])
            yield from [no_self] * argument[0]
        elif name in ("KW_NAMES", "PRECALL"):
            self._keywords = argument if name == "KW_NAMES" else self._keywords
            yield self._make("NOP")
        elif name == "CALL":
            yield from self._hook("call", argument + 2, self._keywords)
            self._keywords = ()
        elif name == "CALL_KW":
            yield from self._hook("call", argument + 3, None)
        elif name == "CALL_FUNCTION_EX":
            yield from self._hook("call_unpacked", 4 if sys.version_info >= (3, 14) else 3 + (argument & 1))

    def _operations(self, instruction: Instr) -> Iterator[Any]:
        name = instruction.name
        argument: Any = instruction.arg
        if name == "BINARY_OP" and (kind := BinaryOp(argument).name) == "SUBSCR":
            name = "BINARY_SUBSCR"
        elif name == "CALL_INTRINSIC_1" and argument.name == "INTRINSIC_UNARY_POSITIVE":
            name = "UNARY_POSITIVE"

        if name == "BINARY_OP":
            short = "i" * kind.startswith("INPLACE_") + _OPERATORS[kind.removeprefix("INPLACE_")]
            yield from self._hook("binary", 2, getattr(operator, f"__{short}__"))
        elif name == "COMPARE_OP":
            yield from self._hook("binary", 2, getattr(operator, argument.name[:2].lower()))
            yield from self._hook("truth", 1) if argument.name.endswith("CAST") else ()
        elif name in _UNARY:
            yield from self._hook("unary", 1, _UNARY[name])
        elif name in _REPLACED:
            hook, operands, results = _REPLACED[name]
            yield from self._hook(hook, operands, argument, results)
        elif name in ("BINARY_SLICE", "STORE_SLICE"):
            hook, operands, results = _REPLACED[name.replace("SLICE", "SUBSCR")]
            yield from (self._make("BUILD_SLICE", 2), *self._hook(hook, operands, None, results))
        elif name in _PREPARED:
            yield from (*self._hook(_PREPARED[name], 1, argument), instruction)
        elif name.startswith("POP_JUMP") and name.endswith(("TRUE", "FALSE")):
            yield from (*self._hook("truth", 1), instruction)
        elif name.endswith("_OR_POP"):
            jump = f"POP_JUMP_FORWARD_IF_{name.split('_')[2]}"
            yield from (self._make("COPY", 1), *self._hook("truth", 1), self._make(jump, argument))
            yield self._make("POP_TOP")
        elif name in ("FORMAT_VALUE", "FORMAT_WITH_SPEC"):
            with_spec = name == "FORMAT_WITH_SPEC" or argument & 4
            yield from (
                *(self._beneath("exposed", 2) if with_spec else self._hook("exposed", 1)),
                instruction,
            )
        elif name == "MATCH_CLASS":
            yield from (*self._beneath("exposed", 3), *self._hook("barrier", 0, results=0), instruction)
        elif name == "IMPORT_FROM":
            yield from (self._make("COPY", 1), *self._hook("import_from", 1, argument), instruction)
            yield from (self._make("SWAP", 2), self._make("POP_TOP"))
        elif name == "MAP_ADD":
            yield from (*self._beneath("exposed", 2), instruction)
        elif name == "BUILD_MAP":
            yield from (instruction, *self._hook("mapping", 1))
        elif name in ("PUSH_EXC_INFO", "BUILD_SET", "SET_ADD"):
            yield from (instruction, *self._hook("unguarded", 0, results=0))
        elif name.startswith(_HARMLESS):
            yield instruction
        else:
            yield from (*self._hook("barrier", 0, results=0), instruction)
