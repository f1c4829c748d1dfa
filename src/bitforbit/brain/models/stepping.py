"""The programs that kernels step a cell with.

A model states its science: the update, the threshold and the reset. Refractoriness, stimulus events, the bit
masks of spikes and the watch for NaN are composed here, once for all models.
"""

import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bitforbit.brain.models.tracing import Equations
from bitforbit.core import lanes
from bitforbit.core.lanes import Expr, where

# The first rows of a state, [trial, row, cell]. REFRACTORY_END (the first step on which the cell may fire
# again) and SPIKES hold integers. The next three track the postsynaptic potential (PSP) that the cell's own
# spikes cause through one synapse; see voltage_bound.py. The model's variables follow, and then `Model.row`s.
REFRACTORY_END, SPIKES, PSP_V, PSP_G, PEAK, VARIABLES = range(6)
NEVER = 2**31 - 1  # REFRACTORY_END of the cells that only pad a row

EFFICACY_BITS = 10  # after the point. An efficacy is an integer, so that input is still a sum of integers.
FULL_EFFICACY = 1 << EFFICACY_BITS

Exprs = Sequence[Expr]


def leaves(results: Exprs) -> set[Expr]:
    return {step for step in lanes.steps_of(results) if step.op == "argument"}


def _inlined(program: lanes.Program, arguments: Exprs, zero: Expr | None = None) -> list[Expr]:
    """A program's results for other arguments. Terms that add `zero`, or a multiple of it, are left out."""
    constants = program.parameters["constants"]
    assert isinstance(constants, tuple)

    def copy(step: Expr, *operands: Expr) -> Expr:
        if zero in operands and step.op == "mul" and any(original in constants for original in step.operands):
            return zero
        if step.op in ("add", "sub") and operands[1] is zero:
            return operands[0]
        return operands[1] if step.op == "add" and operands[0] is zero else replace(step, operands=operands)

    return program.render(arguments, copy)


def _chosen(condition: Expr, if_true: Expr, if_false: Expr) -> Expr:
    return if_true if if_true is if_false else where(condition, if_true, if_false)


def _marked(mask: Expr, values: Exprs, bit: Expr) -> Expr:
    """Set the bit if any of the values is infinite or NaN."""
    if not values:
        return mask
    return where(functools.reduce(operator.and_, (abs(x) < np.inf for x in values)), mask, mask | bit)


