"""Optimizers that transform whole matrices, such as Muon, on shards."""
