"""An experiment: what is done to which cells of which connectome, and what is read out."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.experiments import requests, toml_file
from bitforbit.brain.experiments.edits import Change
from bitforbit.brain.experiments.groups import errors_about
from bitforbit.brain.experiments.readouts import readout_rates
from bitforbit.brain.experiments.resolve import Setup, open_connectome, resolve
from bitforbit.brain.results.run import Run
from bitforbit.core import devices
from bitforbit.core.files import user_path
from bitforbit.core.progress import Progress, quiet

if TYPE_CHECKING:
    from bitforbit.brain.experiments.config import Config


def _validated(keys: dict[str, Any]) -> "Config":
    from bitforbit.brain.experiments import config, validation  # A plain run should not wait for pydantic.

    return validation.validated(config.Config, keys)


class Experiment:
    """Stimuli, read-outs and edits on a connectome, and perhaps a screen of candidate cells or a sweep.

    The keywords are the keys of an experiment's TOML file, with dicts for its tables. Python may also give
    arrays of ids, `Poisson`, `Current`, `Events`, `Silence`, `Light` and `Graded` objects, and a `LIF` or
    another `NeuronModel`. The connectome is loaded and edited once, when it is first needed.

    Args:
        connectome: A `Connectome`, a path, the name of a fetched one, `{"neurons": FILE, "edges": FILE}` or
            `{"synthetic": {"neurons": 20000}}`.
        **keys: `transmitters`, `model`, `duration_ms`, `trials`, `seed`, `parameters`, `groups`, `stimuli`,
            `silence`, `graded`, `light`, `readouts`, `edits`, `screen`, `sweep` and `ignition`, as the
            reference on experiment files describes them. `model` left out is the connectome's own.

    Attributes:
        config: Its keys, validated.
        path: The TOML file that it was loaded from, or None.
        text: That file's text, or None.

    Raises:
        Error: A key is unknown, or its value is of the wrong kind or out of range.

    Examples:
        >>> from bitforbit import brain
        >>> taste = brain.Experiment(
        ...     brain.synthetic(1500),
        ...     duration_ms=50,
        ...     stimuli=[{"cells": "class=gustatory", "hz": 200}],
        ...     readouts=["superclass=cb_motor"],
        ... )
        >>> taste.readouts(taste.run()).columns.tolist()
        ['readout', 'cells', 'rate_hz', 'deviation_hz', 'readout_type', 'readout_side']
    """

    def __init__(self, connectome: Any = None, **keys: Any) -> None:
        self._keys = {"connectome": connectome, **keys}
        self.config = _validated(self._keys)
        self.path: Path | None = None
        self.text: str | None = None
        self._folder = Path.cwd()
        self._original: Connectome | None = None
        self._resolved: Setup | None = None

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Experiment":
        """Read an experiment from a TOML file.

        Args:
            path: The file. Paths in it start from its own folder. If its `model` names a Python file, that
                is run when the experiment is first used.

        Returns:
            The experiment. Its connectome is not loaded yet.

        Raises:
            Error: The file cannot be read, is not TOML, or has a wrong key or value.
        """
        file = user_path(path, "Give a brain.Experiment, or the path of a TOML file.")
        keys, text = toml_file.read(file)
        with errors_about(file):
            if "self" in keys:  # It cannot be passed as a keyword, so let validation report it.
                _validated(keys)
            experiment = cls(**keys)
        experiment.path, experiment.text, experiment._folder = file, text, file.absolute().parent
        return experiment

    def changed(self, **keys: Any) -> "Experiment":
        """Make a copy with some keys changed. It shares the connectome, if that is loaded already.

        Args:
            **keys: The keys to replace. None removes one.

        Returns:
            The new experiment.

        Raises:
            Error: A key or its value is wrong.
        """
        other = Experiment(**self._keys | keys)
        other._folder = self._folder
        other._original = None if keys.keys() & {"connectome", "transmitters"} else self._original
        return other

    def setup(self, progress: Progress | None = None) -> Setup:
        """Load the connectome, look up the cells and apply the edits, unless that has been done.

        Args:
            progress: Called with what is being done, the work finished and the work in all.

        Returns:
            The experiment with its cells as ids.
        """
        if self._resolved is None:
            with errors_about(self.path):
                if self._original is None:
                    self._original = open_connectome(self.config, self._folder, progress or quiet)
                self._resolved = resolve(self.config, self._original, self._folder)
        return self._resolved

    @property
    def connectome(self) -> Connectome:
        """The connectome that is simulated, with the edits applied."""
        return self.setup().connectome

    @property
    def edits(self) -> tuple[Change, ...]:
        """How many `cells`, `edges` and `synapses` each edit changed."""
        return self.setup().changes

    def run(self, *, device: str = "auto", record: Any = "spikes", **options: Any) -> Run:
        """Simulate the experiment without its screen or sweep.

        Args:
            device: "auto", "cpu", "cuda", "cuda:N" or "reference".
            record: "spikes", "counts", or the ids whose spikes to record.
            **options: Further arguments of `simulate`, such as `traces`, `threads` or `progress`.

        Returns:
            An ordinary run.

        Raises:
            Error: The connectome, a file or some cells cannot be found, a stimulus lies outside the trial,
                or the device is missing.
        """
        devices.resolve(device)
        keys = {name: options.pop(name) for name in ("model", "parameters") if name in options}
        setup = self.setup(options.get("progress"))
        if keys:  # As keys, they are subject to the experiment's gain.
            setup = self.changed(**keys).setup()
        request, after_ms = setup.request.with_gain(setup.gain), self.config.ignition.after_ms
        return requests.simulate(setup.connectome, request, after_ms, device=device, record=record, **options)

    def readouts(self, run: Run) -> pd.DataFrame:
        """Work out the read-outs' rates in a run.

        Args:
            run: A run on this experiment's connectome. If a read-out has a window of time and the run has
                not recorded its spikes, the run is simulated again.

        Returns:
            A row for each read-out: `readout`, `cells`, `rate_hz` (the mean rate of a cell within the
            read-out's window), `deviation_hz` (its standard deviation over the trials), and `readout_type`
            and `readout_side`, which are empty unless all its cells share one.

        Raises:
            Error: A window goes past the run's end.
        """
        return readout_rates(run, self.setup().readouts)

    def __repr__(self) -> str:
        config = self.config
        name = getattr(config.connectome, "name", config.connectome)
        model = config.model or getattr(self._original or config.connectome, "model", "its own model")
        model = getattr(model, "__name__", model)
        screen = f", with a screen to {config.screen.action}" if config.screen else ""
        return f"Experiment({config.trials:,} x {config.duration_ms:g} ms of {model} on {name}{screen})"


def as_experiment(given: Experiment | str | os.PathLike[str]) -> Experiment:
    return given if isinstance(given, Experiment) else Experiment.load(given)
