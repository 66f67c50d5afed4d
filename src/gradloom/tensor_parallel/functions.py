"""The autograd functions of tensor parallelism.

Whatever communicates is an opaque, ordered custom op, so a compiled block has no graph break and all ranks keep one
order. An op finds its layer through a CPU tensor, an input of the graph, so one graph serves all blocks.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gradloom.core import compiler_compat
from gradloom.core.errors import GradloomError
from gradloom.core.handles import from_handle, new_handle
from gradloom.grads.embedding import embedding_gradient
from gradloom.grads.ledger import CLOSED, Sink, gradient_sink
from gradloom.grads.linear import (
    Gemm,
    fused_of,
    gemm_of,
    in_place_of_gradient,
    joint_gemm,
    rows,
    side_by_side,
    weight_gradients,
)
from gradloom.tensor_parallel.cuts import ceil_div
from gradloom.tensor_parallel.graph_check import takes_cut_weights
from gradloom.tensor_parallel.regather import allow_regather
from gradloom.tensor_parallel.schedules import Matrix, OverlapSchedule

MAX_SIBLINGS = 3


class Site:
    """A place in the model at which ranks communicate, and the linear layers that compute there."""

    def __init__(self, schedule: OverlapSchedule, modules: Sequence[Any] = (), transposed: bool = False) -> None:
        self.schedule, self.modules, self.transposed = schedule, list(modules), transposed
        self.rank, self.size = schedule.link.group.rank, schedule.link.group.size
        self.handle = new_handle(self)
        self._joint: Gemm | None = None

    def sinks(self, weights: Sequence[Tensor] = ()) -> list[Sink]:
        """Those of `weights`, or else of the layers' own."""
        pairs = zip(self.modules, weights or [module.weight for module in self.modules], strict=True)
        return [CLOSED if fused_of(module) is None else gradient_sink(weight) for module, weight in pairs]

    def weights(self) -> list[Tensor]:
        return [gemm_of(module).weight_of(module) for module in self.modules]

    def gemm(self, taken: slice) -> Gemm:
        """That of one of the layers, or of all."""
        if len(modules := self.modules[taken]) == 1:
            return gemm_of(modules[0])
        if self._joint is None:
            self._joint = joint_gemm(modules)
        return self._joint

    def matrix(self, weights: Sequence[Tensor], like: Tensor, taken: slice = slice(0, 1)) -> Matrix:
        gemm = self.gemm(taken)
        return Matrix(gemm, gemm.matrix(weights[taken], self.transposed, like.dtype))

    def wgrads(
        self,
        sinks: Sequence[Sink],
        weights: Sequence[Tensor],
        dy: Tensor,
        x: Tensor,
        compiled: bool,
        own: Tensor | None,
        taken: slice = slice(0, 1),
    ) -> Sequence[Tensor | None]:
        """`own` is the one of `dy` and `x` that was gathered here, if any."""
        (gemm, a, b), heights = self.gemm(taken).for_wgrad(dy, x, self.transposed), [len(w) for w in weights[taken]]
        return weight_gradients(gemm, sinks[taken], heights, a, b, compiled and sinks[taken][0] is not CLOSED, own)

    def gathered(self, sinks: Sequence[Sink], whole: Tensor) -> Tensor:
        allow_regather(
            next((sink for sink in sinks if sink.running), CLOSED), whole, self.schedule.link.group, self.schedule.name
        )
        return whole


def _site(handle: Tensor) -> Site:
    return from_handle(handle)


def _unfold(matrix: Tensor, shape: Sequence[int]) -> Tensor:
    return matrix.view(*shape, matrix.shape[-1])


def _padded(tensors: Sequence[Tensor | None], like: Tensor, length: int) -> Any:
    """Ops return a fixed number of tensors. Empty ones stand for those that are absent."""
    return tuple(like.new_empty(0) if t is None else t for t in [*tensors, *[None] * (length - len(tensors))])


def _remember(ctx: Any, site: Site, weights: Sequence[Tensor]) -> None:
    ctx.traced, ctx.fused = torch.compiler.is_compiling(), [fused_of(module) is not None for module in site.modules]
    if not ctx.traced:
        ctx.site, ctx.sinks, ctx.taps = site, site.sinks(weights), []


def _gemms(count: int, merged: bool) -> list[slice]:
    """Which of the weights each GEMM takes."""
    return [slice(0, count)] if merged else [slice(index, index + 1) for index in range(count)]


