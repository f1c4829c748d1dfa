"""The checks that look at results: outputs, intermediates, traces, stress replays and kernel counts.

Each is a job for a worker, on one subject: a variant, or ours on a device.
"""

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from bitforbit.audit import tracing
from bitforbit.audit.data.frameworks import FRAMEWORKS
from bitforbit.core.devices import index_of
from bitforbit.studies.harness.isolation import Unavailable
from bitforbit.studies.harness.study import OURS
from bitforbit.studies.softmax import implementations, workloads
from bitforbit.studies.softmax.baselines.variants import CUDNN, VARIANTS, Plane, Variant
from bitforbit.studies.softmax.implementations import launch
from bitforbit.studies.softmax.results import OURS_ON_CPU, OURS_ON_GPU, Finding, Output
from bitforbit.studies.softmax.workloads import Case, Errors, Setting, digest

GPU_SUBJECTS = (*VARIANTS, OURS_ON_GPU)


def _tiles(setting: Setting, subject: str) -> tuple[int, ...]:
    return setting.sizes.tiles if subject in VARIANTS else (0,)


class _Expected:
    """The answer to a case in float64. Most variants give the same bits, so each result is compared once."""

    def __init__(self, case: Case, seed: int) -> None:
        self.x = case.drawn(seed)
        self.digest, self._checked = digest(self.x), dict[tuple[str, str], Any]()

    def once(self, what: str, got: np.ndarray, check: Callable[[], Any]) -> tuple[str, Any]:
        if (key := (what, digest(got))) not in self._checked:
            self._checked[key] = check()
        return key[1], self._checked[key]

    @functools.cached_property
    def exponentials(self) -> np.ndarray:
        return workloads.exponentials(self.x)

    @functools.cached_property
    def expected(self) -> np.ndarray:
        return self.exponentials / self.exponentials.sum(1, keepdims=True)

    def excess(self, plane: Plane, tile: int, got: np.ndarray) -> float:
        x, starts = self.x, np.arange(0, self.x.shape[1], tile)
        match plane:
            case Plane.TILE_MAX:
                return workloads.excess(got, np.maximum.reduceat(x, starts, 1).astype(np.float64), 0, 0)
            case Plane.USED_MAX:
                return workloads.excess(got, x.max(1, keepdims=True).astype(np.float64), 0, 0)
            case Plane.TILE_SQUARES:
                return workloads.excess(got, np.add.reduceat(np.square(x, dtype=np.float64), starts, 1), 0)
            case Plane.USED_SCALE:
                return workloads.excess(got, workloads.row_scales(x), 0)
            case Plane.TILE_SUM:
                return workloads.excess(got, np.add.reduceat(self.exponentials, starts, 1))
        return workloads.excess(got, self.exponentials.sum(1, keepdims=True), 0)


_expected = functools.lru_cache(32)(_Expected)


class _Prepared:
    """A subject with its input and poisoned buffers. `queue` makes its launches, and `run` may be a graph."""

    def __init__(self, subject: str, tile: int, host: np.ndarray, device: str, traces: bool = False) -> None:
        self.device = device = "cpu" if subject == OURS_ON_CPU else device
        self._arrays = FRAMEWORKS[implementations.library(subject, device)]
        self.x = implementations.upload(host, self._arrays.name, device)
        self.out = self._arrays.module.empty(host.shape, host.dtype)
        self.queue: Any
        buffers = [self.out]
        if subject in VARIANTS:
            self.queue = launch.Launches(VARIANTS[subject], tile, self.x, self.out, traces)
            self.run, buffers = self.queue.runner(), [self.out, self.queue.stats, self.queue.spare]
        else:
            ours = implementations.function(OURS, workloads.RMS, device)
            self.run = self.queue = functools.partial(ours, self.x, out=self.out)
        for buffer in buffers:
            implementations.poison(buffer)

    def graph(self) -> Any:
        self.queue()  # Compiling must not fall into the capture.
        return launch.Graph(index_of(self.device), self.queue)

    def result(self) -> np.ndarray:
        self.run()
        return self._arrays.to_host(self.out)

    def input_is(self, host: np.ndarray) -> bool:
        return self._arrays.is_unchanged(self.x, host)


def _where(case: object, tile: int) -> str:
    return f"On {case}" + (f" with tiles of {tile:,}" if tile else "")


