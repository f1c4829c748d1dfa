"""What a user declares about one implementation."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from numbers import Real
from typing import Any

from bitforbit.audit.data.frameworks import FRAMEWORKS
from bitforbit.core.errors import Error, whole_number


@dataclass(frozen=True, kw_only=True)
class Budget:
    """Limits on one warm call. Exceeding one fails the candidate, and None means no limit.

    A limit on something that could not be measured makes the `budget` check inconclusive.

    Args:
        launches: Kernel launches.
        uploads: Copies from the host to the GPU.
        downloads: Copies from the GPU to the host.
        transferred_bytes: Bytes uploaded and downloaded together. Setting this or `downloads` allows the
            candidate's data to pass through the host.
        synchronisations: Times that the host waits for the GPU.
        host_bytes: Peak host memory, in bytes.
        device_bytes: Peak GPU memory, in bytes.
        wall_s: Median wall time, in seconds.
        error_ratio: The candidate's error against the oracle, divided by the reference's.
        calls: Calls of functions, keyed by "module:attribute". `{"numpy:sort": 0}` forbids a fall-back.
        kernel: A regular expression that the name of some launched kernel must contain.
        least_speedup: The minimum speed-up. It fails if the whole confidence interval is below this, and is
            inconclusive if the interval spans it.

    Raises:
        Error: If a limit is negative or not a number, or `kernel` is not a regular expression.

    Examples:
        >>> from bitforbit import audit
        >>> audit.Budget(launches=1, downloads=0).launches
        1
    """

    launches: int | None = None
    uploads: int | None = None
    downloads: int | None = None
    transferred_bytes: int | None = None
    synchronisations: int | None = None
    host_bytes: int | None = None
    device_bytes: int | None = None
    wall_s: float | None = None
    error_ratio: float | None = None
    calls: Mapping[str, int] = field(default_factory=dict)
    kernel: str | None = None
    least_speedup: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.calls, Mapping):
            raise Error(f'calls is {self.calls!r}. Give a dict such as {{"module:function": 0}}.')
        limits = {name: limit for name, limit in vars(self).items() if name not in ("calls", "kernel")}
        for name, limit in {**limits, **self.calls}.items():
            if limit is not None and not (isinstance(limit, Real) and float(limit) >= 0):
                raise Error(f"The budget for {name} is {limit!r}. Give a number from 0 up.")
        try:
            re.compile(self.kernel or "")
        except (re.error, TypeError) as error:
            raise Error(f"kernel is {self.kernel!r} ({error}). Give a regular expression.") from None


@dataclass(frozen=True, kw_only=True)
class Limits:
    """What a candidate does not claim to handle. The audit makes up no such input, and reports the limit.

    Args:
        contiguous: It needs dense arrays, so transposed and sliced views are left out.
        aligned: It needs aligned arrays, so views at an odd offset are left out.
        finite: It needs finite values, so NaN and infinities are left out.
        multiple_of: Each size must be a multiple of this, so awkward sizes are rounded up.
        fixed: The names of the sizes that it was written for, or True for all of them and the batch.
        forward_only: It has no backward pass.

    Raises:
        Error: If `multiple_of` is not a whole number from 1 up, or `fixed` is not names.

    Examples:
        >>> from bitforbit import audit
        >>> audit.Candidate(abs, limits=audit.Limits(contiguous=True, fixed="dim")).limits.fixed
        ('dim',)
    """

    contiguous: bool = False
    aligned: bool = False
    finite: bool = False
    multiple_of: int = 1
    fixed: bool | Sequence[str] = ()
    forward_only: bool = False

    def __post_init__(self) -> None:
        whole_number(self.multiple_of, "multiple_of", 1)
        if not isinstance(given := self.fixed, bool):
            names = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
            if not all(isinstance(name, str) for name in names):
                raise Error(f"fixed is {given!r}. Give the names of sizes, or True for all.")
            object.__setattr__(self, "fixed", names)

    def fixes(self, name: str) -> bool:
        """Whether a size is declared fixed.

        Args:
            name: The size's name. An element of a tuple, such as `shape[0]`, is fixed with the tuple.

        Returns:
            True if the audit leaves it alone.
        """
        return (
            self.fixed
            if isinstance(self.fixed, bool)
            else bool({name, name.partition("[")[0]} & {*self.fixed})
        )


@dataclass(frozen=True)
class Candidate:
    """An implementation with declarations about how to call it. References and oracles can be one too.

    Args:
        function: The function to call. A PyTorch module gets the reference's weights.
        setup: A function that runs once in each worker and is timed separately. If `function` is None, it
            returns the function to call.
        device: "cpu", "cuda" or "cuda:N": where the inputs go and the work must happen. NumPy inputs become
            CuPy arrays on a GPU.
        arrays: "numpy", "cupy", "torch" or "jax": the library that the inputs are converted to.
        in_place: Positions of the arguments that it may change. The reference's are compared as results.
        outputs: Positions of the arguments that it must fill. They arrive holding a poison pattern.
        batched: Positions of the arguments whose first axis is a batch, as the results' first axis is.
        budget: Limits on one call.
        finish: A function that turns the result into what is compared. It is not timed.
        limits: The inputs that it does not claim to handle.

    Raises:
        Error: If there is nothing to call, or a declaration is invalid.

    Examples:
        >>> import numpy as np
        >>> from bitforbit import audit
        >>> audit.Candidate(lambda x, out: np.add(x, x, out=out), outputs=[1]).outputs
        (1,)
    """

    function: Callable[..., Any] | None = None
    _: KW_ONLY
    setup: Callable[[], Any] | None = None
    device: str | None = None
    arrays: str | None = None
    in_place: Sequence[int] = ()
    outputs: Sequence[int] = ()
    batched: Sequence[int] = ()
    budget: Budget = field(default_factory=Budget)
    finish: Callable[[Any], Any] | None = None
    limits: Limits = field(default_factory=Limits)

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
        if not isinstance(self.limits, Limits):
            raise Error(f"limits is {self.limits!r}. Give an audit.Limits.")
        object.__setattr__(self, "device", self.device and str(self.device))
        for name in "in_place", "outputs", "batched":
            given = getattr(self, name)
            positions = tuple(given) if isinstance(given, Iterable) else (given,)
            if not all(type(position) is int and position >= 0 for position in positions):
                raise Error(f"{name} is {given!r}. Give the positions of arguments, counted from 0.")
            object.__setattr__(self, name, positions)


def written_arguments(candidate: Candidate) -> tuple[int, ...]:
    return tuple(sorted({*candidate.in_place, *candidate.outputs}))


def set_up(candidate: Candidate) -> Callable[..., Any]:
    """Run the candidate's set-up, and return the function to call."""
    made = candidate.setup() if candidate.setup else None
    function = made if candidate.function is None else candidate.function
    if not callable(function):
        raise TypeError(f"setup returned {type(made).__name__}, and not the function to call")
    return function


def as_candidate(given: object, name: str) -> Candidate:
    if isinstance(given, Candidate):
        return given
    if not callable(given):
        raise Error(f"{name} is of type {type(given).__name__}. Give a callable or an audit.Candidate.")
    return Candidate(given)
