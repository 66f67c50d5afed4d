"""The autograd functions of column and row layers: a GEMM and its redistribution, fused so that they can overlap.

A column layer redistributes its input to replicated with a partial gradient, and then multiplies. A row layer
multiplies, and then redistributes its partial output. Both send their weight gradients to the engine's sinks.

`reduction` always names the collective that sums the partial side: a row layer's output, or a column layer's input
gradient. It is "reduce_scatter" under sequence parallelism, where the other direction is an all-gather. It is
"all_reduce" without that, and "identity" where an enclosing region does the sum.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gradloom.comm.group import Group
from gradloom.core import compiler_compat, torch_compat
from gradloom.core.errors import GradloomError
from gradloom.core.handles import from_handle
from gradloom.core.spec import ceil_div
from gradloom.grads import linear
from gradloom.grads.ledger import CLOSED, Sink, gradient_sink
from gradloom.grads.linear import Gemm, fused_of, gemm_of, rows
from gradloom.model.layers import is_conv1d
from gradloom.tensor_parallel.collectives import SharedState, Site, collective, own_slice
from gradloom.tensor_parallel.graph_check import takes_sharded_weights
from gradloom.tensor_parallel.overlap import Matrix, OverlapSchedule
from gradloom.tensor_parallel.placements import PARTIAL, Placement

MAX_SIBLINGS = 3
_FIRST = slice(0, 1)


class LinearSite(Site):
    """One row layer, or up to MAX_SIBLINGS column layers on one input. `layers` selects the layers of one GEMM."""

    def __init__(self, schedule: OverlapSchedule, state: SharedState, modules: Sequence[Any]) -> None:
        super().__init__(schedule.name, state)
        self.schedule = schedule
        self.modules = list(modules)
        self.transposed = is_conv1d(modules[0])
        self._joint: Gemm | None = None

    def weights(self) -> list[Tensor]:
        return [gemm_of(module).weight_of(module) for module in self.modules]

    def sinks(self, weights: Sequence[Tensor] = ()) -> list[Sink]:
        """Return the sinks of `weights`, or else of the layers' own weights."""
        pairs = zip(self.modules, weights or [module.weight for module in self.modules], strict=True)
        return [CLOSED if fused_of(module) is None else gradient_sink(weight) for module, weight in pairs]

    def gemm(self, layers: slice) -> Gemm:
        if len(modules := self.modules[layers]) == 1:
            return gemm_of(modules[0])
        if self._joint is None:
            self._joint = linear.joint_gemm(modules)
        return self._joint

    def matrix(self, weights: Sequence[Tensor], like: Tensor, layers: slice = _FIRST) -> Matrix:
        gemm = self.gemm(layers)
        return Matrix(gemm, gemm.matrix(weights[layers], self.transposed, like.dtype))

    def wgrads(
        self,
        sinks: Sequence[Sink] | None,
        weights: Sequence[Tensor],
        dys: Sequence[tuple[slice, Tensor]],
        x: Tensor,
        gathered: Tensor | None,
    ) -> list[Tensor | None]:
        """Run a wgrad GEMM for each of `dys`. Return, for each weight, the gradient that no sink took.

        Compiled code gives no `sinks`. `gathered` is the operand that was all-gathered for this, if there is one.
        """
        compiled = sinks is None
        sinks = sinks or self.sinks()
        running = next((sink.running for sink in sinks if sink.running), None)
        if gathered is not None and gathered.numel() and running is not None and running.deferred is not None:
            running.deferred.append(_Regather(gathered, self.state.group, f"{self.name} operand"))
        dws: list[Tensor | None] = [None] * len(weights)
        for layers, dy in dys:
            gemm, a, b = self.gemm(layers).for_wgrad(dy, x, self.transposed)
            heights = [len(weight) for weight in weights[layers]]
            must_sink = compiled and sinks[layers.start] is not CLOSED
            dws[layers] = linear.weight_gradients(gemm, sinks[layers], heights, a, b, must_sink, gathered)
        return dws


