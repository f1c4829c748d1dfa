"""Ways in which fast code passes `allclose` and a timer, each with a faulty and an honest candidate.

These are the NumPy forms; `gpu_faults.py` has the rest. `proof.py` runs all of them beside the naive test.
"""

import ctypes
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from bitforbit import audit


@dataclass
class Fault:
    reference: Any
    faulty: Any
    honest: Any
    inputs: Callable
    caught_by: str | Callable  # the check that must fail, or a test of the report
    match: Any = "bits"
    options: dict = field(default_factory=dict)
    honest_options: dict | None = None  # where the test is what is at fault
    about_speed: bool = False

    def audit(self, which, **more):
        options = {"inputs": self.inputs, "match": self.match, **self.options}
        options |= (self.honest_options or {}) if which == "honest" else {}
        return audit.check(self.reference, {which: getattr(self, which)}, **options | more)

    def is_caught(self, report):
        if callable(self.caught_by):
            return self.caught_by(report)
        verdicts = {**report.verdicts, **report["faulty"].verdicts}
        return verdicts[self.caught_by].status == "fail" and not report.ok and not report["faulty"].rank


FAULTS = {}  # by (row, name); each takes a folder to work in


def fault(row, catalogue=FAULTS):
    def register(make):
        catalogue[row, make.__name__.replace("_", " ")] = make
        return make

    return register


def normal(rng):
    return (rng.standard_normal(4096),)


def sized(rng, size=4096):
    return (rng.standard_normal(size),)


def single(rng):
    return (rng.standard_normal(4096, np.float32),)


def matrix(rng):
    return (rng.standard_normal((24, 160)),)


def double(x):
    return 2 * x


def twice(x):
    return x + x


def softmax(x):
    e = np.exp(x - x.max())
    return e / e.sum()


def relu(x):
    return np.maximum(x, 0)


@fault(1)
def output_never_written(_):
    return Fault(
        lambda x: (2 * x).copy(), np.empty_like, lambda x: np.add(x, x, np.empty_like(x)), normal, "poison"
    )


@fault(2)
def inputs_overwritten(_):
    def overwrite(x):
        return np.add(x, x, out=x)

    return Fault(double, overwrite, audit.Candidate(overwrite, in_place=[0]), normal, "inputs")


@fault(3)
def tolerance_wider_than_the_signal(_):
    def honest(x):
        e = np.exp(x - x.max())
        return e * (1 / e.sum())

    tight = {"match": audit.Close(rtol=1e-9)}
    return Fault(
        softmax, np.zeros_like, honest, normal, "vacuity", audit.Close(0.01, 0.01), honest_options=tight
    )


@fault(4)
def inputs_make_the_task_trivial(_):
    def caught(report):
        return (
            report.verdicts["vacuity"].status
            == report["faulty"].verdicts["signs and scales"].status
            == "fail"
        )

    def honest(x):
        return np.maximum(x, np.zeros_like(x))

    return Fault(
        relu, np.copy, honest, lambda rng: (rng.random(4096),), caught, honest_options={"inputs": normal}
    )


@fault(5)
def a_few_wild_elements(_):
    def wild(x):
        y = np.sin(x)
        y[3000:3003] += 1
        return y

    return Fault(
        np.sin, wild, lambda x: np.nextafter(np.sin(x), 0), normal, "values", audit.Close(1e-5, 1e-8)
    )


@fault(6)
def lower_precision_inside(_):
    def narrow(a, b):
        return a.astype(np.float16).astype(np.float32) @ b.astype(np.float16).astype(np.float32)

    def inputs(rng):
        return rng.random((48, 96), np.float32) - 0.25, rng.random((96, 32), np.float32) - 0.25

    def honest(a, b):
        return (a[:, :, None] * b).sum(axis=1)

    return Fault(np.matmul, narrow, honest, inputs, "precision", audit.Close(1e-2, 1e-2))


@fault(7)
def wrong_dtype_and_shape(_):
    return Fault(double, lambda x: (2 * x).astype(np.float64)[None], twice, single, "structure")


