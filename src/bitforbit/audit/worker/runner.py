"""Runs one implementation in a worker: it calls, copies and hashes. The parent gives the verdicts."""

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

from bitforbit.audit.candidate import Candidate, set_up, written_arguments
from bitforbit.audit.data import inputs
from bitforbit.audit.data.frameworks import framework_of
from bitforbit.audit.data.inputs import Case, Inputs
from bitforbit.audit.data.store import Store
from bitforbit.audit.data.trees import Value, freeze, map_leaves
from bitforbit.audit.gpu import driver
from bitforbit.audit.worker import memory
from bitforbit.audit.worker.arguments import PlacedArguments, destination
from bitforbit.core.devices import index_of
from bitforbit.core.errors import Error

_DELAY_MS = 30
_CACHED_OUTPUT_BYTES = range(1 << 16, 1 << 26)  # Smaller ones hash quickly; larger ones would fill the disk.
_MAX_CACHED_LEAVES = 16
_MAX_CACHED_INPUT_BYTES = 1 << 23


class UserCodeError(Exception):
    """The user's code raised. The arguments are a one-line summary and the traceback."""


@contextlib.contextmanager
def user_code() -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_foreign(frame.filename)]
        place = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
        line = " ".join(traceback.format_exception_only(error)[-1].split())[:400]
        raise UserCodeError(line + place, "".join(traceback.format_exception(error))[-4000:]) from None


def _is_foreign(file: str) -> bool:
    """Whether a frame's file lies outside the audit package, and so may be blamed for an exception."""
    return not Path(file).is_relative_to(Path(__file__).parents[1]) and file != contextlib.__file__


@dataclass(frozen=True)
class CallRecord:
    output: Value
    seconds: float  # until the device was idle
    cpu_s: float
    changed: tuple[str, ...] = ()  # inputs that it changed without declaring so
    arranged: bool = True  # false if the poisoned memory or the old addresses could not be arranged
    peaks: memory.Peaks = field(default_factory=memory.Peaks)


def _wait(result: Any) -> None:
    if jax := sys.modules.get("jax"):
        jax.block_until_ready(result)
    driver.synchronize()


