"""The reference under audit: it draws the inputs and computes each case once, for all candidates."""

import contextlib
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

from bitforbit.audit.candidate import written_arguments
from bitforbit.audit.data import floats
from bitforbit.audit.data import inputs as cases
from bitforbit.audit.data.inputs import Case
from bitforbit.audit.data.tolerances import Allowance, Close
from bitforbit.audit.data.trees import UnsupportedValue, Value, structural_difference
from bitforbit.audit.harness.process import Failure
from bitforbit.audit.harness.worker_pool import WorkerPool
from bitforbit.audit.settings import Settings
from bitforbit.audit.worker.runner import CallRecord
from bitforbit.core.errors import Error

DRAWS = 3
_NOISE_MARGIN = 16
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

    def __init__(self, pool: WorkerPool, settings: Settings) -> None:
        self.pool, self.settings, self.workspace = pool, settings, pool.workspace
        self._factory = self.workspace.payload(settings.factory, "inputs")
        self._draws: dict[tuple[int, int | None], Case] = {}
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
            self._require_same(second, "two calls")
        if "processes" in checks:
            limit_s = self.workspace.limit_s(self.base.nbytes)
            self._early_call = self.pool[1].ask_later(limit_s, "call", self.base)
            if not (is_mostly_loading(self.first.seconds, self.warm_s) and self.pool[0].ask(limit_s, "gpus")):
                self.await_second_process()

    def await_second_process(self) -> None:
        """Finish the second process's background call. Do this before timing, and before making a report."""
        wait, self._early_call = self._early_call, None
        if wait:
            self._require_same(_checked(wait), "two processes")

    def _require_same(self, record: CallRecord, context: str) -> None:
        if record.output != self.expected:
            raise Error(
                f"The reference is not repeatable: {context} gave different bits for the same inputs. "
                "Seed it or use a deterministic one. To use it anyway, skip the "
                "group of checks named 'repeatable'."
            )

    def redraw(self, number: int, size: int | None = None) -> Case:
        settings, label = self.settings, f"draw {number + 1}" if size is None else f"size {size:,}"
        sizes = {settings.size_name: settings.size if size is None else size} if settings.size_name else {}
        limit_s = max(60, self.workspace.limit_s(8 * (size or 0)))
        try:
            worker = self.pool[0]
        except Failure as failure:
            raise _as_error("The reference", failure, "Fix it first.") from None
        try:
            return Case(label, worker.ask(limit_s, "draw", self._factory, settings.seed, number, sizes))
        except (Failure, UnsupportedValue) as failure:
            raise _as_error("inputs", failure, "It must take a generator and return arguments.") from None

    def draw(self, number: int, size: int | None = None) -> Case:
        if (number, size) not in self._draws:
            self._draws[number, size] = self.redraw(number, size)
        return self._draws[number, size]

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
        variations = (*cases.SIGNS, *cases.SCALES) if cases.variable(self.base.inputs) else ()
        varied = [Case(variation, self.base.inputs, variation) for variation in variations]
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
        output = self._outputs[case]
        return None if isinstance(output, str) else output

    def skip_reason(self, case: Case) -> str | None:
        """Say why the reference has no output for a case, or return None if it has one."""
        return f"the reference {self._outputs[case]}" if self.output_for(case) is None else None

    def is_finite(self, value: Value) -> bool:
        return all(floats.all_finite(self.workspace.store.get(leaf)) for leaf in value.leaves)

    def allowance(self, case: Case, expected: Value, number: int) -> Allowance:
        """Return the extra error allowed on a case that the audit made up, where sums may cancel.

        The tolerance is applied to the array's largest magnitude. It is widened by half of the format's
        digits, and by how far the reference's output moves when the last bits of the inputs change.
        """
        store, match, leaf = self.workspace.store, self.settings.match, expected.leaves[number]
        if not floats.is_float(leaf.dtype):
            return Allowance()
        array = store.get(leaf)
        size = base_size = floats.largest(array)
        if case.inputs == self.base.inputs and not structural_difference(self.expected, expected):
            base_size = floats.largest(store.get(self.expected.leaves[number]))
        if case.variation in cases.SIGNS:
            size = max(size, base_size)
        error = size * float(floats.info(leaf.dtype).eps) ** 0.5
        if isinstance(match, Close):
            error += match.rtol * size + match.atol * max(1, size / base_size if base_size else 1)
        perturbed = self.output_for(replace(case, perturbed=True))
        if perturbed and not structural_difference(expected, perturbed):
            error += _NOISE_MARGIN * floats.largest(array, store.get(perturbed.leaves[number]))
        return Allowance(error, expected_nans=case.variation in ("+infinity", "-infinity"))

    def recompute_digests(self) -> tuple[str | None, str | None]:
        """Draw the inputs and run the reference again, and return both digests for the provenance check."""
        inputs = output = None
        if self.settings.time_s:
            with contextlib.suppress(Error):
                inputs = self.redraw(0).inputs.digest
                if "calls" in self.settings.checks:
                    output = self._call(self.base).output.digest
        return inputs, output
