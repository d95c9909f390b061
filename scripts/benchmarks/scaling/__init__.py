"""Every task at every batch size, on each backend: the benchmark for a card."""
