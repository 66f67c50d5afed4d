"""The grid of ranks. Pure arithmetic."""

import math
from dataclasses import dataclass

from gradloom.core.config import Layout

Axes = tuple[str, ...]
"""Neighbouring axes of the grid, innermost first."""

ALL: Axes = ("tp", "weight", "shard", "replica")
DATA: Axes = ALL[1:]


@dataclass(frozen=True)
class Grid:
    layout: Layout
    world_size: int

    @property
    def sizes(self) -> dict[str, int]:
        layout = self.layout
        sizes = (layout.tp, layout.weight_shards, layout.data_shards(self.world_size), layout.replicas)
        return dict(zip(ALL, sizes, strict=True))

    def ways(self, axes: Axes) -> int:
        sizes = self.sizes
        return math.prod(sizes[axis] for axis in axes)

    def stride(self, axes: Axes) -> int:
        return self.ways(ALL[: ALL.index(axes[0])]) if axes else 1

    def index(self, axes: Axes, rank: int) -> int:
        return rank // self.stride(axes) % self.ways(axes)

    def peers(self, axes: Axes, rank: int) -> range:
        """The ranks that differ from `rank` only along `axes`."""
        stride = self.stride(axes)
        first = rank - self.index(axes, rank) * stride
        return range(first, first + self.ways(axes) * stride, stride)
