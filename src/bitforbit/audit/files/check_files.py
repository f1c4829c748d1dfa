"""Audits code that is given as files, in our form or KernelBench's. The files run only in workers."""

import dataclasses
import functools
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from bitforbit.audit.api import check
from bitforbit.audit.candidate import Candidate, as_candidate, set_up
from bitforbit.audit.data import sources
from bitforbit.audit.data.store import Store
from bitforbit.audit.data.tolerances import Close, Match
from bitforbit.audit.files import kernelbench
from bitforbit.audit.files.module_loader import Script
from bitforbit.audit.harness.process import Failure, MemoryLimit, Worker
from bitforbit.audit.harness.worker_pool import STARTUP_TIMEOUT_S, default_memory_bytes
from bitforbit.audit.results import file_names
from bitforbit.audit.results.report import Report
from bitforbit.audit.session import by_name
from bitforbit.audit.settings import one_or_many, size_parameter
from bitforbit.core.errors import Error, nearest
from bitforbit.core.files import user_path

_FORMS = (
    "Define reference, candidates (a dict) and inputs; or KernelBench's Model, ModelNew and get_inputs, "
    "in one file or two."
)
_OPTIONS = [name for name in check.__kwdefaults__ or () if name != "progress"]


def _in_worker(function: Callable[[], Any], what: str, options: Mapping[str, Any]) -> Any:
    limit = MemoryLimit(options.get("memory_bytes") or default_memory_bytes())
    timeout_s, payload = options.get("timeout_s", 0) + STARTUP_TIMEOUT_S, sources.packed(function, what)[0]
    with tempfile.TemporaryDirectory(prefix="bitforbit-audit-") as folder:
        worker = Worker(Store(Path(folder)), limit, lambda _: None)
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


def _plain_inputs(script: Script, rng: Any) -> Any:
    return script.module().inputs(rng)


def _sized_inputs(script: Script, size_name: str, rng: Any, size: int) -> Any:
    return script.module().inputs(rng, **{size_name: size})


def _check_arguments(script: Script) -> dict[str, Any] | str:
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
            raise Error(f"It is in neither form. {_FORMS}")
        size_name, size = size_parameter(module.inputs)
        names = by_name(module.candidates if hasattr(module, "candidates") else module.candidate)
        sized = size_name and functools.partial(_sized_inputs, script, size_name)
        arguments = {
            "reference": _lazy_candidate(script, "reference"),
            "candidates": {name: _lazy_candidate(script, "candidates", name) for name in names},
            "inputs": sized or functools.partial(_plain_inputs, script),
            "match": getattr(module, "match", "bits"),
            "size": size,
            **options,
        }
        return arguments | ({"oracle": _lazy_candidate(script, "oracle")} if options.get("oracle") else {})
    except Error as error:
        return str(error)


def _kernelbench(
    scripts: Sequence[Script], device: str | None, evaluating: bool, options: Mapping[str, Any]
) -> dict[str, Any]:
    problems = [script for script in scripts if {"Model", "get_inputs"} <= script.names()]
    solutions = [script for script in scripts if "ModelNew" in script.names()]
    if not (problems and solutions):
        missing = "ModelNew" if problems else "Model with get_inputs"
        raise Error(f"There is no {missing} in {' or '.join(script.path for script in scripts)}. {_FORMS}")
    # A solution often holds a copy of the problem, which may have been altered. Prefer the problem's file.
    problem = min(problems, key=lambda script: script in solutions)
    if unused := [script for script in scripts if script is not problem and script not in solutions]:
        raise Error(f"{unused[0].path} has no ModelNew. Leave it out.")
    device = device or _in_worker(kernelbench.default_device, "PyTorch, which KernelBench needs,", options)

    def model(script: Script, name: str, wide: bool = False) -> Candidate:
        arguments = problem, script, name, device, options.get("seed", 0), evaluating, wide
        return Candidate(setup=functools.partial(kernelbench.model, *arguments), device=device)

    labels = [Path(script.path).stem for script in solutions] if len(solutions) > 1 else ["ModelNew"]
    if len(set(labels)) < len(labels):
        labels = list(file_names.short_names([script.path for script in solutions]).values())
    return {
        "reference": model(problem, "Model"),
        "candidates": {
            label: model(script, "ModelNew") for label, script in zip(labels, solutions, strict=True)
        },
        "inputs": functools.partial(kernelbench.inputs, problem),
        "match": Close(rtol=kernelbench.TOLERANCE, atol=kernelbench.TOLERANCE),
        "oracle": model(problem, "Model", wide=True),
        "timeout_s": STARTUP_TIMEOUT_S,  # The set-up may compile an extension.
    }


