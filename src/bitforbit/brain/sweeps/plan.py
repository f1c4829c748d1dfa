"""From an experiment to the design of its sweep. Every point is checked here, before any is simulated."""

import copy
import json
import math
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import numpy as np

from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.engine.plan import plan_of
from bitforbit.brain.experiments import edits, readouts
from bitforbit.brain.experiments.experiment import Experiment
from bitforbit.brain.experiments.groups import NO_CELLS, CellResolver, errors_about
from bitforbit.brain.experiments.resolve import stimulated
from bitforbit.brain.models.choice import NAMES
from bitforbit.brain.models.definition import Definition
from bitforbit.brain.request import Request
from bitforbit.brain.results import format
from bitforbit.brain.screens.conditions import check_sizes, has_fixed_input, mute_cells
from bitforbit.brain.screens.design_file import with_contents
from bitforbit.brain.screens.folders import fingerprint
from bitforbit.brain.screens.provenance import Provenance
from bitforbit.brain.stimuli import Silence, driven_ids
from bitforbit.brain.sweeps.design import Design, Point, describe
from bitforbit.core import pool
from bitforbit.core.errors import Error
from bitforbit.core.progress import Progress

if TYPE_CHECKING:
    from bitforbit.brain.experiments.config import Config

MAX_POINTS = 10_000
MAX_ROWS = 1 << 20
MAX_COUNTS = 1 << 25  # A sweep's records are read whole.
MAX_DESIGN_BYTES = 1 << 30


def checked_axes(experiment: Experiment, given: Any) -> dict[str, list[Any]]:
    """The values of each key, checked as far as they can be without the connectome."""
    from bitforbit.brain.experiments import config, validation

    axes = experiment.config.sweep if given is None else validation.validated(config.Axes, given, "sweep")
    with errors_about(experiment.path):
        if axes is None:
            raise Error('The experiment has no sweep. Add a table [sweep], as in "stimuli.1.hz" = [10, 100].')
        if not experiment.config.readouts:
            raise Error('A sweep needs read-outs. Add some, as in readouts = ["type=DNa02"].')
        _check_size(axes, experiment.config.trials, len(experiment.config.readouts))
    return axes


def design_of(
    experiment: Experiment, given: dict[str, list[Any]], progress: Progress
) -> tuple[Design, Provenance]:
    """The provenance is that of the wiring before any edit, which is what workers get."""
    from bitforbit.brain.sweeps.axes import Grid  # It imports pydantic.

    setup, planner = experiment.setup(progress), _Planner(experiment)
    with errors_about(experiment.path):
        _check_size(given, setup.request.trials, len(setup.readouts))
        grid = Grid(experiment.config, setup.request, given)
        axes = {axis.key: axis.labels for axis in grid.axes}
        indices = np.array(list(np.ndindex(*map(len, axes.values()))))
        rewiring = [axis.section == "edits" and axis.key != "edits.gain" for axis in grid.axes]
        remodelling = [axis.section in ("model", "parameters") for axis in grid.axes]
        wirings, models = ([row[varied].tolist() for row in indices] for varied in (rewiring, remodelling))
        points: dict[int, Point] = {}
        for number in sorted(range(len(indices)), key=lambda number: (wirings[number], models[number])):
            progress("Checking the points", len(points), len(indices))
            with errors_about(f"At {describe(axes, number):.300}"):
                points[number] = planner.point(grid.config(indices[number]), wirings[number], models[number])
    ignition = experiment.config.ignition
    design = Design(
        axes, tuple(points[number] for number in sorted(points)), tuple(planner.wirings), planner.arrays,
        setup.readouts, ignition.test, ignition.after_ms, planner.traced,
    )  # fmt: skip
    notes = *setup.original.source.notes, *setup.resolver.reader.notes, *_idle_axes(design)
    return design, Provenance.unedited(experiment, notes)


