"""The compiled loop that runs a plan on the CPU. Threads meet between its steps inside it."""

import numpy as np
from numba import carray

from bitforbit.core import machine, pool
from bitforbit.core.jit import inlined, kernel
from bitforbit.fuse.runtime import ndarray_struct
from bitforbit.fuse.runtime.ndarray_struct import pointer

_TAKEN, _DONE = 0, 16  # Each counter has its own cache line.
COUNTERS = 32
_HEADER = 4


@inlined
def _next_task(counters: np.ndarray) -> int:
    machine.fetch_add(counters, _DONE, 1)
    return machine.fetch_add(counters, _TAKEN, 1)


@kernel
def run(table_at: int, counters_at: int, packed: bytes) -> bool:
    """Run a plan, unless `ndarray_struct.admit` rejects its arrays. Without counters, do all of it here.

    The table comes as an address, because arrays cost more to pass. It holds the number of steps, the most
    words that one takes, and the shape and contents of the expected layouts. Then each step has its code's
    address, its units, the units of a task, the number of its words, and a slot for each.

    Tasks are numbered through the whole plan, and a run of steps too small to share is one task. Each thread
    walks all the steps, and does the tasks that it draws once those of earlier steps are done.
    """
    header, passed = pointer(table_at), np.frombuffer(packed, np.int64)
    expected = carray(pointer(table_at + 8 * _HEADER), (header[2], header[3]))
    counters, shared = carray(pointer(counters_at), COUNTERS), counters_at != 0
    words = np.empty(len(passed) + 1 + header[1], np.int64)
    for word in range(len(passed)):
        words[word] = passed[word]
    if not ndarray_struct.admit(expected, words):
        return False
    words[len(passed)], arguments = 0, words[len(passed) + 1 :]
    saved_mode = machine.exchange_float_mode(machine.DEFAULT_FLOAT_MODE)
    task, first, alone = machine.fetch_add(counters, _TAKEN, 1) if shared else 0, 0, False
    step_at = table_at + 8 * _HEADER + expected.nbytes
    for _ in range(header[0]):
        step, slots = pointer(step_at), pointer(step_at + 32)
        address, units, per_task, count = step[0], step[1], step[2], step[3]
        tasks = (units + per_task - 1) // per_task if shared and per_task < units else 1
        if alone and tasks > 1:
            task, first, alone = _next_task(counters) if task == first else task, first + 1, False
        if task < first + tasks:
            if shared and not alone:
                pool.wait_for(counters, _DONE, first)
            for slot in range(count):
                arguments[slot] = words[slots[2 * slot]] + slots[2 * slot + 1]
            if tasks == 1:
                machine.call_at(address, arguments, 0, units)
            while tasks > 1 and task < first + tasks:
                start = (task - first) * per_task
                machine.call_at(address, arguments, start, min(start + per_task, units))
                task = _next_task(counters)
        first, alone = first + tasks * (tasks > 1), tasks == 1
        step_at += 32 + 16 * count
    machine.exchange_float_mode(saved_mode)
    return True
