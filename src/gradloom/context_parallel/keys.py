"""Attention by an all-gather of keys and values: each of a rank's two chunks attends to all the tokens up to its end.

Only the rank's own keys and values are kept for backward, which gathers them again. The heads go in a few groups, so
that one group's transfers overlap with another's attention. Tensors are [batch, token, head, width].
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from gradloom.attention import function as attention
from gradloom.attention.documents import Documents, ScoreOptions
from gradloom.comm.group import Group, Handle
from gradloom.context_parallel.chunks import join, runs, split
from gradloom.context_parallel.heads import HeadGroup, head_groups


def _gathered(group: Group, q: Tensor, k: Tensor, v: Tensor) -> Iterator[tuple[HeadGroup, Tensor, Tensor]]:
    """Yield each group of heads with its full keys and values, while the next group's are on their way."""
    queries_per_key = q.shape[2] // k.shape[2]
    groups = [
        HeadGroup(slice(keys.start * queries_per_key, keys.stop * queries_per_key), keys)
        for _, keys in head_groups(k.shape[2], k.shape[2])
    ]

    def start(heads: HeadGroup) -> tuple[Tensor, Handle]:
        own = torch.cat([k[:, :, heads.keys], v[:, :, heads.keys]], dim=-1).contiguous()
        shards = own.new_empty(group.size, *own.shape)
        return shards, group.all_gather(shards, own, "attention's keys and values")

    upcoming = start(groups[0])
    for index, heads in enumerate(groups):
        shards, handle = upcoming
        if index + 1 < len(groups):
            upcoming = start(groups[index + 1])
        handle.wait()
        yield heads, *join(shards).split([k.shape[-1], v.shape[-1]], dim=-1)  # type: ignore[misc]


def _chunks(group: Group, q: Tensor, documents: Documents) -> list[tuple[slice, slice, int]]:
    """For each of this rank's chunks, return its tokens in the shard, those that it may see in the full sequence, and
    how many of those come after it. Only the tokens of an image see later ones."""
    total = q.shape[1] * group.size
    chunks = []
    for local, start, length in runs(total, group.size, group.rank):
        later = 0 if documents.sees_next is None else total - start - length
        chunks.append((slice(local, local + length), slice(start + length + later), later))
    return chunks


def forward(
    group: Group,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    documents: Documents,
    scores: ScoreOptions,
    seeds: Tensor,
) -> tuple[Tensor, Tensor]:
    """Return the output and the log-sum-exp. The dropout seed of each group and chunk is written to `seeds`."""
    out = q.new_empty(*q.shape[:-1], v.shape[-1])
    lse = q.new_empty(q.shape[:-1], dtype=torch.promote_types(q.dtype, torch.float32))
    remaining_seeds = iter(seeds)
    for (heads, _), keys, values in _gathered(group, q, k, v):
        for own, seen, later in _chunks(group, q, documents):
            inputs = q[:, own, heads], keys[:, seen], values[:, seen], None if sinks is None else sinks[heads]
            targets = out[:, own, heads], lse[:, own, heads], next(remaining_seeds)
            for target, result in zip(targets, attention.forward(*inputs, documents, scores, later), strict=True):
                target.copy_(result)
    return out, lse


def backward(
    group: Group,
    dout: Tensor,
    saved: Sequence[Tensor],
    sinks: Tensor | None,
    documents: Documents,
    scores: ScoreOptions,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the gradients of q, k, v and the sinks."""
    q, k, v, out, lse, seeds = saved
    dq, dk, dv = (x.new_empty(x.shape) for x in (q, k, v))
    dsinks = lse.new_zeros(0 if sinks is None else len(sinks))
    remaining_seeds = iter(seeds)
    widths = [k.shape[-1], v.shape[-1]]
    wire_dtype = None if k.dtype == lse.dtype else k.dtype

    # 1. For each group, sum both chunks' partial gradients of the full keys and values, and start a reduce-scatter.
    reductions = []
    for (heads, kv_heads), keys, values in _gathered(group, q, k, v):
        partial = lse.new_zeros(*keys.shape[:-1], sum(widths))
        for own, seen, later in _chunks(group, q, documents):
            inputs = q[:, own, heads], keys[:, seen], values[:, seen], None if sinks is None else sinks[heads]
            results = out[:, own, heads], lse[:, own, heads], next(remaining_seeds)
            chunk_dq, *to_add = attention.backward(dout[:, own, heads], *inputs, *results, documents, scores, later)
            dq[:, own, heads].copy_(chunk_dq)
            for total, gradient in zip((*partial[:, seen].split(widths, dim=-1), dsinks[heads]), to_add, strict=True):
                total += gradient
        shards = split(partial, group.size)
        reduced = torch.empty_like(shards[0])
        handle = group.reduce_scatter(reduced, shards, "attention's key gradients", wire_dtype)
        reductions.append((kv_heads, reduced, handle))

    # 2. Collect the sums for this rank's tokens.
    for kv_heads, reduced, handle in reductions:
        handle.wait()
        for target, gradient in zip((dk, dv), reduced.split(widths, dim=-1), strict=True):
            target[:, :, kv_heads].copy_(gradient)
    return dq, dk, dv, dsinks
