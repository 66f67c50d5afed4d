"""The grid of ranks, and what each of its axes does. Pure arithmetic."""

import math
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

from gradloom.core.config import Layout

Axes = tuple[str, ...]
"""Any of the grid's axes, innermost first."""

STAGE: Axes = ("tp", "cp", "weight", "shard", "replica")
"""The ranks that have the same modules."""
ALL: Axes = (*STAGE, "pp")
EXPERTS: Axes = ("ep", "expert_shard", "expert_replica")
"""A stage's ranks as another grid, on which experts lie under `ep`. No set of axes mixes the two."""


def without(axes: Axes, dropped: Axes) -> Axes:
    return tuple(axis for axis in axes if axis not in dropped)


def _grid_of(axes: Axes) -> Axes:
    return (*EXPERTS, "pp") if axes and axes[0] in EXPERTS else ALL


class ParamAxes(NamedTuple):
    """The axes over which a parameter's gradient is summed, by what else they do. `placement` explains the levels."""

    unit: Axes
    """They split its unit, which is reduce-scattered in every micro-batch."""
    shard: Axes
    """They split its bucket's masters, which are reduce-scattered once a step."""
    replica: Axes
    """They hold copies of the masters, which are all-reduced once a step."""
    transient: bool
    """Whether the weights are whole only while they are used."""


@cache
def param_axes(layout: Layout, *, in_unit: bool, trainable: bool, cut: Axes = ()) -> ParamAxes:
    """`in_unit`: whether some module's call gathers and reduces it. Along the axes that `cut` it, ranks hold different
    elements, which are never summed."""
    summed = without(layout.loss_axes, cut)
    splitting: Axes = ("weight",) if layout.weight_shards > 1 else ("cp", "shard") if layout.zero > 1 else ()
    if _grid_of(cut) is not ALL:  # Every rank brings them other tokens, those of `tp` too.
        summed, splitting = without(EXPERTS, cut), ("expert_shard",) * (layout.zero > 1)
    transient = in_unit and layout.gathers_weights
    unit = without(splitting, cut) if in_unit and (trainable or transient) else ()
    shard = without(summed, (*unit, "replica", "expert_replica")) if layout.zero and trainable else ()
    return ParamAxes(unit, shard, without(summed, unit + shard), transient and bool(unit))


@dataclass(frozen=True)
class Grid:
    layout: Layout
    world_size: int

    @cached_property
    def sizes(self) -> dict[str, int]:
        layout = self.layout
        sizes = (layout.tp, layout.cp, layout.weight_shards, layout.data_shards(self.world_size), layout.replicas)
        in_stage = self.world_size // layout.pp
        in_replica = in_stage // layout.replicas
        shards = in_replica // math.gcd(in_replica, layout.ep)
        experts = layout.ep, shards, in_stage // layout.ep // shards
        return dict(zip(ALL + EXPERTS, (*sizes, layout.pp, *experts), strict=True))

    def ways(self, axes: Axes) -> int:
        return math.prod(map(self.sizes.__getitem__, axes))

    def stride(self, axes: Axes) -> int:
        """The distance between neighbours along the innermost of `axes`."""
        grid = _grid_of(axes)
        return self.ways(grid[: grid.index(axes[0])]) if axes else 1

    def index(self, axes: Axes, rank: int) -> int:
        """The place of `rank` among its `peers`."""
        return sum(rank // self.stride((a,)) % self.sizes[a] * self.ways(axes[:i]) for i, a in enumerate(axes))

    def peers(self, axes: Axes, rank: int) -> tuple[int, ...]:
        """The ranks that differ from `rank` only along `axes`, in order."""
        found = [rank]
        for axis in axes:
            stride, at = self.stride((axis,)), self.index((axis,), rank)
            found = [other + (step - at) * stride for step in range(self.sizes[axis]) for other in found]
        return tuple(found)

    def groups(self, axes: Axes) -> list[tuple[int, ...]]:
        """Every rank's `peers`, each set once."""
        return [self.peers(axes, first) for first in self.peers(without(_grid_of(axes), axes), 0)]

    def is_first(self, axes: Axes, rank: int) -> bool:
        """Whether `rank` speaks for those that have its place along `axes`, and so have the same data or loss."""
        return self.index(without(ALL, axes), rank) == 0

    def is_first_in_stage(self, axes: Axes, rank: int) -> bool:
        """The same for what only one stage knows."""
        return self.index(without(STAGE, axes), rank) == 0

    def stage(self, rank: int) -> int:
        return self.index(without(ALL, STAGE), rank)
