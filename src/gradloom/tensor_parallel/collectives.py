"""`redistribute`, which moves an activation from one placement to another, and its gradient back.

Whatever communicates is an opaque, ordered custom op, so a compiled block has no graph break and all ranks keep one
order. An op finds its `Site` through a CPU tensor, an input of the graph, so one graph serves all blocks. For the same
reason, names are read only in eager mode.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gradloom.comm.group import Group
from gradloom.core import compiler_compat
from gradloom.core.errors import GradloomError
from gradloom.core.handles import from_handle, new_handle
from gradloom.core.spec import ceil_div
from gradloom.tensor_parallel.dropout import RngTracker
from gradloom.tensor_parallel.placements import Placement, Shard

MARK = "gradloom.tp"


class SharedState:
    """What all the layers of one model share while it runs."""

    def __init__(self, group: Group, rng: RngTracker, gathers_weights: bool = False) -> None:
        self.group = group
        self.rng = rng
        self.gathers_weights = gathers_weights
        """Whether the engine gathers each weight only for its layer's call."""
        self.tokens: tuple[int, ...] | None = None
        """The unsharded leading shape of the running block's input, while that is sharded by tokens."""


class NodePlacements(NamedTuple):
    """What the graph check knows of one of our autograd nodes. Its arguments after the first are weights."""

    owner: SharedState
    name: str
    input: Placement | None
    outputs: Sequence[Placement | None]


class Site:
    """A place in the model at which the ranks communicate."""

    def __init__(self, name: str, state: SharedState) -> None:
        self.name = name or "the model"
        self.state = state
        self.rank = state.group.rank
        self.size = state.group.size
        self.handle = new_handle(self)

    def mark(self, result: Tensor, input: Placement | None, *outputs: Placement | None) -> None:
        """Tell the graph check the placements around the node that made `result`. None is not checked."""
        if not torch.compiler.is_compiling() and result.grad_fn is not None:
            result.grad_fn.metadata[MARK] = NodePlacements(self.state, self.name, input, outputs)  # type: ignore[index]

    def block_tokens(self) -> tuple[int, ...]:
        if self.state.tokens is None:
            raise GradloomError(
                f"{self.name} ran outside its block's call, where sequence_parallel can't tell how its input is "
                "sharded. Call the whole model, and checkpoint whole blocks (recompute=True), not parts of them."
            )
        return self.state.tokens

    def is_token_shard(self, x: Any, tokens: Sequence[int]) -> bool:
        """Whether `x` has the shape of one rank's share of an activation with the leading shape `tokens`."""
        length = ceil_div(math.prod(tokens), self.size)
        return isinstance(x, Tensor) and x.dim() == 3 and x.shape[0] == 1 and x.shape[1] == length


COLLECTIVES = {
    ("partial", "replicate"): "all_reduce",
    ("partial", "shard"): "reduce_scatter",
    ("shard", "replicate"): "all_gather",
    # These need no other rank. "pad" puts zeros in place of the other ranks' tokens, and "mask" slices and then pads.
    ("replicate", "shard"): "slice",
    ("masked", "shard"): "slice",
    ("shard", "partial"): "pad",
    ("shard", "masked"): "pad",
    ("replicate", "partial"): "mask",
    ("replicate", "masked"): "mask",
}


def collective(src: Placement, dst: Placement) -> str:
    return "identity" if src.kind == dst.kind else COLLECTIVES[src.kind, dst.kind]


