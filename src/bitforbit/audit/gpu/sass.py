"""Counts the memory instructions in a listing of SASS, the machine code of NVIDIA's GPUs."""

import re
from collections import Counter
from collections.abc import Iterator

_ALWAYS = (
    *(f"{space} {action}" for space in ("global", "shared", "local") for action in ("loads", "stores")),
    "global atomics",
    "shared atomics",
)
# An access is generic where the compiler cannot tell which space a pointer is in.
_SIZED = {
    "LDG": ("global loads",),
    "STG": ("global stores",),
    "LDGSTS": ("global loads", "shared stores"),
    "LDS": ("shared loads",),
    "LDSM": ("shared loads",),
    "STS": ("shared stores",),
    "STSM": ("shared stores",),
    "STAS": ("shared stores",),
    "LDL": ("local loads",),
    "STL": ("local stores",),
    "LD": ("generic loads",),
    "ST": ("generic stores",),
    "ATOMG": ("global atomics",),
    "REDG": ("global atomics",),
    "RED": ("global atomics",),  # REDG's name before Hopper
    "ATOMS": ("shared atomics",),
    "REDAS": ("shared atomics",),
    "ATOM": ("generic atomics",),
}
_UNSIZED = {
    **dict.fromkeys(("UBLKCP", "UBLKRED", "UTMALDG", "UTMASTG", "UTMAREDG"), "bulk copies"),
    **dict.fromkeys(("TEX", "TLD", "TLD4", "TXD", "SULD"), "texture loads"),
    "SUST": "texture stores",
}

_LINE = re.compile(
    r"code for sm_(?P<capability>\d+)"
    r"|Function : (?P<symbol>\S+)"
    r"|/\*[0-9a-f]{4,}\*/[ \t{]+(?P<guard>@\S+ +)?(?P<instruction>[A-Z][\w.]*)"
)
_TYPE = re.compile(r"(?:[USF]|BF)?(8|16|32|64|128|256)(?:x(\d))?")


def _bits(opcode: str, modifiers: list[str]) -> int:
    """Return the number of bits that one thread moves."""
    if opcode in ("LDSM", "STSM"):  # one register for each of 1, 2 or 4 matrices
        return 32 * (int(modifiers[-1]) if modifiers[-1] in ("2", "4") else 1)
    for modifier in modifiers:
        if typed := _TYPE.fullmatch(modifier):
            return int(typed[1]) * int(typed[2] or 1)
    return 32


def kernels(listing: str) -> Iterator[tuple[str, int, dict[str, int]]]:
    """The symbol, compute capability and counts of each kernel that `cuobjdump -sass` printed."""
    parsed: list[tuple[str, int, Counter[str]]] = []
    capability = 0
    for line in _LINE.finditer(listing):
        if line["capability"]:
            capability = int(line["capability"])
        elif line["symbol"]:
            parsed.append((line["symbol"], capability, Counter()))
        elif parsed and not (line["guard"] or "").startswith("@!PT"):  # Such padding never executes.
            opcode, *modifiers = line["instruction"].split(".")
            counts = parsed[-1][2]
            for kind in _SIZED.get(opcode, ()):
                counts.update((kind, f"{kind}, {_bits(opcode, modifiers)}-bit"))
            if opcode in _UNSIZED:
                counts[_UNSIZED[opcode]] += 1
    for symbol, capability, counts in parsed:
        yield symbol, capability, dict.fromkeys(_ALWAYS, 0) | dict(sorted(counts.items()))
