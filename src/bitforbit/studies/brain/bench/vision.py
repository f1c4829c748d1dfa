"""The workloads of `brain bench --vision`: a brain whose optic lobes are graded, and flyvis's network."""

import hashlib
from collections.abc import Iterator
from functools import partial

import numpy as np

from bitforbit import brain
from bitforbit.core import rng
from bitforbit.core.devices import Device
from bitforbit.studies.brain.bench.results import Bench, Row
from bitforbit.studies.brain.workloads import LIVING, load_on
from bitforbit.studies.harness.study import OURS
from bitforbit.studies.harness.timing import repeated

GRADED = "superclass=ol_sensory|ol_intrinsic|visual_projection"
FPS, FRAME = 100, (48, 96)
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
