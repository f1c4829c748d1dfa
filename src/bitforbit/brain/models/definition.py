"""A model as plain data: its traced equations and its parameters. It holds nothing of the user's class."""

import dataclasses
import re
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from bitforbit.brain.models import linear, stepping
from bitforbit.brain.models.lif import check_reset
from bitforbit.brain.models.neuron_model import NeuronModel
from bitforbit.brain.models.parameters import Parameters
from bitforbit.brain.models.purity import attributes_read
from bitforbit.brain.models.symbols import quoted
from bitforbit.brain.models.tracing import Equations, Trace, gives_again, trace
from bitforbit.brain.models.values import ByCell, Value, numbers_of, value_of
from bitforbit.core import lanes
from bitforbit.core.errors import Error

CLOCK = "dt_ms", "delay_ms"
_MISNAMED = {
    "dt_ms": r"(dt|time_?step)(_m?s)?",
    "delay_ms": r"(syn\w*_)?delay(_m?s)?",
    "refractory_ms": r"((t|tau)_?ref(r|rac|ractory)?|refrac(tory)?(_period|_time)?)(_m?s)?",
}
Setting = bool | str | None  # A field of these types chooses between equations, and is no number in them.


class MissingModel(Error):
    """Something that was saved names a user's model, and its class has not been given."""


@dataclass(frozen=True, eq=False, repr=False)
class Definition:
    name: str
    parameters: Mapping[str, Value | Setting]  # the fields, with dt_ms, delay_ms and refractory_ms
    digest: str  # of the equations
    _trace: Trace | None  # None if it was read from a folder without the user's class
    gain: float = 1.0  # multiplies `inputs.synapses`

    @property
    def trace(self) -> Trace:
        if self._trace is None:
            raise MissingModel(
                f"The model {self.name} is a user's own, and saved folders hold no code. Give its class with "
                f"--model FILE.py:{self.name} (model={self.name} in Python)."
            )
        return self._trace

    @property
    def equations(self) -> Equations:
        return self.trace.equations

    @cached_property
    def numbers(self) -> dict[str, Value]:
        return {name: value for name, value in self.parameters.items() if isinstance(value, float | ByCell)}

    @cached_property
    def clock(self) -> Parameters:
        """The step and the delay. The other fields mean nothing."""
        for name in CLOCK:
            if not isinstance(self.parameters[name], float):
                raise Error(f"{name} is {self.parameters[name]}. Give one number, which all cells share.")
        times: dict[str, Any] = {name: self.parameters[name] for name in CLOCK}
        return Parameters(**times, refractory_ms=0)

    @cached_property
    def refractory(self) -> np.ndarray:
        """The steps after a spike on which a cell cannot fire: one number, or one for each cell."""
        times, cells = np.unique(numbers_of(self.numbers["refractory_ms"]), return_inverse=True)
        steps = np.array([self.clock.steps(time, "refractory_ms") for time in times.tolist()], np.int32)
        return np.maximum(steps - self.equations.conventions.spike_is_refractory, 0)[cells]

    def resolved(self, ids: np.ndarray, indices: Callable[[str], np.ndarray]) -> "Definition":
        """With a value for each of these cells, wherever they differ. `indices` finds a selection's."""
        by_cell = {name: value for name, value in self.numbers.items() if isinstance(value, ByCell)}
        found = {name: value.resolved(name, ids, indices) for name, value in by_cell.items()}
        if self.name == "lif":
            check_reset(self.numbers | found, ids)
        return self if found == by_cell else replace(self, parameters={**self.parameters, **found})

    @cached_property
    def _derived(self) -> list[np.ndarray]:
        given = [value.array if isinstance(value, ByCell) else value for value in self.numbers.values()]
        with np.errstate(over="ignore"):
            derived = [
                np.asarray(x).astype(self.equations.dtype) for x in lanes.to_numpy(self.trace.derive)(given)
            ]
        for values, line in zip(derived, self.trace.lines, strict=True):
            if not (self.equations.conventions.published or (finite := np.isfinite(values)).all()):
                cell = f" for the cell at index {finite.argmin():,}" if values.ndim else ""
                raise Error(
                    f"The parameters of {self.name} give {values[~finite].flat[0]}{cell}. Look for a "
                    f"division by 0, or a value too large for {values.dtype}.{quoted(line)}"
                )
        return derived

    @property
    def initial(self) -> list[np.ndarray]:
        """Each variable's starting value: one, or one for each cell."""
        return self._derived[: len(self.equations.variables)]

    @property
    def constants(self) -> list[np.ndarray]:
        """What the equations take as such: each is one number, or one for each cell."""
        return self._derived[len(self.equations.variables) :]

    @property
    def synapse_scale(self) -> np.ndarray:
        """From the integer input to `inputs.synapses`."""
        return np.array(
            self.gain / (stepping.FULL_EFFICACY if self.equations.efficacy else 1), self.equations.dtype
        )

    @cached_property
    def linear(self) -> linear.Linear | None:
        return linear.linear_of(self.equations, self.initial, self.constants, self.gain)

    def model(self, has_current: bool) -> stepping.Model:
        by_cell = isinstance(self.parameters["refractory_ms"], ByCell)
        return stepping.model_of(self.equations, has_current, bool(self.synapse_scale != 1), by_cell)

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def __repr__(self) -> str:
        return f"<{self.name} {self.digest[:16]}>"


