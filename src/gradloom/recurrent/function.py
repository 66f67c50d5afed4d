"""A recurrence as an op that is opaque to the compiler, and has its own backward.

Forward keeps only its inputs. Backward runs the recurrence again with autograd, so the intermediate results of only one
layer exist at a time. Under context parallelism, an all-to-all gives each rank all tokens of some heads, and another
sends the results back.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gradloom.attention.function import Route, refuse_double_backward
from gradloom.core import compiler_compat
from gradloom.core.handles import from_handle
from gradloom.core.torch_compat import fresh_autograd
from gradloom.recurrent.scans import Scan
from gradloom.recurrent.segments import Forest

OWN, PLAIN, KERNEL = range(3)
"""What computes a recurrence: the model's function with whatever kernel transformers gives it, its plain PyTorch, or
flash-linear-attention."""


class ModelFunction(NamedTuple):
    kind: str
    own: Callable[..., Any]
    plain: Callable[..., Any]


class Use(NamedTuple):
    """A recurrence as some layer has run it. The tensors are given by their dtypes and their shapes for one token."""

    function: str
    activation: str
    setting: int
    tokens: tuple[tuple[torch.dtype, tuple[int, ...]], ...]
    weights: tuple[tuple[torch.dtype, tuple[int, ...]], ...]


functions: dict[str, ModelFunction] = {}
"""The models' functions, by the names that ops take."""
uses: set[Use] = set()
"""All that this process has run. Tuning checks the kernels there."""


def recur(
    function: str,
    tokens: Sequence[Tensor],
    weights: Sequence[Tensor],
    distances: Tensor | None,
    route: Route,
    *,
    mode: int,
    activation: str = "",
    setting: int = 0,
) -> Tensor:
    """Run one of the `functions`. `scans` describes the tensors, and `Documents` the `distances`."""
    heads = tokens[0].shape[2]
    if route.size > 1:
        tokens = [_divisible(x, 2, heads, route.size) for x in tokens]
        weights = [_divisible(x, 0, heads, route.size) for x in weights]
    settings = function, activation, [setting, mode, len(tokens)]
    out = _Recurrence.apply(distances, route.handle, route.size > 1, settings, *tokens, *weights)
    return out if out.shape[2] == heads else out[:, :, :heads]


def _divisible(x: Tensor, dim: int, heads: int, ranks: int) -> Tensor:
    """Give every rank equally many heads. Those that a group shares are copied, and if need be zeros are added."""
    count = x.shape[dim]
    if count % ranks == 0:
        return x
    if heads % ranks == 0 and ranks % count == 0:
        return x.repeat_interleave(ranks // count, dim=dim)
    x = x.repeat_interleave(heads // count, dim=dim)
    return F.pad(x, (0, 0) * (x.ndim - 1 - dim) + (0, -heads % ranks))


def _prepare(
    tensors: list[Tensor], distances: Tensor | None, handle: Tensor, function: str, activation: str, numbers: list[int]
) -> tuple[Scan, Route, list[Tensor], list[Tensor], Forest | None]:
    """Return what an op works with. The weights are those of this rank's heads."""
    setting, mode, count = numbers
    kind, own, plain = functions[function]
    route: Route = from_handle(handle)
    weights = [x.chunk(route.size)[route.rank] for x in tensors[count:]]
    forest = None if distances is None else Forest.of(distances, tensors[0].device)
    scan = Scan(kind, plain if mode == PLAIN else own, activation, setting, use_kernel=mode == KERNEL)
    return scan, route, tensors[:count], weights, forest


def _forward(
    x: Tensor,
    others: list[Tensor],
    distances: Tensor | None,
    handle: Tensor,
    function: str,
    activation: str,
    numbers: list[int],
) -> Tensor:
    scan, route, tokens, weights, forest = _prepare([x, *others], distances, handle, function, activation, numbers)
    tokens = route.to_heads(tokens)
    shapes = tuple((x.dtype, tuple(x.shape[2:])) for x in tokens), tuple((x.dtype, tuple(x.shape)) for x in weights)
    uses.add(Use(function, activation, scan.setting, *shapes))
    with torch.autocast(x.device.type, enabled=False):
        out = scan.run(tokens, weights, forest)
    return route.to_tokens([out])[0].contiguous()


def _backward(
    dout: Tensor,
    tensors: list[Tensor],
    distances: Tensor | None,
    handle: Tensor,
    function: str,
    activation: str,
    numbers: list[int],
) -> list[Tensor]:
    """A weight's gradient is zero outside this rank's heads, and so partial like any other under `cp`."""
    scan, route, tokens, weights, forest = _prepare(tensors, distances, handle, function, activation, numbers)
    dout, *tokens = route.to_heads([dout, *tokens])
    with fresh_autograd(), torch.autocast(dout.device.type, enabled=False):
        leaves = [x.detach().requires_grad_() for x in (*tokens, *weights)]
        out = scan.run(leaves[: len(tokens)], leaves[len(tokens) :], forest)
        grads = list(torch.autograd.grad(out, leaves, dout))
    results = [grad.contiguous() for grad in route.to_tokens(grads[: len(tokens)])]
    for weight, grad in zip(tensors[len(tokens) :], grads[len(tokens) :], strict=True):
        results.append(weight.new_zeros(weight.shape))
        results[-1].chunk(route.size)[route.rank].copy_(grad)
    return results


def _define(name: str, ordered: bool) -> tuple[Any, Any]:
    forward = compiler_compat.opaque_op(name, ordered)(_forward)
    backward = compiler_compat.opaque_op(f"{name}_backward", ordered)(_backward)
    torch.library.register_fake(forward)(lambda x, *_: x.new_empty(x.shape))
    torch.library.register_fake(backward)(lambda _, tensors, *rest: [x.new_empty(x.shape) for x in tensors])
    return forward, backward


recurrence, _recurrence_backward = _define("recurrence", ordered=False)
cp_recurrence, _cp_recurrence_backward = _define("cp_recurrence", ordered=True)


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, distances: Tensor | None, handle: Tensor, exchanges: bool, settings: Any, *tensors: Tensor
    ) -> Tensor:
        ctx.save_for_backward(distances, handle, *tensors)
        ctx.exchanges = exchanges
        ctx.settings = settings
        op = cp_recurrence if exchanges else recurrence
        return op(tensors[0], list(tensors[1:]), distances, handle, *settings).detach()

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        distances, handle, *tensors = ctx.saved_tensors
        op = _cp_recurrence_backward if ctx.exchanges else _recurrence_backward
        return None, None, None, None, *op(dout, tensors, distances, handle, *ctx.settings)
