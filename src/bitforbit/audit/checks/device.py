"""Device checks: whether the work ran on the GPU, within its budget and without memory errors."""

import re
import secrets
from dataclasses import asdict
from pathlib import Path

from bitforbit.audit.gpu import toolkit
from bitforbit.audit.harness.candidate_run import CandidateRun
from bitforbit.audit.harness.process import Failure
from bitforbit.audit.harness.worker_pool import STARTUP_TIMEOUT_S
from bitforbit.audit.results.report import Verdict
from bitforbit.audit.worker.arguments import destination
from bitforbit.core.errors import Error
from bitforbit.core.text import counted

_ERROR_STATUS = 86  # By default compute-sanitizer exits with 0 even when it finds errors.
_SANITIZER_SLOWDOWN = 10
_WITHOUT_POOLS = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}
_NO_GPU = Verdict("not run", "It uses no GPU.")


def _bytes_on_gpu(run: CandidateRun) -> list[int]:
    arrays = run.reference.base.inputs.arrays
    return [array.leaf.nbytes for array in arrays if destination(array, run.candidate)[1] != "cpu"]


def device(run: CandidateRun) -> Verdict:
    inputs, trace = _bytes_on_gpu(run), run.trace
    declared_gpu = bool(inputs) or (run.candidate.device or "cpu") != "cpu"
    if not run.gpus and declared_gpu:
        return Verdict("fail", "It is declared to run on a GPU, and never opened one.")
    if not run.gpus:
        return _NO_GPU
    if trace is None or trace.unknown:
        return Verdict("inconclusive", f"Unknown: {trace.unknown if trace else 'it could not be traced.'}")
    uploaded, downloaded = trace.copied_bytes["upload"], trace.copied_bytes["download"]
    waits = counted(trace.synchronisations or 0, "synchronisation")
    text = (
        f"{counted(trace.launches or 0, 'launch')} of {counted(len(trace.kernels), 'kernel')}, "
        f"{uploaded:,} bytes up, {downloaded:,} down and {waits}."
    )
    budget = run.candidate.budget
    round_trip = inputs and 2 * downloaded >= max(inputs) > 64 and 2 * uploaded >= run.first.output.nbytes
    if round_trip and budget.downloads is None and budget.transferred_bytes is None:
        return Verdict("fail", f"Its data goes through the host: {text}")
    if declared_gpu and not trace.busy_s and inputs and not downloaded:
        return Verdict("inconclusive", "It did nothing on the GPU, and took nothing from it.")
    if declared_gpu and not (trace.launches or trace.copies["on device"]):
        return Verdict("fail", f"It launches no kernel: {text}")
    return Verdict("pass", text)


def compiler(run: CandidateRun) -> Verdict:
    """Check that `torch.compile` made a graph. This runs before other input shapes trigger recompilation."""
    if not (counts := run.probe("compiler_counts")):
        return Verdict("not run", "It does not use torch.compile.")
    if not counts["graphs"]:
        return Verdict("fail", "torch.compile made no graph, so all of it runs eagerly.", counts)
    graphs, breaks = counted(counts["graphs"], "graph"), counted(counts["graph breaks"], "break")
    text = f"torch.compile made {graphs}, with {breaks}"
    if eager := counts["frames given up"]:
        return Verdict("inconclusive", f"{text}, and left {counted(eager, 'frame')} eager.", counts)
    return Verdict("pass", f"{text}.", counts)


