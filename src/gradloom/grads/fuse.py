"""Giving a model's layers their fused forwards. Classes and names stay as they are."""

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gradloom.core import torch_compat
from gradloom.grads.ledger import CLOSED, Sink, gradient_sink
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


def embedding_forward(self: nn.Embedding, input: Tensor) -> Tensor:
    """Look up rows as `nn.Embedding` does. Backward adds only those rows to the sink."""
    weight = self.weight
    trains = torch.is_grad_enabled() and weight.requires_grad
    if not trains or self.scale_grad_by_freq or torch.compiler.is_compiling() or torch_compat.in_functorch():
        return nn.Embedding.forward(self, input)
    return _Embedding.apply(input, weight, self.padding_idx)


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, indices: Tensor, weight: Tensor, padding: int | None) -> Tensor:
        ctx.save_for_backward(indices)
        ctx.sink = gradient_sink(weight)
        ctx.shape = weight.shape
        ctx.padding = padding
        return F.embedding(indices, weight).detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        indices = ctx.saved_tensors[0].reshape(-1)
        rows = dy.reshape(len(indices), ctx.shape[1])
        if ctx.padding is not None:
            rows = rows.masked_fill((indices == ctx.padding)[:, None], 0)
        return None, embedding_gradient(ctx.sink, ctx.shape, indices, rows), None


def embedding_gradient(sink: Sink, shape: torch.Size, indices: Tensor, rows: Tensor) -> Tensor | None:
    """Adds the rows to the sink and returns None, or if the sink isn't open, returns the gradient for autograd."""
    if not sink.open:
        return rows.new_zeros(shape).index_add(0, indices, rows)
    sink.add_rows(indices, rows)
    return None
