"""Finds the problems and solutions in folders, and which belong together. No file is run."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bitforbit.audit.files.gpu_mode import TASK_FILE
from bitforbit.audit.files.module_loader import Script
from bitforbit.core.errors import Error

MAX_FILES = 100_000
_KERNELBENCH_RUN = re.compile(r"level_(\d+)_problem_(\d+)_")
_SOLVES = {"ModelNew", "custom_kernel"}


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


def names_in(path: Path) -> set[str] | None:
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


def paired(problems: Path, solutions: Path) -> Iterator[tuple[Path | None, Path | None]]:
    """Yield each problem with each of its solutions. Either is None if it has no partner."""
    listed = _files(problems)
    names = {path: names_in(path) for path in {*listed, *_files(solutions)} if path.suffix == ".py"}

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
