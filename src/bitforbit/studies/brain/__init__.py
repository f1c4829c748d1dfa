"""The simulator's benchmarks, and a published runtime study of six PyTorch backends."""
