"""torch's private attention operators, for FlashAttention 2, cuDNN and the CPU."""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend


class VarlenArguments(NamedTuple):
    """The arguments of a variable-length flash kernel, besides the tensors that it attends with."""

    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    max_seqlen_q: int
    max_seqlen_k: int
    dropout: float
    scale: float
    window: int
    """A query sees this many keys, its own included. 0 means all earlier keys."""


def flash_forward(q: Tensor, k: Tensor, v: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Call the operator behind `varlen_attn`, which itself exposes neither dropout nor the backward.

    `arguments` are the fields of `VarlenArguments`. The results are the output, the lse as [head, query], and dropout's
    random state.
    """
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
    is_causal = not window
    return [*positional, is_causal], {"scale": scale, "window_size_left": window - 1, "window_size_right": 0}


def prefers_cudnn(q: Tensor, v: Tensor) -> bool:
    """Return whether SDPA would pick cuDNN to train causal attention on these [batch, token, head, head_dim] tensors.

    That depends on the GPU, cuDNN's version, `sdpa_kernel` and the deterministic mode.
    """
    heads = q.shape[2]
    kv_heads = v.shape[2]
    queries, keys, values = _attention_examples(q.device, q.dtype, heads, kv_heads, q.shape[3], v.shape[3])
    if not torch.backends.cuda.cudnn_sdp_enabled():
        return False
    with torch.enable_grad():
        choice = torch._fused_sdp_choice(queries, keys, values, is_causal=True, enable_gqa=heads != kv_heads)
    return choice == SDPBackend.CUDNN_ATTENTION.value


@cache
def _attention_examples(
    device: torch.device, dtype: torch.dtype, heads: int, kv_heads: int, head_dim: int, value_dim: int
) -> list[Tensor]:
    """Return queries, keys and values of these sizes. Each is one expanded vector, and takes next to no memory."""
    sizes = [(heads, head_dim), (kv_heads, head_dim), (kv_heads, value_dim)]
    with torch.inference_mode(False):
        return [
            torch.empty(dim, device=device, dtype=dtype).expand(1, count, 1024, -1).requires_grad_()
            for count, dim in sizes
        ]


def cudnn_forward(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    """Return the output and the lse. Here and in `cudnn_backward`, all tensors start with [batch, token, head]."""
    operands = (x.transpose(1, 2) for x in (q, k, v))
    out, lse, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(*operands, None, True, 0.0, causal, scale=scale)
    return out.transpose(1, 2), lse.view(lse.shape[:3]).transpose(1, 2)


def cudnn_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, causal: bool, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    unused_seed = q.new_empty((), dtype=torch.int64)
    dq, dk, dv = torch.ops.aten._scaled_dot_product_cudnn_attention_backward(
        *(x.transpose(1, 2) for x in (dout, q, k, v, out)),
        lse.transpose(1, 2).contiguous()[..., None],
        unused_seed,
        unused_seed,
        None,  # attn_bias
        None,  # cum_seq_q
        None,  # cum_seq_k
        q.shape[1],
        k.shape[1],
        0.0,  # dropout_p
        causal,
        scale=scale,
    )
    return dq.transpose(1, 2), dk.transpose(1, 2), dv.transpose(1, 2)


def cpu_forward(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    """As `cudnn_forward`, with the kernel that SDPA uses on a CPU."""
    operands = (x.transpose(1, 2) for x in (q, k, v))
    out, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*operands, 0.0, causal, scale=scale)
    return out.transpose(1, 2), lse.transpose(1, 2)


def cpu_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, causal: bool, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    operands = (x.transpose(1, 2) for x in (dout, q, k, v, out, lse))
    dq, dk, dv = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
        *operands, 0.0, causal, scale=scale
    )
    return dq.transpose(1, 2), dk.transpose(1, 2), dv.transpose(1, 2)
