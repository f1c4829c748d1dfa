"""`bitforbit audit`: audit the code in a file."""

import ast
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from bitforbit import Error
from bitforbit.cli import console, options, saving
from bitforbit.cli.options import option

if TYPE_CHECKING:
    from bitforbit.audit import Report, Result, Suite, Verdict

_SHOWN_LINES, _SHOWN_WIDTH = 30, 300


def command(
    files: Annotated[
        list[Path],
        typer.Argument(
            metavar="PATH...",
            help="A Python file; a KernelBench problem or a GPU MODE task's folder, and its solutions; or a "
            "folder of problems, and a folder of solutions if those are elsewhere.",
        ),
    ],
    constants: Annotated[
        list[str] | None,
        option("--set", "NAME=VALUE", "Replace a top-level constant, such as a size. May be repeated."),
    ] = None,
    bits: Annotated[bool, option("--bits", None, "Require equal bits, whatever the file says.")] = False,
    ulps: Annotated[int | None, option("--ulps", "N", "Allow an error of N units in the last place.")] = None,
    rtol: Annotated[
        float | None, option("--rtol", "X", "Allow this relative error; 0 if only --atol is given.")
    ] = None,
    atol: Annotated[
        float | None, option("--atol", "X", "Allow this absolute error; 0 if only --rtol is given.")
    ] = None,
    device: Annotated[
        str | None,
        option("--device", "NAME", "For KernelBench: cpu, cuda or cuda:N; cuda if there is a GPU."),
    ] = None,
    evaluating: Annotated[bool, option("--eval", None, "Call eval() on KernelBench's models.")] = False,
    precision: Annotated[
        str | None, option("--precision", "NAME", "For KernelBench: cast to float32, float16 or bfloat16.")
    ] = None,
    shrink: Annotated[
        int | None, option("--shrink", "N", "For KernelBench: lower the sizes to about N elements an array.")
    ] = None,
    gradients: Annotated[
        bool, option("--gradients", None, "Require the gradient of every floating-point input and parameter.")
    ] = False,
    seed: Annotated[int | None, option("--seed", "N", "The seed of the inputs; 0 by default.")] = None,
    size: Annotated[int | None, option("--size", "N", "The size, if the inputs take one.")] = None,
    steps: Annotated[int | None, option("--steps", "N", "Iterate N steps and compare each state.")] = None,
    only: Annotated[
        list[str] | None, option("--only", "CHECK", "Run only this check or group. May be repeated.")
    ] = None,
    skip: Annotated[
        list[str] | None, option("--skip", "CHECK", "Leave out this check or group. May be repeated.")
    ] = None,
    timeout_s: Annotated[
        float | None,
        option("--timeout-s", "S", "Seconds allowed for one call or set-up; 60, or 300 for KernelBench."),
    ] = None,
    time_s: Annotated[float | None, option("--time-s", "S", "Rough seconds for each candidate; 30.")] = None,
    memory_mb: Annotated[
        float | None, option("--memory-mb", "MB", "Host memory allowed for one worker; half of what is free.")
    ] = None,
    large: Annotated[bool, option("--large", None, "Also try a size above 2^31.")] = False,
    sanitize: Annotated[
        bool, option("--sanitize", None, "Run compute-sanitizer's memcheck and racecheck.")
    ] = False,
    machine_code: Annotated[
        bool, option("--machine-code", None, "Count each kernel's loads and stores.")
    ] = False,
    verbose: Annotated[
        bool, option("--verbose", None, "Also print the checks that passed or were not run.")
    ] = False,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
    as_json: console.Json = False,
) -> None:
    """Check whether fast code is right, repeatable, really on the GPU, and really faster.

    The file defines reference, candidates and inputs, and optionally match and options; or KernelBench's
    Model, ModelNew, get_inputs and get_init_inputs; or GPU MODE's custom_kernel. Flags take precedence over
    the file. The file is run, and the audit is not a sandbox.

    A folder is audited as a suite, into one table. If that is stopped, the same command resumes it.

    Saves a report, and exits with 1 if a check fails.
    """
    from bitforbit import audit
    from bitforbit.audit.files.gpu_mode import TASK_FILE
    from bitforbit.audit.results import storage

    tolerance = rtol is not None or atol is not None
    if bits + (ulps is not None) + tolerance > 1:
        raise Error("--bits, --ulps and a tolerance exclude each other. Give one of them.")
    match = audit.Bits() if bits else audit.Ulps(ulps) if ulps is not None else None
    given = {
        "match": audit.Close(rtol or 0, atol or 0) if tolerance else match,
        "seed": seed, "size": size, "steps": steps, "only": only or None, "skip": skip or None,
        "timeout_s": timeout_s, "time_s": time_s, "memory_bytes": memory_mb and memory_mb * 1e6,
        "large": large or None, "sanitize": sanitize or None, "machine_code": machine_code or None,
        "gradients": gradients or None, "device": device, "evaluating": evaluating or None,
        "precision": precision, "shrink": shrink, "overrides": dict(map(_override, constants or ())) or None,
    }  # fmt: skip
    chosen: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    if files[0].expanduser().is_dir() and (
        (files[-1].is_dir() and len(files) > 1) or not (files[0] / TASK_FILE).exists()
    ):
        return _suite(files, chosen, out, overwrite, as_json)
    folder = out or options.new_folder("audit")
    storage.FORMAT.free(folder, overwrite)
    with console.progress_bar() as progress:
        report = audit.check_files(*files, progress=progress, **chosen)
    try:
        folder = saving.save(folder, lambda path: report.save(path, overwrite=overwrite))
    finally:  # The findings are worth having even if the disk is full.
        if not as_json:
            _show(report, verbose)
    if as_json:
        console.print_json({"path": folder.absolute(), **storage.document(report)["report"]})
    else:
        console.say(f"\n{'ok' if report.ok else 'FAILED'}. The report is {folder / storage.PAGE}")
    if not report.ok:
        raise typer.Exit(1)
    return None


