"""The fast simulator. `scheduler` runs the time loop on a CPU or CUDA back end."""
