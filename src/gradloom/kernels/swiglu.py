"""SwiGLU's pointwise part, one pass in each direction."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from gradloom.core import compiler_compat
from gradloom.kernels import runtime


def reference(gate: Tensor, up: Tensor) -> Tensor:
    """Compute `silu(gate) * up`, rounding once."""
    precise = torch.promote_types(gate.dtype, torch.float32)
    return (F.silu(gate.to(precise)) * up.to(precise)).to(gate.dtype)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Compute `reference` with the kernels, for inputs of one shape and dtype. Only the inputs are saved."""
    return _SwiGLU.apply(gate, up)


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        if torch.compiler.is_compiling():
            # Without the detach, torch 2.11 zeroes the gradients if the result comes from a cast that did nothing.
            return reference(gate, up).detach()
        y = gate.new_empty(gate.shape)
        _launch(runtime.device_code().swiglu_forward, [], _matrix(gate), _matrix(up), [y])
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
        return backward(dy, *ctx.saved_tensors, with_result=False)[:2]


def backward(dy: Tensor, gate: Tensor, up: Tensor, *, with_result: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of `gate` and `up`, and with `with_result` also forward's output, recomputed.

    The gradients are the two halves of one matrix, which is how a merged GEMM takes them.
    """
    width = gate.shape[-1]
    dgate_dup, result = _backward(*(_matrix(x) for x in (dy, gate, up)), with_result)
    # With the dimension counted from the front, Inductor sees that the merged GEMM's `cat` undoes this.
    dgate, dup = dgate_dup.view(*gate.shape[:-1], 2 * width).split_with_sizes([width] * 2, dim=gate.ndim - 1)
    return dgate, dup, result.view(gate.shape) if with_result else result


@compiler_compat.opaque_op("swiglu_backward")
def _backward(dy: Tensor, gate: Tensor, up: Tensor, with_result: bool) -> tuple[Tensor, Tensor]:
    dgate_dup, result = _outputs(dy, gate, up, with_result)
    _launch(runtime.device_code().swiglu_backward, [dy.contiguous()], gate, up, [dgate_dup, result], RESULT=with_result)
    return dgate_dup, result


@torch.library.register_fake(_backward)
def _outputs(dy: Tensor, gate: Tensor, up: Tensor, with_result: bool) -> tuple[Tensor, Tensor]:
    return gate.new_empty(*gate.shape[:-1], 2 * gate.shape[-1]), gate.new_empty(gate.shape if with_result else 0)


def _matrix(x: Tensor) -> Tensor:
    return x.flatten(0, -2) if x.ndim > 1 else x[None]


def _launch(kernel: Any, inputs: list[Tensor], gate: Tensor, up: Tensor, outputs: list[Tensor], **flags: bool) -> None:
    if gate.numel() == 0:
        return
    rows, width = gate.shape
    gate, up = (x if x.stride(1) == 1 else x.contiguous() for x in (gate, up))
    block = min(runtime.power_of_two(width), 1024)
    with runtime.on(gate.device):
        kernel[rows, -(-width // block)](
            *inputs, gate, up, *outputs, width, gate.stride(0), up.stride(0), BLOCK=block, num_warps=4, **flags
        )
