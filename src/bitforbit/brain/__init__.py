"""A whole-CNS spiking simulator whose spikes are the same on every device."""

from bitforbit.brain.connectome import Connectome
from bitforbit.brain.experiments.experiment import Experiment
from bitforbit.brain.experiments.igniting import Ignition, ignition
from bitforbit.brain.fetching import Fetched, fetch
from bitforbit.brain.generator import synthetic
from bitforbit.brain.loading import load
from bitforbit.brain.loop import Checkpoint, Simulation
from bitforbit.brain.parameters import Parameters
from bitforbit.brain.replaying import Replay, replay
from bitforbit.brain.request import Request
from bitforbit.brain.run import Run
from bitforbit.brain.screens.result import Screen
from bitforbit.brain.screens.screening import screen
from bitforbit.brain.simulation import prepare, simulate
from bitforbit.brain.stimuli import Events, Poisson, Silence
from bitforbit.brain.vision import VisualAudit, visual_audit

__all__ = [
    "Checkpoint",
    "Connectome",
    "Events",
    "Experiment",
    "Fetched",
    "Ignition",
    "Parameters",
    "Poisson",
    "Replay",
    "Request",
    "Run",
    "Screen",
    "Silence",
    "Simulation",
    "VisualAudit",
    "fetch",
    "ignition",
    "load",
    "prepare",
    "replay",
    "screen",
    "simulate",
    "synthetic",
    "visual_audit",
]
