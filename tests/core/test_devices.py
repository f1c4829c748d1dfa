import os
import platform
import subprocess
import sys
import tempfile
from importlib import metadata

import pytest

from bitforbit import Error
from bitforbit.core import devices
from bitforbit.core.errors import to_install

GPUS = [devices.Device("cuda:1", "One"), devices.Device("cuda:2", "Two")]
CARDS = dict.fromkeys(GPUS, 90)
V100 = devices.Device("cuda:0", "V100")
TARGETS = {12: [70, 75, 80, 90], 13: [75, 80, 90, 120]}


@pytest.fixture
def machine(monkeypatch):
    """Mock a driver version, and the GPUs' capabilities or the exception that querying them raises."""

    def mock(driver, cards, nvrtc=13):
        def query():
            if isinstance(cards, Exception):
                raise cards
            return cards, TARGETS[nvrtc]

        monkeypatch.setattr(devices, "driver_version", lambda: driver)
        monkeypatch.setattr(devices, "_query_cuda", query)
        devices.clear()

    yield mock
    devices.clear()


@pytest.mark.parametrize(
    ("driver", "cards", "message"),
    [
        (None, CARDS, r"no NVIDIA driver.*install its driver.*bitforbit\[cuda13\]"),
        (11, CARDS, r"only runs CUDA 11\. Install version 525"),
        (12, ImportError("No module named 'cupy'"), r"No module named 'cupy'.*bitforbit\[cuda12\]"),
        (14, ImportError("\nfirst\nsecond"), r"\(first\).*bitforbit\[cuda13\]"),
        (13, RuntimeError("cudaErrorNoDevice"), "cudaErrorNoDevice.*CUDA_VISIBLE_DEVICES"),
        (13, {V100: 61}, "6.1, which is older than Volta.*newer"),
        (13, {V100: 70}, r"V100 has compute capability 7\.0.*Uninstall cupy-cuda13x.*bitforbit\[cuda12\]"),
        (13, {GPUS[0]: 130}, r"capability 13\.0.*--upgrade.*bitforbit\[cuda13\]"),
    ],
)
def test_a_missing_gpu_is_an_error_with_a_remedy(machine, driver, cards, message):
    machine(driver, cards)
    for name in "cuda", "cuda:0":
        with pytest.raises(Error, match=message):
            devices.resolve(name)
    assert devices.available() == [devices.resolve("auto")] == [devices.resolve("cpu")]


def test_names_stand_for_the_usable_gpus(machine):
    machine(13, CARDS)
    assert devices.cuda_problem() is None
    assert devices.available() == [devices.resolve("cpu"), *GPUS]
    assert [devices.resolve(name) for name in ("auto", "cuda", "cuda:2")] == [GPUS[0], *GPUS]
    assert (GPUS[1].kind, GPUS[1].index) == ("cuda", 2)
    with pytest.raises(Error, match=r"no usable device 'cuda:0'\. Choose one of cuda:1, cuda:2"):
        devices.resolve("cuda:0")


def test_a_card_is_usable_if_the_installed_compiler_supports_it(machine):
    machine(13, {V100: 70} | CARDS, nvrtc=12)
    assert devices.resolve("auto") == V100
    machine(13, {V100: 70} | CARDS, nvrtc=13)
    assert (devices.resolve("auto"), devices.cuda_problem()) == (GPUS[0], None)
    with pytest.raises(Error, match=r"Choose one of cuda:1, cuda:2.*V100.*bitforbit\[cuda12\]"):
        devices.resolve("cuda:0")


def test_an_install_hint_names_packages_that_an_index_has(monkeypatch):
    requirements = [
        "numpy>=2",
        "a[b]>=1; extra == 'rig'",
        'c; os_name == "posix" and extra == "rig"',
        "d; extra == 'x'",
    ]
    monkeypatch.setattr(metadata, "requires", lambda name: requirements)
    assert to_install("rig") == 'pip install "a[b]>=1" "c"  # the packages of bitforbit[rig]'
    requirements.clear()
    assert to_install("rig") == 'pip install ".[rig]"  # the packages of bitforbit[rig]'


def test_intrinsics_follow_the_process_and_not_the_computer():
    code = (
        "import platform, numba; platform.machine = lambda: 'ARM64' if {} else 'AMD64'\n"
        "from bitforbit.core import pool; pool.for_each(print, 1, 1)"
    ).format(platform.machine().lower() in ("x86_64", "amd64"))
    with tempfile.TemporaryDirectory() as empty_cache:
        environment = os.environ | {"BITFORBIT_CACHE": empty_cache, "PYTHONPATH": os.pathsep.join(sys.path)}
        assert subprocess.check_output([sys.executable, "-c", code], env=environment).split() == [b"0"]


def test_a_fork_after_cuda_started_is_explained(machine, monkeypatch):
    machine(13, CARDS)
    assert devices.resolve("cuda") == GPUS[0]
    parent = os.getpid()
    with monkeypatch.context() as patch, pytest.raises(Error, match=r"forked.*'spawn'"):
        patch.setattr(os, "getpid", lambda: parent + 1)
        devices.resolve("cuda")


@pytest.mark.parametrize("name", ["cpu", "reference"])
def test_the_host_devices_never_start_cuda(name, monkeypatch):
    monkeypatch.setattr(devices, "_probe", lambda: pytest.fail("looked for a GPU"))
    assert devices.resolve(name).kind == name


@pytest.mark.parametrize(
    "name", ["gpu", "", "CPU", "cpu:0", "cuda:", "cuda:-1", "cuda:x", "cuda:0\n", 0, None]
)
def test_a_bad_name_is_an_error_with_the_choices(name):
    with pytest.raises(Error, match=r"There is no device .*Choose auto, cpu, cuda"):
        devices.resolve(name)
