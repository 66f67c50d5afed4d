"""Variable-length flash attention, with each document as one of its sequences.

The kernel is torch's FlashAttention 2, or FlashAttention 4 where the engine has turned that on. Neither takes a mask.
Padding on the left becomes a sequence of its own. For any other hidden keys, queries and keys get one more channel,
whose product sinks the scores of those keys.
"""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gradloom.attention import flash4, torch_ops
from gradloom.attention.documents import Documents, Scores

_QUERY_MARK, _KEY_MARK = 256.0, -32768.0
# Backward allocates 128 fp32 rows for each sequence. Past both of these limits, that outweighs the tokens' own rows.
_FEW_DOCUMENTS, _LEAST_MEAN_LENGTH = 256, 32


def serves(q: Tensor, v: Tensor, documents: Documents, how: Scores) -> bool:
    if not has_kernels(q.device, q.dtype) or how.softcap or how.dropout == 1:
        return False
    most_documents = max(_FEW_DOCUMENTS, documents.ids.numel() // _LEAST_MEAN_LENGTH)
    fits = _width(q, v, documents) <= (192 if how.dropout else 256)
    return fits and 0 < documents.known.documents <= most_documents


@cache
def has_kernels(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether fused attention kernels of any kind run on this device, in this dtype."""
    if device.type != "cuda" or dtype not in (torch.bfloat16, torch.float16):
        return False
    return torch.backends.cuda.is_flash_attention_available() and torch.cuda.get_device_capability(device) >= (8, 0)


def uses_flash4(q: Tensor, v: Tensor, documents: Documents, how: Scores) -> bool:
    return bool(documents.known.flash4) and not how.dropout and flash4.takes(q.device, _width(q, v, documents))


def _library(q: Tensor, v: Tensor, documents: Documents, how: Scores) -> Any:
    """The module that has `flash_forward` and `flash_backward`."""
    return flash4 if uses_flash4(q, v, documents, how) else torch_ops


def forward(q: Tensor, k: Tensor, v: Tensor, documents: Documents, how: Scores) -> tuple[Tensor, Tensor, Tensor]:
    kernel = _library(q, v, documents, how).flash_forward
    out, lse, seed = kernel(*_operands(q, k, v, documents), *_arguments(q, k, documents, how))
    out, lse = out[..., : v.shape[-1]].unflatten(0, q.shape[:2]), lse.t().unflatten(0, q.shape[:2])
    if documents.real is not None:
        if _marks_keys(documents):
            sees_nothing = lse < _QUERY_MARK * _KEY_MARK * how.scale / 2
        else:
            sees_nothing = ~documents.real[:, k.shape[1] - q.shape[1] : k.shape[1], None]
        out, lse = out.masked_fill(sees_nothing[..., None], 0), lse.masked_fill(sees_nothing, torch.inf)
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
    how: Scores,
) -> tuple[Tensor, Tensor, Tensor]:
    width = _width(q, v, documents)
    grads = _library(q, v, documents, how).flash_backward(
        _flat(dout, width).contiguous(),
        *_operands(q, k, v, documents),
        _flat(out, width).contiguous(),
        lse.flatten(0, 1).t().contiguous(),
        seed,
        *_arguments(q, k, documents, how),
    )
    dq, dk, dv = (g[..., : x.shape[-1]].reshape(x.shape).contiguous() for g, x in zip(grads, (q, k, v), strict=True))
    return dq, dk, dv


def _marks_keys(documents: Documents) -> bool:
    return documents.real is not None and not documents.known.left_padded


def _width(q: Tensor, v: Tensor, documents: Documents) -> int:
    """The kernel takes one width for keys and values, in multiples of 8."""
    return -(-max(q.shape[-1] + _marks_keys(documents), v.shape[-1]) // 8) * 8


def _flat(x: Tensor, width: int) -> Tensor:
    return aligned((x if x.shape[-1] == width else F.pad(x, (0, width - x.shape[-1]))).flatten(0, 1))


def aligned(x: Tensor) -> Tensor:
    """The kernels load each head's vector 16 bytes at a time. This copies only a tensor that doesn't allow that."""
    fits = x.stride(-1) == 1 and not any(step % 8 for step in (*x.stride()[:-1], int(x.storage_offset())))
    return x if fits else x.clone(memory_format=torch.contiguous_format)


def _operands(q: Tensor, k: Tensor, v: Tensor, documents: Documents) -> tuple[Tensor, Tensor, Tensor]:
    queries, keys, values = (_flat(x, _width(q, v, documents)) for x in (q, k, v))
    if documents.real is not None and _marks_keys(documents):
        queries[..., -1].fill_(_QUERY_MARK)
        keys[..., -1].masked_fill_(~documents.real[:, : k.shape[1]].reshape(-1, 1), _KEY_MARK)
    return queries, keys, values


def _arguments(
    q: Tensor, k: Tensor, documents: Documents, how: Scores
) -> tuple[Tensor, Tensor, int, int, float, float, int]:
    """The kernel aligns each sequence's last query with its last key."""
    queries, keys, length = q.shape[1], k.shape[1], documents.ids.shape[1]
    offsets = documents.offsets()
    if documents.real is not None and not _marks_keys(documents):
        row_starts = torch.arange(0, documents.ids.numel(), length, dtype=torch.int32, device=q.device)
        offsets = torch.cat([offsets, row_starts + documents.left_padding()]).sort().values
    of_queries = of_keys = offsets
    if queries < length:
        row, at = of_keys // length, of_keys % length
        of_queries, of_keys = row * queries + (at - keys + queries).clamp(0, queries), row * keys + at.clamp(max=keys)
    # Told that the longest has one query, the kernel would take every sequence to have exactly one.
    most = [max(2, min(documents.known.longest, limit)) for limit in (queries, keys)]
    return of_queries, of_keys, most[0], most[1], how.dropout, how.scale, int(how.window)
