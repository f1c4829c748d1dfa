"""The CUDA source and its launching code: compiled for real GPUs, and run on an emulated or a real one."""

import contextlib
import re
import subprocess

import numpy as np
import pytest
from softmax.cases import BFLOAT16, TYPES, Problem, bits, layouts, logits
from support import assembler, emulation

from bitforbit import Error
from bitforbit.audit.gpu import toolkit
from bitforbit.core import pool
from bitforbit.core.arrays import Layout
from bitforbit.softmax import geometry, launch_config, softmax, token_logprobs
from bitforbit.softmax.arithmetic import OPERATIONS
from bitforbit.softmax.launch_config import GpuLimits, LaunchConfig

pytest.importorskip("cuda.core")

import softmax_sweep
from cuda.bindings import driver

from bitforbit.core import nvrtc
from bitforbit.softmax import cuda_source

pytestmark = pytest.mark.usefixtures("fresh_plans")

H100 = GpuLimits(132, 16, True)

# Every operation, type and kind of launch. The last item is the final launch's kernel and cluster.
CASES = [
    ("softmax", np.float32, 2, 131_072, "dense", ("resident", 16)),
    ("rms_softmax", BFLOAT16, 2, 50_257, "dense", ("resident", 16)),
    ("logsumexp", np.float64, 3, 9000, "padded", ("resident", 8)),
    ("log_softmax", np.float16, 3, 3000, "padded", ("resident", 1)),
    ("token_logprobs", np.float32, 37, 781, "reversed", ("resident", 1)),
    ("softmax_backward", BFLOAT16, 70, 24, "dense", ("resident", 1)),
    ("log_softmax_backward", np.float32, 70, 3, "misaligned", ("resident", 1)),
    ("logsumexp_backward", np.float16, 19, 300, "transposed", ("resident", 1)),
    ("token_logprobs_backward", np.float32, 11, 2100, "transposed", ("write_results", 1)),
    ("rms_backward", np.float32, 1, 600_000, "dense", ("write_results", 1)),
    ("temperature_backward", np.float32, 5, 2, "dense", ("resident", 1)),
    ("rms_temperature_backward", np.float32, 5, 1100, "transposed", ("write_results", 1)),
    ("entropy", np.float64, 37, 100, "stepped", ("resident", 1)),
    ("token_logprobs_entropy", BFLOAT16, 2, 40_000, "dense", ("resident", 16)),
    ("entropy_backward", np.float32, 9, 2100, "transposed", ("write_results", 1)),
    ("token_logprobs_entropy_backward", np.float16, 3, 9000, "dense", ("resident", 8)),
]


@contextlib.contextmanager
def emulated(capability=90, clusters=1):
    """`clusters` is how many clusters of 16 blocks the GPU has room for."""
    with (
        emulation.gpu(capability=capability, multiprocessors=132, optimise="-O0") as card,
        pytest.MonkeyPatch.context() as patch,
    ):
        from bitforbit.core import cuda

        def prepared(kernel, *given, made=cuda.Kernel.__init__):
            made(kernel, *given)
            kernel._kernel.occupancy.max_active_clusters = lambda config, stream: clusters

        patch.setattr(cuda.Kernel, "__init__", prepared)
        yield card, __import__("cupy")


def variant(name, dtype, rows, width, layout="dense", card=H100):
    operation = OPERATIONS[name]
    x = Layout.dense(dtype, (rows, width), (1, 0) if layout == "transposed" else None)
    described = geometry.describe(x, x, Layout.dense(dtype, (rows,)) if operation.per_row else x, 1)
    addresses = [x.dtype.itemsize * (layout == "misaligned")] * 3
    chunk = launch_config.chunk_size(described, operation.per_row, addresses)
    config = next(launch_config.candidates(operation, described, chunk, card))
    return cuda_source.Variant.of(operation, described, chunk, config)


QUICK = ("softmax", "token_logprobs_backward")  # One resident kernel, and one streamed.
IN_TIERS = [
    pytest.param(case, id=case[0], marks=[] if case[0] in QUICK else pytest.mark.slow) for case in CASES
]


