"""Short names for audited files, so that a saved report shows neither absolute paths nor the user's name."""

import contextlib
import getpass
import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path, PureWindowsPath

from bitforbit.audit.data.sources import user_file


def is_absolute(path: str) -> bool:
    return bool(PureWindowsPath(path).anchor)  # This parses the paths of every system.


def _private_depth(folders: Sequence[str]) -> int:
    """Count the leading folders up to the last one that is a home folder or is named after this user."""
    users = {Path(os.path.expanduser("~")).name}  # noqa: PTH111 (Path.home raises without a home)
    with contextlib.suppress(OSError, KeyError, ImportError):
        users.add(getpass.getuser())
    words = "|".join(re.escape(user or "~") for user in users)
    pattern = re.compile(rf"(?<![^\W_])({words})(?![^\W_])", re.IGNORECASE)
    homes = [i + 2 for i, folder in enumerate(folders[:-1]) if folder.lower() in ("home", "users")]
    return max([0, *homes, *(i + 1 for i, folder in enumerate(folders) if pattern.search(folder))])


def short_names(paths: Collection[str]) -> dict[str, str]:
    """Name absolute paths relative to the folder that they share, or else by folder and file."""
    parts = {path: PureWindowsPath(path).parts[1:] for path in sorted(paths) if is_absolute(path)}
    shared = len(os.path.commonprefix([found[:-1] for found in parts.values()]))  # noqa: RUF071 (of tuples)
    names = {path: path for path in paths}
    for number, (path, (*folders, file)) in enumerate(parts.items(), 1):
        name = "/".join([*folders[max(shared or len(folders) - 1, _private_depth(folders)) :], file])
        names[path] = f"{name} ({number})" if name in names.values() else name
    return names


def tails(path: str, root: Path) -> list[Path]:
    """Return the files directly under `root` that a tail of the path names, the longest tail first."""
    parts = [part for part in PureWindowsPath(path).parts[is_absolute(path) :] if part != ".."]
    return [file for first in range(len(parts)) if (file := root.joinpath(*parts[first:])).is_file()]


def search(names: Collection[str], root: Path) -> dict[str, list[Path]]:
    """Return the user's files, at any depth under `root`, whose paths end in each short name."""
    wanted = {PureWindowsPath(name).name for name in names}
    walk = os.walk(root) if wanted else ()
    files = [Path(folder, name) for folder, _, listed in walk for name in wanted.intersection(listed)]
    files = [file for file in files if user_file(str(file))]
    return {name: [file for file in files if file.as_posix().endswith(f"/{name}")] for name in names}
