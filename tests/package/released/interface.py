"""The names, arguments and flags that the manual shows. `make promises` records new ones."""

import inspect
import json
from pathlib import Path

import public_api
import typer

from bitforbit.cli.main import app

RECORD = Path(__file__).with_suffix(".json")
_PLAIN = (type(None), bool, int, float, str)


def parameters(function):
    """As Python writes them, without annotations, and with `...` for a default that is no plain value."""
    found = []
    for each in inspect.signature(function).parameters.values():
        if each.name.startswith("_"):
            continue
        if each.kind is each.KEYWORD_ONLY and not any(word.startswith("*") for word in found):
            found.append("*")
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        default = repr(each.default) if type(each.default) in _PLAIN else "..."
        found.append(stars + each.name + ("" if each.default is each.empty else f"={default}"))
    return found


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
    for name, value in public_api.objects():
        if inspect.isclass(value):
            found[name] = parameters(value) if public_api.is_constructed(value) else []
            for member, routine in public_api.members(value).items():
                found[f"{name}.{member}"] = parameters(routine) if callable(routine) else []
        else:
            found[name] = parameters(value) if callable(value) else []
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
