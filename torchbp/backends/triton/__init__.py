"""The `triton` backend: a plan becomes a circuit, which a CUDA kernel runs, a case to a thread."""