def outputs(setting: Setting, subject: str) -> tuple[Finding, list[Output]]:
    found, problems = [], []
    for case in setting.sizes.cases:
        answer = _expected(case, setting.seed)
        for tile in _tiles(setting, subject):
            prepared = _Prepared(subject, tile, answer.x, setting.device)
            got = prepared.result()
            hashed, errors = answer.once("out", got, functools.partial(Errors.of, got, answer.expected))
            found.append(Output(str(case), subject, tile, answer.digest, hashed, errors))
            if not prepared.input_is(answer.x):
                problems.append(f"{_where(case, tile)}, it changed its input.")
            if not errors.ok:
                problems.append(f"{_where(case, tile)}, {errors}.")
    worst = max(output.errors.row_l1 for output in found)
    passed = f"Right on {len(found)} cases. The worst row L1 error is {worst:.2g}."
    return ("fail", problems[0]) if problems else ("pass", passed), found


def bitwise_groups(found: Iterable[Output]) -> dict[str, Finding]:
    """Compare the variants that share an order of addition with the majority, and our GPU with our CPU."""
    members: dict[tuple[str, int], dict[str, str]] = {}
    for output in found:
        if output.subject not in VARIANTS or VARIANTS[output.subject].shares_order:
            members.setdefault((output.case, output.tile), {})[output.subject] = output.digest
    verdicts: dict[str, Finding] = {}
    for (case, tile), digests in members.items():
        usual = digests.get(OURS_ON_CPU) or Counter(digests.values()).most_common(1)[0][0]
        others = "the other variants'" if tile else "the CPU's"
        for subject, bits in digests.items():
            if bits != usual:
                verdicts[subject] = "fail", f"{_where(case, tile)}, its bits are not {others}."
            elif len(digests) == 1:
                verdicts.setdefault(subject, ("inconclusive", "There was nothing to compare it with."))
            else:
                verdicts.setdefault(subject, ("pass", f"Its bits are {others} on every case."))
    verdicts.pop(OURS_ON_CPU, None)
    return verdicts


_PLANE_NAMES = {
    Plane.TILE_MAX: "tile maxima", Plane.TILE_SQUARES: "tile sums of squares", Plane.TILE_SUM: "tile sums",
    Plane.USED_MAX: "row maxima", Plane.USED_SCALE: "row scales", Plane.USED_SUM: "row sums",
}  # fmt: skip


def _wrong_intermediate(variant: Variant, tile: int, launches: Any, answer: _Expected) -> str | None:
    stats, spare, x = launches.stats.get(), launches.spare.get(), answer.x
    for plane in variant.planes:
        check = functools.partial(answer.excess, plane, tile, stats[plane])
        if answer.once(f"{plane.name} {tile}", stats[plane], check)[1] > 1:
            return _PLANE_NAMES[plane]
    name = "scaled values" if variant.family == CUDNN else "exponentials"
    wanted = x * workloads.row_scales(x) if variant.family == CUDNN else answer.exponentials
    return name if answer.once(name, spare, lambda: workloads.excess(spare, wanted))[1] > 1 else None


def ordering_error(variant: Variant, stamps: np.ndarray) -> str | None:
    """Find a phase that ran out of order, or not once. `stamps[phase, row, tile]` is (runs, start, end)."""
    ended = np.zeros(stamps.shape[1], stamps.dtype)
    for phase, (step, marks) in enumerate(zip(variant.phases, stamps, strict=True)):
        due = np.arange(marks.shape[1]) < (1 if step.by_row else marks.shape[1])
        for row, tile in np.argwhere(marks[..., 0] != due):
            return f"phase {phase} of row {row}, tile {tile} ran {marks[row, tile, 0]} times"
        starts, ends = marks[:, due, 1], marks[:, due, 2]
        if len(bad := np.flatnonzero((ends <= starts).any(1))):
            return f"phase {phase} of row {bad[0]} did not end"
        if len(bad := np.flatnonzero(starts.min(1) <= ended)):
            return f"phase {phase} of row {bad[0]} began before the one before it had ended"
        ended = ends.max(1)
    return None


