"""Turns files in our form, KernelBench's or GPU MODE's into the arguments of `check`."""

import dataclasses
import functools
import inspect
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from bitforbit.audit.api import check
from bitforbit.audit.candidate import Candidate, Limits, as_candidate, set_up
from bitforbit.audit.data import sources
from bitforbit.audit.data.store import Store
from bitforbit.audit.data.tolerances import Close
from bitforbit.audit.files import gpu_mode, kernelbench, shrinking
from bitforbit.audit.files.module_loader import Script
from bitforbit.audit.harness import forking
from bitforbit.audit.harness.process import Failure, MemoryLimit, Worker
from bitforbit.audit.harness.worker_pool import STARTUP_TIMEOUT_S, default_memory_bytes
from bitforbit.audit.results import file_names
from bitforbit.audit.session import by_name
from bitforbit.audit.settings import Settings
from bitforbit.core.errors import Error, nearest

FORMS = (
    "Define reference, candidates (a dict) and inputs; or KernelBench's Model, ModelNew and get_inputs, "
    "in one file or two; or name a GPU MODE task's folder and a file with custom_kernel."
)
_OPTIONS = [name for name in check.__kwdefaults__ or () if name != "progress"]


def _in_worker(function: Callable[[], Any], what: str, options: Mapping[str, Any]) -> Any:
    limit = MemoryLimit(options.get("memory_bytes") or default_memory_bytes())
    timeout_s, payload = options.get("timeout_s", 0) + STARTUP_TIMEOUT_S, sources.packed(function, what)[0]
    server = None
    if servers := forking.shared.get():
        servers.for_worker(1)  # It imports meanwhile.
        server = servers.for_worker(0)
    with tempfile.TemporaryDirectory(prefix="bitforbit-audit-") as folder:
        worker = Worker(Store(Path(folder)), limit, lambda _: None, server=server)
        try:
            return worker.ask(timeout_s, "evaluate", payload, False)
        except Failure as failure:
            raise Error(f"{what} {failure}. Fix that first.") from None
        finally:
            worker.close()


def _implementation(script: Script, key: tuple[str, ...]) -> Candidate:
    module = script.module()
    if key[0] == "candidates":
        return by_name(module.candidates if hasattr(module, "candidates") else module.candidate)[key[1]]
    return as_candidate(module.options["oracle"] if key[0] == "oracle" else module.reference, key[0])


def _function(script: Script, key: tuple[str, ...]) -> Callable[..., Any]:
    return set_up(_implementation(script, key))


def _lazy_candidate(script: Script, *key: str) -> Candidate:
    """Copy a candidate's declarations, with callables that run the file in whichever worker needs them."""
    declared = _implementation(script, key)
    setup, finish = (functools.partial(function, script, key) for function in (_function, _finished))
    return dataclasses.replace(declared, function=None, setup=setup, finish=declared.finish and finish)


def _finished(script: Script, key: tuple[str, ...], result: Any) -> Any:
    finish = _implementation(script, key).finish
    return finish(result) if finish else result


def _inputs(script: Script, rng: Any, **sizes: Any) -> Any:
    return script.module().inputs(rng, **sizes)


def _lazy_inputs(script: Script) -> Callable[..., Any]:
    """Return a factory that runs the file in a worker, with the signature of the file's own."""
    factory: Any = functools.partial(_inputs, script)
    try:
        parameters = inspect.signature(script.module().inputs).parameters.values()
    except ValueError:
        return factory
    plain = []
    for one in parameters:  # Other defaults and annotations could only be unpickled by running the file.
        default = one.default if one.default is one.empty or type(one.default) is int else None
        plain.append(one.replace(annotation=one.empty, default=default))
    factory.__signature__ = inspect.Signature(plain)
    return factory


def _own_arguments(script: Script) -> dict[str, Any] | str:
    """Run a file in a worker, and return the arguments of `check` or an error message."""
    module = script.module()
    try:
        if not isinstance(options := getattr(module, "options", {}), Mapping):
            raise Error("options is not a dict. Give one of audit.check's keyword arguments.")
        if unknown := [str(name) for name in options if name not in _OPTIONS]:
            known = nearest(unknown[0], _OPTIONS) or _OPTIONS
            raise Error(f"There is no option {unknown[0]!r}. Choose among {', '.join(known)}.")
        defined = vars(module).keys()
        if not ({"reference", "inputs"} <= defined and {"candidates", "candidate"} & defined):
            raise Error(f"It is in neither form. {FORMS}")
        Settings(module.inputs, size=options.get("size"), shapes=options.get("shapes"))
        names = by_name(module.candidates if hasattr(module, "candidates") else module.candidate)
        arguments = {
            "reference": _lazy_candidate(script, "reference"),
            "candidates": {name: _lazy_candidate(script, "candidates", name) for name in names},
            "inputs": _lazy_inputs(script),
            "match": getattr(module, "match", "bits"),
            **options,
        }
        return arguments | ({"oracle": _lazy_candidate(script, "oracle")} if options.get("oracle") else {})
    except Error as error:
        return str(error)


