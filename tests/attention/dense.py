"""Attention with a dense mask, and the GPU's kernels as their documentation describes them."""

from contextlib import contextmanager
from functools import cache
from itertools import pairwise
from types import SimpleNamespace
from unittest.mock import patch

import torch

from gradloom.attention import cudnn, flash, flex, torch_ops


def scores_of(q, k, scale):
    return torch.einsum("...qhd,...khd->...hqk", q, k.repeat_interleave(q.shape[-2] // k.shape[-2], dim=-2)) * scale


def mix(weights, v):
    return torch.einsum("...hqk,...khd->...qhd", weights, v.repeat_interleave(weights.shape[-3] // v.shape[-2], dim=-2))


def dense_attention(q, k, v, ids, scale, window=0, softcap=0, sinks=None, real=None):
    """[batch, sequence, head, width], as many queries as keys."""
    distance = torch.arange(q.shape[1], device=q.device)[:, None] - torch.arange(q.shape[1], device=q.device)
    allowed = (ids[:, :, None] == ids[:, None]) & (distance >= 0) & (distance < (window or q.shape[1]))
    allowed = (allowed if real is None else allowed & real[:, None])[:, None]
    scores = scores_of(q, k, scale)
    scores = (softcap * (scores / softcap).tanh() if softcap else scores).masked_fill(~allowed, -1e30)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:-1], 1)], dim=-1)
    return mix(scores.softmax(-1)[..., : q.shape[1]] * allowed, v)


def _sequences(q, k, v, of_queries, of_keys, most_queries, most_keys, dropout, scale, window):
    assert q.shape[-1] == k.shape[-1] == v.shape[-1] and q.shape[-1] % 8 == 0 and not dropout and most_queries > 1
    assert of_queries.dtype == of_keys.dtype == torch.int32 and (of_queries[-1], of_keys[-1]) == (len(q), len(k))
    for (a, b), (c, d) in zip(pairwise(of_queries.tolist()), pairwise(of_keys.tolist()), strict=True):
        assert 0 <= b - a <= most_queries and b - a <= d - c <= most_keys
        distance = torch.arange(d - c - (b - a), d - c)[:, None] - torch.arange(d - c)
        hidden = (distance < 0) | (distance >= (window or d))
        yield slice(a, b), slice(c, d), scores_of(q[a:b], k[c:d], scale).masked_fill(hidden, -torch.inf)


def _forward(q, k, v, *arguments):
    out, lse = torch.full_like(q, torch.nan), q.new_full((q.shape[1], len(q)), torch.nan)
    for rows, keys, scores in _sequences(q, k, v, *arguments):
        out[rows], lse[:, rows] = mix(scores.softmax(-1), v[keys]), scores.logsumexp(-1)
    return out, lse, torch.zeros(2, dtype=torch.int64)


def _backward(dout, q, k, v, out, lse, state, *arguments):
    """As the kernel does, it takes the given output and log-sum-exp for true."""
    return _gradients(dout, q, k, v, out, lse, arguments[-2], _sequences(q, k, v, *arguments))