def check_files(
    *paths: str | os.PathLike[str],
    overrides: Mapping[str, Any] | None = None,
    match: Match | str | None = None,
    device: str | None = None,
    evaluating: bool = False,
    **options: Any,
) -> Report:
    """Audit a Python file, or a KernelBench problem with its solutions.

    A file defines `reference`, `inputs`, and `candidates` or `candidate`, and optionally `match` and
    `options`. KernelBench's form has `Model`, `get_inputs` and optionally `get_init_inputs`, and a `ModelNew`
    in the same file or in each further file. The files are run, in worker processes.

    Args:
        *paths: The files.
        overrides: New values for top-level constants, such as sizes. Derived constants follow them.
        match: When an element counts as right. By default the file's `match`, or equal bits; for KernelBench,
            `Close(rtol=1e-4, atol=1e-4)`.
        device: For KernelBench: "cpu", "cuda" or "cuda:N". By default "cuda" if PyTorch sees a GPU.
        evaluating: For KernelBench: call `eval()` on the models, which otherwise stay in training mode.
        **options: The keyword arguments of `check`. They take precedence over the file's `options`. For
            KernelBench, `timeout_s` defaults to 300, since the set-up may compile an extension.

    Returns:
        The verdicts, times and provenance of the audit.

    Raises:
        Error: If a file is in neither form, an argument is invalid, or the reference fails.

    Examples:
        >>> from pathlib import Path
        >>> from bitforbit import audit
        >>> lines = ["reference = lambda x: 2 * x", "candidate = lambda x: x + x"]
        >>> lines += ["N = 1000", "inputs = lambda rng: (rng.random(N),)"]
        >>> _ = Path("double.py").write_text("; ".join(lines))
        >>> audit.check_files("double.py", overrides={"N": 8}, only="values").inputs
        ('argument 0: float64 (8,), numpy on cpu',)
    """
    real_paths = dict.fromkeys(os.path.realpath(user_path(path)) for path in paths)
    scripts = [Script(path, tuple((overrides or {}).items())) for path in real_paths]
    if not scripts:
        raise Error(f"No file was named. {_FORMS}")
    constants = {name for script in scripts for name in script.constants()}
    if unknown := [name for name in overrides or {} if name not in constants]:
        known = nearest(unknown[0], constants) or sorted(constants)[:8]
        remedy = f" Choose among {', '.join(known)}." if known else ""
        raise Error(f"No constant {unknown[0]!r} is set at the top level.{remedy}")
    names = scripts[0].names()
    if len(scripts) > 1 or ("reference" not in names and names & {"Model", "ModelNew"}):
        arguments = _kernelbench(scripts, device, evaluating, options)
    elif "reference" not in names and "*" not in names:
        raise Error(f"{scripts[0].path} is in neither form. {_FORMS}")
    elif device or evaluating:
        raise Error("device and evaluating are for KernelBench's form. Use audit.Candidate in the file.")
    else:
        arguments = _in_worker(functools.partial(_check_arguments, scripts[0]), scripts[0].path, options)
        if isinstance(arguments, str):
            raise Error(f"{scripts[0].path}: {arguments}")
    files = [*real_paths, *one_or_many(arguments.get("files", ())), *one_or_many(options.get("files", ()))]
    return check(**{**arguments, **options, "files": files, **({} if match is None else {"match": match})})