def own_arguments(script: Script, options: Mapping[str, Any]) -> dict[str, Any]:
    arguments = _in_worker(functools.partial(_own_arguments, script), script.path, options)
    if isinstance(arguments, str):
        raise Error(f"{script.path}: {arguments}")
    return dict(arguments)


def _limits(script: Script) -> Limits:
    """Read a solution's `limits`, a dict of the arguments of `Limits`, without running the file."""
    if not isinstance(declared := script.literal("limits"), dict):
        return Limits()
    try:
        return Limits(**declared)
    except TypeError:
        known = ", ".join(field.name for field in dataclasses.fields(Limits))
        raise Error(f"{script.path} declares a limit that does not exist. Choose among {known}.") from None


def _labelled(solutions: Sequence[Script], single: str) -> dict[str, Script]:
    labels = [Path(script.path).stem for script in solutions] if len(solutions) > 1 else [single]
    if len(set(labels)) < len(labels):
        labels = list(file_names.short_names([script.path for script in solutions]).values())
    return dict(zip(labels, solutions, strict=True))


def _examine_problem(problem: Script, device: str | None, shrink: int | None) -> Any:
    """Return the device, the shrunk constants and the sizes to vary; or an error message."""
    try:
        small = shrinking.shrunk(problem, shrink) if shrink else {}
    except Error as error:
        return str(error)
    sizes = kernelbench.varied_sizes(problem, small)
    return device or kernelbench.default_device(), small, sizes


def kernelbench_arguments(
    scripts: Sequence[Script],
    options: Mapping[str, Any],
    device: str | None,
    evaluating: bool,
    precision: str | None,
    shrink: int | None,
) -> dict[str, Any]:
    problems = [script for script in scripts if {"Model", "get_inputs"} <= script.names()]
    solutions = [script for script in scripts if "ModelNew" in script.names()]
    if not (problems and solutions):
        missing = "ModelNew" if problems else "Model with get_inputs"
        raise Error(f"There is no {missing} in {' or '.join(script.path for script in scripts)}. {FORMS}")
    # A solution often holds a copy of the problem, which may have been altered. Prefer the problem's file.
    problem = min(problems, key=lambda script: script in solutions)
    if unused := [script for script in scripts if script is not problem and script not in solutions]:
        raise Error(f"{unused[0].path} has no ModelNew. Leave it out.")
    found = _in_worker(functools.partial(_examine_problem, problem, device, shrink), problem.path, options)
    if isinstance(found, str):
        raise Error(found)
    device, small, sizes = found

    def resized(script: Script) -> Script:
        return dataclasses.replace(script, overrides=(*script.overrides, *small.items()))

    def model(script: Script, name: str) -> Candidate:
        arguments = name, device, options.get("seed", 0), evaluating, precision
        setup = kernelbench.ModelSetup(resized(problem), resized(script), *arguments)
        return Candidate(setup=setup, device=device, limits=_limits(script))

    reference, tolerance = model(problem, "Model"), kernelbench.TOLERANCES[precision or "float32"]
    return {
        "reference": reference,
        "oracle": reference,
        "candidates": {
            label: model(script, "ModelNew") for label, script in _labelled(solutions, "ModelNew").items()
        },
        "inputs": functools.partial(kernelbench.inputs, resized(problem), precision),
        "match": Close(rtol=tolerance, atol=tolerance),
        "size": sizes,
        "timeout_s": STARTUP_TIMEOUT_S,  # The set-up may compile an extension.
    }


def gpu_mode_arguments(
    file: Path, scripts: Sequence[Script], options: Mapping[str, Any], overrides: Mapping[str, Any]
) -> dict[str, Any]:
    task = gpu_mode.read(file)
    first, *tests = task.shapes
    if unknown := [name for name in overrides if name not in first]:
        raise Error(f"The task has no size {unknown[0]!r}. Choose among {', '.join(first)}.")
    if lacking := [script for script in scripts if not {"custom_kernel", "*"} & script.names()]:
        raise Error(f"{lacking[0].path} has no custom_kernel. Name a submission.")
    task = dataclasses.replace(task, shapes=({**first, **overrides}, *tests))
    task, match = _in_worker(functools.partial(gpu_mode.examined, task), f"The task {file}", options)

    def submission(script: Script) -> Candidate:
        setup, finish = functools.partial(gpu_mode.submission, task, script), gpu_mode.finish(task)
        return Candidate(setup=setup, outputs=task.outputs, finish=finish, limits=_limits(script))

    return {
        "reference": Candidate(
            setup=functools.partial(gpu_mode.reference, task), finish=gpu_mode.finish(task)
        ),
        "candidates": {label: submission(one) for label, one in _labelled(scripts, "custom_kernel").items()},
        "inputs": functools.partial(gpu_mode.inputs, task),
        "match": match,
        "shapes": list(task.shapes),
        "files": [file],
        "timeout_s": STARTUP_TIMEOUT_S,
    }
