"""q, k and v, and gate and up, as one GEMM each.

Their weights lie side by side in the flat buffer, and so do their gradients. Modules, names and checkpoints stay as
they are.
"""

from collections.abc import Sequence
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from gradloom.core import torch_compat
from gradloom.core.fast_paths import FastPaths
from gradloom.grads.linear import Fused, can_fuse, can_join, is_fused, joint_gemm, linear, linear_forward
from gradloom.model.layers import sibling_projections
from gradloom.model.patches import Patches, is_ours


class Siblings:
    """Layers that read one input. One call computes all their outputs, and the others take theirs."""

    def __init__(self, layers: Sequence[nn.Module]) -> None:
        self.layers = list(layers)
        self._source: Tensor | None = None
        self._outputs: list[Tensor | None] = []
        self._conditions: tuple[int, bool, bool] | None = None

    def may_share(self) -> bool:
        """Returns False if a layer has a pre-hook of the user's, which may change its weight before its own call."""
        for layer in self.layers:
            hooks = torch_compat.input_hooks(layer)
            if hooks and (torch.compiler.is_compiling() or not all(map(is_ours, hooks.values()))):
                return False
        return True

    def keep(self, source: Tensor, outputs: Sequence[Tensor]) -> None:
        self._source = source
        self._outputs = list(outputs)
        self._conditions = _conditions(source)

    def take(self, x: Tensor, index: int) -> Tensor | None:
        """Returns the layer's output, if it has been computed from this very input."""
        if self._source is not x or self._conditions != _conditions(x):
            return None
        out = self._outputs[index]
        self._outputs[index] = None
        if all(other is None for other in self._outputs):
            self.drop()
        return out

    def drop(self) -> None:
        self._source = None
        self._outputs = []
        self._conditions = None


def _conditions(x: Tensor) -> tuple[int, bool, bool]:
    """Returns what else a layer's output depends on."""
    # Traced code can branch on a shape, though not on the version counter itself.
    version = _version(x).shape[0] if torch.compiler.is_compiling() else torch_compat.any_version(x)
    return version, torch.is_grad_enabled(), torch.is_autocast_enabled(x.device.type)


@torch.library.custom_op("gradloom::version", mutates_args=())
def _version(x: Tensor) -> Tensor:
    return _as_shape(x)


@_version.register_fake
def _as_shape(x: Tensor) -> Tensor:
    return x.new_empty(torch_compat.any_version(x), 0, dtype=torch.uint8)


class _Merged(Siblings):
    def __init__(self, layers: Sequence[Any], fast: FastPaths) -> None:
        super().__init__(layers)
        self.fast = fast
        self.fused = Fused(layers, joint_gemm(layers))

    def compute(self, x: Tensor) -> None:
        layers: list[Any] = self.layers
        weights = [layer._gradloom_fused.gemm.weight_of(layer) for layer in layers]
        if torch.is_autocast_enabled(x.device.type) or not all(can_fuse(x, weight) for weight in weights):
            return
        bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
        self.keep(x, own_values(linear(self.fused, x, bias, *weights)))


def own_values(outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """Gives v memory of its own. Attention saves v as it is, and a view would keep q and k alive with it."""
    return (*outputs[:2], outputs[2].contiguous()) if len(outputs) == 3 else outputs


def merge_layers(model: nn.Module, patches: Patches, fast: FastPaths) -> bool:
    """Merges the sets whose layers are all fused and trainable. Returns whether there are any."""
    any_merged = False
    for layers in sibling_projections(model):
        if all(map(is_fused, layers)) and can_join(layers) and len({layer.bias is None for layer in layers}) == 1:
            merged = _Merged(layers, fast)
            any_merged = True
            for index, layer in enumerate(layers):
                patches.set(layer, "_gradloom_merged", (merged, index))
                patches.forward(layer, MethodType(_forward, layer))
    return any_merged


def is_merged(module: Any) -> bool:
    return hasattr(module, "_gradloom_merged") and module._gradloom_merged[0].fast.merge_gemms


def _forward(self: Any, input: Tensor) -> Tensor:
    merged, index = self._gradloom_merged
    if index == 0 and merged.fast.merge_gemms and merged.may_share():
        merged.compute(input)
    out = merged.take(input, index)
    return linear_forward(self, input) if out is None else out
