import os

import pytest


@pytest.fixture(scope="session")
def brian2_python():
    if not (python := os.environ.get("BITFORBIT_BRIAN2_PYTHON")):
        pytest.skip("no Brian2; use `make test`, or set BITFORBIT_BRIAN2_PYTHON")
    return python


@pytest.fixture(params=["reference", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
