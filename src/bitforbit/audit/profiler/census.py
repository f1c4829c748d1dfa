"""The census: how often a block of code called what, and what it gave the GPU to do."""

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

_open: set["Census"] = set()


def active() -> bool:
    """Whether a census is open in this process. While one is, no time is fit for a benchmark."""
    return bool(_open)


@dataclass(frozen=True)
class Watch:
    """`rows` and `bytes` get the arguments of each call, `self` included, and return a whole number."""

    target: str  # "module:function" or "module:Class.method"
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
    """What `census` counted. Calls can be read at any time; the GPU's counts and the verdict at the end."""

    def __init__(
        self, watches: Mapping[str, Watch], expect: Mapping[str, float], budget: Mapping[str, float]
    ) -> None:
        self._meters = {label: Meter(watch._sizes()) for label, watch in watches.items()}
        # Where each name that a limit may use is counted. A label hides a GPU count's short name.
        self._names: dict[str, tuple[Meter | None, str]] = {
            **{prefix + name: (None, name) for name in _GPU_COUNTS for prefix in ("", "gpu.")},
            **{f"{label}.{name}": (it, name) for label, it in self._meters.items() for name in it.totals},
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
        return _ByLabel({label: it.totals[name] for label, it in self._meters.items() if name in it.totals})

    @property
    def calls(self) -> dict[str, int]:
        return self._by_label("calls")

    @property
    def seconds(self) -> dict[str, float]:
        """On the host's clock, summed over threads. A recursive call is part of the outermost one."""
        return self._by_label("seconds")

    @property
    def rows(self) -> dict[str, int | None]:
        """None where the function that measures them failed."""
        return self._by_label("rows")

    @property
    def bytes(self) -> dict[str, int | None]:
        return self._by_label("bytes")

    @property
    def trace(self) -> Trace:
        return self._recorder.trace if self._recorder else _NOT_TRACED

    @property
    def gpu(self) -> dict[str, int | None]:
        """Launches, uploads, downloads, their bytes and synchronisations; None where `trace` is unknown."""
        return _ByLabel({name: count(self.trace) for name, count in _GPU_COUNTS.items()})

    @property
    def findings(self) -> tuple[str, ...]:
        """Each limit that was missed or could not be checked, and each result that differed."""
        if self in _open:
            raise Error("The census has no verdict while it is open. Ask after its block.")
        found = [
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
                    why = "" if meter else f" {self.trace.unknown}"
                    found.append(f"{name}: unknown, against {wanted}.{why}")
                elif count > limit or (exact and count < limit):
                    found.append(f"{name}: {round(count, 6):,}, against {wanted}.")
        return (*found, *self._comparisons)

    @property
    def ok(self) -> bool:
        """Every limit was checked and held. An unknown count is no pass."""
        return not self.findings

    def require(self) -> None:
        """Raise the findings, if there are any."""
        if findings := self.findings:
            lines = "".join(f"\n  {finding}" for finding in findings)
            raise Error(f"The census failed:{lines}\nChange the code, or the limits if they are out of date.")

    def compare(self, result: Any, rerun: Callable[[], Any]) -> bool:
        """Whether `result` has the bits that `rerun()` gives unwatched. If not, that is a finding."""
        from bitforbit.audit.data.trees import freeze

        if active():
            raise Error(
                "While a census is open, no run is uninstrumented. Compare after every block has ended."
            )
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
    """Count the calls of functions and methods, in every thread, during a block.

    `expect` holds exact counts and `budget` upper limits. Their keys are a label, for its calls;
    "label.seconds", "label.rows" or "label.bytes"; or a key of `Census.gpu`. The GPU is traced if a limit
    needs it or `gpu` is true. A miss raises nothing: see `ok`, `findings` and `require`.
    """
    for name, given in ("watch", watch), ("expect", expect), ("budget", budget):
        if not isinstance(given, Mapping | None) or not all(isinstance(key, str) for key in given or ()):
            raise Error(f"{name}={given!r} is not keyed by label. Write {name}={{'label': ...}}.")
    watches = {label: it if isinstance(it, Watch) else Watch(it) for label, it in (watch or {}).items()}
    counted = Census(watches, expect or {}, budget or {})
    places = {label: patch.resolve(each.target) for label, each in watches.items()}
    with contextlib.ExitStack() as stack:
        _open.add(counted)
        stack.callback(_open.discard, counted)
        if gpu or counted._limits_gpu():
            counted._recorder = stack.enter_context(tracing(device))
        for label, meter in counted._meters.items():
            stack.enter_context(patch.watching(*places[label], watches[label].target, meter))
        # Only now, because setting up and restoring may themselves call what is watched.
        for meter in counted._meters.values():
            meter.open = True
        try:
            yield counted
        finally:
            for meter in counted._meters.values():
                meter.open = False
