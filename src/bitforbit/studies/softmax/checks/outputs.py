"""The checks that look at results: outputs, intermediates, traces, stress replays and kernel counts.

Each is a job for a worker, on one variant or on ours.
"""

import functools
import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from bitforbit.audit import tracing
from bitforbit.audit.data.frameworks import FRAMEWORKS, as_bytes, same_bytes
from bitforbit.core.devices import index_of
from bitforbit.studies.softmax import implementations as contenders
from bitforbit.studies.softmax import workloads as cases
from bitforbit.studies.softmax.baselines.variants import CUDNN, VARIANTS, Plane, Variant
from bitforbit.studies.softmax.results import OURS, OURS_ON_CPU, OURS_ON_GPU, Finding, Output, Unavailable
from bitforbit.studies.softmax.workloads import Case, Errors, Extent

GPU_SUBJECTS = (*VARIANTS, OURS_ON_GPU)


class Setting(NamedTuple):
    device: str
    extent: Extent
    seed: int

    def tiles(self, subject: str) -> tuple[int, ...]:
        return self.extent.tiles if subject in VARIANTS else (0,)


def digest(array: np.ndarray) -> str:
    return hashlib.sha256(as_bytes(array).data).hexdigest()[:16]


class _Answer:
    """A case in float64. Most variants give the same bits, so each result is compared once."""

    def __init__(self, case: Case, seed: int) -> None:
        self.x = case.drawn(seed)
        self.digest, self._judged = digest(self.x), dict[tuple[str, str], Any]()

    def once(self, what: str, got: np.ndarray, judge: Callable[[], Any]) -> tuple[str, Any]:
        if (key := (what, digest(got))) not in self._judged:
            self._judged[key] = judge()
        return key[1], self._judged[key]

    @functools.cached_property
    def exponentials(self) -> np.ndarray:
        return cases.exponentials(self.x)

    @functools.cached_property
    def expected(self) -> np.ndarray:
        return self.exponentials / self.exponentials.sum(1, keepdims=True)

    def excess(self, plane: Plane, tile: int, got: np.ndarray) -> float:
        x, starts = self.x, np.arange(0, self.x.shape[1], tile)
        match plane:
            case Plane.TILE_MAX:
                return cases.excess(got, np.maximum.reduceat(x, starts, 1).astype(np.float64), 0, 0)
            case Plane.USED_MAX:
                return cases.excess(got, x.max(1, keepdims=True).astype(np.float64), 0, 0)
            case Plane.TILE_SQUARES:
                return cases.excess(got, np.add.reduceat(np.square(x, dtype=np.float64), starts, 1), 0)
            case Plane.USED_SCALE:
                return cases.excess(got, cases.row_scales(x), 0)
            case Plane.TILE_SUM:
                return cases.excess(got, np.add.reduceat(self.exponentials, starts, 1))
        return cases.excess(got, self.exponentials.sum(1, keepdims=True), 0)


_answer = functools.lru_cache(32)(_Answer)


class _Placed:
    """A subject with its input and poisoned buffers. `queue` makes its launches, and `run` may be a graph."""

    def __init__(self, subject: str, tile: int, host: np.ndarray, device: str, traces: bool = False) -> None:
        self.device = device = "cpu" if subject == OURS_ON_CPU else device
        self._arrays = FRAMEWORKS[contenders.library(subject, device)]
        self.x = contenders.upload(host, self._arrays.name, device)
        self.out = self._arrays.module.empty(host.shape, host.dtype)
        self.queue: Any
        buffers = [self.out]
        if subject in VARIANTS:
            self.queue = contenders.launching().Launches(VARIANTS[subject], tile, self.x, self.out, traces)
            self.run, buffers = self.queue.as_studied(), [self.out, self.queue.stats, self.queue.spare]
        else:
            ours = contenders.function(OURS, cases.RMS, device)
            self.run = self.queue = functools.partial(ours, self.x, out=self.out)
        for each in buffers:
            contenders.poison(each)

    def graph(self) -> Any:
        self.queue()  # Compiling must not fall into the capture.
        return contenders.launching().Graph(index_of(self.device), self.queue)

    def result(self) -> np.ndarray:
        self.run()
        return self._arrays.to_host(self.out)

    def holds(self, host: np.ndarray) -> bool:
        return self._arrays.holds(self.x, host)


def _where(case: object, tile: int) -> str:
    return f"On {case}" + (f" with tiles of {tile:,}" if tile else "")


