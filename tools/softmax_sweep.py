"""Times every launch config on a GPU and checks its bits against the CPU's: python tools/softmax_sweep.py

Each line gives the microseconds of the config that `launch_config.py` chooses, replayed as a graph; then
those of the same config with less overlap of launches, and without mbarriers; then the fastest configs. A
config reads cluster x warps x tiles per warp / registers. Last comes the host's time for an eager call.
"""

import functools
import statistics
import sys
import time
import timeit

import ml_dtypes
import numpy as np
from cuda.bindings import driver

from bitforbit import softmax as family
from bitforbit.core import nvrtc, pool
from bitforbit.core.arrays import Layout
from bitforbit.core.sizes import ceil_div
from bitforbit.softmax import cuda_source, geometry, launch_config
from bitforbit.softmax.arithmetic import NONE_IGNORED, OPERATIONS
from bitforbit.softmax.launch_config import LaunchConfig

WIDTHS = (1024, 2048, 4096, 8192, 16_384, 32_768, 50_257, 65_536, 131_072, 262_144)
WORKLOADS = [
    (name, np.float32, rows, 131_072) for name in ("softmax", "rms_softmax") for rows in (1, 16, 32, 64)
]
WORKLOADS += [
    ("softmax", dtype, rows, width)
    for rows in (8192, 1, 32, 256)
    for dtype in (ml_dtypes.bfloat16, np.float32)
    for width in WIDTHS
]
DISTINCT_ROWS = 8
SECONDS = 100


def checked(result):
    status, *values = result
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(repr(status))
    return values[0] if values else None


def label(config):
    if config.parts:
        return f"{config.parts} parts of {config.groups}"
    if config.groups * config.cluster * config.tiles_per_group == 1:
        return f"{config.rows_per_block} groups of {config.group_size}/{config.registers}"
    return f"{config.cluster}x{config.groups}x{config.tiles_per_group}/{config.registers}"


class Workload:
    def __init__(self, limits, name, dtype, count, width):
        self.operation, layout = OPERATIONS[name], Layout.dense(dtype, (count, width))
        self.rows, self.limits = geometry.describe(layout, layout, layout, 1), limits
        self.chunk = launch_config.chunk_size(self.rows, False, (0, 0, 0))
        self.chosen = chosen = next(launch_config.candidates(self.operation, self.rows, self.chunk, limits))
        self.simpler = [chosen._replace(overlap=min(level, chosen.overlap)) for level in (1, 0)]
        self.simpler.append(chosen._replace(mbarrier=chosen.cluster == 1))
        self.others = [other for other in self._others() if other.blocks and other.groups <= 32]

    def _others(self):
        tiles, arrangements = self.rows.tiles, []
        for cluster in 1, 2, 4, 8, 16:
            for tiles_per_group in 1, 2, 4:
                if cluster <= self.limits.max_cluster and tiles >= 2 * cluster * tiles_per_group:
                    arrangements.append(
                        LaunchConfig(
                            groups=ceil_div(tiles, cluster * tiles_per_group),
                            tiles_per_group=tiles_per_group,
                            cluster=cluster,
                        )
                    )
        if tiles == 1:
            arrangements = [
                LaunchConfig(rows_per_block=rows_per_block) for rows_per_block in (1, 2, 4, 8)
            ] + [LaunchConfig(group_size=64)]
        if tiles >= 16:
            parts = [ceil_div(tiles, groups) for groups in (4, 16)]
            arrangements += [LaunchConfig(groups=4, parts=count) for count in parts]
        for arrangement in arrangements:
            config = launch_config.with_registers(arrangement, self.operation, self.rows, self.chunk)
            yield config._replace(overlap=self.chosen.overlap)

    @property
    def all(self):
        return list(dict.fromkeys([self.chosen, *self.simpler, *self.others]))

    def sources(self):
        variant = functools.partial(cuda_source.Variant.of, self.operation, self.rows, self.chunk)
        return [cuda_source.source(variant(config)) for config in self.all]


def replayed_us(stream, call, calls):
    checked(driver.cuStreamBeginCapture(stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL))
    for _ in range(calls):
        call()
    graph = checked(driver.cuStreamEndCapture(stream))
    ready = checked(driver.cuGraphInstantiate(graph, 0))
    events = [checked(driver.cuEventCreate(0)) for _ in range(8 if calls > 2 else 4)]
    for event in events:
        checked(driver.cuGraphLaunch(ready, stream))
        checked(driver.cuEventRecord(event, stream))
    checked(driver.cuEventSynchronize(events[-1]))
    times = [checked(driver.cuEventElapsedTime(*pair)) for pair in zip(events, events[1:], strict=False)]  # noqa: RUF007
    for event in events:
        checked(driver.cuEventDestroy(event))
    checked(driver.cuGraphExecDestroy(ready))
    checked(driver.cuGraphDestroy(graph))
    return 1e3 * statistics.median(times) / calls