class _Regather:
    """Runs ahead of deferred wgrad GEMMs. If those have long to wait, `shrink` frees their all-gathered operand but
    for this rank's tokens, and the call gathers it again."""

    def __init__(self, gathered: Tensor, group: Group, tag: str) -> None:
        self._gathered = gathered
        self._group = group
        self._tag = tag
        self._shard: Tensor | None = None

    def _shards(self) -> Tensor:
        return self._gathered.new_empty(0).set_(self._gathered.untyped_storage()).view(self._group.size, -1)

    def shrink(self) -> None:
        self._shard = self._shards()[self._group.rank].clone()
        self._gathered.untyped_storage().resize_(0)

    def __call__(self) -> None:
        if self._shard is not None:
            self._gathered.untyped_storage().resize_(self._shard.nbytes * self._group.size)
            self._group.all_gather(self._shards(), self._shard, self._tag).wait()


def _unflatten(matrix: Tensor, shape: Sequence[int]) -> Tensor:
    return matrix.view(*shape, matrix.shape[-1])


def _op_results(tensors: Sequence[Tensor | None], like: Tensor) -> Any:
    """An op returns a fixed number of tensors. Empty ones stand for those that are missing."""
    missing = [None] * (1 + MAX_SIBLINGS - len(tensors))
    return tuple(like.new_empty(0) if tensor is None else tensor for tensor in [*tensors, *missing])


def _gemms(count: int, merged: bool) -> list[slice]:
    """Return which of `count` weights each GEMM takes."""
    return [slice(0, count)] if merged else [slice(index, index + 1) for index in range(count)]