def traced(setting: Setting, subject: str) -> tuple[Finding, Finding]:
    """Check the intermediates and the phases' order in the tracing build, and that it changes no bit."""
    variant, wrong, disordered, stamped = VARIANTS[subject], [], [], 0
    for case in setting.sizes.traced:
        answer = _expected(case, setting.seed)
        for tile in setting.sizes.tiles:
            timed, prepared = (_Prepared(subject, tile, answer.x, setting.device, on) for on in (False, True))
            if timed.result().tobytes() != prepared.result().tobytes():
                wrong.append(f"{_where(case, tile)}, the tracing build has other bits than the timed one.")
            if name := _wrong_intermediate(variant, tile, prepared.queue, answer):
                wrong.append(f"{_where(case, tile)}, its {name} are wrong.")
            stamps = prepared.queue.stamps.get()[1:].reshape(len(variant.phases), case.rows, -1, 3)
            stamped += int(stamps[..., 0].sum())
            if text := ordering_error(variant, stamps):
                disordered.append(f"{_where(case, tile)}, {text}.")
    return (
        ("fail", wrong[0]) if wrong else ("pass", f"{len(variant.planes) + 1} kinds agree with float64."),
        ("fail", disordered[0]) if disordered else ("pass", f"{stamped:,} stamps, each once and in order."),
    )


@functools.lru_cache(1)
def _stress_inputs(setting: Setting) -> list[tuple[Any, ...]]:
    """Each input on the host, then it and its answer on the GPU."""
    sizes, kinds = setting.sizes, workloads.KINDS
    cases = [Case(kinds[i % len(kinds)], *sizes.stressed) for i in range(sizes.stress_inputs)]
    hosts = (case.drawn(setting.seed + i) for i, case in enumerate(cases))
    upload = functools.partial(implementations.upload, arrays="cupy", device=setting.device)
    return [(x, upload(x), upload(workloads.expected(x))) for x in hosts]


def stress(setting: Setting, subject: str) -> Finding:
    """Replay a graph many times. Inputs alternate at one address, so that stale state gives wrong results."""
    replays, inputs = setting.sizes.replays, _stress_inputs(setting)
    for tile in _tiles(setting, subject):
        prepared = _Prepared(subject, tile, inputs[0][0], setting.device)
        replay, verdicts = prepared.graph(), launch.zeros((replays + 1, 2), np.uint64)
        check = functools.partial(launch.compare, tile or setting.sizes.tiles[0], prepared.out)
        launch.fill(prepared.out, 0)
        check(inputs[0][2], verdicts, replays)
        if not verdicts.get()[replays, 0]:
            return "fail", "The checker accepted an output of zeros."
        for number in range(replays):
            _, x, expected = inputs[number % len(inputs)]
            launch.copy(prepared.x, x)
            launch.poison(prepared.out)
            replay()
            check(expected, verdicts, number)
        wrong, digests = verdicts.get()[:replays].T
        if len(bad := np.flatnonzero(wrong)):
            return "fail", f"{_where(f'replay {bad[0]:,}', tile)}, {wrong[bad[0]]:,} elements are wrong."
        if len(bad := np.flatnonzero(digests != digests[np.arange(replays) % len(inputs)])):
            return "fail", f"{_where(f'replay {bad[0]:,}', tile)}, the same input gave other bits."
    return "pass", f"{replays:,} replays over {len(inputs)} inputs, after the checker rejected zeros."


def kernel_count(setting: Setting, subject: str) -> Finding:
    variant, x = VARIANTS.get(subject), _expected(Case("normal", *setting.sizes.stressed), setting.seed).x
    prepared = _Prepared(subject, _tiles(setting, subject)[0], x, setting.device)
    graph = prepared.graph()
    as_graph = not variant or variant.graph
    with tracing.tracing(index_of(setting.device)) as recorder:
        (graph if as_graph else prepared.queue)()
    if (trace := recorder.trace).unknown:
        raise Unavailable(trace.unknown)
    text = f"The profiler saw {trace.launches}, {trace.graph_launches} in graphs; a graph has {graph.kernels}"
    agree = (trace.launches, trace.graph_launches) == (graph.kernels, graph.kernels * as_graph)
    if not variant:
        return "pass" if agree and graph.kernels else "fail", f"{text}."
    # How many kernels cuDNN's softmax takes is up to cuDNN.
    planned = graph.kernels == variant.launches or (subject == CUDNN and graph.kernels > variant.launches)
    return "pass" if agree and planned else "fail", f"{text}, and the variant should have {variant.launches}."


def exercise(setting: Setting, subject: str, shapes: Sequence[workloads.Shape]) -> None:
    """Run a subject, for a sanitizer to watch."""
    for shape in shapes:
        x = _expected(Case("normal", *shape), setting.seed).x
        for tile in _tiles(setting, subject):
            _Prepared(subject, tile, x, setting.device).result()
