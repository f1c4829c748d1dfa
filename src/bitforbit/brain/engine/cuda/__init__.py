"""The simulator's CUDA back end."""
