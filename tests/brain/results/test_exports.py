"""Each export is read back by the library that it is for."""

import re
import sys

import numpy as np
import pytest

from bitforbit import Error, brain


@pytest.mark.slow
def test_neo_has_every_spike_by_trial_and_cell(run):
    neo = pytest.importorskip("neo")
    block = run.to_neo()
    assert isinstance(block, neo.Block)
    found = [
        (segment.index, train.annotations["id"], time)
        for segment in block.segments
        for train in segment.spiketrains
        for time in train.rescale("ms").magnitude.tolist()
    ]
    assert sorted(found) == sorted(run.spikes[["trial", "id", "time_ms"]].itertuples(index=False, name=None))
    train, epoch = block.segments[1].spiketrains[0], block.segments[1].epochs[0]
    assert (train.annotations["type"], float(train.t_stop.rescale("s"))) == ("T0", 0.04)
    assert float(train.sampling_period.rescale("ms")) == pytest.approx(0.1)
    assert (epoch.times.magnitude.tolist(), epoch.durations.magnitude.tolist()) == ([2], [28])


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
def test_nwb_is_valid_and_has_every_spike(run, relay_run, tmp_path):
    pynwb = pytest.importorskip("pynwb")
    file = relay_run.to_nwb(tmp_path / "new" / "run.nwb", "type=loner")  # It has no spike.
    with pytest.raises(Error, match="exists"):
        run.to_nwb(file)
    assert pynwb.validate(path=str(file)) == []
    assert pynwb.validate(path=str(run.to_nwb(file, run.connectome.ids, overwrite=True))) == []
    assert list(file.parent.iterdir()) == [file]
    with pynwb.NWBHDF5IO(file) as reader:
        nwb = reader.read()
        units, trials, stimuli = (t.to_dataframe() for t in (nwb.units, nwb.trials, nwb.intervals["stimuli"]))
    assert units.index.tolist() == run.connectome.ids.tolist()
    assert units["cell_type"].tolist() == run.connectome.neurons["type"].tolist()
    assert trials.values.tolist() == [[0, 0.04], [0.04, 0.08]]
    for cell, times in units["spike_times"].items():
        spikes = run.spikes[run.spikes["id"] == cell]
        assert times == pytest.approx((spikes["trial"] * 0.04 + spikes["time_ms"] / 1000).to_numpy())
    assert stimuli.query("stimulus == 'in, 33.33 Hz'")["start_time"].tolist() == pytest.approx([0.002, 0.042])


def brightness(colour):
    return np.dot(list(bytes.fromhex(colour[1:])), [0.3, 0.6, 0.1])


@pytest.mark.slow
def test_neuroglancer_parses_a_link_to_segments(run):
    neuroglancer = pytest.importorskip("neuroglancer")
    (layer,) = neuroglancer.parse_url(run.neuroglancer(top=12)).layers
    rates = run.rates().nlargest(12, "rate_hz")
    assert isinstance(layer.layer, neuroglancer.SegmentationLayer) and set(layer.segments) == set(rates["id"])
    assert layer.source[0].url == "precomputed://gs://flywire_v141_m783"
    shades = [brightness(layer.segment_colors[cell]) for cell in rates["id"]]
    assert shades == sorted(shades) and shades[0] < shades[-1]


@pytest.mark.slow
def test_neuroglancer_parses_a_link_to_somata_whose_names_stay_text(relay_run):
    neuroglancer = pytest.importorskip("neuroglancer")
    name = """a')"<b>#%20&$x"""
    cns = relay_run.connectome.annotate({"id": [3], "type": [name]})
    link = brain.simulate(cns, relay_run.request.stimuli, 60, device="reference").neuroglancer([3, 6, 7])
    assert re.fullmatch(r"https://[\w.-]+/#![\w%:,/.~-]+", link)
    (layer,) = neuroglancer.parse_url(link).layers
    relay, loner = layer.annotations
    assert (relay.point.tolist(), loner.point.tolist()) == ([30, 0, 5], [60, 0, 5])
    assert relay.description.startswith(f"{name} L: ") and loner.props[0] == "#8c8c8c" != relay.props[0]


def test_what_cannot_be_exported_is_refused(run, simulate, tmp_path, monkeypatch):
    plain = brain.Connectome.from_frames({"id": [1], "sign": [1]})
    with pytest.raises(Error, match=r"no soma positions.*source="):
        simulate(plain).neuroglancer()
    with pytest.raises(Error, match="viewer is"):
        run.neuroglancer(viewer="neuroglancer")
    with pytest.raises(Error, match="No cell fired"):
        simulate(stimuli=[]).neuroglancer()
    monkeypatch.setitem(sys.modules, "neo", None)
    with pytest.raises(Error, match=r"to_neo needs a package.*bitforbit\[neo\]"):
        run.to_neo()