class _Planner:
    """Resolves one point after another. It keeps the last wiring and model, which neighbours share."""

    def __init__(self, experiment: Experiment) -> None:
        self._experiment, self._setup = experiment, experiment.setup()
        self.wirings: list[list[dict[str, Any]]] = []
        self.arrays: dict[str, np.ndarray] = {}
        self.traced: dict[str, Definition] = {}
        self._bytes = 0
        self._wiring: tuple[list[int], np.ndarray] | None = None  # its values of the axes, and its signs
        self._edits: list[edits.Edit] = []
        self._model: tuple[list[int], Request] | None = None

    def point(self, config: "Config", wiring: list[int], model: list[int]) -> Point:
        cns, resolver = self._setup.original, copy.copy(self._setup.resolver)  # Each counts its own cells.
        if self._wiring is None or self._wiring[0] != wiring:
            self._edits = declared = list(edits.declared(config.edits, resolver))
            signs, changes = edits.tried(cns, declared)
            self._wiring = wiring, signs
            self.wirings.append([self._encoded(*pair) for pair in zip(declared, changes, strict=True)])
        if self._model is None or self._model[0] != model:
            self._model = model, self._unstimulated(config)
        request = stimulated(self._model[1], config, resolver)[0].with_gain(config.edits.gain)
        if request.graded:
            edits.check_graded(cns, self._edits, request._network)
            self._check_readouts(resolver, request)
        with pool.default_float_mode():
            plan_of(cns, request)  # for the checks that it makes
        arrays: dict[str, Any] = {}
        encoded = with_contents(format.encoded(request, arrays), arrays, self._kept)
        self._count(len(json.dumps(encoded)))
        note = "; ".join(_mute_notes(cns, self._wiring[1], request))
        return Point(encoded, len(self.wirings) - 1, has_fixed_input(request), note)

    def _check_readouts(self, resolver: CellResolver, request: Request) -> None:
        """Read-outs leave graded cells out, and all points share them."""
        own = readouts.declared(self._experiment.config.readouts, resolver, request)
        if not np.array_equal(own.ids, self._setup.readouts.ids):
            raise Error("Some cells of a read-out are graded at only some points. Leave them out of it.")

    def _unstimulated(self, config: "Config") -> Request:
        experiment, setup = self._experiment, self._setup
        is_own = config.model is experiment.config.model  # Its file need not be run again.
        model = setup.model if is_own else config.chosen_model(setup.original.model, experiment._folder)
        request = config.request(model).on(setup.original)
        request.ignition_window(experiment.config.ignition.after_ms)
        setup.readouts.steps(request)
        if request.definition and request.model not in NAMES:
            self.traced.setdefault(request.definition.digest, request.definition)
        return request

    def _encoded(self, edit: edits.Edit, change: edits.Change) -> dict[str, Any]:
        pre, post = (None if ids is None else self._kept(ids) for ids in (edit.pre, edit.post))
        return {"kind": edit.kind, "value": edit.value, "pre": pre, "post": post, **asdict(change)}

    def _kept(self, array: np.ndarray) -> str:
        if (name := fingerprint(array)) not in self.arrays:
            self._count(array.nbytes)
            self.arrays[name] = array
        return name

    def _count(self, size: int) -> None:
        self._bytes += size
        if self._bytes > MAX_DESIGN_BYTES:
            raise Error(
                f"The points' stimuli, edits and values take over {MAX_DESIGN_BYTES >> 30} GB. Split it up."
            )


def _mute_notes(cns: Connectome, signs: np.ndarray, request: Request) -> Iterator[str]:
    silenced = [stimulus.ids for stimulus in request.stimuli if isinstance(stimulus, Silence)]
    groups = {
        "stimulated": driven_ids(request.stimuli),
        "silenced": np.unique(np.concatenate([NO_CELLS, *silenced])),
    }
    is_mute = mute_cells(cns, signs, request)
    for how, ids in groups.items():
        if mute := np.count_nonzero(is_mute[cns.indices(ids)]):
            yield f"{mute:,} of {ids.size:,} {how} cells mute"


def _idle_axes(design: Design) -> Iterator[str]:
    effective = [[edit for edit in wiring if edit["cells"] or edit["edges"]] for wiring in design.wirings]
    contents = [fingerprint([point.request, effective[point.wiring]]) for point in design.points]
    grid = np.array(contents).reshape(design.shape)
    for axis, key in enumerate(design.axes):
        if design.shape[axis] > 1 and (grid == grid.take([0], axis)).all():
            yield f"The values of {key} all give the same simulation."


def _check_size(axes: dict[str, list[Any]], trials: int, readouts: int) -> None:
    points = math.prod(map(len, axes.values()))
    sizes = {
        "keys": (len(axes), 32),
        "points": (points, MAX_POINTS),
        "rows (points x read-outs)": (points * readouts, MAX_ROWS),
        "counts (points x trials x read-outs)": (points * trials * readouts, MAX_COUNTS),
    }
    check_sizes("sweep", sizes)
