"""The workloads of `brain bench --vision`: a brain whose optic lobes are graded, and flyvis's network."""

import hashlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bitforbit import brain
from bitforbit.brain.results.tables import voltages
from bitforbit.core import rng
from bitforbit.core.devices import Device
from bitforbit.studies.brain.baselines import flyvis_network
from bitforbit.studies.brain.bench.results import FLYVIS, LARGEST_DIFFERENCE, Bench, Row
from bitforbit.studies.brain.workloads import LIVING, describe, load_on
from bitforbit.studies.harness.study import OURS
from bitforbit.studies.harness.timing import repeated, timed

GRADED = "superclass=ol_sensory|ol_intrinsic|visual_projection"
FPS, FRAME = 100, (48, 96)
BATCH, _SETTLE_MS = 16, 1000
_MAX_FLYVIS_REPEATS = 2  # A batch takes it most of a minute.
_LATTICE = 28  # columns along each axis of an eye, which gives it about as many as a fly's


def seeing(cns: brain.Connectome) -> brain.Graded:
    """A synthetic brain's visual cells as graded ones. Its photoreceptors are dealt out to the columns."""
    photoreceptors = cns.select("superclass=ol_sensory")
    p, q = np.divmod(np.arange(photoreceptors.size) // 2 % _LATTICE**2, _LATTICE)
    columns = {"id": photoreceptors, "p": p, "q": q, "side": np.resize(["left", "right"], p.size)}
    eyes = brain.Eyes(cns, columns, photoreceptors=photoreceptors)
    return brain.Graded(GRADED, weights=0.002, tau_ms=20, hz_per_unit=2000, eyes=eyes)


def noise_movie(duration_ms: float, seed: int) -> np.ndarray:
    """Random squares of 8 by 8 pixels, which change ten times a second."""
    frames = np.arange(int(np.ceil(duration_ms * FPS / 1000)))[:, None, None] // 10
    y, x = np.indices(FRAME) // 8
    return (rng.philox((frames, y, x, 0), rng.halves(seed))[0] >> 24).astype(np.uint8)


def _digest(run: brain.Run) -> str:
    return hashlib.sha256("".join(run.digests.values()).encode()).hexdigest()


def whole_brain(bench: Bench, cns: brain.Connectome, device: Device) -> Iterator[Row]:
    """A movie on the eyes, with the other cells at rest or alive. The first call also packs and settles."""
    workload, graded = "A movie on graded optic lobes", seeing(cns)
    lobes = cns.subgraph(GRADED)
    for name, model in ("resting", brain.LIF()), (LIVING, load_on(cns, LIVING, bench.seed).lif):
        for ms in bench.durations_ms:
            bench.progress(f"{workload} on {device.name}: {name}, {ms:g} ms", 0, 0)
            call = partial(
                brain.simulate, cns, brain.Light(noise_movie(ms, bench.seed), FPS), ms, model=model,
                graded=graded, seed=bench.seed, device=device.name, threads=bench.threads,
            )  # fmt: skip
            run, samples_s = repeated(call, bench.repeats)
            details = {"graded_cells": lobes.n_neurons, "their_edges": lobes.n_edges}
            yield Row(
                OURS, samples_s, workload=workload, load=name, model="lif", duration_ms=ms,
                device=device.name, spikes=run.n_spikes, digest=_digest(run),
                details=details | {"peak_device_bytes": run.peak_device_bytes},
            )  # fmt: skip


def beside_flyvis(bench: Bench, folder: Path) -> None:
    """Gratings on flyvis's network. Both simulators start settled, and return every cell's v at each step."""
    trained = brain.Flyvis(folder)
    (cns, graded), loading_s = timed(lambda: trained.lattice(settle_ms=_SETTLE_MS))
    bench.facts.update(connectome=describe(cns) | {"generated": True}, loading_s=loading_s, preparing_s={})
    for device in bench.devices:
        bench.rows += _lattice(bench, trained, cns, graded, device)


def _lattice(
    bench: Bench, trained: brain.Flyvis, cns: brain.Connectome, graded: brain.Graded, device: Device
) -> Iterator[Row]:
    eyes, rival, ms = brain.Eyes(cns), None, min(bench.durations_ms)
    if bench.baselines and flyvis_network.is_installed():
        rival = flyvis_network.Network(trained, device.name, graded.step_ms)
    elif bench.baselines and flyvis_network.MISSING not in bench.notes:
        bench.notes.append(flyvis_network.MISSING)
    for batch in 1, BATCH:
        workload, light = "flyvis's network", _gratings(eyes, batch, int(ms // graded.step_ms))
        bench.progress(f"{workload} on {device.name}: {batch} stimuli", 0, 0)
        row = partial(
            Row, workload=workload, load=f"{batch} x gratings", model="graded", duration_ms=ms,
            device=device.name, trials=batch,
        )  # fmt: skip
        options: dict[str, Any] = {"graded": graded, "traces": cns.ids, "device": device.name}

        def ours(light: np.ndarray = light, options: dict[str, Any] = options) -> list[brain.Run]:
            lights = (brain.Light.by_column(frames, 1000 / graded.step_ms) for frames in light)
            return [brain.simulate(cns, each, ms, threads=bench.threads, **options) for each in lights]

        runs, samples_s = repeated(ours, bench.repeats)
        yield row(OURS, samples_s, digest=hashlib.sha256("".join(map(_digest, runs)).encode()).hexdigest())
        if rival:
            theirs, samples_s, cells = _on_flyvis(rival, bench, cns, eyes, light)
            apart = max(
                abs(next(voltages(run))[:, cells] - v).max() for run, v in zip(runs, theirs, strict=True)
            )
            yield row(FLYVIS, samples_s, details={LARGEST_DIFFERENCE: float(apart)})


def _gratings(eyes: brain.Eyes, count: int, steps: int) -> np.ndarray:
    """Square waves in many directions, as [stimulus, step, column]."""
    azimuth, elevation = (eyes.columns[name].to_numpy() for name in ("azimuth_deg", "elevation_deg"))
    slopes, step = np.arange(count)[:, None, None] / 4 - 2, np.arange(steps)[:, None]
    return ((azimuth + slopes * elevation - step / 3) // 20 % 2).astype(np.float32)


def _on_flyvis(
    rival: flyvis_network.Network, bench: Bench, cns: brain.Connectome, eyes: brain.Eyes, light: np.ndarray
) -> tuple[np.ndarray, tuple[float, ...], np.ndarray]:
    """Its voltages and times, and our index of each of its cells."""
    import torch

    torch.set_num_threads(bench.threads)
    cells = rival.cells.merge(cns.neurons[["id", "type", "u", "v"]].astype({"type": str}), how="left")
    columns = eyes.cells.set_index("id")["column"][cells["id"][cells["type"] == "R1"]].to_numpy()
    call = partial(rival.simulate, light[:, :, columns], rival.settled(_SETTLE_MS, len(light)))
    return *repeated(call, min(bench.repeats, _MAX_FLYVIS_REPEATS)), cns.indices(cells["id"])
