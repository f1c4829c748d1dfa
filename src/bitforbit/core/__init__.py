"""Code that all engines share. Import its modules by name, since some of them load Numba or CUDA."""
