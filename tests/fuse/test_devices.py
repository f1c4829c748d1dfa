"""The same bits with any library, thread count, processor and process, and kernels from the cache."""

import concurrent.futures
import mmap
import multiprocessing
import os
import pickle
import re
import subprocess
import sys

import numpy as np
import pytest
from fuse import comparing
from fuse.comparing import assert_same
from llvmlite import binding
from support import assembler

import bitforbit
from bitforbit import fuse
from bitforbit.core import llvm, machine, pool
from bitforbit.fuse.codegen import cuda, cuda_thread
from bitforbit.fuse.lazy import rehearsal
from bitforbit.fuse.plan import planner
from bitforbit.studies.fuse.programs import isoneutral, shallow_water

CAPABILITIES = [90, *(pytest.param(sm, marks=pytest.mark.slow) for sm in (75, 89))]
TORCH = ["torch", pytest.param("torch-cuda", marks=pytest.mark.gpu)]


def mixed(x, y, dt):
    x[1:, ::2] += dt * np.tanh(y[:-1, ::2] - x[:-1, ::2])
    return (x * y - 1).astype(np.float32), np.sqrt(abs(x)).sum(0), (y > 0).T


fused_mixed = fuse.jit(mixed)


def arguments(shape=(33, 47)):
    return *np.random.default_rng(0).standard_normal((2, *shape)), 0.1


@pytest.mark.parametrize("library", TORCH)
@pytest.mark.slow
def test_tensors_go_in_and_come_out(library):
    torch = pytest.importorskip("torch")
    comparing.check(library, fused_mixed, *arguments(), oracle=fused_mixed.reference)
    x = torch.linspace(-3, 3, 50, dtype=torch.bfloat16, device=library.partition("-")[2] or "cpu")
    got = fuse.jit(lambda x: x * x - x)(x)
    assert (got.dtype, got.device) == (x.dtype, x.device)
    assert torch.equal(got, x * x - x)


@pytest.mark.slow
def test_a_changed_tensor_never_gets_a_stale_kernel():
    torch = pytest.importorskip("torch")
    fast, x, y = fuse.jit(lambda a, b: a * 3 - b), torch.arange(16.0).view(4, 4), torch.ones(4, 4)
    for a, b in (x, y), (x.T, y), (x[:1], y), (x.double(), y.double()), (x, x), (y, x), (x, y[:, :1]):
        assert torch.equal(fast(a, b), a * 3 - b)
    for rejected in torch._neg_view(x), x.to("meta"), x.to_sparse(), x.clone().requires_grad_():
        with pytest.raises(bitforbit.Error):
            fast(rejected, y)
    with torch.no_grad():
        assert torch.equal(fast(rejected, y), x * 3 - y)
    with pytest.raises(bitforbit.Error, match="needs gradients"):
        fast(rejected, y)


def clamped(x, y):
    fixed, moving = np.maximum(np.minimum(x - y, 4), 0), np.maximum(0, np.minimum(x, y))
    return np.where(fixed == 4, y, fixed * 3), moving, moving == y, np.maximum(np.abs(x), y)


WHOLE_NUMBERS = np.mgrid[-6:7, -6:7].astype(np.int32)


def test_a_clamped_integer_is_compared_rightly(everywhere):
    everywhere(clamped, *WHOLE_NUMBERS)


@pytest.mark.slow
def test_the_assembler_cannot_join_a_clamp_to_a_comparison(monkeypatch):
    pytest.importorskip("cuda.core")
    from bitforbit.core import nvrtc

    def joined():
        return assembler.compares_a_clamp(
            fuse.jit(clamped).explain(*WHOLE_NUMBERS, device="cuda").kernels[0].source
        )

    assert not joined()
    monkeypatch.setattr(cuda_thread, "_HIDDEN_ZERO", "0")
    assert joined() or nvrtc.version() != (13, 0)


@pytest.mark.slow
def test_a_kernel_that_begins_early_loads_nothing_before_its_turn():
    given = shallow_water.inputs(np.random.default_rng(0), (900, 900))
    for kernel in fuse.jit(shallow_water.step).explain(*given, device="cuda").kernels:
        code = assembler.listing(kernel.source)
        assert 0 < code.find("ACQBULK") < code.find("LDG") and ".CONSTANT" not in code


