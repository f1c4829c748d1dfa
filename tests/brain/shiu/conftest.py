import os

import pandas as pd
import pytest
from brain.shiu.experiments import FILES, IDS, write_edges


@pytest.fixture(scope="session")
def brian2_python():
    if not (python := os.environ.get("BITFORBIT_BRIAN2_PYTHON")):
        pytest.skip("no Brian2; set BITFORBIT_BRIAN2_PYTHON to an interpreter that has it")
    return python


@pytest.fixture(params=["reference", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def synthetic_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame({"Completed": True}, IDS).to_csv(FILES[0])
    write_edges(seed=2)
