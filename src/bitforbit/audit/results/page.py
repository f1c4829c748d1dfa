"""A report as one HTML page."""

from collections.abc import Mapping

from bitforbit.audit.results import plots
from bitforbit.audit.results.report import Report, Result, Verdict
from bitforbit.report import Block, Facts, Page, Section, Table, Text

_MAX_KERNELS = 12


def _verdicts(verdicts: Mapping[str, Verdict]) -> list[Block]:
    """Failures first. Those that were not run share a line for each reason."""
    order = "fail", "inconclusive", "pass"
    rows = [
        (check, status.upper() if status == "fail" else status, each.summary)
        for status in order
        for check, each in verdicts.items()
        if each.status == status
    ]
    skipped: dict[str, list[str]] = {}
    for check, each in verdicts.items():
        if each.status == "not run":
            skipped.setdefault(each.summary, []).append(check)
    rows += [(", ".join(checks), "not run", reason) for reason, checks in skipped.items()]
    details = [
        Facts({f"{check}, in full": each.evidence["detail"]})
        for check, each in verdicts.items()
        if "detail" in each.evidence
    ]
    return [Table(["Check", "Verdict", "Evidence"], rows), *details]


def _scaled(value: float | None, factor: float) -> float | None:
    return None if value is None else value * factor


def _times(results: list[Result]) -> Table:
    columns = {
        "Set-up": "setup_s", "First call": "first_call_s", "Wall": "wall_s", "Cold": "cold_s",
        "Stream": "stream_s", "Graph": "graph_s", "Cold graph": "cold_graph_s",
        "Host MB": "host_bytes", "GPU MB": "device_bytes",
    }  # fmt: skip
    columns = {
        head: name
        for head, name in columns.items()
        if any(getattr(each.timing, name) is not None for each in results)
    }
    rows = [
        [
            each.name,
            *(
                _scaled(getattr(each.timing, name), 1e3 if name.endswith("_s") else 1e-6)
                for name in columns.values()
            ),
        ]
        for each in results
    ]
    return Table(["", *columns], rows, "Median times in ms, and the peak memory of one call")


def _where(result: Result) -> list[Block]:
    if (trace := result.trace) is None or trace.unknown:
        return []
    code = result.verdicts.get("machine code")
    counts = code.evidence.get("kernels", {}) if code else {}
    keys = ["global loads", "global stores", "shared loads", "shared stores", "local loads"] if counts else []
    kernels = [
        (name[:200], launches, *(counts.get(name, {}).get(key) for key in keys))
        for name, launches in list(trace.kernels.items())[:_MAX_KERNELS]
    ]
    copies = [(kind, count, trace.copied_bytes[kind]) for kind, count in trace.copies.items()]
    facts = {
        "Launches": trace.launches,
        "Of those, in graphs": trace.graph_launches,
        "Synchronisations": trace.synchronisations,
        "Streams": trace.streams,
        "GPU busy, ms": _scaled(trace.busy_s, 1e3),
    }
    return [
        Facts(facts),
        Table(["Kernel", "Launches", *keys], kernels),
        Table(["Copies", "Count", "Bytes"], copies),
    ]


def _seal(report: Report) -> Section:
    before, after = report.seal.before, report.seal.after
    rows: list[tuple[str, str | None, str | None]] = [
        (path, hashed, after.sources.get(path)) for path, hashed in before.sources.items()
    ]
    rows += [("Inputs", before.inputs, after.inputs), ("The reference's output", before.output, after.output)]
    rows += [("Commit", before.commit, after.commit)] * bool(before.commit)
    shown = [
        (name, (one or "")[:16], "not taken" if other is None else "the same" if one == other else other[:16])
        for name, one, other in rows
    ]
    caution = Text("The audit finds bugs. It is no sandbox, and a digest is no signature.")
    return Section("Seal", [Table(["", "Before", "After"], shown), Facts(before.environment), caution])


def page(report: Report) -> Page:
    results = list(report.results.values())
    groups = {digest: number for number, digest in enumerate(report.groups)}
    rows = [
        (
            each.name, "ok" if each.ok else "FAILED", each.rank, str(each.speedup or ""),
            each.digest and f"{each.digest[:12]}{', as the reference' * (groups[each.digest] == 0)}",
            ", ".join(check for check, verdict in each.verdicts.items() if verdict.status == "fail"),
        )
        for each in sorted(results, key=lambda each: (not each.ok, each.rank or 0))
    ]  # fmt: skip
    table = Table(["Candidate", "Result", "Rank", "Speed-up", "Output's digest", "Failed"], rows)
    pictures = [each for each in (plots.speedups(report), plots.samples(report)) if each]
    sections = [
        Section("Candidates", [table]),
        Section(
            "The test",
            [
                Facts(
                    {"Match": report.match, "Seed": str(report.seed), "Inputs": "; ".join(report.inputs[:12])}
                ),
                *_verdicts(report.verdicts),
            ],
        ),
        Section("Speed", [_times([report.reference, *results]), *pictures]),
        *(
            Section(each.name, [*_verdicts(each.verdicts), *plots.of_result(each), *_where(each)])
            for each in results
        ),
    ]
    if blocks := _where(report.reference):
        sections.append(Section("The reference on the GPU", blocks))
    headline = {
        "Audit": "ok" if report.ok else "FAILED",
        "Candidates": len(results),
        "Failed": sum(not each.ok for each in results),
        "Inconclusive checks": len(report.doubts),
    }
    return Page("Audit", f"{report.started}, in {report.wall_s:.3g} s", headline, [*sections, _seal(report)])
