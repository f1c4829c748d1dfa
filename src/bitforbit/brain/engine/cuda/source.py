"""The CUDA source of the simulator, for one model and shape of run."""

import functools
from pathlib import Path

import numpy as np

from bitforbit.brain.engine import input_events, noise, spike_log, synapses, voltage_bound
from bitforbit.brain.models import stepping
from bitforbit.core import lanes, nvrtc, rng

TILE_THREADS = SWEEP_THREADS = 1024
QUIET_THREADS, READERS = (
    512,
    4,
)  # of `step_quiet`, and its lanes for each mailbox, whose first words share a sector
SWEEPERS = SWEEP_THREADS - 64  # One warp is left to write the log, and one for overflow spikes.
SOURCE_BITS, TARGET_BITS = 15, 10  # of an entry in the lists of `step_resident`
WARP_ENTRIES = 128  # entries that a warp loads at once
SOURCES_PER_BLOCK = 16  # of `partition_edges`
USUAL_OVERFLOWS = 4  # in a window
MAX_TEAM = 128  # blocks that share a trial in `step_teams`
ALARM = 1 << 15  # more than a GPU has multiprocessors

KERNELS = Path(__file__).with_name("kernels")
_FILES = (
    "hardware.cuh", "neuron.cuh", "cell.cuh", "subgraph.cu", "bounds.cu", "replay.cu", "step_sparse.cu",
    "step_dense.cu", "resident_edges.cu", "step_resident.cu", "step_quiet.cu", "step_teams.cu",
)  # fmt: skip


def generated(
    model: stepping.Model,
    window: int,
    edge: np.dtype,
    fires_once: bool,
    block_threads: int,
    variants: bool = False,
    oversubscribed: bool = False,
) -> str:
    """The constants, types and model programs that precede the kernels.

    `fires_once`: no cell can fire twice in a window. `block_threads`: the most that `step_sparse` is given.
    `variants`: trials differ in their silencing. `oversubscribed`: trials outnumber the multiprocessors.
    """
    names = [f"c{i}" for i in range(model.n_constants + 4)]
    rows = "REFRACTORY_END", "SPIKES", "PSP_V", "PSP_G", "PEAK", "VARIABLES", "NEVER", "EFFICACY_BITS"
    constants = {name: getattr(stepping, name) for name in rows} | {
        **{name: model.row.get(name, 0) for name in ("FAULT", "COLUMN", "ID_LOW", "ID_HIGH", "TRIAL")},
        "ROWS": model.rows,
        "N_VARIABLES": model.n_variables,
        "N_PARAMETERS": model.n_parameters,
        "DEFERS_RESET": int(model.defers_reset),
        "NO_EVENTS": int(fires_once and model.driven_fire_freely),
        "HAS_EFFICACY": int(model.has_efficacy),
        "NOISE_STEPS": noise.STEPS,
        "WINDOW": window,
        "FIRES_ONCE": int(fires_once),
        "VARIANTS": int(variants),
        "OVERSUBSCRIBED": int(oversubscribed),
        "MODEL_CONSTANTS": model.n_constants,
        "CELL_BITS": spike_log.CELL_BITS,
        "UNIT_BITS": voltage_bound.UNIT_BITS,
        "LEVEL_BITS": voltage_bound.LEVEL_BITS,
        "BLOCK_THREADS": block_threads,
        "TILE_THREADS": TILE_THREADS,
        "SWEEP_THREADS": SWEEP_THREADS,
        "QUIET_THREADS": QUIET_THREADS,
        "READERS": READERS,
        "SWEEPERS": SWEEPERS,
        "SOURCE_BITS": SOURCE_BITS,
        "TARGET_BITS": TARGET_BITS,
        "SOURCES_PER_BLOCK": SOURCES_PER_BLOCK,
        "WARP_ENTRIES": WARP_ENTRIES,
        "USUAL_OVERFLOWS": USUAL_OVERFLOWS,
        "ALARM": ALARM,
        "MAX_TEAM": MAX_TEAM,
        "ROW_ALIGNMENT": synapses.ROW_ALIGNMENT,
    }
    lines = [f"constexpr int {name} = {value};" for name, value in constants.items()]
    lines.append(f"constexpr unsigned STIMULATED = {model.stimulated}u;")
    types = {"Real": model.dtype, "RealBits": model.int_dtype, "Edge": edge, "Record": model.record_dtype}
    lines += [f"typedef {lanes.C_TYPES[dtype]} {name};" for name, dtype in types.items()]
    lines.append(f"#define REAL_PARAMETERS Real {', Real '.join(names)}")
    lines.append(f"#define REALS {', '.join(names)}")
    lines.append(f"#define EACH_VARIABLE {', '.join(f'x[{i}]' for i in range(model.n_variables))}")
    steps = (
        model.step,
        model.subthreshold,
        model.apply_reset,
        model.variable,
        voltage_bound.track(model.dtype),
    )
    lines += map(lanes.to_cuda, (*steps, rng.GPU_PHILOX, input_events.DRAW, noise.BYTES, noise.VALUE))
    return "\n".join(lines)


@functools.cache
def source(
    model: stepping.Model,
    window: int,
    edge: np.dtype,
    fires_once: bool,
    block_threads: int,
    variants: bool = False,
    oversubscribed: bool = False,
) -> str:
    preamble = generated(model, window, edge, fires_once, block_threads, variants, oversubscribed)
    return nvrtc.joined(preamble, (KERNELS / name for name in _FILES))
