"""The grid of ranks, and how each of its axes reduces a gradient. This is pure arithmetic.

Ranks are numbered with the innermost axis varying fastest, so a rank is a mixed-radix number whose digits are its
coordinates.
"""

import math
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

from gradloom.core.config import Layout

Axes = tuple[str, ...]
"""Any of the grid's axes, innermost first."""

STAGE: Axes = ("tp", "cp", "weight", "shard", "replica")
"""The axes within one pipeline stage, whose ranks all have the same modules."""
ALL: Axes = (*STAGE, "pp")
EXPERTS: Axes = ("ep", "expert_shard", "expert_replica")
"""A second grid over a stage's ranks, for experts under `ep`. No set of axes mixes the two grids."""


def without(axes: Axes, dropped: Axes) -> Axes:
    return tuple(axis for axis in axes if axis not in dropped)


def _grid_of(axes: Axes) -> Axes:
    return (*EXPERTS, "pp") if axes and axes[0] in EXPERTS else ALL


class ParamAxes(NamedTuple):
    """The axes over which a parameter's gradient is summed, in three levels. See `sharding/placement.py`."""

    unit: Axes
    """These axes shard its unit, whose gradient is reduce-scattered in every micro-batch, as in FSDP."""
    shard: Axes
    """These axes shard its master weights, whose gradient is reduce-scattered once a step, as in ZeRO-1."""
    replica: Axes
    """These axes replicate its master weights, whose gradient is all-reduced once a step, as in DDP."""
    transient: bool
    """Whether the weights are unsharded only while they are used."""


@cache
def param_axes(layout: Layout, *, in_unit: bool, trainable: bool, sharded_by: Axes = ()) -> ParamAxes:
    """Assign each axis that sums a parameter's gradient to a level.

    `in_unit` says whether some module's call unshards the parameter and reduces its gradient. `sharded_by` lists the
    axes of model parallelism that shard it. Ranks along those hold different elements, so nothing is summed over them.
    """
    unit_axes: Axes = ()
    if _grid_of(sharded_by) is ALL:
        summed = without(layout.loss_axes, sharded_by)
        if layout.weight_shards > 1:
            unit_axes = ("weight",)
        elif layout.zero > 1:
            unit_axes = ("cp", "shard")
    else:  # Every rank of the stage sends the experts different tokens, even the ranks of `tp`.
        summed = without(EXPERTS, sharded_by)
        if layout.zero > 1:
            unit_axes = ("expert_shard",)
    transient = in_unit and layout.gathers_weights
    unit = without(unit_axes, sharded_by) if in_unit and (trainable or transient) else ()
    shard = without(summed, (*unit, "replica", "expert_replica")) if layout.zero and trainable else ()
    return ParamAxes(unit, shard, replica=without(summed, unit + shard), transient=transient and bool(unit))


@dataclass(frozen=True)
class Grid:
    """The coordinates of `world_size` ranks under a layout."""

    layout: Layout
    world_size: int

    @cached_property
    def sizes(self) -> dict[str, int]:
        layout = self.layout
        stage_size = self.world_size // layout.pp
        replica_size = stage_size // layout.replicas
        expert_shards = replica_size // math.gcd(replica_size, layout.ep)
        return {
            "tp": layout.tp,
            "cp": layout.cp,
            "weight": layout.weight_shards,
            "shard": layout.data_shards(self.world_size),
            "replica": layout.replicas,
            "pp": layout.pp,
            "ep": layout.ep,
            "expert_shard": expert_shards,
            "expert_replica": stage_size // layout.ep // expert_shards,
        }

    def ways(self, axes: Axes) -> int:
        """Return the size of a group along `axes`."""
        return math.prod(map(self.sizes.__getitem__, axes))

    def stride(self, axes: Axes) -> int:
        """Return the difference in rank between neighbours along the innermost of `axes`."""
        grid = _grid_of(axes)
        return self.ways(grid[: grid.index(axes[0])]) if axes else 1

    def index(self, axes: Axes, rank: int) -> int:
        """Return the index of `rank` in its group along `axes`."""
        index = 0
        for axis in reversed(axes):
            coordinate = rank // self.stride((axis,)) % self.sizes[axis]
            index = index * self.sizes[axis] + coordinate
        return index

    def peers(self, axes: Axes, rank: int) -> tuple[int, ...]:
        """Return the group of `rank` along `axes`: the ranks whose other coordinates are the same, in order."""
        ranks = [rank]
        for axis in axes:
            stride = self.stride((axis,))
            own = self.index((axis,), rank)
            ranks = [other + (coordinate - own) * stride for coordinate in range(self.sizes[axis]) for other in ranks]
        return tuple(ranks)

    def groups(self, axes: Axes) -> list[tuple[int, ...]]:
        """Return all the groups along `axes`."""
        return [self.peers(axes, first) for first in self.peers(without(_grid_of(axes), axes), 0)]

    def is_first(self, axes: Axes, rank: int) -> bool:
        """Return whether `rank` is the lowest of the ranks that share its coordinates along `axes`.

        With the batch's axes, that picks one rank among those that have the same data.
        """
        return self.index(without(ALL, axes), rank) == 0

    def is_first_in_stage(self, axes: Axes, rank: int) -> bool:
        """Return the same as `is_first`, but among the ranks of one pipeline stage."""
        return self.index(without(STAGE, axes), rank) == 0

    def stage(self, rank: int) -> int:
        return self.index(without(ALL, STAGE), rank)
