"""The audit of our bits, and the published diagnostic: a census of calls and bytes, not of times."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bitforbit import audit, rig
from bitforbit.audit.data import trees
from bitforbit.audit.data.sources import fingerprint
from bitforbit.audit.results import provenance
from bitforbit.core import devices
from bitforbit.core.text import counted
from bitforbit.studies.harness.study import OURS, source_files
from bitforbit.studies.rig import scenes
from bitforbit.studies.rig.published import solver
from bitforbit.studies.rig.results import Count, Diagnostic, RigStudy
from bitforbit.studies.rig.workloads import OFFSET_S, PUBLISHED

COUNTS, TRACE, GUARDS, EQUAL = "counts", "driver's trace", "hash guards", "equal to unwatched"
_PUBLISHED, _CORE = "bitforbit.studies.rig.published", "bitforbit.core.cuda"
_ROW_BYTES, _JACOBIAN_BYTES, _STENCIL_BYTES = 17 * 8, 7 * 8, 13 * 12 * 8

# What may cross the bus beside the inputs. A stage names a sample of the points, and the deviations need one
# table of sums at the end.
_PASS_UP_BYTES, _PASS_DOWN_BYTES, _STAGE_UP_BYTES, _ONCE_DOWN_BYTES = 24 * 8, 72 * 8, 10 << 10, 16 << 10
_CHECKS = ("values", "inputs", "addresses", "poison", "calls", "processes")
_THREADS = (1, 2, 3, 7)


def _inputs(points: int, rng: np.random.Generator) -> tuple[np.ndarray | None, ...]:
    seed = int(rng.integers(2**31))
    scene = scenes.planted(points, seed, offset_s=OFFSET_S, outliers=0.05)
    assert scene.trajectory is not None
    clouds = scene.source.points, scene.source.times, scene.target.points, scene.target.times
    return *clouds, scene.trajectory.times, scene.trajectory.poses, scene.guess(seed=seed)


def _calibrated(device: str, threads: int | None, *arrays: np.ndarray) -> dict[str, Any]:
    source, target, trajectory = rig.Cloud(*arrays[:2]), rig.Cloud(*arrays[2:4]), rig.Trajectory(*arrays[4:6])
    result = rig.calibrate(source, target, trajectory, arrays[6], device, threads)
    if not result.converged:  # Failures could agree in every bit.
        raise ArithmeticError(f"not converged: {result.doubt}")
    return {name: getattr(result, name) for name in ("transform", "offset_s", "covariance", "digest")}


def bits(study: RigStudy) -> None:
    """Every device and thread count must give the reference's bits."""
    candidates = {}
    for device in study.devices:
        for threads in sorted({*_THREADS, study.threads}) if device == "cpu" else [None]:
            name = f"CPU, {counted(threads, 'thread')}" if threads else "GPU"
            function = partial(_calibrated, device, threads)
            candidates[name] = audit.Candidate(function, device=device, arrays="numpy")
    inputs = partial(_inputs, study.sizes.audited_points)
    study.audit_bits(partial(_calibrated, "reference", None), candidates, inputs, _CHECKS)


def _arrays(scene: scenes.Planted) -> list[Any]:
    records = scene.source, scene.target, scene.trajectory
    return [array for record in records for array in vars(record).values() if array is not None]


def _verdict(findings: tuple[str, ...], passed: str) -> audit.Verdict:
    return audit.Verdict("fail", " ".join(findings)) if findings else audit.Verdict("pass", passed)


