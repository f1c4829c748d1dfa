"""Runs iterated code step by step. For most steps only the digests are kept."""

import inspect
import itertools
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from bitforbit.audit.data.inputs import Case
from bitforbit.audit.data.trees import Value, freeze
from bitforbit.audit.gpu import driver
from bitforbit.audit.worker.exceptions import user_code
from bitforbit.audit.worker.runner import Runner

_REPLY_EVERY_S = 0.5
_MAX_KEPT_BYTES, _MAX_KEPT_STEPS = 64 << 20, 2000
_GROWTH = 1.3  # of the distance between the steps that are kept after that


def _states(runner: Runner, case: Case) -> Iterator[Any]:
    """A generator yields its states. A function's results replace its first arguments."""
    placed = runner.place(case)
    runner.reset(placed)
    while True:
        with user_code():
            result = runner.function(*placed.arguments)
        if inspect.isgenerator(result):
            break
        yield runner.compared_output(placed, result)
        if result is not None:
            results = tuple(result) if isinstance(result, tuple | list) else (result,)
            if placed.arguments and isinstance(placed.arguments[0], tuple | list):
                results = (result,)
            placed.arguments = (*results, *placed.arguments[len(results) :])
    while True:
        with user_code():
            state = next(result, placed)
        if state is placed:
            return
        yield runner.compared_output(placed, state)


class Stepper:
    """Steps through the code, and stores the arrays of some steps.

    Given the reference's steps, it stores those that differ: all at first, then at growing intervals, and
    always the last and the first at which each array differs. Otherwise it stores the steps in `keep`.
    """

    def __init__(
        self, runner: Runner, case: Case, steps: int, expected: Sequence[Value] | None, keep: frozenset[int]
    ) -> None:
        self._states = enumerate(itertools.islice(_states(runner, case), steps))
        self._store, self._expected, self._keep = runner.store, expected, keep
        self._diverged: set[str] = set()
        self._kept = self._kept_bytes = self._next = 0
        self._gap = 1.0

    def _should_keep(self, step: int, value: Value) -> bool:
        if self._expected is None or step >= len(self._expected):
            return step in self._keep
        differing = {leaf.path for leaf in set(value.leaves) - set(self._expected[step].leaves)}
        newly_differing, self._diverged = differing - self._diverged, self._diverged | differing
        if not (newly_differing or (differing and (step >= self._next or step + 1 == len(self._expected)))):
            return False
        self._kept, self._kept_bytes = self._kept + 1, self._kept_bytes + value.nbytes
        if self._kept > _MAX_KEPT_STEPS or self._kept_bytes > _MAX_KEPT_BYTES:
            self._gap *= _GROWTH
        self._next = step + int(self._gap)
        return True

    def advance(self) -> list[tuple[Value, bool]]:
        """Return the next states, each with whether its arrays were stored. The list is empty at the end."""
        states, until = [], time.monotonic() + _REPLY_EVERY_S
        for step, state in self._states:
            with user_code():
                driver.synchronize()
            value = freeze(state, "state")
            keeps = self._should_keep(step, value)
            states.append((self._store.put(value) if keeps else replace(value, arrays=()), keeps))
            if time.monotonic() > until:
                break
        return states
