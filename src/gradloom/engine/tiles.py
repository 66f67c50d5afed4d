"""Running a recomputed block's MLP, experts and norms on a tile of its tokens at a time.

Forward keeps only such a part's input. Backward runs the part again for each tile, and at once that tile's backward. So
of the widest activations only one tile exists at a time. The tiles' weight gradients are summed in fp32.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import get_device_states, set_device_states

from gradloom.core import compiler_compat, torch_compat, transformers_compat
from gradloom.core.errors import GradloomError
from gradloom.core.overrides import overridden
from gradloom.core.trees import tensors_in
from gradloom.engine.recompute import EditDetector, OutsideState, Recomputation, Scope
from gradloom.grads.ledger import gradient_sink
from gradloom.model.patches import Patches, around, is_marked, is_ours, ours
from gradloom.model.token_parts import TokenPart
from gradloom.model.tokenwise import has_custom_global_hook

_COPIES = 2.5
"""An uncompiled block's backward holds about this many times the outputs of its linear layers."""
_NEEDS_TILES = 1 / 4
_TILE = 1 / 32
"""The shares of a GPU that a block's activations take when tiles switch on by themselves, and then in one tile."""

in_tile: ContextVar[bool] = ContextVar("in_tile", default=False)


def device_memory(device: torch.device) -> float:
    """Returns the bytes that this process may use of a GPU. It doesn't depend on what is in use, so runs repeat."""
    return torch.cuda.get_device_properties(device).total_memory * torch.cuda.get_per_process_memory_fraction(device)


