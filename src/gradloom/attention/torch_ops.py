"""torch's private attention operators, for FlashAttention 2 and cuDNN."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend


def flash_forward(q: Tensor, k: Tensor, v: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The op behind `varlen_attn`, which hides dropout and the backward. Returns the output, the log-sum-exp as
    [head, query], and the random state. `arguments`: the sequences' offsets and their longest, for queries and for
    keys; the dropout, the scale and the window."""
    positional, named = _flash_arguments(*arguments)
    out, lse, state, *_ = torch.ops.aten._flash_attention_forward(q, k, v, *positional, False, **named)
    return out, lse, state.view(torch.int64)


def flash_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, state: Tensor, *arguments: Any
) -> tuple[Tensor, Tensor, Tensor]:
    positional, named = _flash_arguments(*arguments)
    states = state.view(torch.uint64), state.new_empty(0)
    return torch.ops.aten._flash_attention_backward(dout, q, k, v, out, lse, *positional, *states, **named)


def _flash_arguments(*arguments: Any) -> tuple[list[Any], dict[str, Any]]:
    *positional, scale, window = arguments
    return [*positional, not window], {"scale": scale, "window_size_left": window - 1, "window_size_right": 0}


def prefers_cudnn(q: Tensor, v: Tensor) -> bool:
    """Whether torch would give causal attention on [batch, token, head, width] to cuDNN, in training. That follows the
    GPU, cuDNN's version, `sdpa_kernel` and the deterministic mode."""
    device, dtype, heads, kv_heads = q.device, q.dtype, q.shape[2], v.shape[2]
    queries, keys, values = _attention_examples(device, dtype, heads, kv_heads, q.shape[3], v.shape[3])
    if not torch.backends.cuda.cudnn_sdp_enabled():
        return False
    with torch.enable_grad():
        choice = torch._fused_sdp_choice(queries, keys, values, is_causal=True, enable_gqa=heads != kv_heads)
    return choice == SDPBackend.CUDNN_ATTENTION.value


@cache
def _attention_examples(
    device: torch.device, dtype: torch.dtype, heads: int, kv_heads: int, width: int, value_width: int
) -> list[Tensor]:
    """Tensors of these shapes that take next to no memory."""
    shapes = [(heads, width), (kv_heads, width), (kv_heads, value_width)]
    with torch.inference_mode(False):
        vectors = [torch.empty(size, device=device, dtype=dtype) for _, size in shapes]
        return [x.expand(1, count, 1024, -1).requires_grad_() for x, (count, _) in zip(vectors, shapes, strict=True)]


def cudnn_forward(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp. In this and the next, all tensors start with [batch, token, head]."""
    operands = (x.transpose(1, 2) for x in (q, k, v))
    out, lse, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(*operands, None, True, 0.0, causal, scale=scale)
    return out.transpose(1, 2), lse.view(lse.shape[:3]).transpose(1, 2)


def cudnn_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, causal: bool, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    operands, unused = (x.transpose(1, 2) for x in (dout, q, k, v, out)), q.new_empty((), dtype=torch.int64)
    dq, dk, dv = torch.ops.aten._scaled_dot_product_cudnn_attention_backward(
        *(*operands, lse.transpose(1, 2).contiguous()[..., None], unused, unused, None, None, None),
        *(q.shape[1], k.shape[1], 0.0, causal),
        scale=scale,
    )
    return dq.transpose(1, 2), dk.transpose(1, 2), dv.transpose(1, 2)
