import io

import numpy as np
import pandas as pd
import pytest

from bitforbit import Error, brain

pytestmark = pytest.mark.filterwarnings("error")
HZ, GAIN, NAME = "stimuli.1.hz", "edits.gain", r"_<b>$\frac{$"


@pytest.fixture(scope="module")
def sweep(on_relay):
    experiment = on_relay(duration_ms=100, trials=4, groups={NAME: [3]}, readouts=["type=motor", NAME])
    return brain.sweep(experiment, {"silence": [[], NAME], HZ: [150, 0, 50], GAIN: [1, 2]}, device="cpu")


def drawn(ax, name):
    return [artist for artist in ax.get_children() if artist.get_gid() == name]


def names(axis):
    return [label.get_text() for label in axis.get_ticklabels()]


def motor(table):
    return table[table["readout"] == "type=motor"]


def test_there_is_a_curve_for_each_value_of_the_other_keys(sweep, ax):
    assert sweep.plot.dose_response("motor", at={GAIN: 2}, ax=ax) is ax
    rows = motor(sweep.table).query(f"`{GAIN}` == 2").sort_values(HZ)
    for value, line, band in zip(
        sweep.axes["silence"], drawn(ax, "curve"), drawn(ax, "interval"), strict=True
    ):
        expected = rows[rows["silence"] == value]
        assert line.get_xydata().tolist() == expected[[HZ, "rate_hz"]].values.tolist()
        assert band.get_paths()[0].vertices[:, 1].max() == expected["high_hz"].max()
    assert (ax.get_xlabel(), ax.get_ylabel()) == (
        "stimulus 1 (Hz)",
        "motor (Hz)",
    ) and "gain = 2" in ax.get_title("right")


@pytest.mark.parametrize(("x", "y"), [(HZ, GAIN), (GAIN, HZ)])
def test_a_heat_map_has_each_rate_under_its_values(sweep, ax, x, y):
    sweep.plot.heatmap("motor", x=x, y=y, at={"silence": NAME}, ax=ax)
    shown = pd.DataFrame(
        ax.images[0].get_array(), [*map(float, names(ax.yaxis))], [*map(float, names(ax.xaxis))]
    )
    expected = motor(sweep.table[sweep.table["silence"] == NAME]).pivot(index=y, columns=x, values="rate_hz")
    assert shown.to_dict() == expected.to_dict()


def test_effects_are_ranked_rows_of_the_table(sweep, ax):
    sweep.plot.effects("motor", axis="silence", at={GAIN: 1}, top=2, ax=ax)
    rows = motor(sweep.effects("silence")).query(f"`{GAIN}` == 1").nsmallest(2, "effect_hz")
    assert drawn(ax, "effect")[0].get_offsets()[:, 0].tolist() == rows["effect_hz"].tolist()
    assert [name.rpartition(" ")[2] for name in names(ax.yaxis)] == rows[HZ].astype(str).tolist()


@pytest.mark.slow
def test_names_stay_text_in_plots_and_pages(sweep, ax, tmp_path):
    for plot, key in ("dose_response", "x"), ("heatmap", "x"), ("effects", "axis"):
        for readouts in NAME, [NAME, "motor"]:
            ax.figure.clear()
            getattr(sweep.plot, plot)(readouts, ax=ax.figure.subplots(), **{key: "silence"})
            ax.figure.savefig(io.BytesIO(), format="pdf")
    page = (sweep.save(tmp_path / "sweep") / "report.html").read_text("utf-8")
    assert page.count("data:image/png") == 4 and sweep.digest in page
    assert all("<b>" not in html and "&lt;b&gt;" in html for html in (page, sweep._repr_html_()))


@pytest.mark.slow
def test_ignited_points_are_marked(ax, tmp_path):
    cns = brain.Connectome.from_frames(
        {"id": [1, 2], "sign": [1, 1]}, {"pre": [1, 2], "post": [2, 2], "weight": [500, 500]}
    )
    experiment = brain.Experiment(cns, duration_ms=50, stimuli={"cells": 1, "hz": 200}, readouts=2)
    sweep = brain.sweep(experiment, {GAIN: [0, 1]}, device="cpu")
    sweep.plot.heatmap(ax=ax)
    assert drawn(ax, "ignited")[0].get_offsets().tolist() == [[1, 0]] and np.any(sweep.table["ignited"])
    assert "ignited at 1 of 2 points" in (sweep.save(tmp_path / "sweep") / "report.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("plot", "options", "message"),
    [
        ("dose_response", {"x": "hz"}, "no key 'hz'"),
        ("dose_response", {"at": {GAIN: 3}}, "never 3 in this sweep. Choose from 1, 2"),
        ("dose_response", {"x": HZ, "at": {HZ: 0}}, "named twice"),
        ("heatmap", {"readout": "legs"}, "no read-out 'legs'"),
        ("effects", {"axis": GAIN, "at": {HZ: 0}, "share": True}, "silent in the control"),
    ],
)
def test_bad_plots_are_refused(sweep, plot, options, message):
    with pytest.raises(Error, match=message):
        getattr(sweep.plot, plot)(**options)
