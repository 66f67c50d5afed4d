"""RMSNorm, whose backward gives the input's and the weight's gradients in one pass over the activations."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from gradloom.kernels import runtime

MAX_WIDTH = 16384
"""A row must fit one program's registers."""


def reference(x: Tensor, weight: Tensor, eps: float, offset: float = 0.0) -> Tensor:
    """Compute `x / rms(x) * (offset + weight)` over the last dimension, rounding once. Gemma's offset is 1."""
    precise = torch.promote_types(x.dtype, torch.float32)
    values = x.to(precise)
    normed = values * torch.rsqrt(values.square().mean(dim=-1, keepdim=True) + eps)
    return (normed * (weight.to(precise) + offset)).to(x.dtype)


def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float = 0.0) -> Tensor:
    """Compute `reference` with the kernels, which save only the input and the weight for backward."""
    if torch.compiler.is_compiling():  # The compiler fuses both directions with the residual additions around them.
        return reference(x, weight, eps, offset)
    return _RMSNorm.apply(x, weight, eps, offset)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        ctx.offset = offset
        x = x.contiguous()
        y = torch.empty_like(x)
        width = x.shape[-1]
        block = runtime.power_of_two(width)
        with runtime.on(x.device):
            runtime.device_code().rms_norm_forward[(x.numel() // width,)](
                x, weight.contiguous(), y, width, eps, offset, BLOCK=block, num_warps=runtime.warps(block)
            )
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        return *_backward(dy, x, weight, ctx.eps, ctx.offset), None, None


def _backward(dy: Tensor, x: Tensor, weight: Tensor, eps: float, offset: float) -> tuple[Tensor, Tensor]:
    width = x.shape[-1]
    rows = x.numel() // width
    block = runtime.power_of_two(width)
    tile = max(2048 // block, 1)  # Narrow rows, such as an attention head's, go several at a time.
    processors = torch.cuda.get_device_properties(x.device).multi_processor_count if x.is_cuda else 1
    programs = min(-(-rows // tile), 4 * processors)
    dx = x.new_empty(x.shape)
    partial_dw = x.new_empty(programs, width, dtype=torch.float32)
    with runtime.on(x.device):
        runtime.device_code().rms_norm_backward[(programs,)](
            *(dy.contiguous(), x.contiguous(), weight.contiguous(), dx, partial_dw, rows, width, eps, offset),
            TILE=tile,
            BLOCK=block,
            num_warps=runtime.warps(tile * block),
        )
    return dx, partial_dw.sum(dim=0).to(weight.dtype)
