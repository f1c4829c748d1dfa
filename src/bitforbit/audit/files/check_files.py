"""Audits code that is given as files. The files run only in workers."""

import inspect
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bitforbit.audit.api import check
from bitforbit.audit.data.tolerances import Match
from bitforbit.audit.files import forms, kernelbench
from bitforbit.audit.files.gpu_mode import TASK_FILE
from bitforbit.audit.files.module_loader import Script
from bitforbit.audit.harness import forking
from bitforbit.audit.results.report import Report
from bitforbit.audit.settings import Settings, one_or_many
from bitforbit.core.errors import Error, nearest, whole_number
from bitforbit.core.files import user_path


def validate(options: Mapping[str, Any]) -> None:
    """Raise `Error` for an option of `check_files` that is wrong whatever the files hold."""
    known = [*(check_files.__kwdefaults__ or ()), *(check.__kwdefaults__ or ())]
    if unknown := [name for name in options if name not in known]:
        known = nearest(unknown[0], known) or known
        raise Error(f"There is no option {unknown[0]!r}. Choose among {', '.join(known)}.")
    if (precision := options.get("precision")) not in (None, *kernelbench.TOLERANCES):
        raise Error(f"precision is {precision!r}. Choose one of {', '.join(kernelbench.TOLERANCES)}.")
    if options.get("shrink") is not None:
        whole_number(options["shrink"], "shrink", 1)
    general = inspect.signature(Settings).parameters.keys() - {"size", "shapes", "large"}
    Settings(lambda _: (), **{name: options[name] for name in general if options.get(name) is not None})


def _task_file(path: Path) -> Path | None:
    file = path / TASK_FILE if path.is_dir() else path
    return file if file.suffix in (".yml", ".yaml") and file.is_file() else None


def _require_constants(scripts: list[Script], overrides: Mapping[str, Any]) -> None:
    constants = {name for script in scripts for name in script.constants()}
    if unknown := [name for name in overrides if name not in constants]:
        known = nearest(unknown[0], constants) or sorted(constants)[:8]
        remedy = f" Choose among {', '.join(known)}." if known else ""
        raise Error(f"No constant {unknown[0]!r} is set at the top level.{remedy}")


def check_files(
    *paths: str | os.PathLike[str],
    overrides: Mapping[str, Any] | None = None,
    match: Match | str | None = None,
    device: str | None = None,
    evaluating: bool = False,
    precision: str | None = None,
    shrink: int | None = None,
    **options: Any,
) -> Report:
    """Audit a Python file, or a KernelBench problem or a GPU MODE task with its solutions.

    A file defines `reference`, `inputs`, and `candidates` or `candidate`, and optionally `match` and
    `options`. KernelBench's form has `Model`, `get_inputs` and optionally `get_init_inputs`, and a `ModelNew`
    in the same file or in each further file. GPU MODE's is a folder with `task.yml`, and files that define
    `custom_kernel`. A solution in either form may set `limits` to a dict of the arguments of `Limits`. The
    files are run, in worker processes.

    Args:
        *paths: The files. A GPU MODE task's folder comes first, and alone stands for its `submission.py`.
        overrides: New values for top-level constants, such as sizes. Derived constants follow them. For
            GPU MODE, new values for the first benchmark's sizes.
        match: When an element counts as right. By default the file's `match`, or equal bits; for KernelBench,
            `Close(rtol=1e-4, atol=1e-4)`, or 1e-2 in half precision; for GPU MODE, the task's own tolerance.
        device: For KernelBench: "cpu", "cuda" or "cuda:N". By default "cuda" if PyTorch sees a GPU.
        evaluating: For KernelBench: call `eval()` on the models, which otherwise stay in training mode.
        precision: For KernelBench: cast the models and inputs to "float32", "float16" or "bfloat16".
        shrink: For KernelBench: lower the sizes until the inputs, the weights and the result each have
            about this many elements.
        **options: The keyword arguments of `check`. They take precedence over the file's `options`. For
            both foreign forms `timeout_s` defaults to 300, since the set-up may compile an extension.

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
    validate({"match": match, "precision": precision, "shrink": shrink, **options})
    real_paths, overrides = (
        list(dict.fromkeys(os.path.realpath(user_path(path)) for path in paths)),
        overrides or {},
    )
    if not real_paths:
        raise Error(f"No file was named. {forms.FORMS}")
    if task := _task_file(Path(real_paths[0])):
        real_paths = real_paths[1:] or [str(task.with_name("submission.py"))]
    scripts = [Script(path, () if task else tuple(overrides.items())) for path in real_paths]
    _require_constants(scripts, {} if task else overrides)
    names = scripts[0].names()
    is_model = not task and (len(scripts) > 1 or ("reference" not in names and names & {"Model", "ModelNew"}))
    if not (task or is_model or names & {"reference", "*"}):
        raise Error(f"{scripts[0].path} is in neither form. {forms.FORMS}")
    if not is_model and (device or evaluating or precision or shrink):
        raise Error("device, evaluating, precision and shrink are for KernelBench's form. Leave them out.")
    with forking.sharing(forking.TORCH if task or is_model else ()):
        if task:
            arguments = forms.gpu_mode_arguments(task, scripts, options, overrides)
        elif is_model:
            arguments = forms.kernelbench_arguments(scripts, options, device, evaluating, precision, shrink)
        else:
            arguments = forms.own_arguments(scripts[0], options)
        files = [
            *real_paths,
            *one_or_many(arguments.get("files", ())),
            *one_or_many(options.get("files", ())),
        ]
        return check(
            **{**arguments, **options, "files": files, **({} if match is None else {"match": match})}
        )
