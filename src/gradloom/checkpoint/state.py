"""The view of an engine that saving, loading and exporting work from."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from gradloom.checkpoint.originals import Originals, with_edits
from gradloom.comm.mesh import Mesh
from gradloom.core.param_state import ParamState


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

    def exact_entries(self) -> list[ParamState]:
        """Returns read-only entries whose `master` holds each weight's current values at full precision."""
        entries = []
        for entry in self.entries:
            values = entry.master
            if entry.spec.name in self.outside:
                values = with_edits(values, self.outside[entry.spec.name])
            values = self.originals.exact(entry, values)
            entries.append(entry if values is entry.master else replace(entry, master=values))
        return entries
