"""The array fuser beside NumPy, XLA and PyTorch."""
