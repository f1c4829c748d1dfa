"""What the readers' checks and error messages share."""

import math
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Real
from pathlib import Path
from types import ModuleType

from bitforbit.core import extras
from bitforbit.core.errors import Error
from bitforbit.core.files import unreadable, user_path

Location = str | os.PathLike[str]
AGAIN = "Copy or save it again."


def plain_flag(keyword: str) -> str:
    return "--" + keyword.replace("_", "-")


_flag: ContextVar[Callable[[str], str]] = ContextVar("flag", default=plain_flag)


@contextmanager
def flag_names(flag: Callable[[str], str]) -> Iterator[None]:
    """Spell the flags in messages with `flag`, for a command that has one for each of its inputs."""
    token = _flag.set(flag)
    try:
        yield
    finally:
        _flag.reset(token)


def option(keyword: str) -> str:
    return f"{_flag.get()(keyword)} (the loader's {keyword}= in Python)"


def listed(names: Iterable[object], limit: int = 12) -> str:
    texts = [str(name)[:80] for name in names]
    return ", ".join(texts[:limit]) + (f" and {len(texts) - limit:,} more" if texts[limit:] else "") or "none"


def check_choice(keyword: str, value: object, choices: Collection[str]) -> None:
    if value is not None and not (isinstance(value, str) and value in choices):
        raise Error(f"{option(keyword)} is {value!r:.80}. Choose from {listed(choices)}.")


def check_number(keyword: str, value: object, low: float = -math.inf, high: float = math.inf) -> None:
    if value is None or (isinstance(value, Real) and math.isfinite(value) and low <= float(value) <= high):
        return
    limits = f" from {low:g}" * math.isfinite(low) + f" to {high:g}" * math.isfinite(high)
    raise Error(f"{option(keyword)} is {value!r:.80}. Give a finite number{limits}.")


def optional(module: str, purpose: str) -> ModuleType:
    return extras.optional(module, purpose, "rig")


@contextmanager
def reading(location: Location) -> Iterator[Path]:
    """Yield the path of a file or folder that exists, and turn the block's OSErrors into an `Error`."""
    path = user_path(location)
    try:
        if not path.exists():
            raise Error(f"{path} does not exist. Check the path.")
        if not (path.is_file() or path.is_dir()):
            raise Error(f"{path} is a pipe or a device. Save its contents to a file.")
        yield path
    except OSError as error:
        raise unreadable(error.filename or path, error) from None
