"""Attention across the ranks, as one opaque and ordered op for forward and one for backward."""

from typing import Any

import torch
from torch import Tensor

from gradloom.attention.documents import Documents, Scores
from gradloom.attention.function import Route, refuse_double_backward
from gradloom.comm.group import Group
from gradloom.context_parallel import heads, keys
from gradloom.core import compiler_compat
from gradloom.core.handles import from_handle, new_handle

_SEEDS = (2 * heads.MOST_STAGES, 2)


def moved_by_heads(query_heads: int, kv_heads: int, size: int) -> float:
    """How many heads' vectors a rank sends for each of its tokens, in forward and backward."""
    return 4 * (query_heads + max(kv_heads, size)) * (size - 1) / size


def moved_by_keys(kv_heads: int, size: int) -> float:
    """Two gathers, and a reduce-scatter."""
    return 6 * kv_heads * (size - 1)


def exchanges_heads(query_heads: int, kv_heads: int, size: int) -> bool:
    fewer = moved_by_heads(query_heads, kv_heads, size) <= moved_by_keys(kv_heads, size)
    return fewer and heads.divides(query_heads, kv_heads, size)


class AcrossRanks(Route):
    def __init__(self, group: Group) -> None:
        self.group, self.size, self.handle = group, group.size, new_handle(self)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, documents: Documents, how: Scores
    ) -> Tensor:
        ways = self.size if exchanges_heads(q.shape[2], k.shape[2], self.size) else 0
        return _Attention.apply(q, k, v, sinks, documents.tensors, [float(value) for value in how], self.handle, ways)


@compiler_compat.ordered_op("cp_attention")
def cp_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    documents: list[Tensor],
    how: list[float],
    handle: Tensor,
    ways: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Returns the seeds, the output and the log-sum-exp; then, if heads are exchanged so many `ways`, q, k, v and
    the output as they are after that."""
    seeds, algorithm = q.new_zeros(_SEEDS, dtype=torch.int64), heads if ways else keys
    found = algorithm.forward(from_handle(handle).group, q, k, v, sinks, Documents(*documents), Scores(*how), seeds)
    return seeds, *found, *(q.new_empty(0) for _ in range(6 - len(found)))  # type: ignore[return-value]


@torch.library.register_fake(cp_attention)
def _(q: Tensor, k: Tensor, v: Tensor, sinks: Any, documents: Any, how: Any, handle: Tensor, ways: int) -> Any:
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
    how: list[float],
    handle: Tensor,
    ways: int,
    kv_heads: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    arguments = from_handle(handle).group, dout, saved, sinks, Documents(*documents), Scores(*how)
    return heads.backward(*arguments, kv_heads) if ways else keys.backward(*arguments)


@torch.library.register_fake(_backward)
def _(dout: Tensor, saved: list[Tensor], sinks: Tensor | None, *others: Any) -> Any:
    counts = dout.shape[2], others[-1], others[-1]
    grads = (x.new_empty(*dout.shape[:2], count, x.shape[-1]) for x, count in zip(saved, counts, strict=False))
    return *grads, saved[4].new_empty(0 if sinks is None else sinks.shape)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        documents: list[Tensor],
        how: list[float],
        handle: Tensor,
        ways: int,
    ) -> Tensor:
        seeds, out, lse, *exchanged = cp_attention(q, k, v, sinks, documents, how, handle, ways)
        ctx.save_for_backward(*(exchanged if ways else (q, k, v, out)), lse, seeds, sinks, handle, *documents)
        ctx.how, ctx.ways, ctx.kv_heads = how, ways, k.shape[2]
        return out.detach()

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        q, k, v, out, lse, seeds, sinks, handle, *documents = ctx.saved_tensors
        saved = [q, k, v, out, lse, seeds]
        dq, dk, dv, dsinks = _backward(dout, saved, sinks, documents, ctx.how, handle, ctx.ways, ctx.kv_heads)
        return dq, dk, dv, None if sinks is None else dsinks.to(sinks.dtype), None, None, None, None
