"""The reference's side: it draws the inputs and answers each case once, for all candidates."""

import contextlib
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

from bitforbit.audit.data import floats
from bitforbit.audit.data import inputs as cases
from bitforbit.audit.data.inputs import Case
from bitforbit.audit.data.tolerances import Allowance, Close
from bitforbit.audit.data.trees import NotAValue, Value, structural_difference
from bitforbit.audit.harness.process import Failure
from bitforbit.audit.harness.worker_pool import Crew
from bitforbit.audit.settings import Settings
from bitforbit.audit.worker.runner import Outcome
from bitforbit.core.errors import Error

DRAWS = 3
_NOISE_MARGIN = 16
_LOADING = 8  # A first call that takes so many times a later one is mostly loading, on one core.


def _refusal(who: str, failure: Failure | NotAValue, remedy: str) -> Error:
    if isinstance(failure, NotAValue):
        return Error(f"{who} cannot be used. {failure}")
    error = Error(f"{who} {failure}. {remedy}")
    if failure.detail:
        error.add_note(failure.detail)
    return error


def mostly_loads(first_s: float, later_s: float) -> bool:
    """Whether a GPU worker's twin can make its first call beside other work, and leave that undisturbed."""
    return first_s > _LOADING * later_s


def _accepted(call: Callable[[], Outcome]) -> Outcome:
    try:
        outcome = call()
    except (Failure, NotAValue) as failure:
        raise _refusal("The reference", failure, "Mend it first: nothing can be judged without it.") from None
    if outcome.changed:
        raise Error(
            f"The reference changes {outcome.changed[0]}. Let it work on a copy, or declare that with "
            "audit.Candidate(reference, in_place=[...])."
        )
    return outcome


