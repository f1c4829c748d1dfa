"""Calls a model's methods on symbols, and records its equations."""

import dis
import hashlib
import keyword
import traceback
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from bitforbit.brain.models.neuron_model import Conventions, NeuronModel
from bitforbit.brain.models.purity import changeable_reads
from bitforbit.brain.models.symbols import Line, Recorder, Symbol, as_float, program, quoted, users_line
from bitforbit.brain.models.values import ByCell, Value
from bitforbit.core import lanes
from bitforbit.core.errors import Error
from bitforbit.core.lanes import Expr

TINY = 1e-20  # Smaller values become 0, because many processors are slow on subnormal numbers.
MAX_VARIABLES, MAX_CONSTANTS, MAX_OPERATIONS = 32, 128, 4000
_METHODS = "initial_state", "update", "threshold", "reset", "efficacy"
_KEY_COLUMNS = "trial", "step", "id", "time_ms"
_NETTED = (
    "It splits inputs.synapses by sign, or is otherwise not linear in it. That is one net sum, in which the "
    "excitation and inhibition of a step have cancelled, so two conductances would both come out too small. "
    "Add it to one variable, or set signs_may_cancel = True in the class to accept the approximation."
)


def flushed(x: Any) -> Any:
    return np.where(abs(x) < TINY, 0, x)


@dataclass(frozen=True, eq=False)
class Equations:
    """A model without its parameters' values. Equal ones share their compiled kernels.

    Each program takes the state `x` and the `constants`. `update` also takes synapses, current and noise.
    """

    conventions: Conventions
    may_diverge: bool  # The limits on its parameters keep `LIF` finite, and a published model may hold a NaN.
    variables: tuple[str, ...]
    held: tuple[bool, ...]  # for each variable
    by_cell: tuple[bool, ...]  # for each constant
    update: lanes.Program
    threshold: lanes.Program
    reset: lanes.Program
    efficacy: lanes.Program | None
    kick: lanes.Program | None

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.conventions.dtype)

    @property
    def columns(self) -> tuple[str, ...]:
        """What tables call the variables."""
        return tuple(f"{name}_mv" if name in self.conventions.in_mv else name for name in self.variables)

    def reads(self, name: str) -> bool:
        """Whether `update` uses this input."""
        return self.update.parameters[name] in lanes.steps_of(self.update.results)

    @cached_property
    def digest(self) -> str:
        programs = self.update, self.threshold, self.reset, self.efficacy, self.kick
        parts = (
            self.conventions[:4],
            self.may_diverge,
            self.variables,
            self.held,
            self.by_cell,
            [p and p.digest for p in programs],
        )
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Equations) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)


class Trace(NamedTuple):
    equations: Equations
    derive: lanes.Program  # from the numeric parameters to the starting state, and then the constants
    lines: tuple[Line, ...]  # where each result of that is first used

    @property
    def digest(self) -> str:
        return hashlib.sha256((self.equations.digest + self.derive.digest).encode()).hexdigest()


def trace(model: NeuronModel, parameters: Mapping[str, Value], is_built_in: bool) -> Trace:
    """Record a model, with symbols for these of its attributes."""
    name = type(model).__name__
    for method in () if is_built_in else _METHODS:
        for variable, line in changeable_reads(type(model), getattr(type(model), method), set()):
            raise Error(
                f"{name}.{method} reads {variable}, which can change without the model's knowing. Make it a "
                f"field of the model, or a number in its class.{quoted(line)}"
            )
    first = _Tracer(model, parameters, is_built_in)
    result = first.run()
    if not is_built_in:
        second = _Tracer(model, parameters, is_built_in)
        differs = second.run().digest != result.digest
        pairs = zip(first.recorder.literals, second.recorder.literals, strict=False)
        changed = next((one[1] for one, other in pairs if one != other), None)
        if differs or changed:
            where = quoted(changed or first.line("update"))
            raise Error(
                f"{name} gives other equations each time, so it reads something that changes, such as a "
                f"random number or the clock. For noise, use inputs.noise.{where}"
            )
    return result


def gives_again(model: NeuronModel, parameters: Mapping[str, Value], digest: str) -> bool:
    """Whether a user's model, which `trace` has accepted before, still has the same equations."""
    return _Tracer(model, parameters, is_built_in=False).run().digest == digest


