"""Reads types and the values of attributes, in the forms that PyTorch has printed since version 1.5."""

import math
import re
from typing import Any

from bitforbit.fuse.torchscript.lexer import Scanner
from bitforbit.fuse.torchscript.nodes import DTYPE_NAMED, TensorLiteral, Type

MAX_RANK = 32

_DIGITS = r"(?:[0-9]{1,400}+\.?+[0-9]{0,400}+|\.[0-9]{1,400}+)(?:[eE][-+]?[0-9]{1,4}+)?+"
_NUMBER = re.compile(rf"[-+]?(?:{_DIGITS}|inf|nan)(?![\w.])")
_INTEGER = re.compile(r"[-+]?[0-9]+")
_STRING = re.compile(r'"((?:[^"\\\n]|\\.)*+)"')
_NAME = re.compile(r"[^\W\d][\w.]{0,500}+")
# `3:1` and `3!` are how strides were once shown.
_SIZE = re.compile(r"([0-9]{1,18}+)(?::([0-9]{1,18}+)|!)?|\*|SS\(-?[0-9]{1,18}\)")
_SETTING = re.compile(r"(requires_grad|device)\s*=\s*(\w+)(?::[0-9]+)?")
_STRIDES = re.compile(r"strides\s*=\s*\[")
_PRINTED_TENSOR = re.compile(r"([^\[\]%]{1,2000}+)\[ \w+Type\{([0-9, ]{0,100})\} \]")
_HEADINGS = re.compile(r"\([0-9,]+\.,\.\) =|Columns? [0-9]+(?: to [0-9]+?(?=[\s-]))?")
_ELEMENT_LIKE = re.compile(r"Complex\w+|Q\w*Int\w+|Float[48]_\w+|UInt\d+|Bits\w+")
_SYNONYMS = {"Dynamic": "Tensor", "None": "NoneType", "number": "Scalar", "SymInt": "int"}


def read_type(scanner: Scanner) -> Type:
    if scanner.accept("("):
        parsed = Type("Tuple", parts=scanner.items(lambda: read_type(scanner), ")"))
    else:
        name = scanner.expect_match(_NAME, "a type")[0]
        name = _SYNONYMS.get(name, name)
        if _ELEMENT_LIKE.fullmatch(name):
            raise scanner.error(f"tensors of {name} are not supported. Use {', '.join(DTYPE_NAMED)}.")
        if name == "Tensor" or name in DTYPE_NAMED:
            parsed = _tensor_type(scanner, name)
        else:
            parts = scanner.items(lambda: read_type(scanner), ")") if scanner.accept("(") else ()
            parsed = Type(name, parts=parts)
            if name in ("List", "Optional") and len(parts) != 1:
                raise scanner.expected(f"one type inside {name}")
    wrappers = 0
    while kind := "List" if scanner.accept("[]") else "Optional" if scanner.accept("?") else None:
        scanner.enter()
        parsed, wrappers = Type(kind, parts=(parsed,)), wrappers + 1
    for _ in range(wrappers):
        scanner.leave()
    return parsed


def _tensor_type(scanner: Scanner, name: str) -> Type:
    if not scanner.accept("("):
        return Type(dtype=DTYPE_NAMED.get(name))
    sizes: list[int | None] = []
    strides: list[int | None] = []
    settings: dict[str, str] = {}

    def size() -> tuple[int | None, int | None]:
        match = scanner.expect_match(_SIZE, "a size")
        return int(match[1]) if match[1] else None, int(match[2]) if match[2] else None

    def item() -> None:
        if scanner.match(_STRIDES):
            strides.extend(stride for stride, _ in scanner.items(size, "]"))
        elif setting := scanner.match(_SETTING):
            settings[setting[1]] = setting[2]
        else:
            extent, stride = size()
            sizes.append(extent)
            strides.extend([] if stride is None else [stride])

    scanner.items(item, ")")
    if len(sizes) > MAX_RANK:
        raise scanner.error(f"a tensor has {len(sizes)} dimensions. Keep to {MAX_RANK}.")
    if strides and len(strides) != len(sizes):
        raise scanner.error(f"a tensor has {len(sizes)} sizes but {len(strides)} strides. Correct its type.")
    if name == "Tensor" and not sizes:  # With no element type, nothing was measured: the rank is unknown.
        return Type()
    known = tuple(stride for stride in strides if stride is not None)
    all_strides = known if len(known) == len(sizes) else None
    return Type("Tensor", DTYPE_NAMED.get(name), tuple(sizes), all_strides, settings.get("device"))


def _number(scanner: Scanner, text: str) -> int | float:
    if not _INTEGER.fullmatch(text) or text == "-0":
        return float(text)
    if not -(2**63) <= int(text) < 2**63:
        raise scanner.error(f"{text:.40} does not fit in 64 bits. Write it as a float.")
    return int(text)


def read_attribute(scanner: Scanner) -> Any:
    if table := scanner.match(_PRINTED_TENSOR):
        return _printed_tensor(scanner, table[1], table[2])
    if number := scanner.match(_NUMBER):
        return _number(scanner, number[0])
    if string := scanner.match(_STRING):
        return string[1].replace("\\n", "\n").replace('\\"', '"')
    if scanner.accept("{"):
        text = scanner.expect_match(_NUMBER, "a number")[0]
        scanner.expect("}")
        value = _number(scanner, text)
        return TensorLiteral((value,), digits=6 if value and math.isfinite(value) else None)
    if scanner.accept("<Tensor>"):
        return TensorLiteral(None)
    if scanner.accept("<Graph>"):
        return None
    if scanner.accept("["):
        return list(scanner.items(lambda: read_attribute(scanner), "]"))
    if scanner.accept("("):
        return scanner.items(lambda: read_attribute(scanner), ")")
    if scanner.accept("annotate(List["):  # An empty list.
        scanner.expect_match(_NAME, "a type")
        for mark in "],[])":
            scanner.expect(mark)
        return []
    for word, meaning in ("True", True), ("False", False), ("None", None):
        if scanner.accept(word):
            return meaning
    return read_type(scanner)


def _printed_tensor(scanner: Scanner, body: str, extents: str) -> TensorLiteral:
    """Up to ten elements, shown as `print` shows a tensor in C++, with any common factor in front."""
    sizes = tuple(int(word) for word in extents.replace(",", " ").split())
    elements: list[int | float] = []
    factor, rounded = None, False
    for word in _HEADINGS.sub(" ", body).replace(" *", "* ").split():
        if not _NUMBER.fullmatch(word.removesuffix("*")):
            raise scanner.error(f"{word!r:.40} is no element of a tensor. Pass the tensor as an argument.")
        if word.endswith("*"):
            factor = float(word[:-1])
        else:
            elements.append(_number(scanner, word) if factor is None else float(word) * factor)
            rounded |= "." in word  # A table without points holds whole numbers only.
    if len(elements) != math.prod(sizes) or len(sizes) > MAX_RANK:
        raise scanner.error(
            f"a tensor of sizes {sizes} shows {len(elements)} elements. Correct the constant."
        )
    return TensorLiteral(tuple(elements), sizes, 0 if rounded else None)