@pytest.mark.parametrize("case", IN_TIERS)
def test_the_kernels_give_the_references_bits(case):
    *given, layout, launch = case
    problem = Problem(*given)
    with emulated() as (card, cupy):
        actual = problem.solve(layouts(cupy.asarray)[layout], cupy.asarray)
        assert bits(actual) == bits(problem.expected())
        assert (card.launches[-1].name, card.launches[-1].cluster[0], card.synchronisations) == (*launch, 0)


@pytest.mark.parametrize(
    ("options", "launches"),
    [
        ({"capability": 75}, [("tile_sums", 1), ("tile_weights", 1), ("write_results", 1)]),
        ({"clusters": 0}, [("resident", 8)]),
    ],
)
@pytest.mark.slow
def test_a_gpu_without_large_clusters_gives_the_same_bits(options, launches):
    problem = Problem("rms_softmax", BFLOAT16, 2, 50_257)
    with emulated(**options) as (card, cupy):
        assert bits(problem.solve(cupy.asarray, cupy.asarray)) == bits(problem.expected())
        assert [(launch.name, launch.cluster[0]) for launch in card.launches] == launches


FORCED_CONFIGS = [
    LaunchConfig(groups=5, tiles_per_group=2, cluster=4, mbarrier=False),
    LaunchConfig(groups=2, parts=3),
]


