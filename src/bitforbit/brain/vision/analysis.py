"""The visual audit, from populations to warnings."""

import time
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from bitforbit.brain._simulate import check_connectome
from bitforbit.brain.connectome.annotations import ANNOTATIONS
from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.models.parameters import Parameters
from bitforbit.brain.vision import caveats, connectivity, layers, protocols
from bitforbit.brain.vision.dynamics import Bench
from bitforbit.brain.vision.populations import Population, populations_of, visual_ids
from bitforbit.brain.vision.result import VisualAudit
from bitforbit.core import devices, memory, pool
from bitforbit.core.progress import Progress, quiet


def visual_audit(
    connectome: Connectome,
    *,
    photoreceptors: Any = None,
    optic: Any = None,
    projection: Any = None,
    descending: Any = None,
    motor: Any = None,
    duration_ms: float = 100,
    hz: float = 50,
    cap: int = 25_000,
    relabel: bool = True,
    model: str = "malecns",
    parameters: Parameters | Mapping[str, float] | None = None,
    seed: int = 0,
    device: str = "auto",
    threads: int | None = None,
    progress: Progress | None = None,
) -> VisualAudit:
    """Sort a connectome into visual layers, count the edges between them, and run tests A to D.

    Device and threads never change the result.

    Args:
        photoreceptors, optic, projection, descending, motor: a selection or ids, in place of the rules
            that find these cells in MaleCNS and FlyWire.
        duration_ms: of each test.
        hz: the Poisson input of tests A, C and D.
        cap: the most cells of a layer that test D stimulates. The seed chooses them.
        relabel: repeat the tests with other signs for photoreceptors and for mute cells.
        model, parameters, seed, device, threads: as for `simulate`.
    """
    began, progress = time.perf_counter(), progress or quiet
    check_connectome(connectome)
    settings = protocols.Settings.checked(model, parameters, seed, duration_ms, hz, cap)
    chosen, threads = devices.resolve(device), pool.thread_count(threads)
    named = {
        "photoreceptors": photoreceptors,
        "optic": optic,
        "projection": projection,
        "descending": descending,
        "motor": motor,
    }
    neurons = connectome.neurons[["id", *ANNOTATIONS, "sign"]]
    populations = populations_of(connectome, neurons, named)
    with pool.default_float_mode():
        progress("Finding layers", 0, 0)
        cells = _placed(connectome, neurons, populations)
        layer_edges = connectivity.edges_between(connectome, cells["layer"].array, progress)
        region_edges = connectivity.edges_between(connectome, cells["region"].array, progress)
        stimuli = dict(protocols.stimuli_of(cells, settings))
        picked = [each.ids for test, each in stimuli.items() if test.startswith("D")]
        cells["in_test_d"] = np.isin(connectome.ids, np.concatenate(picked))
        bench = Bench(connectome, cells, stimuli, settings, chosen.name, threads, progress)
        outcomes = tuple(bench.outcomes(relabel))
    return VisualAudit(
        connectome=connectome,
        settings=settings,
        relabelled=bool(relabel),
        populations=populations,
        cells=cells,
        layer_edges=layer_edges,
        region_edges=region_edges,
        stimuli=stimuli,
        outcomes=outcomes,
        warnings=caveats.warnings_of(connectome, cells, outcomes),
        notes=(*caveats.notes_of(connectome, populations, cells), *connectome.source.notes),
        device=chosen.name,
        device_description=chosen.description,
        threads=threads if chosen.kind == "cpu" else 1,
        wall_s=time.perf_counter() - began,
        peak_host_bytes=memory.peak_host_bytes(),
    )


def _placed(cns: Connectome, neurons: pd.DataFrame, populations: Mapping[str, Population]) -> pd.DataFrame:
    flags = {name: np.isin(cns.ids, each.ids) for name, each in populations.items()}
    distance = layers.distances(cns, populations["photoreceptors"].ids)
    return neurons.assign(
        **flags,
        distance=distance,
        layer=layers.layers_of(distance, np.isin(cns.ids, visual_ids(populations))),
        region=layers.regions_of(neurons["type"], flags["optic"]),
    )
