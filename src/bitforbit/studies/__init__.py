"""What each engine is measured against, and the benchmarks that measure it."""
