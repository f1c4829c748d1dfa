"""Reads one graph. Line breaks and indentation mean nothing, since pasting loses them."""

import re
from typing import Any

from bitforbit.fuse.torchscript.lexer import Scanner
from bitforbit.fuse.torchscript.literals import read_attribute, read_type
from bitforbit.fuse.torchscript.nodes import Block, ParsedGraph, Statement, Type, Value

MAX_STATEMENTS = 10_000

_VALUE = re.compile(r"%([\w.]{1,500}+)")
_OPERATION = re.compile(r"\w{1,100}+::\w{1,200}+|\^\w{1,200}+")
_ATTRIBUTE = re.compile(r"(\w{1,100}+)\s*=")
_SCOPE = re.compile(r",\s*scope:[^\n]*")
_BLOCK = re.compile(r"block[0-9]{1,9}\(")


def parse(scanner: Scanner) -> ParsedGraph:
    """From `graph(` to the end of `return (...)`."""
    line = scanner.line
    scanner.expect("graph(")
    return ParsedGraph(_Parser(scanner).block("return"), scanner.source, line)


class _Parser:
    def __init__(self, scanner: Scanner) -> None:
        self._scanner, self._statements = scanner, 0
        self._visible: dict[str, Value] = {}

    def block(self, ending: str) -> Block:
        scanner, outside = self._scanner, len(self._visible)
        scanner.enter()
        inputs = self._define(scanner.items(self._declared, ")"))
        scanner.expect(":")
        statements = []
        while not scanner.accept(ending):
            if not (scanner.peek("%") or scanner.peek("=")):
                raise scanner.expected(f"an operation or `{ending} (...)`")
            statements.append(self._statement())
        scanner.expect("(")
        outputs = scanner.items(self._used, ")")
        while len(self._visible) > outside:
            self._visible.popitem()
        scanner.leave()
        return Block(inputs, tuple(statements), outputs)

    def _statement(self) -> Statement:
        scanner, line = self._scanner, self._scanner.line
        self._statements += 1
        if self._statements > MAX_STATEMENTS:
            raise scanner.error(f"the graph has more than {MAX_STATEMENTS:,} operations. Split it.")
        outputs = scanner.items(self._declared, "=")
        operation = scanner.expect_match(_OPERATION, "an operation such as aten::add")[0]
        if operation.startswith("^"):
            raise scanner.error(f"{operation} calls Python, which is not in the text. Script that function.")
        attributes = dict(scanner.items(self._attribute, "]")) if scanner.accept("[") else {}
        scanner.expect("(")
        inputs = scanner.items(self._used, ")")
        scanner.match(_SCOPE)
        blocks = []
        while scanner.match(_BLOCK):
            blocks.append(self.block("->"))
        return Statement(operation, inputs, self._define(outputs, line), line, attributes, tuple(blocks))

    def _attribute(self) -> tuple[str, Any]:
        return self._scanner.expect_match(_ATTRIBUTE, "name=value")[1], read_attribute(self._scanner)

    def _declared(self) -> Value:
        name = self._scanner.expect_match(_VALUE, "a value such as %x")[1]
        return Value(name, read_type(self._scanner) if self._scanner.accept(":") else Type())

    def _define(self, values: tuple[Value, ...], line: int | None = None) -> tuple[Value, ...]:
        for value in values:
            if self._visible.setdefault(value.name, value) is not value:
                raise self._scanner.error(f"%{value.name} is defined twice. Rename one of them.", line)
        return values

    def _used(self) -> Value:
        name = self._scanner.expect_match(_VALUE, "a value such as %x")[1]
        if name not in self._visible:
            if self._scanner.at == len(self._scanner.text):
                raise self._scanner.expected("')'")
            raise self._scanner.error(f"%{name} is used but not defined. Check that no line is missing.")
        return self._visible[name]