@dataclass(frozen=True, eq=False)
class Model:
    """Kernels advance a cell a window of steps at a time, with a bit for each step in 32-bit masks.

    `step` is one whole step. Where no cell can fire twice in a window and the model `defers_reset`,
    `subthreshold` on each step and then `apply_reset` once give the same result in fewer operations.

    Programs take `x`, which is the variables and then the cell's own parameters, and return the variables
    first. `faults` marks the steps that left a variable infinite or NaN.
    """

    equations: Equations
    has_current: bool
    scales_synapses: bool
    refractory_by_cell: bool

    @cached_property
    def name(self) -> str:
        """Tells its compiled code from every other model's."""
        return (
            f"{self.equations.digest}_{self.has_current:d}{self.scales_synapses:d}{self.refractory_by_cell:d}"
        )

    @cached_property
    def dtype(self) -> np.dtype:
        return self.equations.dtype

    @cached_property
    def int_dtype(self) -> np.dtype:
        """The type as which a state's integer rows are read."""
        return np.dtype(f"i{self.dtype.itemsize}")

    @property
    def variables(self) -> slice:
        """Their rows in a state."""
        return slice(VARIABLES, VARIABLES + self.n_variables)

    @cached_property
    def n_variables(self) -> int:
        return len(self.equations.variables)

    @cached_property
    def n_parameters(self) -> int:
        """The rows after the variables: the constants that go by cell, then any refractory steps."""
        return sum(self.equations.by_cell) + self.refractory_by_cell

    @cached_property
    def n_constants(self) -> int:
        """The scale of the input, and then the constants that all cells share."""
        return 1 + self.equations.by_cell.count(False)

    @cached_property
    def row(self) -> dict[str, int]:
        """The last rows of a state, which hold integers, as far as this model needs them.

        FAULT is 0, or one more than the first step that left a variable infinite or NaN. COLUMN is the cell's
        column of the table of currents. The others say whose noise it gets.
        """
        names = ["FAULT"] * self.watches + ["COLUMN"] * self.has_current
        names += ["ID_LOW", "ID_HIGH", "TRIAL"] * self.has_noise
        return {name: self.variables.stop + self.n_parameters + i for i, name in enumerate(names)}

    @cached_property
    def rows(self) -> int:
        return self.variables.stop + self.n_parameters + len(self.row)

    @cached_property
    def watches(self) -> bool:
        return self.equations.may_diverge

    @cached_property
    def has_noise(self) -> bool:
        return self.equations.reads("noise")

    @cached_property
    def has_efficacy(self) -> bool:
        return self.equations.efficacy is not None

    @cached_property
    def record_dtype(self) -> np.dtype:
        """Of the spike log. A wide record has the spike's efficacy in its upper half."""
        return np.dtype(np.int64 if self.has_efficacy else np.uint32)

    @cached_property
    def driven_fire_freely(self) -> bool:
        """Whether a driven cell can fire on every step."""
        return self.equations.conventions.event != "fires"

    @cached_property
    def stimulated(self) -> int:
        """If driven cells are never refractory, the bit that marks their masks of events."""
        return 1 << 31 if self.equations.conventions.event == "kicks" else 0  # A window has at most 31 steps.

    @cached_property
    def _is_reset_to_constant(self) -> list[bool]:
        reset = self.equations.reset
        return [not leaves([result]) & set(reset.arguments[: self.n_variables]) for result in reset.results]

    @cached_property
    def defers_reset(self) -> bool:
        """Whether a spike only sets the held variables to constants, on which the others do not depend."""
        equations, x = self.equations, self.equations.update.arguments
        held = {x[i] for i, is_held in enumerate(equations.held) if is_held}
        return not self.has_efficacy and all(
            self._is_reset_to_constant[i]
            if is_held
            else equations.reset.results[i] is x[i] and not leaves([equations.update.results[i]]) & held
            for i, is_held in enumerate(equations.held)
        )

    @cached_property
    def _rests_at_reset(self) -> list[bool]:
        """Whether holding a variable is the same as resetting it again, which saves an operation."""
        equations = self.equations
        # A forced spike may come while a variable is held, and would see its updated value.
        readers = [equations.reset, equations.efficacy] if equations.conventions.event == "forces" else []
        read = leaves([result for program in readers if program for result in program.results])
        return [
            is_held and is_constant and x not in read
            for x, is_held, is_constant in zip(
                equations.reset.arguments, equations.held, self._is_reset_to_constant, strict=False
            )
        ]

    def _call(self, program: lanes.Program | None, state: Exprs, x: Exprs, constants: Exprs) -> list[Expr]:
        assert program is not None
        return _inlined(program, [*state, *self._constants(x, constants)])

    def _constants(self, x: Exprs, constants: Exprs) -> list[Expr]:
        own, shared = iter(x[self.n_variables :]), iter(constants[1:])
        return [next(own if by_cell else shared) for by_cell in self.equations.by_cell]

    def _updated(self, x: Exprs, arriving: Expr, current: Expr, noise: Expr, constants: Exprs) -> list[Expr]:
        synapses, zero = arriving.astype(self.dtype), current.alike(0)
        inputs = (
            synapses * constants[0] if self.scales_synapses else synapses,
            current if self.has_current else zero,
        )
        arguments = [*x[: self.n_variables], *self._constants(x, constants), *inputs, noise]
        return _inlined(self.equations.update, arguments, zero)

    def _refractory(self, x: Exprs, shared: Expr) -> Expr:
        return x[-1].view(np.int32) if self.refractory_by_cell else shared

    def _watched(self, x: Exprs, state: Exprs, held: bool | None = None) -> list[Expr]:
        pairs = zip(x, state, self.equations.held, strict=False)
        return [
            new for old, new, is_held in pairs if self.watches and new is not old and held in (None, is_held)
        ]

    @cached_property
    def step(self) -> lanes.Program:
        equations, event_does = self.equations, self.equations.conventions.event

        def step(
            x: Exprs, refractory_end: Expr, fired: Expr, faults: Expr, arriving: Expr, current: Expr,
            noise: Expr, events: Expr, now: Expr, refractory: Expr, bit: Expr, constants: Exprs,
        ) -> tuple[Expr, ...]:  # fmt: skip
            state = self._updated(x, arriving, current, noise, constants)
            excitable, event = refractory_end <= now, (events & bit).differs(0)
            for i, is_held in enumerate(equations.held):
                if is_held and not self._rests_at_reset[i]:
                    state[i] = _chosen(excitable, state[i], x[i])
            (fires,) = self._call(equations.threshold, state, x, constants)
            if event_does == "kicks":
                state[0] = where(
                    event, state[0] + self._call(equations.kick, state, x, constants)[0], state[0]
                )
            else:
                fires = fires | event
            spikes = excitable & fires | event if event_does == "forces" else excitable & fires
            turns_refractory = spikes & (events & self.stimulated).equals(0) if self.stimulated else spikes

            strength = self._call(equations.efficacy, state, x, constants) if self.has_efficacy else []
            reset = self._call(equations.reset, state, x, constants)
            state = [
                _chosen(fires | ~excitable if rests else spikes, after, before)
                for after, before, rests in zip(reset, state, self._rests_at_reset, strict=True)
            ]
            return (
                *state,
                where(turns_refractory, now + self._refractory(x, refractory) + 1, refractory_end),
                where(spikes, fired | bit, fired),
                _marked(
                    faults, [*self._watched(x, state), *(where(spikes, sent, 0) for sent in strength)], bit
                ),
                _in_fixed_point(*strength) if strength else now.alike(1),
            )

        return self._traced(step)

    @cached_property
    def subthreshold(self) -> lanes.Program:
        """A step without firing. `crossings` starts as the events' mask, and gains the steps at threshold."""

        def subthreshold(
            x: Exprs, refractory_end: Expr, crossings: Expr, faults: Expr, held_faults: Expr, arriving: Expr,
            current: Expr, noise: Expr, now: Expr, bit: Expr, constants: Exprs,
        ) -> tuple[Expr, ...]:  # fmt: skip
            state = self._updated(x, arriving, current, noise, constants)
            (fires,) = self._call(self.equations.threshold, state, x, constants)
            reset = self._call(self.equations.reset, state, x, constants)
            state = [_chosen(refractory_end <= now, *pair) for pair in zip(state, reset, strict=True)]
            return (
                *state,
                crossings | where(fires, bit, 0),
                _marked(faults, self._watched(x, state, held=False), bit),
                _marked(held_faults, self._watched(x, state, held=True), bit),
            )

        return self._traced(subthreshold)

    @cached_property
    def apply_reset(self) -> lanes.Program:
        """A cell fired on its first crossing after its refractory period, and has been at reset since."""

        def apply_reset(
            x: Exprs, refractory_end: Expr, crossings: Expr, faults: Expr, held_faults: Expr,
            start: Expr, refractory: Expr, constants: Exprs,
        ) -> tuple[Expr, ...]:  # fmt: skip
            wait = lanes.maximum(refractory_end - start, 0)
            excitable = crossings.alike(2**32 - 1) << where(wait > 31, 31, wait).astype(np.uint32)
            fired = crossings & excitable & 0 - (crossings & excitable)  # the lowest bit of both
            next_end = (
                start + lanes.popcount(fired - 1).astype(np.int32) + self._refractory(x, refractory) + 1
            )
            state = x[: self.n_variables]
            reset = self._call(self.equations.reset, state, x, constants)
            return (
                *(_chosen(fired.differs(0), *pair) for pair in zip(reset, state, strict=True)),
                where(fired.differs(0), next_end, refractory_end),
                fired,
                faults | held_faults & fired - 1,
            )

        return self._traced(apply_reset)

    @cached_property
    def variable(self) -> lanes.Program:
        """The variable of a given index, for traces."""

        def variable(x: Exprs, index: Expr) -> Expr:
            return functools.reduce(
                lambda found, i: where(index.equals(i), x[i], found), range(1, self.n_variables), x[0]
            )

        return self._traced(variable)

    def _traced(self, function: Callable[..., Expr | tuple[Expr, ...]]) -> lanes.Program:
        types = {
            "x": (self.dtype, self.n_variables + self.n_parameters),
            "constants": (self.dtype, self.n_constants),
            **dict.fromkeys(("current", "noise"), self.dtype),
            **dict.fromkeys(("refractory_end", "arriving", "now", "start", "refractory", "index"), np.int32),
            **dict.fromkeys(("fired", "events", "crossings", "faults", "held_faults", "bit"), np.uint32),
        }
        return lanes.trace(function, **{name: types[name] for name in inspect.signature(function).parameters})


def _in_fixed_point(efficacy: Expr) -> Expr:
    """At most `FULL_EFFICACY`, which the voltage bounds rely on. Adding 2^23 rounds to a whole number."""
    clipped = lanes.minimum(lanes.maximum(efficacy, 0), 1)
    return (clipped * FULL_EFFICACY + 2**23).view(np.int32) & 2 * FULL_EFFICACY - 1


model_of = functools.cache(Model)
