"""The package's exception, checks of arguments, and parts of error messages."""

import difflib
import re
from collections.abc import Iterable
from contextlib import suppress
from numbers import Integral, Real


class Error(Exception):
    """Raised for bad input, a missing device or package, or a file that cannot be read or written.

    The message names the cause, then the remedy. Any other exception is a bug in bitforbit.

    Examples:
        >>> import bitforbit
        >>> from bitforbit import brain
        >>> try:
        ...     brain.Checkpoint.load("absent")
        ... except bitforbit.Error as error:
        ...     print(error)
        absent does not exist. Name the folder of a stored checkpoint.
    """

    __module__ = "bitforbit"


def _shown(value: object) -> str:
    """Python refuses to write out an integer of thousands of digits."""
    return "huge" if isinstance(value, int) and abs(value) > 10**80 else f"{value!r:.80}"


def whole_number(value: object, name: str, minimum: int, maximum: int = 2**63 - 1) -> int:
    if isinstance(value, bool) or not (isinstance(value, Integral) and minimum <= int(value) <= maximum):
        raise Error(f"{name} is {_shown(value)}. Give a whole number from {minimum:,} to {maximum:,}.")
    return int(value)


def finite_number(value: object, name: str) -> float:
    if isinstance(value, Real) and not isinstance(value, bool):
        with suppress(OverflowError):
            if abs(number := float(value)) < 1e300:
                return number
    raise Error(f"{name} is {_shown(value)}. Give a finite number.")


def to_install(extra: str) -> str:
    """The command that installs an extra's packages.

    It names them one by one, which works whether bitforbit itself came from a clone, a git URL or a wheel.
    """
    from importlib import metadata

    try:
        requirements = metadata.requires("bitforbit") or []
    except metadata.PackageNotFoundError:  # run from a clone that is not installed
        requirements = []
    wanted = [line.partition(";")[0] for line in requirements if re.search(f"extra == .{extra}.$", line)]
    packages = " ".join(f'"{package.strip()}"' for package in wanted or [f".[{extra}]"])
    return f"pip install {packages}  # the packages of bitforbit[{extra}]"


def nearest(word: str, known: Iterable[str], most: int = 5) -> list[str]:
    """The known words that a misspelt one most resembles, best first."""
    by_folded = {name.casefold(): name for name in known}
    return [by_folded[match] for match in difflib.get_close_matches(word.casefold(), by_folded, most, 0.4)]
