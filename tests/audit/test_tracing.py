import ctypes
import dataclasses
import json
import struct
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from bitforbit.audit.gpu import cupti as cupti_module
from bitforbit.audit.gpu import cupti_records, cupti_selftest, cupti_subscription
from bitforbit.audit.gpu.toolkit import demangled
from bitforbit.audit.tracing import Trace, tracing


def record(*fields):
    """A record from (offset, format, value), at the offsets of cupti_activity.h."""
    buffer = bytearray(256)
    for offset, code, value in fields:
        struct.pack_into(code, buffer, offset, value)
    return buffer, 0


class Mock:
    """A fake of CUPTI and the driver."""

    cuptiError = OSError

    def __init__(self):
        self.pending, self.names, self.enabled = [], [], set()
        self.dropped, self.subscribers, self.deaf, self.taken = 0, 0, False, False
        self.activity_enable, self.activity_disable = self.enabled.add, self.enabled.discard

    def __getattr__(self, name):
        return lambda *arguments: None

    def subscribe(self, *_):
        if self.taken or self.subscribers:
            raise OSError("MULTIPLE_SUBSCRIBERS")
        self.subscribers += 1

    def unsubscribe(self, _):
        self.subscribers -= 1

    def activity_get_num_dropped_records(self, context, stream, address):
        ctypes.c_size_t.from_address(address).value, self.dropped = self.dropped, 0

    def delivered(self):
        records, self.pending = self.pending, []
        return [] if self.deaf else records

    def launch_and_wait(self):
        self.kernel(cupti_selftest.NAME, 1, 10**9, stream=99)
        self.wait(4)
        return 1

    def kernel(self, symbol, start=1, end=2, stream=7, graph=0):
        self.names.append(ctypes.create_string_buffer(symbol.encode()))
        name, times = ctypes.addressof(self.names[-1]), [(16, "Q", start), (24, "Q", end)]
        self.pending.append(
            record((0, "I", 10), *times, (48, "I", stream), (104, "Q", name), (156, "I", graph))
        )

    def copy(self, way, size, asynchronous=True):
        self.pending.append(record((0, "I", 1), (4, "B", way), (7, "B", asynchronous), (8, "Q", size)))

    def wait(self, kind, call=0):
        self.pending.append(record((0, "I", 38), (4, "I", kind), (24, "I", call)))

    def call(self, function, call):
        self.pending.append(record((0, "I", 4), (4, "I", function), (32, "I", call)))


@pytest.fixture
def mock(monkeypatch):
    mock = Mock()
    monkeypatch.setattr(cupti_subscription, "library", lambda: mock)
    monkeypatch.setattr(cupti_selftest, "Canary", lambda device: mock)
    monkeypatch.setattr(cupti_selftest, "require_device", lambda device: None)
    monkeypatch.setattr(cupti_module, "_functions", lambda: {(4, 125): True, (4, 126): False})
    monkeypatch.setattr(cupti_records, "supply_buffers", lambda: None)
    monkeypatch.setattr(cupti_records, "delivered", mock.delivered)
    monkeypatch.setattr(cupti_records, "discard", mock.delivered)
    yield mock
    assert (mock.subscribers, mock.enabled) == (0, set())


def test_records_are_summed_without_the_canary(mock):
    with tracing() as recorder:
        assert "not ended" in recorder.trace.unknown
        mock.kernel("once", 100, 300)
        mock.kernel("_Z5twiceIfEvPT_", 200, 400, stream=8, graph=3)
        mock.kernel("_Z5twiceIfEvPT_", 1000, 1050, stream=8, graph=3)
        mock.copy(1, 800), mock.copy(1, 16), mock.copy(10, 4)
    assert recorder.trace == Trace(
        kernels={"void twice<float>(float*)": 2, "once": 1},
        launches=3,
        graph_launches=2,
        copies={"upload": 2, "download": 0, "on device": 0, "other": 1},
        copied_bytes={"upload": 816, "download": 0, "on device": 0, "other": 4},
        synchronisations=0,
        streams=3,
        busy_s=350e-9,
    )
    assert list(recorder.trace.kernels.values()) == [2, 1]
    assert Trace(**json.loads(json.dumps(dataclasses.asdict(recorder.trace)))) == recorder.trace


def test_busy_time_is_the_union_of_the_intervals(mock):
    rng, busy = np.random.default_rng(0), np.zeros(6000, bool)
    with tracing() as recorder:
        for start, length in zip(rng.integers(1, 5000, 200), rng.integers(0, 60, 200), strict=True):
            mock.kernel("k", start, start + length)
            busy[start : start + length] = True
    assert recorder.trace.busy_s == busy.sum() / 1e9


def test_only_waits_of_the_host_are_synchronisations(mock):
    with tracing() as recorder:
        mock.wait(3, call=1), mock.call(126, call=1), mock.copy(2, 8, asynchronous=False)
        mock.wait(3, call=2), mock.call(125, call=2), mock.wait(2), mock.copy(8, 8, asynchronous=False)
    assert recorder.trace.synchronisations == 2


