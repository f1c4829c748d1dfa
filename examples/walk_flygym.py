"""A fly with flygym's body and FlyWire's brain walks inside a turning, striped drum.

    MUJOCO_GL=disable python walk_flygym.py flywire-783 column_assignment.csv.gz flyvis-0000

It needs Python 3.12 and the extra `body`. The body and its gait are flygym's, the wiring is FlyWire's, and
the optic lobes have flyvis's parameters. These links between them are our own invention, and no fly's:

- The eyes see the drum alone, as worked out from the body's heading. flygym's own eyes are not used.
- The outputs are the descending neurons that hear the HS cells of one side, which report wide-field motion.
- Their spikes shorten the strides on that side. There is no nerve cord, and the gain is arbitrary.
"""

import sys

import numpy as np
from flygym import Simulation
from flygym.compose import FlatGroundWorld
from flygym.utils.math import Rotation3D
from flygym_demo import complex_terrain as gait

from bitforbit import brain

CALL_MS, DURATION_MS = 5, 1500
PERIOD_DEG, DRUM_DEG_S = 30, 60
SMOOTHING_MS, FULL_TURN_HZ = 100, 200  # So many more spikes a second on one side halve its strides.


class Body:
    def __init__(self) -> None:
        self.fly, world = gait.make_locomotion_fly(), FlatGroundWorld()
        world.add_fly(self.fly, [0, 0, 0.7], Rotation3D("quat", [1, 0, 0, 0]))
        self.physics = Simulation(world)
        self.rhythm = gait.make_tripod_cpg_network(self.physics.timestep)
        order = self.fly.get_actuated_jointdofs_order("position")
        self.legs = gait.CPGController(self.rhythm, gait.PreprogrammedSteps(), order)
        self.walk(np.ones(2), 200)

    def walk(self, strides: np.ndarray, ms: float) -> None:
        """`strides` are those of the left and the right legs, as shares of a full one."""
        self.rhythm.intrinsic_amps = np.repeat(strides, 3)
        for _ in range(round(ms / 1000 / self.physics.timestep)):
            gait.apply_locomotion_action(self.physics, self.fly.name, self.legs.step())
            self.physics.step()

    @property
    def heading_deg(self) -> float:
        """Of the thorax, and positive to the right."""
        w, x, y, z = self.physics.get_body_rotations(self.fly.name)[0]
        return -float(np.degrees(np.arctan2(2 * (w * z + x * y), 1 - 2 * (y * y + z * z))))


def steering_cells(cns: brain.Connectome) -> list[np.ndarray]:
    """Descending neurons with more synapses from the left HS cells than from the right, and the reverse."""
    left, right = (cns.partners(f"type=HS*,side={side}").set_index("id")["synapses"] for side in "LR")
    excess = right.sub(left, fill_value=0).reindex(cns.select("superclass=descending"))
    return [excess.index[excess < 0].to_numpy(), excess.index[excess > 0].to_numpy()]


def trial(cns: brain.Connectome, lobes: brain.Graded, drum_deg_s: float, silence: np.ndarray) -> str:
    left, right = steering_cells(cns)
    fly, body = brain.Simulation(cns, outputs=[*left, *right], model=brain.LIF(), graded=lobes), Body()
    azimuths, headings = lobes.eyes.columns["azimuth_deg"].to_numpy(), [body.heading_deg]
    hz, total = np.zeros(2), np.zeros(2, int)
    for ms in range(0, DURATION_MS, CALL_MS):
        stripes = np.sin(2 * np.pi * (azimuths + headings[-1] - drum_deg_s * ms / 1000) / PERIOD_DEG)
        counts = fly.step(10 * CALL_MS, light=0.5 + 0.5 * stripes, silence=silence)
        spikes = np.array([counts[: left.size].sum(), counts[left.size :].sum()])
        hz, total = hz + (1000 * spikes - CALL_MS * hz) / SMOOTHING_MS, total + spikes
        body.walk(1 - np.clip((hz - hz[::-1]) / FULL_TURN_HZ, 0, 1) / 2, CALL_MS)
        headings.append(body.heading_deg)
    turned = np.unwrap(headings, period=360)[-1] - headings[0]
    return f"{total[0]:5,} spikes left, {total[1]:5,} right; it turned {turned:+4.0f} degrees"


def main(connectome: str, columns: str, network: str) -> None:
    cns = brain.load(connectome)
    cns, lobes = brain.Flyvis(network).on(cns, brain.Eyes(cns, columns))
    for name, silence in ("intact", cns.ids[:0]), ("T4 and T5 silenced", cns.select("type=T4*|T5*")):
        for speed in DRUM_DEG_S, -DRUM_DEG_S:
            print(
                f"{name:>18}, drum at {speed:+} degrees a second: {trial(cns, lobes, speed, silence)}",
                flush=True,
            )


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(*sys.argv[1:])
