"""Opens a table by what its bytes are, whatever its name says."""

from pathlib import Path

from bitforbit.brain.connectome.io import edges, neurons, shiu
from bitforbit.brain.connectome.io.binary import FeatherTable, ParquetTable
from bitforbit.brain.connectome.io.table import Table, key
from bitforbit.brain.connectome.io.text import TextTable
from bitforbit.core.errors import Error

_KNOWN = {
    key(name)
    for names in (
        neurons.ID,
        neurons.SIDE,
        *neurons.NAMES.values(),
        edges.PRE,
        edges.POST,
        edges.WEIGHT,
        shiu.COLUMNS,
    )
    for name in names
}
_UNREAD = {
    b"PK\x03\x04": "a workbook or a zip archive. Unpack an archive; save a sheet as CSV, with ids as text",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV, with ids as text",
    b"FEA1": "Feather version 1. Save it again as Feather version 2, or as Parquet",
    b"\xff\xff\xff\xff": "an Arrow stream. Save it as a Feather file, or as Parquet",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard. Unpack it",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
}


def open_table(path: Path) -> Table:
    with path.open("rb") as file:
        start = file.read(32)
    for mark, what in _UNREAD.items():
        if start.startswith(mark):
            raise Error(f"{path} is {what}.")
    if start.startswith(b"PAR1"):
        return ParquetTable(path)
    return FeatherTable(path) if start.startswith(b"ARROW1") else TextTable(path, _KNOWN)
