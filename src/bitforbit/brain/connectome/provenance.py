"""The record of where a connectome came from."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import PureWindowsPath
from typing import Any

READER_VERSION = 2  # Version 1 kept glia and gap junctions, and did not check one column against another.


@dataclass(frozen=True)
class Source:
    """Where a connectome came from: enough to find it again, or to rebuild it.

    Attributes:
        format: malecns, flywire, codex, neuprint, shiu, tables, stored, synthetic, frames or derived.
        path: The absolute path that `load` read; None if no file holds the connectome.
        files: The SHA-256 of each file that was read, by name.
        dropped_edges: How many rows of the edge table were left out.
        notes: What the import left out or doubted.
        arguments: The arguments of `synthetic`, or the further ones of `load`.
        origin: What a stored connectome was made from.
        transmitters: How the transmitters were chosen: "best" or "labelled".
        model: The published model of the connectome that a derived one was made from.
        reader_version: The rules by which tables were read. A replay reads them by the same ones.
    """

    format: str
    path: str | None = None
    files: dict[str, str] = field(default_factory=dict)
    dropped_edges: int = 0
    notes: tuple[str, ...] = ()
    arguments: dict[str, Any] = field(default_factory=dict)
    origin: "Source | None" = None
    transmitters: str = "labelled"
    model: str | None = None
    reader_version: int = READER_VERSION

    @property
    def file_name(self) -> str | None:
        """The last part of `path`. Reports show this, since a whole path holds the user's name."""
        return self.path and PureWindowsPath(self.path).name  # It splits at either kind of slash.

    def to_dict(self) -> dict[str, Any]:
        """Returns the fields as plain values, fit for JSON."""
        return asdict(self)

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> "Source":
        """Returns the record whose `to_dict` gave `fields`."""
        origin = fields["origin"]
        return cls(
            str(fields["format"]),
            fields["path"],
            dict(fields["files"]),
            int(fields["dropped_edges"]),
            tuple(fields["notes"]),
            dict(fields["arguments"]),
            origin and cls.from_dict(origin),
            str(fields.get("transmitters", "labelled")),
            fields.get("model"),
            int(fields.get("reader_version", 1)),
        )