@compiler_compat.ordered_op("tp_column")
def _column(
    handle: Tensor, x: Tensor, weights: list[Tensor], shape: list[int], transposed: bool, gathers: bool, merged: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the gathered input, and each GEMM's output. All have the leading `shape`."""
    site = from_handle(handle)
    flat = rows(x)
    matrices = [site.matrix(weights, x, layers) for layers in _gemms(len(weights), merged)]
    if gathers:
        full, outs = site.schedule.gather_matmul(flat, matrices, math.prod(shape))
    else:
        full = None
        outs = [matrix.forward(flat, x.new_empty(len(flat), matrix.shape[0])) for matrix in matrices]
    return _op_results([None if out is None else _unflatten(out, shape) for out in (full, *outs)], x)


@torch.library.register_fake(_column)
def _(
    handle: Tensor, x: Tensor, weights: list[Tensor], shape: list[int], transposed: bool, gathers: bool, merged: bool
) -> Any:
    widths = [weight.shape[int(transposed)] for weight in weights]
    outs = [x.new_empty(*shape, sum(widths[layers])) for layers in _gemms(len(weights), merged)]
    return _op_results([x.new_empty(*shape, x.shape[-1]) if gathers else None, *outs], x)


@compiler_compat.ordered_op("tp_row")
def _row(handle: Tensor, x: Tensor, weight: Tensor, transposed: bool, reduction: str, size: int) -> Tensor:
    site = from_handle(handle)
    flat = rows(x)
    matrix = site.matrix([weight], x)
    if reduction == "reduce_scatter":
        return site.schedule.matmul_scatter(flat, matrix)[None]
    out = matrix.forward(flat, x.new_empty(len(flat), matrix.shape[0]))
    if reduction == "all_reduce":
        site.state.group.all_reduce(out, f"{site.name} output").wait()
    return _unflatten(out, x.shape[:-1])


@torch.library.register_fake(_row)
def _(handle: Tensor, x: Tensor, weight: Tensor, transposed: bool, reduction: str, size: int) -> Tensor:
    shape = (1, ceil_div(math.prod(x.shape[:-1]), size)) if reduction == "reduce_scatter" else x.shape[:-1]
    return x.new_empty(*shape, weight.shape[int(transposed)])


saved_ops = (torch.ops.gradloom.tp_column.default, torch.ops.gradloom.tp_row.default)
"""The GEMMs with their transfers, whose results selective recompute keeps."""


def _gradients(
    site: LinearSite,
    sinks: Sequence[Sink] | None,
    x: Tensor,
    weights: Sequence[Tensor],
    dys: Sequence[Tensor | None],
    needs: Sequence[bool],
    is_column: bool,
    reduction: str,
) -> list[Tensor | None]:
    """Return the gradients of the input and of the weights, as far as `needs` asks. `dys` has one for each GEMM."""
    gemms = _gemms(len(weights), merged=len(dys) < len(weights))
    used = [(layers, rows(dy)) for layers, dy in zip(gemms, dys, strict=True) if dy is not None]
    dws: list[Tensor | None] = [None] * len(weights)
    if not used:
        return [None, *dws]
    dgrads = [(dy, site.matrix(weights, dy, layers)) for layers, dy in used if needs[0]]
    trained = [(layers, dy) for layers, dy in used if needs[1 + layers.start]]
    sharded = reduction == "reduce_scatter"
    dy = used[0][1]
    if is_column:

        def wgrads(full: Tensor) -> None:
            dws[:] = site.wgrads(sinks, weights, trained, full, full if sharded else None)

        dx = site.schedule.column_backward(rows(x) if trained else None, dgrads, wgrads, len(dy), reduction)
    else:
        matrices = [matrix for _, matrix in dgrads]
        if sharded:
            dy, dxs = site.schedule.gather_matmul(dy, matrices, math.prod(x.shape[:-1]), backward=True)
        else:
            dxs = [matrix.dgrad(dy, dy.new_empty(len(dy), matrix.shape[1])) for matrix in matrices]
        dx = dxs[0] if dxs else None
        if trained:
            dws = site.wgrads(sinks, weights, [(_FIRST, dy)], x, dy if sharded else None)
    return [None if dx is None else dx.view(x.shape), *dws]


@compiler_compat.ordered_op("tp_linear_backward")
def _compiled_gradients(
    handle: Tensor,
    x: Tensor,
    weights: list[Tensor],
    dys: list[Tensor],
    needs: list[bool],
    returned: list[bool],
    is_column: bool,
    reduction: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`returned` says which of the gradients come back, and don't go to a sink."""
    return _op_results(_gradients(from_handle(handle), None, x, weights, dys, needs, is_column, reduction), x)


@torch.library.register_fake(_compiled_gradients)
def _(handle: Tensor, x: Tensor, weights: list[Tensor], dys: Any, needs: Any, returned: list[bool], *_: Any) -> Any:
    pairs = zip((x, *weights), returned, strict=True)
    return _op_results([x.new_empty(like.shape) if wanted else None for like, wanted in pairs], x)


def _save(ctx: Any, site: LinearSite, x: Tensor, weights: Sequence[Tensor], reduction: str) -> None:
    ctx.save_for_backward(site.handle, x, *weights)
    ctx.reduction = reduction
    ctx.traced = torch.compiler.is_compiling()
    ctx.fused = [fused_of(module) is not None for module in site.modules]
    if not ctx.traced:
        ctx.site = site
        ctx.sinks = site.sinks(weights)
        ctx.watchers = []


def _backward(ctx: Any, saved: Sequence[Tensor], dys: list[Tensor], is_column: bool) -> list[Tensor | None]:
    """Eager code computes the gradients directly. Traced code goes through an op, which finds the sinks as it runs."""
    handle, x, *weights = saved
    needs = [ctx.needs_input_grad[index] for index in range(1 + len(weights))]
    if not ctx.traced:
        refuse_double_backward(ctx.site)
        return _gradients(ctx.site, ctx.sinks, x, weights, dys, needs, is_column, ctx.reduction)
    returned = [needed and not fused for needed, fused in zip(needs, [False, *ctx.fused], strict=True)]
    grads = _compiled_gradients(handle, x, weights, dys, needs, returned, is_column, ctx.reduction)
    placeholders = [None, *map(linear.in_place_of_gradient, weights)]
    return [grads[index] if wanted else placeholders[index] for index, wanted in enumerate(returned)]


def refuse_double_backward(site: Site) -> None:
    if torch.is_grad_enabled():
        raise GradloomError(
            f"A backward pass with create_graph=True reached {site.name}. Tensor-parallel layers have no second "
            "derivative: use tp=1."
        )


def column_linear(
    site: LinearSite, x: Tensor, weights: list[Tensor], input: Placement, merged: bool
) -> tuple[Tensor, ...]:
    """Return each layer's output, and after them the all-gathered `x` if it is sharded. Only the shard is saved.

    If `merged`, the layers are one GEMM.
    """
    reduction = collective(PARTIAL, input.grad)
    shape = site.block_tokens() if reduction == "reduce_scatter" else x.shape[:-1]
    missing = [None] * (MAX_SIBLINGS - len(weights))
    return _Column.apply(x, *weights, *missing, site, list(shape), reduction, merged)


def row_linear(site: LinearSite, x: Tensor, output: Placement) -> Tensor:
    return _Row.apply(x, *site.weights(), site, collective(PARTIAL, output))


@takes_sharded_weights
class _Column(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        w0: Tensor,
        w1: Tensor | None,
        w2: Tensor | None,
        site: LinearSite,
        shape: list[int],
        reduction: str,
        merged: bool,
    ) -> tuple[Tensor, ...]:
        weights = [weight for weight in (w0, w1, w2) if weight is not None]
        _save(ctx, site, x, weights, reduction)
        ctx.rank = site.rank
        ctx.merged = merged
        if not ctx.traced:
            ctx.set_materialize_grads(False)
        gathers = reduction == "reduce_scatter"
        full, *outs = _column(site.handle, x, weights, shape, site.transposed, gathers, merged)
        outs = list(outs[0].split([len(weight) for weight in weights], dim=-1)) if merged else outs[: len(weights)]
        # Detached, because autograd forbids in-place changes to a view that a custom function returns.
        return tuple(out.detach() for out in ([*outs, full] if gathers else outs))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        _, x, *weights = saved
        dys = list(grads[: len(weights)])
        if ctx.merged and all(dy is not None for dy in dys):
            dys = [linear.side_by_side(dys)]
        dx, *dws = _backward(ctx, saved, dys, is_column=True)
        for index, callback in () if ctx.traced else ctx.watchers:
            if grads[index] is not None:
                callback(ctx.site.matrix(weights, x, slice(index, index + 1)).dgrad(grads[index]))
        # The gathered input has a replicated gradient of its own if other code has used it too.
        if len(grads) > len(weights) and ctx.needs_input_grad[0] and grads[-1] is not None:
            shard = own_slice(grads[-1].flatten(0, -2), 0, x.shape[-2], ctx.rank).view(x.shape)
            dx = shard if dx is None else dx + shard
        return dx, *dws, *[None] * (MAX_SIBLINGS - len(weights)), None, None, None, None


@takes_sharded_weights
class _Row(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, site: LinearSite, reduction: str) -> Tensor:
        _save(ctx, site, x, [weight], reduction)
        return _row(site.handle, x, weight, site.transposed, reduction, site.size).detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return *_backward(ctx, ctx.saved_tensors, [dy], is_column=False), None, None


def watch_column_input(module: nn.Module, output: Tensor, callback: Callable[[Tensor], None]) -> None:
    """Have backward pass `callback` the partial gradient that the call which gave `output` sends to its input."""
    node: Any = output.grad_fn
    index = output.output_nr
    while node is not None and torch_compat.node_function(node) is not _Column:
        node, index = node.next_functions[0] if node.next_functions else (None, 0)
    if node is not None:
        if node.site.modules[index] is not module:
            raise GradloomError("watch_input needs the output that this column layer itself returned.")
        node.watchers.append((index, callback))
