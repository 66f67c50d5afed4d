"""torch's fused attention for the CPU, called once for each document.

The kernel's causal mask aligns the first query with the first key. So a document with more keys than queries takes a
second call for the earlier keys, which all its queries see, and the two results are merged by their log-sum-exps.
"""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from gradloom.attention import tiles, torch_ops
from gradloom.attention.documents import Documents, ScoreOptions

# For shorter documents, the calls cost more than `tiles` spends on masked scores.
_MIN_MEAN_LENGTH = 16


def serves(q: Tensor, v: Tensor, documents: Documents, scoring: ScoreOptions) -> bool:
    # In bf16, `tiles` rounds less in backward.
    if not q.is_cpu or q.dtype not in (torch.float32, torch.float64) or q.shape[-1] != v.shape[-1]:
        return False
    known = documents.known
    if documents.real is not None or scoring.softcap or scoring.dropout or 0 < scoring.window < known.longest:
        return False
    return 0 < known.documents <= documents.ids.numel() // _MIN_MEAN_LENGTH


def forward(
    q: Tensor, k: Tensor, v: Tensor, documents: Documents, scoring: ScoreOptions
) -> tuple[Tensor, Tensor, Tensor]:
    out = q.new_empty(q.shape)
    lse = q.new_empty(q.shape[:-1])
    flat_q, flat_k, flat_v, flat_out, flat_lse = map(_one_sequence, (q, k, v, out, lse))
    for queries, keys, causal in _calls(q, k, documents):
        result = torch_ops.cpu_forward(flat_q[:, queries], flat_k[:, keys], flat_v[:, keys], causal, scoring.scale)
        if not causal:
            result = tiles.merge_by_lse(flat_out[:, queries], flat_lse[:, queries], *result)
        flat_out[:, queries], flat_lse[:, queries] = result
    return out, lse, tiles.new_seed(q, scoring)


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
    """Run each call's backward with the merged output and lse, which gives exactly its part of the gradients."""
    dq, dk, dv = (x.new_zeros(x.shape) for x in (q, k, v))
    calls = list(_calls(q, k, documents))
    flat_dq, flat_dk, flat_dv, dout, q, k, v, out, lse = map(_one_sequence, (dq, dk, dv, dout, q, k, v, out, lse))
    for queries, keys, causal in calls:
        operands = dout[:, queries], q[:, queries], k[:, keys], v[:, keys], out[:, queries], lse[:, queries]
        call_dq, flat_dk[:, keys], flat_dv[:, keys] = torch_ops.cpu_backward(*operands, causal, scoring.scale)
        flat_dq[:, queries] += call_dq
    return dq, dk, dv


def _one_sequence(x: Tensor) -> Tensor:
    """Flatten the batch. The kernel needs each head's vector to be contiguous."""
    return (x if x.stride(-1) == 1 else x.contiguous()).flatten(0, 1)[None]


def _calls(q: Tensor, k: Tensor, documents: Documents) -> Iterator[tuple[slice, slice, bool]]:
    """Yield each call's queries and keys, and whether it is causal. A document's causal call comes first."""
    query_bounds, key_bounds = (pairwise(cu.tolist()) for cu in documents.cu_seqlens(q.shape[1], k.shape[1]))
    for (q_start, q_end), (k_start, k_end) in zip(query_bounds, key_bounds, strict=True):
        if q_start == q_end:
            continue
        first_own_key = k_end - (q_end - q_start)
        yield slice(q_start, q_end), slice(first_own_key, k_end), True
        if k_start < first_own_key:
            yield slice(q_start, q_end), slice(k_start, first_own_key), False
