"""The study's variants and its checks of them, on an emulated GPU and on a real one."""

import contextlib
import dataclasses
import json
import time
import types

import numpy as np
import pytest
from support import emulation

from bitforbit import Error
from bitforbit.audit import tracing
from bitforbit.audit.gpu import driver, toolkit
from bitforbit.audit.harness.process import Failure
from bitforbit.cli.main import main
from bitforbit.softmax import dispatch
from bitforbit.studies.harness.isolation import Process, Unavailable
from bitforbit.studies.harness.study import OURS, Options
from bitforbit.studies.softmax import implementations, samplers, speed, workloads
from bitforbit.studies.softmax import run as softmax_study
from bitforbit.studies.softmax.baselines import cudnn, variants
from bitforbit.studies.softmax.baselines.variants import VARIANTS
from bitforbit.studies.softmax.checks import memory, outputs, sanitizers
from bitforbit.studies.softmax.results import COPY, OURS_ON_GPU
from bitforbit.studies.softmax.workloads import Case, Setting

RAGGED, WAVES = Case("negative", 2, 8193), Case("spiked", 5, 12_288)
TINY = dataclasses.replace(
    workloads.QUICK,
    rows=(2,),
    columns=8192,
    rounds=2,
    calls=2,
    edge_cases=(RAGGED, WAVES, Case("tiny", 3, 3)),
    traced=(RAGGED, WAVES),
    stressed=(1, 8193),
    replays=6,
    stress_inputs=3,
)
SETTING = Setting("cuda:0", TINY, 0)


class FakeCudnn:
    """Takes cuDNN's arguments, and works on the emulated stream that it was given."""

    def __init__(self, card):
        self._card, self._shapes = card, {}

    def cudnnCreate(self, handle):
        handle._obj.value = 1

    def cudnnCreateTensorDescriptor(self, matrix):
        matrix._obj.value = len(self._shapes) + 1

    def cudnnSetTensor4dDescriptor(self, matrix, layout, dtype, *shape):
        assert (layout, dtype, *shape[2:]) == (0, 0, 1, 1)
        self._shapes[matrix.value] = shape[:2]

    def cudnnSetStream(self, handle, stream):
        self._stream = stream.value or 0

    def cudnnSoftmaxForward(self, handle, algorithm, mode, alpha, matrix, x, beta, _, out):
        assert (algorithm, mode, alpha._obj.value, beta._obj.value) == (1, 0, 1, 0)
        kind = np.ctypeslib.as_ctypes_type(np.dtype((np.float32, self._shapes[matrix.value])))
        x, out = (np.ctypeslib.as_array(kind.from_address(pointer.value)) for pointer in (x, out))

        def work():
            self._card.launches.append("cuDNN's")
            out[...] = workloads.expected(np.nan_to_num(x), workloads.PLAIN)

        self._card.queue(self._stream, work, "kernel")


def in_this_process(_, job):
    try:
        return job()
    except Exception as error:
        raise Failure(f"raised {error!r}") from error


@contextlib.contextmanager
def emulated(monkeypatch, **options):
    """Fakes too for what the emulator lacks: cuDNN, the profiler, the audit's clock and its workers."""
    with emulation.gpu(**{"multiprocessors": 2, **options}) as card:
        from cuda.bindings import driver as bindings

        marks, replayed, replay, library = {}, [], bindings.cuGraphLaunch, FakeCudnn(card)

        @contextlib.contextmanager
        def profiled(index):
            recorder, before = tracing.Recorder(), len(card.launches)
            replayed.clear()
            yield recorder
            recorder.trace = tracing.Trace(launches=len(card.launches) - before, graph_launches=len(replayed))

        context = types.SimpleNamespace(
            index=0,
            synchronize=lambda: None,
            delay=lambda milliseconds: None,
            mark=lambda which: marks.update({which: time.perf_counter()}),
            marked_s=lambda: marks[1] - marks[0],
        )
        with monkeypatch.context() as patch:
            patch.setattr(bindings, "cuGraphLaunch", lambda *args: replayed.extend(args[0]) or replay(*args))
            patch.setattr(tracing, "tracing", profiled)
            patch.setattr(driver, "contexts", lambda: [context])
            patch.setattr(cudnn, "library", lambda: library)
            dispatch.clear()
            patch.setattr(Process, "evaluate", in_this_process)
            try:
                yield card
            finally:
                dispatch.clear()
                for cached in cudnn.handle, cudnn._matrix, samplers._sampler, outputs._stress_inputs:
                    cached.cache_clear()


