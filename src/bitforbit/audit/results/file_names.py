"""Short names for audited files, so that a saved report shows neither absolute paths nor the user's name."""

import contextlib
import getpass
import os
import re
from collections.abc import Collection
from pathlib import Path, PureWindowsPath

from bitforbit.audit.data.sources import user_file


def is_absolute(path: str) -> bool:
    return bool(PureWindowsPath(path).anchor)  # This parses the paths of every system.


def _shareable_parts(path: str) -> tuple[str, ...]:
    """Return the parts of a path that follow the last folder named after the user."""
    users = {Path(os.path.expanduser("~")).name}  # noqa: PTH111 (Path.home raises without a home)
    with contextlib.suppress(OSError, KeyError, ImportError):
        users.add(getpass.getuser())
    words = "|".join(re.escape(user or "~") for user in users)
    pattern = re.compile(rf"(?<![^\W_])({words})(?![^\W_])", re.IGNORECASE)
    *folders, name = PureWindowsPath(path).parts[1:] or ("",)
    first = max((i + 1 for i, folder in enumerate(folders) if pattern.search(folder)), default=0)
    return (*folders[first:], name)


def short_names(paths: Collection[str]) -> dict[str, str]:
    """Name each absolute path by its folder and file, with more folders where that is not unique."""
    parts = {path: _shareable_parts(path) for path in paths if is_absolute(path)}
    names = {path: path for path in paths}
    for path, own in parts.items():
        others = [other for other in parts.values() if other[-2:] == own[-2:] and other is not own]
        unique = (n for n in range(2, len(own)) if all(other[-n:] != own[-n:] for other in others))
        name = "/".join(own[-next(unique, len(own)) :])
        names[path] = f"{name} ({sorted(parts).index(path) + 1})" if own in others else name
    return names


def folder_name(folder: str) -> str:
    """Return a folder's last name, or "." if that names the user."""
    return (".", *_shareable_parts(f"{folder}/_"))[-2] if is_absolute(folder) else folder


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
