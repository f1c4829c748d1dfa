"""`bitforbit study brain`, on a small synthetic brain."""

import dataclasses
import json

import numpy as np
import pytest

from bitforbit import audit, brain
from bitforbit.cli.main import main
from bitforbit.studies.brain import checks as findings
from bitforbit.studies.brain import implementations as contenders
from bitforbit.studies.brain import run as running
from bitforbit.studies.brain.workloads import load_on

TINY = running.Extent(3000, (80,), 10, 700, 0.5)


@pytest.fixture(scope="module")
def cns():
    return brain.synthetic(TINY.neurons)


def test_the_command_gives_the_simulators_own_figures(cns, tmp_path, monkeypatch, capsys):
    pytest.importorskip("torch")
    monkeypatch.setattr(running, "QUICK", TINY)
    line = f"study brain --quick --device cpu --rival eager --rival custom-cuda --out {tmp_path / 'study'}"
    assert main(line.split()) == 0
    assert "skipped custom-cuda" in capsys.readouterr().out
    found = json.loads((tmp_path / "study" / "study.json").read_text())
    ours, rival = found["durations"]
    run = brain.simulate(cns, load_on(cns, "ignited", 0).stimulus, 80, device="reference")
    assert run.n_spikes > 100 and ours["hashes"]["events"] == run.digest
    counted = [ours[each] for each in ("spikes", "descending_spikes", "motor_spikes", "active_cells")]
    assert counted == [run.n_spikes, run.n_descending_spikes, run.n_motor_spikes, run.n_active]
    assert ours["same_state"] and ours["repeatable"] and found["eligible"][running.NUMPY]
    assert (
        not rival["same_state"] and 0 < rival["max_g_error_mv"] < 1e-2
    )  # It sums floats, and is no failure.
    assert found["divergences"]["eager"]["array"] == "g" and len(found["regression"]) == 15
    assert audit.verify(tmp_path / "study").ok and audit.verify(tmp_path / "study/audits/kernels.json").ok


def test_a_wrong_result_of_ours_fails_the_study(cns, monkeypatch):
    honest = contenders.candidate

    def one_spike_more(path, device, rival=None):
        def finish(result):
            return (arrays := result()) | {"counts": arrays["counts"] + 1}

        real = honest(path, device, rival)
        return dataclasses.replace(real, finish=finish) if device == "reference" else real

    monkeypatch.setattr(contenders, "candidate", one_spike_more)
    found = running.study(cns, dataclasses.replace(TINY, durations_ms=()), device="cpu", rivals=())
    assert not found.ok and running.NUMPY in found.failures[0]


def test_the_first_other_spike_is_named(cns):
    def hashes(*steps):
        return np.array([contenders.cell_hash(np.array(each, int)).sum() for each in steps], np.uint64)

    usual = hashes([1, 2], [3], [4])
    assert findings._first_other_spike(cns, hashes([2, 1], [3, 7], []), usual) == (1, cns.ids[7])
    assert findings._first_other_spike(cns, hashes([1, 2], [3], [5]), usual) == (2, None)
    assert findings._first_other_spike(cns, usual, usual) == (None, None)


@pytest.mark.parametrize(
    "flags", ["--rival lazy", "--device reference", "--duration-ms 0", "--duration-ms 0.05", "--seed -1"]
)
def test_bad_flags_are_refused(flags, tmp_path):
    assert main(f"study brain --quick --out {tmp_path / 'study'} {flags}".split()) == 2
