"""Saves a command's finished result, even when the folder that was named can no longer take it."""

import os
import secrets
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from bitforbit.cli import console
from bitforbit.core import files, manifest
from bitforbit.core.errors import Error

diverted: list[Path] = []
"""Where the running command has saved instead. `main` turns any into a failing exit status."""


def save(folder: Path, write: Callable[[Path], object]) -> Path:
    """Call `write(folder)`, or else `write` another folder and say which. Returns the one written.

    In Python a failed `save()` raises, since the caller still holds the result. A command would lose it.
    """
    try:
        write(folder)
    except (Error, OSError) as error:
        for other in _other_folders(folder):
            try:
                shared = any(
                    parent.stat().st_mode & stat.S_IWOTH for parent in other.parents if parent.exists()
                )
                other.mkdir(0o700 if shared else 0o777, parents=True)
                write(other)
            except (Error, OSError):
                with suppress(OSError):
                    other.rmdir()
                continue
            console.warn(f"bitforbit: {error}\nThe result was saved in {other} instead.")
            diverted.append(other)
            return other
        raise
    return folder


def _other_folders(folder: Path) -> Iterator[Path]:
    """New folders to try, nearest first."""
    import platformdirs

    folder = Path(os.path.realpath(files.user_path(folder)))
    name = f"{files.short_name(folder)}-{secrets.token_hex(3)}"
    with suppress(OSError):
        if files.is_pinned(folder) and manifest.kind_of(folder):
            yield folder / name  # What lies beside a container's volume is lost with the container.
    yield folder.parent / name
    with suppress(OSError):
        yield Path.cwd() / name
    yield platformdirs.user_data_path("bitforbit") / "runs" / name
    with suppress(OSError):
        yield Path(tempfile.gettempdir(), f"bitforbit-{name}")
    if Path("/var/tmp").is_dir():
        yield Path("/var/tmp", f"bitforbit-{name}")