@compiler_compat.ordered_op("tp_column")
def _column(
    handle: Tensor, x: Tensor, weights: list[Tensor], shape: list[int], transposed: bool, split: bool, merged: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    site, flat = _site(handle), rows(x)
    matrices = [site.matrix(weights, x, taken) for taken in _gemms(len(weights), merged)]
    if split:
        whole, outs = site.schedule.gather_matmul(flat, matrices, math.prod(shape))
    else:
        whole, outs = None, [m.forward(flat, x.new_empty(len(flat), m.shape[0])) for m in matrices]
    return _padded([None if t is None else _unfold(t, shape) for t in (whole, *outs)], x, 1 + MAX_SIBLINGS)


@torch.library.register_fake(_column)
def _(
    handle: Tensor, x: Tensor, weights: list[Tensor], shape: list[int], transposed: bool, split: bool, merged: bool
) -> Any:
    widths = [weight.shape[int(transposed)] for weight in weights]
    outs = [x.new_empty(*shape, sum(widths[taken])) for taken in _gemms(len(weights), merged)]
    return _padded([x.new_empty(*shape, x.shape[-1]) if split else None, *outs], x, 1 + MAX_SIBLINGS)


def _column_gradients(
    site: Site,
    sinks: Sequence[Sink] | None,
    x: Tensor,
    weights: Sequence[Tensor],
    dys: Sequence[Tensor | None],
    needs: Sequence[bool],
    split: bool,
) -> list[Tensor | None]:
    """Those of the input and the weights, as far as `needs` asks. `dys` has one for each GEMM. Compiled code gives no
    `sinks`."""
    gemms = _gemms(len(weights), len(dys) < len(weights))
    used = [(taken, rows(dy)) for taken, dy in zip(gemms, dys, strict=True) if dy is not None]
    trained = [(taken, dy) for taken, dy in used if needs[1 + taken.start]]
    dws: list[Tensor | None] = [None] * len(weights)
    if not used:
        return [None, *dws]

    def wgrads(whole: Tensor) -> None:
        found = sinks or site.sinks()
        own = site.gathered(found, whole) if split else None
        for taken, dy in trained:
            dws[taken] = site.wgrads(found, weights, dy, whole, sinks is None, own, taken)

    factors = [(dy, site.matrix(weights, dy, taken)) for taken, dy in used if needs[0]]
    dx = site.schedule.column_backward(rows(x) if trained else None, factors, wgrads, len(used[0][1]), split)
    return [None if dx is None else dx.view(x.shape), *dws]


@compiler_compat.ordered_op("tp_column_backward")
def _column_backward(
    handle: Tensor,
    x: Tensor,
    weights: list[Tensor],
    dys: list[Tensor],
    needs: list[bool],
    kept: list[bool],
    split: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`kept` says which of the gradients come back, and don't go to a sink."""
    return _padded(_column_gradients(_site(handle), None, x, weights, dys, needs, split), x, 1 + MAX_SIBLINGS)


@torch.library.register_fake(_column_backward)
def _(
    handle: Tensor,
    x: Tensor,
    weights: list[Tensor],
    dys: list[Tensor],
    needs: list[bool],
    kept: list[bool],
    split: bool,
) -> Any:
    found = [x.new_empty(like.shape) if wanted else None for like, wanted in zip((x, *weights), kept, strict=True)]
    return _padded(found, x, 1 + MAX_SIBLINGS)


def _needs(ctx: Any) -> tuple[list[bool], list[bool]]:
    """For the input and each weight: whether it needs a gradient, and whether compiled code returns that."""
    needs = [ctx.needs_input_grad[index] for index in range(1 + len(ctx.fused))]
    return needs, [needed and not fused for needed, fused in zip(needs, [False, *ctx.fused], strict=True)]


def _returned(found: Sequence[Tensor], kept: list[bool], weights: Sequence[Tensor]) -> list[Tensor | None]:
    instead = [None, *map(in_place_of_gradient, weights)]
    return [found[index] if wanted else instead[index] for index, wanted in enumerate(kept)]


@takes_cut_weights
class Column(torch.autograd.Function):
    """Up to three column layers on one input, which is split if `tokens` gives its whole leading shape. If `merged`,
    they are one GEMM.

    Returns each layer's output, and after them the whole input if it was split. Only the split one is saved.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        w0: Tensor,
        w1: Tensor | None,
        w2: Tensor | None,
        site: Site,
        tokens: Sequence[int] | None,
        merged: bool,
    ) -> tuple[Tensor, ...]:
        weights = [weight for weight in (w0, w1, w2) if weight is not None]
        ctx.save_for_backward(site.handle, x, *weights)
        ctx.split, ctx.rank, ctx.merged = tokens is not None, site.rank, merged
        _remember(ctx, site, weights)
        if not ctx.traced:
            ctx.set_materialize_grads(False)
        shape = list(x.shape[:-1] if tokens is None else tokens)
        whole, *outs = _column(site.handle, x, weights, shape, site.transposed, ctx.split, merged)
        outs = list(outs[0].split([len(weight) for weight in weights], dim=-1)) if merged else outs[: len(weights)]
        # Detached, because autograd forbids in-place changes to a view that a custom function returns.
        return tuple(out.detach() for out in outs + ([whole] if ctx.split else []))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        handle, x, *weights = ctx.saved_tensors
        dys, (needs, kept) = list(grads[: len(weights)]), _needs(ctx)
        if ctx.merged and all(dy is not None for dy in dys):
            dys = [side_by_side(dys)]
        if ctx.traced:
            found = _column_backward(handle, x, weights, dys, needs, kept, ctx.split)
            dx, *dws = _returned(found, kept, weights)
        else:
            _refuse_double_backward(ctx.site)
            dx, *dws = _column_gradients(ctx.site, ctx.sinks, x, weights, dys, needs, ctx.split)
            for index, callback in ctx.taps:
                if grads[index] is not None:
                    callback(ctx.site.matrix(weights, x, slice(index, index + 1)).dgrad(grads[index]))
        if ctx.split and needs[0] and grads[-1] is not None:
            mine = own_part(grads[-1].flatten(0, -2), 0, x.shape[-2], ctx.rank).view(x.shape)
            dx = mine if dx is None else dx + mine
        return dx, *dws, *[None] * (MAX_SIBLINGS - len(weights)), None, None, None


def _refuse_double_backward(site: Site) -> None:
    if torch.is_grad_enabled():
        raise GradloomError(
            f"A backward pass with create_graph=True reached {site.schedule.name}. Tensor-parallel layers have no "
            "second derivative: use tp=1."
        )


@compiler_compat.ordered_op("tp_row")
def _row(handle: Tensor, x: Tensor, weight: Tensor, transposed: bool, chunks: int) -> Tensor:
    schedule, matrix = _site(handle).schedule, _site(handle).matrix([weight], x)
    if chunks > 1:
        return schedule.matmul_scatter(rows(x), matrix)[None]
    return _unfold(schedule.matmul_reduce(rows(x), matrix), x.shape[:-1])


@torch.library.register_fake(_row)
def _(handle: Tensor, x: Tensor, weight: Tensor, transposed: bool, chunks: int) -> Tensor:
    shape = (1, ceil_div(math.prod(x.shape[:-1]), chunks)) if chunks > 1 else x.shape[:-1]
    return x.new_empty(*shape, weight.shape[int(transposed)])


def _row_gradients(
    site: Site, sinks: Sequence[Sink] | None, x: Tensor, weight: Tensor, dy: Tensor, needs: Sequence[bool], split: bool
) -> list[Tensor | None]:
    dy, matrices = rows(dy), [site.matrix([weight], dy)] if needs[0] else []
    if split:
        dy, dxs = site.schedule.gather_matmul(dy, matrices, math.prod(x.shape[:-1]), backward=True)
    else:
        dxs = [m.dgrad(dy, dy.new_empty(len(dy), m.shape[1])) for m in matrices]
    dw = None
    if needs[1]:
        found = sinks or site.sinks()
        (dw,) = site.wgrads(found, [weight], dy, x, sinks is None, site.gathered(found, dy) if split else None)
    return [dxs[0].view(x.shape) if dxs else None, dw]


@compiler_compat.ordered_op("tp_row_backward")
def _row_backward(
    handle: Tensor, x: Tensor, weight: Tensor, dy: Tensor, needs: list[bool], kept: list[bool], split: bool
) -> tuple[Tensor, Tensor]:
    return _padded(_row_gradients(_site(handle), None, x, weight, dy, needs, split), x, 2)


@torch.library.register_fake(_row_backward)
def _(handle: Tensor, x: Tensor, weight: Tensor, dy: Tensor, needs: list[bool], kept: list[bool], split: bool) -> Any:
    return x.new_empty(x.shape if kept[0] else 0), x.new_empty(weight.shape if kept[1] else 0)


@takes_cut_weights
class Row(torch.autograd.Function):
    """A row layer. Its output is summed over ranks, and with `split` each keeps only its chunk of the tokens."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, site: Site, split: bool) -> Tensor:
        ctx.save_for_backward(site.handle, x, weight)
        ctx.split = split
        _remember(ctx, site, [weight])
        return _row(site.handle, x, weight, site.transposed, site.size if split else 1).detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (handle, x, weight), (needs, kept) = ctx.saved_tensors, _needs(ctx)
        if ctx.traced:
            return *_returned(_row_backward(handle, x, weight, dy, needs, kept, ctx.split), kept, [weight]), None, None
        _refuse_double_backward(ctx.site)
        return *_row_gradients(ctx.site, ctx.sinks, x, weight, dy, needs, ctx.split), None, None


@compiler_compat.ordered_op("tp_gather")
def all_gather(handle: Tensor, part: Tensor, dim: int, total: int) -> Tensor:
    schedule = _site(handle).schedule
    parts = part.new_empty(schedule.link.group.size, *part.shape)
    schedule.link.group.all_gather(parts, part.contiguous(), schedule.name).wait()
    return parts.movedim(0, dim).flatten(dim, dim + 1).narrow(dim, 0, total).contiguous()


@torch.library.register_fake(all_gather)
def _(handle: Tensor, part: Tensor, dim: int, total: int) -> Tensor:
    return part.new_empty(*part.shape[:dim], total, *part.shape[dim + 1 :])


def own_part(whole: Tensor, dim: int, size: int, rank: int) -> Tensor:
    """A copy of this rank's `size` indices, padded with zeros."""
    mine = whole[(slice(None),) * dim + (slice(rank * size, (rank + 1) * size),)]
    mine = F.pad(mine, (0, 0) * (whole.dim() - 1 - dim) + (0, size - mine.shape[dim]))
    # Also resets the strides of dimensions of size one, for which the first block would be compiled apart.
    return mine.reshape(-1).view(mine.shape).detach()


class Gather(torch.autograd.Function):
    """The ranks' parts along `dim`, without padding. The whole tensor's gradient must be the same on all of them."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, site: Site, dim: int, total: int) -> Tensor:
        ctx.dim, ctx.size, ctx.rank = dim, part.shape[dim], site.rank
        return all_gather(site.handle, part, dim, total).detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return own_part(dy, ctx.dim, ctx.size, ctx.rank), None, None, None


class Split(torch.autograd.Function):
    """The inverse of `Gather`."""

    @staticmethod
    def forward(ctx: Any, whole: Tensor, site: Site, dim: int, size: int) -> Tensor:
        ctx.handle, ctx.dim, ctx.total = site.handle, dim, whole.shape[dim]
        return own_part(whole, dim, size, site.rank)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return all_gather(ctx.handle, dy, ctx.dim, ctx.total), None, None, None


@takes_cut_weights
class Lookup(torch.autograd.Function):
    """Rows of a cut embedding. Those that are not `mine` are zero here, and then summed over ranks."""

    @staticmethod
    def forward(ctx: Any, index: Tensor, weight: Tensor, site: Site, mine: Tensor | None, trains: Tensor) -> Tensor:
        ctx.save_for_backward(index, trains)
        ctx.site, ctx.sink, ctx.shape = site, gradient_sink(weight), weight.shape
        out = F.embedding(index, weight).detach()
        if mine is not None:
            site.schedule.link.group.all_reduce(out.masked_fill_(~mine[..., None], 0), site.schedule.name).wait()
        return out

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_double_backward(ctx.site)
        index, trains = ctx.saved_tensors
        dy = rows(dy.masked_fill(~trains[..., None], 0))
        return None, embedding_gradient(ctx.sink, ctx.shape, index.reshape(-1), dy), None, None, None


saved_ops = (torch.ops.gradloom.tp_column.default, torch.ops.gradloom.tp_row.default)
"""The GEMMs with their transfers, whose results selective recompute keeps."""
