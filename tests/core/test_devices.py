import functools
import os

import pytest

from bitforbit import Error
from bitforbit.core import devices

GPUS = [devices.Device("cuda:1", "One"), devices.Device("cuda:2", "Two")]


@pytest.fixture
def machine(monkeypatch):
    """Pretend a driver version, and the GPUs that are found or the exception that looking raises."""

    def pretend(driver, found):
        def find():
            if isinstance(found, Exception):
                raise found
            return found

        monkeypatch.setattr(devices, "driver_version", lambda: driver)
        monkeypatch.setattr(devices, "_find_gpus", find)
        monkeypatch.setattr(devices, "_probe", functools.cache(devices._probe.__wrapped__))

    return pretend


@pytest.mark.parametrize(
    ("driver", "found", "message"),
    [
        (None, GPUS, r"no NVIDIA driver.*install its driver.*bitforbit\[cuda13\]"),
        (11, GPUS, r"only runs CUDA 11\. Install version 525"),
        (12, ImportError("No module named 'cupy'"), r"No module named 'cupy'.*bitforbit\[cuda12\]"),
        (14, ImportError("\nfirst\nsecond"), r"\(first\).*bitforbit\[cuda13\]"),
        (13, RuntimeError("cudaErrorNoDevice"), "cudaErrorNoDevice.*CUDA_VISIBLE_DEVICES"),
        (13, [], "older than Volta.*newer"),
    ],
)
def test_a_missing_gpu_is_an_error_with_a_remedy(machine, driver, found, message):
    machine(driver, found)
    for name in "cuda", "cuda:0":
        with pytest.raises(Error, match=message):
            devices.resolve(name)
    assert devices.available() == [devices.resolve("auto")] == [devices.resolve("cpu")]


def test_names_stand_for_the_usable_gpus(machine):
    machine(13, GPUS)
    assert devices.cuda_problem() is None
    assert devices.available() == [devices.resolve("cpu"), *GPUS]
    assert [devices.resolve(name) for name in ("auto", "cuda", "cuda:2")] == [GPUS[0], *GPUS]
    assert (GPUS[1].kind, GPUS[1].index) == ("cuda", 2)
    with pytest.raises(Error, match=r"no usable device 'cuda:0'\. Choose one of cuda:1, cuda:2"):
        devices.resolve("cuda:0")


def test_a_fork_after_cuda_started_is_explained(machine, monkeypatch):
    machine(13, GPUS)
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
def test_a_bad_name_is_refused_with_the_choices(name):
    with pytest.raises(Error, match=r"There is no device .*Choose auto, cpu, cuda"):
        devices.resolve(name)
