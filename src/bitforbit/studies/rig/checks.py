"""The published diagnostic, on the published design and on our CUDA path. Its seconds are no benchmark."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from bitforbit import audit, rig
from bitforbit.audit.data import trees
from bitforbit.audit.data.sources import fingerprint
from bitforbit.audit.results import provenance
from bitforbit.core import devices
from bitforbit.studies.harness import report as keeping
from bitforbit.studies.rig import scenes
from bitforbit.studies.rig import workloads as works
from bitforbit.studies.rig.published import solver
from bitforbit.studies.rig.results import Count, Diagnostic

COUNTS, TRACE, GUARDS, EQUAL = "counts", "driver's trace", "hash guards", "equal to unwatched"
_PUBLISHED, _CORE = "bitforbit.studies.rig.published", "bitforbit.core.cuda"
_ROW_BYTES, _JACOBIAN_BYTES, _STENCIL_BYTES = 17 * 8, 7 * 8, 13 * 12 * 8

# What may cross the bus beside the inputs. A stage names a sample of the points, and the deviations need one
# table of sums at the end.
_PASS_UP_BYTES, _PASS_DOWN_BYTES, _STAGE_UP_BYTES, _ONCE_DOWN_BYTES = 24 * 8, 72 * 8, 10 << 10, 16 << 10


def _arrays(scene: scenes.Planted) -> list[Any]:
    records = scene.source, scene.target, scene.trajectory
    return [array for each in records for array in vars(each).values() if array is not None]


def _hashes(scene: scenes.Planted) -> dict[str, str]:
    files = {str(each): fingerprint(str(each)) for each in keeping.source_files(*works.SEALED)}
    return files | {"the inputs": trees.freeze(_arrays(scene)).digest}


class _Guards:
    def __init__(self, scene: scenes.Planted) -> None:
        self._scene, self._hashes = scene, _hashes(scene)
        self._commit = provenance.commit_at(Path(__file__).parent)

    def verdict(self) -> audit.Verdict:
        if moved := provenance.changed(self._hashes, _hashes(self._scene)):
            return audit.Verdict("fail", f"Changed: {', '.join(moved[:5])}.")
        if self._commit != provenance.commit_at(Path(__file__).parent):
            return audit.Verdict("inconclusive", "The commit moved, though no source changed.")
        commit = ", and the commit" if self._commit else ""
        return audit.Verdict("pass", f"Unchanged: {len(self._hashes) - 1} source files, the inputs{commit}.")


def _verdict(findings: tuple[str, ...], passed: str) -> audit.Verdict:
    return audit.Verdict("fail", " ".join(findings)) if findings else audit.Verdict("pass", passed)


def _parity(on_gpu: Any, on_cpu: Any) -> dict[str, audit.Verdict]:
    """Taken before the census, which then sees no compiling or loading."""
    equal = trees.freeze(on_gpu).digest == trees.freeze(on_cpu).digest
    return {"equal to the CPU": _verdict(() if equal else ("The bits differ.",), "The same bits.")}


def _census(
    run: Callable[[], Any],
    device: devices.Device,
    watch: Mapping[str, str | audit.Watch],
    expect: Mapping[str, float],
    budget: Mapping[str, float],
    traced: Mapping[str, float],
) -> tuple[list[Count], dict[str, audit.Verdict]]:
    """`traced` limits what the driver saw. It has a census of its own, since many machines cannot trace."""
    with (
        audit.census(budget=traced, device=device.index) as bus,
        audit.census(watch, expect=expect, budget=budget) as seen,
    ):
        result = run()
    counts = [
        Count(each, seen.calls[each], seen.rows.get(each), seen.bytes.get(each), seen.seconds[each])
        for each in watch
    ]
    checks = {COUNTS: _verdict(seen.findings, f"All {len(expect) + len(budget)} limits hold.")}
    if traced and bus.trace.unknown:
        checks[TRACE] = audit.Verdict("not run", bus.trace.unknown)
    elif traced:
        checks[TRACE] = _verdict(bus.findings, f"All {len(traced)} limits hold.")
        counts += [
            Count(f"{way}s, by the driver's trace", bus.gpu[f"{way}s"] or 0, None, bus.gpu[f"{way}_bytes"])
            for way in ("upload", "download")
        ]
    equal = seen.compare(result, run)
    checks[EQUAL] = _verdict(() if equal else seen.findings[-1:], "The same bits.")
    return counts, checks


def of_published(scene: scenes.Planted, device: str, seed: int) -> Diagnostic:
    """The counts must be those that the solver reports of an unwatched run on the CPU."""
    chosen, guards = devices.resolve(device), _Guards(scene)

    def run(on: str = device) -> solver.Answer:
        assert scene.trajectory is not None
        return solver.calibrate(scene.source, scene.target, scene.trajectory, scene.guess(seed=seed), on)

    def method(name: str) -> audit.Watch:
        return audit.Watch(f"{_PUBLISHED}.{name}", rows=lambda self, mount: self.count)

    on_cpu = run("cpu")
    tally, on_gpu = on_cpu.tally, chosen.kind == "cuda"
    watch = {
        "CPU linearisations": method("cpu:Lineariser.linearise"),
        "CPU normal equations": audit.Watch(f"{_PUBLISHED}.cpu:normal_equations", rows=len),
        "CPU residuals": method("cpu:Lineariser.residuals"),
        "CPU matchings": audit.Watch(
            f"{_PUBLISHED}.matching:Map.matched", rows=lambda self, points, *_: points.shape[1]
        ),
    }
    expect = {
        "CPU linearisations": 0 if on_gpu else tally.linearisations,
        "CPU normal equations": tally.linearisations,
        "CPU normal equations.rows": tally.linearised_rows,
        "CPU residuals": tally.trials,
    }
    traced = {}
    if on_gpu:
        watch |= {
            "GPU linearisations": method("cuda:Lineariser.linearise"),
            "uploads of rows": audit.Watch(
                f"{_PUBLISHED}.cuda:Lineariser.upload",
                rows=lambda self, rows: len(rows.points),
                bytes=lambda self, rows: sum(each.nbytes for each in rows),
            ),
            "downloads": audit.Watch(f"{_CORE}:Gpu.download", bytes=lambda self, array: array.nbytes),
        }
        expect |= {
            "GPU linearisations": tally.linearisations,
            "GPU linearisations.rows": tally.linearised_rows,
            "uploads of rows": tally.matchings,
            "uploads of rows.bytes": _ROW_BYTES * tally.matched_rows,
            "downloads.bytes": _JACOBIAN_BYTES * tally.linearised_rows,
        }
        traced = {
            "launches": tally.linearisations,
            "upload_bytes": expect["uploads of rows.bytes"] + _STENCIL_BYTES * tally.linearisations,
            "download_bytes": expect["downloads.bytes"],
        }
    parity = _parity(run(), on_cpu) if on_gpu else {}
    counts, checks = _census(run, chosen, watch, expect, {}, traced)
    checks |= parity | {GUARDS: guards.verdict()}
    return Diagnostic(works.PUBLISHED, device, len(scene.target), counts, checks)


def of_ours(scene: scenes.Planted, device: str, seed: int) -> Diagnostic:
    """The points go up once, and a few dozen numbers come down a pass."""
    guards = _Guards(scene)

    def run(on: str = device) -> tuple[str, int]:
        result = rig.calibrate(scene.source, scene.target, scene.trajectory, scene.guess(seed=seed), on)
        return result.digest, result.iterations

    engine = "bitforbit.rig.backends.cpu.backend:Engine"
    with audit.census({"passes": f"{engine}.evaluate", "stages": f"{engine}.begin"}) as first:
        on_cpu = run("cpu")
    passes = first.calls["passes"]
    inputs = sum(each.nbytes for each in _arrays(scene))
    up = inputs + _PASS_UP_BYTES * passes + _STAGE_UP_BYTES * first.calls["stages"]
    down = _PASS_DOWN_BYTES * passes + _ONCE_DOWN_BYTES
    watch: dict[str, str | audit.Watch] = {
        "GPU passes": "bitforbit.rig.backends.cuda.backend:Engine.evaluate",
        "CPU passes": f"{engine}.evaluate",
        "launches": f"{_CORE}:Kernel.__call__",
        "uploads": audit.Watch(f"{_CORE}:Gpu.copy", bytes=lambda self, to, source, nbytes: nbytes),
        "downloads": audit.Watch(f"{_CORE}:Gpu.download", bytes=lambda self, array, **_: array.nbytes),
        "strided downloads": f"{_CORE}:Gpu.download_columns",
        "host buffers that kernels reach": f"{_CORE}:Gpu.mapped",  # Not even a trace sees their traffic.
    }
    expect = {
        "GPU passes": passes,
        "CPU passes": 0,
        "strided downloads": 0,
        "host buffers that kernels reach": 0,
    }
    budget = {"uploads.bytes": up, "downloads.bytes": down}
    traced = {"upload_bytes": up, "download_bytes": down}
    parity = _parity(run(), on_cpu)
    counts, checks = _census(run, devices.resolve(device), watch, expect, budget, traced)
    checks |= parity | {GUARDS: guards.verdict()}
    return Diagnostic(works.OURS, device, len(scene.target), counts, checks)
