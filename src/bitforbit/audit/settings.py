"""The options of one audit, validated before any process starts."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Real
from os import PathLike
from typing import Any

from bitforbit.audit.candidate import Candidate, as_candidate
from bitforbit.audit.data.tolerances import Match, as_match
from bitforbit.core.errors import Error, nearest, whole_number

GROUPS = {
    "right": ("runs", "structure", "values", "precision", "weights", "eval mode", "gradients", "vacuity"),
    "robust": (
        "inputs", "outputs", "addresses", "poison", "streams", "timed calls", "signs and scales",
        "offsets", "ties", "indices", "masks", "special values", "views", "sizes", "large",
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
DEFAULT_SIDE = 67  # for each of several sizes
LARGE_SIZE = 2**31 + DEFAULT_SIZE
MAX_STEPS = 1_000_000
_USAGE = "Give a function such as `lambda rng: (rng.standard_normal(1000),)`, or `lambda rng, size: ...`."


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


def _size_parameters(factory: Callable[..., Any]) -> tuple[inspect.Signature | None, dict[str, int | None]]:
    """Return the input factory's signature, and the names and defaults of its sizes.

    A parameter after the first is a size if it has no default. So is one with a whole number for a default,
    if it is named `size` or `n`, or if it is one of two or three that are named `m`, `n` and `k`.
    """
    if not callable(factory):
        raise Error(f"inputs is of type {type(factory).__name__}. {_USAGE}")
    try:
        signature = inspect.signature(factory)
    except (TypeError, ValueError):
        return None, {}
    named = {
        name: parameter.default
        for name, parameter in list(signature.parameters.items())[1:]
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    }
    sides = {name for name in named if name.lower() in ("m", "n", "k")}
    usual = {"size", "n", *(sides if len(sides) > 1 else ())}
    return signature, {
        name: default if type(default) is int else None
        for name, default in named.items()
        if default is inspect.Parameter.empty or (name in usual and type(default) is int)
    }


def _shapes(factory: Callable[..., Any], size: Any, shapes: Any) -> list[dict[str, Any]]:
    """Return the factory's keyword arguments: the usual ones, and then those of any further shapes."""
    signature, defaults = _size_parameters(factory)
    fallback = DEFAULT_SIZE if len(defaults) == 1 else DEFAULT_SIDE
    usual = {name: fallback if default is None else default for name, default in defaults.items()}

    def named(given: Any) -> dict[str, Any]:
        if isinstance(given, Mapping):
            return {**usual, **given}
        if not usual:
            raise Error("size and shapes need inputs that take a size. Write `lambda rng, size: ...`.")
        if len(usual) == 1 or not isinstance(given, Sequence):
            return dict.fromkeys(usual, given)
        if len(given) != len(usual):
            raise Error(f"The shape {given!r} does not fit the sizes of inputs. Give {', '.join(usual)}.")
        return dict(zip(usual, given, strict=True))

    if shapes is None:
        sizes = usual if size is None else named(size)
        chosen = [{name: whole_number(value, str(name), 0) for name, value in sizes.items()}]
    elif size is not None or not isinstance(shapes, list | tuple) or not shapes:
        raise Error("shapes must be a list that is not empty, and excludes size. Give one of them.")
    else:
        chosen = [named(shape) for shape in shapes]
    for sizes in chosen if signature else ():
        try:
            signature and signature.bind(None, **sizes)
        except TypeError as error:
            raise Error(
                f"inputs cannot be called with a generator and its sizes ({error}). {_USAGE}"
            ) from None
    return chosen


class Settings:
    """The validated options. `audit.check` documents them."""

    def __init__(
        self,
        inputs: Callable[..., Any],
        match: Match | str = "bits",
        *,
        seed: int = 0,
        size: int | Mapping[str, int] | None = None,
        shapes: Sequence[Any] | None = None,
        gradients: bool = False,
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
        self.factory, self.gradients = inputs, bool(gradients)
        self.sizes, *others = _shapes(inputs, size, shapes)
        self.shapes = None if shapes is None else others
        if large and len(self.sizes) != 1:
            raise Error("large needs inputs that take a size, and only one. Write `lambda rng, size: ...`.")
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