@pytest.mark.parametrize("real", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("config", FORCED_CONFIGS)
@pytest.mark.slow
def test_forced_configs_handle_masks_and_rows_with_no_answer(monkeypatch, config, real):
    x = logits((5, 36_000))
    x[0, :30_000], x[1], x[2, 20_000], x[3, -1] = -np.inf, -np.inf, np.inf, np.nan
    monkeypatch.setattr(launch_config, "candidates", lambda *_: [config._replace(registers=96)])
    with contextlib.nullcontext((None, __import__("cupy"))) if real else emulated() as (_, cupy):
        from bitforbit.core import cuda

        if config.cluster > 1 and cuda.gpu(0).capability < 90:
            pytest.skip("this GPU has no clusters")
        given = cupy.asarray(x)
        assert bits(softmax(given, out=given).get()) == bits(softmax(x))


@pytest.mark.parametrize("real", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("name", "given", "dtype", "result", "config"),
    [
        ("token_logprobs_entropy", BFLOAT16, np.float32, None, FORCED_CONFIGS[1]),
        ("token_logprobs_entropy_backward", BFLOAT16, np.float32, BFLOAT16, FORCED_CONFIGS[0]),
        ("token_logprobs_backward", np.float32, np.float64, np.float32, None),
        ("softmax_backward", np.float32, np.float32, np.float16, None),
        ("log_softmax", np.float16, np.float64, None, None),
    ],
)
@pytest.mark.slow
def test_ignored_rows_and_mixed_types_give_the_cpus_bits(
    monkeypatch, real, name, given, dtype, result, config
):
    problem = Problem(name, given, 4, 36_000).ignoring()
    rows = problem.temperature, problem.upstream, problem.entropy_upstream
    problem.temperature, problem.upstream, problem.entropy_upstream = (array.astype(dtype) for array in rows)
    out = None if result is None else np.empty(problem.x.shape, result)
    expected = bits(problem.solve(out=out, dtype=dtype))
    if config:
        monkeypatch.setattr(launch_config, "candidates", lambda *_: [config._replace(registers=168)])
    with contextlib.nullcontext((None, __import__("cupy"))) if real else emulated() as (_, cupy):
        from bitforbit.core import cuda

        if config and config.cluster > 1 and cuda.gpu(0).capability < 90:
            pytest.skip("this GPU has no clusters")
        out = None if result is None else cupy.asarray(np.zeros_like(out))
        assert bits(problem.solve(cupy.asarray, cupy.asarray, out=out, dtype=dtype)) == expected


def test_bad_tokens_and_temperatures_give_nan_and_bad_arrays_are_errors():
    x = logits((6, 781))
    with emulated() as (_, cupy):
        given, tokens = layouts(cupy.asarray)["reversed"](x), np.array([-1, 781, 2**40, 5, 5, 5])
        temperatures = cupy.asarray(np.float32([1, 1, 1, 0, np.nan, 1]))
        actual = token_logprobs(given, cupy.asarray(tokens), temperature=temperatures).get()
        assert bits(actual) == bits(np.float32([*[np.nan] * 5, token_logprobs(x[5], 5)]))
        with pytest.raises(Error, match="tokens is a NumPy array on cpu, and x is on cuda:0"):
            token_logprobs(given, tokens)
        with pytest.raises(Error, match="not aligned"):
            softmax(cupy.ndarray((2, 8), np.float32, cupy.cuda.alloc(80) + 2))


def test_a_call_goes_down_the_callers_stream_and_can_be_captured(monkeypatch):
    x = logits((2, 131_072))
    with emulated() as (card, cupy):
        monkeypatch.setattr(cupy.cuda, "get_current_stream", lambda index: type("Stream", (), {"ptr": 77}))
        given = cupy.asarray(np.zeros_like(x))
        driver.cuStreamBeginCapture(77, None)
        actual = softmax(given)
        _, graph = driver.cuStreamEndCapture(77)
        given[...] = x
        assert not card.launches
        driver.cuGraphLaunch(graph, 5)
        assert bits(actual.get()) == bits(softmax(x)) and len(card.launches) == 1


@pytest.mark.slow
def test_the_sweep_runs():
    with emulated(capability=89):
        _, line = softmax_sweep.lines([("softmax", np.float32, 2, 2048)], calls=1)
    assert re.fullmatch(r"sof flo 2x2048 1x2x1/56 [\d.]+ \(.*\) best 1x2x1/56 [\d.]+", line)


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_cupy_arrays_on_a_real_gpu(case):
    import cupy

    problem = Problem(*case[:4])
    actual = problem.solve(
        layouts(cupy.asarray)[case[4]], lambda array: cupy.asarray(np.repeat(array, 2))[::2]
    )
    assert bits(actual) == bits(problem.expected())


def test_the_main_kernel_compiles():
    assert nvrtc.cubin(cuda_source.source(variant(*CASES[0][:5])), 90)[:4] == b"\x7fELF"


@pytest.mark.slow
@pytest.mark.parametrize("capability", [75, 89, 90])
def test_every_kind_of_kernel_compiles(capability):
    card = H100 if capability == 90 else GpuLimits(40, 1, False)
    sources = [cuda_source.source(variant(*case[:5], card)) for case in CASES]
    codes = []
    pool.for_each(lambda i: codes.append(nvrtc.cubin(sources[i], capability)), len(sources), 2)
    assert [code[:4] for code in codes] == [b"\x7fELF"] * len(CASES)
    assert capability < 90 or not any(map(assembler.compares_a_clamp, sources))


@pytest.mark.parametrize(
    "size", [(np.float32, 32, 131_072), (np.float32, 8192, 4096), (BFLOAT16, 8192, 4096)]
)
@pytest.mark.slow
def test_the_tuned_kernels_spill_nothing_and_move_16_bytes_at_once(tmp_path, size):
    if not (program := toolkit.tool("cuobjdump")):
        pytest.skip("this needs cuobjdump")
    path = tmp_path / "kernel.cubin"
    path.write_bytes(nvrtc.cubin(cuda_source.source(variant("softmax", *size)), 90))
    usage = subprocess.run([program, "-res-usage", path], capture_output=True, text=True, check=True).stdout
    assert "STACK:0 " in usage and variant("softmax", *size).chunk * np.dtype(size[0]).itemsize == 16


@pytest.mark.parametrize(
    "card", [H100, GpuLimits(170, 16, True), GpuLimits(16, 16, True), GpuLimits(14, 1, False)]
)
def test_every_size_has_a_config_that_any_gpu_accepts(card):
    random = np.random.default_rng(0)
    for _ in range(500):
        rows, width = (int(2 ** random.uniform(0, power)) for power in (14, 22))
        given = random.choice(list(OPERATIONS)), TYPES[random.integers(4)], rows, width
        layout = random.choice(["dense", "transposed", "misaligned"])
        for largest in {card.max_cluster, min(card.max_cluster, launch_config.PORTABLE_CLUSTER)}:
            chosen = variant(*given, layout, card._replace(max_cluster=largest))
            config = chosen.config
            assert config.threads % 32 == 0 and config.threads <= 1024 and config.blocks >= 1
            assert (
                config.parts or config.cluster * config.groups * config.tiles_per_group * chosen.span >= width
            )
            assert config.cluster <= largest and chosen.span % (config.group_size * chosen.chunk) == 0
