import pytest

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


@pytest.fixture(params=["cpu", CUDA])
def fast(request):
    """Each device with kernels."""
    return request.param


@pytest.fixture(params=["reference", "cpu", CUDA])
def device(request):
    return request.param
