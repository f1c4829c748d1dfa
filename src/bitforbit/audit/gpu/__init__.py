"""Access to the CUDA driver, the CUPTI tracer and the toolkit's programs."""
