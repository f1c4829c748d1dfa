"""Real processes, which the tests start and kill. The cluster listens on the loopback address only."""

import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import pytest

from bitforbit import Error, brain
from bitforbit.brain.screens import worker as jobs
from bitforbit.core import devices

posix = pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")


@contextmanager
def counting_pickles():
    """Yields a mock that is called whenever this process serialises a connectome."""
    with mock.patch.object(
        brain.Connectome, "__reduce__", autospec=True, side_effect=brain.Connectome.__reduce__
    ) as sent:
        yield sent


def once(at, action):
    """A progress callback that acts when so many conditions are stored. It keeps the most that it saw."""

    def progress(label, done, total):
        if label == "Screening":
            if progress.done < at <= done:
                action()
            progress.done = done

    progress.done = 0
    return progress


def processes(count):
    return ProcessPoolExecutor(count, multiprocessing.get_context("spawn"))


class Bare(Executor):
    """Has nothing but `submit`."""

    def submit(self, function, /, *arguments):
        future = Future()
        future.set_result(function(*arguments))
        return future


@pytest.mark.parametrize("batch", [1, 7, 4096])
def test_batches_threads_and_devices_do_not_change_the_digest(taste, taste_digest, batch):
    assert brain.screen(taste, device="cpu", batch=batch, threads=1).digest == taste_digest
    assert brain.screen(taste, device="cpu", batch=batch, executor=Bare()).digest == taste_digest
    with ThreadPoolExecutor(3) as pool, counting_pickles() as sent:
        assert brain.screen(taste, device="cpu", batch=batch, executor=pool).digest == taste_digest
    assert not sent.called and not jobs.process_state().runners


@pytest.mark.slow
def test_several_local_devices_share_the_work(taste, taste_digest):
    screen = brain.screen(taste, device="cpu,reference", batch=2)
    assert (screen.devices, screen.digest) == (("cpu", "reference"), taste_digest)


def test_auto_and_cuda_mean_every_gpu():
    found = [devices.Device(name, "") for name in ("cpu", "cuda:0", "cuda:1", "cuda:2")]
    with mock.patch.object(devices, "available", return_value=found):
        assert jobs.devices_of("auto") == jobs.devices_of("cuda") == ["cuda:0", "cuda:1", "cuda:2"]
        assert jobs.devices_of("cuda:2, cuda:0") == ["cuda:2", "cuda:0"]


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda", "cuda,cpu"])
def test_gpus_give_the_same_digest(taste, taste_digest, device):
    screen = brain.screen(taste, device=device, batch=3)
    assert screen.digest == taste_digest and any(name.startswith("cuda") for name in screen.devices)


@posix
@pytest.mark.slow
def test_processes_get_the_graph_once_and_a_killed_one_loses_nothing(taste, taste_digest, tmp_path):
    options = {"device": "cpu", "batch": 1}
    with processes(1) as pool:
        with counting_pickles() as sent:
            assert brain.screen(taste, executor=pool, **options).digest == taste_digest
        assert not sent.called  # The worker mapped a stored copy.
        with (
            counting_pickles() as sent,
            mock.patch.object(brain.Connectome, "save", side_effect=Error("full")),
        ):
            assert brain.screen(taste, executor=pool, **options).digest == taste_digest
        assert sent.call_count == 1

        worker = pool.submit(os.getpid).result()
        progress = once(6, lambda: os.kill(worker, signal.SIGKILL))
        with pytest.raises(Error, match=r"worker .* lost.* of 25 conditions are stored"):
            brain.screen(taste, tmp_path / "s", executor=pool, progress=progress, **options)
    assert not (tmp_path / "s" / ".staged").exists()
    resumed = brain.screen(taste, tmp_path / "s", device="cpu")
    assert 0 < resumed.computed <= 25 - progress.done and resumed.digest == taste_digest


def test_a_workers_error_and_a_closed_executor_are_explained(taste):
    with ThreadPoolExecutor(1) as pool, pytest.raises(Error, match="cuda:999"):
        brain.screen(taste, executor=pool, device="cuda:999")
    with pytest.raises(Error, match="takes no work"):
        brain.screen(taste, executor=pool, device="cpu")


# The real command, which waits for its signal once some conditions are stored.
DRIVER = """
import contextlib, signal, sys, time
from bitforbit.cli import console, main

def wait(label, done, total):
    if label == "Screening" and done >= 4:
        print(done, flush=True)
        for _ in range(6000):  # A signal that comes just before a sleep does not end it.
            time.sleep(0.1)

signal.signal(signal.SIGINT, signal.default_int_handler)
console.progress_bar = lambda: contextlib.nullcontext(wait)
sys.exit(main.main(sys.argv[1:]))
"""
FILE = """
connectome = { synthetic = { neurons = 1500 } }
duration_ms = 60
trials = 3
seed = 5
stimuli = { cells = "class=gustatory", hz = 200 }
readouts = ["superclass=cb_motor", "superclass=descending_neuron"]
screen = { action = "silence", most_active = 24, latencies = true }
ignition.test = "none"
"""


