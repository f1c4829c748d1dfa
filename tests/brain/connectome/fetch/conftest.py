import functools

import pytest
from support import loopback


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path):
    """Every test here is confined to this server, and works in an empty folder."""
    monkeypatch.chdir(tmp_path)
    with loopback.serving(monkeypatch, tmp_path / "data") as server:
        yield server


@pytest.fixture
def publish(monkeypatch, server):
    return functools.partial(loopback.publish, monkeypatch, server)
