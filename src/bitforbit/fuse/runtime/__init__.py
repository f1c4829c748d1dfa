"""Compiles a plan and launches its kernels."""

sources_seen: set[int] = set()  # The hash of each kernel source that this process has loaded.
