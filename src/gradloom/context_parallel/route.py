"""Attention across the ranks, as one opaque and ordered op for forward and one for backward."""

from typing import Any

import torch
from torch import Tensor

from gradloom.attention.documents import Documents, ScoreOptions
from gradloom.attention.function import Route, refuse_double_backward
from gradloom.comm.group import Group
from gradloom.context_parallel import chunks, heads, keys
from gradloom.context_parallel.ends import all_gather
from gradloom.core import compiler_compat
from gradloom.core.handles import from_handle

_SEEDS = (2 * heads.MOST_GROUPS, 2)


def moved_by_heads(query_heads: int, kv_heads: int, size: int) -> float:
    """Count the heads' vectors that a rank sends for each of its tokens in the all-to-alls of forward and backward."""
    return 4 * (query_heads + max(kv_heads, size)) * (size - 1) / size


def moved_by_keys(kv_heads: int, size: int) -> float:
    """Count the same for two all-gathers of keys and values, and a reduce-scatter of their gradients."""
    return 6 * kv_heads * (size - 1)


def exchanges_heads(query_heads: int, kv_heads: int, size: int) -> bool:
    fewer = moved_by_heads(query_heads, kv_heads, size) <= moved_by_keys(kv_heads, size)
    return fewer and heads.divides(query_heads, kv_heads, size)


class AcrossRanks(Route):
    def __init__(self, group: Group) -> None:
        super().__init__()
        self.group = group
        self.size = group.size
        self.rank = group.rank

    def all_tokens(self, shard: Tensor) -> Tensor:
        return all_gather(shard, self.group, self.size * shard.shape[1])

    def own_tokens(self, full: Tensor) -> Tensor:
        halves = full.chunk(2 * self.size, dim=1)
        return torch.cat([halves[self.rank], halves[-1 - self.rank]], dim=1)

    def to_heads(self, tensors: list[Tensor]) -> list[Tensor]:
        by_rank = [x.unflatten(2, (self.size, -1)).movedim(2, 0) for x in tensors]
        return [chunks.join(shards) for shards in heads.AllToAll(self.group, by_rank, "a recurrence's tokens").wait()]

    def to_tokens(self, tensors: list[Tensor]) -> list[Tensor]:
        shards = [chunks.split(x, self.size) for x in tensors]
        received = heads.AllToAll(self.group, shards, "a recurrence's heads").wait()
        return [by_rank.movedim(0, 2).flatten(2, 3) for by_rank in received]

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, documents: Documents, scoring: ScoreOptions
    ) -> Tensor:
        ways = self.size if exchanges_heads(q.shape[2], k.shape[2], self.size) else 0
        settings = [float(value) for value in scoring]
        return _ShardedAttention.apply(q, k, v, sinks, documents.tensors, settings, self.handle, ways)


@compiler_compat.ordered_op("cp_attention")
def cp_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    documents: list[Tensor],
    scoring: list[float],
    handle: Tensor,
    ways: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Return the dropout seeds, the output and the log-sum-exp, and then q, k, v and the output after the all-to-all.

    `ways` is the number of ranks that exchange heads. If it is 0, keys are gathered, and the last four are empty.
    """
    seeds = q.new_zeros(_SEEDS, dtype=torch.int64)
    described = Documents.from_tensors(documents)
    arguments = from_handle(handle).group, q, k, v, sinks, described, ScoreOptions(*scoring), seeds
    if ways:
        return seeds, *heads.forward(*arguments)  # type: ignore[return-value]
    return seeds, *keys.forward(*arguments), *(q.new_empty(0) for _ in range(4))  # type: ignore[return-value]


@torch.library.register_fake(cp_attention)
def _(q: Tensor, k: Tensor, v: Tensor, sinks: Any, documents: Any, scoring: Any, handle: Tensor, ways: int) -> Any:
    out = q.new_empty(*q.shape[:-1], v.shape[-1])
    saved = [x.new_empty(heads.saved_shape(x, ways) if ways else 0) for x in (q, k, v, out)]
    lse = q.new_empty((saved[0] if ways else q).shape[:-1], dtype=torch.promote_types(q.dtype, torch.float32))
    return q.new_empty(_SEEDS, dtype=torch.int64), out, lse, *saved


@compiler_compat.ordered_op("cp_attention_backward")
def _backward(
    dout: Tensor,
    saved: list[Tensor],
    sinks: Tensor | None,
    documents: list[Tensor],
    scoring: list[float],
    handle: Tensor,
    ways: int,
    kv_heads: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    arguments = from_handle(handle).group, dout, saved, sinks, Documents.from_tensors(documents), ScoreOptions(*scoring)
    return heads.backward(*arguments, kv_heads) if ways else keys.backward(*arguments)


@torch.library.register_fake(_backward)
def _(dout: Tensor, saved: list[Tensor], sinks: Tensor | None, *others: Any) -> Any:
    kv_heads = others[-1]
    counts = dout.shape[2], kv_heads, kv_heads
    grads = (x.new_empty(*dout.shape[:2], count, x.shape[-1]) for x, count in zip(saved, counts, strict=False))
    return *grads, saved[4].new_empty(0 if sinks is None else sinks.shape)


class _ShardedAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        documents: list[Tensor],
        scoring: list[float],
        handle: Tensor,
        ways: int,
    ) -> Tensor:
        seeds, out, lse, *exchanged = cp_attention(q, k, v, sinks, documents, scoring, handle, ways)
        ctx.save_for_backward(*(exchanged if ways else (q, k, v, out)), lse, seeds, sinks, handle, *documents)
        ctx.scores = scoring
        ctx.ways = ways
        ctx.kv_heads = k.shape[2]
        return out.detach()

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        q, k, v, out, lse, seeds, sinks, handle, *documents = ctx.saved_tensors
        saved = [q, k, v, out, lse, seeds]
        dq, dk, dv, dsinks = _backward(dout, saved, sinks, documents, ctx.scores, handle, ctx.ways, ctx.kv_heads)
        return dq, dk, dv, None if sinks is None else dsinks.to(sinks.dtype), None, None, None, None
