"""The public names, arguments and flags. After adding some: python tests/package/released/interface.py"""

import dataclasses
import importlib
import inspect
import json
from pathlib import Path

import typer

from bitforbit.cli.main import app

RECORD = Path(__file__).with_suffix(".json")
PACKAGES = ("", ".audit", ".brain", ".brain.shiu", ".fuse", ".rig", ".softmax")
_PLAIN = (type(None), bool, int, float, str)
_SPECIAL = ("__call__", "__enter__", "__getitem__", "__iter__", "__len__")


def parameters(function):
    """As Python writes them, without annotations, and with `...` for a default that is no plain value."""
    found = []
    for each in inspect.signature(function).parameters.values():
        if each.kind is each.KEYWORD_ONLY and not any(word.startswith("*") for word in found):
            found.append("*")
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        default = repr(each.default) if type(each.default) in _PLAIN else "..."
        found.append(stars + each.name + ("" if each.default is each.empty else f"={default}"))
    return found


def _members(name, kind):
    fields = [each.name for each in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    own = [each for base in kind.__mro__ if base.__module__.startswith("bitforbit") for each in vars(base)]
    for member in (*fields, *own):
        if not member.startswith("_") or member in _SPECIAL:
            value = getattr(kind, member, None)
            is_method = member not in fields and (inspect.isfunction(value) or inspect.ismethod(value))
            yield f"{name}.{member}", parameters(value) if is_method else []


def _commands(name, command):
    if hasattr(command, "commands"):
        for word, each in command.commands.items():
            yield from _commands(f"{name} {word}", each)
    operands, flags = [], ["*"]
    for each in command.params:
        default = "" if each.required else f"={getattr(each.default, 'value', each.default)!r}"
        if each.param_type_name == "argument":
            operands.append(f"operand {len(operands)}{default}")
        else:
            flags += [flag + default for flag in (*each.opts, *each.secondary_opts)]
    yield name, operands + flags


def current():
    found = dict(_commands("bitforbit", typer.main.get_command(app)))
    for package in PACKAGES:
        module = importlib.import_module(f"bitforbit{package}")
        for name in module.__all__:
            value, full = getattr(module, name), f"{module.__name__}.{name}"
            is_error = inspect.isclass(value) and issubclass(value, Exception)
            found[full] = parameters(value) if callable(value) and not is_error else []
            found |= dict(_members(full, value)) if inspect.isclass(value) else {}
    return found


def _positional(words):
    return words[: next((i for i, word in enumerate(words) if word.startswith("*")), len(words))]


def _keeps(old, new):
    """A required argument may gain a default."""
    return new == old or new.startswith(f"{old}=")


def breaks(released, now):
    """What a program that was written against `released` could no longer do."""
    for name, old in released.items():
        if (new := now.get(name)) is None:
            yield f"{name} is gone"
            continue
        places = _positional(new)
        for place, word in enumerate(old):
            among = places[place : place + 1] if place < len(_positional(old)) else new
            if word != "*" and not any(_keeps(word, each) for each in among):
                yield f"{name} has lost, moved or changed {word}"
        for word in new:
            if word not in old and "=" not in word and not word.startswith("*"):
                yield f"{name} now requires {word}"


def recorded():
    return json.loads(RECORD.read_text("utf-8"))


if __name__ == "__main__":
    now = current()
    if broken := list(breaks(recorded(), now)):
        raise SystemExit("\n".join(broken))
    lines = (f"{json.dumps(name)}: {json.dumps(now[name])}" for name in sorted(now))
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")
