"""The vertices of a PLY file."""

import itertools
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from bitforbit.core.errors import Error
from bitforbit.rig.io import scan
from bitforbit.rig.io.errors import AGAIN

_TYPES = {
    **{"char": "i1", "uchar": "u1", "short": "i2", "ushort": "u2", "int": "i4", "uint": "u4"},
    **{"float": "f4", "double": "f8", "float32": "f4", "float64": "f8"},
    **{f"{kind}{8 * size}": f"{kind[0]}{size}" for kind in ("int", "uint") for size in (1, 2, 4, 8)},
}
_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}


@dataclass
class _Element:
    name: str
    count: int
    names: list[str] = field(default_factory=list)
    types: list[np.dtype] = field(default_factory=list)
    has_list: bool = False

    @property
    def row_bytes(self) -> int:
        return sum(each.itemsize for each in self.types)


def read(path: Path) -> scan.Fields:
    with path.open("rb") as file:
        encoding, elements = _header(scan.header_lines(file, path, "end_header"), path)
        place = next((at for at, each in enumerate(elements) if each.name == "vertex" and each.names), None)
        if place is None:
            raise Error(f"{path} has no vertices. Save the points as the element vertex.")
        vertex, before = elements[place], [each for each in elements[:place] if each.count]
        if vertex.has_list or (encoding != "ascii" and any(each.has_list for each in before)):
            raise Error(f"{path} has lists in or before its vertices. Save the points alone.")
        scan.check_size(path, vertex.count, len(vertex.names), vertex.row_bytes)
        left, last = path.stat().st_size - file.tell(), not any(each.count for each in elements[place + 1 :])
        if encoding == "ascii":
            skipped = sum(each.count for each in before)
            scan.check_length(path, skipped + 2 * len(vertex.names) * vertex.count - 1, left)
            lines = itertools.islice(
                filter(bytes.strip, file), skipped, None if last else skipped + vertex.count
            )
            column = scan.printed_columns(lines, vertex.types, [1] * len(vertex.types), vertex.count, path)
        else:
            skipped = sum(each.count * each.row_bytes for each in before)
            scan.check_length(path, skipped + vertex.count * vertex.row_bytes, left)
            file.seek(skipped, 1)
            column = scan.stored_columns(file, vertex.types, [1] * len(vertex.types), vertex.count)
            if last:
                scan.check_end(file, path, vertex.count)
    return scan.Fields(f"PLY {encoding}", vertex.names, column)


def _header(lines: list[list[str]], path: Path) -> tuple[str, list[_Element]]:
    encoding, elements = None, []
    for words in lines[1:-1]:
        match words:
            case ["comment" | "obj_info", *_]:
                pass
            case ["format", name, _] if name in _ORDERS:
                encoding = name
            case ["element", name, count]:
                elements.append(_Element(name, scan.count_in(count, path, f"the number of {name[:40]}")))
            case ["property", "list", _, _, _] if elements:
                elements[-1].has_list = True
            case ["property", kind, name] if elements and encoding and kind in _TYPES:
                elements[-1].names.append(name)
                elements[-1].types.append(np.dtype(_ORDERS[encoding] + _TYPES[kind]))
            case _:
                raise Error(f"{path} has a damaged header: {' '.join(words)[:80]!r} is not PLY. {AGAIN}")
    if encoding is None:
        raise Error(f"{path} has a damaged header: it names no format. {AGAIN}")
    return encoding, elements
