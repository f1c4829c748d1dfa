"""Compiles a plan and launches its kernels."""
