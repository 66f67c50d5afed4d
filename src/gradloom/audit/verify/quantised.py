"""FP8 layers in plain PyTorch, by arithmetic alone: no FP8 dtype, no scaled GEMM, and none of the engine's code."""

from collections.abc import Iterable, Sequence
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

# The largest value, the bits of the mantissa, and the exponent of the least normal value.
E4M3 = (448.0, 3, -6)
E5M2 = (57344.0, 2, -14)


def rounded(x: Tensor, form: tuple[float, int, int], amax: Tensor) -> Tensor:
    """The nearest values of an FP8 format, times the least power of two under which it reaches `amax`."""
    top, bits, lowest = form
    wide = x.to(torch.promote_types(x.dtype, torch.float32))  # Dividing by powers of two is exact.
    scale = torch.exp2(torch.log2(amax.double().clamp(min=1e-24) / top).ceil()).to(wide.dtype)
    exponent = (wide / scale).frexp().exponent.sub_(1).clamp_(min=lowest)
    step = exponent.sub_(bits).to(wide.dtype).exp2_().mul_(scale)
    return (wide / step).round_().mul_(step).to(x.dtype)


def _by_tensor(x: Tensor, form: tuple[float, int, int]) -> Tensor:
    return rounded(x, form, x.abs().max()) if x.numel() else x


def _by_token(x: Tensor) -> Tensor:
    return rounded(x, E4M3, x.abs().amax(-1, keepdim=True))


def rounded_weight(weight: Tensor, siblings: Iterable[Tensor]) -> Tensor:
    return rounded(weight.detach(), E4M3, torch.stack([sibling.detach().abs().max() for sibling in siblings]).max())


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, values: Tensor, by_token: bool) -> Tensor:
        ctx.save_for_backward(x, values)
        ctx.by_token = by_token
        return ((_by_token(x) if by_token else _by_tensor(x, E4M3)) @ values.t()).detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, values = ctx.saved_tensors
        if not ctx.by_token:
            x = _by_tensor(x, E4M3)
            dy = _by_tensor(dy, E5M2)
        dx = (_by_token(dy) if ctx.by_token else dy) @ values.to(dy.dtype)
        return dx, dy.reshape(-1, dy.shape[-1]).t() @ x.reshape(-1, x.shape[-1]).to(dy.dtype), None, None


def _forward(layer: Any, x: Tensor) -> Tensor:
    siblings, by_token = layer._fp8_reference
    weight = layer.weight
    values = rounded_weight(layer.weight, (sibling.weight for sibling in siblings))
    if not isinstance(layer, nn.Linear):  # Conv1D
        weight = weight.t()
        values = values.t()
    y = _Linear.apply(x, weight, values, by_token)
    return y if layer.bias is None else y + layer.bias.to(y.dtype)


def quantised(model: nn.Module, sets: Sequence[Sequence[str]], recipe: str) -> nn.Module:
    """In place. The weights of each of the `sets` of layers have one scale."""
    for names in sets:
        layers = [model.get_submodule(name) for name in names]
        for layer in layers:
            vars(layer).update(_fp8_reference=(layers, recipe == "rowwise"), forward=MethodType(_forward, layer))
    return model


def unquantised(model: nn.Module) -> nn.Module:
    """In place."""
    for layer in model.modules():
        if vars(layer).pop("_fp8_reference", None):
            del layer.forward
    return model
