"""Auditing files: our own form and KernelBench's. The files run only in workers."""

import dataclasses
import functools
import inspect
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from bitforbit.audit.api import check
from bitforbit.audit.candidate import Candidate, candidate_of
from bitforbit.audit.data import sources
from bitforbit.audit.data.store import Store
from bitforbit.audit.data.tolerances import Close, Match
from bitforbit.audit.files import kernelbench
from bitforbit.audit.files.module_loader import Script
from bitforbit.audit.harness.process import Failure, MemoryLimit, Worker
from bitforbit.audit.harness.worker_pool import STARTING_S, default_memory_bytes
from bitforbit.audit.results.report import Report
from bitforbit.audit.session import named
from bitforbit.audit.settings import size_parameter
from bitforbit.core.errors import Error, nearest

_FORMS = (
    "Define reference, candidates (a dict) and inputs; or KernelBench's Model, ModelNew and get_inputs, "
    "in one file or two."
)
_OPTIONS = tuple(
    name
    for name, each in inspect.signature(check).parameters.items()
    if each.kind is each.KEYWORD_ONLY and name != "progress"
)


def _elsewhere(function: Callable[[], Any], who: str, options: Mapping[str, Any]) -> Any:
    with tempfile.TemporaryDirectory(prefix="bitforbit-audit-") as folder:
        worker = Worker(
            Store(Path(folder)),
            MemoryLimit(options.get("memory_bytes") or default_memory_bytes()),
            lambda _: None,
        )
        try:
            return worker.ask(
                options.get("timeout_s", 0) + STARTING_S, "evaluate", sources.packed(function, who)[0], False
            )
        except Failure as failure:
            raise Error(f"{who} {failure}. Mend that first.") from None
        finally:
            worker.close()


def _part(script: Script, key: tuple[str, ...]) -> Candidate:
    module = script.module()
    if key[0] == "candidates":
        return named(module.candidates if hasattr(module, "candidates") else module.candidate)[key[1]]
    return candidate_of(module.options["oracle"] if key[0] == "oracle" else module.reference, key[0])


def _function(script: Script, key: tuple[str, ...]) -> Callable[..., Any]:
    return _part(script, key).prepared()


def _stand_in(script: Script, *key: str) -> Candidate:
    """It has the declarations, and finds the callables by running the file."""
    real = _part(script, key)
    finish = real.finish and functools.partial(_finished, script, key)
    return dataclasses.replace(
        real, function=None, setup=functools.partial(_function, script, key), finish=finish
    )


def _finished(script: Script, key: tuple[str, ...], result: Any) -> Any:
    finish = _part(script, key).finish
    return finish(result) if finish else result


def _plain_inputs(script: Script, rng: Any) -> Any:
    return script.module().inputs(rng)


def _sized_inputs(script: Script, size_name: str, rng: Any, size: int) -> Any:
    return script.module().inputs(rng, **{size_name: size})


def _described(script: Script) -> dict[str, Any] | str:
    """In a worker: the arguments of `check`, or why there are none."""
    module = script.module()
    try:
        options = getattr(module, "options", {})
        if not isinstance(options, Mapping):
            raise Error("options is not a dict. Give one of audit.check's keyword arguments.")
        if odd := [str(name) for name in options if name not in _OPTIONS]:
            raise Error(
                f"There is no option {odd[0]!r}. Choose among "
                f"{', '.join(nearest(odd[0], _OPTIONS) or _OPTIONS)}."
            )
        if (
            not hasattr(module, "reference")
            or not hasattr(module, "inputs")
            or not {"candidates", "candidate"} & vars(module).keys()
        ):
            raise Error(f"It is in neither form. {_FORMS}")
        size_name, size = size_parameter(module.inputs)
        names = named(module.candidates if hasattr(module, "candidates") else module.candidate)
        found = {
            "reference": _stand_in(script, "reference"),
            "candidates": {name: _stand_in(script, "candidates", name) for name in names},
            "inputs": functools.partial(_sized_inputs, script, size_name)
            if size_name
            else functools.partial(_plain_inputs, script),
            "match": getattr(module, "match", "bits"),
            "size": size,
            **options,
        }
        return found | ({"oracle": _stand_in(script, "oracle")} if options.get("oracle") else {})
    except Error as error:
        return str(error)


