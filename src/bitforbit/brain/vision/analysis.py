"""The entry point of the visual audit."""

import time
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from bitforbit.brain._simulate import check_signs
from bitforbit.brain.connectome.annotations import ANNOTATIONS
from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.graded.cells import Graded
from bitforbit.brain.graded.flyvis import Flyvis
from bitforbit.brain.models.choice import Chosen
from bitforbit.brain.models.parameters import Parameters
from bitforbit.brain.vision import caveats, connectivity, layers, protocols
from bitforbit.brain.vision.dynamics import outcomes_of
from bitforbit.brain.vision.graded import prepared
from bitforbit.brain.vision.populations import NAMEABLE, Population, populations_of, visual_ids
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
    graded: Graded | Flyvis | bool = False,
    columns: Any = None,
    model: Chosen | None = None,
    parameters: Parameters | Mapping[str, Any] | None = None,
    seed: int = 0,
    device: str = "auto",
    threads: int | None = None,
    progress: Progress | None = None,
) -> VisualAudit:
    """Sort a connectome into visual layers, count the edges between them, and see how far activity spreads.

    Layers go by distance from the photoreceptors. Tests A to D each drive one layer with Poisson input, for
    one trial from rest, and are tested for ignition. The device and threads never change a finding.

    Args:
        connectome: The wiring, from `load` or `synthetic`.
        photoreceptors: The cells at which the layers start, as a selection or ids. This and the next four
            replace the rules that find each population in MaleCNS and FlyWire.
        optic: The optic interneurons.
        projection: The visual projection neurons.
        descending: The descending neurons.
        motor: The motor neurons.
        duration_ms: The length of each test in ms, at most a million steps.
        hz: The input rate of tests A, C and D, in Hz.
        cap: The most cells of a layer that test D stimulates. The seed chooses them.
        relabel: Whether to repeat the tests with other signs for photoreceptors and for mute cells.
        graded: The graded cells of test E, which shows them edges and discs. A `Flyvis` gives its parameters
            to the cells of its types. True makes the photoreceptors and optic interneurons graded, with
            `Graded`'s defaults, as does giving `columns` alone. False leaves the test out.
        columns: The table of the eyes' columns, as for `Eyes`, if the connectome does not have them.
        model: A neuron model, as for `simulate`. None means the one published for this connectome.
        parameters: The model's parameters to change, as for `simulate`.
        seed: The seed of the random input.
        device: "auto", "cpu", "cuda", "cuda:N" or "reference".
        threads: The number of CPU threads. None uses every core.
        progress: Called with a label, the work done and the total work.

    Returns:
        The findings.

    Raises:
        bitforbit.Error: No photoreceptors are found, no cell has a sign, or an argument is invalid.

    Examples:
        >>> from bitforbit import brain
        >>> audit = brain.visual_audit(brain.synthetic(500, 4000), duration_ms=20, relabel=False)
        >>> audit.outcome("A").downstream.spikes  # Photoreceptors inhibit.
        0
    """
    began, progress = time.perf_counter(), progress or quiet
    check_signs(connectome)
    model = connectome.model if model is None else model
    settings = protocols.settings_of(model, parameters, seed, duration_ms, hz, cap)
    chosen, threads = devices.resolve(device), pool.thread_count(threads)
    named = dict(zip(NAMEABLE, (photoreceptors, optic, projection, descending, motor), strict=True))
    neurons = connectome.neurons[["id", *ANNOTATIONS, "sign"]]
    populations = populations_of(connectome, neurons, named)
    with pool.default_float_mode():
        wants_e = (graded is not False and graded is not None) or columns is not None
        test_e = (
            prepared(connectome, settings._request, graded or True, columns, populations) if wants_e else None
        )
        progress("Finding layers", 0, 0)
        cells = _annotated(connectome, neurons, populations)
        layer_edges = connectivity.edges_between(connectome, cells["layer"].array, progress)
        region_edges = connectivity.edges_between(connectome, cells["region"].array, progress)
        stimuli = dict(protocols.stimuli_of(cells, settings))
        capped = [stimulus.ids for test, stimulus in stimuli.items() if test.startswith("D")]
        cells["in_test_d"] = np.isin(connectome.ids, np.concatenate(capped))
        options = {"device": chosen.name, "threads": threads}
        outcomes = tuple(outcomes_of(connectome, cells, stimuli, settings, relabel, progress, **options))
        graded_test = test_e(progress, **options) if test_e else None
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
        graded=graded_test,
    )


def _annotated(cns: Connectome, neurons: pd.DataFrame, populations: Mapping[str, Population]) -> pd.DataFrame:
    flags = {name: np.isin(cns.ids, population.ids) for name, population in populations.items()}
    distance = layers.distances(cns, populations["photoreceptors"].ids)
    return neurons.assign(
        **flags,
        distance=distance,
        layer=layers.layers_of(distance, np.isin(cns.ids, visual_ids(populations))),
        region=layers.regions_of(neurons["type"], flags["optic"]),
    )
