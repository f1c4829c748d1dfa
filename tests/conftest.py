import fcntl
import gc
import os
import re
import tempfile
from pathlib import Path

import pytest

SLOW_TIER_ONLY = re.compile(
    r"could not import '(torch|jax|transformers|distributed|xarray|small_gicp|kiss_icp|pypcd4|trimesh"
    r"|neo|pynwb|networkx|neuroglancer|nbclient)|BRIAN2"
)


def pytest_collection_finish():
    gc.freeze()  # Otherwise each full collection walks all of PyTorch, Numba and pandas.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        from bitforbit.core import devices

        if problem := devices.cuda_problem():
            pytest.skip(f"no GPU: {problem}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """A quick test that skips for want of a package of the slow tier would run in neither tier."""
    report = yield
    if report.skipped and not item.get_closest_marker("slow") and SLOW_TIER_ONLY.search(str(report.longrepr)):
        report.outcome, report.longrepr = "failed", f"Mark this test as slow: {report.longrepr}"
    return report


@pytest.fixture(autouse=True)
def share_the_gpu(request):
    """Tests share the card, but one that judges times or takes all its memory has it alone."""
    if not request.node.get_closest_marker("gpu"):
        yield
        return
    gate, card = (Path(tempfile.gettempdir(), f"bitforbit-tests-{os.getuid()}.{each}") for each in "ab")
    with card.open("w") as held:
        with gate.open("w") as queue:  # While one waits for the card, no other starts.
            fcntl.flock(queue, fcntl.LOCK_EX)
            fcntl.flock(held, fcntl.LOCK_EX if request.node.get_closest_marker("alone") else fcntl.LOCK_SH)
        yield
        fcntl.flock(held, fcntl.LOCK_UN)  # Closing would not do it while a forked child lives.


@pytest.fixture(scope="session")
def shared():
    """The folder of outside data, which never ships with the project."""
    folder = Path(os.environ.get("BITFORBIT_SHARED", Path(__file__).parents[2] / "shared"))
    if not (folder / "brain").is_dir():
        pytest.skip(f"no outside data at {folder}; set BITFORBIT_SHARED")
    return folder


@pytest.fixture(scope="session")
def flywire(shared):
    from bitforbit import brain

    return brain.load(shared / "brain" / "flywire-783-partial", transmitters="labelled")


@pytest.fixture(scope="session")
def standin_folder(shared, tmp_path_factory):
    """The synthetic benchmark graph in MaleCNS's file format; BITFORBIT_STANDIN names a ready copy."""
    import subprocess
    import sys

    if ready := os.environ.get("BITFORBIT_STANDIN"):
        return Path(ready)
    folder = tmp_path_factory.mktemp("standin")
    subprocess.run([sys.executable, shared / "brain" / "make_standin.py", folder], check=True)
    return folder


@pytest.fixture(scope="session")
def standin(standin_folder):
    from bitforbit import brain

    return brain.load(standin_folder)