def _kernelbench(
    scripts: Sequence[Script], device: str | None, evaluating: bool, options: Mapping[str, Any]
) -> dict[str, Any]:
    names = {each: each.names() for each in scripts}
    # A solution often keeps a copy of the problem, which is not to be trusted over the problem's own file.
    problems = sorted(
        (each for each in scripts if {"Model", "get_inputs"} <= names[each]),
        key=lambda each: "ModelNew" in names[each],
    )
    solutions = [each for each in scripts if "ModelNew" in names[each]]
    if not (problems and solutions):
        lacking = "ModelNew" if problems else "Model with get_inputs"
        raise Error(f"There is no {lacking} in {' or '.join(each.path for each in scripts)}. {_FORMS}")
    problem = problems[0]
    if idle := [each for each in scripts if each is not problem and each not in solutions]:
        raise Error(f"{idle[0].path} has no ModelNew. Leave it out.")
    device = device or _elsewhere(
        kernelbench.default_device, "PyTorch, which KernelBench's form needs,", options
    )

    def model(script: Script, name: str, wide: bool = False) -> Candidate:
        seed = options.get("seed", 0)
        return Candidate(
            setup=functools.partial(kernelbench.model, problem, script, name, device, seed, evaluating, wide),
            device=device,
        )

    stems = [Path(each.path).stem for each in solutions]
    labels = (
        ["ModelNew"]
        if len(stems) == 1
        else stems
        if len(set(stems)) == len(stems)
        else [each.path for each in solutions]
    )
    return {
        "reference": model(problem, "Model"),
        "candidates": {label: model(each, "ModelNew") for label, each in zip(labels, solutions, strict=True)},
        "inputs": functools.partial(kernelbench.inputs, problem),
        "match": Close(rtol=kernelbench.TOLERANCE, atol=kernelbench.TOLERANCE),
        "oracle": model(problem, "Model", wide=True),
        "timeout_s": STARTING_S,  # The set-up may compile an extension.
    }


def check_files(
    *paths: str | os.PathLike[str],
    overrides: Mapping[str, Any] | None = None,
    match: Match | str | None = None,
    device: str | None = None,
    evaluating: bool = False,
    **options: Any,
) -> Report:
    """Audit a file in our form, or a KernelBench problem with its solutions.

    Options given here win over the file's. `overrides` replace top-level constants, such as sizes. `device`
    and `evaluating`, which calls `eval()` on the models, are for KernelBench's form.
    """
    scripts = [
        Script(path, tuple((overrides or {}).items())) for path in dict.fromkeys(map(os.path.realpath, paths))
    ]
    if not scripts:
        raise Error(f"No file was named. {_FORMS}")
    constants = {name for each in scripts for name in each.constants()}
    if odd := [name for name in overrides or {} if name not in constants]:
        known = nearest(odd[0], constants) or sorted(constants)[:8]
        raise Error(
            f"No constant {odd[0]!r} is set at the top level."
            + f" Choose among {', '.join(known)}." * bool(known)
        )
    names = scripts[0].names()
    if len(scripts) > 1 or ("reference" not in names and names & {"Model", "ModelNew"}):
        arguments = _kernelbench(scripts, device, evaluating, options)
    elif "reference" not in names and "*" not in names:
        raise Error(f"{scripts[0].path} is in neither form. {_FORMS}")
    elif device or evaluating:
        raise Error(
            "A device and evaluating mode are for KernelBench's form. Use audit.Candidate in the file."
        )
    elif isinstance(
        arguments := _elsewhere(functools.partial(_described, scripts[0]), scripts[0].path, options), str
    ):
        raise Error(f"{scripts[0].path}: {arguments}")
    files: list[str | Path] = [each.path for each in scripts]
    for declared in arguments.get("files", ()), options.get("files", ()):
        files += [declared] if isinstance(declared, str | Path) else declared
    return check(**{**arguments, **options, "files": files, **({} if match is None else {"match": match})})
