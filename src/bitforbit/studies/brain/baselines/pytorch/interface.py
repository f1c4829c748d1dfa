"""What every backend offers."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np


class Outcome(NamedTuple):
    """Fresh arrays on the host."""

    spike_steps: np.ndarray  # int32 [spike], in any order
    spike_cells: np.ndarray  # int32 [spike], cell indices
    v: np.ndarray  # float32 [cell], after the last step
    g: np.ndarray


class Backend(Protocol):
    """Each call starts from rest. Cell `event_cells[i]`, an index, has an event on step `event_steps[i]`.

    Events come in any order and may repeat; those after the last step do nothing.
    """

    def run(self, event_steps: np.ndarray, event_cells: np.ndarray, steps: int) -> Outcome: ...

    def stepping(
        self, event_steps: np.ndarray, event_cells: np.ndarray, steps: int, stride: int = 1
    ) -> Iterator[dict[str, Any]]:
        """After each whole stride, every cell's "v", "g" and spike "counts", in tensors that are reused.

        A backend holds one state, so an iterator cannot go on once a later call has begun.
        """
        ...
