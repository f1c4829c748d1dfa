import os
from pathlib import Path

import pytest


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        from bitforbit.core import devices

        if problem := devices.cuda_problem():
            pytest.skip(f"no GPU: {problem}")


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

    return brain.load(shared / "brain" / "flywire-783-partial")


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
