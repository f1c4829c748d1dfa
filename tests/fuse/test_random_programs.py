import pytest
from fuse import comparing
from fuse.programs import Writer

from bitforbit.fuse.codegen import cuda


def seeds(values, quick):
    return [*values[:quick], *(pytest.param(seed, marks=pytest.mark.slow) for seed in values[quick:])]


def compare(device, seed, statements):
    program = Writer(seed, statements)
    print(program.source)  # noqa: T201  Shown if it fails.
    comparing.check(device, program.function(), *program.arguments, at_end=seed % 2)


@pytest.mark.parametrize("seed", seeds(range(120), quick=30))
def test_the_cpu_equals_numpy(seed):
    compare("cpu", seed, 1 + seed % 14)


@pytest.mark.parametrize("seed", range(200, 240))
def test_the_reference_equals_numpy(seed):
    compare("reference", seed, 12)


@pytest.fixture
def either_way(seed, monkeypatch):
    """These arrays are so small that nearly every program would be one launch."""
    if seed % 4 < 2:
        monkeypatch.setattr(cuda, "_MAX_CHAIN", 1)


@pytest.mark.parametrize("seed", seeds(range(300, 325), quick=6))
def test_cuda_source_on_the_host_equals_numpy(emulated, either_way, seed):
    compare("cupy", seed, 1 + seed % 10)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(100))
def test_a_gpu_equals_numpy(either_way, seed):
    compare("cupy", seed, 1 + seed % 14)
