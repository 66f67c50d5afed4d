"""Linear layers whose GEMMs run in FP8: which layers, the casts, where each finds its weight, and the GEMMs."""
