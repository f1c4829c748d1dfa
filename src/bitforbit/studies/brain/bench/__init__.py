"""`bitforbit brain bench`: the simulator timed beside Brian2 and a per-step CUDA graph."""