def budget(run: CandidateRun) -> Verdict:
    declared, timing = run.candidate.budget, run.timing
    spent: dict[str, float | None] = {**asdict(timing), "error_ratio": run.error_ratio}
    trace = run.trace if run.trace and not run.trace.unknown else None
    if trace:
        spent |= {
            "launches": trace.launches,
            "uploads": trace.copies["upload"],
            "downloads": trace.copies["download"],
            "transferred_bytes": trace.copied_bytes["upload"] + trace.copied_bytes["download"],
            "synchronisations": trace.synchronisations,
        }
    limits = {name: limit for name, limit in asdict(declared).items() if isinstance(limit, int | float)}
    limits.pop("least_speedup", None)
    rows = {name: (spent.get(name), limit) for name, limit in limits.items()}
    rows |= {f"calls of {name}": (run.watched.get(name), limit) for name, limit in declared.calls.items()}
    over = [f"{key} is {use:,.6g}, over {cap:,.6g}" for key, (use, cap) in rows.items() if use and use > cap]
    unknown = [name for name, (used, _) in rows.items() if used is None]
    if declared.kernel is not None:
        unknown += [] if trace else ["kernel"]
        if trace and not any(re.search(declared.kernel, name) for name in trace.kernels):
            over.append(f"no kernel is named like {declared.kernel!r}")
    if (min_speedup := declared.least_speedup) is not None:
        speedup = run.speedup
        unknown += [] if speedup and speedup.low >= min_speedup else ["least_speedup"]
        if speedup and speedup.high < min_speedup:
            over.append(f"the speed-up is {speedup}, under {min_speedup:g}")
    evidence = {"used_and_allowed": rows}
    if over:
        return Verdict("fail", f"Over budget: {'; '.join(over)}.", evidence)
    if unknown:
        return Verdict("inconclusive", f"Not known: {', '.join(unknown)}.", evidence)
    if not rows and declared.kernel is None and min_speedup is None:
        return Verdict("not run", "No budget is declared.")
    return Verdict("pass", "Within its budget.", evidence)


def sanitizer_command(program: Path, tool: str, log: Path) -> list[str]:
    # Libraries probe the driver with calls that they expect to fail.
    options = {"tool": tool, "error-exitcode": _ERROR_STATUS, "report-api-errors": "no", "log-file": log}
    return [str(program), *(word for name, value in options.items() for word in (f"--{name}", str(value)))]


def sanitizer_complaint(tool: str, log: Path, failure: str | None, status: int) -> Verdict | None:
    """Turn compute-sanitizer's log into a verdict. Returns None for a clean run."""
    text = log.read_text(errors="replace")[:4000] if log.exists() else ""
    lines = [line.strip("= ") for line in text.splitlines()[1:]]
    for i, line in enumerate(lines):
        if re.match("Invalid|Uninitialized|Barrier|(Error|Warning): Race", line):
            return Verdict("fail", f"{tool}: {' '.join(lines[i : i + 3])[:400]}", {"detail": text})
    if failure or status or not re.search(r"SUMMARY: 0 (errors|hazards)", text):
        reason = f"it {failure}" if failure else next(iter(lines), f"status {status}")
        return Verdict("inconclusive", f"{tool} did not finish cleanly: {reason}", {"detail": text})
    return None


def sanitizer(run: CandidateRun) -> Verdict:
    if not run.settings.sanitizers:
        return Verdict("not run", "Not asked for. Pass sanitize=True.")
    if not run.gpus:
        return _NO_GPU
    try:
        program = toolkit.required("compute-sanitizer")
    except Error as error:
        return Verdict("not run", str(error))
    pool, base = run.pool, run.reference.base
    limit_s = STARTUP_TIMEOUT_S + _SANITIZER_SLOWDOWN * run.limit_s(base)
    for tool in run.settings.sanitizers:
        log, cause = run.store.root / f"{secrets.token_hex(8)}.log", None
        worker = pool.new_worker(None, sanitizer_command(program, tool, log), _WITHOUT_POOLS)
        try:
            pool.set_up_extra(worker, limit_s)
            worker.ask(limit_s, "without_pools", base)
            worker.ask(limit_s, "call", base)
        except Failure as failure:
            cause = str(failure)
        finally:
            status = worker.finish(30)
        if verdict := sanitizer_complaint(tool, log, cause, status):
            return verdict
    return Verdict("pass", f"Clean under {' and '.join(run.settings.sanitizers)}, with memory pools off.")


def machine_code(run: CandidateRun) -> Verdict:
    if not run.settings.machine_code:
        return Verdict("not run", "Not asked for. Pass machine_code=True.")
    if not run.gpus:
        return _NO_GPU
    pool, base = run.pool, run.reference.base
    worker = pool.new_worker()
    try:
        worker.ask(STARTUP_TIMEOUT_S, "collect_code")  # It has to see each module as it is loaded.
        pool.set_up_extra(worker, STARTUP_TIMEOUT_S)
        counts = worker.ask(STARTUP_TIMEOUT_S + 2 * run.limit_s(base), "count_code", base)
    except (Failure, Error) as failure:
        counts = str(failure)
    finally:
        worker.close()
    if isinstance(counts, str) or not counts:
        return Verdict("inconclusive", f"Unknown: {counts or 'the code of no kernel was found.'}")
    text = f"Loads and stores were counted in {counted(len(counts), 'kernel')}."
    return Verdict("pass", text, {"kernels": counts})
