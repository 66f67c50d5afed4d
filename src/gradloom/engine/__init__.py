"""parallelize() and the Engine."""
