import io

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from bitforbit import Error, brain, report
from bitforbit.brain.screens import atlas
from bitforbit.brain.screens import report as screen_report
from bitforbit.brain.screens.charts import titles

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(scope="module")
def screen(on_relay):
    keys = {
        "action": "silence",
        "candidates": [3, 5, 6],
        "rates_hz": [150, 50],
        "gains": [1, 2],
        "latencies": True,
    }
    experiment = on_relay(duration_ms=100, trials=4, screen=keys, readouts=["type=motor", "type=relay"])
    return brain.screen(experiment, device="cpu")


def drawn(ax, name):
    return [artist for artist in ax.get_children() if artist.get_gid() == name]


def names(axis):
    return [label.get_text() for label in axis.get_ticklabels()]


TYPES = {"id=3": "relay", "id=5": "brake", "id=6": "idler"}


@pytest.mark.parametrize(("share", "column"), [(False, "effect_hz"), (True, "effect_share")])
def test_ranked_effects_are_the_rows_of_their_level(screen, ax, share, column):
    assert screen.plot.effects("motor", hz=150, gain=1, share=share, ax=ax) is ax
    rows = screen.effects.query("readout == 'type=motor' and stimulus_hz == 150 and gain == 1")
    assert names(ax.yaxis) == rows["candidate"].map(TYPES).tolist()
    assert drawn(ax, "effect")[0].get_offsets()[:, 0].tolist() == pytest.approx(
        (rows[column] * 100**share).tolist()
    )
    (low, _), (high, _) = drawn(ax, "interval")[0].get_segments()[0]
    scale = 100 / rows["control_hz"].iloc[0] if share else 1
    assert [low, high] == pytest.approx((rows[["low_hz", "high_hz"]].iloc[0] * scale).tolist())


def test_a_curve_has_the_mean_and_interval_of_each_conditions_trials(screen, ax):
    screen.plot.dose_response("type=motor", "id=5", gain=2, ax=ax)
    for name, line, band in zip(["control", "id=5"], drawn(ax, "curve"), drawn(ax, "interval"), strict=True):
        trials = [
            screen.trials(screen.find(name, hz=hz, gain=2)).query("readout == 'type=motor'")
            for hz in (50, 150)
        ]
        rates = [table["spikes"] / 2 / 0.1 for table in trials]
        assert line.get_xydata() == pytest.approx(np.array([[50, rates[0].mean()], [150, rates[1].mean()]]))
        corners = band.get_paths()[0].vertices
        expected = stats.ttest_1samp(rates[1], 0).confidence_interval()
        assert np.unique(corners[corners[:, 0] == 150, 1]) == pytest.approx(expected)


def test_a_heat_map_has_each_effect_under_its_names(screen, ax):
    screen.plot.heatmap("motor", ax=ax)
    shown = pd.DataFrame(ax.images[0].get_array(), names(ax.yaxis), names(ax.xaxis))
    for row in screen.effects.query("readout == 'type=motor'").itertuples():
        assert shown.loc[TYPES[row.candidate], f"{row.stimulus_hz:g} Hz, gain {row.gain:g}"] == row.effect_hz


def test_the_atlas_has_each_effect_under_its_names(screen, ax):
    screen.plot.atlas(hz=150, gain=1, ax=ax)
    table, rows = (
        screen.plot.atlas_table(hz=150, gain=1),
        screen.effects.query("stimulus_hz == 150 and gain == 1"),
    )
    expected = rows.pivot(index="candidate", columns="readout", values="effect_hz")
    assert table.to_dict() == expected.loc[["id=3", "id=5"], ["type=motor"]].to_dict()
    assert np.array_equal(ax.images[0].get_array(), table) and names(ax.yaxis) == [
        TYPES[name] for name in table.index
    ]
    assert ax.get_ylabel() == "the 2 of 3 candidates with an effect"


def planted(candidates, readouts):
    """Five blocks of effects, of very different strengths, in shuffled order."""
    random = np.random.default_rng(0)
    rows, columns = random.integers(0, 5, candidates), random.integers(0, 5, readouts)
    strengths = random.uniform(1, 100, (candidates, 1)) * random.uniform(0.5, 1, (candidates, readouts))
    return (rows[:, None] == columns) * strengths, rows, columns


