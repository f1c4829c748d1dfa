"""What a worker does with one implementation. It calls, copies and hashes; the parent alone judges."""

import contextlib
import hashlib
import inspect
import itertools
import os
import pickle
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from bitforbit.audit.candidate import Candidate
from bitforbit.audit.data import inputs
from bitforbit.audit.data.frameworks import framework_of
from bitforbit.audit.data.inputs import Case, Inputs
from bitforbit.audit.data.store import Store
from bitforbit.audit.data.trees import Value, freeze, mapped
from bitforbit.audit.gpu import driver
from bitforbit.audit.worker import memory
from bitforbit.audit.worker.arguments import Placed, destination
from bitforbit.core.devices import index_of
from bitforbit.core.errors import Error

_DELAY_MS = 30
_RECALLED_BYTES = range(1 << 16, 1 << 26)  # Less is hashed at once, and more would stay long on disk.
_MAX_RECALLED_LEAVES = 16
_MAX_SOURCE_BYTES = 1 << 23


class Raised(Exception):
    """The user's code raised. The arguments are one line about it, and the traceback."""


@contextlib.contextmanager
def users_code() -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        frames = [each for each in traceback.extract_tb(error.__traceback__) if not _is_ours(each.filename)]
        place = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
        line = " ".join(traceback.format_exception_only(error)[-1].split())[:400]
        raise Raised(line + place, "".join(traceback.format_exception(error))[-4000:]) from None


def _is_ours(file: str) -> bool:
    return Path(file).is_relative_to(Path(__file__).parents[1]) or file == contextlib.__file__


@dataclass(frozen=True)
class Outcome:
    output: Value
    seconds: float  # until the device was idle
    cpu_s: float
    changed: tuple[str, ...] = ()  # inputs that it had no right to change
    as_asked: bool = True  # false if the poison, the old addresses or the stream's delay could not be had
    peaks: memory.Peaks = field(default_factory=memory.Peaks)


def _wait(result: Any) -> None:
    if jax := sys.modules.get("jax"):
        jax.block_until_ready(result)
    driver.synchronize()


@contextlib.contextmanager
def _loaded_cores() -> Iterator[None]:
    """Threads that compete for the cores and for Python's lock, and so shake a race's order."""
    stop, interval, data = threading.Event(), sys.getswitchinterval(), bytes(1 << 16)

    def churn() -> None:
        while not stop.is_set():
            hashlib.sha256(data)

    threads = [threading.Thread(target=churn, daemon=True) for _ in range(min(os.cpu_count() or 1, 8))]
    sys.setswitchinterval(1e-5)
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stop.set()
        for thread in threads:
            thread.join()
        sys.setswitchinterval(interval)


