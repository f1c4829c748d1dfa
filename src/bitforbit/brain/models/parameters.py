"""The neuron's parameters, and how times become steps."""

import decimal
import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from bitforbit.brain.quantities import check_plain
from bitforbit.core.errors import Error, finite_number, nearest

MAX_STEPS = 10**9  # A step plus a refractory period still fits in 32 bits.
MAX_DELAY_STEPS = 4096
LARGEST = 1e9


@dataclass(frozen=True)
class Parameters:
    """The parameters of the published models "malecns" and "shiu", which all cells share.

    The defaults are those of Shiu et al. 2024 (doi:10.1038/s41586-024-07763-9).

    Args:
        dt_ms: The time step, in ms. Every other time must be a whole number of steps.
        rest_mv: The resting potential, in mV.
        reset_mv: The potential after a spike, in mV.
        threshold_mv: The spike threshold, in mV.
        tau_membrane_ms: The membrane time constant, in ms. Under "malecns" it is at least `dt_ms`.
        tau_synapse_ms: The synaptic time constant, in ms. Under "malecns" it is at least `dt_ms`.
        delay_ms: The time from a spike to its arrival, in ms: 1 to 4,096 steps.
        refractory_ms: The refractory period, in ms.
        synapse_mv: What a spike adds to the target's g through one synapse, in mV.
        kick_synapses: Under "shiu", a stimulus event adds so many times `synapse_mv` to v.

    Raises:
        Error: A value is not a finite number, is out of range, or is not a whole number of steps.

    Examples:
        >>> from bitforbit import brain
        >>> brain.Parameters(delay_ms=1.0).delay_steps
        10
    """

    dt_ms: float = 0.1
    rest_mv: float = -52.0
    reset_mv: float = -52.0
    threshold_mv: float = -45.0
    tau_membrane_ms: float = 20.0
    tau_synapse_ms: float = 5.0
    delay_ms: float = 1.8
    refractory_ms: float = 2.2
    synapse_mv: float = 0.275
    kick_synapses: float = 250.0

    def __post_init__(self) -> None:
        for field in fields(self):
            check_plain(getattr(self, field.name), field.name)
            value = finite_number(getattr(self, field.name), field.name)
            if abs(value) > LARGEST:
                raise Error(f"{field.name} is {value:g}. Give a value within ±{LARGEST:g}.")
            object.__setattr__(self, field.name, value)
        for name in ("dt_ms", "tau_membrane_ms", "tau_synapse_ms"):
            if getattr(self, name) < 1 / LARGEST:
                raise Error(f"{name} is {getattr(self, name):g}. Give at least {1 / LARGEST:g}.")
        if not 1 <= self.delay_steps <= MAX_DELAY_STEPS:
            raise Error(
                f"delay_ms is {self.delay_ms:g}, which is {self.delay_steps:,} steps of {self.dt_ms:g} ms. "
                f"Give a delay of 1 to {MAX_DELAY_STEPS:,} steps."
            )
        self.steps(self.refractory_ms, "refractory_ms")

    @classmethod
    def of(cls, given: "Parameters | Mapping[str, float] | None") -> "Parameters":
        """Make parameters of whatever `simulate` accepts as such.

        Args:
            given: A `Parameters`, a dict of those that differ from the defaults, or None.

        Returns:
            The parameters.

        Raises:
            Error: A name is unknown, or a value is invalid.
        """
        if isinstance(given, Parameters):
            return given
        if given is None:
            return _DEFAULTS
        if not isinstance(given, Mapping):
            raise Error(f"parameters is {given!r}. Give brain.Parameters(...) or a dict of its fields.")
        known = [field.name for field in fields(cls)]
        for name, value in given.items():
            if name in known and isinstance(value, Mapping | list):
                raise Error(
                    f"All cells share {name} under malecns and shiu. Give a number, or use the model lif."
                )
            if name not in known:
                choices = nearest(str(name), known, 2) or known
                raise Error(
                    f"There is no parameter {name!r}. Did you mean {' or '.join(choices)}? For noise, bias, "
                    "adaptation and depression, use the model lif."
                )
        return cls(**given)

    @property
    def delay_steps(self) -> int:
        """The delay, in steps."""
        return self.steps(self.delay_ms, "delay_ms")

    @property
    def refractory_steps(self) -> int:
        """The refractory period, in steps."""
        return self.steps(self.refractory_ms, "refractory_ms")

    @property
    def exact_step(self) -> tuple[float, float, float]:
        """The factors of an exactly integrated step: v - rest to itself, g to v, and g to itself."""
        dt, membrane, synapse = self.dt_ms, self.tau_membrane_ms, self.tau_synapse_ms
        # libm's exp differs between machines, and the caller's decimal context may be anything.
        context = decimal.Context(60, decimal.ROUND_HALF_EVEN, -999, 999, traps=[])
        a, b = (float(context.exp(decimal.Decimal.from_float(-dt / tau))) for tau in (membrane, synapse))
        return a, a * dt / membrane if membrane == synapse else (a - b) * synapse / (membrane - synapse), b

    def time_ms(self, steps: Any) -> Any:
        """Convert steps to a time.

        Args:
            steps: A number of steps, or an array of them.

        Returns:
            The time, in ms.
        """
        # Dividing gives 0.3 ms for step 3, where multiplying by 0.1 gives 0.30000000000000004.
        return steps / (1 / self.dt_ms)

    def steps(self, time_ms: float, name: str) -> int:
        """Convert a time to steps.

        Args:
            time_ms: The time, in ms.
            name: What an error calls it.

        Returns:
            The number of steps.

        Raises:
            Error: The time is out of range, or lies between two steps. It is never rounded.
        """
        check_plain(time_ms, name)
        exact = finite_number(time_ms, name) / self.dt_ms
        if not 0 <= exact <= MAX_STEPS:
            raise Error(f"{name} is {time_ms:g}. Give 0 to {MAX_STEPS:,} steps of {self.dt_ms:g} ms.")
        if abs(exact - round(exact)) > 1e-9 + 4 * math.ulp(exact):
            below, above = (self.dt_ms * count for count in (math.floor(exact), math.ceil(exact)))
            raise Error(
                f"{name} is {time_ms}, which is not a whole number of {self.dt_ms:g} ms steps. "
                f"Give {below:.12g} or {above:.12g}, or change dt_ms."
            )
        return round(exact)


_DEFAULTS = Parameters()
