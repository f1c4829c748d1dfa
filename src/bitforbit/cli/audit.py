"""`bitforbit audit`"""

import ast
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from bitforbit import Error
from bitforbit.cli import console, options
from bitforbit.cli.options import option

if TYPE_CHECKING:
    from bitforbit.audit import Report, Verdict


def command(
    files: Annotated[
        list[Path],
        typer.Argument(
            metavar="FILE...", help="One file in our form, or a KernelBench problem and its solutions."
        ),
    ],
    constants: Annotated[
        list[str] | None,
        option("--set", "NAME=VALUE", "Replace a top-level constant, such as a size. May be repeated."),
    ] = None,
    bits: Annotated[bool, option("--bits", None, "Demand equal bits, whatever the file says.")] = False,
    ulps: Annotated[int | None, option("--ulps", "N", "Allow so many steps of the format.")] = None,
    rtol: Annotated[
        float | None, option("--rtol", "X", "Allow this relative error; 0 if only --atol is given.")
    ] = None,
    atol: Annotated[
        float | None, option("--atol", "X", "Allow this absolute error; 0 if only --rtol is given.")
    ] = None,
    device: Annotated[
        str | None, option("--device", "NAME", "For KernelBench's models: cpu, cuda or cuda:N.")
    ] = None,
    evaluating: Annotated[bool, option("--eval", None, "Call eval() on KernelBench's models.")] = False,
    seed: Annotated[int | None, option("--seed", "N", "Of the inputs; 0 if left out.")] = None,
    size: Annotated[int | None, option("--size", "N", "For inputs that take a size.")] = None,
    steps: Annotated[int | None, option("--steps", "N", "Follow stepped code for so many steps.")] = None,
    only: Annotated[
        list[str] | None, option("--only", "CHECK", "A check or a group. May be repeated.")
    ] = None,
    skip: Annotated[
        list[str] | None, option("--skip", "CHECK", "A check or a group. May be repeated.")
    ] = None,
    timeout_s: Annotated[float | None, option("--timeout-s", "S", "The limit for one call.")] = None,
    time_s: Annotated[
        float | None, option("--time-s", "S", "About how long a candidate may take; 30.")
    ] = None,
    memory_mb: Annotated[float | None, option("--memory-mb", "MB", "The limit for one worker.")] = None,
    large: Annotated[bool, option("--large", None, "Also try a size above 2^31.")] = False,
    sanitize: Annotated[bool, option("--sanitize", None, "Also run memcheck and racecheck.")] = False,
    machine_code: Annotated[bool, option("--machine-code", None, "Also count loads and stores.")] = False,
    verbose: Annotated[
        bool, option("--verbose", None, "Print every verdict, not only the troubles.")
    ] = False,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
    as_json: console.Json = False,
) -> None:
    """Judge fast code: is it right, repeatable, really on the GPU, and really faster?

    The file defines reference, candidates and inputs, and perhaps match and options; or KernelBench's Model,
    ModelNew, get_inputs and get_init_inputs. It is run, and the audit is no sandbox.

    Exits with 1 if a check fails.
    """
    from bitforbit import audit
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
    }  # fmt: skip
    chosen: dict[str, Any] = {name: each for name, each in given.items() if each is not None}
    overrides, folder = dict(map(_override, constants or ())), out or options.new_folder("audit")
    storage.FORMAT.free(folder, overwrite)
    with console.progress_bar() as progress:
        report = audit.check_files(
            *files, overrides=overrides, device=device, evaluating=evaluating, progress=progress, **chosen
        )
    try:
        report.save(folder, overwrite=overwrite)
    finally:  # The findings are worth having even if the disk is full.
        if not as_json:
            _show(report, verbose)
    if as_json:
        console.print_json({"path": folder.absolute(), **storage.document(report)["report"]})
    else:
        console.say(f"\n{'ok' if report.ok else 'FAILED'}. The report is {folder / storage.PAGE}")
    if not report.ok:
        raise typer.Exit(1)


def _override(text: str) -> tuple[str, Any]:
    name, equals, value = (each.strip() for each in text.partition("="))
    try:
        if equals and name.isidentifier() and not ("," in value and value[0].isdigit()):
            return name, ast.literal_eval(value)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        pass
    raise Error(
        f"--set {text[:80]} is not NAME=VALUE with a Python literal. Write, say, N=1024 or 'shape=(8, 64)'."
    )


def show_verdicts(verdicts: "Mapping[str, Verdict]") -> None:
    console.table(
        ["check", "verdict", "evidence"],
        (
            (check, "FAIL" if each.status == "fail" else each.status, each.summary)
            for check, each in verdicts.items()
        ),
    )


def _show(report: "Report", verbose: bool) -> None:
    console.facts({"match": report.match, "inputs": "; ".join(report.inputs[:6])})
    console.say()
    results = list(report.results.values())
    console.table(
        ["candidate", "result", "rank", "speed-up", "wall ms", "first call ms", "not run", "digest"],
        (
            (
                *(each.name, None if each is report.reference else "ok" if each.ok else "FAILED"),
                *(each.rank, each.speedup),
                *(time and time * 1000 for time in (each.timing.wall_s, each.timing.first_call_s)),
                sum(verdict.status == "not run" for verdict in each.verdicts.values()) or None,
                each.digest and each.digest[:16],
            )
            for each in (report.reference, *results)
        ),
    )
    for name, verdicts in [("The test", report.verdicts), *((each.name, each.verdicts) for each in results)]:
        troubles = {
            check: each for check, each in verdicts.items() if each.status in ("fail", "inconclusive")
        }
        if shown := verdicts if verbose else troubles:
            console.say(f"\n{name}")
            show_verdicts(shown)
