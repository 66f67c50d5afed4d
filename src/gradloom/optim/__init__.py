"""Optimizers and clipping over sharded masters."""
