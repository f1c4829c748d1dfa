"""A rival's spikes."""

import hashlib
from dataclasses import dataclass

import numpy as np

_STEPS_AT_ONCE = 256


@dataclass(frozen=True, eq=False)
class Spikes:
    starts: np.ndarray  # [step, and one more] int64: where its cells begin
    cells: np.ndarray  # indices, in any order within a step

    def digest(self, ids: np.ndarray) -> str:
        """What `Run.digest` is for one trial with these spikes."""
        digest = hashlib.sha256()
        for first in range(0, self.starts.size - 1, _STEPS_AT_ONCE):
            starts = self.starts[first : first + _STEPS_AT_ONCE + 1]
            steps = first + np.repeat(np.arange(starts.size - 1), np.diff(starts))
            keys = np.sort(steps << 32 | self.cells[starts[0] : starts[-1]])
            rows = np.zeros((steps.size, 3), "<i8")
            rows[:, 1], rows[:, 2] = steps, ids[keys & 0xFFFFFFFF]
            digest.update(rows.tobytes())
        return digest.hexdigest()
