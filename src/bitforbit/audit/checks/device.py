"""Where did it run, and within what budget?"""

import re
import secrets
from dataclasses import asdict
from pathlib import Path

from bitforbit.audit.gpu import toolkit
from bitforbit.audit.harness.candidate_run import Subject
from bitforbit.audit.harness.process import Failure
from bitforbit.audit.harness.worker_pool import STARTING_S
from bitforbit.audit.results.report import Verdict
from bitforbit.audit.worker.arguments import destination
from bitforbit.core.errors import Error
from bitforbit.core.text import counted

_FINDINGS = 86  # compute-sanitizer's exit status; it would be 0 unless asked
_SANITIZER_SLOWDOWN = 10
_WITHOUT_POOLS = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}
_NO_GPU = Verdict("not run", "It uses no GPU.")


def _bytes_on_gpu(subject: Subject) -> list[int]:
    arrays = subject.answers.base.inputs.arrays
    return [each.leaf.nbytes for each in arrays if destination(each, subject.candidate)[1] != "cpu"]


def device(subject: Subject) -> Verdict:
    inputs, trace = _bytes_on_gpu(subject), subject.trace
    promised = bool(inputs) or (subject.candidate.device or "cpu") != "cpu"
    if not subject.gpus:
        return (
            Verdict("fail", "It is declared to run on a GPU, and never opened one.") if promised else _NO_GPU
        )
    if trace is None or trace.unknown:
        return Verdict("inconclusive", f"Unknown: {trace.unknown if trace else 'it could not be traced.'}")
    up, down = trace.copied_bytes["upload"], trace.copied_bytes["download"]
    text = (
        f"{counted(trace.launches or 0, 'launch')} of {counted(len(trace.kernels), 'kernel')}, "
        f"{up:,} bytes up, {down:,} down and {counted(trace.synchronisations or 0, 'synchronisation')}."
    )
    budget = subject.candidate.budget
    round_trip = inputs and 2 * down >= max(inputs) > 64 and 2 * up >= subject.first.output.nbytes
    if round_trip and budget.downloads is None and budget.transferred_bytes is None:
        return Verdict("fail", f"Its data goes through the host: {text}")
    if promised and not trace.busy_s and inputs and not down:
        return Verdict("inconclusive", "It did nothing on the GPU, and took nothing from it.")
    if promised and not (trace.launches or trace.copies["on device"]):
        return Verdict("fail", f"It launches no kernel: {text}")
    return Verdict("pass", text)


def compiler(subject: Subject) -> Verdict:
    """Before the audit's own odd shapes have made it compile again."""
    if not (counts := subject.probe("compiler_counts")):
        return Verdict("not run", "It does not use torch.compile.")
    text = (
        f"torch.compile made {counted(counts['graphs'], 'graph')}, with "
        f"{counted(counts['graph breaks'], 'break')}"
    )
    if not counts["graphs"]:
        return Verdict("fail", "torch.compile made no graph, so all of it runs eagerly.", counts)
    if counts["frames given up"]:
        return Verdict(
            "inconclusive", f"{text}, and left {counted(counts['frames given up'], 'frame')} eager.", counts
        )
    return Verdict("pass", f"{text}.", counts)


def budget(subject: Subject) -> Verdict:
    given, timing = subject.candidate.budget, subject.timing
    spent: dict[str, float | None] = {**asdict(timing), "error_ratio": subject.error_ratio}
    trace = subject.trace if subject.trace and not subject.trace.unknown else None
    if trace:
        spent |= {
            "launches": trace.launches,
            "uploads": trace.copies["upload"],
            "downloads": trace.copies["download"],
            "transferred_bytes": trace.copied_bytes["upload"] + trace.copied_bytes["download"],
            "synchronisations": trace.synchronisations,
        }
    limits = {name: each for name, each in asdict(given).items() if isinstance(each, int | float)}
    limits.pop("least_speedup", None)
    rows = {name: (spent.get(name), most) for name, most in limits.items()}
    rows |= {
        f"calls of {target}": (subject.watched.get(target), most) for target, most in given.calls.items()
    }
    over = [
        f"{name} is {used:,.6g}, over {most:,.6g}"
        for name, (used, most) in rows.items()
        if used and used > most
    ]
    unknown = [name for name, (used, _) in rows.items() if used is None]
    if given.kernel is not None:
        unknown += [] if trace else ["kernel"]
        if trace and not any(re.search(given.kernel, name) for name in trace.kernels):
            over.append(f"no kernel is named like {given.kernel!r}")
    if (least := given.least_speedup) is not None:
        found = subject.speedup
        unknown += [] if found and found.low >= least else ["least_speedup"]
        if found and found.high < least:
            over.append(f"the speed-up is {found}, under {least:g}")
    evidence = {"used_and_allowed": rows}
    if over:
        return Verdict("fail", f"Over budget: {'; '.join(over)}.", evidence)
    if unknown:
        return Verdict("inconclusive", f"Not known: {', '.join(unknown)}.", evidence)
    if not rows and given.kernel is None and least is None:
        return Verdict("not run", "No budget is declared.")
    return Verdict("pass", "Within its budget.", evidence)


