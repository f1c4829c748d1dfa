import io

import numpy as np
import pytest

from bitforbit import Error, brain
from bitforbit.brain.connectome import labels
from bitforbit.brain.results.plots import raster

pytestmark = pytest.mark.filterwarnings("error")


def drawn(ax, name):
    return [artist for artist in ax.get_children() if artist.get_gid() == name]


def ticks(ax):
    """The row and the time of each spike."""
    points = np.concatenate([line.get_xydata()[::3] for line in drawn(ax, "spikes")])
    return sorted((int(y), x) for x, y in points)


def names(ax):
    return [label.get_text() for label in ax.get_yticklabels()]


def test_a_raster_has_every_spike_in_a_row_for_its_cell_and_trial(relay_run, ax):
    assert relay_run.plot.raster([7, 4, 3, 6], start_ms=20, ax=ax) is ax
    assert names(ax) == ["loner", "motor", "relay L", "relay R"]
    spikes = relay_run.spikes.query("time_ms >= 20 and id in [3, 4, 7]")
    rows = spikes["id"].map({7: 1, 3: 2, 4: 3}) * 3 + spikes["trial"]
    assert ticks(ax) == sorted(zip(rows, spikes["time_ms"], strict=True))


def test_a_raster_is_in_order_of_id_and_not_of_first_spike(simulate, cns, ax):
    run = simulate(
        stimuli=brain.Events(cns.ids[:4], [30, 10, 40, 20]), duration_ms=5, silence=cns.ids, trials=2
    )
    run.plot.raster({"a": cns.ids[:4], "b": cns.ids[1:2]}, trial=1, ax=ax)
    assert ticks(ax) == [(0, 3), (1, 1), (2, 4), (3, 2), (4, 1)]


def test_a_raster_of_many_types_names_the_few_that_fired(simulate, cns, ax, monkeypatch):
    monkeypatch.setattr(raster, "_MAX_GROUPS", 4)
    run = simulate(stimuli=brain.Events(cns.ids[[10, 1]], [10, 20]), duration_ms=5, silence=cns.ids)
    run.plot.raster(cns.ids, ax=ax)
    assert names(ax) == ["T1 (5)"] and ticks(ax) == [(0, 2), (1, 1)]
    assert "without 35 cells of silent types" in ax.get_title("right")


def test_a_large_raster_is_a_sample_of_every_group_and_says_so(simulate, ax, monkeypatch):
    monkeypatch.setattr(raster, "MAX_ROWS", 10)
    monkeypatch.setattr(raster, "MAX_TICKS", 3)
    run = simulate()
    run.plot.raster(by="class", ax=ax)
    (image,) = ax.images
    assert image.get_array().shape[0] == 10 and image.get_array()[..., 3].any(axis=1).all()
    assert names(ax) == ["in (8)", f"out ({run.n_active - 8})"]
    assert f"a sample of 10 of {run.n_active} active cells" in ax.get_title("right")


def test_a_psth_is_the_mean_and_standard_error_that_pandas_finds(relay_run, ax):
    relay_run.plot.psth({"both": "type=relay|loner"}, bin_ms=20, start_ms=15, ax=ax)
    (mean,), (band,) = drawn(ax, "mean"), drawn(ax, "error")
    edges, spikes = [15, 35, 55, 60], relay_run.spikes.query("id in [3, 4]")
    counts = np.array([np.histogram(times, edges)[0] for _, times in spikes.groupby("trial")["time_ms"]])
    hz = counts / 3 / np.diff(edges) * 1000
    assert mean.get_data().edges.tolist() == edges and mean.get_data().values == pytest.approx(
        hz.mean(axis=0)
    )
    assert band.get_data().values - hz.mean(axis=0) == pytest.approx(hz.std(axis=0, ddof=1) / 3**0.5)
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["both (3)"]