class Runner:
    candidate: Candidate
    function: Callable[..., Any]

    def __init__(self, store: Store) -> None:
        self.store, self.most_yields = store, 0
        self._held: list[tuple[Placed, Any, Value]] = []
        self._standing: Placed | None = None
        self._sources: dict[Case, Placed] = {}  # of its values; no call ever gets them
        self._recalled: dict[Case, Value] = {}  # a timed result of each draw, with its files mapped
        self._meddles = False  # with inputs, which then have to be restored between timed calls

    def load(self, payload: Path, device: str, observed: tuple[int, ...], filled: tuple[int, ...]) -> None:
        """`observed` are the arguments that the reference changes, and `filled` those that it only writes."""
        with ThreadPoolExecutor(1) as beside, users_code():
            # Opening a GPU takes about a third as long as importing PyTorch, and needs no lock of Python's.
            opened = None if device == "cpu" else beside.submit(driver.open_context, index_of(device))
            with memory.uncollected():
                self.candidate = pickle.loads(payload.read_bytes())
                if self.candidate.arrays:
                    __import__(self.candidate.arrays)
        if opened and not opened.result():
            raise Error(f"Device {device!r} cannot be used: no such NVIDIA GPU was found. Check nvidia-smi.")
        self.observed, self.filled = observed, (*filled, *self.candidate.outputs)
        self.writable = (*observed, *self.candidate.written)

    def set_up(self) -> float:
        started = time.perf_counter()
        with users_code():
            self.function = self.candidate.prepared()
            driver.synchronize()
        return time.perf_counter() - started

    def begin(self, most_yields: int) -> None:
        """Start a check."""
        self.most_yields, self._held, self._standing = most_yields, [], None
        self._sources, self._recalled = {}, {}

    def import_libraries(self, names: Iterable[str]) -> None:
        """Those that its inputs will probably need. It comes after the set-up, which may configure them."""
        for name in names:
            if not (self.candidate.arrays or name in sys.modules):
                with memory.uncollected():
                    __import__(name)

    def open_devices(self, case: Case) -> None:
        """What placing a case would do first, and what a worker can do while it waits."""
        for framework, device in {destination(each, self.candidate) for each in case.inputs.arrays}:
            framework.upload(np.zeros(1, np.uint8), device)

    def evaluate(self, payload: bytes, with_function: bool) -> Any:
        with users_code():
            return pickle.loads(payload)(*([self.function] if with_function else []))

    def draw(self, payload: Path, seed: int, draw: int, size: Mapping[str, int]) -> Inputs:
        with users_code():
            factory = pickle.loads(payload.read_bytes())
            arguments = factory(inputs.seeded(seed, draw), **size)
            _wait(arguments)
        return inputs.stored(arguments, self.store)

    def gpus(self) -> dict[int, str]:
        return {each.index: each.name for each in driver.contexts()}

    def place(self, case: Case, poison: int | None = None) -> Placed:
        placed = Placed(case, self.candidate, self.store, self.filled, poison)
        driver.synchronize()
        return placed

    def _in_old_place(self, case: Case) -> tuple[Placed, bool]:
        fresh = self._sources.pop(case, None) or self.place(case)
        if not (reused := bool(self._standing and self._standing.take_values_of(fresh))):
            self._standing = fresh
        elif case.nbytes <= _MAX_SOURCE_BYTES:
            self._sources[case] = fresh
        driver.synchronize()
        assert self._standing
        return self._standing, reused

    def invoke(self, arguments: tuple[Any, ...]) -> Any:
        result = self.function(*arguments)
        if self.most_yields and inspect.isgenerator(result):
            return next(iter(deque(itertools.islice(result, self.most_yields), 1)), None)
        return result

    def observation(self, placed: Placed, result: Any) -> Any:
        """What is compared: the result, with any arguments that are changed in place."""
        if self.candidate.finish:
            with users_code():
                result = self.candidate.finish(result)
        if self.observed:
            return {"returned": result, **{f"argument {i}": placed.arguments[i] for i in self.observed}}
        if result is None and (written := [placed.arguments[i] for i in self.candidate.written]):
            return written[0] if len(written) == 1 else tuple(written)
        return result

    def _timed(self, placed: Placed) -> tuple[Any, float, float]:
        arguments = placed.arguments
        with users_code():
            cpu, started = time.process_time(), time.perf_counter()
            result = self.invoke(arguments)
            _wait(result)
            seconds = time.perf_counter() - started
        return result, seconds, time.process_time() - cpu

    def _outcome(self, placed: Placed, value: Value, times: list[float], **more: Any) -> Outcome:
        changed = tuple(placed.changed(self.writable))
        self._meddles |= bool(changed)
        return Outcome(self.store.put(value), times[0], times[1], changed, **more)

    def call(self, case: Case, how: str = "") -> Outcome:
        """One call. `how` may be "held", "measured" (and held), "in old place" or "under load"."""
        placed, as_asked = self._in_old_place(case) if how == "in old place" else (self.place(case), True)
        manner = {"measured": memory.measured, "under load": _loaded_cores}.get(how, contextlib.nullcontext)
        with manner() as peaks:
            result, *times = self._timed(placed)
        observation = self.observation(placed, result)
        value = freeze(observation, long_double=case.variation in ("wide", "widest"))
        outcome = self._outcome(placed, value, times, as_asked=as_asked, peaks=peaks or memory.Peaks())
        if how in ("held", "measured"):
            self._held.append((placed, observation, outcome.output))
        return outcome

    def release(self) -> list[str]:
        """The parts of held results that are no longer as they were when their call returned."""
        held, self._held, changed = self._held, [], []
        for _, observation, then in held:
            try:
                now = freeze(observation)
            except RuntimeError as error:  # PyTorch and JAX refuse to read a buffer that they have reused.
                changed.append(f"an earlier result ({str(error)[:100]})")
            else:
                changed += [each.path for each in then.leaves if each not in now.leaves]
        return sorted(set(changed))

    def call_poisoned(self, case: Case, byte: int, sizes: list[int]) -> Outcome:
        placed = self.place(case, byte)
        with memory.poisoned(byte, sizes) as works:
            result, *times = self._timed(placed)
        on_gpu_with_jax = any(each.framework.name == "jax" for each in placed.arrays) and bool(self.gpus())
        value = freeze(self.observation(placed, result))
        return self._outcome(placed, value, times, as_asked=works and not on_gpu_with_jax)

    def call_in_stream(self, stale: Case, case: Case, byte: int) -> Outcome | None:
        """Deliver the inputs late and take the results at once, both in stream order, as a caller may."""
        placed, fresh = self.place(stale), self.place(case)

        def cloned(_: str, each: Any) -> Any:
            framework = framework_of(each)
            return framework.clone(each) if framework and framework.is_plain(each) else each

        with users_code():  # Loading a kernel or growing a pool would wait for the device.
            mapped(self.observation(placed, self._timed(placed)[0]), cloned)
        if not placed.take_values_of(self.place(stale)):
            return None
        with memory.poisoned(byte, []):
            for context in driver.contexts():
                context.delay(_DELAY_MS)
            if not placed.take_values_of(fresh):
                return None
            with users_code():
                result = self.invoke(placed.arguments)
                observation = mapped(self.observation(placed, result), cloned)
                _wait(result)
        return self._outcome(placed, freeze(observation), [0.0, 0.0])

    def burst(self, case: Case, calls: int, mode: str) -> list[Outcome]:
        """Timed calls, each with its output. `mode` is "warm", "cold" or "stream"."""
        placed, outcomes = self._in_old_place(case)[0], []
        for call in range(calls):
            if call and (self.writable or self._meddles):
                placed = self._in_old_place(case)[0]
            if mode == "cold":
                memory.evict_caches()
            if mode == "stream":
                context = driver.contexts()[0]
                with users_code():
                    context.mark(0)
                    result = self.invoke(placed.arguments)
                    context.mark(1)
                    _wait(result)
                times = [context.marked_s(), 0.0]
            else:
                result, *times = self._timed(placed)
            value = freeze(self.observation(placed, result), like=self._recalled.get(case))
            del result
            if call + 1 < calls:
                outcomes.append(Outcome(self.store.put(value), times[0], times[1]))
            else:
                outcomes.append(self._outcome(placed, value, times))
            self._recall(case, outcomes[-1].output)
        return outcomes

    def _recall(self, case: Case, output: Value) -> None:
        fits = output.nbytes in _RECALLED_BYTES and len(output.leaves) <= _MAX_RECALLED_LEAVES
        if fits and case not in self._recalled:
            self._recalled[case] = replace(output, arrays=tuple(map(self.store.get, output.leaves)))