def _gradients(dout, q, k, v, out, lse, scale, sequences):
    dq, dk, dv = torch.zeros_like(q), torch.zeros_like(k), torch.zeros_like(v)

    def by_group(per_head):
        return per_head.unflatten(1, (k.shape[1], q.shape[1] // k.shape[1])).sum(2)

    for rows, keys, scores in sequences:
        weights = (scores - lse[:, rows, None]).exp()
        dscores = (
            weights * (scores_of(dout[rows], v[keys], 1) - (dout[rows] * out[rows]).sum(-1).t()[..., None]) * scale
        )
        dq[rows] = mix(dscores, k[keys])
        dk[keys] = by_group(torch.einsum("hqk,qhd->khd", dscores, q[rows]))
        dv[keys] = by_group(torch.einsum("hqk,qhd->khd", weights, dout[rows]))
    return dq, dk, dv


@contextmanager
def flash_on_cpu():
    """All of the GPU's path but the kernel itself."""
    with (
        patch.object(flash, "serves", lambda q, v, documents, how: not how.softcap),
        patch.object(torch_ops, "flash_forward", _forward),
        patch.object(torch_ops, "flash_backward", _backward),
    ):
        yield


def _top_left_scores(q, k, causal, scale):
    assert q.shape[-3] == cudnn.planned_length(q.shape[-3]) and not k.shape[-3] % cudnn._MIN_STEP
    hidden = torch.ones(q.shape[-3], k.shape[-3], dtype=torch.bool).triu(1) & causal
    return scores_of(q, k, scale).masked_fill(hidden, -torch.inf)


def _cudnn_forward(q, k, v, causal, scale):
    scores = _top_left_scores(q, k, causal, scale)
    return mix(scores.softmax(-1), v), scores.logsumexp(-1).mT


def _cudnn_backward(dout, q, k, v, out, lse, causal, scale):
    rows = []
    for i, scores in enumerate(_top_left_scores(q, k, causal, scale)):
        rows.append(
            _gradients(dout[i], q[i], k[i], v[i], out[i], lse[i].t(), scale, [(slice(None), slice(None), scores)])
        )
    return tuple(map(torch.stack, zip(*rows, strict=True)))


@contextmanager
def cudnn_on_cpu():
    """With short plans. What cuDNN can't serve goes to the tiles."""
    with (
        patch.object(flash, "has_kernels", lambda device, dtype: True),
        patch.object(flash, "serves", lambda *_: False),
        patch.object(flex, "serves", lambda *_: False),
        patch.multiple(cudnn, _MIN_LENGTH=2, _MIN_STEP=2, _LENGTHS_IN_AN_OCTAVE=2),
        patch.object(cudnn, "_passes_check", cache(cudnn._passes_check.__wrapped__)),
        patch.multiple(
            torch_ops, prefers_cudnn=lambda q, v: True, cudnn_forward=_cudnn_forward, cudnn_backward=_cudnn_backward
        ),
    ):
        yield


def _listed_blocks(counts, indices):
    listed = torch.arange(indices.shape[-1]) < counts[0, 0, :, None]
    blocks = torch.zeros_like(listed).scatter(1, indices[0, 0].long(), listed)
    return blocks.repeat_interleave(flex._BLOCK, 0).repeat_interleave(flex._BLOCK, 1)


def _flex_attention(q, k, v, score_mod, block_mask, scale, enable_gqa, kernel_options, return_aux):
    """As the kernel does, it skips the blocks that aren't listed, and masks only those that aren't full."""
    mask = block_mask
    partial, full = (
        _listed_blocks(mask.kv_num_blocks, mask.kv_indices),
        _listed_blocks(mask.full_kv_num_blocks, mask.full_kv_indices),
    )
    assert torch.equal(partial.t(), _listed_blocks(mask.q_num_blocks, mask.q_indices))
    assert torch.equal(full.t(), _listed_blocks(mask.full_q_num_blocks, mask.full_q_indices))
    index = None, torch.arange(q.shape[1])[:, None, None], torch.arange(q.shape[2])[:, None], torch.arange(k.shape[2])
    scores = score_mod(scores_of(q.transpose(1, 2), k.transpose(1, 2), scale), *index)
    visible = (full | (partial & mask.mask_mod(*index))) & ~scores.isneginf()
    scores = scores.masked_fill(~visible, -1e30)
    lse = scores.logsumexp(-1).masked_fill(~visible.any(-1), -torch.inf)
    return mix(scores.softmax(-1) * visible, v.transpose(1, 2)).transpose(1, 2), SimpleNamespace(lse=lse)


@contextmanager
def flex_on_cpu():
    """Uncompiled, and with small blocks."""
    with (
        patch.multiple(flex, serves=lambda *_: True, _compiled=lambda: flex._flex, _BLOCK=8),
        patch("torch.nn.attention.flex_attention.flex_attention", _flex_attention),
    ):
        yield
