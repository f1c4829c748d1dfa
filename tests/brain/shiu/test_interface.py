"""The arguments of `run_exp`."""

import json
import pickle
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from brain.shiu.experiments import FILES, IDS, SHORT, record_of, run, spikes_in, write_edges

from bitforbit import Error, brain
from bitforbit.brain.connectome import load as loading
from bitforbit.brain.shiu import Hz, _run_exp, default_params, kHz, ms, mV, run_exp, second, us, uV, volt

pytestmark = pytest.mark.usefixtures("synthetic_files")

# Every number differs from its default, and is given here as ours and in SI units.
OURS = {
    **{"rest_mv": -53, "reset_mv": -55, "threshold_mv": -47, "tau_membrane_ms": 15, "tau_synapse_ms": 4},
    **{"refractory_ms": 1.1, "delay_ms": 0.7, "synapse_mv": 0.35, "kick_synapses": 12},
}
IN_SI = {
    **{"v_0": -0.053, "v_rst": -0.055, "v_th": -0.047, "t_mbr": 0.015, "tau": 0.004, "t_rfc": 0.0011},
    **{
        "t_dly": 0.0007,
        "w_syn": 0.00035,
        "f_poi": 12,
        "r_poi": 900,
        "r_poi2": 400,
        "t_run": 0.04,
        "n_run": 3,
    },
}


def assert_holds(path, expected):
    rows = expected.spikes.sort_values(["trial", "id", "step"])
    found = pd.read_parquet(path)
    assert found["flywire_id"].nunique() > 20 and set(found["exp_name"]) == {path.stem}
    for theirs, ours in ("t", rows["step"] * 1e-4), ("trial", rows["trial"]), ("flywire_id", rows["id"]):
        assert found[theirs].tolist() == ours.tolist()
    assert record_of(path)["digest"] == expected.digest


def test_every_argument_reaches_the_model_in_the_originals_order(device):
    groups = IDS[3:9], IDS[5:12]
    path = run_exp("all", IDS[:6], "new/results", *FILES, IN_SI, *groups, 1, False, seed=7, device=device)
    stimuli = [brain.Poisson(IDS[:6], 900), brain.Silence(groups[0]), brain.Poisson(groups[1], 400)]
    options = {"model": "shiu", "parameters": OURS, "trials": 3, "seed": 7, "device": "reference"}
    assert path == Path("new/results/all.parquet")
    assert_holds(path, brain.simulate(brain.load("."), stimuli, 40, **options))
    assert record_of(path).items() >= (OURS | {"seed": 7, "neu_slnc": list(map(str, groups[0]))}).items()


def test_the_defaults_are_the_published_ones():
    path = run_exp("plain", IDS[:2], "results", *FILES, device="cpu")
    stimulus = brain.Poisson(IDS[:2], 150)
    options = {"model": "shiu", "trials": 30, "seed": record_of(path)["seed"], "device": "cpu"}
    assert_holds(path, brain.simulate(brain.load("."), stimulus, **options))
    assert type(default_params) is dict and default_params.keys() == {*IN_SI, "eqs", "eq_th", "eq_rst"}


def test_default_params_can_be_edited_in_place():
    with mock.patch.dict(default_params, IN_SI):
        edited = run_exp("edited", IDS[:6], "results", *FILES, seed=0, device="reference")
    assert spikes_in(edited).equals(spikes_in(run(params=IN_SI)))


def test_the_second_group_loses_its_refractory_period_at_0_hz():
    def shortest_gap_s(path):
        spikes = spikes_in(path).query(f"flywire_id not in {list(map(int, IDS[:6]))}")
        return spikes.groupby(["trial", "flywire_id"])["t"].diff().min()

    strong = SHORT | {"w_syn": 1e-3}
    assert (
        shortest_gap_s(run(params=strong, neu_exc2=IDS[6:])) < 0.002 < shortest_gap_s(run("b", params=strong))
    )


def test_our_units_give_the_spikes_of_plain_numbers():
    params = default_params | {
        **{"v_0": -53 * mV, "v_rst": mV * -55, "v_th": -0.047 * volt, "t_mbr": 15 * ms, "tau": 4000 * us},
        **{"t_rfc": 2.2 * ms / 2, "t_dly": 0.7 * ms, "w_syn": 350 * uV, "f_poi": 12 * mV / mV, "n_run": 3},
        **{"r_poi": 0.9 * kHz, "r_poi2": np.int64(400) * Hz, "t_run": 0.04 * second},
    }
    params = pickle.loads(pickle.dumps(params))  # As a job queue would send them.
    assert json.loads(json.dumps(params))["r_poi"] == 900 and params["t_run"] / ms == 40
    with_units, plain = run("b", params=params, neu_exc2=IDS[6:9]), run(params=IN_SI, neu_exc2=IDS[6:9])
    assert record_of(with_units) == record_of(plain) | {"exp_name": "b"}


