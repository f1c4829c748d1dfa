"""Times `softmax` beside `torch.softmax` on the CPU, in turns: python tools/softmax_speed.py"""

import functools
import statistics
import sys
import time
import timeit

import torch

from bitforbit.softmax import softmax

LONG_ROWS = [((rows, 131_072), -1, torch.float32) for rows in (1, 16, 32, 64)]
OTHERS = [(shape, -1, torch.float32) for shape in [(1, 10), (1, 50_257), (8192, 10), (8192, 128), (1, 2**22)]]
OTHERS += [((1024, 1024), 0, torch.float32), ((16, 131_072), -1, torch.bfloat16)]


def median_us(calls):
    times = [[] for _ in calls]
    for _ in range(11):
        for call, samples in zip(calls, times, strict=True):
            time.sleep(0.02)  # PyTorch's threads spin for a while after its last call.
            call()
            count = max(3, min(1000, int(0.01 / timeit.timeit(call, number=1))))
            samples.append(1e6 * timeit.timeit(call, number=count) / count)
    return map(statistics.median, times)


if __name__ == "__main__":
    speedups = []
    for shape, axis, dtype in LONG_ROWS + OTHERS:
        x = torch.randn(shape).to(dtype)
        calls = [functools.partial(function, x, axis) for function in (softmax, torch.softmax)]
        ours, theirs, copy = median_us([*calls, functools.partial(torch.empty_like(x).copy_, x)])
        speedups.append(theirs / ours)
        sys.stdout.write(f"{shape} {axis} {dtype}: {ours:.1f} us, PyTorch {theirs:.1f}, a copy {copy:.1f}\n")
    mean = statistics.geometric_mean(speedups[: len(LONG_ROWS)])
    sys.stdout.write(f"Speed-up at 131,072 columns: {mean:.2f}\n")
