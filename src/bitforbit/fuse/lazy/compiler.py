"""Decides how a function's graphs are compiled, and tells the user when that is slow."""

import time
import warnings
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from bitforbit.fuse.lazy.tape import Entry
from bitforbit.fuse.runtime import executor
from bitforbit.fuse.tracer.trace import Trace

SLOW_SECONDS = 10.0
COMPILING_CALLS = 12  # A function that has compiled in so many calls keeps compiling.
_VARIANTS = 2  # Of one family, that get kernels of their own at once.
_FAMILIES = 32
_WORTH_COMPILING = 300_000_000  # Elements, which take about as long to compute as a kernel does to compile.
_MAX_SEGMENTS = 1024
_MAX_COMPARED = 1000


@dataclass
class Outline:
    """What a graph was made from."""

    family: int = 0  # Equal for graphs that differ only in lengths, offsets and constants.
    work: int = 0
    lines: Counter[str] = field(default_factory=Counter)
    operations: list[tuple[Hashable, str]] = field(default_factory=list)  # The first, with their lines.

    def add(self, entry: Entry) -> None:
        self.family, self.work = hash((self.family, entry.form.family)), self.work + entry.form.work
        self.lines[entry.line] += 1
        if len(self.operations) < _MAX_COMPARED:
            self.operations.append(((entry.form, *(place[1:3] for place in entry.operands)), entry.line))


class Compiler:
    """One function's kernels.

    A graph usually gets kernels made for its very shapes. When graphs keep coming with other offsets or
    lengths, they share general kernels that take those at run time, until one has done enough work to pay for
    its own. Both have the same bits.
    """

    def __init__(self, name: str, threads: int | None) -> None:
        self._name, self._threads = name, threads
        self._workspaces: list[executor.Workspace] = []
        self._variants: Counter[int] = Counter()
        self._said: set[str] = set()
        self._previous = Outline()
        self._compiling_calls, self._seconds = 0, 0.0
        self.segments: dict[tuple, list[tuple[Trace, executor.Runner]]] = {}
        self.blocks: dict[Any, Any] = {}  # What `replays` knows of each.

    def begin_call(self) -> None:
        self._seconds = 0.0

    def keep(self, key: tuple, trace: Trace, runner: executor.Runner) -> None:
        if len(self.segments) >= _MAX_SEGMENTS:
            self.segments.pop(next(iter(self.segments)), None)
        self.segments[key] = [(trace, runner), *self.segments.get(key, ())[:7]]

    def runner(self, trace: Trace, outline: Outline | None) -> executor.Runner:
        if outline is None:
            return self._compiled(trace, Outline(), False)
        is_new = outline.family not in self._variants
        is_common = (
            len(self._variants) >= _FAMILIES if is_new else self._variants[outline.family] >= _VARIANTS
        )
        if outline.work >= _WORTH_COMPILING or not is_common:
            self._variants[outline.family] += 1
            return self._compiled(trace, outline, False)
        run, owed = self._compiled(trace, outline, True), _WORTH_COMPILING

        def general(arrays: tuple, scalars: tuple) -> Any:
            nonlocal run, owed
            if 0 < owed <= outline.work:
                run = self._compiled(trace, outline, False)
            owed -= outline.work
            return run(arrays, scalars)

        return general

    def _compiled(self, trace: Trace, outline: Outline, general: bool) -> executor.Runner:
        start, loaded = time.perf_counter(), executor.kernels_loaded()
        runner = executor.runner(trace, self._threads, self._workspaces, general)
        if executor.kernels_loaded() > loaded:
            self._compiling_calls += not self._seconds
            self._seconds += time.perf_counter() - start
            if self._compiling_calls >= COMPILING_CALLS:
                self._say(
                    "often",
                    f"has compiled kernels in {COMPILING_CALLS} calls, and keeps doing so",
                    self._first_change(outline),
                    "What it computes there, or the arrays' types or ranks, differ from call to call",
                )
            if self._seconds > SLOW_SECONDS:
                self._say(
                    "slow",
                    f"has been compiling for over {SLOW_SECONDS:g} seconds",
                    next((line for line, _ in outline.lines.most_common(1)), ""),
                    "Most of its operations come from there. Later runs find the kernels on disk",
                )
        self._previous = outline
        return runner

    def _first_change(self, outline: Outline) -> str:
        before, now = self._previous.operations, outline.operations
        changed = (line for i, (what, line) in enumerate(now) if i >= len(before) or before[i][0] != what)
        return next(changed, now[-1][1] if now else "")

    def _say(self, topic: str, what: str, line: str, why: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            where = f", because of {line}. {why}" if line else ""
            warnings.warn(f"{self._name} {what}{where}.", RuntimeWarning, stacklevel=1)
