"""Simulates the tests with the connectome's own signs, and then under each other labelling."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from bitforbit.brain._simulate import simulate
from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.stimuli import Poisson
from bitforbit.brain.vision import labellings, layers
from bitforbit.brain.vision.protocols import Settings
from bitforbit.brain.vision.responses import Outcome, outcome_of
from bitforbit.core.progress import Progress


def outcomes_of(
    cns: Connectome,
    cells: pd.DataFrame,
    stimuli: Mapping[str, Poisson],
    settings: Settings,
    relabel: bool,
    progress: Progress,
    **options: Any,
) -> Iterator[Outcome]:
    """`options` go to `simulate`."""
    options |= {name: settings._request.arguments[name] for name in ("model", "parameters", "seed")}
    # With whole layers driven, proving the other cells silent costs more than it saves.
    options |= {"duration_ms": settings.duration_ms, "all_cells": True, "test_ignition": True}
    distances = {test: layers.distances(cns, stimulus.ids) for test, stimulus in stimuli.items()}
    # Where a layer is within the cap, D repeats A or C.
    first_like = {test: next(t for t in stimuli if _same(stimuli[t], stimuli[test])) for test in stimuli}
    fired: dict[str, np.ndarray] = {}  # by test, with the connectome's own signs

    def series(labelling: str, signed: Connectome, tests: list[str]) -> Iterator[Outcome]:
        label, outcomes = f"Simulating ({labelling})", dict[str, Outcome]()
        for done, test in enumerate(tests):
            progress(label, done, len(tests))
            if first_like[test] == test:
                run = simulate(signed, stimuli[test], **options)
                outcomes[test] = outcome_of(test, labelling, run, cells, distances[test])
                fired.setdefault(test, cns.indices(run.counts["id"]))
            yield replace(outcomes[first_like[test]], test=test)
        progress(label, len(tests), len(tests))

    yield from series(labellings.AS_LABELLED, cns, list(stimuli))
    for labelling, signs in (
        labellings.alternatives(cns, cells["photoreceptors"].to_numpy()) if relabel else ()
    ):
        # A sign acts only through its cell's spikes, so the other tests would repeat bit for bit.
        changed = signs != cns.signs
        if tests := [test for test in stimuli if changed[fired[first_like[test]]].any()]:
            yield from series(labelling, labellings.with_signs(cns, signs), tests)


def _same(one: Poisson, other: Poisson) -> bool:
    return np.array_equal(one.ids, other.ids) and np.array_equal(one.hz, other.hz)
