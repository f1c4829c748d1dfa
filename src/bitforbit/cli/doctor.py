"""`bitforbit doctor`"""

import importlib
from typing import Any

import typer

from bitforbit.cli import console

ENGINES = ("brain", "fuse", "softmax", "rig")


def command(as_json: console.Json = False) -> None:
    """List the devices and check each engine's results against known digests.

    It also prints the installed versions, and the reason if no GPU or kernel cache can be used.
    Exits with 1 if a device gives a wrong digest or cannot finish the check. Having no GPU is no failure.
    """
    from bitforbit.core import cache, devices, versions

    all_devices = [devices.resolve("reference"), *devices.available()]
    with console.progress_bar() as progress:
        results: list[dict[str, Any]] = []
        for device in all_devices:
            progress(f"Checking {device.name}", len(results), len(all_devices))
            results.append({"name": device.name, "description": device.description, **_check(device.name)})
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


def _check(device: str) -> dict[str, Any]:
    checks: dict[str, bool] = {}
    try:
        for engine in ENGINES:
            checks |= importlib.import_module(f"bitforbit.{engine}.golden").check(device)
    except Exception as error:  # A broken driver or compiler is what the doctor is there to find.
        return {"passed": False, "checks": checks, "error": f"{type(error).__name__}: {error}"}
    return {"passed": bool(checks) and all(checks.values()), "checks": checks, "error": None}


def _summary(result: dict[str, Any]) -> str:
    if result["passed"]:
        return f"all {len(result['checks'])} right"
    wrong = [name for name, right in result["checks"].items() if not right]
    return f"WRONG: {', '.join(wrong)}" if wrong else f"FAILED: {result['error']}"
