"""The exact values of frozen weights that the compute dtype rounds.

A frozen weight has no fp32 master. So where rounding changes it, the rank that saves a shard also keeps that shard's
original values in host memory, and checkpoints and exports take those.
"""

import torch
from torch import Tensor

from gradloom.core.param_state import ParamState


def can_round(dtype: torch.dtype, entry: ParamState) -> bool:
    """Returns whether the weight is frozen, and is held in a dtype that can't represent every value of `dtype`."""
    held = entry.master.dtype
    if entry.trainable or not (dtype.is_floating_point and held.is_floating_point):
        return False
    return torch.promote_types(dtype, held) != held


def with_edits(exact: Tensor, weight: Tensor) -> Tensor:
    """Returns `exact`, updated with the elements that were edited in `weight`, its copy in a narrower dtype."""
    weight = weight.to(exact.device)
    unchanged = exact.to(weight.dtype) == weight
    return exact if unchanged.all() else torch.where(unchanged, exact, weight.to(exact.dtype))


class Originals:
    """This rank's unrounded shard of each rounded frozen weight. All ranks have the same names and dtypes."""

    def __init__(self) -> None:
        self._shards: dict[str, Tensor] = {}
        self.dtypes: dict[str, torch.dtype] = {}
        """The dtype in which each narrowed frozen weight was given, even if no value of it was rounded."""

    def add(self, entry: ParamState, dtype: torch.dtype) -> Tensor:
        """Returns the shard for the caller to fill. It starts as the weight's values, and is empty on a replica."""
        weight = entry.master if entry.spec.primary else entry.master[:0]
        shard = self._shards[entry.spec.name] = weight.to("cpu", dtype, copy=True)
        return shard

    def discard(self, entry: ParamState) -> None:
        self._shards.pop(entry.spec.name, None)

    def get(self, entry: ParamState) -> Tensor | None:
        return self._shards.get(entry.spec.name)

    def exact(self, entry: ParamState, weight: Tensor) -> Tensor:
        """Returns this rank's shard at full precision. `weight` has its current values, which may have been edited."""
        shard = self.get(entry)
        if shard is None:
            return weight
        return with_edits(shard, weight) if entry.spec.primary else shard
