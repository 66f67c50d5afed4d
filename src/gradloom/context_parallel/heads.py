"""Attention by an all-to-all of heads (Ulysses): each rank gets all tokens of some heads, and sends the outputs back.

A rank's heads go in a few groups, so that one group's transfers overlap with another's attention. Tensors are
[batch, token, head, width].
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradloom.attention import function as attention
from gradloom.attention.documents import Documents, ScoreOptions
from gradloom.comm.group import Group
from gradloom.context_parallel.chunks import join, split

MOST_GROUPS = 4


class HeadGroup(NamedTuple):
    queries: slice
    keys: slice
    """The KV heads that those query heads attend to. Consecutive groups may share them."""


def head_groups(heads: int, kv_heads: int) -> list[HeadGroup]:
    count = max(n for n in range(1, MOST_GROUPS + 1) if divides(heads, kv_heads, n))
    width = heads // count
    kv_width = max(kv_heads // count, 1)
    groups = []
    for index in range(count):
        kv_start = index * kv_heads // count
        groups.append(HeadGroup(slice(index * width, (index + 1) * width), slice(kv_start, kv_start + kv_width)))
    return groups


def divides(heads: int, kv_heads: int, size: int) -> bool:
    """Return whether the heads can be shared out evenly. Too few KV heads are copied."""
    return heads % size == 0 and (kv_heads % size == 0 or size % kv_heads == 0)


def saved_shape(x: Tensor, size: int) -> tuple[int, ...]:
    """Return the shape of q, k, v or the output after the all-to-all."""
    return len(x), x.shape[1] * size, max(x.shape[2] // size, 1), x.shape[3]


class AllToAll:
    """An exchange that starts when it is made. Each tensor has one part for each rank, along dimension 0."""

    def __init__(self, group: Group, tensors: Sequence[Tensor], tag: str) -> None:
        tensors = [x.contiguous() for x in tensors]
        self._received = [torch.empty_like(x) for x in tensors]
        peers = [peer for peer in range(group.size) if peer != group.rank]
        sends = [(x[peer], peer) for x in tensors for peer in peers]
        receives = [(x[peer], peer) for x in self._received for peer in peers]
        self._handle = group.send_recv(sends, receives, tag)
        for x, received in zip(tensors, self._received, strict=True):
            received[group.rank].copy_(x[group.rank])

    def wait(self) -> list[Tensor]:
        self._handle.wait()
        received = self._received
        self._received = []
        return received


def _by_rank(x: Tensor, size: int) -> Tensor:
    """View a tensor as [rank, batch, token, that rank's heads, width]. With too few heads, neighbours get copies."""
    if x.shape[2] < size:
        x = x.repeat_interleave(size // x.shape[2], dim=2)
    return x.unflatten(2, (size, -1)).movedim(2, 0)


def _own_sinks(sinks: Tensor | None, group: Group, heads: HeadGroup) -> Tensor | None:
    return None if sinks is None else sinks.view(group.size, -1)[group.rank, heads.queries]


def forward(
    group: Group,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    documents: Documents,
    scores: ScoreOptions,
    seeds: Tensor,
) -> tuple[Tensor, ...]:
    """Return the output and the log-sum-exp, and then q, k, v and the output for all tokens of this rank's heads.

    Each group's dropout seed is written to `seeds`.
    """
    size = group.size
    out = q.new_empty(*q.shape[:-1], v.shape[-1])
    full_q, full_k, full_v, full_out = (x.new_empty(saved_shape(x, size)) for x in (q, k, v, out))
    lse = q.new_empty(full_q.shape[:-1], dtype=torch.promote_types(q.dtype, torch.float32))
    groups = head_groups(full_q.shape[2], full_k.shape[2])

    # 1. Start all groups' all-to-alls. KV heads that several groups share are sent once.
    q_by_rank, k_by_rank, v_by_rank = (_by_rank(x, size) for x in (q, k, v))
    inputs = []
    for index, heads in enumerate(groups):
        sent = [q_by_rank[:, :, :, heads.queries]]
        if index == 0 or heads.keys != groups[index - 1].keys:
            sent += [k_by_rank[:, :, :, heads.keys], v_by_rank[:, :, :, heads.keys]]
        inputs.append(AllToAll(group, sent, "attention's inputs"))

    # 2. As each group arrives, attend, and start to send its output back.
    outputs = []
    for heads, transfer, seed in zip(groups, inputs, seeds, strict=False):
        qkv = full_q[:, :, heads.queries], full_k[:, :, heads.keys], full_v[:, :, heads.keys]
        for target, shards in zip(qkv, transfer.wait(), strict=False):
            target.copy_(join(shards))
        result, result_lse, used_seed = attention.forward(*qkv, _own_sinks(sinks, group, heads), documents, scores)
        outputs.append(AllToAll(group, [split(result, size)], "attention's output"))
        full_out[:, :, heads.queries].copy_(result)
        lse[:, :, heads.queries].copy_(result_lse)
        seed.copy_(used_seed)

    # 3. Collect the outputs for this rank's tokens.
    for heads, transfer in zip(groups, outputs, strict=True):
        _by_rank(out, size)[:, :, :, heads.queries].copy_(transfer.wait()[0])
    return out, lse, full_q, full_k, full_v, full_out


def backward(
    group: Group,
    dout: Tensor,
    saved: Sequence[Tensor],
    sinks: Tensor | None,
    documents: Documents,
    scores: ScoreOptions,
    kv_heads: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the gradients of q, k, v and the sinks. The `saved` tensors hold all tokens of this rank's heads."""
    size = group.size
    q, k, v, out, lse, seeds = saved
    groups = head_groups(q.shape[2], k.shape[2])
    dsinks = lse.new_zeros(0 if sinks is None else len(sinks))

    # 1. Start all groups' all-to-alls of the output's gradient.
    dout_by_rank = _by_rank(dout, size)
    tag = "attention's output gradient"
    incoming = [AllToAll(group, [dout_by_rank[:, :, :, heads.queries]], tag) for heads in groups]

    # 2. Run each group's backward, and start to send its gradients back. Those of shared KV heads are summed first.
    outgoing = []
    kv_sums: list[Tensor] = []
    for index, (heads, transfer) in enumerate(zip(groups, incoming, strict=True)):
        inputs = q[:, :, heads.queries], k[:, :, heads.keys], v[:, :, heads.keys], _own_sinks(sinks, group, heads)
        results = out[:, :, heads.queries], lse[:, :, heads.queries], seeds[index]
        dq, dk, dv, group_dsinks = attention.backward(join(transfer.wait()[0]), *inputs, *results, documents, scores)
        if kv_sums:
            kv_sums = [total.to(lse.dtype).add_(more) for total, more in zip(kv_sums, (dk, dv), strict=True)]
        else:
            kv_sums = [dk, dv]
        finished = [dq]
        if index + 1 == len(groups) or groups[index + 1].keys != heads.keys:
            finished += kv_sums
            kv_sums = []
        outgoing.append(AllToAll(group, [split(x.to(q.dtype), size) for x in finished], "attention's input gradients"))
        if sinks is not None:
            dsinks.view(size, -1)[group.rank, heads.queries].copy_(group_dsinks)

    # 3. Collect the gradients for this rank's tokens. A KV head that was copied to several ranks gets their sum.
    dq, dk, dv = (x.new_empty(*dout.shape[:2], x.shape[2] * size, x.shape[3]) for x in (q, k, v))
    for heads, transfer in zip(groups, outgoing, strict=True):
        targets = (dq, heads.queries), (dk, heads.keys), (dv, heads.keys)
        for (gradient, selected), received in zip(targets, transfer.wait(), strict=False):
            _by_rank(gradient, size)[:, :, :, selected].copy_(received)
    if kv_heads < size:
        dk, dv = (x.unflatten(2, (kv_heads, -1)).sum(3, dtype=x.dtype) for x in (dk, dv))
    return dq, dk, dv, dsinks
