"""What a request checks and resolves, if it has graded cells or light."""

from collections.abc import Sequence

from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.graded.cells import Graded, network_of
from bitforbit.brain.graded.light import Light, sampled, showing_of
from bitforbit.brain.graded.network import MAX_INPUT, MAX_PERIOD, Network
from bitforbit.brain.models.parameters import Parameters
from bitforbit.brain.models.values import numbers_of
from bitforbit.brain.stimuli import Current, Events, Poisson, Silence, Stimulus
from bitforbit.core.errors import Error


def check(graded: object, lights: Sequence[Light], clock: Parameters, steps: int, stored: bool) -> None:
    if graded is None:
        if lights:
            raise Error(
                f"{lights[0]} falls on graded photoreceptors, and no cell is graded. Give "
                "graded=brain.Graded(cells)."
            )
        return
    if not isinstance(graded, Graded | Network):
        raise Error(f"graded is {graded!r:.60}. Give brain.Graded(cells).")
    if not 1 <= clock.steps(graded.step_ms, "Graded's step_ms") <= MAX_PERIOD:
        raise Error(
            f"Graded's step_ms is {graded.step_ms:g}. Give 1 to {MAX_PERIOD:,} steps of {clock.dt_ms:g} ms."
        )
    for light in lights:
        if showing_of(light, clock, steps).start >= steps and not stored:
            raise Error(
                f"{light} starts after the trial of {clock.time_ms(steps):,.10g} ms has ended. Start it "
                "earlier, or lengthen duration_ms."
            )


def resolved(
    cns: Connectome, graded: Graded | Network, lights: Sequence[Light], stimuli: Sequence[Stimulus],
    clock: Parameters, steps: int,
) -> tuple[Network, tuple[Light, ...]]:  # fmt: skip
    network = network_of(graded, cns, bool(lights)) if isinstance(graded, Graded) else graded
    for stimulus in stimuli:
        if isinstance(stimulus, Silence) or not (own := network.has(stimulus.ids)).any():
            continue
        if isinstance(stimulus, Poisson | Events):
            raise Error(
                f"{stimulus} would make cell {stimulus.ids[own][0]} fire, but it is graded and has no "
                "spikes. Give it a Current, or a Light."
            )
        if isinstance(stimulus, Current) and abs(stimulus.table).max(initial=0) > MAX_INPUT:
            raise Error(f"{stimulus} is too large for a graded cell. Give at most ±{MAX_INPUT:g}.")
    return network, tuple(sampled(light, network, clock, steps) for light in lights)


def slowest_ms(graded: Graded | Network) -> float:
    return float((numbers_of(graded.tau_ms) if isinstance(graded, Graded) else graded.tau_ms).max())
