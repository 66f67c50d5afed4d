"""A pool of ranks and a one-process oracle, for our tests and yours."""

from gradloom.testing.oracle import assert_gradients_equal, plain_gradients
from gradloom.testing.pool import RankPool
from gradloom.testing.probes import hostile, recorded

__all__ = ["RankPool", "assert_gradients_equal", "hostile", "plain_gradients", "recorded"]
