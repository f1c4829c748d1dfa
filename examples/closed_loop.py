"""A synthetic circuit turns a fly towards a smell: `python examples/closed_loop.py [DEVICE]`.

Each antenna excites the motor cells of its own side, and through interneurons inhibits those of the other.
"""

import sys

import numpy as np

from bitforbit import brain

ANTENNA, INTERNEURON, MOTOR = np.arange(60).reshape(3, 2, 10)  # each [left or right, cell]
DEGREES_A_SPIKE = 0.1


def circuit() -> brain.Connectome:
    bundles = [(ANTENNA, MOTOR, 25), (ANTENNA, INTERNEURON, 20), (INTERNEURON, MOTOR[::-1], 15)]
    pre, post, weight = np.array(
        [
            (source, target, synapses)
            for sources, targets, synapses in bundles
            for side in (0, 1)
            for source in sources[side]
            for target in targets[side]
        ]
    ).T
    neurons = {"id": np.arange(60), "sign": np.repeat([1, -1, 1], 20)}
    return brain.Connectome.from_frames(neurons, {"pre": pre, "post": post, "weight": weight})


def fly(simulation: brain.Simulation, bearing: float, duration_ms: int) -> float:
    """The smell lies `bearing` degrees to the left. Returns where it lies afterwards."""
    for _ in range(duration_ms // 2):
        contrast = min(max(bearing / 90, -1), 1)
        hz = np.repeat([100 * (1 + contrast), 100 * (1 - contrast)], 10)
        left, right = simulation.step(20, hz).reshape(2, 10).sum(axis=1)  # 20 steps are 2 ms.
        bearing -= DEGREES_A_SPIKE * (left - right)
    return bearing


def main(device: str = "auto") -> None:
    cns = circuit()
    intact = brain.Simulation(cns, inputs=ANTENNA.ravel(), outputs=MOTOR.ravel(), device=device)
    bearing = fly(intact, 60, 100)
    print(f"After 100 ms the smell lies at {bearing:.1f} degrees.")

    injured = brain.Simulation.resume(cns, intact.checkpoint(), device=device)
    injured.step(0, silence=ANTENNA[1, :5])
    print(f"Two seconds later it lies at {fly(intact, bearing, 2000):.1f} degrees.")
    print(f"With half the right antenna silenced it lies at {fly(injured, bearing, 2000):.1f} degrees.")


if __name__ == "__main__":
    main(*sys.argv[1:])
