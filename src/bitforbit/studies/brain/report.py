"""The runtime study's tables and plot."""

from collections.abc import Iterator

import numpy as np

from bitforbit.core import devices
from bitforbit.report import COLOURS, Block, Picture, figure, png
from bitforbit.studies.brain.baselines.pytorch import NAMES
from bitforbit.studies.brain.checks import Measurement
from bitforbit.studies.brain.run import BrainStudy
from bitforbit.studies.brain.workloads import describe
from bitforbit.studies.harness.report import Report, megabytes, plain, report_on, table, text


def _eligible(study: BrainStudy, backend: str) -> bool | None:
    """The published rule: identical spikes on every stimulus of the regression."""
    same = [row.same_events for row in study.regression if row.backend == backend]
    complete = len(same) == len({row.stimulus for row in study.regression})
    return all(same) if same and (complete or not all(same)) else None


def _speedup(study: BrainStudy, ours: Measurement) -> float | None:
    """Over the fastest baseline on the same device."""
    times_s = [r.wall_s for r in study.durations if r.backend in NAMES and r.duration_ms == ours.duration_ms]
    comparable = ours.backend not in NAMES and study.backends[ours.backend] == study.device.name
    return min(times_s) / ours.wall_s if times_s and comparable else None


def _tables(study: BrainStudy) -> Iterator[Block]:
    names = list(study.backends)
    rows = sorted(study.durations, key=lambda row: (row.duration_ms, names.index(row.backend)))
    yield table("Regression: are the spikes the reference's?", (
        {"Backend": name, "Eligible": _eligible(study, name)} | {
            row.stimulus: "same" if row.same_events else f"from step {row.first_other_spike_step:,}"
            for row in study.regression if row.backend == name
        }
        for name in names
    ))  # fmt: skip
    yield table("Speed on the ignited load", ({
        "ms": row.duration_ms, "Backend": row.backend, "Wall s": row.wall_s, "Rounds": row.rounds,
        "Steps a second": row.steps_per_s, "x real time": row.realtime_factor,
        "x fastest baseline": _speedup(study, row), "GPU MB": megabytes(row.peak_device_bytes or None),
        "CPU cores": row.cpu_cores, "Repeatable": row.repeatable,
    } for row in rows))  # fmt: skip
    yield table("Agreement with the reference; errors of the final state in mV", ({
        "ms": row.duration_ms, "Backend": row.backend, "Spikes": row.spikes, "Same spikes": row.same_events,
        "First other: step": row.first_other_spike_step, "cell": text(row.first_other_spike_id),
        "Same state": row.same_state, "Max v error": row.max_v_error_mv, "Mean v error": row.mean_v_error_mv,
        "Max g error": row.max_g_error_mv, "Mean g error": row.mean_g_error_mv,
    } for row in rows))  # fmt: skip
    yield table("Spikes by kind of cell, and the start of each SHA-256", ({
        "ms": row.duration_ms, "Backend": row.backend, "Descending": row.descending_spikes,
        "Motor": row.motor_spikes, "Active cells": row.active_cells, "Mean Hz": row.mean_rate_hz,
        **{f"Hash of {array}": digest[:8] for array, digest in row.hashes.items()},
    } for row in rows))  # fmt: skip
    yield table("Where the state first leaves the NumPy reference's", ({
        "Backend": name, "Steps followed": first.steps_followed, "First other bit: step": first.step,
        "array": first.array or "none", "cell": text(first.cell_id), "Its value": first.got,
        "The reference's": first.expected,
    } for name, first in study.divergences.items()))  # fmt: skip
    yield table("Kernels and the compiler", ({
        "Backend": name, "Kernels a step": profile.kernels_per_step, "GPU use": profile.gpu_use,
        "Waits a step": profile.synchronisations_per_step, "Graph breaks": profile.graph_breaks,
        "Launched most": profile.unknown
        or ", ".join(f"{kernel[:40]} ({count:,})" for kernel, count in list(profile.kernels.items())[:3]),
    } for name, profile in study.profiles.items()))  # fmt: skip


def _plot(study: BrainStudy) -> Picture:
    with figure(height_in=3.2) as drawn:
        speeds, errors = drawn.subplots(1, 2)
        for number, name in enumerate(dict.fromkeys(row.backend for row in study.durations)):
            points = [(r.duration_ms, r.realtime_factor) for r in study.durations if r.backend == name]
            style = {"color": COLOURS[number % len(COLOURS)], "linestyle": "--" if name in NAMES else "-"}
            speeds.loglog(*np.array(points).T, marker=".", label=name, **style)
            if name in study.divergences and (growth := study.divergences[name].growth.get("v")):
                errors.semilogy(*np.array(growth, float).T[:2], **style)
        speeds.set(xlabel="Simulated ms", title="Times real time")
        errors.set(xlabel="Step", title="Greatest error in v, mV")
        drawn.legend(loc="outside right upper")
        return Picture(png(drawn), "Speed, and how the baselines' voltages leave the reference's.")


def report(study: BrainStudy) -> Report:
    cns, blocks = study.cns, [*_tables(study), *([_plot(study)] if study.durations else [])]
    records = {
        "connectome": describe(cns),
        "devices": {name: devices.resolve(device).description for name, device in study.backends.items()},
        "eligible": {name: _eligible(study, name) for name in study.backends},
        "regression": list(map(vars, study.regression)),
        "durations": [vars(row) | {"over_fastest_rival": _speedup(study, row)} for row in study.durations],
        "divergences": plain(study.divergences),
        "profiles": plain(study.profiles),
    }
    return report_on(study, f"{cns.name}: {cns.n_neurons:,} cells, {cns.n_edges:,} edges", blocks, records)
