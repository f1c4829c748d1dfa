"""Times every launch shape on a GPU and checks its bits against the CPU's: python tools/softmax_sweep.py

Each line gives the microseconds of the shape that `shapes.py` chooses, replayed as a graph; then those of the
same shape with less overlap of launches, and with barriers for mailboxes; then the fastest shapes. A shape
reads cluster x warps x tiles a warp / registers. It ends with the host's time for an eager call.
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
from bitforbit.softmax import cuda_source, geometry, launch_config
from bitforbit.softmax.arithmetic import OPERATIONS
from bitforbit.softmax.launch_config import Shape

WIDTHS = (1024, 2048, 4096, 8192, 16_384, 32_768, 50_257, 65_536, 131_072, 262_144)
SIZES = [(name, np.float32, rows, 131_072) for name in ("softmax", "rms_softmax") for rows in (1, 16, 32, 64)]
SIZES += [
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


def label(shape):
    if shape.parts:
        return f"{shape.parts} parts of {shape.teams}"
    if shape.teams * shape.cluster * shape.held == 1:
        return f"{shape.stack} teams of {shape.team}/{shape.registers}"
    return f"{shape.cluster}x{shape.teams}x{shape.held}/{shape.registers}"


class Size:
    def __init__(self, card, name, dtype, count, width):
        self.operation, layout = OPERATIONS[name], Layout.dense(dtype, (count, width))
        self.rows, self.card = geometry.describe(layout, layout, layout, 1), card
        self.chunk = launch_config.chunk(self.rows, False, 0)
        self.chosen = chosen = next(launch_config.candidates(self.operation, self.rows, self.chunk, card))
        self.plainer = [chosen._replace(overlap=min(each, chosen.overlap)) for each in (1, 0)]
        self.plainer.append(chosen._replace(mailed=chosen.cluster == 1))
        self.others = [each for each in self._others() if each.blocks and each.teams <= 32]

    def _others(self):
        tiles, arrangements = self.rows.tiles, []
        for cluster in 1, 2, 4, 8, 16:
            for held in 1, 2, 4:
                if cluster <= self.card.largest_cluster and tiles >= 2 * cluster * held:
                    arrangements.append(
                        Shape(teams=-(-tiles // (cluster * held)), held=held, cluster=cluster)
                    )
        if tiles == 1:
            arrangements = [Shape(stack=stack) for stack in (1, 2, 4, 8)] + [Shape(team=64)]
        if tiles >= 16:
            parts = [-(-tiles // teams) for teams in (4, 16)]
            arrangements += [Shape(teams=4, parts=each) for each in parts]
        for each in arrangements:
            shape = launch_config.with_registers(each, self.operation, self.rows, self.chunk)
            yield shape._replace(overlap=self.chosen.overlap)

    @property
    def all(self):
        return list(dict.fromkeys([self.chosen, *self.plainer, *self.others]))

    def sources(self):
        variant = functools.partial(cuda_source.Variant.of, self.operation, self.rows, self.chunk)
        return [cuda_source.source(variant(shape)) for shape in self.all]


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


def measure(gpu, size, calls):
    """Microseconds by shape, and the shapes whose first or last rows are wrong."""
    from bitforbit.core.cuda import Memory
    from bitforbit.softmax.cuda import Launches

    rows, memory, stream = size.rows, Memory(gpu), int(gpu.stream.handle)
    sample = (
        np.random.default_rng(0).normal(0, 3, (min(rows.rows, DISTINCT_ROWS), rows.width)).astype(rows.dtype)
    )
    wanted = getattr(family, size.operation.name)(sample).tobytes()
    x, out = (memory.empty((rows.rows, rows.width), rows.dtype) for _ in range(2))
    seen, filled = memory.empty(sample.shape, rows.dtype), sample.nbytes
    gpu.copy(x.pointer, sample.ctypes.data, filled)
    while filled < x.nbytes:
        gpu.copy(x.pointer + filled, x.pointer, min(filled, x.nbytes - filled))
        filled *= 2
    ends = [out.pointer, out.pointer + out.nbytes - sample.nbytes]
    times, wrong = {}, []
    for shape in size.all:
        launches = Launches(gpu, size.operation, rows, size.chunk, shape)
        if not launches.fits:
            continue
        workspace = memory.empty(max(1, launches.workspace_bytes), np.uint8)
        arguments = (x.pointer, x.pointer, out.pointer, 0, 0, 0, workspace.pointer, 1.0, *launches.numbers)

        def call(launches=launches, arguments=arguments):
            for launch in launches.each:
                launch(stream, *arguments)

        call()  # The first launch loads the code.
        for end in ends:
            gpu.fill(end, 0xFF, sample.nbytes)
        times[shape] = replayed_us(stream, call, max(1, min(calls, (1 << 30) // x.nbytes)))
        for end in ends:
            gpu.copy(seen.pointer, end, sample.nbytes)
            if gpu.download(seen).tobytes() != wanted:
                wrong.append(shape)
    return times, wrong


def lines(sizes, calls=32, seconds=SECONDS):
    from bitforbit.core.cuda import gpu
    from bitforbit.softmax.cuda import card

    device, start = gpu(0), time.monotonic()
    sizes = [Size(card(device), *each) for each in sizes]
    sources = list(dict.fromkeys(source for size in sizes for source in size.sources()))
    pool.for_each(lambda i: nvrtc.cubin(sources[i], device.capability), len(sources), pool.thread_count())
    yield f"{device.name}, {card(device)}: {len(sources)} kernels in {time.monotonic() - start:.0f} s"
    for done, size in enumerate(sizes):
        if time.monotonic() - start > seconds:
            yield f"Out of time, with {len(sizes) - done} sizes left"
            return
        with device.current():
            times, wrong = measure(device, size, calls)
        own = [
            f"{times[shape]:.1f}" if shape in times else "refused" for shape in (size.chosen, *size.plainer)
        ]
        best = sorted({size.chosen, *size.others} & times.keys(), key=times.get)[:2]
        yield (
            f"{size.operation.name[:3]} {size.rows.dtype.name[:3]} {size.rows.rows}x{size.rows.width} "
            f"{label(size.chosen)} {own[0]} ({' '.join(own[1:])}) best "
            + ", ".join(f"{label(shape)} {times[shape]:.1f}" for shape in best)
            + "".join(f"\nWRONG BITS: {shape}" for shape in dict.fromkeys(wrong))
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
    for line in lines(SIZES[: int(sys.argv[1])] if sys.argv[1:] else SIZES):
        failed |= "WRONG" in line
        sys.stdout.write(line + "\n")
        sys.stdout.flush()
    sys.stdout.write(f"An eager call takes the host {host_us():.1f} us\n")
    sys.exit(failed)
