"""The record of where a connectome came from."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass(frozen=True)
class Source:
    """Enough to find a connectome again, or to rebuild it: see `loading.reopen`."""

    format: str  # malecns, flywire, neuprint, shiu, tables, stored, synthetic, frames or derived
    path: str | None = None  # absolute, and accepted by `load`
    files: dict[str, str] = field(default_factory=dict)  # SHA-256 by file name
    dropped_edges: int = 0  # rows of the edge table that were left out
    notes: tuple[str, ...] = ()
    arguments: dict[str, Any] = field(default_factory=dict)  # of `synthetic`, or further ones of `load`
    origin: "Source | None" = None  # what a stored connectome was made from

    def to_dict(self) -> dict[str, Any]:
        """Plain values, fit for JSON."""
        return asdict(self)

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> "Source":
        origin = fields["origin"]
        return cls(
            str(fields["format"]),
            fields["path"],
            dict(fields["files"]),
            int(fields["dropped_edges"]),
            tuple(fields["notes"]),
            dict(fields["arguments"]),
            origin and cls.from_dict(origin),
        )
