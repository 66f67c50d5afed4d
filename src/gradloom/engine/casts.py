"""What `dtype=` does to a model's inputs, and to the layers that it leaves in another dtype."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gradloom.core import torch_compat
from gradloom.core.trees import map_tensors
from gradloom.model.patches import Patches, ours


def cast_inputs(model: nn.Module, dtype: torch.dtype) -> None:
    """Cast the model's floating-point inputs to `dtype`. The hook outlasts the engine, as the parameters' dtype
    does."""
    hooks = torch_compat.input_hooks(model)
    for key in [key for key, hook in hooks.items() if getattr(hook, "func", None) is _cast_call]:
        del hooks[key]
    model.register_forward_pre_hook(ours(partial(_cast_call, dtype)), with_kwargs=True, prepend=True)


def _cast_call(dtype: torch.dtype, model: nn.Module, *call: Any) -> Any:
    if all(param.dtype != dtype for param in model.parameters()):  # The model has been cast since.
        return None
    return map_tensors(call, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)


def follow_inputs(
    model: nn.Module, dtype: torch.dtype, is_unsharded: Callable[[Tensor], bool], patches: Patches
) -> None:
    """Let a linear layer that is kept in another dtype take inputs in `dtype` too, as it would under autocast."""
    for module in model.modules():
        is_plain_linear = isinstance(module, nn.Linear) and type(module).forward is nn.Linear.forward
        weight = torch_compat.own_parameter(module, "weight") if is_plain_linear else None
        if weight is not None and weight.is_floating_point() and weight.dtype != dtype and is_unsharded(weight):
            patches.forward(module, _FollowsInput(module).forward)


class _FollowsInput:
    """A linear layer's forward that casts the weight to the input's dtype when the two differ."""

    def __init__(self, layer: Any) -> None:
        self._layer = layer
        self._inner: Callable[[Tensor], Tensor] = layer.forward

    def forward(self, input: Tensor) -> Tensor:
        weight = self._layer.weight
        bias = self._layer.bias
        if input.dtype == weight.dtype or torch.is_autocast_enabled(input.device.type):
            return self._inner(input)
        return F.linear(input, weight.to(input.dtype), None if bias is None else bias.to(input.dtype))