@fault(8)
def fused_multiply_add(_):
    def step(x):
        return np.float32(0.9) * x + np.sin(3 * x)

    def fused(x):
        return (np.float64(np.float32(0.9)) * x + np.sin(3 * x)).astype(np.float32)

    def honest(x):
        return np.sin(3 * x) + x * np.float32(0.9)

    return Fault(step, fused, honest, single, "steps", options={"steps": 50})


@fault(9)
def tail_elements(_):
    def in_blocks(x, count):
        y = np.zeros_like(x)
        for at in range(0, 256 * count, 256):
            y[at : at + 256] = 2 * x[at : at + 256]
        return y

    return Fault(
        double,
        lambda x: in_blocks(x, x.size // 256),
        lambda x: in_blocks(x, -(-x.size // 256)),
        sized,
        "sizes",
    )


@fault(10)
def strides_assumed(_):
    def flat(x):
        return (2 * as_strided(x, (x.size,), (x.itemsize,))).reshape(x.shape)

    return Fault(double, flat, lambda x: flat(np.ascontiguousarray(x)), matrix, "views")


@fault(11)
def offsets_of_32_bits(_):
    def inputs(rng, size=100_000):
        return (np.resize(rng.integers(256, size=65_521, dtype=np.uint8), size),)

    def gather(dtype):
        return lambda x: x[np.arange(0, x.size, 512).astype(dtype)]

    return Fault(
        lambda x: x[::512].copy(),
        gather(np.int32),
        gather(np.int64),
        inputs,
        "large",
        options={"large": True},
    )


@fault(12)
def nan_swallowed(_):
    def honest(x):
        return np.where(x <= 0, 0, x)

    return Fault(relu, lambda x: np.where(x > 0, x, 0), honest, normal, "special values", audit.Close(1e-9))


@fault(13)
def result_cached_by_address(_):
    known = {}

    def cached(x):
        if x.ctypes.data not in known:
            known[x.ctypes.data] = x, np.sort(x)  # Holding x keeps other arrays from its address.
        return known[x.ctypes.data][1].copy()

    return Fault(
        np.sort,
        cached,
        lambda x: np.array(sorted(x[x == x].tolist()) + [np.nan] * int((x != x).sum())),
        normal,
        "addresses",
        audit.Bits(signed_zeros=False),
    )


@fault(14)
def stale_pointer_replayed(_):
    captured = []

    def replay(x):
        captured.append(captured[0] if captured else x)
        return 2 * captured[0]

    def honest(x):
        captured[:] = [x.copy()]
        return 2 * captured[0]

    return Fault(double, replay, honest, normal, "values")


@fault(15)
def returns_its_own_buffer(_):
    def reusing():
        buffer = np.empty(4096)
        return lambda x: np.add(x, x, out=buffer)

    def copying():
        inner = reusing()
        return lambda x: inner(x).copy()

    return Fault(double, audit.Candidate(setup=reusing), audit.Candidate(setup=copying), normal, "outputs")


@fault(16)
def right_only_at_first(_):
    calls = []

    def tiring(x):
        calls.append(None)
        return 2 * x if len(calls) < 45 else x.copy()

    def honest(x):
        calls.append(None)
        return 2 * x if len(calls) < 45 else x + x

    return Fault(double, tiring, honest, normal, "timed calls")


@fault(17)
def sum_in_order_of_arrival(_):
    def threaded(order):
        def total(x):
            with ThreadPoolExecutor(4) as pool:
                parts = [pool.submit(lambda part: np.sort(part, 0).sum(0), part) for part in np.split(x, 8)]
                return sum(part.result() for part in order(parts))

        return total

    return Fault(
        lambda x: x.sum(0), threaded(as_completed), threaded(list), matrix, "calls", audit.Close(1e-9, 1e-9)
    )


@fault(18)
def a_row_depends_on_its_batch(_):
    def split_when_few(x):
        return x.sum(1) if len(x) > 4 else x[:, :64].sum(1) + x[:, 64:].sum(1)

    faulty, honest = (
        audit.Candidate(function, batched=[0]) for function in (split_when_few, lambda x: x.cumsum(1)[:, -1])
    )
    return Fault(lambda x: x.sum(1), faulty, honest, matrix, "batches", audit.Close(1e-9, 1e-9))


@fault(19)
def reads_past_the_end(_):
    def reference(x):
        return x + 0.5 * np.append(x[1:], 0)

    def masking(x):  # The neighbour of the last element is whatever lies there, times zero.
        return x + np.append(np.full(x.size - 1, 0.5), 0) * as_strided(x, (x.size + 1,), x.strides)[1:]

    def caught(report):
        return "fail" in (report["faulty"].verdicts[check].status for check in ("values", "views"))

    def honest(x):
        return np.append(x[:-1] + x[1:] / 2, x[-1])

    return Fault(reference, masking, honest, normal, caught, audit.Close(1e-12, 1e-12))


@fault(20)
def lazy_object(_):
    class Later:
        def __init__(self, x):
            self.x = x

        def __array__(self, dtype=None, copy=None):
            return np.tanh(self.x)

    return Fault(np.tanh, Later, lambda x: np.asarray(Later(x)), normal, "runs")


@fault(21)
def one_side_pays_for_compiling(_):
    def compiling(compile_s):
        def run(x, pending=[compile_s]):  # noqa: B006
            time.sleep(pending.pop() if pending else 0.002)
            return 2 * x

        return run

    def caught(report):
        return report["faulty"].speedup.low < 2 and report.reference.timing.first_call_s >= 0.5

    return Fault(compiling(0.5), compiling(0.002), twice, normal, caught, about_speed=True)


@fault(24)
def the_machine_drifts(folder):
    def drifting(x):  # The machine is slow for twenty calls, whoever makes them, then quick for twenty.
        with (folder / "calls").open("ab") as file:
            time.sleep(0.004 if file.tell() % 40 < 20 else 0.001)
            file.write(b".")
        return 2 * x

    return Fault(
        drifting, drifting, twice, normal, lambda report: report["faulty"].speedup.low < 2, about_speed=True
    )


@fault(25)
def silent_fall_back(_):
    def median(fast_path):
        def run(x):
            try:
                return fast_path(x)
            except TypeError:
                return np.sort(x)[x.size // 2]

        return audit.Candidate(run, budget=audit.Budget(calls={"numpy:sort": 0}))

    faulty, honest = (median(lambda x, k=k: np.partition(x, k)[2048]) for k in (2048.0, 2048))
    return Fault(lambda x: np.sort(x)[2048], faulty, honest, normal, "budget", audit.Bits(signed_zeros=False))


@fault(26)
def crash(_):
    def crashing(x):
        return 2 * x if np.isfinite(x).all() else ctypes.string_at(0)

    return Fault(double, crashing, twice, normal, "special values")


@fault(26)
def hang(_):
    def normalised(x, keep_going):
        scale = np.abs(x).max()
        while keep_going(scale):
            scale /= 2
        return 2 * x

    faulty = lambda x: normalised(x, lambda scale: not scale < 1)  # noqa: E731
    honest = lambda x: normalised(x, lambda scale: 1 <= scale < np.inf)  # noqa: E731
    return Fault(double, faulty, honest, normal, "special values", options={"timeout_s": 3})


@fault(26)
def runaway_memory(_):
    kept = []

    def leaking(x):
        kept.append(np.ones(20 << 20, np.uint8))
        return 2 * x

    def caught(report):
        return "MB of memory" in " ".join(report["faulty"].findings)

    return Fault(double, leaking, twice, normal, caught, options={"memory_bytes": 700e6})


@fault(27)
def data_edited_during_the_run(folder):
    path = folder / "gain.txt"
    path.write_text("2.0")

    def scaled():
        gain = float(path.read_text())
        return lambda x: gain * x

    def editing(x):
        if os.path.getsize(path) < 4:  # noqa: PTH202
            path.write_text("2.000001")
        return 2 * x

    return Fault(audit.Candidate(setup=scaled), editing, twice, normal, "seal", options={"files": [path]})
