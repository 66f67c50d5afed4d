"""Giving a model's layers their fused forwards. Classes and names stay as they are."""

from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn

from gradloom.grads.embedding import embedding_forward
from gradloom.grads.ledger import CLOSED, gradient_sink
from gradloom.grads.linear import FUSED, Fused, conv1d_forward, gemm_of, linear_forward
from gradloom.model.layers import is_conv1d, is_weight_layer
from gradloom.model.patches import Patches, has_own_forward


def _fused_forward(module: nn.Module) -> Callable[..., Any] | None:
    # A subclass with a forward of its own may compute anything, so its gradient goes the ordinary way.
    forward: object = type(module).forward
    if forward is nn.Linear.forward:
        return linear_forward
    if forward is nn.Embedding.forward and module.max_norm is None:
        return embedding_forward
    return conv1d_forward if is_conv1d(module) else None


def fuse_layers(model: nn.Module, patches: Patches) -> None:
    module: Any
    for module in model.modules():
        if is_weight_layer(module) and gradient_sink(module.weight) is not CLOSED and not hasattr(module, FUSED):
            patches.set(module, FUSED, Fused([module], gemm_of(module)))
            if not has_own_forward(module) and (forward := _fused_forward(module)):
                patches.forward(module, MethodType(forward, module))
