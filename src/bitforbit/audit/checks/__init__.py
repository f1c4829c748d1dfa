"""The checks, a module for each group. Each takes a `Subject` and gives a `Verdict`."""
