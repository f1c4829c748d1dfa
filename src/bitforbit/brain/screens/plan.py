"""From an experiment to the design of its screen. A screen that cannot be run is rejected here."""

import copy
from typing import TYPE_CHECKING, Any

import numpy as np

from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.experiments.experiment import Experiment
from bitforbit.brain.experiments.groups import NO_CELLS, Groups, errors_about, name_of
from bitforbit.brain.experiments.requests import Simulator
from bitforbit.brain.experiments.resolve import Setup
from bitforbit.brain.request import Request
from bitforbit.brain.screens.conditions import check_sizes, mute_cells
from bitforbit.brain.screens.design import Design
from bitforbit.brain.stimuli import Current, Poisson, Silence
from bitforbit.core.errors import Error

if TYPE_CHECKING:
    from bitforbit.brain.experiments.config import ScreenTable

MAX_CONDITIONS = 10**8
MAX_LEVELS = 100_000
MAX_EFFECTS = 20 * 10**6  # They are ranked together, and take 180 bytes each.
MAX_COUNTS = 1 << 20


def screen_table(experiment: Experiment) -> "ScreenTable":
    """The keys of the experiment's screen, checked as far as they can be without the connectome."""
    config = experiment.config
    with errors_about(experiment.path):
        if config.screen is None:
            raise Error("The experiment has no screen. Add a table [screen] with an action and candidates.")
        if not config.readouts:
            raise Error('A screen needs read-outs. Add some, as in readouts = ["type=DNa02"].')
        _check_size(config.screen, config.trials, len(config.readouts), 1)
    return config.screen


def design_of(experiment: Experiment, simulator: Simulator) -> Design:
    table, setup, ignition = screen_table(experiment), experiment.setup(), experiment.config.ignition
    cns, request = setup.connectome, setup.request
    with errors_about(experiment.path):
        _check_action(setup, table)
        varied, candidates = _varied(setup, table), _candidates(setup, table)
        _check_size(table, request.trials, len(setup.readouts), 1 if table.most_active else len(candidates))
        spikes = np.zeros(cns.n_neurons, np.int64)
        needs_spikes = table.most_active or (table.action == "activate" and table.mv is None)
        if needs_spikes and request._are_graded(candidates.ids).any():
            raise Error(
                "Some candidates are graded, so they have no spikes to rank by or to add. Exclude them; or "
                "remove most_active, and activate with mv."
            )
        if table.most_active or table.matched:
            spikes = simulator.spikes_by_cell(request.with_gain(setup.gain))
        if _ranks_cells(table):
            order = np.argsort(-spikes[cns.indices(candidates.ids)], kind="stable")[: table.most_active]
            candidates = Groups.of(setup.resolver.split(candidates.ids[order], table.by, "screen.by"))
        if table.most_active:
            candidates = _most_active(candidates, candidates.sums(cns, spikes), table.most_active)
            _check_size(table, request.trials, len(setup.readouts), len(candidates))
    fired = np.flatnonzero(spikes) if table.matched else NO_CELLS
    return Design(
        request=request,
        readouts=setup.readouts,
        candidates=candidates,
        labels=_labels(cns, candidates),
        sides=candidates.shared(cns, "side"),
        mute_cells=candidates.sums(cns, mute_cells(cns, cns.signs, request)),
        action=table.action,
        start_ms=float(table.start_ms),
        stop_ms=table.stop_ms,
        pulse_ms=table.pulse_ms,
        period_ms=table.period_ms,
        mv=table.mv,
        gains=tuple(table.gains or [setup.gain]),
        rates_hz=tuple(table.rates_hz),
        varied=varied,
        latencies=table.latencies,
        matched=table.matched,
        shuffles=table.shuffles,
        ignition=ignition.test,
        after_ms=ignition.after_ms,
        activity=np.stack([cns.ids[fired], spikes[fired]]),
    )


