"""Shiu et al.'s equations, for Brian2 to integrate and schedule by its own rules. It imports nothing of ours.

`python in_brian2.py JOB.npz ...` writes JOB.out.npz for each job: the step and cell of each spike and each
input event, and every cell's last v and g in mV.
"""

import sys
from pathlib import Path

import brian2 as b2
import numpy as np
from brian2 import Hz, ms, mV

EQUATIONS = """
dv/dt = (v_0 - v + g) / t_mbr : volt (unless refractory)
dg/dt = -g / tau : volt (unless refractory)
rfc : second
"""


def simulate(job):
    dt = b2.defaultclock.dt = job["dt_ms"] * ms
    names = {
        "v_0": job["rest_mv"] * mV,
        "v_rst": job["reset_mv"] * mV,
        "v_th": job["threshold_mv"] * mV,
        "t_mbr": job["tau_membrane_ms"] * ms,
        "tau": job["tau_synapse_ms"] * ms,
        "kick": job["kick_synapses"] * job["synapse_mv"] * mV,
    }
    # Brian2's solution divides by the difference of two taus, unless it is told that they are one.
    equations = EQUATIONS.replace("/ tau", "/ t_mbr") if names["tau"] == names["t_mbr"] else EQUATIONS
    cells = b2.NeuronGroup(
        int(job["cells"]),
        equations,
        method="linear",
        threshold="v > v_th",
        reset="v = v_rst; w = 0; g = 0 * mV",
        refractory="rfc",
    )
    cells.v, cells.rfc = names["v_0"], job["refractory_ms"] * ms
    cells.rfc[job["stimulated"]] = 0 * ms

    synapses = b2.Synapses(cells, cells, "w : volt", on_pre="g += w", delay=job["delay_ms"] * ms)
    synapses.connect(i=job["pre"], j=job["post"])
    synapses.w = np.where(np.isin(job["pre"], job["silenced"]), 0, job["weight"]) * job["synapse_mv"] * mV

    spikes = b2.SpikeMonitor(cells)
    network = b2.Network(cells, synapses, spikes)
    drive = own_draws if job["own_draws_hz"] else given_events
    events = drive(network, cells, job, names["kick"])
    network.run(job["duration_ms"] * ms, namespace=names)
    fired = np.stack([np.rint(spikes.t / dt), spikes.i[:]], axis=1).astype(np.int64)
    return {"spikes": fired, "events": events(), "v_mv": cells.v / mV, "g_mv": cells.g / mV}


def given_events(network, cells, job, kick):
    driven, (steps, targets) = job["stimulated"], job["events"].T
    source = b2.SpikeGeneratorGroup(driven.size, np.searchsorted(driven, targets), steps * b2.defaultclock.dt)
    kicks = b2.Synapses(source, cells, on_pre="v += kick")
    kicks.connect(i=np.arange(driven.size), j=driven)
    network.add(source, kicks)
    return lambda: job["events"]


def own_draws(network, cells, job, kick):
    """The paper's kind of input. Its events show as jumps of v while the synapses act."""
    b2.seed(1)
    driven, rate = job["stimulated"], job["own_draws_hz"] * Hz
    network.add(b2.PoissonInput(cells[each : each + 1], "v", 1, rate, kick) for each in driven.tolist())
    before, after = (b2.StateMonitor(cells, "v", driven, when=f"{at}_synapses") for at in ("before", "after"))
    network.add(before, after)

    def events():
        places, steps = np.nonzero(after.v_ != before.v_)
        return np.stack([steps, driven[places]], axis=1)

    return events


if __name__ == "__main__":
    assert b2.__version__.startswith("2.9."), b2.__version__
    b2.prefs.codegen.target = "numpy"
    for path in map(Path, sys.argv[1:]):
        job = {name: value if value.ndim else value.item() for name, value in np.load(path).items()}
        np.savez(path.with_suffix(".out.npz"), **simulate(job))