def sanitizer_command(program: Path, tool: str, log: Path) -> list[str]:
    # Libraries probe the driver with calls that they expect to fail.
    options = {"tool": tool, "error-exitcode": _FINDINGS, "report-api-errors": "no", "log-file": log}
    return [str(program), *(word for name, value in options.items() for word in (f"--{name}", str(value)))]


def sanitizer_complaint(tool: str, log: Path, trouble: str | None, status: int) -> Verdict | None:
    """None for a run that ended clean."""
    text = log.read_text(errors="replace")[:4000] if log.exists() else ""
    lines = [line.strip("= ") for line in text.splitlines()[1:]]
    for i, line in enumerate(lines):
        if re.match("Invalid|Uninitialized|Barrier|(Error|Warning): Race", line):
            return Verdict("fail", f"{tool}: {' '.join(lines[i : i + 3])[:400]}", {"detail": text})
    if trouble or status or not re.search(r"SUMMARY: 0 (errors|hazards)", text):
        why = f"it {trouble}" if trouble else next(iter(lines), f"status {status}")
        return Verdict("inconclusive", f"{tool} did not finish cleanly: {why}", {"detail": text})
    return None


def sanitizer(subject: Subject) -> Verdict:
    if not subject.settings.sanitizers:
        return Verdict("not run", "Not asked for. Pass sanitize=True.")
    if not subject.gpus:
        return _NO_GPU
    try:
        program = toolkit.required("compute-sanitizer")
    except Error as error:
        return Verdict("not run", str(error))
    crew, base = subject.crew, subject.answers.base
    limit_s = STARTING_S + _SANITIZER_SLOWDOWN * subject.limit_s(base)
    for tool in subject.settings.sanitizers:
        log = subject.store.root / f"{secrets.token_hex(8)}.log"
        worker, trouble = (
            crew.place.worker(False, sanitizer_command(program, tool, log), _WITHOUT_POOLS),
            None,
        )
        try:
            crew.load(worker)
            worker.receive()
            for request in ("set_up",), ("begin", crew.most_yields), ("without_pools", base), ("call", base):
                worker.ask(limit_s, *request)
        except Failure as failure:
            trouble = str(failure)
        finally:
            status = worker.finish(30)
        if verdict := sanitizer_complaint(tool, log, trouble, status):
            return verdict
    return Verdict("pass", f"Clean under {' and '.join(subject.settings.sanitizers)}, with memory pools off.")


def machine_code(subject: Subject) -> Verdict:
    if not subject.settings.machine_code:
        return Verdict("not run", "Not asked for. Pass machine_code=True.")
    if not subject.gpus:
        return _NO_GPU
    crew, base = subject.crew, subject.answers.base
    worker = crew.place.worker(False)
    try:
        worker.ask(STARTING_S, "collect_code")  # It has to see each module as it is loaded.
        crew.load(worker)
        worker.receive()
        worker.ask(STARTING_S, "set_up")
        worker.ask(STARTING_S, "begin", crew.most_yields)
        counts = worker.ask(STARTING_S + 2 * subject.limit_s(base), "count_code", base)
    except (Failure, Error) as failure:
        counts = str(failure)
    finally:
        worker.close()
    if isinstance(counts, str) or not counts:
        return Verdict("inconclusive", f"Unknown: {counts or 'the code of no kernel was found.'}")
    return Verdict(
        "pass", f"Loads and stores were counted in {counted(len(counts), 'kernel')}.", {"kernels": counts}
    )