def _check_action(setup: Setup, table: "ScreenTable") -> None:
    request = setup.request
    with errors_about("screen"):
        span = request.span(Silence(NO_CELLS, table.start_ms, table.stop_ms))
    if not span:
        raise Error("screen's start_ms and stop_ms cover no step of a trial. Correct them, or duration_ms.")
    if (fastest := max(table.rates_hz, default=0)) > (limit := 1000 / request.parameters.dt_ms):
        raise Error(f"screen.rates_hz has {fastest:g}, more than one event a step. Give at most {limit:g}.")
    if table.action == "activate":
        times = table.model_dump(include={"start_ms", "stop_ms", "pulse_ms", "period_ms"})
        stimulus = Poisson(NO_CELLS, 0, **times) if table.mv is None else Current(NO_CELLS, table.mv, **times)
        arguments: dict[str, Any] = request.arguments | {"stimuli": stimulus}
        with errors_about("screen"):
            Request.checked(**arguments)
        return
    if request.definition or request.graded or request.parameters.rest_mv > request.parameters.threshold_mv:
        return  # Cells may then fire without the experiment's stimuli.
    # Cells at 0 Hz count too, since `rates_hz` may replace that rate.
    inputs = [stimulus.ids for stimulus in request.stimuli if not isinstance(stimulus, Silence)]
    if not inputs:
        raise Error("No cell is stimulated, so silencing can change nothing. Add [[stimuli]].")
    if not setup.connectome.signs[setup.connectome.indices(np.concatenate(inputs))].any():
        raise Error("Every stimulated cell is mute, so silencing changes nothing. Give a sign in [edits].")
    if span.stop <= request._stimulus_start:
        raise Error("Silencing ends before any stimulus starts, so it changes nothing. Raise screen.stop_ms.")


def _varied(setup: Setup, table: "ScreenTable") -> tuple[int, ...]:
    """The indices of the stimuli whose rate a silencing screen's `rates_hz` replace."""
    if table.action == "activate" or not table.rates_hz:
        return ()
    steady = {
        index: setup.stimulus_names[index]
        for index, stimulus in enumerate(setup.request.stimuli)
        if isinstance(stimulus, Poisson) and stimulus.hz.ndim == 0
    }
    if not steady:
        raise Error("screen.rates_hz sets the rate of a stimulus, and none has a single hz. Add one.")
    names = list(dict.fromkeys(steady.values()))
    if (name := table.stimulus or (None if names[1:] else names[0])) not in names:
        cause = "There are several stimuli" if name is None else f"No stimulus is named {name!r}"
        raise Error(f"{cause}. Say whose rate rates_hz sets, with screen.stimulus: {', '.join(names[:10])}.")
    return tuple(index for index in steady if steady[index] == name)


def _candidates(setup: Setup, table: "ScreenTable") -> Groups:
    resolver = copy.copy(setup.resolver)  # Planning again must not count the same cells towards its limit.
    where, by_entry = "screen.candidates", table.by == ["entry"]
    excluded = resolver.ids(table.exclude, "screen.exclude") if table.exclude else NO_CELLS
    entries = table.candidates or [[setup.connectome.ids]]
    if not by_entry:
        entries = [[part for entry in entries for part in entry]]
    named = [(name_of(entry), resolver.ids(entry, where)) for entry in entries]
    if excluded.size:
        named = [(name, rest) for name, ids in named if (rest := np.setdiff1d(ids, excluded)).size]
    if not named:
        raise Error(f"{where} leaves no cell. Name some, or exclude fewer.")
    is_whole = by_entry or _ranks_cells(table)
    return Groups.of(named if is_whole else resolver.split(named[0][1], table.by, "screen.by"), where)


def _ranks_cells(table: "ScreenTable") -> bool:
    """Such candidates are split only once they are ranked. Naming a whole brain's cells would take long."""
    return bool(table.most_active) and table.by == ["id"]


def _most_active(candidates: Groups, spikes: np.ndarray, count: int) -> Groups:
    order = np.argsort(-spikes, kind="stable")[: min(count, int(np.count_nonzero(spikes)))]
    if not order.size:
        raise Error("No candidate fires in the plain experiment. Remove most_active, or change the stimuli.")
    return Groups.of((candidates.names[index], candidates[index]) for index in order)


def _labels(cns: Connectome, candidates: Groups) -> tuple[str, ...]:
    types = candidates.shared(cns, "type")
    return tuple(
        "" if "type=" in name else label for name, label in zip(candidates.names, types, strict=True)
    )


def _check_size(table: "ScreenTable", trials: int, readouts: int, candidates: int) -> None:
    """Called as soon as there are lower bounds on the sizes, and again as they become known."""
    levels = max(len(table.gains), 1) * max(len(table.rates_hz), 1)
    conditions = levels * ((1 + candidates) * (1 + table.shuffles) + candidates * table.matched)
    sizes = {
        "levels (gains x rates)": (levels, MAX_LEVELS),
        "conditions": (conditions, MAX_CONDITIONS),
        "effects (candidates x levels x read-outs)": (candidates * levels * readouts, MAX_EFFECTS),
        "counts a condition (trials x read-outs)": (trials * readouts, MAX_COUNTS),
    }
    check_sizes("screen", sizes)
