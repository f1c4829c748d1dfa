"""The reference under audit: it draws the inputs and computes each case once, for all candidates."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from bitforbit.audit.candidate import written_arguments
from bitforbit.audit.data import floats, variations
from bitforbit.audit.data.inputs import Case
from bitforbit.audit.data.tolerances import Close, accepts, is_exact
from bitforbit.audit.data.trees import UnsupportedValue, Value, structural_difference
from bitforbit.audit.harness.process import Failure
from bitforbit.audit.harness.worker_pool import WorkerPool
from bitforbit.audit.settings import Settings
from bitforbit.audit.worker.runner import CallRecord
from bitforbit.core.errors import Error

DRAWS = 3
_QUICK_S = 0.005  # Long doubles have no BLAS and can be a thousand times slower.
_LOADING_RATIO = 8  # A first call this many times slower than later ones is mostly loading, on one core.


def _as_error(who: str, failure: Failure | UnsupportedValue, remedy: str) -> Error:
    if isinstance(failure, UnsupportedValue):
        return Error(f"{who} cannot be used. {failure}")
    error = Error(f"{who} {failure}. {remedy}")
    if failure.detail:
        error.add_note(failure.detail)
    return error


def is_mostly_loading(first_s: float, later_s: float) -> bool:
    """Whether a second GPU worker can make its first call in the background without disturbing other work."""
    return first_s > _LOADING_RATIO * later_s


def _checked(call: Callable[[], CallRecord]) -> CallRecord:
    try:
        record = call()
    except (Failure, UnsupportedValue) as failure:
        raise _as_error("The reference", failure, "Fix it first.") from None
    if record.changed:
        raise Error(
            f"The reference changes {record.changed[0]}. Let it work on a copy, or declare that with "
            "audit.Candidate(reference, in_place=[...])."
        )
    return record


class ReferenceRun:
    """The reference's inputs and outputs. Creating it runs the reference and checks its determinism."""

    forward_magnitude = 1.0  # for a backward pass, the largest magnitude in the forward pass's result

    def __init__(self, pool: WorkerPool, settings: Settings, outputs: Sequence[int]) -> None:
        """`outputs` are the arguments that some implementation only writes, and so may be uninitialised."""
        self.pool, self.settings, self.workspace, self.outputs = pool, settings, pool.workspace, outputs
        self._factory = self.workspace.payload(settings.factory, "inputs")
        self._draws: dict[tuple[int, str], Case] = {}
        oracle = None if settings.oracle is pool.candidate else settings.oracle  # It needs no other worker.
        self.oracle_pool = oracle and WorkerPool("oracle", oracle, self.workspace, persistent=True)
        self.oracle_problem = ""
        self.repeatable = True  # If not, its calls differ within the tolerance.
        self.draw_s = 0.0
        self._outputs: dict[Case, Value | str] = {}  # or the reason why there is none
        self.new_input_s: list[float] = []  # times of calls on values that it had not seen
        self.repeat_s: list[float] = []
        self._early_call: Callable[[], CallRecord] | None = None

        self.base = self.draw(0)
        self.require_arguments(pool)
        self.workspace.memory.copied_bytes = self.base.nbytes
        self.first = self._call(self.base, "measured")
        self.expected = self._outputs[self.base] = self.first.output
        self.workspace.memory.copied_bytes += self.expected.nbytes
        if not self.expected.leaves and all(text == "None" for _, text in self.expected.constants):
            raise Error(
                "The reference returns nothing to compare. Return its results, or name the arguments that "
                "it changes with audit.Candidate(reference, in_place=[...])."
            )
        self.compiler = pool[0].ask(self.workspace.timeout_s, "probe", "compiler_counts")
        pool[0].ask(self.workspace.limit_s(self.expected.nbytes), "begin", pool.max_yields)
        if self.oracle_pool:
            self.oracle_pool.begin(pool.max_yields)
        # Other shapes would make torch.compile replace the timed code, so they get their own worker.
        self._varied_worker = 2 if self.compiler else 0
        self._require_repeatable()

    def require_arguments(self, pool: WorkerPool) -> None:
        """Raise `Error` if a candidate declares an argument position that the inputs do not have."""
        last = max((*written_arguments(pool.candidate), *pool.candidate.batched), default=-1)
        if last >= (count := self.base.inputs.count):
            raise Error(f"The {pool.name} declares argument {last}, and there are {count}. Count from 0.")

    def _call(self, case: Case, mode: str = "") -> CallRecord:
        def call() -> CallRecord:
            worker, started = self.pool[0], time.monotonic()
            record: CallRecord = worker.ask(self.workspace.limit_s(case.nbytes), "call", case, mode)
            self.cost_s = time.monotonic() - started
            return record

        return _checked(call)

    def _require_repeatable(self) -> None:
        checks = self.settings.extra_checks
        if "calls" in checks:
            second = self._call(self.base)
            self.repeat_s.append(second.seconds)
            self.require_same(self.expected, second.output, "two calls")
        if "processes" in checks:
            limit_s = self.workspace.limit_s(self.base.nbytes)
            self._early_call = self.pool[1].ask_later(limit_s, "call", self.base)
            if not (is_mostly_loading(self.first.seconds, self.warm_s) and self.pool[0].ask(limit_s, "gpus")):
                self.await_second_process()

    def await_second_process(self) -> None:
        """Finish the second process's background call. Do this before timing, and before making a report."""
        wait, self._early_call = self._early_call, None
        if wait:
            self.require_same(self.expected, _checked(wait).output, "two processes")

    def _agree(self, one: Value, other: Value, match: Any) -> bool:
        store = self.workspace.store
        pairs = ((a, b) for a, b in zip(one.leaves, other.leaves, strict=True) if a != b)
        return not structural_difference(one, other) and all(
            accepts(store.get(a), store.get(b), match) for a, b in pairs
        )

    def require_same(self, one: Value, other: Value, context: str) -> None:
        """Raise `Error` if two of the reference's outputs for one case differ by more than the tolerance."""
        match = self.settings.match
        if one == other:
            return
        # Libraries add gradients atomically, in sums that cancel.
        if is_exact(match) or not (self.base.inputs.backward is not None or self._agree(one, other, match)):
            raise Error(
                f"The reference is not repeatable: {context} gave different bits for the same inputs. "
                "Seed it or use a deterministic one. To use it anyway, skip the "
                "group of checks named 'repeatable'."
            )
        self.repeatable = False

    def _label(self, number: int, sizes: dict[str, Any] | None) -> str:
        if sizes is None:
            return f"draw {number + 1}"
        changed = {
            name: size for name, size in sizes.items() if repr(size) != repr(self.settings.sizes.get(name))
        }
        texts = (
            f"{name} {size:,}" if type(size) is int else f"{name} {size}" for name, size in changed.items()
        )
        label = ", ".join(texts) or "the usual sizes"
        return f"size {label.partition(' ')[2]}" if len(sizes) == len(changed) == 1 else label

    def redraw(self, number: int, sizes: dict[str, Any] | None = None) -> Case:
        settings = self.settings
        largest = max((size for size in (sizes or {}).values() if type(size) is int), default=0)
        limit_s = max(60, self.workspace.limit_s(8 * min(largest, 2**36)))
        try:
            worker, started = self.pool[0], time.monotonic()
        except Failure as failure:
            raise _as_error("The reference", failure, "Fix it first.") from None
        try:
            request = self._factory, settings.seed, number, sizes or settings.sizes, self.outputs
            inputs = worker.ask(limit_s, "draw", *request)
        except (Failure, UnsupportedValue) as failure:
            raise _as_error("inputs", failure, "It must take a generator and return arguments.") from None
        self.draw_s = self.draw_s if sizes else time.monotonic() - started
        return Case(self._label(number, sizes), inputs)

    def draw(self, number: int, sizes: dict[str, Any] | None = None) -> Case:
        if (key := (number, repr(sizes))) not in self._draws:
            self._draws[key] = self.redraw(number, sizes)
        return self._draws[key]

    def unseen(self, drawing: bool) -> Case:
        """Return values that no worker has seen: a new draw if `drawing`, or an old one with other last bits.

        Only constant inputs without floats have to be repeated.
        """
        number, draws = next(self.workspace.unseen_draws), self.draws
        has_floats = variations.variable(self.base.inputs)
        if len(draws) > 1 and (drawing or not has_floats):
            return replace(self.redraw(number), label="a new draw")
        if has_floats:
            return replace(
                draws[number % len(draws)], label="inputs with other last bits", perturbed=2 * number
            )
        return self.base

    def note(self, case: Case, output: Value) -> None:
        """Take the output of a timed call, which must agree with any other for the case."""
        known = self._outputs.setdefault(case, output)
        if "calls" in self.settings.checks and isinstance(known, Value):
            self.require_same(known, output, "two timed calls")

    def knows(self, case: Case) -> bool:
        return isinstance(self._outputs.get(case), Value)

    @contextlib.contextmanager
    def forgetting(self) -> Iterator[None]:
        """Drop the cases, outputs and arrays that are made within the block."""
        known = dict(self._outputs), dict(self._draws)
        try:
            with self.workspace.store.scratch():
                yield
        finally:
            self._outputs, self._draws = known

    @cached_property
    def shapes(self) -> list[Case]:
        """A case for each further shape that the user listed."""
        return [self.draw(0, sizes) for sizes in self.settings.shapes or ()]

    def is_given(self, case: Case) -> bool:
        """Whether the user chose the tolerance for a case, which the audit did not make up."""
        listed = any(case.inputs.sizes_text == repr(sizes) for sizes in self.settings.shapes or ())
        return case in (self.shapes if listed else ()) or case in self.draws

    @cached_property
    def draws(self) -> list[Case]:
        """The distinct cases among the first few draws, starting with `base`."""
        drawn = list(dict.fromkeys(map(self.draw, range(DRAWS if self.settings.time_s else 1))))
        for case in drawn[1:]:
            record = self._call(case)
            self._outputs[case] = record.output
            self.new_input_s.append(record.seconds)
        return drawn

    @cached_property
    def other(self) -> Case | None:
        """A case that has the shapes of `base` and a different output."""
        names = (*variations.SIGNS, *variations.SCALES) if variations.variable(self.base.inputs) else ()
        varied = [Case(name, self.base.inputs, name) for name in names]
        for case in self.draws[1:] + varied:
            if case.shapes == self.base.shapes and self.output_for(case) not in (None, self.expected):
                return case
        return None

    @property
    def warm_s(self) -> float:
        return statistics.median(self.repeat_s + self.new_input_s or [self.first.seconds])

    def output_for(self, case: Case) -> Value | None:
        """Return the reference's output, or None if it raises, crashes or hangs on this case."""
        if case not in self._outputs:
            growth = max(1, case.nbytes / max(1, self.base.nbytes))
            limit_s = min(self.workspace.limit_s(case.nbytes), (5 + 20 * self.first.seconds) * growth)
            try:
                self._outputs[case] = self.pool[self._varied_worker].ask(limit_s, "call", case).output
            except (Failure, UnsupportedValue) as failure:
                self._outputs[case] = str(failure)
                self.pool.drop_if_faulted(self._varied_worker)
        output = self._outputs[case]
        return None if isinstance(output, str) else output

    def skip_reason(self, case: Case) -> str | None:
        """Say why the reference has no output for a case, or return None if it has one."""
        return f"the reference {self._outputs[case]}" if self.output_for(case) is None else None

    def is_finite(self, value: Value) -> bool:
        return all(floats.all_finite(self.workspace.store.get(leaf)) for leaf in value.leaves)

    def oracle_for(self, case: Case) -> Value | None:
        """Return the oracle's output, or else the reference's in a wider format, or None if neither runs."""
        arrays, wide = case.inputs.arrays, replace(case, layout=None, wide="double")
        if self.oracle_pool:
            key = replace(wide, wide="oracle")
            if key not in self._outputs:
                try:
                    limit_s = self.workspace.limit_s(4 * case.nbytes)
                    self._outputs[key] = self.oracle_pool[0].ask(limit_s, "call", wide).output
                except (Failure, UnsupportedValue) as failure:
                    self._outputs[key] = self.oracle_problem = "it " * isinstance(failure, Failure) + str(
                        failure
                    )
            return self.output_for(key)
        if not (case.inputs.weights or any(floats.is_float(array.leaf.dtype) for array in arrays)):
            return None
        doubles = any(array.leaf.dtype.name in ("float64", "complex128") for array in arrays)
        in_numpy = {array.framework for array in arrays} == {"numpy"} and not self.pool.candidate.device
        if doubles and in_numpy and self.warm_s < _QUICK_S and self.pool.candidate.arrays in (None, "numpy"):
            wide = replace(wide, wide="long double")
        return self._in_wider_format(wide)

    def _in_wider_format(self, case: Case) -> Value | None:
        with contextlib.suppress(Error):  # JAX may refuse 64 bits.
            return self.output_for(case)
        return None

    @cached_property
    def ignored_labels(self) -> dict[int, int]:
        """The label that the reference's loss ignores, by the index of the array that can hold it."""
        dtypes = {i: leaf.dtype for i, leaf in enumerate(self.base.inputs.leaves) if leaf.dtype.kind in "iu"}
        if not (dtypes and self.settings.time_s):
            return {}
        try:
            limit_s = self.workspace.limit_s(self.base.nbytes)
            found = self.pool[self._varied_worker].ask(limit_s, "probe", "ignored_labels", self.base)
        except (Failure, UnsupportedValue):
            self.pool.drop_if_faulted(self._varied_worker)
            return {}
        ranges = {number: np.iinfo(dtype) for number, dtype in dtypes.items() if number in found}
        return {i: found[i] for i, limits in ranges.items() if limits.min <= found[i] <= limits.max}

    @cached_property
    def has_rule_for_ties(self) -> bool:
        """Whether it takes equal values in order or in reverse, as `argmax` does and a quicksort does not."""
        tied, *broken = (
            self._in_wider_format(Case(name, self.base.inputs, name, wide="double"))
            for name in (variations.TIES, *variations.BROKEN_TIES)
        )
        if tied is None:
            return True
        size = max(
            (
                floats.largest(self.workspace.store.get(leaf))
                for leaf in tied.leaves
                if floats.is_float(leaf.dtype)
            ),
            default=0,
        )
        match = Close(1e-3, min(0.5, 1e-3 * size))
        return any(output is None or self._agree(tied, output, match) for output in broken)

    def recompute_digests(self) -> tuple[str | None, str | None]:
        """Draw the inputs and run the reference again, and return both digests for the provenance check."""
        inputs = output = None
        if self.settings.time_s:
            with contextlib.suppress(Error):
                inputs = self.redraw(0).inputs.digest
                if "calls" in self.settings.checks and self.repeatable:
                    output = self._call(self.base).output.digest
        return inputs, output
