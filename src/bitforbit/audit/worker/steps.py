"""In a worker: stepped code, followed step by step. Most steps leave only their digests."""

import inspect
import itertools
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from bitforbit.audit.data.inputs import Case
from bitforbit.audit.data.trees import Value, freeze
from bitforbit.audit.gpu import driver
from bitforbit.audit.worker.runner import Runner, users_code

_REPLY_EVERY_S = 0.5
_MAX_KEPT_BYTES, _MAX_KEPT_STEPS = 64 << 20, 2000
_GROWTH = 1.3  # of the distance between the steps that are kept after that


def _states(runner: Runner, case: Case) -> Iterator[Any]:
    """A generator yields its states. A function's results replace its first arguments."""
    placed = runner.place(case)
    while True:
        with users_code():
            result = runner.function(*placed.arguments)
        if inspect.isgenerator(result):
            break
        yield runner.observation(placed, result)
        if result is not None:
            results = tuple(result) if isinstance(result, tuple | list) else (result,)
            if placed.arguments and isinstance(placed.arguments[0], tuple | list):
                results = (result,)
            placed.arguments = (*results, *placed.arguments[len(results) :])
    while True:
        with users_code():
            state = next(result, placed)
        if state is placed:
            return
        yield runner.observation(placed, state)


class Stepper:
    """Given the reference's steps, it keeps the arrays of those that differ: all at first, then ever fewer,
    and always where an array first differs, and the last. Otherwise it keeps the steps that are named."""

    def __init__(
        self, runner: Runner, case: Case, steps: int, expected: Sequence[Value] | None, named: frozenset[int]
    ) -> None:
        self._states = enumerate(itertools.islice(_states(runner, case), steps))
        self._store, self._expected, self._named = runner.store, expected, named
        self._diverged: set[str] = set()
        self._kept = self._kept_bytes = self._next = 0
        self._gap = 1.0

    def _keeps(self, step: int, value: Value) -> bool:
        if self._expected is None or step >= len(self._expected):
            return step in self._named
        differing = {each.path for each in set(value.leaves) - set(self._expected[step].leaves)}
        news, self._diverged = differing - self._diverged, self._diverged | differing
        if not (news or (differing and (step >= self._next or step + 1 == len(self._expected)))):
            return False
        self._kept, self._kept_bytes = self._kept + 1, self._kept_bytes + value.nbytes
        if self._kept > _MAX_KEPT_STEPS or self._kept_bytes > _MAX_KEPT_BYTES:
            self._gap *= _GROWTH
        self._next = step + int(self._gap)
        return True

    def advance(self) -> list[tuple[Value, bool]]:
        """The next steps, each with whether its arrays were kept. None are left when it is empty."""
        found, until = [], time.monotonic() + _REPLY_EVERY_S
        for step, state in self._states:
            with users_code():
                driver.synchronize()
            value = freeze(state, "state")
            keeps = self._keeps(step, value)
            found.append((self._store.put(value) if keeps else replace(value, arrays=()), keeps))
            if time.monotonic() > until:
                break
        return found
