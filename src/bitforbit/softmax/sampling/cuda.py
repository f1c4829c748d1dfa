"""Draws tokens on the caller's stream, in one launch. Nothing synchronises, so a graph can capture it."""

from collections.abc import Sequence
from typing import Any

from bitforbit.core import cuda, devices
from bitforbit.core.arrays import Library
from bitforbit.softmax import validation
from bitforbit.softmax.cuda import limits_of
from bitforbit.softmax.geometry import Geometry
from bitforbit.softmax.launch_config import PORTABLE_CLUSTER, GpuLimits
from bitforbit.softmax.sampling import cuda_source
from bitforbit.softmax.sampling.settings import SETTINGS

_UNUSED = [0 if setting.whole else 0.0 for setting in SETTINGS]


def _block_and_cluster(rows: Geometry, gpu: GpuLimits) -> tuple[int, int]:
    """Long rows are shared among as many blocks as still run at once. No choice changes a token."""
    if rows.width <= 16_384:
        return 32 if rows.width <= 1024 else 256, 1
    # A cluster stays within one group of multiprocessors, so those of over two blocks leave some unused.
    room = max(1, min(2, gpu.multiprocessors // rows.rows), gpu.multiprocessors * 4 // 5 // rows.rows)
    most = min(gpu.max_cluster, PORTABLE_CLUSTER, room)
    return 1024, 1 << most.bit_length() - 1


class Kernel:
    def __init__(self, rows: Geometry, library: Library, device: str, threads: int | None) -> None:
        self._gpu, self._address = cuda.gpu(devices.resolve(device).index), library.address
        self._stream, self._itemsize = library.stream_finder(device), rows.itemsizes[0]
        if any(strides.x % self._itemsize for strides in (rows.steps, *rows.strides)):
            raise validation.not_aligned()
        fastest_first = zip(rows.sizes[::-1], rows.strides[::-1], strict=True)
        self._integers = [rows.width, rows.steps.x]
        self._integers += [word for size, axis in fastest_first for word in (size, axis.x, axis.per_row)]
        block, cluster = _block_and_cluster(rows, limits_of(self._gpu))
        with self._gpu.current():
            module = self._gpu.module(cuda_source.source(rows.dtypes[0], len(rows.sizes), block, cluster))
            self._launch = module.sample.on_stream(rows.rows, block, cluster)

    def __call__(self, source: int, out: Any, settings: Sequence[Any]) -> None:
        if not self._gpu.is_selected():
            with self._gpu.selected():
                return self(source, out, settings)
        if source % self._itemsize:
            raise validation.not_aligned()
        arguments: list[float] = [source, self._address(out)]
        for given, unused in zip(settings, _UNUSED, strict=True):  # An array, or else 0 and a number.
            arguments += (0, given) if isinstance(given, int | float) else (self._address(given), unused)
        self._launch(self._stream(), *arguments, *self._integers)