class Answers:
    def __init__(self, crew: Crew, settings: Settings) -> None:
        self.crew, self.settings, self.place = crew, settings, crew.place
        self._factory = self.place.payload(settings.factory, "inputs")
        self._draws: dict[tuple[int, int | None], Case] = {}
        self._answers: dict[Case, Value | str] = {}  # or why there is none
        self.unseen_s: list[float] = []  # of calls on values that were new to it
        self.repeats_s: list[float] = []
        self._twins_answer: Callable[[], Outcome] | None = None

        self.base = self.draw(0)
        self.require_arguments(crew)
        self.place.memory.copied_bytes = self.base.nbytes
        self.first = self._required(self.base, "measured")
        self.expected = self._answers[self.base] = self.first.output
        self.place.memory.copied_bytes += self.expected.nbytes
        if not self.expected.leaves and all(text == "None" for _, text in self.expected.constants):
            raise Error(
                "The reference returns nothing to compare. Return its results, or name the arguments that "
                "it changes with audit.Candidate(reference, in_place=[...])."
            )
        self.compiler = crew[0].ask(self.place.timeout_s, "probe", "compiler_counts")
        crew[0].ask(self.place.limit_s(self.expected.nbytes), "begin", crew.most_yields)
        # Other shapes would make torch.compile swap the timed code for a more general kind.
        self._spare = 2 if self.compiler else 0
        self._require_repeatable()

    def require_arguments(self, crew: Crew) -> None:
        """Those that are declared must exist."""
        last, count = (
            max((*crew.candidate.written, *crew.candidate.batched), default=-1),
            self.base.inputs.count,
        )
        if last >= count:
            raise Error(f"The {crew.name} declares argument {last}, and there are {count}. Count from 0.")

    def _required(self, case: Case, how: str = "") -> Outcome:
        def call() -> Outcome:
            worker, started = self.crew[0], time.monotonic()
            outcome: Outcome = worker.ask(self.place.limit_s(case.nbytes), "call", case, how)
            self.cost_s = time.monotonic() - started
            return outcome

        return _accepted(call)

    def _require_repeatable(self) -> None:
        checks = self.settings.checks if self.settings.time_s else frozenset()
        if "calls" in checks:
            again = self._required(self.base)
            self.repeats_s.append(again.seconds)
            self._require_same(again, "two calls")
        if "processes" in checks:
            limit_s = self.place.limit_s(self.base.nbytes)
            self._twins_answer = self.crew[1].ask_later(limit_s, "call", self.base)
            if not (mostly_loads(self.first.seconds, self.warm_s) and self.crew[0].ask(limit_s, "gpus")):
                self.await_twin()

    def await_twin(self) -> None:
        """Call this before anything is timed, and before a report is made."""
        answer, self._twins_answer = self._twins_answer, None
        if answer:
            self._require_same(_accepted(answer), "two processes")

    def _require_same(self, again: Outcome, where: str) -> None:
        if again.output != self.expected:
            raise Error(
                f"The reference is not repeatable: {where} gave different bits for the same inputs. "
                "Seed it or use a deterministic one. To judge against it all the same, skip the "
                "group of checks named 'repeatable'."
            )

    def drawn_afresh(self, number: int, size: int | None = None) -> Case:
        settings, label = self.settings, f"draw {number + 1}" if size is None else f"size {size:,}"
        sizes = {settings.size_name: settings.size if size is None else size} if settings.size_name else {}
        limit_s = max(60, self.place.limit_s(8 * (size or 0)))
        try:
            worker = self.crew[0]
        except Failure as failure:
            raise _refusal("The reference", failure, "Mend it first.") from None
        try:
            return Case(label, worker.ask(limit_s, "draw", self._factory, settings.seed, number, sizes))
        except (Failure, NotAValue) as failure:
            raise _refusal(
                "inputs", failure, "It should take a generator and return the arguments."
            ) from None

    def draw(self, number: int, size: int | None = None) -> Case:
        if (number, size) not in self._draws:
            self._draws[number, size] = self.drawn_afresh(number, size)
        return self._draws[number, size]

    @cached_property
    def draws(self) -> list[Case]:
        """The different ones among the first few, `base` first."""
        drawn = list(
            dict.fromkeys(self.draw(number) for number in range(DRAWS if self.settings.time_s else 1))
        )
        for case in drawn[1:]:
            outcome = self._required(case)
            self._answers[case] = outcome.output
            self.unseen_s.append(outcome.seconds)
        return drawn

    @cached_property
    def other(self) -> Case | None:
        """A case with the base's shapes and another answer."""
        variations = (*cases.SIGNS, *cases.SCALES) if cases.variable(self.base.inputs) else ()
        for case in *self.draws[1:], *(Case(each, self.base.inputs, each) for each in variations):
            alike = [each.leaf.shape for each in case.inputs.arrays] == self.shapes
            if alike and self.to(case) not in (None, self.expected):
                return case
        return None

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [each.leaf.shape for each in self.base.inputs.arrays]

    @property
    def warm_s(self) -> float:
        return statistics.median(self.repeats_s + self.unseen_s or [self.first.seconds])

    def to(self, case: Case) -> Value | None:
        """None if the reference itself cannot do the case. It may even crash or hang on an odd one."""
        if case not in self._answers:
            growth = max(1, case.nbytes / max(1, self.base.nbytes))
            limit_s = min(self.place.limit_s(case.nbytes), (5 + 20 * self.first.seconds) * growth)
            try:
                self._answers[case] = self.crew[self._spare].ask(limit_s, "call", case).output
            except (Failure, NotAValue) as failure:
                self._answers[case] = str(failure)
        answer = self._answers[case]
        return None if isinstance(answer, str) else answer

    def why_not(self, case: Case) -> str:
        return f"the reference {self._answers[case]}"

    def is_finite(self, value: Value) -> bool:
        return all(floats.all_finite(self.place.store.get(each)) for each in value.leaves)

    def allowance(self, case: Case, expected: Value, number: int) -> Allowance:
        """For a case of the audit's own making. Sums cancel and errors grow there, through nobody's fault.

        So the tolerance is applied to the array's largest magnitude, and widened by half of the format's
        digits and by how far the reference itself moves when the inputs' last bits do.
        """
        store, match, leaf = self.place.store, self.settings.match, expected.leaves[number]
        if not floats.is_float(leaf.dtype):
            return Allowance()
        array = store.get(leaf)
        size = usual = floats.largest(array)
        if case.inputs == self.base.inputs and not structural_difference(self.expected, expected):
            usual = floats.largest(store.get(self.expected.leaves[number]))
        if case.variation in cases.SIGNS:
            size = max(size, usual)
        error = size * float(floats.info(leaf.dtype).eps) ** 0.5
        if isinstance(match, Close):
            error += match.rtol * size + match.atol * max(1, size / usual if usual else 1)
        if (nudged := self.to(replace(case, nudged=True))) and not structural_difference(expected, nudged):
            error += _NOISE_MARGIN * floats.largest(array, store.get(nudged.leaves[number]))
        return Allowance(error, expected_nans=case.variation in ("+infinity", "-infinity"))

    def again(self) -> tuple[str | None, str | None]:
        """The digests of the inputs and of the reference's output, made anew for the seal."""
        inputs = output = None
        if self.settings.time_s:
            with contextlib.suppress(Error):
                inputs = self.drawn_afresh(0).inputs.digest
                if "calls" in self.settings.checks:
                    output = self._required(self.base).output.digest
        return inputs, output
