"""Which estimate to take: the simplest of those whose times the model can't tell apart."""

import math
from collections.abc import Callable, Sequence

from gradloom.core.config import Layout
from gradloom.planner.estimate import ROOMY, Estimate

NEAR = 0.10
"""The error of an estimated time, between layouts of different kinds."""
_NEAR_OF_A_KIND = 0.03
_SAME = 0.01
_ZERO_ORDER = (1, 2, 3, 0)


def axes_of(layout: Layout) -> int:
    """`ep` beside `tp` adds none: the experts are sharded either way, and `ep` keeps their GEMMs wide."""
    sizes = max(layout.tp, layout.ep), layout.cp, layout.pp, layout.weight_shards, layout.replicas
    return sum(size > 1 for size in sizes)


def complexity(estimate: Estimate) -> int:
    return axes_of(estimate.layout) + (estimate.recompute == "offload")


def by_speed(estimate: Estimate) -> tuple[float, ...]:
    """Sorts those that fit by speed, and then the others by size."""
    return not estimate.fits, estimate.step_seconds if estimate.fits else 0.0, estimate.total_memory


def best_of_a_layout(estimates: Sequence[Estimate], memory: float) -> Estimate:
    """Chooses among the schedules, micro-batch sizes and ways to recompute of one layout."""
    return _choose(
        estimates,
        (_NEAR_OF_A_KIND, lambda estimate: estimate.total_memory > ROOMY * memory),
        (_SAME, lambda estimate: estimate.micro_batch_size),
    )


def best_layout(estimates: Sequence[Estimate], memory: float) -> Estimate:
    return _choose(
        estimates,
        (NEAR, complexity),
        (_NEAR_OF_A_KIND, lambda estimate: estimate.total_memory > ROOMY * memory),
        (_SAME, lambda estimate: _ZERO_ORDER.index(estimate.layout.zero)),
    )


def _choose(estimates: Sequence[Estimate], *preferences: tuple[float, Callable[[Estimate], int]]) -> Estimate:
    """Each preference in turn keeps, of the estimates within its tolerance of the fastest, those of the least cost."""
    left = [estimate for estimate in estimates if estimate.fits]
    if not left:
        return min(estimates, key=by_speed)
    for tolerance, cost in preferences:
        fastest = min(estimate.step_seconds for estimate in left)
        left = [estimate for estimate in left if estimate.step_seconds <= (1 + tolerance) * fastest]
        least = min(map(cost, left))
        left = [estimate for estimate in left if cost(estimate) == least]
    return min(left, key=by_speed)


def seconds_that_matter(axes: int, estimates: Sequence[Estimate], memory: float) -> float:
    """Returns the time above which one more layout could neither be chosen, nor show that the choice is too slow."""
    if not any(estimate.fits for estimate in estimates):
        return math.inf
    chosen = best_layout(estimates, memory)
    if axes < complexity(chosen):
        return (1 + NEAR) * min(estimate.step_seconds for estimate in estimates if estimate.fits)
    if axes == complexity(chosen):
        return (1 + _NEAR_OF_A_KIND) * chosen.step_seconds
    return chosen.step_seconds / (1 + NEAR)
