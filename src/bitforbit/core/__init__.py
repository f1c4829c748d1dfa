"""What every engine stands on. Import its modules by name: some of them load Numba or CUDA."""
