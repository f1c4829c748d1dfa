"""NPBench's NumPy kernels, unchanged under `fuse.jit`, beside its own versions for Numba and JAX."""
