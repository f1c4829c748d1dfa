"""An order of steps that keeps a processor busy.

Depth first, each step waits for the one before it, and a core looks only some dozens of steps ahead for
other work. Breadth first, the values in hand outgrow the registers. This is between the two.
"""

import heapq
from collections import defaultdict
from collections.abc import Sequence

from bitforbit.core.lanes import Expr

_LOOK_AHEAD = 200  # steps
_STEPS_A_CYCLE = 1.5
_CYCLES = {"constant": 0, "view": 0, "load": 8, "div": 14, "sqrt": 20, "fma": 4, "mul": 3, "add": 3, "sub": 3}


def interleaved(steps: Sequence[Expr]) -> list[Expr]:
    """`steps` are depth first. Each turn takes the first that need not wait, or else the shortest wait."""
    done_at = dict[Expr, float]()
    inside, users, missing = set(steps), defaultdict[Expr, list[int]](list), dict[int, int]()
    waiting, ready, now = list[tuple[float, int]](), list[int](), 0.0

    def release(number: int) -> None:
        start = max((done_at.get(each, 0.0) for each in steps[number].operands), default=0.0)
        heapq.heappush(waiting, (start, number))

    while len(done_at) < len(steps):
        for number in range(len(missing), min(len(done_at) + _LOOK_AHEAD, len(steps))):
            lacking = {each for each in steps[number].operands if each in inside and each not in done_at}
            missing[number] = len(lacking)
            for each in lacking:
                users[each].append(number)
            if not lacking:
                release(number)
        now = now if ready else max(now, waiting[0][0])
        while waiting and waiting[0][0] <= now:
            heapq.heappush(ready, heapq.heappop(waiting)[1])
        step = steps[heapq.heappop(ready)]
        cycles = _CYCLES.get(step.op, 2)
        done_at[step], now = now + cycles, now + bool(cycles) / _STEPS_A_CYCLE
        for number in users.pop(step, ()):
            missing[number] -= 1
            if not missing[number]:
                release(number)
    return list(done_at)
