"""Resolves an experiment's keys against its connectome: cells become ids, and the edits are applied."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from bitforbit.brain._simulate import check_signs
from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.connectome.load import load
from bitforbit.brain.connectome.synthetic import synthetic
from bitforbit.brain.experiments import edits, readouts
from bitforbit.brain.experiments.edits import Change, Edit
from bitforbit.brain.experiments.groups import CellResolver, errors_about, exists, name_of
from bitforbit.brain.experiments.readouts import Readouts
from bitforbit.brain.experiments.stimulus_files import Reader
from bitforbit.brain.graded.cells import Graded
from bitforbit.brain.graded.light import Light
from bitforbit.brain.request import Request
from bitforbit.brain.stimuli import Current, Poisson, Silence, Stimulus
from bitforbit.core.errors import Error
from bitforbit.core.files import user_path
from bitforbit.core.progress import Progress

if TYPE_CHECKING:
    from bitforbit.brain.experiments.config import Config, StimulusTable


@dataclass(frozen=True, eq=False)
class Setup:
    """An experiment, ready to simulate."""

    original: Connectome
    connectome: Connectome  # with the edits
    edits: tuple[Edit, ...]
    changes: tuple[Change, ...]
    model: Any  # a name, or a `NeuronModel` or its class
    request: Request  # at a gain of 1
    gain: float
    stimulus_names: tuple[str, ...]  # one for each of the request's stimuli
    readouts: Readouts
    resolver: CellResolver

    @property
    def notes(self) -> list[str]:
        """Remarks for the user on the connectome, the files that were read, and edits that did nothing."""
        idle = [f"Edit: {change}." for change in self.changes if not (change.cells or change.edges)]
        idle += self.request._network.notes if self.request.graded else ()
        return list(dict.fromkeys([*self.original.source.notes, *self.resolver.reader.notes, *idle]))


def open_connectome(config: "Config", folder: Path, progress: Progress) -> Connectome:
    given, transmitters = config.connectome, config.transmitters
    if isinstance(given, Connectome):
        if transmitters not in (None, given.transmitters):
            raise Error(
                f'transmitters is "{transmitters}", and the connectome is loaded already, with '
                f'"{given.transmitters}". Give it to brain.load instead.'
            )
        return given
    if isinstance(given, str):
        path = folder / user_path(given)
        # A bare word that is no file may be the name of a fetched connectome.
        is_name = Path(given).name == given and not exists(path)
        return load(given if is_name else path, progress, transmitters=transmitters)
    if given.synthetic:
        return synthetic(**given.synthetic.model_dump(exclude_unset=True), progress=progress)
    neurons, edges = (folder / user_path(name) for name in (given.neurons, given.edges))
    return load(neurons, progress, edges=edges, transmitters=transmitters)


def resolve(config: "Config", original: Connectome, folder: Path) -> Setup:
    model = config.chosen_model(original.model, folder)
    trained = None
    if getattr(config.graded, "flyvis", None):
        reader = Reader(original, config.request(model).parameters)
        original, trained = config.graded.trained(CellResolver(original, {}, folder, reader))
    unstimulated = config.request(model).on(original)
    unstimulated.ignition_window(config.ignition.after_ms)
    resolver = CellResolver(original, config.groups, folder, Reader(original, unstimulated.parameters))
    resolver.trained = trained
    request, names = stimulated(unstimulated, config, resolver)
    counted = readouts.declared(config.readouts, resolver, request)
    declared = tuple(edits.declared(config.edits, resolver))
    edited, changes = edits.applied(original, declared)
    check_signs(edited)
    if request.graded:
        request._network.check_wiring(edited)
        edits.check_graded(original, declared, request._network)
    gain = config.edits.gain
    return Setup(original, edited, declared, changes, model, request, gain, names, counted, resolver)


def stimulated(request: Request, config: "Config", resolver: CellResolver) -> tuple[Request, tuple[str, ...]]:
    """The request with the experiment's stimuli and silencings, and a name for each."""
    names, stimuli, lights = list[str](), list[Stimulus](), list[Light]()
    reader = resolver.reader.timed_by(request.parameters)  # A sweep may vary dt_ms.
    if config.graded is not None:
        given = config.graded
        request = replace(request, graded=given if isinstance(given, Graded) else given.graded(resolver))
    for key, entries in ("stimuli", config.stimuli), ("light", config.light), ("silence", config.silence):
        for number, entry in enumerate(entries, 1):
            with errors_about(f"{key} #{number}"):
                name, parts = _stimuli(entry, key, resolver, reader)
                arguments: dict[str, Any] = request.arguments | {"stimuli": parts}
                _check(checked := Request.checked(**arguments), resolver.connectome)
            names += [name or f"#{number}"] * len(checked.stimuli)
            stimuli += checked.stimuli
            lights += checked.lights
    request = replace(request, stimuli=tuple(stimuli), lights=tuple(lights))
    return request.on(resolver.connectome), tuple(names)


def _check(request: Request, cns: Connectome) -> None:
    for stimulus in request.stimuli:
        cns.indices(stimulus.ids)
        if isinstance(stimulus, Poisson | Current) and stimulus.table.any():
            bins_in_trial = stimulus.table[: len(request.span(stimulus))]
            if not bins_in_trial.any():
                raise Error(f"{stimulus} gives no input within the trial. Correct its times, or duration_ms.")


def _stimuli(
    entry: Any, key: str, resolver: CellResolver, reader: Reader
) -> tuple[str, Sequence[Stimulus | Light]]:
    """The name of an entry of `stimuli`, `light` or `silence`, if it has one, and what it stands for."""
    if isinstance(entry, Stimulus | Light):
        return "", [entry]
    if key == "light":
        return "", [entry.light(resolver)]
    if key == "silence":
        return name_of(entry.cells), [Silence(resolver.ids(entry.cells, ""), entry.start_ms, entry.stop_ms)]
    return entry.name or entry.rates or entry.events or name_of(entry.cells), _inputs(entry, resolver, reader)


def _inputs(table: "StimulusTable", resolver: CellResolver, reader: Reader) -> list[Stimulus]:
    if table.rates:
        return [*reader.rates(resolver.path(table.rates))]
    if table.events:
        return [reader.events(resolver.path(table.events))]
    ids = resolver.ids(table.cells, "")
    times = table.model_dump(include={"start_ms", "stop_ms", "bin_ms", "pulse_ms", "period_ms"})
    if table.mv is not None:
        return [Current(ids, table.mv, **times)]
    if not isinstance(table.hz, str):
        return [Poisson(ids, np.asarray(table.hz), **times)]
    if not exists(path := resolver.path(table.hz)):
        raise Error(
            f"hz is {table.hz!r:.80}, which is no file. Give a number without quotes or unit, or a table of "
            "time_ms and hz."
        )
    return [reader.course(path, ids)]
