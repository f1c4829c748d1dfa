import dataclasses
import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from support import emulation

from bitforbit import brain
from bitforbit.brain.connectome.synthetic import synthetic
from bitforbit.brain.engine import tuning
from bitforbit.cli.main import main
from bitforbit.studies.brain.baselines import brian2_standalone
from bitforbit.studies.brain.bench import start_up, workloads
from bitforbit.studies.brain.bench.results import ALL_CELLS, BRIAN2, CUDA_GRAPH, Bench, Row
from bitforbit.studies.brain.workloads import Spikes, load_on
from bitforbit.studies.harness.study import OURS

BRIAN2_PYTHON = os.environ.get("BITFORBIT_BRIAN2_PYTHON")


@pytest.fixture(scope="module")
def cns():
    return synthetic(3000)


@pytest.fixture(scope="module")
def stored(cns, tmp_path_factory):
    return cns.save(tmp_path_factory.mktemp("bench") / "synthetic")


@pytest.fixture
def bench(capsys, tmp_path, monkeypatch):
    """Gives the status, the output and the messages of a command line."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("BITFORBIT_BRIAN2_PYTHON", raising=False)
    return lambda line, *more: (
        main(["brain", "bench", *line.split(), *map(str, more)]),
        *capsys.readouterr(),
    )


def reference(cns, name, duration_ms, seed=0):
    return load_on(cns, name, seed).simulate(cns, duration_ms, device="reference")


def spikes_of(run):
    steps, cells = run.spikes["step"].to_numpy(), run.connectome.indices(run.spikes["id"].to_numpy())
    order = np.lexsort((-cells, steps))
    return Spikes(np.searchsorted(steps, np.arange(run.request.steps + 1)), cells[order].astype(np.uint32))


def test_the_loads_are_the_published_ones():
    cns = synthetic(20_000, 0)
    ignited, sparse = load_on(cns, "ignited", 0), load_on(cns, "sparse", 0)
    assert (ignited.ids.tolist(), ignited.hz) == (cns.select("subclass=auditory").tolist(), 10)
    assert (sparse.ids.tolist(), sparse.hz) == (sorted(cns.select("class=gustatory"))[:100], 100)
    assert sparse.ids.size == 100 < cns.select("class=gustatory").size


def test_the_events_for_a_baseline_are_the_poisson_input(cns):
    load = load_on(cns, "sparse", 2**40 + 1)
    steps, places = load.events(1003)
    replayed = brain.simulate(
        cns, brain.Events(load.ids[places], steps), 100.3, model="malecns", device="reference"
    )
    assert steps.max() < 1003 and replayed.n_spikes > 100
    assert replayed.digest == reference(cns, "sparse", 100.3, load.seed).digest


def test_a_baselines_digest_is_a_runs(cns):
    run = reference(cns, "sparse", 60)
    assert spikes_of(run).digest(cns.ids) == run.digest


def test_each_load_duration_and_option_is_measured(bench, cns, stored, tmp_path):
    line = (
        "--device cpu --load ignited --load sparse --duration-ms 50 --duration-ms 20 "
        "--repeats 3 --seed 4 --no-rivals --json --out a.json"
    )
    with tuning.override(max_warm_up_steps=0):  # A warm-up keeps all cells too.
        status, out, _ = bench(line, stored)
    found = json.loads(out)
    assert (status, found["passed"], found["notes"]) == (0, True, [])
    assert found == json.loads((tmp_path / "a.json").read_text())
    assert found["connectome"]["digest"] == cns.digest
    assert [(each["load"], each["duration_ms"], each["simulator"]) for each in found["timings"]] == [
        (load, ms, name) for load in ("ignited", "sparse") for ms in (50, 20) for name in (OURS, ALL_CELLS)
    ]
    for each in found["timings"]:
        run = reference(cns, each["load"], each["duration_ms"], seed=4)
        assert (each["digest"], each["spikes"]) == (run.digest, run.n_spikes)
        assert (each["kept_cells"] == cns.n_neurons) == (each["simulator"] == ALL_CELLS)
        assert len(each["walls_s"]) == 3 and each["wall_s"] == sorted(each["walls_s"])[1]
        assert each["over_rival"] is None and each["model"] == "malecns"


@pytest.mark.slow
def test_the_living_load_is_measured_by_default(bench, cns, stored):
    status, out, _ = bench("--device cpu --duration-ms 80 --repeats 1 --no-rivals --json", stored)
    (row,), run = (
        [row for row in json.loads(out)["timings"] if row["load"] == "living"],
        reference(cns, "living", 80),
    )
    assert (status, row["model"], row["digest"], row["kept_cells"]) == (0, "lif", run.digest, cns.n_neurons)
    assert run.n_spikes > 20 and not run.request.stimuli


def test_a_different_digest_exits_with_1(bench, stored, monkeypatch):
    simulate = brain.simulate
    monkeypatch.setattr(
        brain, "simulate", lambda *given, **how: simulate(*given, **how | {"seed": how["all_cells"] + 0})
    )
    status, out, _ = bench("--device cpu --load sparse --duration-ms 20 --repeats 1 --no-rivals", stored)
    assert status == 1
    assert "sparse, 20 ms: bitforbit on cpu and bitforbit, all cells on cpu" in out


def test_without_brian2_it_says_so_and_quotes_no_number(bench, stored, monkeypatch):
    monkeypatch.setattr(sys, "executable", "no-such-python")
    status, out, _ = bench("--device cpu --load sparse --duration-ms 20 --repeats 1 --no-all-cells", stored)
    (line,) = (line for line in out.splitlines() if "Brian2" in line)
    assert status == 0
    assert line.startswith("Brian2 was not measured") and "make bench" in line


def test_brian2_is_timed_at_its_best_thread_count(bench, cns, stored, monkeypatch):
    calls = []

    def run(self, steps, threads, repeats):
        calls.append((steps, threads))
        return [[5.0, 4.0, 2.0, 3.0][threads]] * repeats, spikes_of(reference(cns, "sparse", steps / 10))

    monkeypatch.setattr(workloads, "TUNING_MS", 10)
    monkeypatch.setattr(brian2_standalone, "find", lambda python: (python, "mock"))
    monkeypatch.setattr(brian2_standalone.Standalone, "run", run)
    line = (
        "--device cpu --load sparse --duration-ms 20 --threads 3 --no-all-cells --brian2-python mock --json"
    )
    status, out, _ = bench(line, stored)
    ours, baseline = json.loads(out)["timings"]
    assert (status, calls) == (0, [(100, 0), (100, 1), (100, 2), (100, 3), (200, 2)])
    assert (baseline["wall_s"], ours["over_rival"]) == (2.0, pytest.approx(2.0 / ours["wall_s"]))


def results_of(*changes):
    case = {"workload": "a run", "load": "sparse", "duration_ms": 1000, "device": "cpu"}
    first = Row(OURS, (2.0,), **case, spikes=1000, digest="same")
    return Bench(["cpu"], rows=[first, *(dataclasses.replace(first, **change) for change in changes)])


@pytest.mark.parametrize(
    ("change", "differs"),
    [
        ({"device": "cuda:0"}, False),
        ({"device": "cuda:0", "digest": "other"}, True),
        ({"implementation": CUDA_GRAPH, "digest": "other"}, True),
        ({"load": "ignited", "digest": "other"}, False),
        ({"neurons": 5000, "digest": "other"}, False),
        ({"model": "shiu", "digest": "other"}, False),
        ({"workload": "a screen", "digest": "other"}, False),
        ({"duration_ms": 10, "digest": "other"}, False),
        ({"implementation": BRIAN2, "digest": "other", "spikes": 1020}, False),
        ({"implementation": BRIAN2, "digest": "other", "spikes": 800}, True),
    ],
)
def test_what_counts_as_a_difference(change, differs):
    assert any(results_of(change).differences()) is differs


def test_a_ratio_is_to_the_baseline_of_the_same_device_and_work():
    results = results_of(
        {"implementation": CUDA_GRAPH, "device": "cuda:0", "samples_s": (3.0,)},
        {"implementation": BRIAN2, "duration_ms": 10, "samples_s": (5.0,)},
        {"implementation": BRIAN2, "samples_s": (100.0, 7.0, 8.0)},
    )
    assert list(map(results.speedup, results.rows)) == [4.0, None, None, None]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--load busy", "Choose among ignited, sparse"),
        ("--device tpu", "There is no device"),
        ("--duration-ms 0", "at least one step"),
        ("--duration-ms 0.25", "not a whole number"),
        ("--repeats 0", "repeats is 0"),
        ("--seed -1", "seed is -1"),
        ("--threads 0", "threads is 0"),
        ("--out .", "Cannot write"),
        ("--out nowhere/a.json", "Cannot write"),
        ("--out taken.json", "--overwrite"),
        ("--device cpu --brian2-python no-such-python", "Cannot start no-such-python"),
        ("--neurons 1000", "Add --scaling"),
        ("--scaling somewhere", "Leave out the connectome"),
        ("--scaling --neurons 5", "neurons is 5"),
        ("--scaling --neurons 2000000", "neurons is 2000000"),
        ("--no-rivals nowhere", "nowhere"),
    ],
)
def test_bad_input_is_refused_before_any_work(bench, tmp_path, line, message):
    (tmp_path / "taken.json").write_text("mine")
    status, out, err = bench(line)
    assert (status, out) == (2, "")
    assert err.startswith("bitforbit: ") and message in err


def test_a_connectome_without_a_loads_cells_is_refused(bench, tmp_path):
    brain.Connectome.from_frames({"id": [1, 2], "sign": [1, 1]}).save(tmp_path / "bare")
    status, _, err = bench("bare --no-rivals")
    assert status == 2 and "The ignited load stimulates subclass=auditory" in err


@pytest.mark.slow
def test_scaling_measures_each_size_in_a_process_of_its_own(bench, tmp_path):
    ballast = np.ones(1 << 27)  # It would be in the peak of a process that inherits ours.
    line = "--scaling --neurons 500 --device cpu --load sparse --duration-ms 20 --repeats 1 --out a.json"
    status, out, _ = bench(line)
    points, cns = json.loads((tmp_path / "a.json").read_text())["timings"], synthetic(500)
    assert status == 0 and "synthetic" in out
    sizes = [(500, cns.n_edges, 20), (500, cns.n_edges, 200), (5000, 10 * cns.n_edges, 20)]
    assert [(each["neurons"], each["edges"], each["duration_ms"]) for each in points] == sizes
    assert points[1]["digest"] == reference(cns, "sparse", 200).digest
    assert points[2]["time_growth"] == points[2]["wall_s"] / points[0]["wall_s"]
    assert all(0 < each["peak_host_bytes"] < ballast.nbytes for each in points)


@pytest.mark.gpu
def test_the_cuda_graph_is_measured_beside_the_gpu(bench, stored):
    status, out, _ = bench("--device cuda --load sparse --duration-ms 50 --repeats 1 --json", stored)
    ours, all_cells, baseline = json.loads(out)["timings"]
    assert (status, baseline["simulator"]) == (0, CUDA_GRAPH)
    assert ours["digest"] == all_cells["digest"] == baseline["digest"]
    assert ours["over_rival"] == pytest.approx(baseline["wall_s"] / ours["wall_s"])


@pytest.mark.skipif(not BRIAN2_PYTHON, reason="no Brian2; set BITFORBIT_BRIAN2_PYTHON")
@pytest.mark.skipif(
    not (shutil.which("g++") and shutil.which("make")), reason="standalone mode needs g++ and make"
)
@pytest.mark.slow
def test_brian2_simulates_our_model(cns, tmp_path):
    """Until a rounding moves one spike by a step, which in an ignited brain then moves the others."""
    load, run = load_on(cns, "ignited", 3), reference(cns, "ignited", 100, seed=3)
    walls_s, spikes = brian2_standalone.Standalone(BRIAN2_PYTHON, cns, load, tmp_path).run(1000, 2, 2)
    steps = np.repeat(np.arange(1000), np.diff(spikes.starts))
    theirs = set(zip(steps, cns.ids[spikes.cells], strict=True))
    ours = set(zip(run.spikes["step"], run.spikes["id"], strict=True))
    assert len(walls_s) == 2 and len(ours) > 500 and run.n_active > 10 * load.ids.size
    assert len(ours ^ theirs) < len(ours) / 20


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.slow
def test_the_workflows_do_the_work_that_they_name(bench, cns, stored, tmp_path, monkeypatch, device):
    monkeypatch.setattr(workloads, "TRIALS", 2)
    monkeypatch.setattr(workloads, "SILENCED_CELLS", 5)
    line = f"--workflows --device cpu --device {device} --load sparse --duration-ms 30 --duration-ms 60"
    status, out, _ = bench(f"{line} --repeats 1 --no-rivals --out a.json", stored)
    found = json.loads((tmp_path / "a.json").read_text())
    screen, every, loop, models, own, first = {row["workload"]: row for row in found["timings"]}.values()
    assert every["digest"] == brain.simulate(cns, brain.Poisson(cns.ids, 1), 60, model="malecns").digest
    assert (loop["load"], loop["kept_cells"]) == ("every cell", cns.n_neurons)
    malecns = [row for row in found["timings"] if row["workload"] == models["workload"]][-2]
    assert own["digest"] == reference(cns, "sparse", 60).digest and own["time_over_built_in"] > 0
    assert first["simulator"] == own["simulator"] and first["spikes"] > 0
    assert (status, screen["trials"], screen["duration_ms"], loop["duration_ms"]) == (0, 12, 30, 60)
    assert screen["realtime_factor"] == pytest.approx(12 * 0.03 / screen["wall_s"])
    shiu = brain.simulate(cns, load_on(cns, "sparse", 0).stimulus, 60, model="shiu", device="reference")
    assert (models["digest"], malecns["spikes"]) == (
        shiu.digest,
        reference(cns, "sparse", 60).n_spikes,
    )
    assert screen["digest"][:16] in out


def test_all_threads_are_compared_with_one(cns):
    results = Bench(["cpu"], ["ignited"], [30], repeats=1, threads=3)
    one, three = workloads.threads(results, cns, results.devices[0])
    assert one.digest == three.digest == reference(cns, "ignited", 30).digest
    assert three.details == {"threads": 3, "speed_over_one": one.wall_s / three.wall_s}


@pytest.mark.slow
def test_whole_processes_are_timed_with_an_empty_cache_and_a_full_one(bench, stored, monkeypatch):
    started = []

    def seconds(arguments, cache):
        """Runs the command here, and charges more for a cache that it has not seen."""
        if "run" in arguments:
            assert main(arguments[2:]) == 0
        started.append((arguments[2:3], cache))
        return 1.0 if arguments[0] == "-c" else 9.0 if started.count(started[-1]) == 1 else 2.5

    monkeypatch.setattr(start_up, "_seconds", seconds)
    line = "--start-up --device cpu --duration-ms 30 --repeats 1 --no-rivals --out a.json"
    assert bench(line, stored)[0] == 0
    rows = json.loads(Path("a.json").read_text())["timings"]
    assert [(row["simulator"], row["wall_s"], row.get("over_imports")) for row in rows] == [
        ("brain run, empty cache", 9, None),
        ("imports alone", 1, 1),
        ("brain run", 2.5, 2.5),
        ("doctor, empty cache", 9, None),
    ]
    assert len({cache for _, cache in started}) == 2


def test_a_screen_is_compared_with_a_brian2_trial_on_each_core():
    results = results_of({"implementation": BRIAN2, "samples_s": (8.0,), "trials": 2, "spikes": None})
    results.rows[0] = dataclasses.replace(results.rows[0], trials=100, spikes=None)
    assert results.speedup(results.rows[0]) == 100 * 8.0 / 2 / 2.0 and not any(results.differences())


@pytest.mark.slow
def test_on_an_emulated_gpu_the_cuda_graph_gives_our_digest_and_a_ratio(bench, tmp_path, monkeypatch):
    small = synthetic(500).save(tmp_path / "small")
    with emulation.gpu(multiprocessors=2):
        from bitforbit.studies.brain.baselines.cuda_graph import Shape, StepGraph

        monkeypatch.setattr(StepGraph, "fastest_shape", lambda *_: Shape(4, 128, 2, 32))
        line = "--device cuda --load sparse --duration-ms 35 --repeats 1 --no-all-cells --json"
        status, out, _ = bench(line, small)
    ours, baseline = json.loads(out)["timings"]
    assert (status, baseline["simulator"], baseline["digest"]) == (0, CUDA_GRAPH, ours["digest"])
    assert ours["spikes"] > 5 and ours["over_rival"] == pytest.approx(baseline["wall_s"] / ours["wall_s"])
