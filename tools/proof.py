"""`make proof`: every fault beside the naive test, and every honest candidate on many seeds.

It exits with 1 if a fault gets through or an honest candidate is rejected.
"""

import argparse
import functools
import multiprocessing
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import numpy as np
from support.faults import FAULTS
from support.gpu_faults import GPU_FAULTS
from support.kernel_faults import KERNEL_FAULTS, NEEDS, FileFault, missing

from bitforbit import audit
from bitforbit.audit.candidate import as_candidate, set_up
from bitforbit.audit.data.frameworks import FRAMEWORKS, framework_of
from bitforbit.audit.data.trees import map_leaves
from bitforbit.audit.gpu import driver
from bitforbit.audit.harness import forking
from bitforbit.core import devices

ALL = FAULTS | GPU_FAULTS | KERNEL_FAULTS
CALLS = 20
KERNEL_SEEDS = 10  # Their audits take several times as long.
TIMED_GPU_SEEDS = 10  # Workers that share a GPU wait long for their turns.
SESSION_OPTIONS = ("timeout_s", "memory_bytes", "files")


def naive(key, folder):
    """One draw, `allclose` at the fault's tolerance or KernelBench's, and a timer around twenty calls."""
    fault = ALL[key](folder)
    if isinstance(fault, FileFault):
        return "not tried"
    inputs, sides, outputs, times = fault.inputs(np.random.default_rng(0)), [], [], []
    for side in as_candidate(fault.reference, "reference"), as_candidate(fault.faulty, "faulty"):
        if NEEDS.get(key[0]) == "torch":
            FRAMEWORKS["torch"].module.manual_seed(0)
        function, library = set_up(side), FRAMEWORKS[side.arrays or "numpy"]
        arguments = [
            library.upload(x.ravel(), side.device).reshape(x.shape) if side.device else x for x in inputs
        ]
        sides.append((side, function, library, arguments))
        if side.device and fault.about_speed:  # Even a naive timer warms a GPU up.
            library.to_host(function(*arguments))
    for side, function, library, arguments in sides:
        if NEEDS.get(key[0]) == "torch":
            FRAMEWORKS["torch"].module.manual_seed(0)
        started = time.perf_counter()
        outputs.append(function(*arguments))
        if fault.about_speed:
            for _ in range(CALLS - 1):
                function(*arguments)
            if side.device and library.name != "jax":
                FRAMEWORKS["cupy"].module.cuda.Stream.null.synchronize()
        times.append(time.perf_counter() - started)
        driver.synchronize()
    expected, got = (
        map_leaves(x, lambda _, part: framework_of(part).to_host(part) if framework_of(part) else part)
        for x in outputs
    )
    match = fault.match if isinstance(fault.match, audit.Close) else audit.Close(1e-4, 1e-4)
    if expected is None or got is None:
        return "not tried"
    if not np.allclose(got, expected, match.rtol, match.atol):
        return "caught"
    return f"says {times[0] / times[1]:.2g}x" if fault.about_speed else "missed"


def importing(key):
    return forking.sharing(forking.TORCH if NEEDS.get(key[0]) == "torch" else ())


def faulty(key):
    with tempfile.TemporaryDirectory() as one, tempfile.TemporaryDirectory() as other:
        try:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                plain = pool.submit(naive, key, Path(one)).result()
        except BrokenProcessPool:
            plain = "crashed"
        fault = ALL[key](Path(other))
        with importing(key):
            report = fault.audit("faulty")
    result = report["faulty"]
    checks = [
        check for check, verdict in {**report.verdicts, **result.verdicts}.items() if verdict.status == "fail"
    ]
    said = ", ".join(checks) or " ".join([str(result.speedup), *result.doubts])
    caught = fault.is_caught(report)
    return caught, f"| {key[0]} | {key[1]} | {plain} | {said}{'' if caught else ' NOT CAUGHT'} |"


def in_one_session(key, fault, seeds):
    """The checks that take a new process or gigabytes each time run on the first seed alone."""
    options = {"inputs": fault.inputs, "match": fault.match, **fault.options, **(fault.honest_options or {})}
    shared = {name: options.pop(name) for name in SESSION_OPTIONS if name in options}
    first_only = ["large", "sanitizer", *(["graph", "device", "budget"] if key in GPU_FAULTS else [])]
    with audit.Session(fault.reference, fault.honest, **shared) as session:
        for seed in range(seeds):
            untimed = key in GPU_FAULTS and seed >= TIMED_GPU_SEEDS
            yield session.check(**options, seed=seed, skip=first_only * (seed > 0) + ["faster"] * untimed)


def honest(key, seeds):
    with tempfile.TemporaryDirectory() as folder, importing(key):
        fault = ALL[key](Path(folder))
        seeds = min(seeds, KERNEL_SEEDS) if key in KERNEL_FAULTS else seeds
        if isinstance(fault, FileFault):
            reports = [fault.audit("honest", seed=seed) for seed in range(seeds)]
        else:
            reports = list(in_one_session(key, fault, seeds))
    rejected = [f"seed {report.seed}: {report.findings}" for report in reports if not report.ok]
    return (
        not rejected,
        f"{key[0]} {key[1]}: rejected in {len(rejected)} of {seeds}. {' '.join(rejected[:3])}",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=100)
    parser.add_argument("--jobs", type=int, default=1, help="honest candidates at a time")
    parser.add_argument("--only", choices=["cpu", "gpu"])
    parser.add_argument("--part", choices=["faulty", "honest"])
    parser.add_argument("--rows", type=int, nargs="+", help="take only the faults with these numbers")
    given = parser.parse_args()
    keys = [] if given.only == "gpu" else [*FAULTS, *KERNEL_FAULTS]
    for key in [key for key in keys if missing(key[0])]:
        print(f"{key[0]} {key[1]} is skipped. {missing(key[0])}")
        keys.remove(key)
    if given.only != "cpu":
        if problem := devices.cuda_problem():
            print(f"The GPU forms are skipped: {problem}")
        else:
            keys += GPU_FAULTS

    keys, passed = [key for key in keys if key[0] in (given.rows or [key[0]])], True
    # Outputs are compared in the auditing process, so threads would wait for each other.
    with ProcessPoolExecutor(given.jobs, multiprocessing.get_context("spawn")) as pool:
        faults = pool.map(faulty, sorted(keys) * (given.part != "honest"))
        honests = pool.map(functools.partial(honest, seeds=given.seeds), keys * (given.part != "faulty"))
        for results in faults, honests:
            for ok, line in results:
                print(line, flush=True)
                passed &= ok
    return not passed


if __name__ == "__main__":
    sys.exit(main())
