"""The base of an experiment's pydantic models, and how their errors are worded."""

import os
from collections.abc import Mapping
from typing import Annotated, Any, Self, TypeVar

import numpy as np
import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, ValidationError

from bitforbit.core.errors import Error, nearest

MAX_ENTRIES = 10_000
# In TOML a key belongs to the table above it, so these are easily written too far down.
TOP_LEVEL_KEYS = (
    "connectome", "transmitters", "model", "duration_ms", "trials", "seed", "readouts", "silence", "stimuli",
)  # fmt: skip

T = TypeVar("T")


def is_list(value: object) -> bool:
    return isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0


def _builtin(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    return value.item() if isinstance(value, np.generic) else value


def list_of_at_most(limit: int) -> BeforeValidator:
    """A lone value counts as a list of one."""

    def as_list(value: Any) -> list[Any]:
        if is_list(value) and len(value) > limit:
            raise ValueError(f"has {len(value):,} entries. Give at most {limit:,}.")
        return list(value) if is_list(value) else [value]

    return BeforeValidator(as_list)


# Strict, so that "100" and true are not taken for numbers. Constraints go before `BUILTIN`.
BUILTIN = BeforeValidator(_builtin)
Text = Annotated[str, Field(strict=True, pattern=r"\S"), BUILTIN]
Switch = Annotated[bool, Field(strict=True), BUILTIN]
Whole = Annotated[int, Field(strict=True)]
Real = Annotated[float, Field(strict=True, allow_inf_nan=False, ge=0)]
UNSIGNED_ZERO = AfterValidator(lambda value: value + 0.0)  # -0.0 would be stored as another number.
Many = Annotated[list[T], Field(fail_fast=True), list_of_at_most(MAX_ENTRIES)]


def reject_top_level(key: str) -> None:
    if key in TOP_LEVEL_KEYS:
        raise ValueError(
            f"has the key {key}, which means nothing there. In TOML a key belongs to the [table] above it, "
            f"so move {key} above the first table."
        )


class Table(pydantic.BaseModel):
    """A TOML table or dict with known keys. None means that a key is left out.

    A validator raises `ValueError` with a sentence that lacks its subject: `validated` adds the key's path.
    """

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, arbitrary_types_allowed=True)

    @pydantic.model_validator(mode="wrap")
    @classmethod
    def _suggest_keys(cls, value: Any, handler: pydantic.ValidatorFunctionWrapHandler) -> Self:
        if not isinstance(value, Mapping):
            raise ValueError(f"is {value!r:.80}. Give a table of keys and values.")
        known = list(cls.model_fields)
        try:
            return handler({key: item for key, item in value.items() if item is not None or key not in known})
        except ValidationError:
            if (key := next((str(key) for key in value if key not in known), None)) is None:
                raise
        reject_top_level(key)
        guess = "".join(f"Did you mean {name}? " for name in nearest(key[:80], known, 1))
        raise ValueError(f"has no key {key!r:.80}. {guess}Its keys: {', '.join(known)}.")

    def require_one_of(self, *keys: str) -> None:
        if len(self.model_fields_set.intersection(keys)) != 1:
            raise ValueError(f"needs exactly one of {', '.join(keys)}. Add one, or split the entry.")


def validated(annotation: Any, value: Any, *place: str) -> Any:
    """The value as that type, or an `Error` about its first fault. `place` names the value."""
    try:
        return pydantic.TypeAdapter(annotation).validate_python(value)
    except ValidationError as error:
        fault = error.errors()[0]
    path = [*place, *fault["loc"]]
    if fault["type"] == "missing":
        complaint = f"lacks the key {path.pop()}. Add it."
    elif fault["type"] == "value_error":
        complaint = str(fault["ctx"]["error"])
    else:
        remedy = "Give some text" if fault["type"] == "string_pattern_mismatch" else fault["msg"]
        complaint = f"is {fault['input']!r:.80}. {remedy.replace('Input should be', 'Give')}."
    where = "".join(f" #{part + 1}" if isinstance(part, int) else f".{part:.80}" for part in path)
    raise Error(f"{where[1:] or 'The experiment'} {complaint}")
