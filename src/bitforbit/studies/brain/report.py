"""The runtime study's tables, its page and its saved folder."""

from pathlib import Path
from typing import Any

import numpy as np

from bitforbit.report import COLOURS, Facts, Page, Picture, Section, Table, Text, figure, png
from bitforbit.studies.brain.checks import Findings, Measurement
from bitforbit.studies.harness import report as keeping


def _text(value: object) -> str | None:
    return None if value is None else str(value)


def _ordered(found: Findings, measurements: list[Measurement]) -> list[Measurement]:
    names = list(found.devices)
    return sorted(measurements, key=lambda each: (each.duration_ms, names.index(each.backend)))


def speed(found: Findings) -> Table:
    header = [
        "ms",
        "Backend",
        "Wall s",
        "Rounds",
        "Steps a second",
        "x real time",
        "x fastest rival",
        "GPU MB",
        "CPU cores",
        "Repeatable",
    ]
    rows = [
        (
            each.duration_ms, each.backend, each.wall_s, each.rounds, each.steps_per_s, each.realtime_factor,
            found.over_fastest_rival(each), round(each.peak_device_bytes / 1e6) or None,
            each.cpu_cores, each.repeatable,
        )
        for each in _ordered(found, found.durations)
    ]  # fmt: skip
    return Table(header, rows, "Speed on the ignited load")


def agreement(found: Findings) -> Table:
    header = [
        "ms",
        "Backend",
        "Spikes",
        "Same spikes",
        "First other: step",
        "cell",
        "Same state",
        "Max v error",
        "Mean v error",
        "Max g error",
        "Mean g error",
    ]
    rows = [
        (
            each.duration_ms, each.backend, each.spikes, each.same_events, each.first_other_spike_step,
            _text(each.first_other_spike_id), each.same_state,
            each.max_v_error_mv, each.mean_v_error_mv, each.max_g_error_mv, each.mean_g_error_mv,
        )
        for each in _ordered(found, found.durations)
    ]  # fmt: skip
    return Table(header, rows, "Agreement with the reference; errors of the final state in mV")


def activity(found: Findings) -> Table:
    header = [
        "ms",
        "Backend",
        "Descending",
        "Motor",
        "Active cells",
        "Mean Hz",
        "Events",
        "Counts",
        "Final v",
        "Final g",
    ]
    rows = [
        (
            each.duration_ms, each.backend, each.descending_spikes, each.motor_spikes, each.active_cells,
            each.mean_rate_hz, *(hashed[:8] for hashed in each.hashes.values()),
        )
        for each in _ordered(found, found.durations)
    ]  # fmt: skip
    return Table(header, rows, "Spikes by kind of cell, and the start of each SHA-256")


def regression(found: Findings) -> Table:
    stimuli = list(dict.fromkeys(each.stimulus for each in found.regression))
    cells = {
        (each.backend, each.stimulus): "same"
        if each.same_events
        else f"from step {each.first_other_spike_step:,}"
        for each in found.regression
    }
    rows = [
        (name, found.eligible(name), *(cells.get((name, each)) for each in stimuli)) for name in found.devices
    ]
    return Table(["Backend", "Eligible", *stimuli], rows, "Regression: are the spikes the reference's?")


def divergence(found: Findings) -> Table:
    rows = [
        (
            name,
            each.steps_followed,
            each.step,
            each.array or "none",
            _text(each.cell_id),
            each.got,
            each.expected,
        )
        for name, each in found.divergences.items()
    ]
    header = [
        "Backend",
        "Steps followed",
        "First other bit: step",
        "array",
        "cell",
        "Its value",
        "The reference's",
    ]
    return Table(header, rows, "Where the state first leaves the NumPy reference's")


def kernels(found: Findings) -> Table:
    rows = [
        (
            name, each.kernels_per_step, each.synchronisations_per_step, each.gpu_use, each.graph_breaks,
            each.unknown or ", ".join(f"{its[:40]} ({n:,})" for its, n in list(each.kernels.items())[:3]),
        )
        for name, each in found.profiles.items()
    ]  # fmt: skip
    header = ["Backend", "Kernels a step", "Waits a step", "GPU use", "Graph breaks", "Launched most"]
    return Table(header, rows, "Kernels and the compiler")


def tables(found: Findings) -> list[Table]:
    made = (each(found) for each in (regression, speed, agreement, activity, divergence, kernels))
    return [each for each in made if each.rows]


def _picture(found: Findings) -> Picture:
    with figure(height_in=3.2) as drawn:
        speeds, errors = drawn.subplots(1, 2)
        names = [name for name in found.devices if any(each.backend == name for each in found.durations)]
        for number, name in enumerate(names):
            own = [each for each in _ordered(found, found.durations) if each.backend == name]
            style = {
                "color": COLOURS[number % len(COLOURS)],
                "linestyle": "-" if name in found.ours else "--",
            }
            speeds.loglog(
                [each.duration_ms for each in own],
                [each.realtime_factor for each in own],
                marker=".",
                label=name,
                **style,
            )
            if name in found.divergences and (rows := found.divergences[name].growth.get("v")):
                errors.semilogy(*np.array(rows, float).T[:2], **style)
        speeds.set(xlabel="Simulated ms", title="Times real time")
        errors.set(xlabel="Step", title="Greatest error in v, mV")
        if names:
            drawn.legend(loc="outside right upper")
        return Picture(
            png(drawn), "Speed, and how the rivals' voltages leave the reference's. Ours stay equal."
        )


def facts(found: Findings) -> dict[str, str]:
    about = found.connectome
    return {
        "connectome": f"{about['name']}: {about['neurons']:,} cells, {about['edges']:,} edges",
        "devices": "; ".join(
            sorted({each for each in found.devices.values() if not each.startswith("NumPy")})
        ),
        "seed": str(found.seed),
        **{f"skipped {name}": why for name, why in found.skipped.items()},
    }


def printed(found: Findings) -> list[Facts | Table]:
    return [Facts(facts(found)), *tables(found)]


def summary(found: Findings) -> dict[str, Any]:
    return found.summary()


def save(found: Findings, folder: Path, overwrite: bool) -> None:
    sections = [
        Section("Setting", [Facts(facts(found)), *map(Text, found.failures)]),
        Section("Results", [_picture(found), *tables(found)]),
    ]
    page = Page("The brain runtime study", keeping.verdict(found.ok), {}, sections)
    keeping.save("brain", page, found.summary(), found.reports, folder, overwrite)
