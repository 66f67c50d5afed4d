"""What a rank stores of a model, in the form that optimizers, checkpoints and capture read."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from gradloom.core.spec import ParamSpec

COUNTERS = frozenset({"step", "mu_product", "eta", "mu"})
"""The scalar states of torch.optim. For a 0-d parameter, only their names tell them from its moments."""


def stays_on_host(name: str, group: Mapping[str, Any]) -> bool:
    """Return whether torch keeps this counter on the host, wherever its parameter is."""
    return name in ("step", "mu_product") and not (group.get("fused") or group.get("capturable"))


@dataclass(eq=False, frozen=True, kw_only=True)
class ParamState:
    """One parameter's persistent state on this rank. The tensors are flat and hold `spec.span`."""

    param: nn.Parameter
    spec: ParamSpec
    trainable: bool
    weight: Tensor
    """The model's weight, in the compute dtype."""
    master: Tensor
    """The master weight. For a frozen, fp32 or fp64 parameter this is `weight` itself, unless it is offloaded."""
    grad: Tensor
    """The step's reduced gradient, not yet divided by its count. It is empty for a frozen parameter."""
    is_sharded: bool
    """Whether the layout may give a rank less than the full parameter. All ranks agree on this."""
    offloaded: bool = False
    """Whether the master, and with it the optimizer's state, is on the host."""
