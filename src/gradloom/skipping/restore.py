"""Giving the decoder's outputs the caller's shape again."""

from typing import Any

import torch
from torch import Tensor

from gradloom.core import torch_compat

_USED_PADDING = (
    "The loss depends on the model's output at padding, which unpad has skipped. Leave the padding out of the loss, "
    "pass the model `labels` that score it, or pass unpad=False."
)


def restore(flat: Tensor, place_tokens: Tensor, is_skipped: Tensor) -> Tensor:
    """Return `flat[place_tokens]`. Backward sums each token's copies in fp32, and raises if a skipped place was used.

    A skipped place gets another token's output. Zeros would hide a use whose slope is 0 there, such as a square.
    """
    return _Restore.apply(flat, place_tokens, is_skipped)


class _Restore(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, flat: Tensor, place_tokens: Tensor, is_skipped: Tensor) -> Tensor:
        ctx.save_for_backward(place_tokens, is_skipped)
        ctx.flat_shape = flat.shape
        restored = flat.new_empty(*place_tokens.shape, *flat.shape[1:])
        torch.index_select(flat, 0, place_tokens.flatten(), out=restored.flatten(0, place_tokens.ndim - 1))
        return restored

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        place_tokens, is_skipped = (tensor.flatten() for tensor in ctx.saved_tensors)
        grad = grad.reshape(len(place_tokens), *ctx.flat_shape[1:])
        # A NaN passes, since the engine skips such a step.
        is_used = torch.linalg.vector_norm(grad.detach().reshape(len(grad), -1), torch.inf, dim=1) > 0
        torch_compat.assert_on_device(~(is_used & is_skipped).any(), _USED_PADDING)
        dtype = torch.promote_types(grad.dtype, torch.float32)
        total = grad.new_zeros(ctx.flat_shape, dtype=dtype).index_add_(0, place_tokens, grad.to(dtype))
        return total.to(grad.dtype), None, None
