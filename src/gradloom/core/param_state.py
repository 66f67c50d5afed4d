"""What a rank stores of a model, in the form that optimizers, checkpoints and capture read."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from gradloom.core.spec import ParamSpec

COUNTERS = frozenset({"step", "mu_product", "eta", "mu"})
"""torch.optim's one-number states, which a 0-d parameter's shape can't tell from its moments."""


def stays_on_host(name: str, group: Mapping[str, Any]) -> bool:
    """Whether torch keeps this counter on the host, wherever its parameter is."""
    return name in ("step", "mu_product") and not (group.get("fused") or group.get("capturable"))


@dataclass(eq=False, frozen=True, kw_only=True)
class ParamState:
    """One parameter's persistent state on this rank. The tensors are flat and hold `spec.span`."""

    param: nn.Parameter
    spec: ParamSpec
    trainable: bool
    weight: Tensor
    """In the compute dtype."""
    master: Tensor
    """The master weight. That of a frozen, fp32 or fp64 parameter is the weight itself, unless it is offloaded."""
    grad: Tensor
    """The summed gradient of a closed step, not yet divided by its count. Empty for a frozen parameter."""
    is_sharded: bool
    """Whether the layout may give a rank less than the whole parameter. The same on all ranks."""
    offloaded: bool = False
    """Whether the master, and with it the optimizer's state, is on the host."""
