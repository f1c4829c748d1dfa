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
        return sum(dtype.itemsize for dtype in self.types)


def read(path: Path) -> scan.Fields:
    with path.open("rb") as file:
        encoding, elements = _header(scan.header_lines(file, path, "end_header"), path)
        position = next(
            (index for index, element in enumerate(elements) if element.name == "vertex" and element.names),
            None,
        )
        if position is None:
            raise Error(f"{path} has no vertices. Save the points as the element vertex.")
        vertex, before = elements[position], [element for element in elements[:position] if element.count]
        if vertex.has_list or (encoding != "ascii" and any(element.has_list for element in before)):
            raise Error(f"{path} has lists in or before its vertices. Save the points alone.")
        scan.check_size(path, vertex.count, len(vertex.names), vertex.row_bytes)
        remaining, last = (
            path.stat().st_size - file.tell(),
            not any(element.count for element in elements[position + 1 :]),
        )
        if encoding == "ascii":
            skipped = sum(element.count for element in before)
            scan.check_length(path, skipped + 2 * len(vertex.names) * vertex.count - 1, remaining)
            stop = None if last else skipped + vertex.count
            lines = itertools.islice(filter(bytes.strip, file), skipped, stop)
            column = scan.ascii_columns(lines, vertex.types, [1] * len(vertex.types), vertex.count, path)
        else:
            skipped = sum(element.count * element.row_bytes for element in before)
            scan.check_length(path, skipped + vertex.count * vertex.row_bytes, remaining)
            file.seek(skipped, 1)
            column = scan.binary_columns(file, vertex.types, [1] * len(vertex.types), vertex.count)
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
                elements.append(_Element(name, scan.parse_count(count, path, f"the number of {name[:40]}")))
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
