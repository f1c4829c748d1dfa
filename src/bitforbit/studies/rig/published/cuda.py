"""The one step that the design runs on a GPU. Every Jacobian comes back, to be summed on the CPU."""

from pathlib import Path

import numpy as np

from bitforbit.core import cuda
from bitforbit.core.sizes import ceil_div
from bitforbit.studies.rig.published import cpu
from bitforbit.studies.rig.published.matching import Rows

SOURCE, _THREADS = Path(__file__).with_name("linearise.cu"), 128


class Lineariser:
    """The linearisation on a GPU. One serves a whole calibration, so that its memory is used again."""

    def __init__(self, index: int) -> None:
        self._gpu, self.count = cuda.gpu(index), 0
        self._rows: list[cuda.Array] = []
        with self._gpu.current():
            self._memory = cuda.Memory(self._gpu)
            self._kernel = self._gpu.module(SOURCE.read_text("utf-8")).linearise

    def upload(self, rows: Rows) -> None:
        with self._gpu.current():
            self._rows.clear()
            self._rows, self.count = [self._memory.upload(array) for array in rows], len(rows.points)

    def linearise(self, mount: np.ndarray) -> np.ndarray:
        with self._gpu.current():
            mounts, out = self._memory.upload(cpu.stencil(mount)), self._memory.empty((self.count, 7), float)
            blocks = ceil_div(self.count, _THREADS)
            self._kernel(blocks, _THREADS, *self._rows, mounts, self.count, np.float64(cpu.STEP), out)
            return self._gpu.download(out)
