"""From what a user gives as `model` and `parameters` to a definition."""

import copy
import dataclasses
import functools
import hashlib
import sys
import traceback
import types
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bitforbit.brain.models.definition import CLOCK, Definition, define, fields_of
from bitforbit.brain.models.lif import LIF
from bitforbit.brain.models.malecns import Malecns
from bitforbit.brain.models.neuron_model import NeuronModel
from bitforbit.brain.models.parameters import Parameters
from bitforbit.brain.models.shiu import Shiu
from bitforbit.brain.models.symbols import quoted, users_line
from bitforbit.core.errors import Error, nearest
from bitforbit.core.files import unreadable, user_path

PUBLISHED: dict[str, type[Malecns | Shiu]] = {"malecns": Malecns, "shiu": Shiu}
NAMES = (*PUBLISHED, "lif")

Chosen = str | NeuronModel | type[NeuronModel]

_lifs: "weakref.WeakKeyDictionary[LIF, Definition]" = weakref.WeakKeyDictionary()


def published(name: str, parameters: Parameters) -> Definition:
    return _published(name, parameters, repr(parameters))


@functools.lru_cache(64)
def _published(name: str, parameters: Parameters, _: str) -> Definition:
    """The text tells 0.0 from -0.0, which are equal as keys."""
    return define(PUBLISHED[name](**dataclasses.asdict(parameters)), name, is_built_in=True)


def definition_of(model: Any, parameters: Any = None) -> Definition:
    """Of "lif", or of a model or its class, with the fields in `parameters` replaced."""
    if isinstance(model, Definition) and not parameters:
        return model
    model = LIF if isinstance(model, str) and model == "lif" else model
    cls = model if isinstance(model, type) else type(model)
    if not issubclass(cls, NeuronModel):
        raise Error(
            f"There is no model {model!r:.80}. Choose {' or '.join(NAMES)}, or give a brain.NeuronModel."
        )
    if not isinstance(parameters, Mapping | None):
        raise Error(
            f"brain.Parameters serves only {' and '.join(PUBLISHED)}. Give a dict of {cls.__name__}'s fields."
        )
    known = [field.name for field in fields_of(cls) if field.init]
    changes = dict(parameters or {})
    clock = {name: changes.pop(name) for name in CLOCK if name in changes and name not in known}
    for name in changes:
        if name not in known:
            choices = " or ".join(nearest(str(name), known, 2) or known)
            raise Error(f"{cls.__name__} has no parameter {name!r}.{choices and f' Did you mean {choices}?'}")
    if model is cls or changes:
        try:
            model = cls(**changes) if model is cls else dataclasses.replace(model, **changes)
        except (TypeError, ValueError) as error:
            raise Error(f"Cannot make a {cls.__name__} with these parameters: {error}") from error
    if clock:  # Every model has these, as fields or not.
        vars(model := copy.copy(model)).update(clock)
    if cls is LIF:  # It cannot change, whereas a user's class is traced for each run.
        return _lifs.get(model) or _lifs.setdefault(model, define(model, "lif", is_built_in=True))
    if cls.__name__ in NAMES:
        raise Error(f"{cls.__name__} is the name of a built-in model. Rename the class.")
    return define(model, cls.__name__, is_built_in=False)


def named(text: str, folder: Path | None = None) -> str | type[NeuronModel]:
    """A built-in name as it is, or the class that FILE.py:CLASS names. That runs the file.

    So the text must be the user's own, and never come from a saved folder.
    """
    file, colon, name = text.rpartition(":")
    if not colon:
        if text not in NAMES:
            raise Error(f"There is no model {text!r}. Choose {' or '.join(NAMES)}, or write FILE.py:CLASS.")
        return text
    path = (folder or Path()) / user_path(file)
    try:
        source = path.read_bytes()
    except OSError as error:
        raise unreadable(path, error) from error
    module = types.ModuleType(f"bitforbit_model_{hashlib.sha256(source).hexdigest()[:16]}")
    module.__file__, sys.modules[module.__name__] = str(path), module  # `dataclass` looks it up there.
    try:
        exec(compile(source, str(path), "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        line = users_line(reversed(list(traceback.walk_tb(error.__traceback__))))
        raise Error(f"Cannot run {path}. It raises {type(error).__name__}: {error}{quoted(line)}") from error
    models = {key: x for key, x in vars(module).items() if isinstance(x, type) and issubclass(x, NeuronModel)}
    if name not in models:
        raise Error(
            f"{path} has no subclass of NeuronModel named {name!r}. It has: {', '.join(models) or 'none'}."
        )
    return models[name]
