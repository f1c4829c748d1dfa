"""A report as one HTML page."""

from collections.abc import Mapping

from bitforbit.audit.results import plots
from bitforbit.audit.results.report import Report, Result, Verdict
from bitforbit.report import Block, Facts, Page, Section, Table, Text

_MAX_KERNELS = 12


def _verdicts(verdicts: Mapping[str, Verdict]) -> list[Block]:
    """Tabulate verdicts, failures first. Checks that were not run share a row for each reason."""
    order = "fail", "inconclusive", "pass"
    rows = [
        (check, status.upper() if status == "fail" else status, verdict.summary)
        for status in order
        for check, verdict in verdicts.items()
        if verdict.status == status
    ]
    skipped: dict[str, list[str]] = {}
    for check, verdict in verdicts.items():
        if verdict.status == "not run":
            skipped.setdefault(verdict.summary, []).append(check)
    rows += [(", ".join(checks), "not run", reason) for reason, checks in skipped.items()]
    logs = {check: verdict.evidence.get("detail") for check, verdict in verdicts.items()}
    details = [Facts({f"{check}, in full": log}) for check, log in logs.items() if log]
    if "runs" in verdicts and (printed := verdicts["runs"].evidence.get("printed")):
        details.append(Facts({"It printed": printed}))
    return [Table(["Check", "Verdict", "Evidence"], rows), *details]


def _scaled(value: float | None, factor: float) -> float | None:
    return None if value is None else value * factor


def _times(results: list[Result]) -> Table:
    columns = {
        "Set-up": "setup_s", "First call": "first_call_s", "Wall": "wall_s", "Cold": "cold_s",
        "Stream": "stream_s", "Graph": "graph_s", "Cold graph": "cold_graph_s",
        "Host MB": "host_bytes", "GPU MB": "device_bytes",
    }  # fmt: skip
    timings = [vars(result.timing) for result in results]
    columns = {head: key for head, key in columns.items() if any(row[key] is not None for row in timings)}
    rows = [
        [result.name, *(_scaled(row[key], 1e3 if key.endswith("_s") else 1e-6) for key in columns.values())]
        for result, row in zip(results, timings, strict=True)
    ]
    return Table(["", *columns], rows, "Median times in ms, and the peak memory of one call")


def _gpu_trace(result: Result) -> list[Block]:
    if (trace := result.trace) is None or trace.unknown:
        return []
    code = result.verdicts.get("machine code")
    counts = code.evidence.get("kernels", {}) if code else {}
    keys = ["global loads", "global stores", "shared loads", "shared stores", "local loads"] if counts else []
    kernels = [
        (name[:200], count, *(counts.get(name, {}).get(key) for key in keys))
        for name, count in list(trace.kernels.items())[:_MAX_KERNELS]
    ]
    copies = [(kind, count, trace.copied_bytes[kind]) for kind, count in trace.copies.items()]
    facts = {
        "Launches": trace.launches,
        "Of those, in graphs": trace.graph_launches,
        "Synchronisations": trace.synchronisations,
        "Streams": trace.streams,
        "GPU busy, ms": _scaled(trace.busy_s, 1e3),
    }
    launches = Table(["Kernel", "Launches", *keys], kernels)
    return [Facts(facts), launches, Table(["Copies", "Count", "Bytes"], copies)]


def _provenance(report: Report) -> Section:
    before, after = report.seal.before, report.seal.after
    rows: list[tuple[str, str | None, str | None]] = [
        (path, digest, after.sources.get(path)) for path, digest in before.sources.items()
    ]
    rows += [("Inputs", before.inputs, after.inputs), ("The reference's output", before.output, after.output)]
    rows += [("Commit", before.commit, after.commit)] * bool(before.commit)
    shown = [
        (name, (one or "")[:16], "not taken" if other is None else "the same" if one == other else other[:16])
        for name, one, other in rows
    ]
    caution = Text("The audit finds bugs. It is not a sandbox, and a digest is not a signature.")
    return Section("Provenance", [Table(["", "Before", "After"], shown), Facts(before.environment), caution])


def page(report: Report) -> Page:
    results = list(report.results.values())
    groups = {digest: number for number, digest in enumerate(report.groups)}
    rows = [
        (
            result.name, "ok" if result.ok else "FAILED", result.rank, str(result.speedup or ""),
            result.digest and f"{result.digest[:12]}{', as the reference' * (groups[result.digest] == 0)}",
            ", ".join(check for check, verdict in result.verdicts.items() if verdict.status == "fail"),
        )
        for result in sorted(results, key=lambda result: (not result.ok, result.rank or 0))
    ]  # fmt: skip
    table = Table(["Candidate", "Result", "Rank", "Speed-up", "Output's digest", "Failed"], rows)
    pictures = [picture for picture in (plots.speedups(report), plots.samples(report)) if picture]
    setting = {"Match": report.match, "Seed": str(report.seed), "Inputs": "; ".join(report.inputs[:12])}
    sections = [
        Section("Candidates", [table]),
        Section("The test", [Facts(setting), *_verdicts(report.verdicts)]),
        Section("Speed", [_times([report.reference, *results]), *pictures]),
    ]
    for result in results:
        blocks = [*_verdicts(result.verdicts), *plots.of_result(result), *_gpu_trace(result)]
        sections.append(
            Section(result.name, [*map(Text, (f"Limit, {line}" for line in result.limits)), *blocks])
        )
        if result.backward is not None:
            times = _times(
                [side for side in (report.reference.backward, result.backward) if side is not None]
            )
            sections.append(
                Section(f"{result.name}, backward", [times, *_verdicts(result.backward.verdicts)])
            )
    if blocks := _gpu_trace(report.reference):
        sections.append(Section("The reference on the GPU", blocks))
    headline = {
        "Audit": "ok" if report.ok else "FAILED",
        "Candidates": len(results),
        "Failed": sum(not result.ok for result in results),
        "Inconclusive checks": len(report.doubts),
    }
    sections.append(_provenance(report))
    return Page("Audit", f"{report.started}, in {report.wall_s:.3g} s", headline, sections)
