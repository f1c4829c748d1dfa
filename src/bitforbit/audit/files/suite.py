"""Audits a folder of problems and solutions, one pair at a time, and resumes where it was stopped."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bitforbit import __version__
from bitforbit.audit.data.sources import fingerprint
from bitforbit.audit.files.check_files import check_files, validate
from bitforbit.audit.files.gpu_mode import TASK_FILE
from bitforbit.audit.files.module_loader import Script
from bitforbit.audit.harness import forking
from bitforbit.audit.results import provenance, storage
from bitforbit.audit.results.report import Report
from bitforbit.audit.results.suite import Row, Suite
from bitforbit.audit.results.verification import verify
from bitforbit.core import cache, files, versions
from bitforbit.core.errors import Error
from bitforbit.core.progress import Progress, quiet

MAX_FILES = 100_000
_KERNELBENCH_RUN = re.compile(r"level_(\d+)_problem_(\d+)_")
_SOLVES = {"ModelNew", "custom_kernel"}
_FOREIGN_OPTIONS = ("device", "evaluating", "precision", "shrink")  # They apply to KernelBench's form alone.


def _in_order(path: Path) -> list[Any]:
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d{1,18})", path.as_posix())]


def _files(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise Error(f"{folder} is not a folder. Name one that holds problems or solutions.")
    found: list[Path] = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith((".", "__"))]
        found += [Path(parent, name) for name in names if name.endswith(".py") or name == TASK_FILE]
        if len(found) > MAX_FILES:
            raise Error(f"{folder} holds more than {MAX_FILES:,} Python files. Name a part of it.")
    return sorted((path for path in found if not path.name.startswith((".", "__"))), key=_in_order)


def _names(path: Path) -> set[str] | None:
    """Return the names that a file defines, or None if it is not Python."""
    with contextlib.suppress(Error):
        return Script(str(path)).names()
    return None


def _fit(problem: Path, solution: Path) -> tuple[int, int] | None:
    """Say how well two paths, without suffixes and from their folders, fit; or None if they do not."""
    if run := _KERNELBENCH_RUN.match(solution.name):
        level = re.fullmatch(r"level_?(\d+)", problem.parent.name)
        fits = problem.name.startswith(f"{run[2]}_") and (not level or level[1] == run[1])
        return (0, 0) if fits else None
    named = solution.name == problem.name or re.match(rf"{re.escape(problem.name)}[\W_]", solution.name)
    if not (named or problem.name in solution.parent.parts):
        return None
    return len(problem.name), len(set(problem.parent.parts) & set(solution.parent.parts))


def _pairs(problems: Path, solutions: Path) -> Iterator[tuple[Path | None, Path | None]]:
    """Yield each problem with each of its solutions. Either is None if it has no partner."""
    listed = _files(problems)
    names = {path: _names(path) for path in {*listed, *_files(solutions)} if path.suffix == ".py"}

    def is_whole(path: Path) -> bool:
        found = names.get(path) or set()
        return {"reference", "inputs"} <= found and bool(found & {"candidate", "candidates"})

    def is_problem(path: Path) -> bool:
        if (found := names.get(path, {"Model", "get_inputs"})) is None:
            return not path.is_relative_to(solutions) and not (path.parent / TASK_FILE).exists()
        return {"Model", "get_inputs"} <= found

    def key(path: Path) -> Path:
        if path.name == TASK_FILE:
            return (path.parent if path.parent != problems else problems / problems.name).relative_to(
                problems
            )
        return path.relative_to(problems).with_suffix("")

    # A solution may hold a copy of its problem. Only without another file for that is it a problem too.
    found = {
        path: list[Path]() for path in listed if is_problem(path) and not _SOLVES & (names.get(path) or set())
    }
    keys, alone = {path: key(path) for path in found}, list[tuple[Path | None, Path]]()
    for path in (path for path in _files(solutions) if path in names and path not in found):
        relative = Path(solutions.name, path.relative_to(solutions)).with_suffix("")
        fits = {problem: fit for problem in found if (fit := _fit(keys[problem], relative))}
        best = [problem for problem, fit in fits.items() if fit == max(fits.values())]
        solves = names[path] is None or _SOLVES & (names[path] or set())
        if len(best) == 1 and (solves or not path.is_relative_to(problems)):
            found[best[0]].append(path)
        elif is_whole(path) or (solves and names[path] and is_problem(path)):
            alone.append((path, path))
        elif solves:
            alone.append((None, path))
    for problem, solved in found.items():
        yield from ((problem, solution) for solution in solved)
        if not solved:
            yield problem, None
    yield from alone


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
    scripts = [Script(str(path)) for path in (problem, solution) if path.suffix == ".py"]
    if problem.name == TASK_FILE or "Model" not in scripts[0].names():
        options = {name: value for name, value in options.items() if name not in _FOREIGN_OPTIONS}
    if problem.name != TASK_FILE:
        constants = {name for script in scripts for name in script.constants()}
        given = options.get("overrides") or {}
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
    pairs, progress, started, rows = list(_pairs(*folders)), progress or quiet, versions.now(), list[Row]()
    if not any(solution for _, solution in pairs):
        raise Error(
            f"There is no solution in {folders[1]}. Name a folder with ModelNew or custom_kernel files."
        )
    constants = {name for pair in pairs for path in pair if path for name in _names(path) or ()}
    if not any(problem and problem.name == TASK_FILE for problem, _ in pairs):
        for name in (name for name in options.get("overrides") or {} if name not in constants):
            raise Error(f"No file sets a constant {name!r} at its top level. Correct the name.")
    setting = __version__, repr(sorted(options.items())), provenance.environment()
    # A file in our form may configure PyTorch before it imports it.
    own_form = all(
        problem == solution and "Model" not in (_names(problem) or ())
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