@pytest.mark.gpu
def test_overlapping_launches_see_each_others_results():
    import cupy

    def step(a, b):
        b[...] = a[::-1] * 3 + 1
        a[...] = b[::-1] ^ b

    fast, host = fuse.jit(step), np.arange(2 * 300_001, dtype=np.uint32).reshape(2, -1)
    given, stream = [cupy.asarray(array) for array in host], cupy.cuda.Stream()
    with stream:
        fast(*given)
        stream.begin_capture()  # A graph leaves no gaps in which a kernel could finish anyway.
        for _ in range(99):
            fast(*given)
        stream.end_capture().launch()
        stream.synchronize()
    for _ in range(100):
        step(*host)
    assert_same([array.get() for array in given], list(host))


@pytest.mark.slow
def test_autograd_is_never_bypassed():
    torch = pytest.importorskip("torch")
    weight, x = torch.ones(3, requires_grad=True), torch.ones(3)
    double = fuse.jit(lambda x: np.multiply(x, 2, out=x))
    with pytest.raises(bitforbit.Error, match="needs gradients"):
        double(weight)
    loss = (weight * x).sum()
    double(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_any_number_of_threads(threads):
    given = shallow_water.inputs(np.random.default_rng(1), (601, 523))
    comparing.check("cpu", fuse.jit(shallow_water.step, threads=threads), *given)


def _run(shape=(700, 900)):
    given = arguments(shape)
    return [*fused_mixed(*given), given[0]]


def test_calls_from_several_threads():
    expected = _run()
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        for got in threads.map(lambda _: _run(), range(8)):
            assert_same(got, expected)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process():
    expected = _run()
    with multiprocessing.get_context("fork").Pool(1) as child:
        assert_same(child.apply_async(_run).get(120), expected)


def test_pickling():
    assert pickle.loads(pickle.dumps(fused_mixed.__class__(mixed, threads=1))).__wrapped__ is mixed
    comparing.check(
        "cpu", pickle.loads(pickle.dumps(fused_mixed)), *arguments(), oracle=fused_mixed.reference
    )


@pytest.mark.slow
def test_a_callers_flushing_changes_nothing_and_stays():
    torch, x = pytest.importorskip("torch"), np.full(2_000_000, 3e-310)
    expected = x * 0.5 + 1e-320 / 3
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor cannot flush")
    try:
        got = fuse.jit(lambda x, d: x * 0.5 + d)(x, expected.dtype.type(1e-320 / 3))
        flushing = pool._exchange_float_mode(machine.DEFAULT_FLOAT_MODE) != machine.DEFAULT_FLOAT_MODE
    finally:
        torch.set_flush_denormal(False)
    assert flushing
    assert_same(got, expected)


PROGRAM = """
import hashlib, numpy as np
from fuse.test_devices import _run, fuse, isoneutral
fields = isoneutral.stratified_inputs(np.random.default_rng(0), (9, 8, 21))
fuse.jit(isoneutral.mix)(*fields)
print(hashlib.sha256(b"".join(each.tobytes() for each in [*fields, *_run((33, 47))])).hexdigest())
"""


def in_another_process(prelude="", **variables):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **variables}
    command = [sys.executable, "-c", prelude + PROGRAM]
    return subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.fixture(scope="module")
def digest():
    return in_another_process()


@pytest.mark.parametrize("processor", ["x86-64", "haswell"])
@pytest.mark.slow
def test_older_processors_give_the_same_bits(processor, digest):
    if not binding.get_host_cpu_features().get("avx2"):
        pytest.skip("needs x86 with AVX2")
    assert in_another_process(NUMBA_CPU_NAME=processor) == digest


@pytest.mark.slow
def test_a_second_process_compiles_nothing(digest):
    assert in_another_process("from bitforbit.core import llvm; del llvm._parsed") == digest


def test_no_processor_contracts_and_all_use_vectors():
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    x = np.ones((50, 70))
    (kernel,) = fuse.jit(lambda a, b: a[1:] * b[1:] - a[:-1] * b[:-1]).explain(x, x + 1).kernels
    arm = binding.Target.from_triple("aarch64-linux-gnu").create_target_machine("neoverse-n1", opt=2)
    for text, product in [
        (arm.emit_assembly(binding.parse_assembly(kernel.source)), r"fmul\s+v\d+\.2d"),
        (llvm.assembly(kernel.source, in_order=True), r"mulpd|fmul.*2d"),
    ]:
        assert re.search(product, text)
        assert not re.search(r"fn?m(add|sub|la|ls)", text)


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_cuda_sources_compile(capability):
    pytest.importorskip("cuda.core")
    from bitforbit.core import nvrtc

    def narrow(h, n):
        return (h * h).astype(np.int8) // n, np.float32(h) ** 1.5, np.sin(h).max(), (h % 3).astype(bool)

    fields = isoneutral.random_inputs(np.random.default_rng(0), (9, 8, 7))
    halves = fuse.Layout.dense(np.float16, [1 << 32]), 3
    for function, given in (isoneutral.mix, fields), (mixed, arguments()), (narrow, halves):
        for kernel in fuse.jit(function).explain(*given, device="cuda").kernels[:3]:
            assert nvrtc.cubin(kernel.source, capability).startswith(b"\x7fELF")


