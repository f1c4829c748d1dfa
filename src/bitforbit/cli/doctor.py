"""`bitforbit doctor`"""

import contextlib
import importlib
import itertools
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

import typer

from bitforbit.cli import console
from bitforbit.core.memory import collector_paused

ENGINES = ("brain", "fuse", "softmax", "rig")
_COMPILE = """
import gc, importlib, sys
gc.disable()
for engine in sys.argv[1:]:
    importlib.import_module(f"bitforbit.{engine}.golden").check("cpu")
"""


def command(as_json: console.Json = False) -> None:
    """List the devices and check each engine's results against known digests.

    It also prints the installed versions, and the reason if no GPU or kernel cache can be used.
    Exits with 1 if a device gives a wrong digest or cannot finish the check. Having no GPU is no failure.
    """
    from bitforbit.core import cache, devices, versions

    results: list[dict[str, Any]] = [
        {"name": device.name, "description": device.description, "passed": True, "checks": {}, "error": None}
        for device in (devices.resolve("reference"), *devices.available())
    ]
    with _compiling_ahead(), collector_paused(), console.progress_bar() as progress:
        for done, (engine, result) in enumerate(itertools.product(ENGINES, results)):
            progress(f"Checking {engine} on {result['name']}", done, len(ENGINES) * len(results))
            _check(engine, result)
    passed = all(result["passed"] for result in results)
    installed, problem = versions.installed(), devices.cuda_problem()

    if as_json:
        problems = {"cuda_problem": problem, "cache_problem": cache.problem()}
        console.print_json({"passed": passed, "devices": results, **problems, "versions": installed})
    else:
        console.say(versions.in_words(installed) + "\n")
        rows = [(result["name"], result["description"], _summary(result)) for result in results]
        console.table(["device", "description", "digests"], rows)
        if problem:
            console.say(f"\nNo GPU can be used: {problem}")
        if cache_problem := cache.problem():
            console.say(f"\nCompiled kernels are not kept: {cache_problem}")
        if not passed:
            console.say("\nDo not trust a device that failed. Please report this output as a bug.")
    if not passed:
        raise typer.Exit(1)


@contextlib.contextmanager
def _compiling_ahead() -> Iterator[None]:
    """Have other cores fill the cache with the later engines' kernels. Only this process judges results."""
    from bitforbit.core import cache, pool

    later = ENGINES[:0:-1]
    count = 0 if cache.problem() else min(pool.thread_count() - 1, len(later))
    with contextlib.ExitStack() as stack:
        for share in range(count):
            command = [sys.executable, "-P", "-c", _COMPILE, *later[share::count]]
            with contextlib.suppress(OSError):  # An emulated interpreter cannot start another.
                helper = stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL))
                stack.callback(helper.kill)
        yield


def _check(engine: str, result: dict[str, Any]) -> None:
    """Add an engine's checks to a device's result, unless an earlier one could not finish there."""
    try:
        if not result["error"]:
            result["checks"] |= importlib.import_module(f"bitforbit.{engine}.golden").check(result["name"])
    except Exception as error:  # A broken driver or compiler is what the doctor is there to find.
        result["error"] = f"{type(error).__name__}: {error}"
    result["passed"] = not result["error"] and bool(result["checks"]) and all(result["checks"].values())


def _summary(result: dict[str, Any]) -> str:
    if result["passed"]:
        return f"all {len(result['checks'])} right"
    wrong = [name for name, right in result["checks"].items() if not right]
    return f"WRONG: {', '.join(wrong)}" if wrong else f"FAILED: {result['error']}"
