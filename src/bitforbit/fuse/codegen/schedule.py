"""List scheduling of a kernel's steps.

Depth first, each step waits for the one before, and a core looks only some dozens of steps ahead for other
work. Breadth first, the live values outgrow the registers. This is between the two.
"""

import heapq
from collections import defaultdict
from collections.abc import Sequence

from bitforbit.core.lanes import Expr

_LOOK_AHEAD = 200  # steps
_STEPS_PER_CYCLE = 1.5
_CYCLES = {"constant": 0, "view": 0, "load": 8, "div": 14, "sqrt": 20, "fma": 4, "mul": 3, "add": 3, "sub": 3}


def interleaved(steps: Sequence[Expr]) -> list[Expr]:
    """Reorder depth-first steps, taking at each cycle the first that is ready, or else the soonest."""
    done_at = dict[Expr, float]()
    inside, users, missing = set(steps), defaultdict[Expr, list[int]](list), dict[int, int]()
    waiting, ready, now = list[tuple[float, int]](), list[int](), 0.0

    def release(number: int) -> None:
        start = max((done_at.get(operand, 0.0) for operand in steps[number].operands), default=0.0)
        heapq.heappush(waiting, (start, number))

    while len(done_at) < len(steps):
        for number in range(len(missing), min(len(done_at) + _LOOK_AHEAD, len(steps))):
            lacking = {
                operand for operand in steps[number].operands if operand in inside and operand not in done_at
            }
            missing[number] = len(lacking)
            for operand in lacking:
                users[operand].append(number)
            if not lacking:
                release(number)
        now = now if ready else max(now, waiting[0][0])
        while waiting and waiting[0][0] <= now:
            heapq.heappush(ready, heapq.heappop(waiting)[1])
        step = steps[heapq.heappop(ready)]
        cycles = _CYCLES.get(step.op, 2)
        done_at[step], now = now + cycles, now + bool(cycles) / _STEPS_PER_CYCLE
        for number in users.pop(step, ()):
            missing[number] -= 1
            if not missing[number]:
                release(number)
    return list(done_at)
