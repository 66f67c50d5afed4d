"""Attention in plain PyTorch, a few queries at a time, so that memory is linear in the length.

As in flash attention, forward keeps only each query's log-sum-exp, and backward computes the scores again. It runs on
any device and dtype, and never reads a value on the host.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from gradloom.attention.documents import Documents, Scores

# The most scores, and the most queries, in one tile.
_LIMITS = {"cpu": (1 << 21, 128), "cuda": (1 << 27, 1024)}
_SPLITMIX = (-0x61C8864680B583EB, -0x40A7B892E31B1A47, -0x6B2FB644ECCEEE15)


def forward(q: Tensor, k: Tensor, v: Tensor, documents: Documents, how: Scores) -> tuple[Tensor, Tensor, Tensor]:
    out = q.new_empty(*q.shape[:-1], v.shape[-1])
    lse = q.new_empty(q.shape[:-1], dtype=torch.promote_types(q.dtype, torch.float32))
    seed = new_seed(q, how)
    heads, k, v = k.shape[2], k.transpose(1, 2), v.transpose(1, 2)
    for rows, keys, hidden in _tiles(q, k.shape[2], documents, how):
        scores = _hide(_scores(_grouped(q[:, rows], heads), k[:, :, keys], how), hidden)
        total = scores.logsumexp(-1, keepdim=True)
        total.masked_fill_(total.isneginf(), torch.inf)
        weights = scores.sub_(total).exp_()
        if how.dropout:
            weights *= _kept(weights, seed, rows.start, how.dropout)
        _store(out[:, rows], weights.to(v.dtype) @ v[:, :, keys])
        _store(lse[:, rows, :, None], total)
    return out, lse, seed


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
    dq, dk, dv = q.new_empty(q.shape), lse.new_zeros(k.shape), lse.new_zeros(v.shape)
    heads, k, v = k.shape[2], k.transpose(1, 2), v.transpose(1, 2)
    for rows, keys, hidden in _tiles(q, k.shape[2], documents, how):
        queries, douts, total = (_grouped(x[:, rows], heads) for x in (q, dout, lse[..., None]))
        scores = _scores(queries, k[:, :, keys], how)
        slope = (1 - (scores / how.softcap).square_()) * how.scale if how.softcap else how.scale
        weights = used = _hide(scores, hidden).sub_(total).exp_()
        dweights = (douts @ v[:, :, keys].mT).to(lse.dtype)
        if how.dropout:
            kept = _kept(weights, seed, rows.start, how.dropout)
            used, dweights = weights * kept, dweights * kept
        dv[:, keys] += (used.to(v.dtype).mT @ douts).transpose(1, 2)
        # Taken from the rounded terms and not from `out`, the mean cancels their rounding.
        mean = dweights.mul_(weights).sum(-1, keepdim=True)
        dscores = dweights.addcmul_(weights, mean, value=-1).mul_(slope).to(q.dtype)
        dk[:, keys] += (dscores.mT @ queries).transpose(1, 2)
        _store(dq[:, rows], dscores @ k[:, :, keys])
    return dq, dk.to(k.dtype), dv.to(v.dtype)


def _tiles(q: Tensor, length: int, documents: Documents, how: Scores) -> Iterator[tuple[slice, slice, Tensor]]:
    """Some queries, the keys that may be within their reach, and [batch, query, key]: which of those are not."""
    batch, queries, heads, _ = q.shape
    reach = int(min(filter(None, (length, how.window, documents.known.longest))))
    scores, most = _LIMITS.get(q.device.type, _LIMITS["cuda"])
    step = max(16, min(most, scores // (batch * heads * reach)))
    index, offset = torch.arange(length, device=q.device), length - queries
    for start in range(offset, length, step):
        own = slice(start, min(start + step, length))
        keys = slice(max(0, start - reach + 1), own.stop)
        distance = index[own, None] - index[keys]
        hidden = (documents.ids[:, own, None] != documents.ids[:, None, keys]) | (distance < 0) | (distance >= reach)
        if documents.real is not None:
            hidden |= ~documents.real[:, None, keys]
        yield slice(start - offset, own.stop - offset), keys, hidden


def _grouped(x: Tensor, kv_heads: int) -> Tensor:
    """[batch, query, head, width] as [batch, key-value head, its heads' queries, width]."""
    return x.transpose(1, 2).reshape(len(x), kv_heads, -1, x.shape[-1])


def _store(place: Tensor, grouped: Tensor) -> None:
    place.transpose(1, 2).copy_(grouped.view(len(place), place.shape[2], place.shape[1], -1))


def _scores(queries: Tensor, keys: Tensor, how: Scores) -> Tensor:
    scores = (queries @ keys.mT).to(torch.promote_types(keys.dtype, torch.float32))
    return scores.mul_(how.scale / how.softcap).tanh_().mul_(how.softcap) if how.softcap else scores.mul_(how.scale)


def _hide(scores: Tensor, hidden: Tensor) -> Tensor:
    scores.view(len(scores), -1, *hidden.shape[1:]).masked_fill_(hidden[:, None], -torch.inf)
    return scores


def new_seed(like: Tensor, how: Scores) -> Tensor:
    """It draws from the device's generator only if there is dropout."""
    return torch.randint(1 << 62, (2,), device=like.device) if how.dropout else like.new_zeros(2, dtype=torch.int64)


def _kept(like: Tensor, seed: Tensor, tile: int, rate: float) -> Tensor:
    """Dropout's factors. They are a hash of the seed, which backward can repeat also inside a CUDA graph."""
    bits = torch.arange(like.numel(), device=like.device).view(like.shape) + (seed[0] + (tile << 32))
    return survives_dropout(bits, rate).to(like.dtype) * (rate < 1 and 1 / (1 - rate))


def survives_dropout(counters: Tensor, rate: float) -> Tensor:
    """Hashes each int64 counter with SplitMix64, and is False for the share `rate` of them."""
    for factor, shift in zip(_SPLITMIX, (30, 27, 31), strict=True):
        counters = counters * factor
        counters = counters ^ ((counters >> shift) & ((1 << 64 - shift) - 1))
    return (counters & 0xFFFFFF) >= round(rate * (1 << 24))
