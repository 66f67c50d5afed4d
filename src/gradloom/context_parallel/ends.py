"""Where sequences are sharded, and where they are gathered again.

Each rank runs backward from its own copy of the loss. So where tokens are sharded, a token's gradient is that of the
sum of all copies, and elsewhere it is that of one copy. The engine's mean over the ranks makes both right.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gradloom.attention.function import refuse_double_backward
from gradloom.comm.group import Group
from gradloom.context_parallel import chunks

Scope = Callable[[], AbstractContextManager[object]]


class Share:
    """This rank's shard of one call's sequences. Until `begin` it is all of them, and each method is the identity."""

    def __init__(self) -> None:
        self.group: Group | None = None
        self.rows = self.length = 0
        self.random: Scope = nullcontext
        """A context for whatever draws dropout's masks for these tokens."""

    def begin(self, group: Group, rows: int, length: int, random: Scope) -> None:
        self.group = group
        self.rows = rows
        self.length = length
        self.random = random

    def own(self, full: Tensor, fill: float = 0) -> Tensor:
        return full if self.group is None else _ShardSequence.apply(full, self.group, fill)

    def gather(self, part: Tensor) -> Tensor:
        return part if self.group is None else all_gather(part, self.group, self.length)

    def sum(self, part: Tensor) -> Tensor:
        return part if self.group is None else _AllReduce.apply(part, self.group)


def all_gather(part: Tensor, group: Group, length: int) -> Tensor:
    """Return the first `length` tokens of the full sequences. Backward reduce-scatters their gradient."""
    return _AllGather.apply(part, group, length)


def _gather(part: Tensor, group: Group, length: int) -> Tensor:
    shards = part.new_empty(group.size, *part.shape)
    group.all_gather(shards, part.contiguous(), "the sequences' shards").wait()
    return chunks.join(shards)[:, :length].contiguous().detach()


def _sum(part: Tensor, group: Group) -> Tensor:
    total = part.clone(memory_format=torch.contiguous_format)
    group.all_reduce(total, "the sum over the sequences' shards").wait()
    return total


class _ShardSequence(torch.autograd.Function):
    """Take this rank's shard in forward. All-gather in backward, and divide by the number of the loss's copies."""

    @staticmethod
    def forward(ctx: Any, full: Tensor, group: Group, fill: float) -> Tensor:
        ctx.group = group
        ctx.length = full.shape[1]
        return chunks.own(full, group.size, group.rank, fill)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        refuse_double_backward()
        return _gather(grad, ctx.group, ctx.length) / ctx.group.size, None, None


class _AllGather(torch.autograd.Function):
    """All-gather in forward, and reduce-scatter in backward."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, group: Group, length: int) -> Tensor:
        ctx.group = group
        ctx.padding = part.shape[1] * group.size - length
        return _gather(part, group, length)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        refuse_double_backward()
        shards = chunks.split(F.pad(grad, (0, 0) * (grad.ndim - 2) + (0, ctx.padding)), ctx.group.size)
        total = torch.empty_like(shards[0])
        ctx.group.reduce_scatter(total, shards, "the gradient of the sequences' shards").wait()
        return total, None, None


class _AllReduce(torch.autograd.Function):
    """All-reduce in forward and in backward."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return _sum(part, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _sum(grad, ctx.group), None
