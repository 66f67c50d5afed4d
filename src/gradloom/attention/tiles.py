"""Attention in plain PyTorch, a few queries at a time, so that memory is linear in the length.

As in flash attention, forward keeps only each query's log-sum-exp, and backward computes the scores again. It runs on
any device and dtype, and never reads a value on the host.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from gradloom.attention.documents import Documents, ScoreOptions

# The maximum number of scores, and of queries, in one tile.
_LIMITS = {"cpu": (1 << 21, 128), "cuda": (1 << 27, 1024)}
_SPLITMIX = (-0x61C8864680B583EB, -0x40A7B892E31B1A47, -0x6B2FB644ECCEEE15)


def forward(
    q: Tensor, k: Tensor, v: Tensor, documents: Documents, scoring: ScoreOptions
) -> tuple[Tensor, Tensor, Tensor]:
    out = q.new_empty(*q.shape[:-1], v.shape[-1])
    lse = q.new_empty(q.shape[:-1], dtype=torch.promote_types(q.dtype, torch.float32))
    seed = new_seed(q, scoring)
    k = k.transpose(1, 2)
    v = v.transpose(1, 2)
    kv_heads, num_keys = k.shape[1:3]
    for tile, keys, masked in _tiles(q, num_keys, documents, scoring):
        scores = _mask_(_scores(_group_heads(q[:, tile], kv_heads), k[:, :, keys], scoring), masked)
        tile_lse = scores.logsumexp(-1, keepdim=True)
        tile_lse.masked_fill_(tile_lse.isneginf(), torch.inf)  # A query that sees no key gets weights of 0, not NaN.
        weights = scores.sub_(tile_lse).exp_()
        if scoring.dropout:
            weights *= _dropout_factors(weights, seed, tile.start, scoring.dropout)
        _copy_ungrouped(out[:, tile], weights.to(v.dtype) @ v[:, :, keys])
        _copy_ungrouped(lse[:, tile, :, None], tile_lse)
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
    scoring: ScoreOptions,
    has_all_keys: bool = True,
) -> tuple[Tensor, Tensor, Tensor]:
    """Without `has_all_keys`, `out` and `lse` include the queries' attention to other keys too."""
    dq = q.new_empty(q.shape)
    dk = lse.new_zeros(k.shape)
    dv = lse.new_zeros(v.shape)
    k = k.transpose(1, 2)
    v = v.transpose(1, 2)
    kv_heads, num_keys = k.shape[1:3]
    for tile, keys, masked in _tiles(q, num_keys, documents, scoring):
        queries, douts, tile_lse = (_group_heads(x[:, tile], kv_heads) for x in (q, dout, lse[..., None]))
        scores = _scores(queries, k[:, :, keys], scoring)
        slope = (1 - (scores / scoring.softcap).square_()) * scoring.scale if scoring.softcap else scoring.scale
        weights = _mask_(scores, masked).sub_(tile_lse).exp_()
        dropped_weights = weights
        dweights = (douts @ v[:, :, keys].mT).to(lse.dtype)
        if scoring.dropout:
            kept = _dropout_factors(weights, seed, tile.start, scoring.dropout)
            dropped_weights = weights * kept
            dweights = dweights * kept
        dv[:, keys] += (dropped_weights.to(v.dtype).mT @ douts).transpose(1, 2)
        # Softmax's backward is weights * (dweights - mean). Flash attention takes the mean from `dout * out`, but
        # taking it from the rounded `dweights` cancels their rounding.
        mean = dweights.mul_(weights).sum(-1, keepdim=True)
        if not has_all_keys:
            mean = (douts.to(lse.dtype) * _group_heads(out[:, tile], kv_heads)).sum(-1, keepdim=True)
        dscores = dweights.addcmul_(weights, mean, value=-1).mul_(slope).to(q.dtype)
        dk[:, keys] += (dscores.mT @ queries).transpose(1, 2)
        _copy_ungrouped(dq[:, tile], dscores @ k[:, :, keys])
    return dq, dk.to(k.dtype), dv.to(v.dtype)