@pytest.mark.parametrize("window", [{}, {"start_ms": 20, "stop_ms": 45}])
def test_bars_are_the_rates_with_their_standard_errors(relay_run, ax, window):
    relay_run.plot.rates(by="type", top=2, ax=ax, **window)
    expected = relay_run.rates("type", **window).nlargest(2, "rate_hz")
    assert [bar.get_width() for bar in ax.patches] == pytest.approx(expected["rate_hz"].tolist())
    start, stop = window.get("start_ms", 0), window.get("stop_ms", 60)
    cells, spikes = relay_run.connectome.select(f"type={expected['type'].iloc[0]}"), relay_run.spikes
    counts = (
        spikes[spikes["id"].isin(cells) & spikes["time_ms"].between(start, stop, "left")]
        .groupby("trial")
        .size()
    )
    (low, _), (high, _) = drawn(ax, "error")[0].get_segments()[0]
    assert (high - low) / 2 == pytest.approx((counts / cells.size / (stop - start) * 1000).sem())


@pytest.mark.parametrize("trial", [2, None])
def test_traces_keep_their_true_values(relay_run, ax, trial):
    relay_run.plot.traces(trial=trial, start_ms=5, ax=ax)
    traces = relay_run.traces.query("time_ms >= 5" + (" and trial == 2" if trial else ""))
    expected = traces.pivot_table("v_mv", "id", "time_ms")
    assert np.array([line.get_ydata() for line in drawn(ax, "trace")]) == pytest.approx(expected.to_numpy())
    assert names(ax) == ["relay L", "motor"]


def marks(ax):
    return [
        [(path.vertices[:, 0].min(), path.vertices[:, 0].max()) for path in bars.get_paths()]
        for bars in drawn(ax, "stimulus")
    ]


def test_stimuli_are_marked_when_they_were_on(simulate, cns, ax):
    stimuli = [
        brain.Poisson(cns.ids[:8], [200, 0, 0, 50, 100], start_ms=2, bin_ms=5),
        brain.Poisson(cns.ids[:8], 0),
        brain.Events(cns.ids[[9, 9]], [100, 900]),
        brain.Silence(cns.ids[10:14], 30),
    ]
    simulate(stimuli=stimuli).plot.psth(start_ms=4, ax=ax)
    assert marks(ax) == [[(4, 7), (17, 27)], [(10, 10.1)], [(30, 40)]]
    assert [text.get_text() for text in ax.texts] == ["in, 0 to 200 Hz", "T0, events", "out, silenced"]


def test_a_pulsed_current_is_marked_and_any_variable_is_drawn(simulate, cns, ax):
    current, model = (
        brain.Current(cns.ids[:8], 200, 5, 28, pulse_ms=4, period_ms=10),
        brain.LIF(adaptation_mv=1),
    )
    run = simulate(stimuli=current, model=model, traces=cns.ids[:1], trace_variables=["v", "a"])
    run.plot.traces(variable="a", ax=ax)
    assert marks(ax) == [[(5, 9), (15, 19), (25, 28)]] and ax.texts[0].get_text() == "in, 200 mV"
    assert (
        drawn(ax, "trace")[0].get_ydata().tolist() == run.traces["a_mv"].tolist() and run.traces["a_mv"].any()
    )
    assert ax.get_ylabel() == "a (mV)" and "threshold" not in ax.get_title("right")


def test_the_brain_shows_each_active_soma_at_its_rate(relay_run, ax):
    relay_run.plot.brain(view="yx", stop_ms=40, ax=ax)
    (dots,), rates = drawn(ax, "cells"), relay_run.rates(stop_ms=40).query("spikes > 0 and id != 7")
    shown = {
        tuple(point): hz for point, hz in zip(dots.get_offsets().tolist(), dots.get_array(), strict=True)
    }
    assert shown == {
        (cell % 3, 10 * cell): hz for cell, hz in zip(rates["id"], rates["rate_hz"], strict=True)
    }
    assert "6 active cells, 1 without a position" in ax.get_title("right")