def without_pytorch(device):
    raise Unavailable("There is no PyTorch for this GPU.")


def test_there_are_17_with_the_published_launches():
    launches = [variant.launches for variant in VARIANTS.values()]
    assert launches == [9, 3, 3, 2, 2, 1, 1, 1, 1, 1, 1, 1, 3, 9, 3, 1, 1]
    apart = {name for name, variant in VARIANTS.items() if not variant.shares_order}
    assert apart == {"cudnn", "streaming", "local_materialize2", "local_recompute2"}


@pytest.mark.parametrize(("capability", "tile"), [(75, 8192), (89, 4096)])
@pytest.mark.slow
def test_the_tracing_build_compiles(capability, tile):
    pytest.importorskip("cuda.core")
    from bitforbit.core import nvrtc

    code = nvrtc.cubin(variants.source(tile, tracing=True), capability)
    assert all(
        f".text.{step.kernel}\0".encode() in code for variant in VARIANTS.values() for step in variant.steps
    )


def plant(monkeypatch, *changes):
    honest = variants.source

    def source(*arguments, **options):
        text = honest(*arguments, **options)
        for old, new in changes:
            assert text.count(old) == 1, old
            text = text.replace(old, new)
        return text

    monkeypatch.setattr(variants, "source", source)


@pytest.mark.slow
def test_the_masked_build_keeps_its_extra_traffic_and_a_constant_mask_would_not(monkeypatch):
    try:
        (status, _), counts = memory.traffic(4096, 90)
    except Unavailable as missing:
        pytest.skip(str(missing))
    wide = {traffic.kernel: (traffic.wide_loads, traffic.wide_stores) for traffic in counts}
    assert (status, wide["retained"], wide["masked"], wide["phase_b"]) == ("pass", (4, 4), (12, 8), (4, 0))
    plant(monkeypatch, ("persist<false>(job, job.option)", "persist<false>(job, RELOAD & job.option)"))
    assert memory.traffic(4096, 90)[0][0] == "fail"


def study(monkeypatch, tmp_path, flags):
    monkeypatch.setattr(workloads, "QUICK", TINY)
    status = main(f"study softmax --quick --device cuda --out {tmp_path / 'study'} {flags}".split())
    found = json.loads((tmp_path / "study" / "study.json").read_text())
    return status, found, {(check["name"], check["subject"]): check for check in found["checks"]}


@pytest.mark.slow
def test_all_17_and_ours_pass_on_the_emulator(monkeypatch, tmp_path):
    monkeypatch.setattr(implementations, "pytorch", without_pytorch)
    monkeypatch.setattr(memory, "traffic", lambda *_: without_pytorch(None))
    with emulated(monkeypatch) as card:
        flags = "--part outputs --part stress --part counts --part rounds"
        status, found, checks = study(monkeypatch, tmp_path, flags)
    assert (status, found["failures"], found["required_checks_passed"]) == (0, [], False)
    ran = "outputs", "intermediates", "bitwise groups", "traces", "stress replays", "kernel counts", "rounds"
    assert {check["status"] for check in checks.values() if check["required"] and check["name"] in ran} == {
        "reduced"
    }
    assert checks["rounds", "PyTorch"]["status"] == checks["memcheck", "retained"]["status"] == "not run"
    for benchmark in found["runs"][0]["races"]:
        assert [lap["contender"] for lap in benchmark["laps"]] == [OURS, COPY, *VARIANTS]
    # Five rows of three tiles on eight places go in three waves, of which the last is short.
    assert {config.grid for config in card.launches if getattr(config, "cooperative", False)} >= {(3, 2, 1)}
    assert "What each step gains" in (tmp_path / "study" / "study.html").read_text()


