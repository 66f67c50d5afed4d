"""What an engine shows to checkpointing."""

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
    """By master."""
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
    """This rank's span of each weight whose present values are not in the engine's own shard, by name."""
    dtype: torch.dtype
    """The compute dtype."""
    optimizers: Mapping[int, OptimizerState]
    """By id."""
    tuning: dict[str, Any] | None = None
    """What tuning chose, and under which conditions."""
    engine_state: dict[str, Tensor] = field(default_factory=dict)
    """Small live tensors that are the same on all ranks and no part of the model, so never exported. Rank 0's are
    saved. A load fills them in place, with zeros where the checkpoint has none."""
    scratch: dict[str, Any] = field(default_factory=dict)
    """What checkpointing keeps between calls. The same dict for the life of an engine."""

    def exact_entries(self) -> list[ParamState]:
        """The entries, with each weight's present values at full precision in place of its master. For reading only."""
        entries = []
        for entry in self.entries:
            values = entry.master
            if entry.spec.name in self.outside:
                values = with_edits(values, self.outside[entry.spec.name])
            values = self.originals.exact(entry, values)
            entries.append(entry if values is entry.master else replace(entry, master=values))
        return entries
