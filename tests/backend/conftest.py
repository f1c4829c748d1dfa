import pytest
from support import entry_point


@pytest.fixture(scope="session")
def torch():
    module = pytest.importorskip("torch", minversion="2.11")
    entry_point.declare()
    return module


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
