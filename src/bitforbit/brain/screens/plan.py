"""From an experiment to the design of its screen. Whatever can be refused is refused here."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.experiments.experiment import Experiment, Setup
from bitforbit.brain.experiments.groups import Groups, distinct, name_of, within
from bitforbit.brain.experiments.requests import NOBODY, Simulator
from bitforbit.brain.screens.design import Design
from bitforbit.brain.stimuli import Poisson, Silence
from bitforbit.core.errors import Error

MAX_CONDITIONS = 10**8
MAX_EFFECTS = 5 * 10**6  # candidates x levels x read-outs: the rows that are ranked together
MAX_COUNTS = 1 << 20  # trials x read-outs, of one condition


def check(experiment: Experiment) -> None:
    """What can be said before the connectome is loaded."""
    with within(experiment.path):
        if "screen" not in experiment.keys:
            raise Error("The experiment has no screen. Add a table [screen] with an action and candidates.")
        if not experiment.keys.get("readouts"):
            raise Error('A screen needs read-outs. Add some, as in readouts = ["type=DNa02"].')


def design_of(experiment: Experiment, simulator: Simulator) -> Design:
    setup, given, ignition = (
        experiment.setup(),
        experiment.keys["screen"],
        experiment.keys.get("ignition", {}),
    )
    with within(experiment.path):
        _check_action(setup, given)
        varied, pairs = _varied(setup, given), _candidates(setup, given)
        activity = np.zeros((2, 0), np.int64)
        if "most_active" in given or given.get("matched"):
            totals = simulator.run(setup.plain).counts.groupby("id")["spikes"].sum()
            activity = np.stack([totals.index.to_numpy(np.int64), totals.to_numpy(np.int64)])
        candidates = distinct(pairs, "screen.candidates")
        if "most_active" in given:
            candidates = _most_active(setup.connectome, candidates, activity, given["most_active"])
        design = Design(
            request=setup.request,
            readouts=setup.readouts,
            candidates=candidates,
            labels=_labels(setup.connectome, candidates),
            action=given["action"],
            start_ms=given.get("start_ms", 0.0),
            stop_ms=given.get("stop_ms"),
            gains=given.get("gains", (setup.gain,)),
            rates_hz=given.get("rates_hz", ()),
            varied=varied,
            latencies=given.get("latencies", False),
            matched=given.get("matched", 0),
            shuffles=given.get("shuffles", 0),
            ignition=ignition.get("test", "suspects"),
            after_ms=ignition.get("after_ms"),
            activity=activity if given.get("matched") else activity[:, :0],
        )
        _check_size(design)
    return design


def _check_action(setup: Setup, given: Mapping[str, Any]) -> None:
    request = setup.request
    with within("screen"):
        span = request.span(Silence(NOBODY, given.get("start_ms", 0), given.get("stop_ms")))
    if not span:
        raise Error("screen's start_ms and stop_ms cover no step of a trial. Correct them, or duration_ms.")
    if (fastest := max(given.get("rates_hz", [0]))) > (most := 1000 / request.parameters.dt_ms):
        raise Error(f"screen.rates_hz has {fastest:g}, more than one event a step. Give at most {most:g}.")
    if given["action"] == "silence" and all(isinstance(each, Silence) for each in request.stimuli):
        raise Error("No cell is stimulated, so silencing can change nothing. Add [[stimuli]].")


def _varied(setup: Setup, given: Mapping[str, Any]) -> tuple[int, ...]:
    if given["action"] == "activate" or "rates_hz" not in given:
        return ()
    steady = {
        place: setup.stimulus_names[place]
        for place, each in enumerate(setup.request.stimuli)
        if isinstance(each, Poisson) and each.hz.ndim == 0
    }
    if not steady:
        raise Error("screen.rates_hz sets the rate of a stimulus, and none has a single hz. Add one.")
    names = list(dict.fromkeys(steady.values()))
    if (name := given.get("stimulus", None if names[1:] else names[0])) not in names:
        cause = "There are several stimuli" if name is None else f"No stimulus is named {name!r}"
        raise Error(f"{cause}. Say whose rate rates_hz sets, with screen.stimulus: {', '.join(names[:10])}.")
    return tuple(place for place in steady if steady[place] == name)


def _candidates(setup: Setup, given: Mapping[str, Any]) -> list[tuple[str, np.ndarray]]:
    namer, by, where = setup.namer, given.get("by", ["id"]), "screen.candidates"
    excluded = namer.ids(given["exclude"], "screen.exclude") if "exclude" in given else NOBODY
    entries = given.get("candidates", [[setup.connectome.ids]])
    if by != ["entry"]:
        entries = [[part for each in entries for part in each]]
    named = [(name_of(each), namer.ids(each, where)) for each in entries if each]
    if excluded.size:
        named = [(name, left) for name, ids in named if (left := np.setdiff1d(ids, excluded)).size]
    if not named:
        raise Error(f"{where} leaves no cell. Name some, or exclude fewer.")
    return named if by == ["entry"] else namer.split(named[0][1], by, "screen.by")


def _most_active(cns: Connectome, candidates: Groups, activity: np.ndarray, most: int) -> Groups:
    spikes = np.zeros(cns.n_neurons, np.int64)
    spikes[cns.indices(activity[0])] = activity[1]
    totals = np.add.reduceat(spikes[cns.indices(candidates.ids)], candidates.starts[:-1])
    order = np.argsort(-totals, kind="stable")[: min(most, int(np.count_nonzero(totals)))]
    if not order.size:
        raise Error("No candidate fires in the plain experiment. Remove most_active, or change the stimuli.")
    return Groups.of([(candidates.names[place], candidates[place]) for place in order])


def _labels(cns: Connectome, candidates: Groups) -> tuple[str, ...]:
    types = cns._annotations["type"].take(cns.indices(candidates.ids)).to_pylist()
    labels = []
    for place, name in enumerate(candidates.names):
        own = set(types[candidates.starts[place] : candidates.starts[place + 1]])
        labels.append("" if len(own) > 1 or "type=" in name else own.pop() or "")
    return tuple(labels)


def _check_size(design: Design) -> None:
    readouts, levels = len(design.readouts), len(design.gains) * max(len(design.rates_hz), 1)
    sizes = {
        "conditions": (design.count, MAX_CONDITIONS),
        "effects (candidates x levels x read-outs)": (
            len(design.candidates) * levels * readouts,
            MAX_EFFECTS,
        ),
        "counts a condition (trials x read-outs)": (design.request.trials * readouts, MAX_COUNTS),
    }
    for name, (size, most) in sizes.items():
        if size > most:
            raise Error(f"The screen has {size:,} {name}, and the limit is {most:,}. Split it up.")