def _far_apart(x):
    x[::-1, 1:] += x[:, :-1] * 2
    return x.T + 1


def test_offsets_beyond_32_bits_in_a_small_array():
    """Pages that are never touched take no memory."""
    stride = (1 << 31) + 4096
    x = np.ndarray((3, 40), np.int16, mmap.mmap(-1, 3 * stride), strides=(stride, 2))
    x[...] = expected = np.arange(120, dtype=np.int16).reshape(3, 40)
    assert_same([fuse.jit(_far_apart)(x), x], [_far_apart(expected), expected])
    assert "long long Index" in fuse.jit(_far_apart).explain(x, device="cuda").kernels[-1].source


@pytest.mark.gpu
def test_more_than_2_to_the_32_elements_on_a_gpu():
    import cupy

    if cupy.cuda.runtime.memGetInfo()[0] < 12 << 30:
        pytest.skip("needs 12 GB on the GPU")
    x = cupy.zeros((1 << 32) + 77, np.uint8)
    x[-2] = 5
    got = fuse.jit(lambda x: x[1:] + x[:-1] * 2 + 1)(x)
    assert (got[-3:].tolist(), int(fuse.jit(np.sum)(got))) == ([1, 6, 11], len(got) + 15)
    rows = cupy.ndarray((3, 40), np.int16, x.data, (1 << 31, 2))
    expected = np.arange(120, dtype=np.int16).reshape(3, 40)
    rows[...] = cupy.asarray(expected)
    assert_same([fuse.jit(_far_apart)(rows).get(), rows.get()], [_far_apart(expected), expected])


def test_launches_take_the_callers_stream_and_wait_for_nothing(emulated):
    import cupy

    fast, (x, y, dt) = fuse.jit(mixed), arguments()
    cupy.cuda.get_current_stream().ptr = 99
    fast(cupy.asarray(x), cupy.asarray(y), dt)
    before = emulated.synchronisations
    fast(cupy.asarray(x), cupy.asarray(y), 2 * dt)
    assert {launche.stream for launche in emulated.launches} == {99}
    assert emulated.synchronisations == before


@pytest.mark.parametrize("shape, launches", [((16, 16), 1), ((29, 31), 1), ((40, 40), 4)])
def test_small_kernels_share_a_launch(emulated, shape, launches):
    comparing.check("cupy", shallow_water.step, *shallow_water.inputs(np.random.default_rng(0), shape))
    assert len(emulated.launches) == launches


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_a_shared_launch_compiles(capability):
    pytest.importorskip("cuda.core")
    from bitforbit.core import nvrtc

    def step(h, u, v, dt):
        shallow_water.step(h, u, v, dt)
        h[...] = sum(h / (u[1:] + n) for n in range(8))

    given = shallow_water.inputs(np.random.default_rng(0), (8, 8))
    plan = planner.plan(rehearsal.rehearse(step, given, {}).trace.graph)
    (source,) = cuda.launches(plan.kernels, frozenset())
    assert "slow_path(" in source.text and nvrtc.cubin(source.text, capability).startswith(b"\x7fELF")


@pytest.mark.gpu
def test_a_call_can_be_captured_as_a_graph():
    torch = pytest.importorskip("torch")
    x, y, dt = arguments()
    on_gpu, graph = [torch.from_numpy(array).cuda() for array in (x, y)], torch.cuda.CUDAGraph()
    fused_mixed(*(tensor.clone() for tensor in on_gpu), dt)
    with torch.cuda.graph(graph):
        got = fused_mixed(*on_gpu, dt)
    for _ in range(2):
        graph.replay()
        assert_same(comparing.on_host([*got, on_gpu[0]]), [*fused_mixed(x, y, dt), x])


def test_arrays_on_two_devices_are_rejected_but_constants_follow(emulated):
    import cupy

    weights, x = np.arange(6.0)[::-2], np.ones(3)
    with pytest.raises(bitforbit.Error, match="b is on cpu and a on cuda:0"):
        fuse.jit(lambda a, b: a + b)(cupy.asarray(x), x)
    comparing.check("cupy", lambda x: x * weights + np.array([1, 2, 3]), x)
