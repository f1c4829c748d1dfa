"""Benchmarks of each engine beside its baselines, and the published studies that we repeat.

Every study stands on `harness`, and uses the same file names: `workloads` (what is run, at which sizes),
`baselines` (the other implementations), `checks` (correctness), `speed` (timing), `results` (records), `run`
(the parts, in order) and `report` (tables and plots).
"""