# Checking a user's model and deriving its constants take longer than a short run on a GPU.
_last_of_class: "weakref.WeakKeyDictionary[type, Definition]" = weakref.WeakKeyDictionary()


def define(model: NeuronModel, name: str, is_built_in: bool) -> Definition:
    """Copy a model's parameters, and trace it."""
    defaults = {field.name: field.default for field in fields_of(type(model))}
    parameters: dict[str, Any] = {}
    for key in sorted({*defaults, *CLOCK, "refractory_ms"} - {"held"}):
        given = getattr(model, key)
        is_setting = isinstance(given, Setting | np.bool_) and not _is_number(defaults.get(key, 0))
        if is_setting and key not in (*CLOCK, "refractory_ms"):
            parameters[key] = bool(given) if isinstance(given, np.bool_) else given
        else:
            parameters[key] = value_of(given, key, defaults.get(key))
    is_plain = not is_built_in and not any(isinstance(value, ByCell) for value in parameters.values())
    last = _last_of_class.get(type(model)) if is_plain else None
    if last and repr(last.parameters) == repr(parameters) and gives_again(model, last.numbers, last.digest):
        return last
    if not is_built_in:
        _check_names(type(model), defaults)
    untraced = Definition(name, parameters, "", None)
    for time_ms in np.unique(numbers_of(parameters["refractory_ms"])).tolist():
        untraced.clock.steps(time_ms, "refractory_ms")
    traced = trace(model, untraced.numbers, is_built_in)
    definition = Definition(name, parameters, traced.digest, traced)
    if is_plain:
        _last_of_class[type(model)] = definition
    return definition


def _check_names(cls: type, fields: Iterable[str]) -> None:
    """Refuse what other simulators call the step, the delay or the refractory period, if nothing reads it."""
    members = {name: value for base in cls.__mro__[::-1] for name, value in vars(base).items()}
    read = attributes_read(members.values())
    for name in sorted({*members, *fields} - read):
        for meant, pattern in _MISNAMED.items():
            if name != meant and re.fullmatch(pattern, name, re.IGNORECASE):
                raise Error(f"{cls.__name__} sets {name}, which nothing reads. Call it {meant}, in ms.")


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def fields_of(cls: Any) -> tuple[dataclasses.Field[Any], ...]:
    """The fields of a model's class, after checking that none would be ignored or could change."""
    if not ("__dataclass_params__" in vars(cls) and cls.__dataclass_params__.frozen):
        raise Error(f"{cls.__name__} is not a frozen dataclass. Put @dataclass(frozen=True) above its class.")
    for field in (fields := dataclasses.fields(cls)):
        if field.name in vars(cls) and field.name not in cls.__annotations__:
            raise Error(
                f"{cls.__name__} sets {field.name} without a type, so it keeps the inherited default. Write "
                f"{field.name}: float = ... in its class."
            )
    return fields