def outputs(setting: Setting, subject: str) -> tuple[Finding, list[Output]]:
    found, problems = [], []
    for case in setting.extent.cases:
        answer = _answer(case, setting.seed)
        for tile in setting.tiles(subject):
            placed = _Placed(subject, tile, answer.x, setting.device)
            got = placed.result()
            hashed, errors = answer.once("out", got, functools.partial(Errors.of, got, answer.expected))
            found.append(Output(str(case), subject, tile, answer.digest, hashed, errors))
            if not placed.holds(answer.x):
                problems.append(f"{_where(case, tile)}, it changed its input.")
            if not errors.ok:
                problems.append(f"{_where(case, tile)}, {errors}.")
    worst = max(each.errors.row_l1 for each in found)
    passed = f"Right on {len(found)} cases. The worst row L1 error is {worst:.2g}."
    return ("fail", problems[0]) if problems else ("pass", passed), found


def groups(found: Iterable[Output]) -> dict[str, Finding]:
    """Each variant that shares the order of addition against most of them, and our GPU against our CPU."""
    members: dict[tuple[str, int], dict[str, str]] = {}
    for each in found:
        if each.subject not in VARIANTS or VARIANTS[each.subject].shares_order:
            members.setdefault((each.case, each.tile), {})[each.subject] = each.digest
    verdicts: dict[str, Finding] = {}
    for (case, tile), digests in members.items():
        usual = digests.get(OURS_ON_CPU) or Counter(digests.values()).most_common(1)[0][0]
        others = "the other variants'" if tile else "the CPU's"
        for subject, own in digests.items():
            if own != usual:
                verdicts[subject] = "fail", f"{_where(case, tile)}, its bits are not {others}."
            elif len(digests) == 1:
                verdicts.setdefault(subject, ("inconclusive", "There was nothing to compare it with."))
            else:
                verdicts.setdefault(subject, ("pass", f"Its bits are {others} on every case."))
    verdicts.pop(OURS_ON_CPU, None)
    return verdicts


_PLANE_NAMES = {
    Plane.TILE_MAX: "tile maxima",
    Plane.TILE_SQUARES: "tile sums of squares",
    Plane.TILE_SUM: "tile sums",
    Plane.USED_MAX: "row maxima",
    Plane.USED_SCALE: "row scales",
    Plane.USED_SUM: "row sums",
}


def _wrong_intermediate(variant: Variant, tile: int, launches: Any, answer: _Answer) -> str | None:
    stats, spare = launches.stats.get(), launches.spare.get()
    for plane in variant.planes:
        judge = functools.partial(answer.excess, plane, tile, stats[plane])
        if answer.once(f"{plane.name} {tile}", stats[plane], judge)[1] > 1:
            return _PLANE_NAMES[plane]
    if variant.family == CUDNN:
        name, judge_spare = (
            "scaled values",
            lambda: cases.excess(spare, answer.x * cases.row_scales(answer.x)),
        )
    else:
        name, judge_spare = "exponentials", lambda: cases.excess(spare, answer.exponentials)
    return name if answer.once(name, spare, judge_spare)[1] > 1 else None


def disorder(variant: Variant, stamps: np.ndarray) -> str | None:
    """`stamps` is [phase, row, tile], with how often each ran, its start and its end."""
    ended = np.zeros(stamps.shape[1], stamps.dtype)
    for phase, (step, own) in enumerate(zip(variant.phases, stamps, strict=True)):
        due = np.arange(own.shape[1]) < (1 if step.by_row else own.shape[1])
        for row, tile in np.argwhere(own[..., 0] != due):
            return f"phase {phase} of row {row}, tile {tile} ran {own[row, tile, 0]} times"
        starts, ends = own[:, due, 1], own[:, due, 2]
        if len(odd := np.flatnonzero((ends <= starts).any(1))):
            return f"phase {phase} of row {odd[0]} did not end"
        if len(odd := np.flatnonzero(starts.min(1) <= ended)):
            return f"phase {phase} of row {odd[0]} began before the one before it had ended"
        ended = ends.max(1)
    return None


