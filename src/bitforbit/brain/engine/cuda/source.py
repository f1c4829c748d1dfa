"""The CUDA source of the simulator, for one model and shape of run."""

import functools
from pathlib import Path

import numpy as np

from bitforbit.brain import models
from bitforbit.brain.engine import input_events, spike_log, synapses, voltage_bound
from bitforbit.brain.models.parameters import Parameters
from bitforbit.core import lanes, nvrtc, rng

TILE_THREADS = SWEEP_THREADS = 1024
SWEEPERS = SWEEP_THREADS - 64  # One warp is left to write the log, and one for the strays.
SOURCE_BITS, TARGET_BITS = 15, 10  # of an entry in a sweep's list
STRETCH = 128  # entries that a warp loads at once
DEALT_TOGETHER = 16  # listed cells
USUAL_STRAYS = 4  # in a window
ALARM = 1 << 15  # more than a GPU has multiprocessors

KERNELS = Path(__file__).with_name("kernels")
_FILES = (
    "hardware.cuh", "cell.cuh", "groups.cu", "bounds.cu", "replay.cu", "blocks.cu", "tiles.cu", "lists.cu",
    "sweeps.cu",
)  # fmt: skip


def generated(
    model: models.Model,
    window: int,
    edge: np.dtype,
    once: bool,
    block_threads: int,
    variants: bool = False,
    crowded: bool = False,
) -> str:
    """`once`: no cell can fire twice in a window. `block_threads`: the most that `blocks` is given.

    `crowded`: there are more trials than multiprocessors.
    """
    own = model.constants(Parameters()).size
    names = [f"c{i}" for i in range(own + 4)]
    rows = ("V", "G", "READY", "SPIKES", "EFFECT_V", "EFFECT_G", "PEAK", "ROWS", "NEVER")
    constants = {name: getattr(models, name) for name in rows} | {
        "WINDOW": window,
        "ONCE": int(once),
        "VARIANTS": int(variants),
        "CROWDED": int(crowded),
        "MODEL_CONSTANTS": own,
        "CELL_BITS": spike_log.CELL_BITS,
        "UNIT_BITS": voltage_bound.UNIT_BITS,
        "LEVEL_BITS": voltage_bound.LEVEL_BITS,
        "BLOCK_THREADS": block_threads,
        "TILE_THREADS": TILE_THREADS,
        "SWEEP_THREADS": SWEEP_THREADS,
        "SWEEPERS": SWEEPERS,
        "SOURCE_BITS": SOURCE_BITS,
        "TARGET_BITS": TARGET_BITS,
        "DEALT_TOGETHER": DEALT_TOGETHER,
        "STRETCH": STRETCH,
        "USUAL_STRAYS": USUAL_STRAYS,
        "ALARM": ALARM,
        "ROW_ALIGNMENT": synapses.ROW_ALIGNMENT,
    }
    lines = [f"constexpr int {name} = {value};" for name, value in constants.items()]
    lines.append(f"constexpr unsigned STIMULATED = {model.stimulated}u;")
    lines += [f"typedef {lanes.C_TYPES[model.dtype]} Real;", f"typedef {lanes.C_TYPES[edge]} Edge;"]
    lines.append(f"#define CONSTANT_PARAMETERS Real {', Real '.join(names)}")
    lines.append(f"#define CONSTANTS {{{', '.join(names)}}}")
    programs = (
        model.step,
        model.drift,
        model.settle,
        voltage_bound.track(model.dtype),
        rng.PHILOX,
        input_events.DRAW,
    )
    lines += map(lanes.to_cuda, programs)
    return "\n".join(lines)


@functools.cache
def source(
    model: models.Model,
    window: int,
    edge: np.dtype,
    once: bool,
    block_threads: int,
    variants: bool = False,
    crowded: bool = False,
) -> str:
    before = generated(model, window, edge, once, block_threads, variants, crowded)
    return nvrtc.joined(before, (KERNELS / name for name in _FILES))
