"""What a user declares about one implementation."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from numbers import Real
from typing import Any

from bitforbit.audit.data.frameworks import FRAMEWORKS
from bitforbit.core.errors import Error


@dataclass(frozen=True, kw_only=True)
class Budget:
    """The most that one warm call may take. Going over fails the candidate."""

    launches: int | None = None
    uploads: int | None = None
    downloads: int | None = None
    transferred_bytes: int | None = None  # up and down together
    synchronisations: int | None = None
    host_bytes: int | None = None
    device_bytes: int | None = None
    wall_s: float | None = None
    error_ratio: float | None = None  # its error against the oracle, over the reference's
    calls: Mapping[str, int] = field(default_factory=dict)  # by "module:attribute"
    kernel: str | None = None  # a regular expression that some launched kernel's name must hold
    least_speedup: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.calls, Mapping):
            raise Error(f'calls is {self.calls!r}. Give a dict such as {{"module:function": 0}}.')
        limits = {each.name: getattr(self, each.name) for each in dataclasses.fields(self)}
        del limits["calls"], limits["kernel"]
        for name, limit in {**limits, **self.calls}.items():
            if limit is not None and not (isinstance(limit, Real) and float(limit) >= 0):
                raise Error(f"The budget for {name} is {limit!r}. Give a number from 0 up.")
        try:
            re.compile(self.kernel or "")
        except (re.error, TypeError) as error:
            raise Error(f"kernel is {self.kernel!r} ({error}). Give a regular expression.") from None


@dataclass(frozen=True)
class Candidate:
    """An implementation, or the reference, with more said about it than a plain callable can."""

    function: Callable[..., Any] | None = None
    _: KW_ONLY
    setup: Callable[[], Any] | None = None  # Runs once in each worker. Without `function`, it returns that.
    device: str | None = None  # "cpu", "cuda" or "cuda:N": where the inputs go and the work must happen
    arrays: str | None = None  # the library that the inputs are converted to
    in_place: Sequence[int] = ()  # the arguments that it may change
    outputs: Sequence[int] = ()  # those that it must fill, whatever they held
    batched: Sequence[int] = ()  # those whose first axis is a batch, as is the first of every result
    budget: Budget = field(default_factory=Budget)
    finish: Callable[[Any], Any] | None = None  # Turns its result into what is compared, outside the clock.

    def __post_init__(self) -> None:
        if self.function is None and self.setup is None:
            raise Error("The candidate has nothing to call. Give it a function, or a setup that returns one.")
        for name in "function", "setup", "finish":
            if not (getattr(self, name) is None or callable(getattr(self, name))):
                raise Error(f"{name} is of type {type(getattr(self, name)).__name__}. Give a callable.")
        if self.device is not None and not re.fullmatch(r"cpu|cuda(:[0-9]{1,4})?", str(self.device)):
            raise Error(f"There is no device {self.device!r}. Choose cpu, cuda or cuda:N.")
        if self.arrays not in (None, *FRAMEWORKS):
            raise Error(f"arrays is {self.arrays!r}. Choose one of {', '.join(FRAMEWORKS)}.")
        if not isinstance(self.budget, Budget):
            raise Error(f"budget is {self.budget!r}. Give an audit.Budget.")
        object.__setattr__(self, "device", self.device and str(self.device))
        for name in "in_place", "outputs", "batched":
            given = getattr(self, name)
            positions = tuple(given) if isinstance(given, Iterable) else (given,)
            if not all(type(each) is int and each >= 0 for each in positions):
                raise Error(f"{name} is {given!r}. Give the positions of arguments, counted from 0.")
            object.__setattr__(self, name, positions)

    @property
    def written(self) -> tuple[int, ...]:
        return tuple(sorted({*self.in_place, *self.outputs}))

    def prepared(self) -> Callable[..., Any]:
        made = self.setup() if self.setup else None
        function = made if self.function is None else self.function
        if not callable(function):
            raise TypeError(f"setup returned {type(made).__name__}, and not the function to call")
        return function


def candidate_of(given: object, name: str) -> Candidate:
    if isinstance(given, Candidate):
        return given
    if not callable(given):
        raise Error(f"{name} is of type {type(given).__name__}. Give a callable or an audit.Candidate.")
    return Candidate(given)