def test_a_value_with_a_unit_may_have_any_size():
    assert record_of(run(params=SHORT | {"t_mbr": 20 * second}))["tau_membrane_ms"] == 20_000


_WITH_QUANTITIES = """
import sys
from brian2 import Hz, kHz, ms, mV, second, volt
import numpy, pytest
from bitforbit import Error
from bitforbit.brain.shiu import default_params, get_rate, load_exps, run_exp

params = default_params | dict(
    v_0=-53 * mV, v_rst=-55 * mV, v_th=-0.047 * volt, t_mbr=15 * ms, tau=4 * ms, t_rfc=1.1 * ms,
    t_dly=0.7 * ms, w_syn=0.35 * mV, f_poi=12 * mV / mV, r_poi=0.9 * kHz, r_poi2=400 * Hz,
    t_run=40 * ms, n_run=3,
)
arguments = ["units", {cells}, "results", *{files}]
for name, value, message in [
    ("r_poi", 5 * ms, "r_poi is 5. ms, which has the wrong unit"),
    ("w_syn", 1 * mV * mV, "wrong unit"),
    ("f_poi", 68 * mV, "wrong unit"),
    ("r_poi", [50, 100] * Hz, "Give one value"),
    ("t_dly", 1.85 * ms, "t_dly in ms is 1.85"),
]:
    with pytest.raises(Error, match=message):
        run_exp(*arguments, params | {{name: value}})
spikes = load_exps([run_exp(*arguments, params, neu_exc2={second}, seed=0, device="reference")])
assert get_rate(spikes, params["t_run"], 3)[0].equals(get_rate(spikes, 0.04, 3)[0])
run_exp("slow", *arguments[1:], params | dict(t_mbr=20 * second), device="reference")
"""


@pytest.mark.slow
def test_real_brian2_quantities_give_the_spikes_of_plain_numbers(brian2_python):
    """In Brian2's interpreter, which borrows from ours the packages that it lacks."""
    version = subprocess.check_output(
        [brian2_python, "-c", "import sys; print(sys.version_info[:2])"], text=True
    )
    if version.strip() != str(sys.version_info[:2]):
        pytest.skip("Brian2's interpreter is another release of Python, and cannot use our packages")
    script = _WITH_QUANTITIES.format(cells=IDS[:6], files=FILES, second=IDS[6:9])
    subprocess.run([brian2_python, "-c", f"import sys; sys.path += {sys.path!r}\n{script}"], check=True)
    with_units, plain = (
        Path("results/units.parquet"),
        run(params=IN_SI, neu_exc2=IDS[6:9], device="reference"),
    )
    assert record_of(with_units) == record_of(plain) | {"exp_name": "units"}
    assert spikes_in(with_units).equals(spikes_in(plain))
    assert record_of("results/slow.parquet")["tau_membrane_ms"] == 20_000


def test_a_place_that_cannot_be_written_is_refused_before_simulating():
    Path("results").write_text("mine")
    with mock.patch.object(_run_exp, "simulate") as simulate, pytest.raises(Error, match="Cannot write"):
        run()
    assert not simulate.called


@pytest.mark.parametrize("files", [{}, {"path_comp": ".", "path_con": None}])
def test_a_loop_reads_the_connectome_once_and_again_when_it_changes(files):
    with mock.patch.object(loading, "load", wraps=loading.load) as load:
        paths = [run(name, **files) for name in "abc"]
        assert load.call_count == 1
        write_edges(seed=3)
        assert not spikes_in(run("d", **files)).equals(spikes_in(paths[0])) and load.call_count == 2


def test_the_readers_notes_become_warnings():
    Path("cut.csv").write_text(pd.read_parquet(FILES[1]).to_csv(index=False).rstrip())
    with pytest.warns(UserWarning, match=r"cut\.csv: the last row has no line break"):
        run(path_con="cut.csv")


def test_a_name_a_stored_form_or_a_connectome_stands_for_the_two_files(monkeypatch):
    monkeypatch.setenv("BITFORBIT_DATA", "data")
    with pytest.raises(Error, match="brain fetch shiu-630"):
        run(path_comp="shiu-630", path_con=None)
    (cns := brain.load(".")).save("data/shiu-630")
    expected = spikes_in(run())
    for number, pair in enumerate(
        [("shiu-630", None), ("shiu-630",) * 2, ("data/shiu-630", None), (cns, None)]
    ):
        assert spikes_in(run(number, path_comp=pair[0], path_con=pair[1])).equals(expected)


