"""All four engines at once: from several threads, after a fork, short of GPU memory, and under Ctrl-C."""

import importlib
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from bitforbit import Error
from bitforbit.cli.doctor import ENGINES

pytestmark = pytest.mark.slow

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def is_right(engine, device):
    return all(importlib.import_module(f"bitforbit.{engine}.golden").check(device).values())


def started(script, *arguments):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-uc", script, *arguments], env=environment, **pipes)


@pytest.mark.parametrize("device", DEVICES)
def test_threads_may_call_every_engine_at_once(device):
    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(is_right, ENGINES * 2, [device] * 8))


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("device", DEVICES)
def test_a_forked_process_keeps_the_cpu_and_is_told_about_the_gpu(device):
    assert all(is_right(engine, name) for engine in ENGINES for name in {"cpu", device})
    with multiprocessing.get_context("fork").Pool(1) as child:
        for engine in ENGINES:
            assert child.apply_async(is_right, (engine, "cpu")).get(120)
            if device != "cpu":
                with pytest.raises(Error, match="forked after CUDA started"):
                    child.apply_async(is_right, (engine, device)).get(120)


SHORT_OF_MEMORY = """
from bitforbit import Error, brain, rig
from bitforbit.rig import golden

cns = brain.synthetic(40_000)
jobs = [
    lambda on: brain.simulate(cns, [brain.Poisson(cns.ids[:4000], 100)], 50, trials=4, device=on).digest,
    lambda on: rig.calibrate(*golden.scanned(2_000_000, True), golden.NEAR, on).digest,
]
for job in jobs:
    try:
        print(job("cuda"))
    except Error as error:
        print(error)
input()
for job in jobs:
    print(job("cuda") == job("cpu"))
"""


@pytest.mark.gpu
@pytest.mark.alone
@pytest.mark.parametrize("room", ["no context", "a context and little else"])
def test_too_little_gpu_memory_is_reported_and_recovered_from(room):
    from cupy.cuda import runtime

    spare = 64 << 20
    if room != "no context":
        before = runtime.memGetInfo()[0]
        with started("import cupy; cupy.cuda.runtime.free(0); print(); input()") as other:
            other.stdout.readline()
            spare = before - runtime.memGetInfo()[0] + (24 << 20)
            other.kill()
    ballast = runtime.malloc(runtime.memGetInfo()[0] - spare)
    with started(SHORT_OF_MEMORY) as user:
        try:
            errors = [user.stdout.readline() for _ in range(2)]
        finally:
            runtime.free(ballast)
        afterwards, _ = user.communicate("\n", timeout=120)
    assert all("too little free memory" in error and "device='cpu'" in error for error in errors), errors
    assert afterwards.split() == ["True", "True"]


INTERRUPTED = """
import signal, sys
from bitforbit import brain

signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits it ignored.
cns = brain.synthetic(20_000)
def run(duration_ms, **more):
    stimulus = brain.Poisson(cns.ids[:5000], 200)
    return brain.simulate(cns, [stimulus], duration_ms, device=sys.argv[1], record="counts", **more).digests

before = run(100)
try:
    run(1e8, progress=lambda label, done, total: done and print("under way"))
except KeyboardInterrupt:
    print(run(100) == before)
"""


@pytest.mark.parametrize("device", DEVICES)
def test_ctrl_c_ends_a_run_of_hours_and_the_next_is_right(device):
    with started(INTERRUPTED, device) as user:
        try:
            assert user.stdout.readline() == "under way\n"
            time.sleep(0.2)
            user.send_signal(signal.SIGINT)
            assert user.communicate(timeout=60)[0].split()[-1] == "True"
        finally:
            user.kill()