def test_clustering_finds_planted_blocks_even_beside_an_ignited_row():
    values, *blocks = planted(60, 40)
    values[0], blocks[0][0] = np.random.default_rng(1).uniform(0, 1e6, 40), 5
    for order, block in zip(atlas.ordered(values, np.arange(60) == 0, 100), blocks, strict=True):
        assert sorted(order.places) == list(range(block.size))
        assert np.count_nonzero(np.diff(block[order.places])) == np.unique(block).size - 1


@pytest.mark.slow
def test_a_full_atlas_is_one_image():
    values, ignited = planted(1305, 815)[0], np.arange(1305) == 7
    values[7] = 1e4
    with report.figure(9, 10) as figure:
        ax = atlas.draw(
            figure.subplots(), values, ignited, [f"${n}$" for n in range(1305)], ["r"] * 815, 5000
        )
        report.png(figure)
    assert ax.images[0].get_array().shape == (1305, 815) and ax.images[0].norm.vmax < 100
    assert 20 < len(names(ax.yaxis)) < 70 and len(drawn(ax, "ignited")) == 1


def test_titles_are_by_type_and_side_and_never_the_same():
    given = ["type=DNa02,side=L", "id=720575940600000001", "id=720575940600000002", "id=7, 0-50 ms", "sign=1"]
    assert titles(given, ["", "A", "A", "", ""], ["L", "R", "R", "", ""]) == [
        "DNa02 L", "A R …000001", "A R …000002", "7, 0-50 ms", "sign=1",
    ]  # fmt: skip


@pytest.mark.slow
def test_many_read_outs_open_with_the_atlas_and_names_stay_text(on_relay, ax):
    name = r"_<b>$\frac{$"
    keys = {"action": "silence", "candidates": [name, 5], "rates_hz": [50, 150], "by": "entry"}
    readouts = [name, {"cells": list(range(1, 10)), "by": "id"}]
    screen = brain.screen(
        on_relay(groups={name: [3]}, screen=keys, readouts=readouts, trials=2), device="cpu"
    )
    assert screen_report.page(screen, None).sections[0].title == "Atlas"
    assert "<b>" not in screen._repr_html_() and "&lt;b&gt;" in screen._repr_html_()
    for plot in screen.plot.effects, screen.plot.dose_response, screen.plot.heatmap:
        ax.figure.clear()
        plot(name, ax=ax.figure.subplots()).figure.savefig(io.BytesIO(), format="pdf")


@pytest.mark.parametrize(
    ("plot", "options", "message"),
    [
        ("effects", {"readout": "type=motr"}, "no read-out 'type=motr'. Their names are like type=motor"),
        ("effects", {"hz": 7}, "no such level.*150 Hz, gain 1"),
        ("dose_response", {"candidates": ["id=4"]}, "no candidate 'id=4'"),
        ("dose_response", {"hz": 50, "gain": 1}, "several rates or gains"),
        ("atlas", {"top": 0}, "top is 0"),
    ],
)
def test_bad_plots_are_refused(screen, plot, options, message):
    with pytest.raises(Error, match=message):
        getattr(screen.plot, plot)(**options)


@pytest.mark.slow
def test_a_candidates_effect_on_its_own_cells_leads_no_plot(on_relay, ax):
    keys = {"action": "activate", "candidates": [3, 5], "rates_hz": [900]}
    readouts = [{"cells": [3, 5], "by": "id"}, "type=motor"]
    screen = brain.screen(on_relay(duration_ms=100, trials=2, screen=keys, readouts=readouts), device="cpu")
    largest = screen.effects.loc[screen.effects["effect_hz"].abs().idxmax()]
    assert largest["candidate"] == largest["readout"]
    assert list(screen.plot.atlas_table()) == ["type=motor"]
    assert screen_report.leading_readouts(screen, 1)[0]["readout"].iloc[0] == "type=motor"
    assert "motor" in screen.plot.effects(ax=ax).get_xlabel()


def test_vast_joint_intervals_do_not_flatten_the_effects(screen, ax):
    effects = screen.effects.assign(joint_low_hz=-1e8, joint_high_hz=1e8)
    brain.ScreenPlots(screen.design, effects, screen._records, 0.05).effects(ax=ax)
    ends = np.concatenate(drawn(ax, "interval")[0].get_segments())[:, 0]
    low, high = ax.get_xlim()
    assert low < ends.min() and ends.max() < high and high - low < 2 * np.ptp([*ends, 0])