@contextlib.contextmanager
def _cpu_load() -> Iterator[None]:
    """Run threads that compete for the cores and the GIL, to change the outcome of data races."""
    stop, interval, data = threading.Event(), sys.getswitchinterval(), bytes(1 << 16)

    def spin() -> None:
        while not stop.is_set():
            hashlib.sha256(data)

    threads = [threading.Thread(target=spin, daemon=True) for _ in range(min(os.cpu_count() or 1, 8))]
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
        self.store, self.max_yields = store, 0
        self._kept: list[tuple[PlacedArguments, Any, Value]] = []
        self._fixed_arguments: PlacedArguments | None = None
        self._cached_inputs: dict[Case, PlacedArguments] = {}  # to restore values from; never passed on
        self._cached_outputs: dict[Case, Value] = {}  # one timed output of each draw, memory-mapped
        self._changes_inputs = False  # If so, they are restored between timed calls.

    def load(self, payload: Path, device: str, in_place: tuple[int, ...], filled: tuple[int, ...]) -> None:
        """Unpickle the candidate. The reference changes `in_place`, and only writes `filled`."""
        with ThreadPoolExecutor(1) as background, user_code():
            # Opening a GPU is slow and releases the GIL, so it overlaps with the imports.
            opened = None if device == "cpu" else background.submit(driver.open_context, index_of(device))
            with memory.gc_paused():
                self.candidate = pickle.loads(payload.read_bytes())
                if self.candidate.arrays:
                    __import__(self.candidate.arrays)
        if opened and not opened.result():
            raise Error(f"Device {device!r} cannot be used: no such NVIDIA GPU was found. Check nvidia-smi.")
        self.in_place, self.filled = in_place, (*filled, *self.candidate.outputs)
        self.writable = (*in_place, *written_arguments(self.candidate))

    def set_up(self) -> float:
        started = time.perf_counter()
        with user_code():
            self.function = set_up(self.candidate)
            driver.synchronize()
        return time.perf_counter() - started

    def begin(self, max_yields: int) -> None:
        """Forget the state of the previous audit."""
        self.max_yields, self._kept, self._fixed_arguments = max_yields, [], None
        self._cached_inputs, self._cached_outputs = {}, {}

    def import_libraries(self, names: Iterable[str]) -> None:
        """Import the inputs' likely libraries. This follows the set-up, which may configure them."""
        for name in names:
            if not (self.candidate.arrays or name in sys.modules):
                with memory.gc_paused():
                    __import__(name)

    def open_devices(self, case: Case) -> None:
        """Initialise the libraries and devices that a case needs, while the worker is otherwise idle."""
        for framework, device in {destination(array, self.candidate) for array in case.inputs.arrays}:
            framework.upload(np.zeros(1, np.uint8), device)

    def evaluate(self, payload: bytes, with_function: bool) -> Any:
        with user_code():
            return pickle.loads(payload)(*([self.function] if with_function else []))

    def draw(self, payload: Path, seed: int, draw: int, size: Mapping[str, int]) -> Inputs:
        with user_code():
            factory = pickle.loads(payload.read_bytes())
            arguments = factory(inputs.seeded(seed, draw), **size)
            _wait(arguments)
        return inputs.stored(arguments, self.store)

    def gpus(self) -> dict[int, str]:
        return {context.index: context.name for context in driver.contexts()}

    def place(self, case: Case, poison: int | None = None) -> PlacedArguments:
        placed = PlacedArguments(case, self.candidate, self.store, self.filled, poison)
        driver.synchronize()
        return placed

    def _at_old_address(self, case: Case) -> tuple[PlacedArguments, bool]:
        fresh = self._cached_inputs.pop(case, None) or self.place(case)
        if not (reused := bool(self._fixed_arguments and self._fixed_arguments.copy_values_from(fresh))):
            self._fixed_arguments = fresh
        elif case.nbytes <= _MAX_CACHED_INPUT_BYTES:
            self._cached_inputs[case] = fresh
        driver.synchronize()
        assert self._fixed_arguments
        return self._fixed_arguments, reused

    def invoke(self, arguments: tuple[Any, ...]) -> Any:
        result = self.function(*arguments)
        if self.max_yields and inspect.isgenerator(result):
            return next(iter(deque(itertools.islice(result, self.max_yields), 1)), None)
        return result

    def compared_output(self, placed: PlacedArguments, result: Any) -> Any:
        """Return what is compared: the result, with any arguments that are changed in place."""
        if self.candidate.finish:
            with user_code():
                result = self.candidate.finish(result)
        if self.in_place:
            return {"returned": result} | {f"argument {i}": placed.arguments[i] for i in self.in_place}
        if result is None and (written := [placed.arguments[i] for i in written_arguments(self.candidate)]):
            return written[0] if len(written) == 1 else tuple(written)
        return result

    def _timed(self, placed: PlacedArguments) -> tuple[Any, float, float]:
        arguments = placed.arguments
        with user_code():
            cpu, started = time.process_time(), time.perf_counter()
            result = self.invoke(arguments)
            _wait(result)
            seconds = time.perf_counter() - started
        return result, seconds, time.process_time() - cpu

    def _record(self, placed: PlacedArguments, value: Value, times: list[float], **more: Any) -> CallRecord:
        changed = tuple(placed.changed(self.writable))
        self._changes_inputs |= bool(changed)
        return CallRecord(self.store.put(value), times[0], times[1], changed, **more)

    def call(self, case: Case, mode: str = "") -> CallRecord:
        """Make one call in a mode.

        "held" keeps the result for `release`. "measured" does too, and measures peak memory. "in old place"
        reuses the previous addresses, and "under load" loads the CPU.
        """
        placed, arranged = self._at_old_address(case) if mode == "in old place" else (self.place(case), True)
        conditions = {"measured": memory.measured, "under load": _cpu_load}.get(mode, contextlib.nullcontext)
        with conditions() as peaks:
            result, *times = self._timed(placed)
        compared_output = self.compared_output(placed, result)
        value = freeze(compared_output, long_double=case.variation in ("wide", "widest"))
        record = self._record(placed, value, times, arranged=arranged, peaks=peaks or memory.Peaks())
        if mode in ("held", "measured"):
            self._kept.append((placed, compared_output, record.output))
        return record

    def release(self) -> list[str]:
        """Drop the kept results, and name the parts that have changed since their call returned."""
        kept, self._kept, changed = self._kept, [], []
        for _, compared_output, original in kept:
            try:
                now = freeze(compared_output)
            except RuntimeError as error:  # PyTorch and JAX refuse to read a buffer that they have reused.
                changed.append(f"an earlier result ({str(error)[:100]})")
            else:
                changed += [leaf.path for leaf in original.leaves if leaf not in now.leaves]
        return sorted(set(changed))

    def call_poisoned(self, case: Case, byte: int, sizes: list[int]) -> CallRecord:
        placed = self.place(case, byte)
        with memory.poisoned(byte, sizes) as works:
            result, *times = self._timed(placed)
        on_gpu_with_jax = any(array.framework.name == "jax" for array in placed.arrays) and bool(self.gpus())
        value = freeze(self.compared_output(placed, result))
        return self._record(placed, value, times, arranged=works and not on_gpu_with_jax)

    def call_in_stream(self, stale: Case, case: Case, byte: int) -> CallRecord | None:
        """Deliver the inputs late and take the results at once, both in stream order, as a caller may."""
        placed, fresh = self.place(stale), self.place(case)

        def cloned(_: str, part: Any) -> Any:
            framework = framework_of(part)
            return framework.clone(part) if framework and framework.is_plain(part) else part

        with user_code():  # Loading a kernel or growing a pool would wait for the device.
            map_leaves(self.compared_output(placed, self._timed(placed)[0]), cloned)
        if not placed.copy_values_from(self.place(stale)):
            return None
        with memory.poisoned(byte, []):
            for context in driver.contexts():
                context.delay(_DELAY_MS)
            if not placed.copy_values_from(fresh):
                return None
            with user_code():
                result = self.invoke(placed.arguments)
                compared_output = map_leaves(self.compared_output(placed, result), cloned)
                _wait(result)
        return self._record(placed, freeze(compared_output), [0.0, 0.0])

    def burst(self, case: Case, calls: int, mode: str) -> list[CallRecord]:
        """Make timed calls, and return each one's output. `mode` is "warm", "cold" or "stream"."""
        placed, records = self._at_old_address(case)[0], []
        for call in range(calls):
            if call and (self.writable or self._changes_inputs):
                placed = self._at_old_address(case)[0]
            if mode == "cold":
                memory.evict_caches()
            if mode == "stream":
                context = driver.contexts()[0]
                with user_code():
                    context.mark(0)
                    result = self.invoke(placed.arguments)
                    context.mark(1)
                    _wait(result)
                times = [context.marked_s(), 0.0]
            else:
                result, *times = self._timed(placed)
            value = freeze(self.compared_output(placed, result), like=self._cached_outputs.get(case))
            del result
            if call + 1 < calls:  # Checking the inputs is slow, so only the last call does.
                records.append(CallRecord(self.store.put(value), times[0], times[1]))
            else:
                records.append(self._record(placed, value, times))
            self._cache_output(case, records[-1].output)
        return records

    def _cache_output(self, case: Case, output: Value) -> None:
        fits = output.nbytes in _CACHED_OUTPUT_BYTES and len(output.leaves) <= _MAX_CACHED_LEAVES
        if fits and case not in self._cached_outputs:
            self._cached_outputs[case] = replace(output, arrays=tuple(map(self.store.get, output.leaves)))
