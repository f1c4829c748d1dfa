"""A whole-CNS spiking simulator whose spikes are the same on every device."""

from bitforbit.brain._replay import Replay, replay
from bitforbit.brain._simulate import prepare, simulate
from bitforbit.brain.closed_loop import Checkpoint, Simulation
from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.connectome.fetch import Fetched, fetch
from bitforbit.brain.connectome.load import load
from bitforbit.brain.connectome.synthetic import synthetic
from bitforbit.brain.experiments.experiment import Experiment
from bitforbit.brain.experiments.ignition.analysis import Ignition, ignition
from bitforbit.brain.graded.cells import Graded
from bitforbit.brain.graded.eyes import Eyes
from bitforbit.brain.graded.flyvis import Flyvis
from bitforbit.brain.graded.light import Light
from bitforbit.brain.models.lif import LIF
from bitforbit.brain.models.neuron_model import NeuronModel
from bitforbit.brain.models.parameters import Parameters
from bitforbit.brain.request import Request
from bitforbit.brain.results.plots.run_plots import RunPlots
from bitforbit.brain.results.run import Run
from bitforbit.brain.screens.plots import ScreenPlots
from bitforbit.brain.screens.result import Screen
from bitforbit.brain.screens.run import screen
from bitforbit.brain.stimuli import Current, Events, Poisson, Silence
from bitforbit.brain.sweeps.plots import SweepPlots
from bitforbit.brain.sweeps.result import Sweep
from bitforbit.brain.sweeps.run import sweep
from bitforbit.brain.vision import VisualAudit, visual_audit

__all__ = [
    "LIF",
    "Checkpoint",
    "Connectome",
    "Current",
    "Events",
    "Experiment",
    "Eyes",
    "Fetched",
    "Flyvis",
    "Graded",
    "Ignition",
    "Light",
    "NeuronModel",
    "Parameters",
    "Poisson",
    "Replay",
    "Request",
    "Run",
    "RunPlots",
    "Screen",
    "ScreenPlots",
    "Silence",
    "Simulation",
    "Sweep",
    "SweepPlots",
    "VisualAudit",
    "fetch",
    "ignition",
    "load",
    "prepare",
    "replay",
    "screen",
    "simulate",
    "sweep",
    "synthetic",
    "visual_audit",
]