@pytest.mark.slow
def test_the_larger_tile_and_more_tiles_than_lanes_give_one_hash(monkeypatch):
    wide = Case("negative", 1, 270_001)
    setting = Setting(
        "cuda:0", dataclasses.replace(TINY, tiles=(8192,), rows=(), edge_cases=(wide, WAVES)), 0
    )
    names = "baseline", "local_recompute", "row_retained", "both_reload"
    with emulated(monkeypatch, multiprocessors=9):
        found = [outputs.outputs(setting, name) for name in names]
    assert {status for (status, _), _ in found} == {"pass"}
    assert len({output.digest for _, results in found for output in results}) == 2


@pytest.mark.slow
def test_as_a_function_it_takes_a_misaligned_input_and_refuses_what_it_cannot_do(monkeypatch):
    host = WAVES.drawn(0)
    with emulated(monkeypatch):
        import cupy

        retained = implementations.function("retained", workloads.RMS, "cuda:0")
        shifted = cupy.asarray(np.append(host[0, 0], host))[1:].reshape(host.shape)
        assert retained(shifted).get().tobytes() == retained(cupy.asarray(host)).get().tobytes()
        with pytest.raises(Error, match="contiguous"):
            retained(shifted.T)
        with pytest.raises(Error, match="does not fit"):
            retained(cupy.empty((1, 9 * 4096), np.float32))


FAULTS = (
    # row_retained waits for nobody.
    (
        "    if (threadIdx.x == 0) {\n        unsigned* word",
        "    if (threadIdx.x == 0 && !by_row) {\n        unsigned* word",
    ),
    # The baseline takes padding for zeros, which changes its maxima and its bits but hardly its values.
    ("thread_reduce<Max>(tile.load(job.x, MINUS_INFINITY))", "thread_reduce<Max>(tile.load(job.x, 0))"),
    # streaming writes to its input, and local_recompute leaves a tile unwritten.
    (
        "divide(tile, e, block_reduce<Sum>(sum));",
        "divide(tile, e, block_reduce<Sum>(sum));\n    if (job.columns == 3) *(float*)job.x = 0;",
    ),
    ("divide(tile, exponentials(v, row),", "if (tile.index != 2) divide(tile, exponentials(v, row),"),
    # local_materialize2 reads past its input.
    ("{ scanning<true>(job); }", "{ job.out[0] = job.x[job.rows * job.columns + 4], scanning<true>(job); }"),
    # cudnn's scale depends on the output of the call before, by a last bit.
    ("times(v, factor));\n}", "times(v, factor * (1 + job.barriers[1] % 2 * 2e-7f)));\n}"),
    (
        "KERNEL rms(const Job job) {",
        "KERNEL rms(const Job job) {\n    if (!threadIdx.x && !blockIdx.x && !blockIdx.y) job.barriers[1]++;",
    ),
)


@pytest.mark.slow
def test_each_planted_fault_is_found_and_the_others_still_run(monkeypatch, tmp_path):
    plant(monkeypatch, *FAULTS)
    monkeypatch.setattr(outputs, "GPU_SUBJECTS", tuple(VARIANTS))
    with emulated(monkeypatch):
        status, found, checks = study(monkeypatch, tmp_path, "--part outputs --part stress")
    assert status == 1 and not found["ok"]
    for check, subject, words in [
        ("traces", "row_retained", "began before the one before it had ended"),
        ("stress replays", "row_retained", "elements are wrong"),
        ("intermediates", "baseline", "tile maxima are wrong"),
        ("bitwise groups", "baseline", "not the other variants'"),
        ("outputs", "streaming", "changed its input"),
        ("outputs", "local_recompute", "of its bound"),
        ("outputs", "local_materialize2", "illegal address"),
        ("stress replays", "cudnn", "the same input gave other bits"),
    ]:
        assert checks[check, subject]["status"] == "fail" and words in checks[check, subject]["detail"]
    assert checks["outputs", "baseline"]["status"] == "reduced"
    assert {check["status"] for (_, who), check in checks.items() if who == "both_reload"} == {
        "reduced",
        "not run",
    }


@pytest.mark.slow
def test_a_checker_that_accepts_zeros_fails_the_stress(monkeypatch):
    with emulated(monkeypatch):
        monkeypatch.setattr("bitforbit.studies.softmax.baselines.launch.ABSOLUTE", 1.0)
        assert outputs.stress(SETTING, "retained") == ("fail", "The checker accepted an output of zeros.")


