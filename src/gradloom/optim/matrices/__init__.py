"""Optimizers that transform full matrices, such as Muon, on shards."""