class _Census:
    """One solver on one scene. Its sources, inputs and commit must not change from now until `take` ends."""

    def __init__(self, solver: str, device: str, scene: scenes.Planted) -> None:
        self._solver, self._device, self._scene = solver, device, scene
        self._hashes, self._commit = self._provenance()

    def _provenance(self) -> tuple[dict[str, str], Any]:
        files = {str(path): fingerprint(str(path)) for path in source_files("rig")}
        hashes = files | {"the inputs": trees.freeze(_arrays(self._scene)).digest}
        return hashes, provenance.commit_at(Path(__file__).parent)

    def _guards(self) -> audit.Verdict:
        hashes, commit = self._provenance()
        if changed := provenance.changed(self._hashes, hashes):
            return audit.Verdict("fail", f"Changed: {', '.join(Path(name).name for name in changed[:5])}.")
        if commit != self._commit:
            return audit.Verdict("inconclusive", "The commit moved, though no source changed.")
        also = ", and the commit" if commit else ""
        return audit.Verdict("pass", f"Unchanged: {len(hashes) - 1} source files, the inputs{also}.")

    def take(
        self, run: Callable[[], Any], on_cpu: Any, watch: Mapping[str, str | audit.Watch],
        expect: Mapping[str, float], budget: Mapping[str, float], traced: Mapping[str, float],
    ) -> Diagnostic:  # fmt: skip
        """`traced` limits what the driver saw, in a census of its own, since many machines cannot trace."""
        checks = {}
        if self._device != "cpu":  # This comes first, so that the census sees no compiling or loading.
            equal = trees.freeze(run()).digest == trees.freeze(on_cpu).digest
            checks["equal to the CPU"] = _verdict(() if equal else ("The bits differ.",), "The same bits.")
        with (
            audit.census(budget=traced, device=devices.resolve(self._device).index) as bus,
            audit.census(watch, expect=expect, budget=budget) as seen,
        ):
            result = run()
        counts = [
            Count(w, seen.calls[w], seen.rows.get(w), seen.bytes.get(w), seen.seconds[w]) for w in watch
        ]
        checks[COUNTS] = _verdict(seen.findings, f"All {len(expect) + len(budget)} limits hold.")
        if traced and bus.trace.unknown:
            checks[TRACE] = audit.Verdict("not run", bus.trace.unknown)
        elif traced:
            checks[TRACE] = _verdict(bus.findings, f"All {len(traced)} limits hold.")
            for way in "upload", "download":
                calls, moved = bus.gpu[f"{way}s"] or 0, bus.gpu[f"{way}_bytes"]
                counts.append(Count(f"{way}s, by the driver's trace", calls, None, moved))
        checks[EQUAL] = _verdict(() if seen.compare(result, run) else seen.findings[-1:], "The same bits.")
        checks[GUARDS] = self._guards()
        return Diagnostic(self._solver, self._device, len(self._scene.target), counts, checks)


def of_published(scene: scenes.Planted, device: str, seed: int) -> Diagnostic:
    """The counts must be those that the solver reports of an unwatched run on the CPU."""
    census = _Census(PUBLISHED, device, scene)

    def run(on: str = device) -> solver.Answer:
        assert scene.trajectory is not None
        return solver.calibrate(scene.source, scene.target, scene.trajectory, scene.guess(seed=seed), on)

    def method(name: str) -> audit.Watch:
        return audit.Watch(f"{_PUBLISHED}.{name}", rows=lambda self, mount: self.count)

    on_cpu = run("cpu")
    tally, on_gpu = on_cpu.tally, device != "cpu"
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
                bytes=lambda self, rows: sum(array.nbytes for array in rows),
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
        uploaded = expect["uploads of rows.bytes"] + _STENCIL_BYTES * tally.linearisations
        traced = {"launches": tally.linearisations, "upload_bytes": uploaded}
        traced["download_bytes"] = expect["downloads.bytes"]
    return census.take(run, on_cpu, watch, expect, {}, traced)


def of_ours(scene: scenes.Planted, device: str, seed: int) -> Diagnostic:
    """The points go up once, and a few dozen numbers come down a pass."""
    census = _Census(OURS, device, scene)

    def run(on: str = device) -> tuple[str, int]:
        result = rig.calibrate(scene.source, scene.target, scene.trajectory, scene.guess(seed=seed), on)
        return result.digest, result.iterations

    engine = "bitforbit.rig.backends.cpu.backend:Backend"
    with audit.census({"passes": f"{engine}.evaluate", "stages": f"{engine}.begin"}) as first:
        on_cpu = run("cpu")
    passes = first.calls["passes"]
    inputs = sum(array.nbytes for array in _arrays(scene))
    up = inputs + _PASS_UP_BYTES * passes + _STAGE_UP_BYTES * first.calls["stages"]
    down = _PASS_DOWN_BYTES * passes + _ONCE_DOWN_BYTES
    watch: dict[str, str | audit.Watch] = {
        "GPU passes": "bitforbit.rig.backends.cuda.backend:Backend.evaluate",
        "CPU passes": f"{engine}.evaluate",
        "launches": f"{_CORE}:Kernel.__call__",
        "uploads": audit.Watch(f"{_CORE}:Gpu.copy", bytes=lambda self, to, source, nbytes: nbytes),
        "downloads": audit.Watch(f"{_CORE}:Gpu.download", bytes=lambda self, array, **_: array.nbytes),
        "strided downloads": f"{_CORE}:Gpu.download_columns",
        "host buffers that kernels reach": f"{_CORE}:Gpu.mapped",  # Not even a trace sees their traffic.
    }
    expect = dict.fromkeys(["CPU passes", "strided downloads", "host buffers that kernels reach"], 0)
    budget = {"uploads.bytes": up, "downloads.bytes": down}
    traced = {"upload_bytes": up, "download_bytes": down}
    return census.take(run, on_cpu, watch, {"GPU passes": passes, **expect}, budget, traced)
