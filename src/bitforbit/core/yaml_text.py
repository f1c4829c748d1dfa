"""Loads YAML within limits on its nesting, and on what its aliases expand to."""

import math
import warnings
from typing import Any

from bitforbit.core.errors import Error

MAX_NESTING = 64
MAX_ALIASED_CHARACTERS = 500_000


def too_deep(where: str) -> Error:
    return Error(f"{where} is nested over {MAX_NESTING} levels deep. Check that it is the right file.")


def check_limits(content: str, where: str) -> None:
    """Measure YAML from its events, before loading: aliases and merge keys can expand exponentially."""
    from ruamel import yaml

    sizes: dict[str | None, float] = {}  # By anchor. It is infinite while open, since an alias then loops.
    opened: list[tuple[str | None, float]] = []
    size = aliased = 0.0
    for event in yaml.YAML(typ="safe", pure=True).parse(content):
        if isinstance(event, yaml.AliasEvent):
            size, aliased = size + sizes.get(event.anchor, 0), aliased + sizes.get(event.anchor, 0)
        elif isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = 1 + len(event.value)
            size += sizes[event.anchor]
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, size))
            sizes[event.anchor], size = math.inf, size + 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            if sizes[anchor] == math.inf:  # Otherwise the anchor was defined again inside.
                sizes[anchor] = size - start
        if len(opened) > MAX_NESTING:
            raise too_deep(where)
        if aliased > MAX_ALIASED_CHARACTERS:
            raise Error(
                f"{where} has YAML aliases that expand to over {MAX_ALIASED_CHARACTERS:,} characters. Write "
                "the values out."
            )


def load(content: str, where: str) -> Any:
    from ruamel.yaml import YAML

    try:
        with warnings.catch_warnings(action="ignore"):
            check_limits(content, where)
            return YAML(typ="safe", pure=True).load(content)
    except Error:
        raise
    except Exception as error:  # Its constructors let through whatever a bad scalar or tag causes.
        cause = " ".join(str(error).split())[:300]
        raise Error(f"{where} is not valid YAML ({cause}). Correct it.") from None