class BlockTiles:
    """The tiles of one block. `tile_tokens` is the engine's option."""

    def __init__(
        self,
        name: str,
        parts: Sequence[TokenPart],
        features: int,
        tile_tokens: int | None,
        scope: Scope,
        device: torch.device,
    ) -> None:
        self._memory = math.inf if tile_tokens else device_memory(device)
        self._name = name
        self._parts = parts
        self._features = features
        self._tile_tokens = tile_tokens
        self._scope = scope

    def count(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
        """Returns the number of tiles for this call of the block, or 0 if it needs none."""
        hidden = next((x for x in tensors_in([args, kwargs]) if x.is_floating_point() and x.ndim > 1), None)
        if hidden is None or not torch.is_grad_enabled():
            return 0
        tokens = hidden.shape[:-1].numel()
        if self._tile_tokens:
            return math.ceil(tokens / self._tile_tokens)
        share = _COPIES * tokens * self._features * hidden.itemsize / self._memory
        return math.ceil(share / _TILE) if share > _NEEDS_TILES else 0

    def tiled(self, block: nn.Module, forward: Callable[..., Any], count: int) -> Callable[..., Any]:
        """Returns the block's `forward` with each part in `count` tiles, for one call and its recomputation."""
        parts = [part for part in self._parts if not _is_watched(part.module)]

        def tiled_forward(*args: Any, **kwargs: Any) -> Any:
            hooks = torch_compat.saved_tensor_hooks()

            def call(part: TokenPart, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
                # A checkpoint inside the block would run the part again by itself, and without tiles.
                if torch_compat.saved_tensor_hooks() != hooks:
                    return inner(*args, **kwargs)
                return self._call(part, inner, count, *args, **kwargs)

            with ExitStack() as stack:
                stack.enter_context(transformers_compat.without_checkpoint(block))
                for part in parts:
                    tiled = ours(partial(call, part, part.module.forward))
                    stack.enter_context(overridden(part.module, "forward", tiled))
                return forward(*args, **kwargs)

        return tiled_forward

    def install(self, patches: Patches) -> None:
        """For parts outside of any block, such as the final norm. Each call of one decides for itself."""
        for part in self._parts:
            forward = around(part.module.forward, partial(self._call_alone, part))
            patches.forward(part.module, compiler_compat.never_compiled(forward, recursive=False))

    def _call_alone(self, part: TokenPart, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        count = 0 if torch.compiler.is_compiling() else self.count(args, kwargs)
        if count < 2 or _is_watched(part.module):
            return forward(*args, **kwargs)
        return self._call(part, forward, count, *args, **kwargs)

    def _call(self, part: TokenPart, forward: Callable[..., Any], count: int, /, *args: Any, **kwargs: Any) -> Any:
        inputs = [*args, *kwargs.values()]
        suits = len(inputs) == part.arguments and all(type(x) is Tensor and x.numel() for x in inputs)
        if not (suits and inputs[0].ndim in part.dimensions and torch.is_grad_enabled()):
            return forward(*args, **kwargs)
        params = [param for param in part.module.parameters() if param.requires_grad]
        call = _TiledCall(self._name, part.module, forward, list(kwargs), count, self._scope, inputs[0].device)
        has_backward = bool(params) or any(x.requires_grad for x in inputs)
        anchor = torch.empty(0, device="cpu", requires_grad=has_backward)
        kept = _Keep.apply(anchor, [x.detach() for x in inputs]).grad_fn
        return _Tiled.apply(call, kept, len(inputs), *inputs, *params)


def _is_watched(part: nn.Module) -> bool:
    """Whether a hook would be called for each tile, in place of once for all tokens."""
    tables = (table for inner in part.modules() if inner is not part for table in torch_compat.hook_tables(inner))
    hooks = (hook for table in tables for hook in table.values())
    is_hooked = any(not (is_ours(hook) or is_marked(hook)) for hook in hooks) or has_custom_global_hook()
    return is_hooked or any(param.requires_grad and gradient_sink(param).hooked for param in part.parameters())


class _TiledCall:
    """One call of a part. Its backward finds the modules, the random state and autocast as its forward did."""

    def __init__(
        self,
        name: str,
        module: nn.Module,
        forward: Callable[..., Any],
        keywords: list[str],
        count: int,
        scope: Scope,
        device: torch.device,
    ) -> None:
        self.name = name
        self._forward = forward
        self._keywords = keywords
        self._count = count
        self._device = device
        self._autocast = torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)
        no_edits = EditDetector(nn.Module())  # The block's own recomputation watches the parameters.
        self.with_state = Recomputation(
            lambda work: work(), name, module, scope, no_edits, OutsideState(module), compiled=False, selective=False
        )

    def tiles(
        self, inputs: Sequence[Tensor], needs_grad: Sequence[bool]
    ) -> Iterator[tuple[slice, list[Tensor], Tensor]]:
        """Yields each tile's rows, its inputs as leaves, and its result."""
        flat = [x.detach().reshape(-1, x.shape[-1]) for x in inputs]
        size = math.ceil(len(flat[0]) / self._count)
        for start in range(0, len(flat[0]), size):
            rows = slice(start, start + size)
            leaves = [
                x[rows][(None,) * (full.ndim - 2)].requires_grad_(needs)
                for x, full, needs in zip(flat, inputs, needs_grad, strict=True)
            ]
            yield rows, leaves, self._run_tile(leaves)

    def _run_tile(self, leaves: list[Tensor]) -> Tensor:
        positional = len(leaves) - len(self._keywords)
        token = in_tile.set(True)
        try:
            # The weights stay unsharded until the last tile is done, so the engine's hooks have nothing to do. Forward
            # makes a graph too, so that it takes the same kernels and draws the same dropout masks.
            with (
                torch.enable_grad(),
                saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
                torch.autocast(self._device.type, *self._autocast, cache_enabled=False),
            ):
                return self._forward(
                    *leaves[:positional], **dict(zip(self._keywords, leaves[positional:], strict=True))
                )
        finally:
            in_tile.reset(token)


class _Keep(torch.autograd.Function):
    """Saves a part's inputs before the part runs, in a node that backward never reaches.

    A block's recomputation stops at its last saved tensor. So an MLP at the block's end isn't run a third time.
    """

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, inputs: list[Tensor]) -> Tensor:
        ctx.save_for_backward(*inputs)
        return anchor.clone()


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _TiledCall, kept: Any, count: int, *tensors: Tensor) -> Tensor:
        """`tensors` are the `count` inputs, and then the trainable parameters."""
        inputs = tensors[:count]
        ctx.call = call
        ctx.kept = kept
        ctx.params = tensors[count:]
        ctx.needs = ctx.needs_input_grad[3 : 3 + count]
        ctx.random_state = torch.get_rng_state(), *get_device_states(inputs[0])

        def all_tiles() -> Tensor:
            out = None
            for rows, _, result in call.tiles(inputs, ctx.needs):
                if out is None:
                    out = result.new_empty(*inputs[0].shape[:-1], result.shape[-1])
                out.view(-1, out.shape[-1])[rows] = result.detach().flatten(0, -2)
                del result  # With it goes the tile's graph.
            assert out is not None
            return out

        return call.with_state(all_tiles)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        call = ctx.call
        if torch.is_grad_enabled():
            raise GradloomError(f"{call.name} runs in tiles, which have no second derivative. Pass tile_tokens=0.")
        inputs = ctx.kept.saved_tensors
        if not torch_compat.keeps_graph():
            ctx.kept = None
        input_grads = [x.new_zeros(x.shape) if needs else None for x, needs in zip(inputs, ctx.needs, strict=True)]
        sums: dict[Tensor, Tensor] = {}

        def all_tiles() -> None:
            params = [param for param in ctx.params if param.requires_grad]
            if hooked := next((sink for sink in map(gradient_sink, params) if sink.hooked), None):
                raise GradloomError(
                    f"{hooked.name} got a hook after a forward that ran in tiles, and it would see each tile's "
                    "gradient. Register it before the forward."
                )
            for rows, leaves, result in call.tiles(inputs, ctx.needs):
                wanted = [(leaf, full) for leaf, full in zip(leaves, input_grads, strict=True) if full is not None]
                targets = [*(leaf for leaf, _ in wanted), *params]
                if not (targets and result.requires_grad):
                    continue
                upstream = dout.reshape(-1, dout.shape[-1])[rows].view(result.shape)
                grads = torch.autograd.grad(result, targets, upstream, allow_unused=True)
                for (_, full), grad in zip(wanted, grads, strict=False):
                    if grad is not None:
                        full.view(-1, full.shape[-1])[rows] = grad.flatten(0, -2)
                for param, grad in zip(params, grads[len(wanted) :], strict=True):
                    if grad is not None:
                        _accumulate(param, grad, sums)
                del grads

        dout = dout.contiguous()
        with _random_state(*ctx.random_state):
            call.with_state(all_tiles)
        return None, None, None, *input_grads, *(sums.get(param) for param in ctx.params)


def _accumulate(param: Tensor, grad: Tensor, sums: dict[Tensor, Tensor]) -> None:
    """Adds a tile's gradient to the engine's buffer, or else to a sum that autograd will get."""
    grad = grad.to_dense() if grad.is_sparse else grad
    if (sink := gradient_sink(param)).open:
        sink.add(grad)
    elif param in sums:
        sums[param] += grad
    else:
        sums[param] = grad.to(torch.promote_types(grad.dtype, torch.float32), copy=True)


@contextmanager
def _random_state(cpu_state: Tensor, devices: list[int], device_states: list[Tensor]) -> Iterator[None]:
    with torch.random.fork_rng(devices=devices):
        torch.set_rng_state(cpu_state)
        set_device_states(devices, device_states, device_type="cuda")
        yield
