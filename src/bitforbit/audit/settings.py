"""The options of one audit, validated before any process starts."""

import inspect
from collections.abc import Callable, Iterable
from numbers import Real
from os import PathLike
from typing import Any

from bitforbit.audit.candidate import Candidate, as_candidate
from bitforbit.audit.data.tolerances import Match, as_match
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


def one_or_many(given: Any) -> list[Any]:
    """Return a name or a path as a list of one, and any other iterable as a list."""
    return [given] if isinstance(given, str | PathLike) else list(given)


def number(name: str, value: object, minimum: float = 0) -> float:
    if isinstance(value, bool) or not (isinstance(value, Real) and float(value) >= minimum):
        raise Error(f"{name} is {value!r}. Give a number from {minimum:g} up.")
    return float(value)


def _checks(names: str | Iterable[str]) -> set[str]:
    chosen: set[str] = set()
    for name in one_or_many(names):
        if name not in (*GROUPS, *CHECKS):
            known = nearest(str(name), (*GROUPS, *CHECKS)) or GROUPS
            raise Error(f"There is no check {name!r}. Did you mean {', '.join(map(repr, known))}?")
        chosen.update(GROUPS.get(name, [name]))
    return chosen


def size_parameter(factory: Callable[..., Any]) -> tuple[str | None, int | None]:
    """Return the name and default of the input factory's size parameter, if it has one.

    A second parameter is a size if it has no default, or is named `size` or `n`.
    """
    usage = "Give a function such as `lambda rng: (rng.standard_normal(1000),)`, or `lambda rng, size: ...`."
    if not callable(factory):
        raise Error(f"inputs is of type {type(factory).__name__}. {usage}")
    try:
        signature = inspect.signature(factory)
    except (TypeError, ValueError):
        return None, None
    name = size = None
    for parameter in list(signature.parameters.values())[1:]:
        by_keyword = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        if by_keyword and (parameter.default is parameter.empty or parameter.name in ("size", "n")):
            name, size = parameter.name, parameter.default if type(parameter.default) is int else None
            if parameter.default is not parameter.empty and size is None:
                name = None  # Its size is something else, such as a shape.
            break
    try:
        signature.bind(None, **({name: 1} if name else {}))
    except TypeError as error:
        raise Error(f"inputs cannot be called with a generator ({error}). {usage}") from None
    return name, size


class Settings:
    """The validated options. `audit.check` documents them."""

    def __init__(
        self,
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
    ) -> None:
        self.factory, (self.size_name, default) = inputs, size_parameter(inputs)
        if self.size_name is None and (size is not None or large):
            raise Error("size and large need inputs that take a size. Write `lambda rng, size: ...`.")
        if self.size_name and size is None:
            size = DEFAULT_SIZE if default is None else default
        self.size = None if size is None else whole_number(size, "size", 0)
        self.large = (LARGE_SIZE if large is True else whole_number(large, "large", 1)) if large else None
        if isinstance(sanitize, bool):
            sanitize = SANITIZERS[:2] if sanitize else ()
        self.sanitizers: list[str] = one_or_many(sanitize)
        if unknown := [tool for tool in self.sanitizers if tool not in SANITIZERS]:
            raise Error(f"There is no sanitizer {unknown[0]!r}. Choose among {', '.join(SANITIZERS)}.")
        chosen = _checks(CHECKS if only is None else only)
        if chosen & {"timed calls", "cache"}:
            chosen.add("timing")
        self.checks = frozenset({*ALWAYS, *chosen - _checks(skip)})
        self.time_s = min(number("time_s", time_s), 1e9)
        # With time_s=0, each side is called once and no check may make a further call.
        self.extra_checks = self.checks if self.time_s else frozenset[str]()
        self.match, self.seed = as_match(match), whole_number(seed, "seed", 0)
        self.steps = None if steps is None else whole_number(steps, "steps", 1, MAX_STEPS)
        self.oracle = None if oracle is None else as_candidate(oracle, "oracle")
        self.machine_code, self.keep_outputs = bool(machine_code), bool(keep_outputs)
