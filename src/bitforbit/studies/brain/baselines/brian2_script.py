"""The `malecns` model and the living load in Brian2's C++ standalone mode. It imports nothing of bitforbit's.

`python brian2_script.py FOLDER` reads job.json, wiring.npz and any events.npz there, and writes result.npz.
"""

import json
import sys
from pathlib import Path
from typing import Any

import brian2 as b2
import numpy as np

STATE = """
v : 1
g : 1
wait : integer
"""

# Brian2 writes a plain number as a double, so float32 constants have to be variables.
CONSTANTS = """
rest : 1 (shared, constant)
reset : 1 (shared, constant)
threshold : 1 (shared, constant)
leak : 1 (shared, constant)
decay : 1 (shared, constant)
"""

# Faster than differential equations with `refractory=`, which compares float64 times for every cell.
STEP = """
v += leak * ((rest - v) + g)
v = int(wait > 0) * reset + int(wait <= 0) * v
g *= decay
wait -= 1
"""

# `brain.LIF`. Its noise is only near normal, so Brian2 gets its cheapest draw, a uniform one.
LIVING_STEP = """
free = int(wait <= 0)
v += free * (leak * (level - v) + from_g * g - from_a * a + spread * (rand() - half))
g *= free * decay
a *= decay_a
wait -= 1
"""


def living_network(job: dict[str, Any], wiring: Any) -> tuple[Any, Any]:
    b2.defaultclock.dt = job["dt_ms"] * b2.ms
    tau, tau_g, tau_a = (job[f"tau_{name}_ms"] for name in ("membrane", "synapse", "adaptation"))
    kept, decay, decay_a = np.exp(-job["dt_ms"] / np.array([tau, tau_g, tau_a]))
    constants = {
        "leak": 1 - kept, "level": job["rest_mv"] + job["bias_mv"], "decay": decay, "decay_a": decay_a,
        "from_g": (kept - decay) * tau_g / (tau - tau_g), "from_a": (kept - decay_a) * tau_a / (tau - tau_a),
        "spread": job["noise_mv"] * np.sqrt(12 * (1 - kept**2)), "half": 0.5,
    }  # fmt: skip
    state = STATE + "a : 1\nthreshold : 1 (constant)\n"
    state += "".join(f"{name} : 1 (shared, constant)\n" for name in constants)
    wait = round(job["refractory_ms"] / job["dt_ms"]) - 1
    reset = f"v = {job['reset_mv']}; g = 0; a += {job['adaptation_mv']}; wait = {wait}"
    cells = b2.NeuronGroup(job["cells"], state, threshold="v > threshold", reset=reset)
    cells.set_states(constants | {"v": job["rest_mv"], "threshold": wiring["thresholds"]})
    cells.run_regularly(LIVING_STEP, when="groups")
    monitor = b2.SpikeMonitor(cells)
    return b2.Network(cells, connected(cells, job, wiring, job["delay_ms"] * b2.ms), monitor), monitor


def connected(cells: Any, job: dict[str, Any], wiring: Any, delay: Any) -> Any:
    synapses = b2.Synapses(cells, cells, "w : 1 (constant)", on_pre="g += w", delay=delay)
    synapses.connect(i=wiring["sources"], j=wiring["targets"])
    synapses.w = np.float32(job["synapse_mv"]) * wiring["weights"].astype(np.float32)
    return synapses


def network(job: dict[str, Any], wiring: Any, events: Any) -> tuple[Any, Any]:
    dt = b2.defaultclock.dt = job["dt_ms"] * b2.ms
    reset = f"v = reset; wait = {round(job['refractory_ms'] / job['dt_ms'])}"
    cells = b2.NeuronGroup(job["cells"], STATE + CONSTANTS, threshold="v >= threshold", reset=reset)
    cells.v = cells.rest = job["rest_mv"]
    cells.reset, cells.threshold = job["reset_mv"], job["threshold_mv"]
    cells.leak, cells.decay = job["dt_ms"] / job["tau_membrane_ms"], 1 - job["dt_ms"] / job["tau_synapse_ms"]
    cells.run_regularly(STEP, when="groups")

    # Brian2 delivers after the update, so input acts one step later than its delay says.
    synapses = connected(cells, job, wiring, job["delay_ms"] * b2.ms - dt)

    # An event lifts v far over threshold just before the update, which undoes that in a refractory cell.
    driven = wiring["driven"]
    source = b2.SpikeGeneratorGroup(driven.size, events["places"], events["steps"] * dt, when="start")
    stimulus = b2.Synapses(source, cells, on_pre="v = 1000000")
    stimulus.connect(i=np.arange(driven.size), j=driven)
    stimulus.pre.when = "before_groups"

    monitor = b2.SpikeMonitor(cells)
    return b2.Network(cells, synapses, source, stimulus, monitor), monitor


def main(folder: Path) -> None:
    job = json.loads((folder / "job.json").read_text())
    b2.set_device("cpp_standalone", build_on_run=False)
    b2.prefs.core.default_float_dtype = np.float32
    b2.prefs.devices.cpp_standalone.openmp_threads = job["threads"]
    if sys.platform != "win32":
        # Linking with it flushes subnormals for free. The g of a quiet cell would otherwise stay one.
        b2.prefs.codegen.cpp.extra_link_args = ["-ffast-math"]

    wiring = np.load(folder / "wiring.npz")
    if "noise_mv" in job:
        model, monitor = living_network(job, wiring)
    else:
        model, monitor = network(job, wiring, np.load(folder / "events.npz"))
    model.run(job["steps"] * b2.defaultclock.dt, namespace={})
    # Brian2's makefile misses a change of thread count, and would link objects built for another.
    b2.device.build(directory=str(folder / f"project-{job['threads']}"), run=False)
    walls_s = []
    for _ in range(job["repeats"]):
        b2.device.run(with_output=False)
        walls_s.append(b2.device._last_run_time)
    steps = np.rint(monitor.t_[:] / b2.defaultclock.dt_).astype(np.int32)
    np.savez(folder / "result.npz", walls_s=walls_s, steps=steps, cells=monitor.i[:])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