def _suite(
    folders: list[Path], chosen: dict[str, Any], out: Path | None, overwrite: bool, as_json: bool
) -> None:
    from bitforbit import audit
    from bitforbit.audit.results import storage, suite
    from bitforbit.core import cache, files

    if len(folders) > 2:
        raise Error("A suite is a folder of problems and one of solutions. Name one folder or two.")
    folder = out or options.new_folder("suite")
    place = suite.FORMAT.free(folder, overwrite)
    # A default folder has a new name each time, so its journal is named after what is audited.
    name = f"suite-{cache.key(*(str(path.resolve()) for path in folders), repr(chosen))[:16]}"
    journal = files.work_folder(place if out else place.with_name(name), "journal")
    with console.progress_bar() as progress:
        found = audit.check_suite(*folders, journal=journal, progress=progress, **chosen)
    try:
        folder = saving.save(folder, lambda path: found.save(path, overwrite=overwrite))
    finally:
        if not as_json:
            _show_suite(found)
    shutil.rmtree(journal, ignore_errors=True)
    if as_json:
        console.print_json({"path": folder.absolute(), **suite.summary(found), "rows": suite.table(found)})
    else:
        console.facts(suite.summary(found)["fast_p"])
        console.say(f"\n{'ok' if found.ok else 'FAILED'}. The report is {folder / storage.PAGE}")
    if not found.ok:
        raise typer.Exit(1)


def _show_suite(found: "Suite") -> None:
    rows = (
        (
            row.solution or row.problem,
            row.status,
            row.speedup,
            len(row.doubts) or None,
            len(row.limits) or None,
            row.reason,
        )
        for row in found.rows
    )
    console.table(["solution", "result", "speed-up", "doubts", "limits", "reason"], rows)
    console.say(f"\n{', '.join(f'{count:,} {status}' for status, count in found.counts.items())}")


def _override(text: str) -> tuple[str, Any]:
    name, equals, value = (part.strip() for part in text.partition("="))
    try:
        if equals and name.isidentifier() and not ("," in value and value[0].isdigit()):
            return name, ast.literal_eval(value)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        pass
    raise Error(
        f"--set {text[:80]} is not NAME=VALUE with a Python literal. Write, say, N=1024 or 'shape=(8, 64)'."
    )


def show_verdicts(verdicts: "Mapping[str, Verdict]") -> None:
    rows = (
        (check, verdict.status.replace("fail", "FAIL"), verdict.summary)
        for check, verdict in verdicts.items()
    )
    console.table(["check", "verdict", "evidence"], rows)


def _show(report: "Report", verbose: bool) -> None:
    console.facts({"match": report.match, "inputs": "; ".join(report.inputs[:6])})
    console.say()
    results = list(report.results.values())
    console.table(
        ["candidate", "result", "rank", "speed-up", "wall ms", "first call ms", "not run", "digest"],
        (
            (
                *(result.name, None if result is report.reference else "ok" if result.ok else "FAILED"),
                *(result.rank, result.speedup),
                *(time and time * 1000 for time in (result.timing.wall_s, result.timing.first_call_s)),
                sum(verdict.status == "not run" for verdict in result.verdicts.values()) or None,
                result.digest and result.digest[:16],
            )
            for result in (report.reference, *results)
        ),
    )
    _show_checks("The test", report.verdicts, verbose)
    for result in results:
        _show_checks(result.name, result.verdicts, verbose)
        if result.backward is not None:
            wall_s, speedup = result.backward.timing.wall_s, result.backward.speedup
            _show_checks(f"{result.name}, backward", result.backward.verdicts, verbose)
            if wall_s and speedup:
                console.say(f"\n{result.name}'s backward pass takes {1000 * wall_s:.3g} ms: {speedup}")
        _show_output(result)


def _show_checks(title: str, verdicts: "Mapping[str, Verdict]", verbose: bool) -> None:
    shown = {
        check: verdict
        for check, verdict in verdicts.items()
        if verbose
        or verdict.status in ("fail", "inconclusive")
        or verdict.evidence.keys() & {"limits"}
        or verdict.evidence.get("nearer_the_oracle")
    }
    if shown:
        console.say(f"\n{title}")
        show_verdicts(shown)


def _show_output(result: "Result") -> None:
    """Print the end of what a candidate printed, or of its traceback if it did not run."""
    evidence = result.verdicts["runs"].evidence
    if text := evidence.get("detail") or evidence.get("printed"):
        console.say(f"\n{result.name} printed")
        for line in text.splitlines()[-_SHOWN_LINES:]:
            console.say(f"  {line[:_SHOWN_WIDTH]}")
