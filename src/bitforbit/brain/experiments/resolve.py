"""Resolves an experiment's keys against its connectome: cells become ids, and the edits are applied."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bitforbit.brain._simulate import check_signs
from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.connectome.load import load
from bitforbit.brain.connectome.synthetic import synthetic
from bitforbit.brain.experiments import edits
from bitforbit.brain.experiments.edits import Change, Edit
from bitforbit.brain.experiments.groups import CellResolver, Groups, NamedCells, errors_about, exists, name_of
from bitforbit.brain.experiments.stimulus_files import Reader
from bitforbit.brain.request import Request
from bitforbit.brain.stimuli import Poisson, Silence, Stimulus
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
    request: Request  # at a gain of 1
    gain: float
    stimulus_names: tuple[str, ...]  # one for each of the request's stimuli
    readouts: Groups
    resolver: CellResolver

    @property
    def notes(self) -> list[str]:
        """Remarks for the user on the connectome, the files that were read, and edits that did nothing."""
        idle = [f"Edit: {change}." for change in self.changes if not (change.cells or change.edges)]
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
    reader = Reader(original, config.request((), original.model).parameters)
    resolver = CellResolver(original, config.groups, folder, reader)
    names, stimuli = list[str](), list[Stimulus]()
    for key, entries in ("stimuli", config.stimuli), ("silence", config.silence):
        for number, entry in enumerate(entries, 1):
            with errors_about(f"{key} #{number}"):
                name, parts = _stimuli(entry, key, resolver)
                _check(config.request(parts, original.model), original)
            names += [name or f"#{number}"] * len(parts)
            stimuli += parts
    readouts = Groups.of(_readouts(config, resolver), "readouts")
    declared = tuple(edits.declared(config.edits, resolver))
    edited, changes = edits.applied(original, declared)
    check_signs(edited)
    request, gain = config.request(stimuli, original.model), config.edits.gain
    return Setup(original, edited, declared, changes, request, gain, tuple(names), readouts, resolver)


def _check(request: Request, cns: Connectome) -> None:
    for stimulus in request.stimuli:
        cns.indices(stimulus.ids)
        if isinstance(stimulus, Poisson) and stimulus.hz.any():
            bins_in_trial = stimulus.table[: len(request.span(stimulus))]
            if not bins_in_trial.any():
                raise Error(f"{stimulus} gives no input within the trial. Correct its times, or duration_ms.")


def _readouts(config: "Config", resolver: CellResolver) -> Iterator[NamedCells]:
    for number, readout in enumerate(config.readouts, 1):
        ids = resolver.ids(readout.cells, where := f"readouts #{number}")
        if readout.by is None:
            yield readout.name or name_of(readout.cells), ids
        else:
            yield from resolver.split(ids, readout.by, where)


def _stimuli(entry: Any, key: str, resolver: CellResolver) -> tuple[str, list[Stimulus]]:
    """The name of an entry of `stimuli` or `silence`, if it has one, and the stimuli that it stands for."""
    if isinstance(entry, Stimulus):
        return "", [entry]
    if key == "silence":
        return name_of(entry.cells), [Silence(resolver.ids(entry.cells, ""), entry.start_ms, entry.stop_ms)]
    return entry.name or entry.rates or entry.events or name_of(entry.cells), _inputs(entry, resolver)


def _inputs(table: "StimulusTable", resolver: CellResolver) -> list[Stimulus]:
    if table.rates:
        return [*resolver.reader.rates(resolver.path(table.rates))]
    if table.hz is None:
        return [resolver.reader.events(resolver.path(table.events or ""))]
    ids = resolver.ids(table.cells, "")
    if not isinstance(table.hz, str):
        return [Poisson(ids, table.hz, table.start_ms, table.stop_ms, table.bin_ms)]
    if not exists(path := resolver.path(table.hz)):
        raise Error(
            f"hz is {table.hz!r:.80}, which is no file. Give a number without quotes or unit, or a table of "
            "time_ms and hz."
        )
    return [resolver.reader.course(path, ids)]
