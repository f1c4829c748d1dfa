"""Runs one implementation in a worker: it calls, copies and hashes. The parent gives the verdicts."""

import contextlib
import functools
import hashlib
import inspect
import itertools
import os
import pickle
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from time import perf_counter, process_time  # by name, so that patching `time` changes no measurement
from typing import Any

import numpy as np

from bitforbit.audit.candidate import Candidate, set_up, written_arguments
from bitforbit.audit.data import inputs
from bitforbit.audit.data.frameworks import framework_of
from bitforbit.audit.data.inputs import Case, Inputs
from bitforbit.audit.data.store import Store
from bitforbit.audit.data.trees import Value, freeze, map_leaves
from bitforbit.audit.gpu import driver
from bitforbit.audit.worker import backward, memory
from bitforbit.audit.worker.arguments import PlacedArguments, destination
from bitforbit.audit.worker.exceptions import user_code
from bitforbit.audit.worker.weights import Weights
from bitforbit.core.devices import index_of
from bitforbit.core.errors import Error

_DELAY_MS = 30
_MAX_COMPARED_LEAVES = 16
_COMPARED_BYTES = 1 << 16  # Smaller outputs are hashed sooner than a known one is read.


@dataclass(frozen=True)
class CallRecord:
    output: Value
    seconds: float  # until the device was idle
    cpu_s: float
    changed: tuple[str, ...] = ()  # inputs that it changed without declaring so
    arranged: bool = True  # false if the poisoned memory or the old addresses could not be arranged
    peaks: memory.Peaks = field(default_factory=memory.Peaks)
    random: bool = False  # whether a measured call drew from PyTorch's generators
    changed_objects: bool = False  # whether it wrote an array within an argument such as a sparse matrix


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
    weights: Weights

    def __init__(self, store: Store) -> None:
        self.store, self.max_yields = store, 0
        self._kept: list[tuple[PlacedArguments, Any, Value]] = []
        self._fixed_arguments: PlacedArguments | None = None
        self._own_weights = False
        self._sizes: Mapping[str, Any] | None = None  # that `function` is for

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
        started = perf_counter()
        with user_code():
            self.function = set_up(self.candidate)
            driver.synchronize()
            seconds, self.weights = perf_counter() - started, Weights(self.function)
        self._usual = self.function, self.weights
        return seconds

    def begin(self, max_yields: int, own_weights: bool = False) -> None:
        """Forget the state of the previous audit. With `own_weights`, the reference's are not loaded."""
        self.max_yields, self._kept, self._fixed_arguments = max_yields, [], None
        self._own_weights = own_weights

    def select(self, sizes: Mapping[str, Any]) -> None:
        """Switch to the model for some sizes, if the set-up builds one for each, as KernelBench's does."""
        if (rebuild := getattr(self.candidate.setup, "for_sizes", None)) and sizes != self._sizes:
            with user_code():
                model = rebuild(sizes)
                self.function, self.weights = self._usual if model is None else (model, Weights(model))
            self._sizes = sizes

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

    def draw(self, payload: Path, seed: int, draw: int, sizes: dict[str, Any], outputs: list[int]) -> Inputs:
        self.select(sizes)
        with user_code():
            factory = pickle.loads(payload.read_bytes())
            arguments = factory(inputs.seeded(seed, draw), **sizes)
            _wait(arguments)
        drawn = inputs.stored(arguments, self.store, outputs)
        return replace(drawn, sizes=sizes, sizes_text=repr(sizes), weights=self.weights.stored(self.store))

    def gpus(self) -> dict[int, str]:
        return {context.index: context.name for context in driver.contexts()}

    def place(self, case: Case, poison: int | None = None) -> PlacedArguments:
        placed = PlacedArguments(case, self.candidate, self.store, self.filled, poison)
        driver.synchronize()
        return placed

    def _at_old_address(self, case: Case) -> tuple[PlacedArguments, bool]:
        old = self._fixed_arguments
        if old and old.case.inputs.backward == case.inputs.backward and old.refill(case):
            driver.synchronize()
            return old, True
        self._fixed_arguments = self.place(case)
        return self._fixed_arguments, False

    def _invoke(self, arguments: tuple[Any, ...]) -> Any:
        result = self.function(*arguments)
        if self.max_yields and inspect.isgenerator(result):
            return next(iter(deque(itertools.islice(result, self.max_yields), 1)), None)
        return result

    def forward(self, arguments: tuple[Any, ...]) -> Any:
        result = self._invoke(arguments)
        return self.candidate.finish(result) if self.candidate.finish else result

    def reset(self, placed: PlacedArguments) -> None:
        """Give every call on a case the same weights, no gradients and the same random numbers."""
        case = placed.case
        self.select(case.inputs.sizes)
        self.weights.load(case, self.store, self._own_weights)
        for view in placed.views:
            if getattr(view, "requires_grad", False) and view.is_leaf:
                view.grad = None
        inputs.seed_libraries(case.inputs.seed)

    def ready(self, placed: PlacedArguments) -> Callable[[], Any]:
        """Do what comes before a call and is not timed, and return the call."""
        self.reset(placed)
        if placed.case.inputs.backward is None:
            return functools.partial(self._invoke, placed.arguments)
        between = placed.case.between and self.place(placed.case.between)
        with user_code():
            call = backward.after_forward(self.forward, placed, self.weights)
            if between:
                backward.after_forward(self.forward, between, self.weights)
        return call

    def _frozen(self, case: Case, output: Any, like: Value | None = None) -> Value:
        if case.with_weights:
            output = {"returned": output, "weights": self.weights.after_call(case, self.store)}
        root = "result" if case.inputs.backward is None else "gradient"
        return freeze(output, root, long_double=bool(case.wide), like=like)

    def compared_output(self, placed: PlacedArguments, result: Any) -> Any:
        """Return what is compared: the result, with any arguments that are changed in place."""
        if placed.case.inputs.backward is not None:
            return backward.compared(result, placed, self.weights)
        if self.candidate.finish:
            with user_code():
                result = self.candidate.finish(result)
        if self.in_place:
            return {"returned": result} | {f"argument {i}": placed.arguments[i] for i in self.in_place}
        if result is None and (written := [placed.arguments[i] for i in written_arguments(self.candidate)]):
            return written[0] if len(written) == 1 else tuple(written)
        return result

    def _timed(self, placed: PlacedArguments) -> tuple[Any, float, float]:
        call = self.ready(placed)
        with user_code():
            driver.synchronize()
            cpu, started = process_time(), perf_counter()
            result = call()
            _wait(result)
            seconds = perf_counter() - started
        return result, seconds, process_time() - cpu

    def _record(self, placed: PlacedArguments, value: Value, times: list[float], **more: Any) -> CallRecord:
        changed = tuple(placed.changed(self.writable))
        more["changed_objects"] = placed.changed_objects()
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
        value = self._frozen(case, compared_output)
        record = self._record(placed, value, times, arranged=arranged, peaks=peaks or memory.Peaks())
        if mode == "measured":
            record = replace(record, random=inputs.has_drawn(case.inputs.seed))
        if mode in ("held", "measured"):
            self._kept.append((placed, compared_output, record.output))
        return record

    def release(self) -> list[str]:
        """Drop the kept results, and name the parts that have changed since their call returned."""
        kept, self._kept, changed = self._kept, [], []
        for placed, compared_output, original in kept:
            try:
                now = self._frozen(placed.case, compared_output)
            except RuntimeError as error:  # PyTorch and JAX refuse to read a buffer that they have reused.
                changed.append(f"an earlier result ({str(error)[:100]})")
            else:
                changed += [leaf.path for leaf in original.leaves if leaf not in now.leaves]
        return sorted(set(changed))

    def call_poisoned(self, case: Case, byte: int, sizes: list[int]) -> CallRecord:
        placed = self.place(case, byte)
        with memory.poisoned(byte, sizes) as works:
            result, *times = self._timed(placed)
        on_gpu_with_jax = any(one.framework.name == "jax" for one in placed.buffers) and bool(self.gpus())
        value = self._frozen(case, self.compared_output(placed, result))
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
                result = self.ready(placed)()
                compared_output = map_leaves(self.compared_output(placed, result), cloned)
                _wait(result)
        return self._record(placed, self._frozen(case, compared_output), [0.0, 0.0])

    def burst(self, cases: list[tuple[Case, Value | None]], mode: str) -> tuple[list[CallRecord], float]:
        """Make a timed call on each case, which comes with another process's output if there is one.

        `mode` is "warm", "cold" or "stream". Returns each call's record, and the clock's last reading.
        """
        records: list[CallRecord] = []
        for case, known in cases:
            placed = self._at_old_address(case)[0]
            if mode == "cold":
                memory.evict_caches()
            if mode == "stream":
                context, call = driver.contexts()[0], self.ready(placed)
                with user_code():
                    context.mark(0)
                    result = call()
                    context.mark(1)
                    _wait(result)
                times = [context.marked_s(), 0.0]
            else:
                result, *times = self._timed(placed)
            like = None
            if known and known.nbytes >= _COMPARED_BYTES and len(known.leaves) <= _MAX_COMPARED_LEAVES:
                like = replace(known, arrays=tuple(map(self.store.get, known.leaves)))
            value = self._frozen(case, self.compared_output(placed, result), like)
            del result
            if len(records) + 1 < len(cases):  # Checking the inputs is slow, so only the last call does.
                records.append(CallRecord(self.store.put(value), times[0], times[1]))
            else:
                records.append(self._record(placed, value, times))
        return records, perf_counter()
