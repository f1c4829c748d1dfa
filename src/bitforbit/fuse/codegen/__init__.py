"""Writes a plan's kernels as LLVM or CUDA C++."""
