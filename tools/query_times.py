"""The processor time of questions about wiring, on a connectome, or on the full-size synthetic brain."""

import statistics
import sys
import time
import timeit

from bitforbit import brain

cns = brain.load(sys.argv[1]) if sys.argv[1:] else brain.synthetic()
taste, motor, half = "class=gustatory", "superclass=*motor", cns.ids[::2]
QUESTIONS = {
    "partners out": lambda: cns.partners(taste),
    "partners in, by type": lambda: cns.partners(motor, "in", by="type"),
    "partners of half the cells": lambda: cns.partners(half),
    "paths, 3 hops": lambda: cns.paths(taste, motor, max_hops=3),
    "paths, 6 hops, half the cells to one": lambda: cns.paths(half, cns.ids[1], max_hops=6),
    "subgraph of half the cells": lambda: cns.subgraph(half),
    "to_scipy, signed": lambda: cns.to_scipy(signed=True),
}

print(cns)
for name, ask in QUESTIONS.items():
    first, *later = timeit.repeat(ask, timer=time.process_time, number=1, repeat=4)
    print(f"{name}: {first:.3f} s at first, then {statistics.median(later):.3f} s", flush=True)
