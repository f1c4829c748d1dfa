"""Runs the tests, as labelled and then under each other labelling."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from bitforbit.brain._simulate import simulate
from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.stimuli import Poisson
from bitforbit.brain.vision import layers, sign_rules
from bitforbit.brain.vision.protocols import Settings
from bitforbit.brain.vision.responses import Outcome, outcome_of
from bitforbit.core.progress import Progress


@dataclass
class Bench:
    """One connectome's tests on one device."""

    cns: Connectome
    cells: pd.DataFrame
    stimuli: Mapping[str, Poisson]
    settings: Settings
    device: str
    threads: int | None
    progress: Progress
    _distances: dict[str, np.ndarray] = field(default_factory=dict)

    def outcomes(self, relabel: bool) -> Iterator[Outcome]:
        given = self._series(sign_rules.AS_LABELLED, self.cns, list(self.stimuli))
        yield from (outcome for outcome, _ in given.values())
        if not relabel:
            return
        for labelling, signs in sign_rules.alternatives(self.cns, self.cells["photoreceptors"].to_numpy()):
            # A sign acts only through its cell's spikes, so the other tests would repeat bit for bit.
            changed = signs != self.cns.signs
            if tests := [test for test, (_, fired) in given.items() if changed[fired].any()]:
                other = self._series(labelling, sign_rules.with_signs(self.cns, signs), tests)
                yield from (outcome for outcome, _ in other.values())

    def _series(
        self, labelling: str, cns: Connectome, tests: list[str]
    ) -> dict[str, tuple[Outcome, np.ndarray]]:
        """Each test's outcome, and the indices of the cells that fired."""
        label, found = f"Simulating ({labelling})", dict[str, tuple[Outcome, np.ndarray]]()
        for done, test in enumerate(tests):
            self.progress(label, done, len(tests))
            # Under the cap, D repeats A and C.
            if twin := next((each for each in found if _same(self.stimuli[each], self.stimuli[test])), None):
                found[test] = replace(found[twin][0], test=test), found[twin][1]
            else:
                found[test] = self._run(labelling, cns, test)
        self.progress(label, len(tests), len(tests))
        return found

    def _run(self, labelling: str, cns: Connectome, test: str) -> tuple[Outcome, np.ndarray]:
        settings, stimulus = self.settings, self.stimuli[test]
        run = simulate(
            cns,
            stimulus,
            settings.duration_ms,
            model=settings.model,
            parameters=settings.parameters,
            seed=settings.seed,
            device=self.device,
            threads=self.threads,
            all_cells=True,  # With whole layers driven, proving the rest silent costs more than it saves.
        )
        if test not in self._distances:
            self._distances[test] = layers.distances(cns, stimulus.ids)
        outcome = outcome_of(test, labelling, run, self.cells, self._distances[test])
        return outcome, cns.indices(run.counts["id"])


def _same(one: Poisson, other: Poisson) -> bool:
    return np.array_equal(one.ids, other.ids) and np.array_equal(one.hz, other.hz)
