"""Variable-length flash attention, with each document as one of the kernel's sequences.

The kernel is torch's FlashAttention 2, or FlashAttention 4 if the engine has turned that on. Neither takes a mask, so
padding is hidden in one of two ways:

- Padding on the left becomes a sequence of its own.
- For padding anywhere else, queries and keys get one more channel. It is 256 in every query, -32768 in a masked key,
  and 0 in other keys. A masked key's score is then so low that its softmax weight is exactly 0.
"""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gradloom.attention import flash4, torch_ops
from gradloom.attention.documents import Documents, ScoreOptions
from gradloom.attention.torch_ops import VarlenArguments

_QUERY_CHANNEL = 256.0
_MASKED_KEY_CHANNEL = -32768.0
# Backward allocates 128 fp32 rows for each sequence. Past both of these limits, that outweighs the tokens' own rows.
_FEW_DOCUMENTS = 256
_MIN_MEAN_LENGTH = 32


def serves(q: Tensor, v: Tensor, documents: Documents, scoring: ScoreOptions) -> bool:
    if not has_kernels(q.device, q.dtype) or scoring.softcap or scoring.dropout == 1:
        return False
    max_documents = max(_FEW_DOCUMENTS, documents.ids.numel() // _MIN_MEAN_LENGTH)
    fits = _padded_head_dim(q, v, documents) <= (192 if scoring.dropout else 256)
    return fits and 0 < documents.known.documents <= max_documents


@cache
def has_kernels(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether fused attention kernels of any kind run on this device, in this dtype."""
    if device.type != "cuda" or dtype not in (torch.bfloat16, torch.float16):
        return False
    return torch.backends.cuda.is_flash_attention_available() and torch.cuda.get_device_capability(device) >= (8, 0)


def uses_flash4(q: Tensor, v: Tensor, documents: Documents, scoring: ScoreOptions) -> bool:
    return (
        bool(documents.known.flash4)
        and not scoring.dropout
        and flash4.takes(q.device, _padded_head_dim(q, v, documents))
    )


def _library(q: Tensor, v: Tensor, documents: Documents, scoring: ScoreOptions) -> Any:
    """Return the module whose `flash_forward` and `flash_backward` to call."""
    return flash4 if uses_flash4(q, v, documents, scoring) else torch_ops


def forward(
    q: Tensor, k: Tensor, v: Tensor, documents: Documents, scoring: ScoreOptions
) -> tuple[Tensor, Tensor, Tensor]:
    kernel = _library(q, v, documents, scoring).flash_forward
    out, lse, seed = kernel(*_operands(q, k, v, documents), *_arguments(q, k, documents, scoring))
    out = out[..., : v.shape[-1]].unflatten(0, q.shape[:2])
    lse = lse.t().unflatten(0, q.shape[:2])
    if documents.real is not None:
        if _masks_by_channel(documents):
            sees_nothing = lse < _QUERY_CHANNEL * _MASKED_KEY_CHANNEL * scoring.scale / 2
        else:
            sees_nothing = ~documents.real[:, k.shape[1] - q.shape[1] : k.shape[1], None]
        out = out.masked_fill(sees_nothing[..., None], 0)
        lse = lse.masked_fill(sees_nothing, torch.inf)
    return out.contiguous(), lse.contiguous(), seed


def backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    seed: Tensor,
    documents: Documents,
    scoring: ScoreOptions,
) -> tuple[Tensor, Tensor, Tensor]:
    head_dim = _padded_head_dim(q, v, documents)
    grads = _library(q, v, documents, scoring).flash_backward(
        _flat(dout, head_dim).contiguous(),
        *_operands(q, k, v, documents),
        _flat(out, head_dim).contiguous(),
        lse.flatten(0, 1).t().contiguous(),
        seed,
        *_arguments(q, k, documents, scoring),
    )
    dq, dk, dv = (g[..., : x.shape[-1]].reshape(x.shape).contiguous() for g, x in zip(grads, (q, k, v), strict=True))
    return dq, dk, dv


def _masks_by_channel(documents: Documents) -> bool:
    return documents.real is not None and not documents.known.left_padded


def _padded_head_dim(q: Tensor, v: Tensor, documents: Documents) -> int:
    """Return the head size for the kernel, which takes the same one for keys and values, in multiples of 8."""
    query_dim = q.shape[-1] + 1 if _masks_by_channel(documents) else q.shape[-1]
    return -(-max(query_dim, v.shape[-1]) // 8) * 8


def _flat(x: Tensor, head_dim: int) -> Tensor:
    """Reshape to [batch * token, head, head_dim], padding each head with zeros."""
    if x.shape[-1] != head_dim:
        x = F.pad(x, (0, head_dim - x.shape[-1]))
    return aligned(x.flatten(0, 1))


def aligned(x: Tensor) -> Tensor:
    """Copy `x` only if its heads aren't aligned to 16 bytes, which is how much the kernels load at a time."""
    fits = x.stride(-1) == 1 and not any(step % 8 for step in (*x.stride()[:-1], int(x.storage_offset())))
    return x if fits else x.clone(memory_format=torch.contiguous_format)


def _operands(q: Tensor, k: Tensor, v: Tensor, documents: Documents) -> tuple[Tensor, Tensor, Tensor]:
    queries, keys, values = (_flat(x, _padded_head_dim(q, v, documents)) for x in (q, k, v))
    if documents.real is not None and _masks_by_channel(documents):
        queries[..., -1].fill_(_QUERY_CHANNEL)
        keys[..., -1].masked_fill_(~documents.real[:, : k.shape[1]].reshape(-1, 1), _MASKED_KEY_CHANNEL)
    return queries, keys, values


def _arguments(q: Tensor, k: Tensor, documents: Documents, scoring: ScoreOptions) -> VarlenArguments:
    """Describe the documents as the kernel's sequences. The kernel aligns each one's last query with its last key."""
    num_queries = q.shape[1]
    num_keys = k.shape[1]
    split_left_padding = documents.real is not None and not _masks_by_channel(documents)
    cu_seqlens_q, cu_seqlens_k = documents.cu_seqlens(num_queries, num_keys, split_left_padding)
    longest = documents.known.longest
    return VarlenArguments(
        cu_seqlens_q,
        cu_seqlens_k,
        # Given a maximum of 1, the kernel would assume that every sequence has exactly one query.
        max_seqlen_q=max(2, min(longest, num_queries)),
        max_seqlen_k=max(2, min(longest, num_keys)),
        dropout=scoring.dropout,
        scale=scoring.scale,
        window=int(scoring.window),
    )
