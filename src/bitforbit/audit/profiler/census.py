"""The census: counts of a block's function calls and GPU work, checked against limits."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, NoReturn

from bitforbit.audit.profiler import patch
from bitforbit.audit.profiler.counters import Meter
from bitforbit.audit.tracing import Recorder, Trace, tracing
from bitforbit.core.errors import Error

_GPU_COUNTS: dict[str, Callable[[Trace], int | None]] = {
    "launches": lambda trace: trace.launches,
    "uploads": lambda trace: trace.copies.get("upload"),
    "upload_bytes": lambda trace: trace.copied_bytes.get("upload"),
    "downloads": lambda trace: trace.copies.get("download"),
    "download_bytes": lambda trace: trace.copied_bytes.get("download"),
    "synchronisations": lambda trace: trace.synchronisations,
}
_NOT_TRACED = Trace(unknown="The GPU was not traced. Pass gpu=True, or set a limit on one of its counts.")

_Limits = Mapping[str, float]
_open: set["Census"] = set()


def active() -> bool:
    """Whether a census is open in this process. Times measured meanwhile include its overhead."""
    return bool(_open)


@dataclass(frozen=True)
class Watch:
    """A function for a census to watch, with functions that measure the size of each call.

    If `rows` or `bytes` raises, the program goes on, that count becomes None, and the census has a finding.

    Args:
        target: "module:function", "module:Class.method" or "module:object.method".
        rows: A function that takes the call's arguments, `self` included, and returns a number of rows.
        bytes: A function of the same arguments that returns a number of bytes.

    Raises:
        Error: If `target` is not a string, or `rows` or `bytes` is not callable.

    Examples:
        >>> import numpy as np
        >>> from bitforbit import audit
        >>> with audit.census({"sort": audit.Watch("numpy:sort", rows=len)}) as counts:
        ...     _ = np.sort([3, 1, 2])
        >>> counts.rows
        {'sort': 3}
    """

    target: str
    rows: Callable[..., int] | None = None
    bytes: Callable[..., int] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.target, str):
            raise Error(f"Cannot watch {self.target!r}. Give its name as text: 'module:attribute'.")
        for quantity, size in self._sizes().items():
            if not callable(size):
                raise Error(f"{quantity}={size!r} is no function. Write {quantity}=lambda x: len(x).")

    def _sizes(self) -> dict[str, Callable[..., int]]:
        return {name: size for name, size in (("rows", self.rows), ("bytes", self.bytes)) if size is not None}


class _ByLabel(dict[str, Any]):
    def __missing__(self, label: str) -> NoReturn:
        remedy = patch.hint(str(label), self, "Add it to `watch`; rows and bytes need a `Watch`.")
        raise Error(f"The census has no such count for {label!r}. {remedy}")


class Census:
    """The counts that `census` yields.

    Call counts can be read at any time. GPU counts and findings are available after the block.
    """

    def __init__(self, watches: Mapping[str, Watch], expect: _Limits, budget: _Limits) -> None:
        self._meters = {label: Meter(watch._sizes()) for label, watch in watches.items()}
        # The meter and quantity behind each key of a limit. A label shadows a GPU count's short name.
        self._names: dict[str, tuple[Meter | None, str]] = {
            **{prefix + name: (None, name) for name in _GPU_COUNTS for prefix in ("", "gpu.")},
            **{
                f"{label}.{name}": (meter, name)
                for label, meter in self._meters.items()
                for name in meter.totals
            },
            **{label: (meter, "calls") for label, meter in self._meters.items()},
        }
        self._expect, self._budget = self._checked(expect), self._checked(budget)
        self._recorder: Recorder | None = None
        self._comparisons: list[str] = []

    def _checked(self, limits: Mapping[str, float]) -> dict[str, float]:
        for name, limit in limits.items():
            if name not in self._names:
                remedy = patch.hint(str(name), self._names, f"Choose from {', '.join(self._names)}.")
                raise Error(f"The census counts nothing called {name!r}. {remedy}")
            if not isinstance(limit, Real) or not limit >= 0:
                raise Error(f"The limit on {name!r} is {limit!r}. Give a number, 0 or more.")
        return dict(limits)

    def _limits_gpu(self) -> bool:
        return any(self._names[name][0] is None for name in (*self._expect, *self._budget))

    def _by_label(self, name: str) -> dict[str, Any]:
        meters = self._meters.items()
        return _ByLabel({label: meter.totals[name] for label, meter in meters if name in meter.totals})

    @property
    def calls(self) -> dict[str, int]:
        """The number of calls, by label."""
        return self._by_label("calls")

    @property
    def seconds(self) -> dict[str, float]:
        """Host wall time in seconds by label, summed over threads. Recursive calls are timed once.

        It does not wait for the GPU and includes the cost of watching, so it is not a benchmark.
        """
        return self._by_label("seconds")

    @property
    def rows(self) -> dict[str, int | None]:
        """The total of `Watch.rows` by label, or None where that function raised."""
        return self._by_label("rows")

    @property
    def bytes(self) -> dict[str, int | None]:
        """The total of `Watch.bytes` by label, or None where that function raised."""
        return self._by_label("bytes")

    @property
    def trace(self) -> Trace:
        """The GPU trace of the block. It is unknown if the GPU was not traced."""
        return self._recorder.trace if self._recorder else _NOT_TRACED

    @property
    def gpu(self) -> dict[str, int | None]:
        """The GPU counts, each None if the trace is unknown.

        The keys are "launches", "uploads", "upload_bytes", "downloads", "download_bytes" and
        "synchronisations".
        """
        return _ByLabel({name: count(self.trace) for name, count in _GPU_COUNTS.items()})

    @property
    def findings(self) -> tuple[str, ...]:
        """A sentence for each limit that was missed or could not be checked, and each failed `compare`."""
        if self in _open:
            raise Error("The census has no verdict while it is open. Ask after its block.")
        findings = [
            f"The {quantity} of {label!r} are unknown: their function raised {failure}"
            for label, meter in self._meters.items()
            for quantity, failure in meter.failures.items()
        ]
        for limits, exact in (self._expect, True), (self._budget, False):
            for name, limit in limits.items():
                meter, quantity = self._names[name]
                count = meter.totals[quantity] if meter else self.gpu[quantity]
                wanted = f"{limit:,} expected" if exact else f"a budget of {limit:,}"
                if count is None:
                    reason = "" if meter else f" {self.trace.unknown}"
                    findings.append(f"{name}: unknown, against {wanted}.{reason}")
                elif count > limit or (exact and count < limit):
                    findings.append(f"{name}: {round(count, 6):,}, against {wanted}.")
        return (*findings, *self._comparisons)

    @property
    def ok(self) -> bool:
        """Whether there are no findings. A limit that could not be checked does not pass."""
        return not self.findings

    def require(self) -> None:
        """Raise if the census has findings.

        Raises:
            Error: With the findings, if there are any.
        """
        if findings := self.findings:
            lines = "".join(f"\n  {finding}" for finding in findings)
            raise Error(f"The census failed:{lines}\nChange the code, or the limits if they are out of date.")

    def compare(self, result: Any, rerun: Callable[[], Any]) -> bool:
        """Check that watching did not change a result. A difference becomes a finding.

        Args:
            result: What the code returned inside the block.
            rerun: A function that runs the same code again. After a difference it is called once more, to
                tell an effect of watching from code that is not repeatable.

        Returns:
            Whether `rerun()` gave the same bits as `result`.

        Raises:
            Error: If any census is still open.
        """
        from bitforbit.audit.data.trees import freeze

        if active():
            raise Error("While a census is open, no run is uninstrumented. Compare after its block.")
        watched = freeze(result).digest  # First, because the next run may write into the same arrays.
        unwatched = freeze(rerun()).digest
        if watched != unwatched:
            self._comparisons.append(
                "The result differs from an uninstrumented run's, so these counts may not describe that run."
                if freeze(rerun()).digest == unwatched
                else "The result cannot be compared: two uninstrumented runs differ from each other."
            )
        return watched == unwatched

    def __repr__(self) -> str:
        gpu = f", gpu={'unknown' if self.trace.unknown else self.gpu}" if self._recorder else ""
        return f"Census(calls={self.calls}{gpu}, {'open' if self in _open else f'ok={self.ok}'})"


@contextlib.contextmanager
def census(
    watch: Mapping[str, str | Watch] | None = None,
    *,
    expect: Mapping[str, float] | None = None,
    budget: Mapping[str, float] | None = None,
    gpu: bool = False,
    device: int = 0,
) -> Iterator[Census]:
    """Count calls of functions and methods, in every thread, inside a `with` block.

    A missed limit raises nothing: see `Census.ok`, `Census.findings` and `Census.require`. Censuses may nest
    or overlap, and everything is restored however the block ends. An unchecked limit is a finding too.

    A function is counted under every module-level name, and a method on its class's subclasses too. Watch
    `__init__` to count constructions. Builtins, ufuncs and compiled functions work, `kernel[grid](...)`
    included. A generator or coroutine counts once, and is timed only while it runs.

    A census misses calls through an earlier reference that is kept in a closure or a dict, calls inside
    compiled code or another process, and attributes such as `np.add.reduce`. It rejects methods of built-in
    types. Inside the block the name refers to a wrapper, which code that tests it with `is`, or compiles its
    callers, may notice: `Census.compare` shows whether the result changed.

    Args:
        watch: The functions to watch, by label. Each is a `Watch` or its target, such as "numpy:sort".
        expect: Exact counts. A key is a label (its calls), "label.seconds", "label.rows", "label.bytes", or a
            key of `Census.gpu`. Write "gpu.uploads" if a label has the same name as a GPU count.
        budget: Upper limits, with the same keys as `expect`.
        gpu: Whether to trace the GPU even if no limit needs it.
        device: The index of the GPU on which a test kernel checks that tracing works.

    Yields:
        The counts.

    Raises:
        Error: If a target cannot be found or replaced, or a limit is invalid.

    Examples:
        >>> import numpy as np
        >>> from bitforbit import audit
        >>> with audit.census({"eye": "numpy:eye"}, budget={"eye": 1}) as counts:
        ...     _ = np.eye(2), np.eye(3)
        >>> counts.findings
        ('eye: 2, against a budget of 1.',)
    """
    for name, given in ("watch", watch), ("expect", expect), ("budget", budget):
        if not isinstance(given, Mapping | None) or not all(isinstance(key, str) for key in given or ()):
            raise Error(f"{name}={given!r} is not keyed by label. Write {name}={{'label': ...}}.")
    targets = (watch or {}).items()
    watches = {label: target if isinstance(target, Watch) else Watch(target) for label, target in targets}
    counts = Census(watches, expect or {}, budget or {})
    owners = {label: patch.resolve(watched.target) for label, watched in watches.items()}
    with contextlib.ExitStack() as stack:
        _open.add(counts)
        stack.callback(_open.discard, counts)
        if gpu or counts._limits_gpu():
            counts._recorder = stack.enter_context(tracing(device))
        for label, meter in counts._meters.items():
            stack.enter_context(patch.watching(*owners[label], watches[label].target, meter))
        # Only now, because setting up and restoring may themselves call what is watched.
        for meter in counts._meters.values():
            meter.open = True
        try:
            yield counts
        finally:
            for meter in counts._meters.values():
                meter.open = False
