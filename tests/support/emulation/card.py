"""An emulated GPU beneath `core.cuda`: mocks for CuPy, `cuda.core` and the driver."""

import ctypes
import itertools
import math
import sys
import time
import types
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import pytest
from support.emulation import memory
from support.emulation.compiling import Fault, compiled, triple

from bitforbit.core import devices


@dataclass
class _LaunchConfig:
    grid: Any = None  # With a cluster, cuda.core counts clusters.
    cluster: Any = None
    block: Any = None
    shmem_size: Any = None
    is_cooperative: bool = False
    programmatic_stream_serialization: bool = False


class Launch(NamedTuple):
    name: str
    grid: tuple  # in blocks
    block: tuple
    cluster: tuple
    shared_bytes: int
    cooperative: bool
    stream: int


class Card:
    """`launches` lists those that ran. Work runs at once, unless its stream is being captured."""

    def __init__(self, capability=90, multiprocessors=8, blocks_each=4, header="", optimise="-O1", seed=0):
        self.capability, self.multiprocessors, self.blocks_each = capability, multiprocessors, blocks_each
        self.shared_bytes = {90: 227, 80: 163, 75: 64, 70: 96}.get(capability, 99) << 10
        self.launches, self.synchronisations, self._seeds = [], 0, itertools.count(seed)
        self._options, self._streams = (capability, header, optimise), itertools.count(16)
        self._attributes, self._captures, self._held = defaultdict(dict), {}, []

    def queue(self, stream, work, kind="memory"):
        if int(stream) in self._captures:
            self._captures[int(stream)].append(types.SimpleNamespace(work=work, kind=kind))
        else:
            work()

    def _synchronise(self, stream=0):
        if int(stream) in self._captures:
            raise Fault("a stream was synchronised while it was being captured")
        self.synchronisations += 1

    def _launch(self, stream, config, kernel, *arguments):
        code, shared_bytes, allowed = kernel.handle, config.shmem_size or 0, self._attributes[kernel.handle]
        grid, cluster = triple(config.grid), triple(config.cluster or code.cluster)
        if config.cluster:
            grid = tuple(size * part for size, part in zip(grid, cluster, strict=True))
        largest = 16 if allowed.get("NON_PORTABLE_CLUSTER_SIZE_ALLOWED") else 8
        if math.prod(cluster) > (largest if self.capability >= 90 else 1):
            raise Fault(f"{code.name}: a cluster of {cluster} is not allowed")
        if shared_bytes > allowed.get("MAX_DYNAMIC_SHARED_SIZE_BYTES", 48 << 10):
            raise Fault(f"{code.name}: {shared_bytes} bytes of shared memory are not allowed")
        resident = self.multiprocessors * self.blocks_each
        if config.is_cooperative and math.prod(grid) > resident:
            raise Fault(f"{code.name}: {grid} blocks are too many for a cooperative launch")
        run = code.bound(grid, config.block, arguments, shared_bytes, cluster, resident)
        record = Launch(
            code.name, grid, triple(config.block), cluster, shared_bytes, config.is_cooperative, stream.handle
        )
        self.queue(stream.handle, lambda: (self.launches.append(record), run(next(self._seeds))), "kernel")

    def _code(self, source):
        kernels = compiled(source.decode(), *self._options)

        def get_kernel(name):
            attributes = types.SimpleNamespace(shared_size_bytes=0, max_threads_per_block=1024, num_regs=32)
            occupancy = types.SimpleNamespace(
                max_active_blocks_per_multiprocessor=lambda threads, shared_bytes: self.blocks_each
            )
            return types.SimpleNamespace(handle=kernels[name], attributes=attributes, occupancy=occupancy)

        return types.SimpleNamespace(get_kernel=get_kernel)

    def _cuda_core(self):
        def stream(handle):
            return types.SimpleNamespace(handle=handle, sync=lambda: self._synchronise(handle))

        device = types.SimpleNamespace(
            set_current=lambda: None, create_stream=lambda: stream(next(self._streams))
        )
        return {
            "Device": lambda index=0: device,
            "LaunchConfig": _LaunchConfig,
            "ObjectCode": types.SimpleNamespace(from_cubin=self._code),
            "Stream": types.SimpleNamespace(from_handle=stream),
            "launch": self._launch,
        }

    def _runtime(self):
        def host_alloc(nbytes, flags):
            self._held.append(ctypes.create_string_buffer(nbytes))
            return ctypes.addressof(self._held[-1])

        def copy_rows(to, to_pitch, at, pitch, width, rows, kind, stream):
            pairs = [(to + row * to_pitch, at + row * pitch) for row in range(rows)]
            self.queue(stream, lambda: [ctypes.memmove(*each, width) for each in pairs])

        properties = {
            "name": b"Emulated GPU",
            "major": self.capability // 10,
            "minor": self.capability % 10,
            "multiProcessorCount": self.multiprocessors,
            "sharedMemPerBlockOptin": self.shared_bytes,
            "sharedMemPerMultiprocessor": self.shared_bytes + 1024,
            "maxThreadsPerMultiProcessor": 2048,
            "l2CacheSize": 1 << 20,
            "uuid": bytes(16),
        }
        return types.SimpleNamespace(
            getDeviceCount=lambda: 1,
            getDevice=lambda: 0,
            getDeviceProperties=lambda index: properties,
            hostAlloc=host_alloc,
            memGetInfo=lambda: (1 << 30, 1 << 30),
            memsetAsync=lambda to, byte, n, stream: self.queue(stream, lambda: ctypes.memset(to, byte, n)),
            memcpyAsync=lambda to, at, n, kind, stream: self.queue(stream, lambda: ctypes.memmove(to, at, n)),
            memcpy2DAsync=copy_rows,
            streamSynchronize=self._synchronise,
            deviceSynchronize=self._synchronise,
            memcpyDefault=4,
            memcpyDeviceToHost=2,
        )

    def _driver(self, driver):
        """Each gives what follows the status."""

        def set_attribute(attribute, value, kernel, device):
            self._attributes[kernel][attribute.name.removeprefix("CU_FUNC_ATTRIBUTE_")] = value
            return ()

        def done(*_):
            return ()

        def replay(graph, stream):
            return done([self.queue(stream, node.work, node.kind) for node in graph])

        def record(event, stream):
            return done(self.queue(stream, lambda: event.append(time.perf_counter())))

        def launch(kernel, *shape, cooperative=False):
            *sizes, shared_bytes, stream, addresses = shape[:9]
            places = (ctypes.c_void_p * len(kernel.parameters)).from_address(addresses)
            values = [
                (ctypes.c_char * size).from_address(place)
                for place, (_, size) in zip(places, kernel.parameters, strict=True)
            ]
            config = _LaunchConfig(tuple(sizes[:3]), None, tuple(sizes[3:]), shared_bytes, cooperative)
            on, function = (types.SimpleNamespace(handle=each) for each in (int(stream), kernel))
            return done(self._launch(on, config, function, *values))

        kinds = driver.CUgraphNodeType
        kinds = {"kernel": kinds.CU_GRAPH_NODE_TYPE_KERNEL, "memory": kinds.CU_GRAPH_NODE_TYPE_MEMCPY}
        return {
            "cuKernelSetAttribute": set_attribute,
            "cuDeviceGetUuid": lambda index: (driver.CUuuid(),),
            "cuModuleLoadData": lambda source: (compiled(source.decode(), *self._options),),
            "cuModuleGetFunction": lambda module, name: (module[name.decode()],),
            "cuOccupancyMaxActiveBlocksPerMultiprocessor": lambda *_: (self.blocks_each,),
            "cuLaunchKernel": launch,
            "cuLaunchCooperativeKernel": lambda *arguments: launch(*arguments, cooperative=True),
            "cuStreamBeginCapture": lambda stream, mode: done(self._captures.setdefault(int(stream), [])),
            "cuStreamEndCapture": lambda stream: (self._captures.pop(int(stream)),),
            "cuStreamSynchronize": lambda stream: done(self._synchronise(stream)),
            "cuGraphInstantiate": lambda graph, flags: (list(graph),),
            "cuGraphGetNodes": lambda graph, count=0: (graph[:count], len(graph)),
            "cuGraphNodeGetType": lambda node: (kinds[node.kind],),
            "cuGraphLaunch": replay,
            "cuGraphDestroy": done,
            "cuGraphExecDestroy": done,
            "cuEventCreate": lambda flags: ([],),
            "cuEventRecord": record,
            "cuEventSynchronize": done,
            "cuEventElapsedTime": lambda start, end: (1e3 * (end[-1] - start[-1]),),
            "cuEventDestroy": done,
        }

    def install(self, monkeypatch):
        core = pytest.importorskip("cuda.core")
        from cuda.bindings import driver

        from bitforbit.core import nvrtc

        def succeeding(function):
            return lambda *arguments: (driver.CUresult.CUDA_SUCCESS, *function(*arguments))

        for name, value in self._cuda_core().items():
            monkeypatch.setattr(core, name, value)
        for name, function in self._driver(driver).items():
            monkeypatch.setattr(driver, name, succeeding(function))
        for module in memory.cupy(self._runtime()):
            monkeypatch.setitem(sys.modules, module.__name__, module)
        gpu = devices.Device("cuda:0", "Emulated GPU")
        monkeypatch.setattr(nvrtc, "cubin", lambda source, capability: source.encode())
        monkeypatch.setattr(devices, "available", lambda: [devices.resolve("cpu"), gpu])
        monkeypatch.setattr(devices, "cuda_problem", lambda: None)
