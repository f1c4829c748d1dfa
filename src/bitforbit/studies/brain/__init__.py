"""The benchmark of the simulator, and its rivals."""
