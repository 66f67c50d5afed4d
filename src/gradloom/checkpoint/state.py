"""What an engine shows to checkpointing."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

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
    """This rank's persistent buffers."""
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
