"""The options of one check, refused before any process starts."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from numbers import Real
from typing import Any

from bitforbit.audit.candidate import Candidate, candidate_of
from bitforbit.audit.data.tolerances import Match, match_of
from bitforbit.core.errors import Error, nearest, whole_number

GROUPS = {
    "right": ("runs", "structure", "values", "precision", "vacuity"),
    "robust": (
        "inputs", "outputs", "addresses", "poison", "streams", "timed calls",
        "signs and scales", "special values", "views", "sizes", "large",
    ),
    "repeatable": ("calls", "processes", "batches"),
    "stepped": ("steps",),
    "faster": ("timing", "cache", "graph"),
    "where": ("device", "compiler", "budget", "sanitizer", "machine code"),
}  # fmt: skip
CHECKS = tuple(check for group in GROUPS.values() for check in group)
ALWAYS = ("runs", "structure", "values")
SANITIZERS = ("memcheck", "racecheck", "initcheck", "synccheck")
DEFAULT_SIZE = 4099
LARGE_SIZE = 2**31 + DEFAULT_SIZE
MAX_STEPS = 1_000_000


@dataclass(frozen=True)
class Settings:
    factory: Callable[..., Any]
    size_name: str | None  # of the factory's parameter
    size: int | None
    match: Match
    seed: int
    checks: frozenset[str]
    time_s: float
    steps: int | None
    oracle: Candidate | None
    large: int | None
    sanitizers: tuple[str, ...]
    machine_code: bool
    keep_outputs: bool


def number(name: str, value: object, least: float = 0) -> float:
    if isinstance(value, bool) or not (isinstance(value, Real) and float(value) >= least):
        raise Error(f"{name} is {value!r}. Give a number from {least:g} up.")
    return float(value)


def _checks(names: str | Iterable[str]) -> set[str]:
    chosen: set[str] = set()
    for name in [names] if isinstance(names, str) else names:
        if name not in (*GROUPS, *CHECKS):
            known = nearest(str(name), (*GROUPS, *CHECKS)) or GROUPS
            raise Error(f"There is no check {name!r}. Did you mean {', '.join(map(repr, known))}?")
        chosen.update(GROUPS.get(name, [name]))
    return chosen


def size_parameter(factory: Callable[..., Any]) -> tuple[str | None, int | None]:
    """A second parameter is a size if it has no default, or is named `size` or `n`."""
    usage = "Give a function such as `lambda rng: (rng.standard_normal(1000),)`, or `lambda rng, size: ...`."
    if not callable(factory):
        raise Error(f"inputs is of type {type(factory).__name__}. {usage}")
    try:
        signature = inspect.signature(factory)
    except (TypeError, ValueError):
        return None, None
    name = size = None
    for each in list(signature.parameters.values())[1:]:
        named = each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
        if named and (each.default is each.empty or each.name in ("size", "n")):
            name, size = each.name, each.default if type(each.default) is int else None
            if each.default is not each.empty and size is None:
                name = None  # Its size is something else, such as a shape.
            break
    try:
        signature.bind(None, **({name: 1} if name else {}))
    except TypeError as error:
        raise Error(f"inputs cannot be called with a generator ({error}). {usage}") from None
    return name, size


def settings_of(
    inputs: Callable[..., Any],
    match: Match | str = "bits",
    *,
    seed: int = 0,
    size: int | None = None,
    steps: int | None = None,
    oracle: Callable[..., Any] | Candidate | None = None,
    only: str | Iterable[str] | None = None,
    skip: str | Iterable[str] = (),
    time_s: float = 30,
    large: bool | int = False,
    sanitize: bool | str | Iterable[str] = False,
    machine_code: bool = False,
    keep_outputs: bool = False,
) -> Settings:
    name, default = size_parameter(inputs)
    if name is None and (size is not None or large):
        raise Error("size and large need inputs that take a size. Write `lambda rng, size: ...`.")
    if name and size is None:
        size = DEFAULT_SIZE if default is None else default
    if isinstance(sanitize, bool):
        sanitize = SANITIZERS[:2] if sanitize else ()
    sanitizers = (sanitize,) if isinstance(sanitize, str) else tuple(sanitize)
    if unknown := [each for each in sanitizers if each not in SANITIZERS]:
        raise Error(f"There is no sanitizer {unknown[0]!r}. Choose among {', '.join(SANITIZERS)}.")
    chosen = _checks(CHECKS if only is None else only)
    if chosen & {"timed calls", "cache"}:
        chosen.add("timing")
    return Settings(
        factory=inputs,
        size_name=name,
        size=None if size is None else whole_number(size, "size", 0),
        match=match_of(match),
        seed=whole_number(seed, "seed", 0),
        checks=frozenset({*ALWAYS, *chosen - _checks(skip)}),
        time_s=min(number("time_s", time_s), 1e9),
        steps=None if steps is None else whole_number(steps, "steps", 1, MAX_STEPS),
        oracle=None if oracle is None else candidate_of(oracle, "oracle"),
        large=(LARGE_SIZE if large is True else whole_number(large, "large", 1)) if large else None,
        sanitizers=sanitizers,
        machine_code=bool(machine_code),
        keep_outputs=bool(keep_outputs),
    )
