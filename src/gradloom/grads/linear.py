"""The linear primitive: one GEMM for one or more layers, whose weight gradients go straight into the engine's buffers.

Plain, merged, gated, expert and tensor-parallel layers, eager or compiled, all get their weight gradients from
`weight_gradients`, and run their GEMMs through a `Gemm`.
"""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gradloom.core import compiler_compat, torch_compat
from gradloom.core.errors import GradloomError
from gradloom.core.handles import from_handle, new_handle
from gradloom.grads.ledger import CLOSED, Sink, cast, gradient_sink, matmul_into
from gradloom.model.layers import is_conv1d

# The attributes in which a layer keeps its `Fused`, and a `Gemm` other than the usual one.
FUSED = "_gradloom_fused"
GEMM_OF = "_gradloom_gemm"


class Gemm:
    """A linear layer's three GEMMs, in the operands' own precision: forward, input gradient and weight gradient.

    A subclass runs them in another number format, or for several matrices at once. Wherever a method takes `weight`,
    that is what `matrix` returns.
    """

    replaces_forward = False
    """Whether it computes other values than the layer's own forward, and so must also run where nothing trains."""
    joins = 0
    """The size of the only set of layers with which it can be one GEMM, or 0 for any that are like it."""
    sink_of = staticmethod(gradient_sink)

    def weight_of(self, layer: Any) -> Tensor:
        """Returns the weight as autograd is to see it."""
        return layer.weight

    def joined(self, gemms: Sequence["Gemm"]) -> "Gemm":
        return self

    def matrix(self, weights: Sequence[Tensor], transposed: bool, dtype: torch.dtype | None = None) -> Tensor:
        """Returns the weights as [outputs, inputs]. `dtype` is the other operand's, which autocast makes narrower."""
        return cast(one_weight(weights, transposed), dtype or weights[0].dtype)

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        return F.linear(x, weight, bias) if out is None else torch.mm(x, weight.t(), out=out)

    def dgrad(self, dy: Tensor, weight: Tensor, out: Tensor | None = None, add: bool = False) -> Tensor:
        if out is None:
            return dy.matmul(weight)
        return torch.addmm(out, dy, weight, out=out) if add else torch.mm(dy, weight, out=out)

    def wgrad(self, out: Tensor, overwrite: bool, a: Tensor, b: Tensor) -> None:
        matmul_into(out, overwrite, a, b)

    def product(self, a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
        """Returns the weight gradient as a tensor of its own, for a weight of that `dtype`."""
        return a @ b

    def for_wgrad(self, dy: Tensor, x: Tensor, transposed: bool) -> tuple["Gemm", Tensor, Tensor]:
        """Returns the `Gemm` that computes the weight gradient, and the two matrices that it multiplies."""
        return self, *wgrad_operands(dy, x, transposed)

    def traced_wgrad(self, dy: Tensor, x: Tensor, transposed: bool, handle: Tensor) -> None:
        """Writes the weight gradient from compiled code. `handle` is that of the `Fused`."""
        write_wgrad(*wgrad_operands(dy, x, transposed), handle)


GEMM = Gemm()


def gemm_of(layer: nn.Module) -> Gemm:
    return getattr(layer, GEMM_OF, GEMM)


def can_join(layers: Sequence[nn.Module]) -> bool:
    joins = [gemm_of(layer).joins for layer in layers]
    return joins in ([0] * len(layers), [len(layers)] * len(layers))


def joint_gemm(layers: Sequence[nn.Module]) -> Gemm:
    gemms = [gemm_of(layer) for layer in layers]
    return gemms[0] if len(gemms) == 1 else gemms[0].joined(gemms)


class Fused:
    """The layers that one GEMM computes: a single one, or several whose weights lie end to end."""

    def __init__(self, layers: Sequence[Any], gemm: Gemm) -> None:
        self.gemm = gemm
        self.transposed = is_conv1d(layers[0])
        self.sinks = [gradient_sink(layer.weight) for layer in layers]
        self.heights = [layer.weight.shape[0] for layer in layers]
        self.trains = self.sinks[0] is not CLOSED
        self.handle = new_handle(self)


def fused_of(layer: nn.Module) -> Fused | None:
    """Returns None unless an engine trains this layer's weight and fuses its gradient."""
    fused = getattr(layer, FUSED, None)
    return fused if fused is not None and fused.trains else None


def is_fused(layer: Any) -> bool:
    """Whether this is an `nn.Linear` that an engine trains, with no other forward than the one here."""
    if fused_of(layer) is None:
        return False
    # Under torch 2.11's compiler, `getattr` with a default doesn't find `__func__`.
    return isinstance(layer.forward, MethodType) and layer.forward.__func__ is linear_forward


def linear_forward(self: Any, input: Tensor) -> Tensor:
    fused = self._gradloom_fused
    weight = fused.gemm.weight_of(self)
    if fused.gemm.replaces_forward or can_fuse(input, weight):
        return linear(fused, input, self.bias, weight)[0]
    return F.linear(input, weight.t() if fused.transposed else weight, self.bias)


def conv1d_forward(self: Any, x: Tensor) -> Tensor:
    """Hugging Face's Conv1D has another name for its argument."""
    return linear_forward(self, x)


def can_fuse(x: Tensor, weight: Tensor) -> bool:
    trains = torch.is_grad_enabled() and weight.requires_grad and not (x.is_nested or x.is_sparse)
    return trains and (torch.compiler.is_compiling() or not torch_compat.in_functorch())


def linear(fused: Fused, x: Tensor, bias: Tensor | None, *weights: Tensor) -> Sequence[Tensor]:
    """Returns each weight's output."""
    if not torch.compiler.is_compiling():
        return _eager_linear(x, bias, fused, *weights)
    joined = _TracedLinear.apply(x, bias, fused, *weights)
    return (joined,) if len(weights) == 1 else joined.split([len(weight) for weight in weights], dim=-1)


def weight_gradients(
    gemm: Gemm,
    sinks: Sequence[Sink],
    heights: Sequence[int],
    a: Tensor,
    b: Tensor,
    compiled: bool = False,
    own: Tensor | None = None,
) -> Sequence[Tensor | None]:
    """Sends `a @ b`, whose rows are those of the weights one after another, to their sinks.

    Returns what autograd must get for each weight: None, or the gradient itself if its sink isn't open. `compiled` code
    has already settled on None, so there a closed sink is an error. `own` is a buffer that the compiler never reuses.
    """
    if all([sink.open for sink in sinks]):  # noqa: C419 - a generator costs more than it saves
        if (running := sinks[0].running) is None or running.deferred is None:
            _write(gemm, sinks, a, b)
        else:
            # Inductor reuses an op's operands once it has returned, so a deferred GEMM needs copies.
            own_storage = None if own is None else torch_compat.storage_id(own)
            operands = (x.clone() if compiled and torch_compat.storage_id(x) != own_storage else x for x in (a, b))
            running.deferred.append(partial(_write, gemm, sinks, *operands))
        return [None] * len(sinks)
    if len(sinks) > 1:
        parts = zip(sinks, a.split(list(heights)), strict=True)
        return [weight_gradients(gemm, [sink], (), part, b, compiled, own)[0] for sink, part in parts]
    if not compiled:
        return [gemm.product(a, b, sinks[0].param.dtype)]
    fate = torch_compat.gradient_destination(sinks[0].param)
    # In a backward that isn't the engine's, the ledger has the better message.
    if fate == "returned" or (fate == "accumulated" and sinks[0].running):
        raise GradloomError(
            f"Compiled code can't hand the gradient of {sinks[0].name} to torch.autograd.grad, or to a hook that came "
            "after its forward. Run that forward inside `with engine.eager():`, or pass fuse_wgrad=False."
        )
    return [None]


def _write(gemm: Gemm, sinks: Sequence[Sink], a: Tensor, b: Tensor) -> None:
    if len(sinks) == 1:
        gemm.wgrad(*sinks[0].claim(), a, b)
        return
    buffers, overwrites = zip(*[sink.claim() for sink in sinks], strict=True)
    if len(set(overwrites)) == 1 and (joined := stacked(buffers)) is not None:
        gemm.wgrad(joined, overwrites[0], a, b)
    else:
        for buffer, overwrite, part in zip(buffers, overwrites, a.split([len(b) for b in buffers]), strict=True):
            gemm.wgrad(buffer, overwrite, part, b)


def rows(x: Tensor) -> Tensor:
    """Flattens all leading dimensions into one."""
    return x.flatten(0, -2) if x.ndim > 1 else x[None]


def wgrad_operands(dy: Tensor, x: Tensor, transposed: bool) -> tuple[Tensor, Tensor]:
    """Returns the two matrices whose product is the weight gradient."""
    dy = rows(dy)
    x = cast(rows(x), dy.dtype)
    return (x.t(), dy) if transposed else (dy.t(), x)


def one_weight(weights: Sequence[Tensor], transposed: bool = False) -> Tensor:
    """Returns the weights as one matrix of [outputs, inputs], without a copy if they lie end to end."""
    if len(weights) == 1:
        return weights[0].t() if transposed else weights[0]
    # A view of one weight would hide the others from a double backward.
    joined = None if torch.is_grad_enabled() else stacked(weights)
    return torch.cat(list(weights)) if joined is None else joined


def stacked(matrices: Sequence[Tensor]) -> Tensor | None:
    """Returns one view of matrices that lie end to end in the same buffer, or None if they don't."""
    first = matrices[0]
    start = first.data_ptr()
    end = start
    for matrix in matrices:
        if matrix.data_ptr() != end:
            return None
        end += matrix.nbytes
    if torch_compat.storage_id(first) != torch_compat.storage_id(matrices[-1]):
        return None
    width = first.shape[1]
    return first.as_strided(((end - start) // (width * first.itemsize), width), (width, 1))


def side_by_side(parts: Sequence[Tensor]) -> Tensor:
    """`torch.cat` along the last dimension, without a copy if they already lie so, as SwiGLU's kernel leaves them."""
    first = parts[0]
    widths = [part.shape[-1] for part in parts]
    adjacent = not torch.compiler.is_compiling() and all(
        a.stride() == b.stride()
        and a.data_ptr() + a.shape[-1] * a.itemsize == b.data_ptr()
        and torch_compat.storage_id(a) == torch_compat.storage_id(b)
        for a, b in pairwise(parts)
    )
    if adjacent and first.stride()[-2:] == (sum(widths), 1) and not torch.is_grad_enabled():
        return first.as_strided((*first.shape[:-1], sum(widths)), first.stride())
    return torch.cat(list(parts), dim=-1)


class EagerLinear(torch.autograd.Function):
    """Computes each weight's output with one GEMM. Backward sends the weight gradients to their sinks."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, fused: Fused, *weights: Tensor) -> tuple[Tensor, ...]:
        gemm = fused.gemm
        needs_wgrad = ctx.needs_input_grad[3]
        ctx.save_for_backward(x if needs_wgrad else None, *weights)
        ctx.fused = fused
        # These may not be `fused.sinks`, since `functional_call` can swap the weights.
        ctx.sinks = [*map(gemm.sink_of, weights)]
        y = gemm.forward(x, gemm.matrix(weights, fused.transposed), bias)
        # Detached, because autograd forbids in-place changes to a view that a custom function returns.
        return (y.detach(),) if len(weights) == 1 else tuple(y.split_with_sizes(fused.heights, dim=-1))

    @staticmethod
    def backward(ctx: Any, *dys: Tensor) -> tuple[Tensor | None, ...]:
        x, *weights = ctx.saved_tensors
        needs_dx, needs_dbias = ctx.needs_input_grad[:2]
        fused = ctx.fused
        dy = dys[0] if len(dys) == 1 else side_by_side(dys)
        dx = fused.gemm.dgrad(dy, fused.gemm.matrix(weights, fused.transposed, dy.dtype)) if needs_dx else None
        dws: Sequence[Tensor | None] = [None] * len(weights)
        if x is not None:
            gemm, a, b = fused.gemm.for_wgrad(dy, x, fused.transposed)
            dws = weight_gradients(gemm, ctx.sinks, fused.heights, a, b)
        dbias = rows(dy).sum(0) if needs_dbias else None
        return dx, dbias, None, *dws


_eager_linear = torch_compat.lean_apply(EagerLinear)


class _TracedLinear(torch.autograd.Function):
    """The same for torch.compile, with one output.

    Traced code can't know where weights lie, nor whether a write overwrites, which as a traced flag would be baked into
    the graph. So opaque ops find that out when they run, through the `Fused`'s handle.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, fused: Fused, *weights: Tensor) -> Tensor:
        ctx.save_for_backward(x, fused.handle, *weights)
        ctx.gemm = fused.gemm
        ctx.transposed = fused.transposed
        ctx.traceable = len(weights) == 1 or fused.gemm.replaces_forward
        if ctx.traceable:
            return fused.gemm.forward(x, fused.gemm.matrix(weights, fused.transposed), bias).detach()
        y = merged_linear(rows(x), list(weights), bias, fused.handle)
        return y.view(*x.shape[:-1], y.shape[-1]).detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, handle, *weights = ctx.saved_tensors
        dx = None
        if ctx.needs_input_grad[0] and ctx.traceable:
            dx = ctx.gemm.dgrad(dy, ctx.gemm.matrix(weights, ctx.transposed, dy.dtype))
        elif ctx.needs_input_grad[0]:
            dx = _merged_dgrad(rows(dy), weights, handle).view(x.shape)
        if ctx.needs_input_grad[3]:
            ctx.gemm.traced_wgrad(dy, x, ctx.transposed, handle)
        dbias = rows(dy).sum(0) if ctx.needs_input_grad[1] else None
        return dx, dbias, None, *map(in_place_of_gradient, weights)


def in_place_of_gradient(weight: Tensor) -> Tensor | None:
    """Returns what compiled backward gives autograd for a weight whose gradient has gone to its sink.

    That is usually None. But the compiler removes autograd's edge to an input that is no leaf and gets None, so a
    weight's placeholder, whose strides are all 0, gets zeros that take no memory.
    """
    return None if any(weight.stride()) else weight.new_zeros(()).expand(weight.shape)


@compiler_compat.opaque_op("merged_linear")
def merged_linear(x: Tensor, weights: list[Tensor], bias: Tensor | None, handle: Tensor) -> Tensor:
    return from_handle(handle).gemm.forward(x, one_weight(weights), bias)


@compiler_compat.opaque_op("merged_dgrad")
def _merged_dgrad(dy: Tensor, weights: list[Tensor], handle: Tensor) -> Tensor:
    return from_handle(handle).gemm.dgrad(dy, one_weight(weights))


@compiler_compat.ordered_op("write_wgrad")
def write_wgrad(a: Tensor, b: Tensor, handle: Tensor) -> None:
    fused = from_handle(handle)
    weight_gradients(fused.gemm, fused.sinks, fused.heights, a, b, compiled=True)


torch.library.register_fake(merged_linear, lambda x, ws, *_: x.new_empty(x.shape[0], sum(w.shape[0] for w in ws)))
torch.library.register_fake(_merged_dgrad, lambda dy, weights, _: dy.new_empty(dy.shape[0], weights[0].shape[1]))
torch.library.register_fake(write_wgrad, lambda a, b, handle: None)
