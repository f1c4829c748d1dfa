"""Which parts of the benchmark to run."""

from collections.abc import Sequence
from dataclasses import dataclass

from bitforbit.core import devices, pool
from bitforbit.core.errors import Error
from bitforbit.studies.brain.workloads import PARAMETERS, RECIPES

DURATIONS_MS = (10_000.0, 1000.0)


@dataclass(frozen=True)
class Choices:
    devices: tuple[devices.Device, ...]
    loads: tuple[str, ...]
    durations_ms: tuple[float, ...]
    repeats: int
    seed: int
    threads: int

    @classmethod
    def checked(
        cls,
        device_names: Sequence[str] | None = None,
        loads: Sequence[str] | None = None,
        durations_ms: Sequence[float] | None = None,
        repeats: int = 5,
        seed: int = 0,
        threads: int | None = None,
    ) -> "Choices":
        """Left out, the devices are the CPU and the first GPU, and the loads and durations are all."""
        for name in loads or ():
            if name not in RECIPES:
                raise Error(f"There is no load {name!r}. Choose {' or '.join(RECIPES)}.")
        for duration_ms in durations_ms or ():
            if PARAMETERS.steps(duration_ms, "duration_ms") == 0:
                raise Error(f"duration_ms is {duration_ms}. Give at least one step, {PARAMETERS.dt_ms:g} ms.")
        if repeats < 1:
            raise Error(f"repeats is {repeats}. Give 1 or more.")
        if not 0 <= seed < 2**64:
            raise Error(f"seed is {seed}. Give a whole number from 0 to {2**64 - 1:,}.")
        return cls(
            tuple(dict.fromkeys(map(devices.resolve, device_names or ("cpu", "auto")))),
            tuple(dict.fromkeys(loads or RECIPES)),
            tuple(dict.fromkeys(durations_ms or DURATIONS_MS)),
            repeats,
            seed,
            pool.thread_count(threads),
        )
