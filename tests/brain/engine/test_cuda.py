"""What only a GPU has: compilation for each architecture, smaller cards, and the sanitizer."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support import neuron_models
from support.circuits import agrees, assert_same, circuit, random_circuit, skipping_many

from bitforbit import brain
from bitforbit.brain.engine.tuning import Tuning
from bitforbit.brain.models.choice import PUBLISHED as MODELS


@pytest.mark.slow
@pytest.mark.parametrize("capability", [75, 89, 90])
@pytest.mark.parametrize(
    "shape",
    [
        ("malecns", 18, np.dtype("i4"), True, 512),
        ("malecns", 1, np.dtype("i8"), True, 1024),
        ("malecns", 3, np.dtype("i8"), False, 1024),
        ("shiu", 18, np.dtype("i4"), False, 1024, True, True),
        ("depressing", 18, np.dtype("i4"), False, 1024),
    ],
    ids=str,
)
def test_every_kernel_compiles(capability, shape):
    pytest.importorskip("cuda.core", reason="NVRTC is not installed")
    from bitforbit.brain.closed_loop import cuda_source as loop_source
    from bitforbit.brain.engine.cuda import source as cuda_source
    from bitforbit.core import nvrtc

    cns = random_circuit(0, 100)
    request = brain.Request.checked((), 1, neuron_models.MODELS[shape[0]](cns)).on(cns)
    model = request.neuron.model(has_current=shape[0] == "depressing")
    source = cuda_source.source(model, *shape[1:])
    files = list((Path(cuda_source.__file__).parent / "kernels").iterdir())
    assert all(f'"{file.name}"' in source for file in files)
    code = nvrtc.cubin(source, capability)
    assert code.startswith(b"\x7fELF")
    assert b".text.step_dense" in code
    assert b".text.loop" in nvrtc.cubin(loop_source.source(model, *shape[1:4]), capability)


@pytest.mark.gpu
def test_ten_seconds_of_the_ignited_load_equal_the_cpu(standin):
    hearing = brain.Poisson(standin.select("subclass=auditory"), hz=10)
    cpu, gpu = (
        brain.simulate(standin, hearing, 10_000, device=each, final_state=True) for each in ("cpu", "cuda")
    )
    assert cpu.n_spikes > 20_000_000
    assert gpu.digests == cpu.digests


@pytest.mark.gpu
def test_a_graph_larger_than_the_resident_threads():
    from bitforbit.core import cuda

    cns = random_circuit(6, 2048 * cuda.gpu(0).multiprocessors * 2 + 77, degree=8, heaviest=200)
    run = agrees("cuda", cns, brain.Poisson(cns.ids[::20], 200), 15)
    assert run.n_active > cns.n_neurons // 20


@pytest.mark.gpu
@pytest.mark.parametrize(("multiprocessors", "shared_bytes"), [(1, 48 << 10), (14, 64 << 10), (46, 99 << 10)])
def test_smaller_cards_give_the_same_bits(monkeypatch, multiprocessors, shared_bytes):
    from bitforbit.core import cuda

    gpu = cuda.gpu(0)
    monkeypatch.setattr(gpu, "multiprocessors", min(multiprocessors, gpu.multiprocessors))
    monkeypatch.setattr(gpu, "shared_bytes", min(shared_bytes, gpu.shared_bytes))
    monkeypatch.setattr(gpu, "_modules", {})
    cns = random_circuit(7, 70_000, heaviest=150)
    assert agrees("cuda", cns, brain.Poisson(cns.ids[:30], 200), 40, trials=2).n_active > 5000


@pytest.mark.gpu
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("cells", [500, 1000, 2500])
def test_more_trials_than_multiprocessors(model, cells):
    from bitforbit.core import cuda

    cns, trials = random_circuit(5, cells, heaviest=150), 2 * cuda.gpu(0).multiprocessors + 3
    arguments = {
        "stimuli": brain.Poisson(cns.ids[:9], 90),
        "duration_ms": 80,
        "model": model,
        "trials": trials,
    }
    for all_cells in False, True:
        run = brain.simulate(cns, **arguments, all_cells=all_cells, device="cuda")
        assert_same(run, brain.simulate(cns, **arguments, device="cpu"))
    assert run.n_active > 20


@pytest.mark.gpu
def test_batches_shrink_when_memory_is_short(monkeypatch):
    cns = random_circuit(5, 500, heaviest=100)
    arguments, batches = {"stimuli": brain.Poisson(cns.ids[:4], 80), "duration_ms": 30, "trials": 20}, []
    for room_bytes in 3 << 30, 0:
        monkeypatch.setattr("bitforbit.core.cuda.Memory.room_bytes", lambda _, room=room_bytes: room)
        run = brain.simulate(cns, **arguments, device="cuda")
        assert_same(run, brain.simulate(cns, **arguments, device="cpu"))
        batches.append(len(run._batches))
    assert batches == [2, 20]


@pytest.mark.gpu
def test_history_that_left_the_gpu_comes_back_for_a_replay(tune):
    tune(device_history_bytes=0, input_bytes=1)
    cns = random_circuit(4, 12_000, degree=6, heaviest=90)
    assert agrees("cuda", cns, brain.Poisson(cns.ids[:12], 60), 150, trials=3, traces=cns.ids[:70]).n_spikes


@pytest.mark.gpu
@pytest.mark.parametrize("trials", [1, 4])
def test_a_burst_that_overflows_the_log_loses_nothing(tune, trials):
    tune(log_records=5000)
    cns = random_circuit(4, 3000)
    run = agrees("cuda", cns, brain.Poisson(cns.ids[:1000], 5000, start_ms=30), 70, trials=trials)
    assert run.n_spikes > 10_000 * trials


@pytest.mark.gpu
def test_the_warm_up_ends_by_dropping_the_cells_far_from_threshold():
    cns, options = random_circuit(4, 12_000, degree=6, heaviest=90), {"final_state": True}
    cpu, gpu = (
        brain.simulate(cns, brain.Poisson(cns.ids[:3], 40), 4000, device=d, **options)
        for d in ("cpu", "cuda")
    )
    assert_same(gpu, cpu)
    assert gpu.kept_cells < cns.n_neurons


@pytest.mark.gpu
@pytest.mark.parametrize("bystanders", [0, 600], ids=["one block", "several"])
def test_a_single_trial_stops_before_a_skipped_cell_fires(monkeypatch, bystanders):
    from bitforbit.brain.engine.cuda import backend as cuda

    spans, advance = [], cuda.Cuda.advance

    def noted(*arguments):
        state, chunk = advance(*arguments)
        spans.append((chunk.span.start, chunk.span.stop))
        return state, chunk

    monkeypatch.setattr(cuda.Cuda, "advance", noted)
    cns, interval = circuit([1] * 2000, [(1, 0, 400)]), Tuning().check_windows * 18
    stimuli = [brain.Events([1], [3 * interval + 50]), brain.Poisson(cns.ids[1000 : 1001 + bystanders], 10)]
    with skipping_many():
        run = brain.simulate(cns, stimuli, 2000, device="cuda", final_state=True)
    assert_same(run, brain.simulate(cns, stimuli, 2000, device="cpu", final_state=True))
    assert 0 in run.spikes.id.to_numpy()
    assert spans == [(0, 3 * interval), (3 * interval, 20_000)]


@pytest.mark.gpu
def test_python_threads_share_the_gpu():
    cns = random_circuit(8, 5000, heaviest=150)

    def run(seed, device="cuda"):
        return brain.simulate(cns, brain.Poisson(cns.ids[:30], 200), 60, seed=seed, device=device)

    with ThreadPoolExecutor(4) as threads:
        for seed, found in enumerate(threads.map(run, range(8))):
            assert_same(found, run(seed, "cpu"))


SIMULATING = """
from support.circuits import *
for cells, delay_ms, heaviest in (300, 1.8, 150), (2600, 1.8, 150), (2600, 3.5, 2**26):
    cns = random_circuit(9, cells, degree=20, heaviest=heaviest)
    stimuli = [brain.Poisson(cns.ids[:9], 400), brain.Events(cns.ids[::2], [60] * (cells // 2))]
    for some, trials in (stimuli[:1], 3), (stimuli, 3), (stimuli, 1):
        options = dict(parameters={"delay_ms": delay_ms}, traces=cns.ids[:3], silence=cns.ids[5:8])
        assert agrees("cuda", cns, some, 10.3, trials=trials, **options).n_spikes
"""
SCREENING_AND_STEPPING = """
from support.circuits import *
from bitforbit.brain.experiments.batched_silencing import tally_of
for cells, model, trials in (300, "malecns", 100), (2600, "shiu", 2):
    cns = random_circuit(9, cells, degree=20, heaviest=150)
    request = brain.Request.checked(brain.Poisson(cns.ids[:9], 400), 10.3, model, trials=trials)
    arguments = cns, request, [cns.ids[:2], cns.ids[4:5]], [cns.ids]
    counts = []
    for device in "cpu", "cuda":
        options = dict(model=model, device=device)
        loop = brain.Simulation(cns, cns.ids[:9], cns.ids, all_cells=cells > 300, **options)
        stepped = [loop.step(21, 900, cns.ids[:muted]).tolist() for muted in range(6)]
        tally = tally_of(*arguments, device=device, test_ignition=True, after_ms=20)
        counts.append((stepped, tally.counts.tolist(), tally.late_spikes.tolist()))
    assert counts[0] == counts[1] and np.sum(stepped)
"""
# Without the pool each array is an allocation of its own, whose ends memcheck can see.
WITHOUT_POOL = """
import cupy, types
from bitforbit.core import cuda
made = cuda.Memory.__init__
def unpooled(self, gpu):
    made(self, gpu)
    self._pool = types.SimpleNamespace(
        malloc=lambda size: cupy.cuda.MemoryPointer(cupy.cuda.Memory(size), 0),
        total_bytes=lambda: 0,
        free_bytes=lambda: 0,
    )
cuda.Memory.__init__ = unpooled
"""


@pytest.mark.gpu
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
@pytest.mark.parametrize("script", [SIMULATING, SCREENING_AND_STEPPING], ids=["runs", "screens and loops"])
def test_the_sanitizer_finds_nothing(tool, script):
    if not (sanitizer := shutil.which("compute-sanitizer")):
        pytest.skip("compute-sanitizer is not installed")
    command = [
        sanitizer,
        "--tool",
        tool,
        "--error-exitcode",
        "9",
        "--report-api-errors",
        "no",
        sys.executable,
    ]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        [*command, "-c", WITHOUT_POOL + script], capture_output=True, text=True, env=environment
    )
    if "Device not supported" in done.stdout:
        pytest.skip("compute-sanitizer does not support this device")
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    assert "SUMMARY: 0 " in done.stdout