@pytest.mark.parametrize("form", [tuple, set, np.array, pd.Series, iter, dict.fromkeys])
def test_ids_come_in_any_collection(form):
    assert spikes_in(run("b", form(IDS[:6]))).equals(spikes_in(run()))


@pytest.mark.parametrize("argument", ["cells", "neu_exc2", "neu_slnc"])
def test_an_id_from_another_release_is_named(argument):
    named = argument.replace("cells", "neu_exc")
    with pytest.raises(
        Error, match=f"{named}: {FILES[0]} has no cell with the id 720575940999999999.*releases"
    ):
        run(**{argument: [IDS[0], 720575940999999999]})
    assert not Path("results").exists()


def test_the_spacing_of_equations_does_not_matter():
    eqs = "\n\t" + default_params["eqs"].replace(" ", "   ").replace("\n", "  # note\r\n    ")
    spaced = SHORT | {"eqs": eqs, "eq_th": "v>v_th", "eq_rst": "v=v_rst\nw=0;g=0*mV;"}
    assert spikes_in(run("b", params=spaced)).equals(spikes_in(run()))


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("eqs", "+ g", "- g"),
        ("eqs", "tau : volt (unless refractory)", "tau : volt"),
        ("eqs", "rfc : second", "rfc : second\nI : amp"),
        ("eq_th", ">", ">="),
        ("eq_rst", "; g = 0 * mV", ""),
        ("eq_rst", "; g", "# g"),
    ],
)
def test_a_changed_equation_is_refused(name, old, new):
    with pytest.raises(Error, match=rf"params\['{name}'\] is .*only the published equations"):
        run(params=SHORT | {name: default_params[name].replace(old, new)})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"r_pois": 10}, "'r_pois', which the model does not use. Did you mean r_poi"),
        ({"v_th": -45}, "means volts. For -45 mV, give -0.045"),
        ({"w_syn": 0.275}, "means volts"),
        ({"t_dly": 1.8}, "means seconds. For 1.8 ms, give 0.0018"),
        ({"t_rfc": 0.00225}, "t_rfc in ms is 2.25.* Give 2.2 or 2.3.$"),
        ({"t_dly": 0}, "t_dly in ms is 0"),
        ({"tau": 0}, "tau in ms is 0"),
        ({"t_run": 0.00015}, "t_run in ms is 0.15"),
        ({"t_run": 0}, "t_run is 0 s"),
        ({"r_poi": 5 * ms}, "r_poi is 0.005 seconds, which has the wrong unit"),
        ({"f_poi": 68 * mV}, "wrong unit"),
        ({"n_run": 2.5}, "n_run is 2.5"),
        ({"r_poi": "100 Hz"}, "r_poi is '100 Hz'"),
        ({"r_poi": float("nan")}, "r_poi is nan"),
        ({"r_poi2": -1}, "r_poi2 is -1 Hz"),
        ({"f_poi": 1e12}, "f_poi is 1e"),
        ({"eq_th": None}, "only the published equations"),
    ],
)
def test_bad_params_are_refused_under_their_own_names(changes, message):
    with pytest.raises(Error, match=message):
        run(params=SHORT | changes)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "LB1a/b"}, "cannot be a file's name"),
        ({"name": ""}, "exp_name is ''"),
        ({"cells": [float(IDS[0])]}, "neu_exc: Cell ids are 64-bit integers"),
        ({"params": None}, "params is None"),
        ({"n_proc": 0}, "n_proc is 0"),
        ({"seed": -1}, "seed is -1"),
        ({"device": "tpu"}, "tpu"),
        ({"path_con": "Connectivty.parquet"}, "Did you mean Connectivity.parquet"),
        ({"path_comp": 5}, "is not a path"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(Error, match=message):
        run(**arguments)
    assert not list(Path().glob("results/*"))


@pytest.mark.parametrize(("n_proc", "threads"), [(-1, 8), (-2, 7), (-20, 1), (3, 3), (1000, 8)])
def test_n_proc_counts_as_joblib_does_up_to_the_cores(n_proc, threads):
    with (
        mock.patch.object(_run_exp.pool, "thread_count", return_value=8),
        mock.patch.object(_run_exp, "simulate", wraps=_run_exp.simulate) as simulate,
    ):
        run(n_proc=n_proc, device="reference")
    assert simulate.call_args.kwargs["threads"] == threads