@pytest.mark.slow
def test_a_kernel_too_many_in_the_profile_or_the_graph_fails_the_count(monkeypatch):
    with emulated(monkeypatch) as card:
        from bitforbit.studies.softmax.baselines import launch

        replay, capture = launch.Graph.__call__, launch.Graph
        monkeypatch.setattr(capture, "__call__", lambda graph: (replay(graph), card.launches.append("stray")))
        assert outputs.kernel_count(SETTING, "retained")[0] == "fail"
        monkeypatch.setattr(capture, "__call__", replay)
        assert outputs.kernel_count(SETTING, "retained")[0] == "pass"
        monkeypatch.setattr(launch, "Graph", lambda index, work, times=1: capture(index, work, 2))
        assert outputs.kernel_count(SETTING, "retained")[0] == "fail"


@pytest.mark.slow
def test_a_benchmark_drops_who_fails_marks_who_is_wrong_and_shuffles_the_rest(monkeypatch):
    plant(monkeypatch, *FAULTS)
    chosen = "retained", "baseline", "local_recompute", "local_materialize2"
    monkeypatch.setattr(speed, "VARIANTS", chosen)
    monkeypatch.setattr(implementations, "pytorch", without_pytorch)
    turns, turn = [], samplers._Sampler.sample
    monkeypatch.setattr(
        samplers._Sampler, "sample", lambda track, entry: turns.append(entry) or turn(track, entry)
    )
    with emulated(monkeypatch):
        sizes = dataclasses.replace(TINY, rows=(1,), columns=12_288, rounds=3, calls=1)
        (run,) = softmax_study.run(sizes, Options("cuda", ["rounds"])).runs
    statuses = {check.subject: check.status for check in run.checks}
    assert [statuses[name] for name in (OURS_ON_GPU, *chosen)] == ["reduced"] * 3 + ["fail"] * 2
    assert [timing.correct for timing in run.benchmarks[0].timings] == [True] * 4 + [False]
    rounds = [tuple(turns[start : start + 5]) for start in range(0, 15, 5)]
    assert len(set(rounds)) == 3 and len(set(map(frozenset, rounds))) == 1


@pytest.mark.parametrize(
    ("place", "value", "words"),
    [((1, 0, 1, 0), 2, "ran 2 times"), ((2, 0, 0, 0), 0, "ran 0 times"), ((0, 0, 0, 2), 0, "did not end")],
)
def test_a_stamp_that_is_doubled_missing_or_open_is_named(place, value, words):
    stamps = np.array([[[[1, 2 * phase + 1, 2 * phase + 2]] * 2] for phase in range(3)], np.uint32)
    assert outputs.ordering_error(VARIANTS["retained"], stamps) is None
    stamps[place] = value
    assert words in outputs.ordering_error(VARIANTS["retained"], stamps)


def test_a_missing_cudnn_is_no_failure(monkeypatch):
    monkeypatch.setattr(cudnn, "_LIBRARY", "libcudnn.so.0")
    with pytest.raises(Unavailable, match="cuDNN 9 does not load"):
        cudnn.library.__wrapped__()


@pytest.mark.gpu
def test_all_17_and_ours_pass_on_a_gpu(monkeypatch, tmp_path):
    status, found, checks = study(monkeypatch, tmp_path, "--part outputs --part stress --part counts")
    assert (status, found["failures"]) == (0, [])
    assert {checks["stress replays", name]["status"] for name in ("row_retained", OURS_ON_GPU)} == {"reduced"}


def overrun(setting, subject, shapes):
    import cupy

    x = cupy.zeros((1, 8192), np.float32)
    implementations.launch.Launches(VARIANTS[subject], 4096, x, cupy.zeros((1, 4096), np.float32))()
    cupy.cuda.Device().synchronize()


@pytest.mark.gpu
def test_the_sanitizer_finds_a_write_past_the_output(monkeypatch):
    if not (program := toolkit.tool("compute-sanitizer")):
        pytest.skip("compute-sanitizer is not installed")
    monkeypatch.setattr(outputs, "exercise", overrun)
    status, detail = sanitizers.sanitize(SETTING, program, "memcheck", ["retained"])
    assert status == "fail" and "Invalid" in detail
