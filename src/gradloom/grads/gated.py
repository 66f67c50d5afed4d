"""SwiGLU and the linear layer after it as one function, for compiled blocks.

SwiGLU's result is a fifth of all that a block saves. Its backward kernel has the inputs in hand, and so gives it again
for one more write.
"""

from typing import Any

import torch
from torch import Tensor, nn

from gradloom.core import torch_compat
from gradloom.grads.linear import Fused, gemm_of, in_place_of_gradient, is_fused
from gradloom.kernels import swiglu


def swiglu_then(layer: Any, gate: Tensor, up: Tensor) -> Tensor:
    """`layer(swiglu(gate, up))`."""
    if torch.compiler.is_compiling() and _can_be_skipped(layer, gate):
        fused = layer._gradloom_fused
        return _TracedGated.apply(gate, up, fused.gemm.weight_of(layer), fused)
    return layer(swiglu.swiglu(gate, up))


def _can_be_skipped(layer: Any, x: Tensor) -> bool:
    """Whether the layer's call does nothing but its GEMM, and saves its input."""
    if not isinstance(layer, nn.Linear) or not is_fused(layer) or torch_compat.has_own_hooks(layer):
        return False
    weight = gemm_of(layer).weight_of(layer)
    return torch.is_grad_enabled() and weight.requires_grad and layer.bias is None and weight.dtype == x.dtype


class _TracedGated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor, fused: Fused) -> Tensor:
        ctx.save_for_backward(gate, up, weight, fused.handle)
        ctx.gemm = fused.gemm
        return fused.gemm.forward(swiglu.reference(gate, up), weight).detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        gate, up, weight, handle = ctx.saved_tensors
        dgate, dup, result = swiglu.backward(ctx.gemm.dgrad(dy, weight), gate, up, with_result=True)
        ctx.gemm.traced_wgrad(dy, result, False, handle)
        return dgate, dup, in_place_of_gradient(weight), None