def _tiles(
    q: Tensor, num_keys: int, documents: Documents, scoring: ScoreOptions
) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yield each tile's queries, the keys that they might see, and a [batch, query, key] mask of those they don't."""
    batch, num_queries, heads, _ = q.shape
    # No query sees further back than the window or the longest document, where those are known.
    reach = int(min(filter(None, (num_keys, scoring.window, documents.known.longest))))
    max_scores, max_queries = _LIMITS.get(q.device.type, _LIMITS["cuda"])
    tile_size = max(16, min(max_queries, max_scores // (batch * heads * reach)))
    positions = torch.arange(num_keys, device=q.device)
    first_query = num_keys - num_queries
    document_starts = None if documents.selected is None else positions - documents.indices()[:, :num_keys]
    for start in range(first_query, num_keys, tile_size):
        stop = min(start + tile_size, num_keys)
        keys = slice(max(0, start - reach + 1), stop)
        distance = positions[start:stop, None] - positions[keys]
        other_document = documents.ids[:, start:stop, None] != documents.ids[:, None, keys]
        masked = other_document | (distance < 0) | (distance >= reach)
        if documents.real is not None:
            masked |= ~documents.real[:, None, keys]
        if documents.selected is not None and document_starts is not None:
            masked |= ~_is_selected(documents.selected[:, start:stop], document_starts[:, start:stop], keys)
        yield slice(start - first_query, stop - first_query), keys, masked


def _is_selected(selected: Tensor, document_starts: Tensor, keys: slice) -> Tensor:
    """Return a [batch, query, key] mask of the selected ones among these `keys`."""
    count = keys.stop - keys.start
    columns = selected + (document_starts[..., None] - keys.start)
    columns = columns.where((selected >= 0) & (columns >= 0) & (columns < count), count)
    return selected.new_zeros(*selected.shape[:2], count + 1, dtype=torch.bool).scatter_(2, columns, True)[..., :count]


def _group_heads(x: Tensor, kv_heads: int) -> Tensor:
    """Reshape [batch, query, head, dim] to [batch, kv_head, heads per kv_head * query, dim], so keys aren't
    repeated."""
    return x.transpose(1, 2).reshape(len(x), kv_heads, -1, x.shape[-1])


def _copy_ungrouped(target: Tensor, grouped: Tensor) -> None:
    """Undo `_group_heads`, into `target`."""
    target.transpose(1, 2).copy_(grouped.view(len(target), target.shape[2], target.shape[1], -1))


def _scores(queries: Tensor, keys: Tensor, scoring: ScoreOptions) -> Tensor:
    scores = (queries @ keys.mT).to(torch.promote_types(keys.dtype, torch.float32))
    if scoring.softcap:
        return scores.mul_(scoring.scale / scoring.softcap).tanh_().mul_(scoring.softcap)
    return scores.mul_(scoring.scale)


def _mask_(scores: Tensor, masked: Tensor) -> Tensor:
    scores.view(len(scores), -1, *masked.shape[1:]).masked_fill_(masked[:, None], -torch.inf)
    return scores


def merge_by_lse(out: Tensor, lse: Tensor, other_out: Tensor, other_lse: Tensor) -> tuple[Tensor, Tensor]:
    """Given the same queries' attention to two sets of keys, return their attention to both."""
    other_share = (other_lse - lse).sigmoid_()[..., None]  # exp(other_lse) / (exp(lse) + exp(other_lse))
    merged = torch.lerp(out.to(lse.dtype), other_out.to(lse.dtype), other_share)
    return merged.to(out.dtype), torch.logaddexp(lse, other_lse)


def new_seed(like: Tensor, scoring: ScoreOptions) -> Tensor:
    """Return a seed for dropout. The device's generator advances only if there is dropout."""
    return torch.randint(1 << 62, (2,), device=like.device) if scoring.dropout else like.new_zeros(2, dtype=torch.int64)


def _dropout_factors(like: Tensor, seed: Tensor, first_query: int, rate: float) -> Tensor:
    """Return dropout's scaled mask. It is a hash of the seed, so backward can repeat it, even in a CUDA graph."""
    counters = torch.arange(like.numel(), device=like.device).view(like.shape) + (seed[0] + (first_query << 32))
    scale = 1 / (1 - rate) if rate < 1 else 0.0
    return survives_dropout(counters, rate).to(like.dtype) * scale


def survives_dropout(counters: Tensor, rate: float) -> Tensor:
    """Hash each int64 counter with SplitMix64, and return a mask that is False for the fraction `rate` of them."""
    for factor, shift in zip(_SPLITMIX, (30, 27, 31), strict=True):
        counters = counters * factor
        counters = counters ^ ((counters >> shift) & ((1 << (64 - shift)) - 1))  # The mask makes the shift unsigned.
    return (counters & 0xFFFFFF) >= round(rate * (1 << 24))