def _treats_signs_apart(results: Iterable[Expr], synapses: Expr) -> bool:
    """Whether a multiple of the input meets anything but arithmetic before it is added to other values."""
    multiples = {synapses}
    for step in lanes.steps_of(results):
        given = [operand in multiples for operand in step.operands]
        if step.op in ("add", "sub"):
            multiples |= {step} if all(given) else set()
        elif any(given):
            if step.op not in ("neg", "mul", "div", "where") or (step.op == "mul" and all(given)):
                return True
            multiples.add(step)
    return False


class _Namespace(SimpleNamespace):
    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"there is no {name!r} among {', '.join(vars(self))}")

    def __setattr__(self, name: str, value: Any) -> None:
        raise Error(f"It assigns to {name}. Return the new values in a dict instead.")


class _Tracer:
    def __init__(self, model: NeuronModel, parameters: Mapping[str, Value], is_built_in: bool) -> None:
        self._is_built_in = is_built_in
        self.recorder = recorder = Recorder(np.dtype(model._conventions.dtype))
        self._model: Any = object.__new__(type(model))
        self._model.__dict__.update(vars(model))
        for name, value in parameters.items():
            object.__setattr__(
                self._model, name, recorder.parameter(None if isinstance(value, ByCell) else value)
            )

    def run(self) -> Trace:
        model, recorder = self._model, self.recorder
        initial = self._initial_state()
        state = {name: recorder.variable() for name in initial}
        inputs = {name: recorder.variable() for name in ("synapses", "current", "noise")}
        s = _Namespace(**state)

        updated = self._variables("update", state, self._call("update", s, _Namespace(**inputs), model.dt_ms))
        if missing := [name for name in state if name not in updated]:
            raise self._error("update", f"It does not return {missing[0]!r}. Return every variable.")
        if not model.signs_may_cancel and _treats_signs_apart(updated.values(), inputs["synapses"].expr):
            raise self._error("update", _NETTED)
        for name, start in initial.items():
            starts_at_zero = recorder.is_shared(start) and recorder.evaluated(start) == 0
            if starts_at_zero and updated[name] is not state[name].expr and not model._conventions.published:
                updated[name] = lanes.where(abs(updated[name]) < TINY, 0, updated[name])
        fires = self._call("threshold", s)
        if not isinstance(fires, bool | np.bool_) and not (
            isinstance(fires, Symbol) and fires.expr.dtype == bool
        ):
            raise self._error("threshold", "It returns no comparison. Return one such as s.v >= 30.")
        reset = self._variables("reset", state, self._call("reset", s))
        efficacy = self._call("efficacy", s)
        results = {
            "update": [updated[name] for name in state],
            "threshold": [recorder.lifted(fires, on_host=False)],
            "reset": [reset.get(name, symbol.expr) for name, symbol in state.items()],
            "efficacy": [] if efficacy is None else [self._number("efficacy", efficacy)],
            "kick": [self._number("update", model.kick_mv)] if model._conventions.event == "kicks" else [],
        }
        return self._assembled(initial, state, inputs, results)

    def _assembled(
        self,
        initial: dict[str, Expr],
        state: dict[str, Symbol],
        inputs: dict[str, Symbol],
        results: dict[str, list[Expr]],
    ) -> Trace:
        recorder, name = self.recorder, type(self._model).__name__
        steps = set(lanes.steps_of(expr for exprs in results.values() for expr in exprs))
        constants = {host: use for host, use in recorder.constants.items() if use[0] in steps}
        if len(steps) > MAX_OPERATIONS or len(constants) > MAX_CONSTANTS:
            raise Error(
                f"{name} takes {len(steps):,} operations and {len(constants):,} constants a step, and the "
                f"limits are {MAX_OPERATIONS:,} and {MAX_CONSTANTS}. Shorten dt_ms rather than loop."
            )
        shared = {
            "x": tuple(symbol.expr for symbol in state.values()),
            "constants": tuple(argument for argument, _ in constants.values()),
        }
        given = {key: symbol.expr for key, symbol in inputs.items()}
        programs: dict[str, Any] = {}
        for method, exprs in results.items():
            if method != "update" and set(given.values()) & set(lanes.steps_of(exprs)):
                raise self._error(method, "It uses inputs that update kept. Put them in a state variable.")
            parameters = shared | given if method == "update" else shared
            programs[method] = program(method, parameters, exprs) if exprs else None
        by_cell = tuple(not recorder.is_shared(host) for host in constants)
        equations = Equations(
            self._model._conventions,
            not self._is_built_in,
            tuple(state),
            self._held(state),
            by_cell,
            **programs,
        )
        if len({*equations.columns, *_KEY_COLUMNS}) < len(state) + len(_KEY_COLUMNS):
            taken = (
                f"Tables call v v_mv, and have the columns {', '.join(_KEY_COLUMNS)}. Rename the variable."
            )
            raise self._error("initial_state", f"A variable's name is taken. {taken}")
        derived = [as_float(expr, np.float64) for expr in (*initial.values(), *constants)]
        lines = (self.line("initial_state"),) * len(state) + tuple(line for _, line in constants.values())
        return Trace(equations, program("derive", {"parameters": tuple(recorder.parameters)}, derived), lines)

    def _initial_state(self) -> dict[str, Expr]:
        initial = self._dict("initial_state", self._call("initial_state"))
        if not 0 < len(initial) <= MAX_VARIABLES:
            raise self._error(
                "initial_state", f"It names {len(initial)} variables. Name 1 to {MAX_VARIABLES}."
            )
        for name in initial:
            if not (isinstance(name, str) and name.isidentifier()) or keyword.iskeyword(name):
                raise self._error("initial_state", f"It names a variable {name!r}. Give a Python name.")
        return {name: self._number("initial_state", value, on_host=True) for name, value in initial.items()}

    def _held(self, state: Mapping[str, Symbol]) -> tuple[bool, ...]:
        model, name = self._model, type(self._model).__name__
        if model.held is None and (not model.refractory_ms.is_shared or model.refractory_ms):
            raise Error(
                f"{name} has a refractory period, but does not say which variables are held during it. Set "
                'held = ("v",) in its class, or held = () for none.'
            )
        held = (model.held,) if isinstance(model.held, str) else model.held or ()
        if not isinstance(held, tuple | list) or any(variable not in state for variable in map(str, held)):
            raise Error(f"{name}.held is {held!r:.80}. Name some of its variables: {', '.join(state)}.")
        return tuple(variable in held for variable in state)

    def _variables(self, method: str, state: Mapping[str, Symbol], returned: Any) -> dict[str, Expr]:
        for name in self._dict(method, returned):
            if name not in state:
                known = ", ".join(state)
                raise self._error(method, f"It returns {name!r}, but initial_state names only {known}.")
        return {name: self._number(method, value) for name, value in returned.items()}

    def _dict(self, method: str, returned: Any) -> Mapping[str, Any]:
        if not isinstance(returned, Mapping):
            raise self._error(method, "It returns no dict. Return one from variables' names to their values.")
        return returned

    def _number(self, method: str, value: Any, on_host: bool = False) -> Expr:
        try:
            value = value[()] if isinstance(value, np.ndarray) and not value.ndim else value
            return as_float(
                self.recorder.lifted(value, on_host), np.float64 if on_host else self.recorder.dtype
            )
        except Error as error:
            raise self._error(method, str(error)) from None

    def _call(self, method: str, *arguments: Any) -> Any:
        name = type(self._model).__name__
        if method != "efficacy" and getattr(type(self._model), method) is getattr(NeuronModel, method):
            raise Error(f"{name} has no method {method}. Write {', '.join(_METHODS[:3])} and reset.")
        try:
            return getattr(self._model, method)(*arguments)
        except Exception as error:
            line = users_line(reversed(list(traceback.walk_tb(error.__traceback__))))
            cause = str(error) if isinstance(error, Error) else f"It raises {type(error).__name__}: {error}"
            raise self._error(method, cause, line if line[0] else None) from error

    def _error(self, method: str, cause: str, line: Line | None = None) -> Error:
        where = quoted(line or self.line(method))
        return Error(f"{type(self._model).__name__}.{method} cannot be used. {cause}{where}")

    def line(self, method: str) -> Line:
        """Where a method returns, or where it begins if it returns in several places."""
        if not (code := getattr(getattr(type(self._model), method), "__code__", None)):
            return "", 0
        steps = dis.get_instructions(code)
        returns = {
            step.positions.lineno for step in steps if step.opname.startswith("RETURN") and step.positions
        }
        return code.co_filename, (returns.pop() if len(returns) == 1 else None) or code.co_firstlineno