def test_nested_blocks_each_see_their_own_work_even_after_an_exception(mock):
    with tracing() as outer:
        mock.kernel("before")
        with pytest.raises(KeyError), tracing() as inner:
            mock.kernel("within")
            raise KeyError
        mock.kernel("after")
    assert inner.trace.kernels == {"within": 1}
    assert (list(outer.trace.kernels), outer.trace.synchronisations) == (["after", "before", "within"], 0)


@pytest.mark.parametrize(
    ("fault", "late", "reason"),
    [("deaf", 0, "canary"), ("deaf", 1, "canary"), ("dropped", 1, "dropped"), ("taken", 0, "subscriber")],
)
def test_a_trace_that_cannot_be_trusted_is_unknown(mock, fault, late, reason):
    setattr(mock, fault, not late)
    with tracing() as recorder:
        mock.kernel("k")
        setattr(mock, fault, late)
    assert reason in recorder.trace.unknown
    assert recorder.trace == Trace(unknown=recorder.trace.unknown)
    setattr(mock, fault, False)
    with tracing() as recorder:
        mock.kernel("next")
    assert recorder.trace.kernels == {"next": 1}


def test_records_lost_in_an_inner_block_are_lost_to_the_outer_one(mock):
    with tracing() as outer, tracing():
        mock.dropped = 5
    assert "dropped 5" in outer.trace.unknown


@pytest.mark.parametrize(("driver", "remedy"), [(13, "bitforbit[trace]"), (12, "580")])
def test_a_missing_package_or_an_old_driver_is_named(monkeypatch, driver, remedy):
    monkeypatch.setattr(cupti_subscription, "library", cupti_subscription.library.__wrapped__)
    monkeypatch.setattr(cupti_subscription.devices, "driver_version", lambda: driver)
    monkeypatch.setitem(sys.modules, "cupti.cupti", None)
    with tracing() as recorder:
        pass
    assert remedy in recorder.trace.unknown
    assert recorder.trace.launches is None


@pytest.mark.parametrize(
    ("symbol", "name"), [("_ZN2ns3addEPKfi", "ns::add(float const*, int)"), ("f", "f"), ("_Zzz", "_Zzz")]
)
def test_only_mangled_symbols_are_demangled(symbol, name):
    assert demangled(symbol) == name


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "stem", "names"),
    [
        ("CONCURRENT_KERNEL", "kernel", "start end context_id stream_id name graph_id"),
        ("MEMSET", "memset", "start end context_id stream_id"),
        ("MEMCPY", "memcpy", "copy_kind flags_ bytes start end context_id stream_id graph_id"),
        ("MEMCPY2", "memcpy_pto_p", "copy_kind flags_ bytes start end context_id stream_id graph_id"),
        ("SYNCHRONIZATION", "synchronization", "type correlation_id"),
        ("DRIVER", "api", "cbid correlation_id"),
        ("RUNTIME", "api", "cbid correlation_id"),
    ],
)
def test_the_layouts_are_those_of_the_bindings(kind, stem, names):
    cupti = pytest.importorskip("cupti.cupti")
    versions = [
        getattr(cupti, name)
        for name in dir(cupti)
        if name.endswith("_dtype") and name.removesuffix("_dtype").rstrip("0123456789") == f"activity_{stem}"
    ]
    assert versions
    for dtype in versions:
        noise = np.random.default_rng(0).integers(0, 128, dtype.itemsize, np.uint8)
        expected = tuple(noise.view(dtype)[name].item() for name in names.split())
        assert cupti_records.LAYOUTS[cupti.ActivityKind[kind]].unpack_from(noise) == expected


SOURCE = """
extern "C" __global__ void bump(int* x) { atomicAdd(x, 1); }
extern "C" __global__ void linger(long long ns) {
    long long start, now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
    do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)); while (now - start < ns);
}
"""


@pytest.fixture(scope="module")
def gpu():
    pytest.importorskip("cupti")
    import cupy

    module, x = cupy.RawModule(code=SOURCE), cupy.zeros(1000, cupy.int32)
    bump, linger = module.get_function("bump"), module.get_function("linger")
    return SimpleNamespace(
        cupy=cupy,
        x=x,
        bump=lambda: bump((1,), (1,), (x,)),
        linger=lambda ns: linger((1,), (1,), (np.int64(ns),)),
        stream=lambda: cupy.cuda.Stream(non_blocking=True),
    )


