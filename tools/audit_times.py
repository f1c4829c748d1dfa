"""How long one default audit of a millisecond function takes: `python tools/audit_times.py torch cuda`."""

import argparse
import importlib
import os
import time

import numpy as np

from bitforbit import audit

SORTED = {"numpy": 200_000, "torch": 12_000, "jax": 5_000}  # values that take about a millisecond


def factory(name, device):
    library = importlib.import_module("jax.numpy" if name == "jax" else name)
    shape, where = (SORTED[name], {}) if device == "cpu" else ((1024, 1024), {"device": device})

    def inputs(rng):
        host = rng.standard_normal(shape, np.float32) / 32
        return (library.asarray(host, **where if name == "torch" else {}),)

    return inputs


def sort(x):
    """Like `products` it names no library, so its workers cannot tell which they will need."""
    if isinstance(x, np.ndarray):
        return np.sort(x)
    found = x.sort()
    return getattr(found, "values", found)


def products(x):
    y = x
    for _ in range(12):
        y = y @ x
    return y


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=[*SORTED, "cupy"])
    parser.add_argument("device", choices=["cpu", "cuda"])
    parser.add_argument("--declared", action="store_true", help="give the candidates their device")
    parser.add_argument("--candidates", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=6)
    given = parser.parse_args()
    if (given.library, given.device) in (("numpy", "cuda"), ("cupy", "cpu")):
        parser.error(f"{given.library} does not run on {given.device}")
    os.environ["JAX_PLATFORMS"] = given.device  # Otherwise JAX takes whichever it finds.
    function = sort if given.device == "cpu" else products
    candidate = audit.Candidate(function, device=given.device if given.declared else None)
    candidates = {str(number): candidate for number in range(given.candidates)}
    inputs, times_s = factory(given.library, given.device), []
    for _ in range(given.repeats):
        started = time.perf_counter()
        report = audit.check(candidate, candidates, inputs)
        times_s.append((time.perf_counter() - started) / given.candidates)
        assert report.ok, report
    call_ms = 1000 * report["0"].timing.wall_s
    print(f"{min(times_s):.1f} to {max(times_s):.1f} s a candidate, whose call takes {call_ms:.2g} ms")


if __name__ == "__main__":
    main()
