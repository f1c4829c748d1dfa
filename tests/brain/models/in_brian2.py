"""Three models as a user of Brian2 would write them, in float64. `python in_brian2.py FOLDER` runs them."""

import sys
from pathlib import Path

import brian2 as b2
import numpy as np
from brian2 import ms

MODELS = {
    "lif": {
        "model": """
            dv/dt = (-52 - v + g + 2 + current - a) / (20*ms) : 1 (unless refractory)
            dg/dt = -g / (5*ms) : 1 (unless refractory)
            da/dt = -a / (60*ms) : 1""",
        "threshold": "v > own",
        "reset": "v = -52; g = 0; a += 1.5",
        "refractory": 2.2 * ms,
        "method": "exact",
        "start": {"v": -52},
        "synapse": "dx/dt = (1 - x) / (40*ms) : 1 (event-driven)",
        "on_pre": "g += 0.275 * weight * floor(1024 * x + 0.5) / 1024; x *= 0.8",
        "delay": 1.8 * ms,
    },
    "izhikevich": {
        "model": """
            dv/dt = (0.04 * v**2 + 5 * v + 140 - u + current) / ms : 1
            du/dt = 0.02 * (0.2 * v - u) / ms : 1""",
        "threshold": "v >= 30",
        "reset": "v = -65; u += own",
        "start": {"v": -65, "u": -13},
        "on_pre": "v += 0.5 * weight",
        "when": "before_thresholds",  # This takes up the last step's spikes.
    },
    "adex": {
        "model": """
            dv/dt = (-70.6 - v + 2*exp((v + 50.4)/2) - w + g + current) / (9.37*ms) : 1 (unless refractory)
            dw/dt = (0.133 * (v + 70.6) - w) / (144*ms) : 1
            dg/dt = -g * (1 - exp(-0.1 / 5)) / dt : 1""",
        "threshold": "v > -40.4",
        "reset": "v = -70.6; w += own",
        "refractory": 2.1 * ms,  # Brian2 counts the spike's own step.
        "start": {"v": -70.6},
        "on_pre": "g += 0.8 * weight",
    },
}


def simulate(job, spec):
    names = {key: b2.TimedArray(job[key], 0.1 * ms) for key in ("currents", "events")}
    cells = b2.NeuronGroup(
        job["own"].size,
        spec["model"] + "\ncurrent : 1\nown : 1 (constant)",
        threshold=f"{spec['threshold']} or events(t, i) > 0",
        reset=spec["reset"],
        refractory=spec.get("refractory", False),
        method=spec.get("method", "euler"),
    )
    cells.set_states(spec["start"] | {"own": job["own"]})
    cells.run_regularly("current = currents(t, i)", when="start")
    equations = "weight : 1\n" + spec.get("synapse", "")
    synapses = b2.Synapses(cells, cells, equations, on_pre=spec["on_pre"], delay=spec.get("delay", 1.7 * ms))
    synapses.connect(i=job["pre"], j=job["post"])
    synapses.set_states({"weight": job["weight"]} | ({"x": 1} if "synapse" in spec else {}))
    synapses.pre.when = spec.get("when", "synapses")
    monitor = b2.SpikeMonitor(cells)
    b2.Network(cells, synapses, monitor).run(len(job["events"]) * 0.1 * ms, namespace=names)
    return {"step": np.rint(monitor.t / (0.1 * ms)).astype(int), "cell": monitor.i[:], "v": cells.v[:]}


if __name__ == "__main__":
    b2.prefs.codegen.target = "numpy"
    for name, spec in MODELS.items():
        np.savez(
            Path(sys.argv[1], f"{name}-result.npz"),
            **simulate(np.load(Path(sys.argv[1], f"{name}.npz")), spec),
        )
