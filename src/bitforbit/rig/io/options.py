"""The loaders' options, checked before a file is opened. The loaders' docstrings explain each."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from bitforbit.core.errors import Error, whole_number
from bitforbit.rig.io.errors import Location, check_choice, check_number, option
from bitforbit.rig.io.rotations import ANGLE_UNITS, ORDERS
from bitforbit.rig.io.timestamps import UNITS

BASES = ("absolute", "scan", "first", "last")


@dataclass(frozen=True)
class CloudOptions:
    topic: str | None = None
    frame_id: str | None = None
    columns: str | Sequence[str] | None = None
    times: bool | None = None
    time_field: str | None = None
    time_unit: str | None = None
    time_base: str | None = None
    scan_time_s: float | None = None
    times_file: Location | None = None
    stamp_unit: str | None = None
    utc_offset_h: float = 0.0
    recorded_time: bool = False
    start_s: float | None = None
    stop_s: float | None = None
    every: int = 1
    allow_coarse: bool = False

    def __post_init__(self) -> None:
        check_choice("time_unit", self.time_unit, UNITS)
        check_choice("stamp_unit", self.stamp_unit, UNITS)
        check_choice("time_base", self.time_base, BASES)
        check_number("scan_time_s", self.scan_time_s, -1e11, 1e11)
        check_number("utc_offset_h", self.utc_offset_h, -24, 24)
        check_number("start_s", self.start_s, 0, 1e8)
        check_number("stop_s", self.stop_s, 0, 1e8)
        whole_number(self.every, option("every"), 1, 10**9)
        if self.stop_s is not None and self.stop_s <= (self.start_s or 0):
            raise Error(f"{option('stop_s')} is not after the start. Count both from the recording's start.")

    @property
    def windowed(self) -> bool:
        return self.start_s is not None or self.stop_s is not None

    def within(self, elapsed_s: Any) -> Any:
        return (elapsed_s >= (self.start_s or 0)) & (elapsed_s < (self.stop_s or float("inf")))


@dataclass(frozen=True)
class TrajectoryOptions:
    topic: str | None = None
    frame_id: str | None = None
    columns: str | Sequence[str] | None = None
    times_file: Location | None = None
    time_unit: str | None = None
    utc_offset_h: float = 0.0
    recorded_time: bool = False
    quaternion_order: str | None = None
    angle_unit: str | None = None
    mount: Any = None
    mount_entry: str | int | None = None
    mount_inverse: bool | None = None
    allow_coarse: bool = False
    shared_conventions: bool = (
        False  # The angles' unit and the quaternions' order may be meant for a transform.
    )

    def __post_init__(self) -> None:
        check_choice("time_unit", self.time_unit, UNITS)
        check_choice("quaternion_order", self.quaternion_order, ORDERS)
        check_choice("angle_unit", self.angle_unit, ANGLE_UNITS)
        check_number("utc_offset_h", self.utc_offset_h, -24, 24)


def reject_unused(options: object, keywords: Sequence[str], what: str) -> None:
    """Reject options that would change nothing, since giving one shows a misunderstanding."""
    shared = ("angle_unit", "quaternion_order") * getattr(options, "shared_conventions", False)
    for keyword in keywords:
        if keyword not in shared and getattr(options, keyword) != getattr(type(options), keyword):
            raise Error(f"{option(keyword)} does not apply to {what}. Leave it out.")
