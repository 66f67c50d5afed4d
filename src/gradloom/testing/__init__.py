"""A pool of ranks and a one-process oracle."""
