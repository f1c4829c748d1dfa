"""The CPU baseline: Brian2's C++ standalone mode. It needs an older NumPy, so another interpreter runs it."""

import dataclasses
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

from bitforbit.brain import Connectome
from bitforbit.core.errors import Error
from bitforbit.studies.brain.workloads import LIVING_PARAMETERS, PARAMETERS, Load, Spikes, thresholds_by_type

REMEDY = (
    'Run `make bench`; or install "brian2==2.9.*" and "numpy<2.3" in an environment of their own, and name '
    "its interpreter with --brian2-python. It also needs a C++ compiler and make."
)

MISSING = f"Brian2 was not measured, since it is not installed here. {REMEDY}"

_SCRIPT = Path(__file__).with_name("brian2_script.py")


def _python(python: str, *arguments: str | Path) -> str:
    try:
        done = subprocess.run([python, *arguments], capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise Error(f"Cannot start {python}: {error.strerror or error}. {REMEDY}") from error
    if done.returncode:
        cause = "\n".join(done.stderr.strip().splitlines()[-8:]) or f"exit status {done.returncode}"
        raise Error(f"Brian2 failed under {python}:\n{cause}\n{REMEDY}")
    return done.stdout.strip()


def find(python: str | None) -> tuple[str, str] | None:
    """An interpreter and its Brian2's version. One that is named must work; otherwise ours is tried."""
    try:
        chosen = python or sys.executable
        return chosen, _python(chosen, "-c", "import brian2; print(brian2.__version__)")
    except Error:
        if python:
            raise
        return None


class Standalone:
    """One load. `folder` holds the script's input, Brian2's project and the results."""

    def __init__(self, python: str, cns: Connectome, load: Load, folder: Path) -> None:
        self._python, self._cns, self._load, self._folder = python, cns, load, folder
        sources = np.repeat(np.arange(cns.n_neurons, dtype=np.int32), np.diff(cns.row_starts))
        signed = (signs := cns.signs[sources]) != 0  # Brian2 is spared the edges that have no effect.
        edges = {"sources": sources, "targets": cns.targets, "weights": signs * cns.counts}
        kept: dict[str, Any] = {name: array[signed] for name, array in edges.items()}
        if load.lif:
            kept["thresholds"] = thresholds_by_type(cns)
        np.savez(folder / "wiring.npz", driven=cns.indices(load.ids), **kept)

    def run(self, steps: int, threads: int, repeats: int) -> tuple[tuple[float, ...], Spikes]:
        """The seconds of Brian2's run loop by its own clock, and its spikes. 0 threads means no OpenMP."""
        job: dict[str, Any] = {
            "cells": self._cns.n_neurons,
            "steps": steps,
            "threads": threads,
            "repeats": repeats,
        }
        if lif := self._load.lif:
            job |= LIVING_PARAMETERS | {"tau_adaptation_ms": lif.tau_adaptation_ms}
        else:
            event_steps, positions = self._load.events(steps)
            np.savez(self._folder / "events.npz", steps=event_steps, places=positions)
        (self._folder / "job.json").write_text(json.dumps(job | dataclasses.asdict(PARAMETERS)))
        _python(self._python, _SCRIPT, self._folder)
        with np.load(self._folder / "result.npz") as result:
            starts = np.searchsorted(result["steps"], np.arange(steps + 1))
            return tuple(result["walls_s"].tolist()), Spikes(starts, result["cells"])
