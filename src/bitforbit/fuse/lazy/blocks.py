"""Finds blocks in bytecode: runs of whole statements without a jump, which can stand alone as functions."""

import functools
import itertools
import re
import sys
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any

from bytecode import Bytecode, CompilerFlags, Instr
from bytecode.instr import CellVar, FreeVar, TryBegin, TryEnd

_MIN_WEIGHT = 8
_WEIGHTS = {"BINARY": 1, "COMPARE": 1, "UNARY": 1, "CALL": 3}  # About the operations on arrays in each.
_FIRST = re.compile("LOAD_(FAST|CONST|SMALL_INT|GLOBAL|DEREF)|PUSH_NULL")
_LAST = re.compile("STORE_|POP_TOP")
_ALLOWED = re.compile(
    "(LOAD_(FAST(?!_AND)|CONST|SMALL_INT|GLOBAL|DEREF|ATTR|METHOD)|STORE_(FAST|GLOBAL|DEREF|ATTR|SUBSCR|SLICE)"
    "|BINARY_|UNARY_|COMPARE_OP|BUILD_(TUPLE|LIST|SLICE)|LIST_EXTEND|UNPACK_SEQUENCE|PRECALL|KW_NAMES|PUSH_NULL"
    ").*|CALL|CALL_KW|COPY|SWAP|POP_TOP|NOP"
)

Statement = list[Instr]


class Block:
    """Its function takes the `inputs`, has the `cells` as its closure, and returns the `outputs`.

    Where a block cannot be replayed, perhaps for one statement, its `halves` may be.
    """

    def __init__(self, code: CodeType, statements: Sequence[Statement], parent: "Block | None") -> None:
        self._code, self.parent = code, parent
        self.instructions = [*itertools.chain.from_iterable(statements)]
        self.weight = sum(_WEIGHTS.get(each.name.partition("_")[0], 0) for each in self.instructions)
        inputs, outputs, cells = dict[str, None](), dict[str, None](), dict[str, Any]()
        for instruction in self.instructions:
            argument: Any = instruction.arg
            if isinstance(argument, CellVar | FreeVar):
                cells[argument.name] = argument
            elif "FAST" in instruction.name:  # From Python 3.13, one instruction may do the work of two.
                names = argument if type(argument) is tuple else (argument,)
                for action, name in zip(re.findall("LOAD|STORE", instruction.name), names, strict=True):
                    (outputs if action == "STORE" or name in outputs else inputs)[name] = None
        self.inputs, self.outputs, self.cells = list(inputs), list(outputs), list(cells.values())
        middle = len(statements) // 2 if self.weight > _MIN_WEIGHT else 0
        parts = (statements[:middle], statements[middle:]) if middle else ()
        self.halves = [Block(code, part, self) for part in parts]

    @property
    def is_heavy(self) -> bool:
        return self.weight >= _MIN_WEIGHT

    @functools.cached_property
    def code(self) -> CodeType:
        body = [Instr("COPY_FREE_VARS", len(self.cells))] * bool(self.cells) + [Instr("RESUME", 0)]
        for instruction in map(Instr.copy, self.instructions):
            if isinstance(instruction.arg, CellVar):
                instruction.arg = FreeVar(instruction.arg.name)
            body.append(instruction)
        body += [Instr("LOAD_FAST", name) for name in self.outputs]
        program = Bytecode([*body, Instr("BUILD_TUPLE", len(self.outputs)), Instr("RETURN_VALUE")])
        program.name, program.filename = self._code.co_name, self._code.co_filename
        program.first_lineno, program.flags = self._code.co_firstlineno, CompilerFlags.OPTIMIZED
        program.argcount, program.argnames = len(self.inputs), self.inputs
        program.freevars = [cell.name for cell in self.cells]
        return program.to_code()

    def operands(self) -> Iterator[tuple[str, Any]]:
        """The instructions that load its inputs and then its cells, each as a name and an argument."""
        load_cell = "LOAD_CLOSURE" if sys.version_info < (3, 13) else "LOAD_FAST"
        yield from (("LOAD_FAST" + "_CHECK" * (sys.version_info >= (3, 12)), name) for name in self.inputs)
        yield from ((load_cell, cell) for cell in self.cells)


def grouped(program: Bytecode, code: CodeType) -> Iterator[Any]:
    """Yield a program's items, with blocks in place of their instructions.

    There are none within a `try`, which would see an unbound variable's error come too early.
    """
    is_trying = False
    for is_allowed, run in itertools.groupby(program, _is_allowed):
        items = list(run)
        if is_allowed and not is_trying:
            for are_statements, pairs in itertools.groupby(_statements(items), lambda pair: pair[0]):
                parts = [part for _, part in pairs]
                yield from [Block(code, parts, None)] if are_statements else itertools.chain(*parts)
            continue
        for item in items:
            is_trying = isinstance(item, TryBegin) or (is_trying and not isinstance(item, TryEnd))
            yield item


def _is_allowed(item: Any) -> bool:
    if not isinstance(item, Instr) or not _ALLOWED.fullmatch(item.name):
        return False
    if isinstance(item.arg, CellVar | FreeVar):
        return item.name.endswith("DEREF")
    return item.name != "LOAD_GLOBAL" or item.arg[1] != "super"  # type: ignore[index]


def _statements(instructions: list[Any]) -> Iterator[tuple[bool, Statement]]:
    """Split into statements, which leave what was on the stack alone, and the instructions between them."""
    start = 0
    while start < len(instructions):
        length = _statement_length(itertools.islice(instructions, start, None))
        yield length > 0, instructions[start : (start := start + max(length, 1))]


def _statement_length(instructions: Iterator[Instr]) -> int:
    depth = 0
    for count, instruction in enumerate(instructions, 1):
        name = instruction.name
        reach = instruction.arg if name in ("COPY", "SWAP") else -instruction.pre_and_post_stack_effect()[0]
        if (count == 1 and not _FIRST.match(name)) or reach > depth:  # type: ignore[operator]
            return 0
        if (depth := depth + instruction.stack_effect()) <= 0:
            return count if not depth and _LAST.match(name) else 0
    return 0