def traced(setting: Setting, subject: str) -> tuple[Finding, Finding]:
    """The intermediates and the trace, from the tracing build. That must give the timed one's bits."""
    variant, wrong, disordered, stamped = VARIANTS[subject], [], [], 0
    for case in setting.extent.traced:
        answer = _answer(case, setting.seed)
        for tile in setting.extent.tiles:
            timed, placed = (_Placed(subject, tile, answer.x, setting.device, each) for each in (False, True))
            if not same_bytes(timed.result(), placed.result()):
                wrong.append(f"{_where(case, tile)}, the tracing build has other bits than the timed one.")
            if name := _wrong_intermediate(variant, tile, placed.queue, answer):
                wrong.append(f"{_where(case, tile)}, its {name} are wrong.")
            stamps = placed.queue.stamps.get()[1:].reshape(len(variant.phases), case.rows, -1, 3)
            stamped += int(stamps[..., 0].sum())
            if text := disorder(variant, stamps):
                disordered.append(f"{_where(case, tile)}, {text}.")
    return (
        ("fail", wrong[0]) if wrong else ("pass", f"{len(variant.planes) + 1} kinds agree with float64."),
        ("fail", disordered[0]) if disordered else ("pass", f"{stamped:,} stamps, each once and in order."),
    )


@functools.lru_cache(1)
def _stress_inputs(setting: Setting) -> list[tuple[Any, ...]]:
    found = []
    for number in range(setting.extent.stress_inputs):
        x = Case(cases.KINDS[number % len(cases.KINDS)], *setting.extent.stressed).drawn(
            setting.seed + number
        )
        found.append(
            (x, *(contenders.upload(each, "cupy", setting.device) for each in (x, cases.expected(x))))
        )
    return found


def stress(setting: Setting, subject: str) -> Finding:
    """The inputs take turns at one address, so what a replay leaves behind is wrong for the next."""
    launching, replays, inputs = contenders.launching(), setting.extent.replays, _stress_inputs(setting)
    for tile in setting.tiles(subject):
        placed = _Placed(subject, tile, inputs[0][0], setting.device)
        replay, verdicts = placed.graph(), launching.zeros((replays + 1, 2), np.uint64)
        judge = functools.partial(launching.judge, tile or setting.extent.tiles[0], placed.out)
        launching.fill(placed.out, 0)
        judge(inputs[0][2], verdicts, replays)
        if not verdicts.get()[replays, 0]:
            return "fail", "The checker accepted an output of zeros."
        for number in range(replays):
            _, x, expected = inputs[number % len(inputs)]
            launching.copy(placed.x, x)
            launching.poison(placed.out)
            replay()
            judge(expected, verdicts, number)
        wrong, digests = verdicts.get()[:replays].T
        if len(odd := np.flatnonzero(wrong)):
            return "fail", f"{_where(f'replay {odd[0]:,}', tile)}, {wrong[odd[0]]:,} elements are wrong."
        if len(odd := np.flatnonzero(digests != digests[np.arange(replays) % len(inputs)])):
            return "fail", f"{_where(f'replay {odd[0]:,}', tile)}, the same input gave other bits."
    return "pass", f"{replays:,} replays over {len(inputs)} inputs, after the checker rejected zeros."


def kernel_count(setting: Setting, subject: str) -> Finding:
    variant, x = VARIANTS.get(subject), _answer(Case("normal", *setting.extent.stressed), setting.seed).x
    placed = _Placed(subject, setting.tiles(subject)[0], x, setting.device)
    graph = placed.graph()
    as_graph = not variant or variant.graph
    with tracing.tracing(index_of(setting.device)) as recorder:
        (graph if as_graph else placed.queue)()
    if (trace := recorder.trace).unknown:
        raise Unavailable(trace.unknown)
    text = (
        f"The profiler saw {trace.launches}, {trace.graph_launches} in a graph; the graph has {graph.kernels}"
    )
    agree = (trace.launches, trace.graph_launches) == (graph.kernels, graph.kernels * as_graph)
    if not variant:
        return "pass" if agree and graph.kernels else "fail", f"{text}."
    # How many kernels cuDNN's softmax takes is its own business.
    planned = graph.kernels == variant.launches or (subject == CUDNN and graph.kernels > variant.launches)
    return "pass" if agree and planned else "fail", f"{text}, and the variant should have {variant.launches}."


def exercise(setting: Setting, subject: str, shapes: Sequence[cases.Shape]) -> None:
    """For a sanitizer to watch."""
    for shape in shapes:
        x = _answer(Case("normal", *shape), setting.seed).x
        for tile in setting.tiles(subject):
            _Placed(subject, tile, x, setting.device).result()
