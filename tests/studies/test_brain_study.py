"""`bitforbit study brain`, on a small synthetic brain."""

import dataclasses
import json

import numpy as np
import pytest

from bitforbit import audit, brain
from bitforbit.cli.main import main
from bitforbit.studies.brain import checks, implementations
from bitforbit.studies.brain import run as study
from bitforbit.studies.brain.workloads import load_on
from bitforbit.studies.harness.study import Options

TINY = study.Sizes(3000, (80,), 10, 700, 0.5)


@pytest.fixture(scope="module")
def cns():
    return brain.synthetic(TINY.neurons)


@pytest.mark.slow
def test_the_command_gives_the_simulators_own_figures(cns, tmp_path, monkeypatch, capsys):
    pytest.importorskip("torch")
    monkeypatch.setattr(study, "QUICK", TINY)
    line = f"study brain --quick --device cpu --rival eager --rival custom-cuda --out {tmp_path / 'study'}"
    assert main(line.split()) == 0
    assert "skipped custom-cuda" in capsys.readouterr().out
    found = json.loads((tmp_path / "study" / "study.json").read_text())
    ours, baseline = found["durations"]
    run = load_on(cns, "ignited", 0).simulate(cns, 80, device="reference")
    assert run.n_spikes > 100 and ours["hashes"]["events"] == run.digest
    counted = [ours[each] for each in ("spikes", "descending_spikes", "motor_spikes", "active_cells")]
    assert counted == [run.n_spikes, run.n_descending_spikes, run.n_motor_spikes, run.n_active]
    assert ours["same_state"] and ours["repeatable"] and found["eligible"][study.NUMPY]
    assert (
        not baseline["same_state"] and 0 < baseline["max_g_error_mv"] < 1e-2
    )  # It sums floats, and is no failure.
    assert found["divergences"]["eager"]["array"] == "g" and len(found["regression"]) == 15
    assert audit.verify(tmp_path / "study").ok and audit.verify(tmp_path / "study/audits/kernels.json").ok


@pytest.mark.slow
def test_a_wrong_result_of_ours_fails_the_study(cns, monkeypatch):
    honest = implementations.candidate

    def one_spike_more(path, device, baseline=""):
        def finish(result):
            return (arrays := result()) | {"counts": arrays["counts"] + 1}

        real = honest(path, device, baseline)
        return dataclasses.replace(real, finish=finish) if device == "reference" else real

    monkeypatch.setattr(implementations, "candidate", one_spike_more)
    found = study.run(TINY, Options("cpu", ["regression"]), cns, ())
    assert study.NUMPY in found.failures[0]


def test_the_first_other_spike_is_named(cns):
    def hashes(*steps):
        return np.array([implementations.cell_hash(np.array(each, int)).sum() for each in steps], np.uint64)

    usual = hashes([1, 2], [3], [4])
    assert checks.first_other_spike(cns, hashes([2, 1], [3, 7], []), usual) == (1, cns.ids[7])
    assert checks.first_other_spike(cns, hashes([1, 2], [3], [5]), usual) == (2, None)
    assert checks.first_other_spike(cns, usual, usual) == (None, None)


@pytest.mark.parametrize(
    "flags", ["--rival lazy", "--device reference", "--duration-ms 0", "--duration-ms 0.05", "--seed -1"]
)
def test_bad_flags_are_refused(flags, tmp_path):
    assert main(f"study brain --quick --out {tmp_path / 'study'} {flags}".split()) == 2