@pytest.mark.slow
def test_each_frame_of_an_animation_has_the_rates_of_its_time(relay_run, ax, tmp_path):
    from PIL import Image

    movie, frames = relay_run.plot.animation(frame_ms=25, ax=ax), []
    record = lambda *_: frames.append(sorted(drawn(ax, "cells")[0].get_array()))  # noqa: E731
    movie.save(tmp_path / "brain.gif", "pillow", dpi=30, progress_callback=record)
    for frame, (start, stop) in zip(frames, [(0, 25), (25, 50), (50, 60)], strict=True):
        rates = relay_run.rates(start_ms=start, stop_ms=stop).query("spikes > 0 and id != 7")
        assert frame == pytest.approx(sorted(rates["rate_hz"]))
    with Image.open(tmp_path / "brain.gif") as gif:
        assert gif.n_frames == 3


def test_a_route_has_a_box_for_each_node_and_a_line_for_each_edge(relay_run, ax):
    relay_run.plot.route("type=motor", ax=ax)
    assert len(ax.patches) == len(drawn(ax, "edge")) == 5
    assert f"motor\n{relay_run.rates(ids=7)['rate_hz'].item():.3g} Hz" in [
        text.get_text() for text in ax.texts
    ]


@pytest.mark.slow
@pytest.mark.parametrize("plot", ["raster", "psth", "rates", "traces", "route"])
def test_names_stay_text_on_a_new_figure(simulate, frames, plot):
    import matplotlib.pyplot as plt

    cns = brain.Connectome.from_frames(
        frames[0].assign(type=[r"$\frac{$"] * 8 + ["_a$b$<i>"] * 32), frames[1]
    )
    run, settings = simulate(cns, traces=cns.ids[[0, 9]]), dict(plt.rcParams)
    ax = getattr(run.plot, plot)("class=out" if plot == "route" else None)
    assert dict(plt.rcParams) | {"backend": None} == settings | {"backend": None}
    with plt.rc_context({"svg.fonttype": "none"}):
        ax.figure.savefig(svg := io.StringIO(), format="svg")
        ax.figure.savefig(io.BytesIO(), format="pdf")
    plt.close(ax.figure)
    assert r"$\frac{$" in svg.getvalue() and "_a$b$&lt;i&gt;" in svg.getvalue()


@pytest.mark.parametrize(
    ("plot", "options", "message"),
    [
        ("raster", {"ids": 99}, "no cell with the id 99"),
        ("raster", {"trial": 3}, "trial is 3"),
        ("raster", {"by": "class"}, "No cell has a class"),
        ("raster", {"ids": {}}, "dict of one to"),
        ("raster", {"ax": "left"}, "ax is a str"),
        ("psth", {"bin_ms": 0}, "bin_ms is 0"),
        ("psth", {"start_ms": 60}, "is empty"),
        ("rates", {"stop_ms": 5}, "No cell fired from 0 to 5 ms"),
        ("traces", {"ids": 4}, "Cell 4 was not traced"),
        ("traces", {"variable": "g"}, "no trace of 'g'"),
        ("brain", {"view": "top"}, "view is 'top'"),
        ("route", {"readout": 7, "stop_ms": 5}, "No excitation reached"),
    ],
)
def test_bad_plots_are_refused(relay_run, plot, options, message):
    with pytest.raises(Error, match=message):
        getattr(relay_run.plot, plot)(**options)


def test_cells_of_one_type_are_told_apart_by_their_names_or_the_ends_of_their_ids():
    worm = brain.Connectome.from_frames({"name": ["VD01", "VD02"], "type": ["VD", "VD"], "sign": [1, 1]})
    assert labels.cells(worm.neurons) == ["VD VD01", "VD VD02"]
    ids = ["100000111111", "100000222222", "200000111111", "300000111111", "400000111111"]
    assert labels.told_apart("aabcc", ids) == ["a …111111", "a …222222", "b", f"c {ids[3]}", f"c {ids[4]}"]
