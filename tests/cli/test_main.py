import itertools
import math
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from bitforbit import Error, __version__
from bitforbit.cli import console
from bitforbit.core import devices


@pytest.mark.parametrize(("line", "shown"), [("", "doctor"), ("brain", "replay"), ("--version", __version__)])
def test_a_bare_command_explains_itself(bitforbit, line, shown):
    result = bitforbit(line)
    assert result.status == 0 and shown in result.out


@pytest.mark.parametrize("line", ["nonsense", "brain run", "doctor --nonsense", "demo --threads x"])
def test_a_wrong_command_line_exits_with_2(bitforbit, line):
    result = bitforbit(f"{line} --json")
    assert result.status == 2 and "--help" in result.json["error"]


@pytest.mark.parametrize(
    ("failure", "status"),
    [
        (Error("No."), 2),
        (MemoryError(), 2),
        (PermissionError(), 2),
        (KeyboardInterrupt(), 130),
        (KeyError(), 70),
    ],
)
def test_only_a_bug_shows_a_traceback_and_nothing_reads_as_a_failed_check(
    bitforbit, monkeypatch, failure, status
):
    def fail():
        raise failure

    monkeypatch.setattr(devices, "available", fail)
    result = bitforbit("doctor --json")
    assert (result.status, list(result.json), "Traceback" in result.err) == (status, ["error"], status == 70)


def test_the_status_reaches_the_shell(tmp_path):
    line = [sys.executable, "-m", "bitforbit", "nonsense"]
    assert subprocess.run(line, capture_output=True, cwd=Path(__file__).parents[2] / "src").returncode == 2


def test_json_is_strict(capsys):
    console.print_json({"a": [np.int64(2**62 + 1), math.nan, Path("p")]})
    assert "".join(capsys.readouterr().out.split()) == f'{{"a":[{2**62 + 1},null,"p"]}}'


def test_a_log_gets_a_line_now_and_then(capsys, monkeypatch):
    monkeypatch.setattr(console, "time", SimpleNamespace(monotonic=itertools.count(0, 10).__next__))
    with console.progress_bar() as progress:
        for done in range(4):
            progress("Working", done, 4)
    assert capsys.readouterr().err.splitlines() == ["Working ...", "Working ... 50%"]


def test_a_terminal_gets_a_bar(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    with console.progress_bar() as progress:
        progress("Compiling", 0, 0)
        progress("[bold]Working", 1, 4)
    out, err = capsys.readouterr()
    assert out == "" and "[bold]Working" in err and "25%" in err
