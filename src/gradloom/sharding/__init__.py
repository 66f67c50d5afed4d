"""Flat buffers, and the schedule that gathers weights and reduces gradients."""
