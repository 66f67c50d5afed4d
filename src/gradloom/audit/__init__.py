"""Saving, reading and comparing gradients."""
