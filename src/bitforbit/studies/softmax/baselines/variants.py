"""The study's 17 variants, as the launches that each makes, and their CUDA source."""

from dataclasses import dataclass, replace
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

from bitforbit.studies.softmax.workloads import EPSILON

THREADS = 256
RELOAD, ROUND_TRIP = 1, 2  # the bits of the run-time mask
BARRIER_WORDS = 32  # Each row's barrier has a cache line to itself.
CUDNN = "cudnn"

# The planes of the kernels' statistics, each [row, tile]. Only a tracing build fills the last three.
Plane = IntEnum(
    "Plane", "TILE_MAX TILE_SQUARES TILE_SUM ROW_MAX ROW_SCALE ROW_SUM USED_MAX USED_SCALE USED_SUM", start=0
)
_USED = (Plane.USED_MAX, Plane.USED_SCALE, Plane.USED_SUM)
_ALL = (Plane.TILE_MAX, Plane.TILE_SQUARES, Plane.TILE_SUM, *_USED)


class Step(NamedTuple):
    kernel: str
    option: int = 0
    by_row: bool = False  # with a block for each row, and not for each tile


@dataclass(frozen=True)
class Variant:
    family: str
    steps: tuple[Step, ...]
    planes: tuple[Plane, ...] = _ALL  # the intermediates that it has
    persistent: bool = False
    graph: bool = True

    @property
    def name(self) -> str:
        return self.family if self.graph else f"{self.family}, no graph"

    @property
    def launches(self) -> int:
        return len(self.steps) + (self.family == CUDNN)

    @property
    def phases(self) -> tuple[Step, ...]:
        return self.steps * 3 if self.persistent else self.steps

    @property
    def shares_order(self) -> bool:
        """Whether it adds tile by tile, and so must give the same bits as the others that do."""
        return self.planes == _ALL


_BASELINE = (
    Step("squares"), Step("tile_sums", Plane.TILE_SQUARES), Step("tile_maxima"),
    Step("row_scale", by_row=True), Step("row_maximum", by_row=True),
    Step("exponentiate"), Step("tile_sums", Plane.TILE_SUM), Step("row_sum", by_row=True),
    Step("divide_by_row"),
)  # fmt: skip
_MASKS = {"roundtrip_off": 0, "input_reload": RELOAD, "roundtrip_on": ROUND_TRIP}
_MASKS["both_reload"] = RELOAD | ROUND_TRIP
FAMILIES = (
    Variant("baseline", _BASELINE),
    Variant("local_materialize", (Step("phase_a"), Step("phase_b_storing"), Step("phase_c_loading"))),
    Variant("local_recompute", (Step("phase_a"), Step("phase_b"), Step("phase_c"))),
    Variant("local_materialize2", (Step("scan_b_storing"), Step("phase_c_loading")), _ALL[2:]),
    Variant("local_recompute2", (Step("scan_b"), Step("phase_c")), _ALL[2:]),
    Variant("streaming", (Step("streaming"),), _USED),
    *(Variant(name, (Step(name),), persistent=True) for name in ("retained", "row_retained")),
    *(Variant(name, (Step("masked", mask),), persistent=True) for name, mask in _MASKS.items()),
    Variant(CUDNN, (Step("rms"), Step("scale")), (Plane.TILE_SQUARES, Plane.USED_SCALE)),
)
_ALSO_WITHOUT_GRAPH = "baseline", "local_recompute", "retained", "row_retained"
_WITHOUT_GRAPH = [replace(v, graph=False) for v in FAMILIES if v.family in _ALSO_WITHOUT_GRAPH]
VARIANTS = {variant.name: variant for variant in (*FAMILIES, *_WITHOUT_GRAPH)}


def source(tile: int, tracing: bool = False) -> str:
    from bitforbit.core import nvrtc

    numbers = {"TILE": tile, "THREADS": THREADS, "TRACING": tracing, "BARRIER_WORDS": BARRIER_WORDS}
    numbers |= {"RELOAD": RELOAD, "ROUND_TRIP": ROUND_TRIP, **Plane.__members__}
    constants = "".join(f"constexpr int {name} = {int(value)};\n" for name, value in numbers.items())
    names = "tiles.cuh", "launched.cu", "persistent.cu", "compare.cu"
    files = [Path(__file__).with_name("kernels") / name for name in names]
    return nvrtc.joined(f"{constants}constexpr float EPSILON = {EPSILON}f;", files)
