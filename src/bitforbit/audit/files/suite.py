"""Audits a folder of problems and solutions, one pair at a time, and resumes where it was stopped."""

import contextlib
import os
from pathlib import Path
from typing import Any

from bitforbit import __version__
from bitforbit.audit.data.sources import fingerprint
from bitforbit.audit.files.check_files import check_files, validate
from bitforbit.audit.files.gpu_mode import TASK_FILE
from bitforbit.audit.files.module_loader import Script
from bitforbit.audit.files.pairing import names_in, paired
from bitforbit.audit.harness import forking
from bitforbit.audit.results import provenance, storage
from bitforbit.audit.results.report import Report
from bitforbit.audit.results.suite import Row, Suite
from bitforbit.audit.results.verification import verify
from bitforbit.core import cache, files, versions
from bitforbit.core.errors import Error
from bitforbit.core.progress import Progress, quiet

_FOREIGN_OPTIONS = ("device", "evaluating", "precision", "shrink")  # They apply to KernelBench's form alone.


def _constants(*paths: Path | None) -> set[str]:
    """Return the names that an override can replace in those of the files that are Python."""
    scripts = (Script(str(path)) for path in paths if path and names_in(path))
    return {name for script in scripts for name in script.constants()}


def _label(path: Path | None, *folders: Path) -> str:
    homes = (folder for folder in folders if path and path.is_relative_to(folder))
    return path.relative_to(next(homes)).as_posix() if path else ""


def _finished(entry: Path) -> Report | None:
    """Return a journal's report, unless it is missing, or a file that it depends on has changed."""
    with contextlib.suppress(Error):
        if entry.exists() and (found := verify(entry)).ok and found.verdicts["sources"].status == "pass":
            return found.report
    return None


def _audited(problem: Path, solution: Path, entry: Path | None, options: dict[str, Any]) -> Report:
    if entry and (report := _finished(entry)) is not None:
        return report
    if problem.name == TASK_FILE or "Model" not in Script(str(problem)).names():
        options = {name: value for name, value in options.items() if name not in _FOREIGN_OPTIONS}
    if problem.name != TASK_FILE:
        constants, given = _constants(problem, solution), options.get("overrides") or {}
        options = options | {"overrides": {name: given[name] for name in given if name in constants}}
    report = check_files(problem, solution, **options)
    if entry:
        try:
            entry.parent.mkdir(parents=True, exist_ok=True)
            files.write_bytes(entry, storage.as_json(report))
        except OSError as error:
            raise _Stop(files.unwritable(entry.parent, error)) from None
    return report


class _Stop(Exception):
    """Carries an error that is no file's fault, and so ends the suite."""


def check_suite(
    problems: str | os.PathLike[str],
    solutions: str | os.PathLike[str] | None = None,
    *,
    journal: str | os.PathLike[str] | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Suite:
    """Audit a folder of problems and solutions. A file that is broken is a row, and stops nothing.

    A solution belongs to the problem whose name its own starts with, or whose name one of its folders has.
    KernelBench's `level_1_problem_19_sample_0_kernel.py` belongs to `level1/19_*.py`. A file that holds both
    a problem and its solution is audited alone.

    Args:
        problems: A folder with KernelBench problems, GPU MODE tasks or files in our form, at any depth.
        solutions: The folder of the solutions. By default `problems`.
        journal: A folder that takes each finished audit. With the same one, an interrupted suite resumes. An
            audit is repeated if its files, the options or the software have changed.
        progress: A function called with a stage's name, the work done and the total.
        **options: The keyword arguments of `check_files`. An override applies to the files that set it.

    Returns:
        A row for each solution, and for each problem without one.

    Raises:
        Error: If an option is invalid, a folder is missing, or there is no solution.

    Examples:
        >>> from pathlib import Path
        >>> from bitforbit import audit
        >>> Path("kernels").mkdir()
        >>> lines = ["reference = candidate = lambda x: 2 * x", "inputs = lambda rng: (rng.random(9),)"]
        >>> _ = Path("kernels/double.py").write_text("; ".join(lines))
        >>> _ = Path("kernels/typo.py").write_text("def (")
        >>> [row.status for row in audit.check_suite("kernels", only="values").rows]
        ['pass', 'broken']
    """
    validate(options)
    folders = [files.user_path(path).resolve() for path in (problems, solutions or problems)]
    pairs, progress, started, rows = list(paired(*folders)), progress or quiet, versions.now(), list[Row]()
    if not any(solution for _, solution in pairs):
        raise Error(
            f"There is no solution in {folders[1]}. Name a folder with ModelNew or custom_kernel files."
        )
    if options.get("overrides") and not any(problem and problem.name == TASK_FILE for problem, _ in pairs):
        constants = _constants(*{path for pair in pairs for path in pair})
        for name in (name for name in options["overrides"] if name not in constants):
            raise Error(f"No file sets a constant {name!r} at its top level. Correct the name.")
    setting = __version__, repr(sorted(options.items())), provenance.environment()
    # A file in our form may configure PyTorch before it imports it.
    own_form = all(
        problem == solution and "Model" not in (names_in(problem) or ())
        for problem, solution in pairs
        if problem
    )
    with forking.sharing(() if own_form else forking.TORCH):
        for done, (problem, solution) in enumerate(pairs):
            progress("Auditing", done, len(pairs))
            row = Row(
                _label(problem, *folders), _label(solution, folders[1]), "missing", "It has no solution."
            )
            try:
                if solution and not problem:
                    Script(str(solution)).tree()
                    raise Error("No one problem fits its name. Start the name with its problem's.")
                if problem and solution:
                    key = cache.key(
                        *setting, *((str(path), fingerprint(str(path))) for path in (problem, solution))
                    )
                    entry = files.user_path(journal) / f"{key}.json" if journal else None
                    rows += row.judged(_audited(problem, solution, entry, options))
                else:
                    rows.append(row)
            except _Stop as stop:
                raise stop.args[0] from None
            except Exception as error:  # Whatever one pair does, the others are still audited.
                reason = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
                rows.append(Row(row.problem, row.solution, "broken", reason))
    progress("Auditing", len(pairs), len(pairs))
    return Suite(tuple(rows), started)
