"""The view of an engine that saving, loading and exporting work from."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from gradloom.checkpoint.frozen import NamedSource
from gradloom.comm.mesh import Mesh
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
    """The exact values of the frozen weights that the compute dtype rounds.

    A frozen weight has no fp32 master. So where rounding changes it, the rank that saves a shard also keeps that
    shard's original values in host memory, for checkpoints and exports. All ranks have the same names and dtypes.
    """

    def __init__(self) -> None:
        self._shards: dict[str, Tensor] = {}
        self.dtypes: dict[str, torch.dtype] = {}
        """The dtype in which each narrowed frozen weight was given, even if no value of it was rounded."""
        self.given_dtypes: dict[str, torch.dtype] = {}
        """The dtype that each parameter had in the model, whatever its values were then read from."""
        self.source: NamedSource | None = None
        """The files that also hold frozen weights, if checkpoints may leave those out."""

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


@dataclass(frozen=True, kw_only=True)
class OptimizerState:
    """One of the engine's optimizers. `state` and `param_groups` are its own, so a load changes them in place."""

    kind: str
    """The name of the class that the user asked for."""
    entries: Mapping[Tensor, ParamState]
    """The parameter that each of its master weights belongs to."""
    state: dict[Any, Any]
    param_groups: list[dict[str, Any]]


@dataclass(frozen=True, kw_only=True)
class ModelState:
    """All that a checkpoint holds of a model."""

    model: nn.Module
    mesh: Mesh
    entries: list[ParamState]
    buffers: dict[str, Tensor]
    """This rank's persistent buffers. A late one has the value of the first rank that has it."""
    late_buffers: dict[str, Tensor | None]
    """This rank's own value of each buffer that some rank set after `parallelize`."""
    originals: Originals
    outside: dict[str, Tensor]
    """This rank's shard of each weight whose current values are outside the engine's buffers, as while gathered."""
    dtype: torch.dtype
    """The compute dtype."""
    optimizers: Mapping[int, OptimizerState]
    """The engine's optimizers, by the `id` of the object that the user holds."""
    tuning: dict[str, Any] | None = None
    """What tuning chose, and under which conditions."""
    engine_state: dict[str, Tensor] = field(default_factory=dict)
    """Small live tensors that are the same on all ranks and no part of the model, so never exported. Rank 0's are
    saved. A load fills them in place, with zeros where the checkpoint has none."""
    scratch: dict[str, Any] = field(default_factory=dict)
    """What saving and exporting keep between calls. It is the same dict for the life of an engine."""

    def exact_entries(self, without: Container[str] = ()) -> list[ParamState]:
        """Returns read-only entries whose `master` holds each weight's current values at full precision."""
        entries = []
        for entry in self.entries:
            if entry.spec.name in without:
                continue
            values = entry.master
            if entry.spec.name in self.outside:
                values = with_edits(values, self.outside[entry.spec.name])
            values = self.originals.exact(entry, values)
            entries.append(entry if values is entry.master else replace(entry, master=values))
        return entries