def in_new_process(code):
    """The JSON that some code prints."""
    pytest.importorskip("cupti")
    start = "import dataclasses, json, os\nfrom bitforbit.audit.tracing import tracing\n"
    done = subprocess.run(
        [sys.executable, "-c", start + textwrap.dedent(code)], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.gpu
def test_known_launches_and_copies_are_seen_every_time(gpu):
    runtime, host, pointer = gpu.cupy.cuda.runtime, np.ones(1000, np.int32), gpu.x.data.ptr
    for launches in range(5):
        with tracing() as recorder:
            runtime.memcpyAsync(pointer, host.ctypes.data, 400, runtime.memcpyHostToDevice, 0)
            runtime.memcpyAsync(pointer + 2000, pointer, 80, runtime.memcpyDeviceToDevice, 0)
            for _ in range(launches):
                gpu.bump()
            runtime.memcpy(host.ctypes.data, pointer, 12, runtime.memcpyDeviceToHost)
        assert dataclasses.replace(recorder.trace, busy_s=None) == Trace(
            kernels={"bump": launches} if launches else {},
            launches=launches,
            graph_launches=0,
            copies={"upload": 1, "download": 1, "on device": 1},
            copied_bytes={"upload": 400, "download": 12, "on device": 80},
            synchronisations=1,
            streams=1,
        )


@pytest.mark.gpu
def test_waits_are_counted_and_questions_are_not(gpu):
    from cuda.bindings import driver

    stream, event = gpu.stream(), gpu.cupy.cuda.Event()
    event.record(stream)
    with tracing() as outer:
        with tracing() as asking:
            _ = event.done, stream.done, driver.cuStreamQuery(stream.ptr), stream.wait_event(event)
        event.synchronize(), stream.synchronize(), gpu.cupy.cuda.Device().synchronize()
    assert (asking.trace.synchronisations, outer.trace.synchronisations, outer.trace.launches) == (0, 3, 0)


@pytest.mark.gpu
def test_side_streams_of_other_threads_are_waited_for(gpu):
    def launch(stream):
        with gpu.cupy.cuda.Device(0), stream:
            gpu.cupy.cuda.runtime.free(0)
            gpu.linger(20_000_000)

    streams = [gpu.stream(), gpu.stream()]
    start = time.perf_counter()
    with tracing() as recorder, ThreadPoolExecutor(2) as pool:
        list(pool.map(launch, streams))
    assert (recorder.trace.kernels, recorder.trace.streams) == ({"linger": 2}, 2)
    assert 0.019 < recorder.trace.busy_s < time.perf_counter() - start


@pytest.mark.gpu
def test_the_nodes_of_an_older_graph_are_seen(gpu):
    with gpu.stream() as stream:
        stream.begin_capture()
        gpu.bump(), gpu.bump(), gpu.bump()
        graph = stream.end_capture()
    with tracing() as recorder:
        graph.launch(stream), graph.launch(stream), gpu.bump()
    assert (recorder.trace.kernels, recorder.trace.graph_launches) == ({"bump": 7}, 6)


@pytest.mark.gpu
def test_100_000_launches_are_all_seen(gpu):
    with tracing() as recorder:
        for _ in range(100_000):
            gpu.bump()
    assert recorder.trace.kernels == {"bump": 100_000}


@pytest.mark.gpu
def test_our_own_launches_are_seen(gpu):
    from bitforbit.core import cuda

    with tracing() as recorder, cuda.gpu(0).current():
        cuda.gpu(0).module(SOURCE).bump(1, 1, gpu.x.data.ptr)
    assert recorder.trace.kernels == {"bump": 1}


@pytest.mark.gpu
def test_a_missing_device_is_unknown(gpu):
    with tracing(10_000) as recorder:
        pass
    assert "no GPU 10000" in recorder.trace.unknown


@pytest.mark.gpu
def test_jax_is_seen_in_a_process_that_had_no_context():
    pytest.importorskip("jax_plugins")
    trace = in_new_process("""
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        with tracing() as recorder:
            import jax, numpy as np
            np.asarray(jax.jit(lambda x: 2 * x + 1)(np.ones(1000, np.float32)))
        print(json.dumps(dataclasses.asdict(recorder.trace)))
    """)
    assert (trace["launches"], trace["copied_bytes"]) == (
        1,
        {"upload": 4000, "download": 4000, "on device": 0},
    )


@pytest.mark.gpu
def test_the_profiler_of_pytorch_sees_the_same_and_is_not_disturbed():
    if not pytest.importorskip("torch").version.cuda:
        pytest.skip("this PyTorch has no CUDA")
    ours, theirs, meanwhile = in_new_process("""
        import collections, torch
        x = torch.ones(300, 300, device="cuda")
        work = lambda: (x + x + x).softmax(1).sum().item()
        work()
        with tracing() as recorder:
            work()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
            with tracing() as refused:
                work()
        names = [event.name for event in profiler.events() if event.device_type.name == "CUDA"]
        kernels = collections.Counter(name for name in names if not name.startswith("Mem"))
        print(json.dumps([recorder.trace.kernels, kernels, refused.trace.unknown]))
    """)
    assert ours == theirs
    assert sum(ours.values()) == 4
    assert "subscriber" in meanwhile
