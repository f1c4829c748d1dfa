"""Run a list of workloads on one connectome, and report the rows."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from bitforbit import brain
from bitforbit.core import versions
from bitforbit.core.devices import Device
from bitforbit.report import Block, Facts, Text
from bitforbit.studies.brain.baselines import brian2_standalone
from bitforbit.studies.brain.bench.results import Bench, Row
from bitforbit.studies.brain.workloads import describe
from bitforbit.studies.harness.report import megabytes, plain, table
from bitforbit.studies.harness.timing import timed

Workload = Callable[[Bench, brain.Connectome, Device], Iterable[Row]]


def measure(bench: Bench, path: Path | None, workloads: Iterable[Workload]) -> None:
    """Add the workloads' rows on each device. Without a path, the full-size synthetic brain is generated."""
    wanted = bench.baselines and any(device.kind == "cpu" for device in bench.devices)
    brian2 = brian2_standalone.find(bench.brian2_python) if wanted else None
    bench.brian2_python = brian2[0] if brian2 else None
    if brian2:
        bench.facts["versions"] = versions.installed() | {"brian2": brian2[1]}
    elif wanted:
        bench.notes.append(brian2_standalone.MISSING)

    progress = bench.progress
    cns, loading_s = timed(lambda: brain.load(path, progress) if path else brain.synthetic(progress=progress))
    progress("Preparing the connectome", 0, 0)  # The first device's time includes packing the edges.
    preparing_s = {device.name: timed(brain.prepare, cns, device.name)[1] for device in bench.devices}
    connectome = describe(cns) | {"generated": path is None}
    bench.facts.update(connectome=connectome, loading_s=loading_s, preparing_s=preparing_s)
    for workload in workloads:
        for device in bench.devices:
            bench.rows += workload(bench, cns, device)


def summary(bench: Bench) -> dict[str, Any]:
    """Everything that was measured, for JSON."""
    differences, timings = list(bench.differences()), []
    for row in bench.rows:
        fields = plain(row, implementation="simulator", samples_s="walls_s", workload="workload")
        timings.append(fields | fields.pop("details") | {"over_rival": bench.speedup(row)})
    return {
        "passed": not differences, "differences": differences, "seed": bench.seed, "threads": bench.threads,
        "devices": {device.name: device.description for device in bench.devices},
        "versions": versions.installed(), **bench.facts, "notes": bench.notes, "timings": timings,
    }  # fmt: skip


def _columns(bench: Bench, row: Row) -> dict[str, object]:
    columns: dict[str, object] = {
        "load": row.load, "ms": row.duration_ms, "cells": row.neurons, "model": row.model,
        "device": row.device, "simulator": row.implementation, "OpenMP": row.settings.get("openmp_threads"),
        "trials": row.trials if row.trials > 1 else None, "runs": len(row.samples_s), "median s": row.wall_s,
        "min s": min(row.samples_s), "max s": max(row.samples_s), "x real time": row.realtime_factor,
        "x baseline": bench.speedup(row), "spikes": row.spikes, "digest": row.digest and row.digest[:16],
    }  # fmt: skip
    for name, value in row.details.items():
        header = name.replace("_bytes", " MB").replace("_", " ")
        columns[header] = megabytes(value or None) if name.endswith("_bytes") else value
    return columns


def blocks(bench: Bench) -> Iterator[Block]:
    """The setting, a table for each workload, and any notes and differences."""
    facts = {"connectome": "synthetic", **{device.name: device.description for device in bench.devices}}
    if cns := bench.facts.get("connectome"):
        facts["connectome"] = f"{cns['name']}: {cns['neurons']:,} cells, {cns['edges']:,} edges"
        facts["generated in" if cns["generated"] else "loaded in"] = f"{bench.facts['loading_s']:.3f} s"
        for device, seconds in bench.facts["preparing_s"].items():
            facts[device] += f"; prepared in {seconds:.3f} s"
    yield Facts({**facts, "CPU threads": bench.threads, "seed": f"{bench.seed}, in every call"})
    for workload in dict.fromkeys(row.workload for row in bench.rows):
        rows = [row for row in bench.rows if row.workload == workload]
        cases = [row.case for row in rows]
        rows.sort(key=lambda row: cases.index(row.case))
        yield table(workload, (_columns(bench, row) for row in rows))
    yield from map(Text, [*bench.notes, *(f"DIFFERENT. {sentence}" for sentence in bench.differences())])
