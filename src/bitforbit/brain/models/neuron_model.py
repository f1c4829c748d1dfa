"""The interface on which every neuron model is written."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple


class Conventions(NamedTuple):
    """How the built-in models depart from what a user's model gets."""

    dtype: str = "float32"
    # What a stimulus event does. It "fires" a cell that is not refractory, "forces" any cell to fire, or
    # "kicks" v by the parameter `kick_mv`. A cell that can be kicked is never refractory.
    event: Literal["fires", "forces", "kicks"] = "fires"
    spike_is_refractory: bool = False  # The spike's own step counts towards the refractory period.
    published: bool = (
        False  # Its bits are fixed: the engine does not flush its state, or check its constants.
    )
    in_mv: tuple[str, ...] = ("v",)  # variables whose columns end in _mv


class NeuronModel:
    """The base class of a neuron model that you write. It runs on every device, with the same bits.

    Write a frozen dataclass. Its fields are the parameters. Each may be given as a number, as an array in the
    order of `connectome.neurons`, or as a dict from selections to numbers, in which later entries win, "*"
    is every cell, and other cells keep the default.

    A step is `update`, then `threshold` on the new state, then `reset` where that holds. A stimulus event
    makes its cell fire unless it is refractory. The methods are traced, so they may use arithmetic,
    comparisons, `&`, `|`, `~` and NumPy's element-wise functions, and `np.where` in place of `if`.

    The state is float32. What depends on parameters alone is worked out beforehand in float64, and rounded
    once. A variable that starts at 0 becomes 0 whenever its magnitude falls under 1e-20.

    Attributes:
        dt_ms: The time step, in ms. Like the next three, a subclass may set it or make it a field.
        delay_ms: The time from a spike to its arrival, in ms: 1 to 4,096 steps.
        refractory_ms: The time after a spike's step in which the cell cannot fire, in ms.
        held: The variables that keep their values from `reset` meanwhile. A refractory period needs it.
        signs_may_cancel: Allows `update` to split `inputs.synapses` by sign, as two conductances need. That
            is an approximation: the excitation and inhibition that reach a cell on one step have cancelled.

    Examples:
        >>> from dataclasses import dataclass
        >>> from bitforbit import brain
        >>> @dataclass(frozen=True)
        ... class Leaky(brain.NeuronModel):
        ...     tau_ms: float = 10.0
        ...
        ...     def initial_state(self):
        ...         return {"v": 0}
        ...
        ...     def update(self, s, inputs, dt):
        ...         return {"v": s.v + dt / self.tau_ms * (inputs.current - s.v) + 0.1 * inputs.synapses}
        ...
        ...     def threshold(self, s):
        ...         return s.v >= 10
        ...
        ...     def reset(self, s):
        ...         return {"v": 0}
        >>> cell = brain.Connectome.from_frames({"id": [1], "sign": [1]})
        >>> brain.simulate(cell, brain.Current([1], mv=20), 100, model=Leaky(), device="reference").n_spikes
        14
    """

    dt_ms: Any = 0.1
    delay_ms: Any = 1.8
    refractory_ms: Any = 0.0
    held: Sequence[str] | None = None
    signs_may_cancel: bool = False
    _conventions: ClassVar[Conventions] = Conventions()

    def initial_state(self) -> Mapping[str, Any]:
        """Name the state variables, and say where they start.

        Returns:
            Each variable's starting value, which may depend on the parameters.
        """
        raise NotImplementedError

    def update(self, s: Any, inputs: Any, dt: Any) -> Mapping[str, Any]:
        """Take one step.

        Args:
            s: The state, with an attribute for each variable.
            inputs: `inputs.synapses` is the sum of sign x count x efficacy over the spikes that arrive on
                this step. `inputs.current` is the sum of the cell's `Current`s. `inputs.noise` is a new
                near-normal number on each step, of mean 0 and variance 1, and within ±3.26.
            dt: The time step, in ms.

        Returns:
            The new value of every variable.
        """
        raise NotImplementedError

    def threshold(self, s: Any) -> Any:
        """Say whether the cell fires.

        Args:
            s: The state after `update`.

        Returns:
            A comparison, such as `s.v >= 30`.
        """
        raise NotImplementedError

    def reset(self, s: Any) -> Mapping[str, Any]:
        """Say what a spike does to its own cell.

        Args:
            s: The state after `update`.

        Returns:
            The new values of the variables that change.
        """
        raise NotImplementedError

    def efficacy(self, s: Any) -> Any:
        """Say how strongly a spike acts on its targets. Only models with short-term plasticity need this.

        Args:
            s: The state after `update`, and before `reset`.

        Returns:
            A number, which is clipped to between 0 and 1 and rounded to 1/1024; or None for full strength.
        """
        return None
