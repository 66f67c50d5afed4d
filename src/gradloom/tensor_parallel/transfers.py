"""Moving a matrix of tokens by features between the forms in which the ranks of a group can hold it.

Each may hold it whole, a run of its rows (padded to one length), or one term of a sum.
"""

from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gradloom.core import compiler_compat
from gradloom.core.handles import from_handle
from gradloom.tensor_parallel.cuts import ceil_div
from gradloom.tensor_parallel.functions import Site, all_gather, own_part

Move = Literal["keep", "all_reduce", "all_gather", "reduce_scatter", "slice", "unslice", "mask"]
"""The last three need no other rank: from whole to a run, from a run to a term, and from whole to a term."""


class Moves(NamedTuple):
    """What is done to an activation, and to its gradient."""

    forward: Move
    backward: Move


@compiler_compat.ordered_op("tp_all_reduce")
def _all_reduce(handle: Tensor, term: Tensor) -> Tensor:
    schedule, out = from_handle(handle).schedule, term.clone(memory_format=torch.contiguous_format)
    schedule.link.group.all_reduce(out, schedule.name).wait()
    return out


@torch.library.register_fake(_all_reduce)
def _(handle: Tensor, term: Tensor) -> Tensor:
    return term.new_empty(term.shape)


@compiler_compat.ordered_op("tp_reduce_scatter")
def _reduce_scatter(handle: Tensor, term: Tensor, size: int) -> Tensor:
    schedule, out = from_handle(handle).schedule, term.new_empty(ceil_div(len(term), size), term.shape[1])
    # A copy also without padding: the collective may spoil its input.
    terms = F.pad(term, (0, 0, 0, size * len(out) - len(term))).contiguous()
    schedule.link.group.reduce_scatter(out, terms.view(size, *out.shape), schedule.name).wait()
    return out


@torch.library.register_fake(_reduce_scatter)
def _(handle: Tensor, term: Tensor, size: int) -> Tensor:
    return term.new_empty(ceil_div(term.shape[0], size), term.shape[1])


def _same(x: Tensor) -> Tensor:
    # A compiled graph whose output is a view of its input loses the custom backward between the two.
    return x.clone() if torch.compiler.is_compiling() else x.view_as(x)


def _move(move: Move, x: Tensor, handle: Tensor, tokens: int, rank: int, size: int) -> Tensor:
    rows = ceil_div(tokens, size)
    if move == "keep":
        return _same(x)
    if move == "all_reduce":
        return _all_reduce(handle, x).detach()
    if move == "reduce_scatter":
        return _reduce_scatter(handle, x, size).detach()
    if move == "all_gather":
        return all_gather(handle, x, 0, tokens).detach()
    mine = x if move == "unslice" else own_part(x, 0, rows, rank)
    return mine if move == "slice" else F.pad(mine, (0, 0, rank * rows, (size - 1 - rank) * rows))[:tokens].detach()


class Transfer(torch.autograd.Function):
    """`tokens` is the number of rows of the whole matrix."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, site: Site, forward: Move, backward: Move, tokens: int) -> Tensor:
        ctx.handle, ctx.move, ctx.tokens, ctx.rank, ctx.size = site.handle, backward, tokens, site.rank, site.size
        return _move(forward, x, site.handle, tokens, site.rank, site.size)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return _move(ctx.move, dy, ctx.handle, ctx.tokens, ctx.rank, ctx.size), None, None, None, None


class Tie(torch.autograd.Function):
    """Makes a result depend on inputs that it may not have read, so that a rank without tokens runs the same
    collectives in backward as the others."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, first: Tensor, second: Tensor, third: Tensor | None) -> Tensor:
        # Reading this starts the block's recomputation, and so its collectives, at the same point on all ranks.
        ctx.save_for_backward(result.new_empty(0))
        return _same(result)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors
        return dy, None, None, None
