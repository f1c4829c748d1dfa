import json
from dataclasses import dataclass

import pytest

from bitforbit.cli.main import main


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def bitforbit(capsys, tmp_path, monkeypatch):
    """Runs a command line, split at spaces, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def call(line):
        status = main(line.split())
        return Outcome(status, *capsys.readouterr())

    return call
