"""Imports the packages that only some features need."""

import importlib
from types import ModuleType

from bitforbit.core.errors import Error, to_install


def optional(module: str, purpose: str, extra: str) -> ModuleType:
    """A module that comes with one of the package's extras."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise Error(f"{purpose} needs a package ({error}). Run: {to_install(extra)}") from None