def measure(gpu, workload, calls):
    """Microseconds by config, and the configs whose first or last rows are wrong."""
    from bitforbit.core.cuda import Memory
    from bitforbit.softmax.cuda import Launches

    rows, memory, stream = workload.rows, Memory(gpu), int(gpu.stream.handle)
    sample = (
        np.random.default_rng(0)
        .normal(0, 3, (min(rows.rows, DISTINCT_ROWS), rows.width))
        .astype(rows.dtypes[0])
    )
    wanted = getattr(family, workload.operation.name)(sample).tobytes()
    x, out = (memory.empty((rows.rows, rows.width), rows.dtypes[0]) for _ in range(2))
    readback, filled = memory.empty(sample.shape, rows.dtypes[0]), sample.nbytes
    gpu.copy(x.pointer, sample.ctypes.data, filled)
    while filled < x.nbytes:
        gpu.copy(x.pointer + filled, x.pointer, min(filled, x.nbytes - filled))
        filled *= 2
    ends = [out.pointer, out.pointer + out.nbytes - sample.nbytes]
    times, wrong = {}, []
    for config in workload.all:
        launches = Launches(gpu, workload.operation, rows, workload.chunk, config)
        if not launches.fits:
            continue
        workspace = memory.empty(max(1, launches.workspace_bytes), np.uint8)
        arguments = (
            x.pointer,
            x.pointer,
            out.pointer,
            0,
            0,
            0,
            0,
            workspace.pointer,
            1.0,
            NONE_IGNORED,
            *launches.integer_arguments,
        )

        def call(launches=launches, arguments=arguments):
            for launch in launches.kernels:
                launch(stream, *arguments)

        call()  # The first launch loads the code.
        for end in ends:
            gpu.fill(end, 0xFF, sample.nbytes)
        times[config] = replayed_us(stream, call, max(1, min(calls, (1 << 30) // x.nbytes)))
        for end in ends:
            gpu.copy(readback.pointer, end, sample.nbytes)
            if gpu.download(readback).tobytes() != wanted:
                wrong.append(config)
    return times, wrong


def lines(workloads, calls=32, seconds=SECONDS):
    from bitforbit.core.cuda import gpu
    from bitforbit.softmax.cuda import limits_of

    device, start = gpu(0), time.monotonic()
    workloads = [Workload(limits_of(device), *arguments) for arguments in workloads]
    sources = list(dict.fromkeys(source for workload in workloads for source in workload.sources()))
    pool.for_each(lambda i: nvrtc.cubin(sources[i], device.capability), len(sources), pool.thread_count())
    yield f"{device.name}, {limits_of(device)}: {len(sources)} kernels in {time.monotonic() - start:.0f} s"
    for done, workload in enumerate(workloads):
        if time.monotonic() - start > seconds:
            yield f"Out of time, with {len(workloads) - done} workloads left"
            return
        with device.current():
            times, wrong = measure(device, workload, calls)
        rows = workload.rows
        chosen_us = [
            f"{times[config]:.1f}" if config in times else "rejected"
            for config in (workload.chosen, *workload.simpler)
        ]
        best = sorted({workload.chosen, *workload.others} & times.keys(), key=times.get)[:2]
        yield (
            f"{workload.operation.name[:3]} {rows.dtypes[0].name[:3]} {rows.rows}x{rows.width} "
            f"{label(workload.chosen)} {chosen_us[0]} ({' '.join(chosen_us[1:])}) best "
            + ", ".join(f"{label(config)} {times[config]:.1f}" for config in best)
            + "".join(f"\nWRONG BITS: {config}" for config in dict.fromkeys(wrong))
        )


def host_us():
    import torch

    x, times = torch.randn(1, 131_072, device="cuda"), []
    for _ in range(9):
        torch.cuda.synchronize()
        times.append(timeit.timeit(lambda: family.softmax(x), number=200) / 200)
    return 1e6 * statistics.median(times)


if __name__ == "__main__":
    failed = False
    for line in lines(WORKLOADS[: int(sys.argv[1])] if sys.argv[1:] else WORKLOADS):
        failed |= "WRONG" in line
        sys.stdout.write(line + "\n")
        sys.stdout.flush()
    sys.stdout.write(f"An eager call takes the host {host_us():.1f} us\n")
    sys.exit(failed)
