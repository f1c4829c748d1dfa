"""A saved study, read back so that it can be merged."""

import json
import sys
from pathlib import Path

import pydantic

from bitforbit import audit
from bitforbit.core import manifest
from bitforbit.core.errors import Error
from bitforbit.studies.harness.report import FORMAT, PAGE, STORED_KEYS, SUMMARY
from bitforbit.studies.softmax.results import Run, Runs


def _number(text: str) -> float:
    """Reject a number that no study writes: one that is negative, infinite or beyond 64 bits."""
    number, limit = (int(text), sys.maxsize) if text.isdigit() else (float(text), sys.float_info.max)
    if not 0 <= number <= limit:
        raise ValueError(f"a figure is {text:.40}")
    return number


def _runs(path: Path) -> list[Run]:
    fields = json.loads(path.read_bytes(), parse_int=_number, parse_float=_number, parse_constant=_number)
    config = pydantic.ConfigDict(strict=True, alias_generator=lambda name: STORED_KEYS.get(name, name))
    try:
        runs = pydantic.TypeAdapter(list[Run], config=config).validate_json(json.dumps(fields["runs"]))
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"{'.'.join(map(str, ('runs', *first['loc'])))}: {first['msg']}") from None
    for benchmark in (benchmark for run in runs for benchmark in run.benchmarks):
        times_s = [timing.samples_s for timing in benchmark.timings]
        plausible = all(samples and 1e-12 < min(samples) <= max(samples) < 1e6 for samples in times_s)
        if len(set(map(len, times_s))) != 1 or not plausible or not benchmark.workload.rows:
            raise ValueError(f"the benchmark of {benchmark.workload} lacks a time in a round, or has no rows")
    return runs


def load(path: str | Path) -> Runs:
    """Read the folder of a softmax study, given it or one of its files."""
    folder = FORMAT.at(path)
    if folder.is_file() and folder.name in (SUMMARY, PAGE, manifest.NAME):
        folder = folder.parent
    stored = FORMAT.read(folder)
    if (name := stored.body.get("study")) != "softmax":
        raise Error(f"{folder} holds the study of {name!r:.40}. Name a folder of `bitforbit study softmax`.")
    manifest.verify(folder, stored, dict.fromkeys([SUMMARY, *stored.files]))
    try:
        runs = _runs(folder / SUMMARY)
    except manifest.MALFORMED as error:
        raise manifest.damaged(folder, f"{SUMMARY} holds no valid runs ({error})") from None
    audited = {run.id: name for run in runs if (name := f"audits/{run.id}.json") in stored.files}
    return Runs(runs, {run_id: audit.load(folder / name) for run_id, name in audited.items()})


def merged(*studies: Runs) -> Runs:
    """Merge studies. Of a run that several of them hold, the most complete copy is kept."""
    copies = [run for study in studies for run in study.runs]
    fullest = {run.id: run for run in sorted(copies, key=lambda run: len(run.checks) + len(run.benchmarks))}
    audits = {run_id: report for study in studies for run_id, report in study.audits.items()}
    return Runs(sorted(fullest.values(), key=lambda run: (run.started, run.id)), audits)
