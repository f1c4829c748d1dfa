"""One experiment under many silencings, reduced to the counts that a screen needs."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from bitforbit.brain.connectome import Connectome
from bitforbit.brain.parameters import Parameters
from bitforbit.brain.simulation import simulate
from bitforbit.brain.stimuli import Stimulus, whole_numbers
from bitforbit.core.progress import Progress


@dataclass(frozen=True, eq=False)
class Tally:
    counts: np.ndarray  # [silencing, trial, read-out] int64: spikes of all its cells
    first_steps: np.ndarray | None  # the same shape: the step of its first spike, or -1
    spikes: np.ndarray  # [silencing, trial] int64, of all cells
    active: np.ndarray  # [silencing, trial] int64: cells that fired
    device: str


def tally(
    connectome: Connectome,
    stimuli: Stimulus | Iterable[Stimulus] | None,
    duration_ms: float,
    silencings: Sequence[ArrayLike],
    readouts: Sequence[ArrayLike],
    *,
    latencies: bool = False,
    model: str = "malecns",
    parameters: Parameters | Mapping[str, float] | None = None,
    trials: int = 1,
    seed: int = 0,
    device: str = "auto",
    threads: int | None = None,
    progress: Progress | None = None,
) -> Tally:
    """What `simulate(..., silence=each)` gives for each silencing. A read-out is some ids."""
    groups = [np.unique(whole_numbers(each, "A read-out")) for each in readouts]
    counts = np.zeros((len(silencings), trials, len(groups)), np.int64)
    first_steps = np.full_like(counts, -1) if latencies else None
    spikes, active = np.zeros((2, len(silencings), trials), np.int64)
    for number, silenced in enumerate(silencings):
        run = simulate(
            connectome, stimuli, duration_ms, model=model, parameters=parameters, trials=trials, seed=seed,
            device=device, threads=threads, silence=silenced, progress=progress,
            record=np.concatenate([np.zeros(0, np.int64), *groups]) if latencies else "counts",
        )  # fmt: skip
        trial, ids, fired = run.counts.to_numpy().T
        np.add.at(spikes[number], trial, fired)
        np.add.at(active[number], trial, 1)
        for place, group in enumerate(groups):
            own = np.isin(ids, group)
            np.add.at(counts[number, :, place], trial[own], fired[own])
            if first_steps is not None:
                firsts = run.spikes[run.spikes["id"].isin(group)].groupby("trial")["step"].min()
                first_steps[number, firsts.index, place] = firsts
        device = run.device
    return Tally(counts, first_steps, spikes, active, device)