def redistribute(
    x: Tensor,
    src: Placement,
    dst: Placement,
    site: Site,
    *,
    tokens: Sequence[int] = (),
    width: int = 0,
    check_input: bool = True,
) -> Tensor:
    """Return `x` with the placement `dst`. Backward moves the gradient from `dst.grad` to `src.grad`.

    If `x` is sharded by tokens, `tokens` is its unsharded leading shape. If either side is sharded by features, `width`
    is the result's number of them. Without `check_input`, the graph check skips the code that computed `x`.
    """
    from_shard = isinstance(src, Shard)
    if width:
        shape = None
        dim = x.dim() - 1
        total, length = (width, x.shape[-1]) if from_shard else (x.shape[-1], width)
    else:
        shape = (*(tokens if from_shard else x.shape[:-1]), x.shape[-1])
        dim = 1
        total = math.prod(shape[:-1])
        length = ceil_div(total, site.size)
        x = x if from_shard else x.reshape(1, total, x.shape[-1])
    out = _Redistribute.apply(x, site, collective(src, dst), collective(dst.grad, src.grad), dim, total, length)
    site.mark(out, src if check_input else None, dst)
    return out if shape is None or isinstance(dst, Shard) else out.view(shape)


class _Redistribute(torch.autograd.Function):
    """Along `dim`, the full tensor has `total` indices and a shard has `length`."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, site: Site, forward: str, backward: str, dim: int, total: int, length: int
    ) -> Tensor:
        ctx.collective = backward
        ctx.handle = site.handle
        ctx.rank = site.rank
        ctx.sizes = dim, total, length
        return _run(forward, x, site.handle, site.rank, dim, total, length)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        dx = _run(ctx.collective, dy, ctx.handle, ctx.rank, *ctx.sizes)
        return dx, None, None, None, None, None, None


def _run(name: str, x: Tensor, handle: Tensor, rank: int, dim: int, total: int, length: int) -> Tensor:
    if name == "identity":
        return identity(x)
    if name in ("all_reduce", "reduce_scatter", "all_gather"):
        # Detached, because autograd forbids in-place changes to a view that a custom function returns.
        return _communicate(handle, x, name, dim, length if name == "reduce_scatter" else total).detach()
    shard = x if name == "pad" else own_slice(x, dim, length, rank)
    if name == "slice":
        return shard
    after = total - (rank + 1) * length
    return F.pad(shard, (0, 0, rank * length, max(after, 0)))[:, :total].detach()


@compiler_compat.ordered_op("tp_collective")
def _communicate(handle: Tensor, x: Tensor, name: str, dim: int, size: int) -> Tensor:
    """The result has `size` indices along `dim`."""
    site = from_handle(handle)
    group = site.state.group
    if name == "all_gather":
        shards = x.new_empty(group.size, *x.shape)
        group.all_gather(shards, x.contiguous(), site.name).wait()
        return shards.movedim(0, dim).flatten(dim, dim + 1).narrow(dim, 0, size).contiguous()
    if name == "all_reduce":
        out = x.clone(memory_format=torch.contiguous_format)
        group.all_reduce(out, site.name).wait()
        return out
    out = x.new_empty(1, size, x.shape[-1])
    # This copies also where there is no padding, since the collective may overwrite its input.
    padded = F.pad(x, (0, 0, 0, group.size * size - x.shape[1])).contiguous()
    group.reduce_scatter(out, padded.view(group.size, *out.shape), site.name).wait()
    return out


@torch.library.register_fake(_communicate)
def _(handle: Tensor, x: Tensor, name: str, dim: int, size: int) -> Tensor:
    return x.new_empty(*x.shape[:dim], size, *x.shape[dim + 1 :])


def identity(x: Tensor) -> Tensor:
    # A compiled graph whose output is a view of its input loses the custom backward between the two.
    return x.clone() if torch.compiler.is_compiling() else x.view_as(x)


def own_slice(full: Tensor, dim: int, length: int, rank: int) -> Tensor:
    """Copy this rank's `length` indices along `dim`, padded with zeros."""
    shard = full[(slice(None),) * dim + (slice(rank * length, (rank + 1) * length),)]
    shard = F.pad(shard, (0, 0) * (full.dim() - 1 - dim) + (0, length - shard.shape[dim]))
    # This also resets the strides of dimensions of size one, for which the first block would be compiled apart.
    return shard.reshape(-1).view(shard.shape).detach()