def stop_a_driver(folder, how, *arguments):
    """Returns its exit status, and the conditions that it had reported."""
    (folder / "e.toml").write_text(FILE)
    line = ["brain", "screen", folder / "e.toml", "-o", folder / "s", "--device", "cpu", "--batch", "1"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", DRIVER, *line, *arguments]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=environment
    ) as driver:
        try:
            done = driver.stdout.readline()
            driver.send_signal(how)
            errors = driver.communicate(timeout=120)[1]
        finally:
            driver.kill()
    assert "Traceback" not in errors
    return driver.returncode, int(done)


@posix
@pytest.mark.slow
@pytest.mark.parametrize(("how", "status"), [("SIGKILL", -9), ("SIGINT", 130)])
def test_a_killed_or_interrupted_driver_resumes_with_nothing_lost(taste_digest, tmp_path, how, status):
    assert stop_a_driver(tmp_path, getattr(signal, how)) == (status, 4)
    resumed = brain.screen(tmp_path / "e.toml", tmp_path / "s", device="cpu")
    assert (resumed.computed, resumed.digest) == (21, taste_digest)


@pytest.fixture(scope="module")
def client():
    distributed = pytest.importorskip("distributed")
    listening = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "scheduler_kwargs": {"dashboard": False},
    }
    with (
        distributed.LocalCluster(
            n_workers=2, threads_per_worker=1, memory_limit=None, **listening
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


def connectomes_held(client):
    code = "len(__import__('bitforbit.brain.screens.worker', fromlist=['_']).process_state().runners)"
    return sorted(client.run(lambda: eval(code)).values())


@posix
@pytest.mark.slow
def test_dask_gets_the_graph_once_and_outlives_a_killed_worker(client, taste, taste_digest):
    held = []

    def kill_a_worker():
        held.extend(connectomes_held(client))
        before = set(client.nthreads())
        os.kill(min(client.run(os.getpid).values()), signal.SIGKILL)
        for _ in range(1200):  # until its replacement has joined, and has the graph too
            if set(client.nthreads()) - before and connectomes_held(client) == [1, 1]:
                return held.extend([1, 1])
            time.sleep(0.1)

    options = {"scheduler": client.scheduler.address, "device": "cpu", "batch": 1}
    with counting_pickles() as sent:
        assert brain.screen(taste, progress=once(4, kill_a_worker), **options).digest == taste_digest
    assert (sent.call_count, held) == (1, [1, 1, 1, 1])
    assert connectomes_held(client) == [0, 0]


@posix
@pytest.mark.slow
def test_a_driver_killed_on_a_cluster_resumes_and_clears_up_after_it(client, taste_digest, tmp_path):
    status, done = stop_a_driver(tmp_path, signal.SIGKILL, "--scheduler", client.scheduler.address)
    assert status == -9 and connectomes_held(client) == [1, 1]
    resumed = brain.screen(
        tmp_path / "e.toml", tmp_path / "s", scheduler=client.scheduler.address, device="cpu"
    )
    assert (resumed.computed, resumed.digest) == (25 - done, taste_digest)
    assert connectomes_held(client) == [0, 0]


@pytest.mark.slow
def test_a_scheduler_that_is_not_there_is_named(taste):
    dask = pytest.importorskip("dask")
    with socket.socket() as deaf, dask.config.set({"distributed.comm.timeouts.connect": "0.2s"}):
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(Error, match="Cannot reach a Dask scheduler"):
            brain.screen(taste, scheduler=f"tcp://127.0.0.1:{deaf.getsockname()[1]}")


@pytest.mark.slow
def test_workers_run_a_users_model_and_a_sweeps_edits_without_its_class(client, taste):
    @dataclass(frozen=True)
    class Leaky(brain.NeuronModel):  # No other process can import this.
        tau_ms: float = 10.0

        def initial_state(self):
            return {"v": 0}

        def update(self, s, inputs, dt):
            return {"v": s.v - dt * s.v / self.tau_ms + 0.05 * inputs.synapses}

        def threshold(self, s):
            return s.v > 7

        def reset(self, s):
            return {"v": 0}

    axes = {"parameters.tau_ms.sign=1": [5, 20], "edits.min_synapses": [1, 9]}
    experiment = taste.changed(model=Leaky(8), sweep=axes)
    with processes(1) as pool:
        for call in brain.screen, brain.sweep:
            digest = call(experiment, device="cpu").digest
            assert call(experiment, device="cpu", executor=pool).digest == digest
            assert call(experiment, device="cpu", scheduler=client.scheduler.address).digest == digest
