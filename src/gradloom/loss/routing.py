"""Replaying a sampler's routing: each token goes to the experts that the batch names, with its router's live scores.

Rounding makes a sampler and a trainer choose different experts for a few tokens, which is the larger part of their
mismatch in RL. While an MoE layer runs, its `topk` among the experts is answered with the given choices. All else that
the router computes, such as normalising the chosen scores, stays the model's own.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gradloom.core import torch_compat
from gradloom.core.errors import GradloomError, UsageError
from gradloom.engine.engine import Engine
from gradloom.loss.mtp import find_mtp
from gradloom.model.experts import MoELayer, find_moe_layers
from gradloom.model.forward_log import ForwardLog
from gradloom.model.patches import Patches

_ATTRIBUTE = "_gradloom_routes"
_MOST_FORWARDS = 64
_FREED: Any = object()
"""Stands for routes that are no longer kept."""


@contextmanager
def replaying(model: nn.Module, routes: Tensor | None) -> Iterator[None]:
    """Surrounds one call of the model. A layer that backward recomputes gets the same routes again."""
    if routes is None:
        yield
        return
    engine = Engine.of(model)
    if engine is not None and (engine.compiled_blocks or engine.fast.cuda_graph):
        raise UsageError("routed_experts needs routers that run eagerly. Pass compile=False and cuda_graph=False.")
    if _ATTRIBUTE not in vars(model):
        patches = Patches() if engine is None else engine.patches
        shared = _Routes(model, patches)
        # A deep copy of the model keeps its hooks, which are functions. As a function, this stays theirs too.
        patches.set(model, _ATTRIBUTE, lambda given: shared.during(given))
    with vars(model)[_ATTRIBUTE](routes):
        yield


class _Routes:
    """The routes of one model's running forward, and of its latest ones."""

    def __init__(self, model: nn.Module, patches: Patches) -> None:
        mtp = find_mtp(model)
        depths = set(mtp.modules()) if mtp is not None else set()  # A sampler has no routes for those.
        layers = [layer for layer in find_moe_layers(model) if layer.block not in depths]
        if not layers:
            raise UsageError(f"The batch has routed_experts, but {type(model).__name__} has no MoE layer.")
        engine = Engine.of(model)
        if engine is not None:  # Under `ep`, a module holds only this rank's experts.
            layers = [replace(layer, count=engine.spec(layer.experts.down_proj).shape[0]) for layer in layers]
        self._running: Tensor | None = None
        self._past = ForwardLog[Tensor | None]()
        self._count = len(layers)
        self._experts = min(layer.count for layer in layers)
        self._block_numbers = [_block_number(layer) for layer in layers]
        self._blocks = getattr(getattr(layers[0].experts, "config", None), "num_hidden_layers", None)
        self._context_parallel = engine.context_parallel if engine else None
        for index, layer in enumerate(layers):
            router = _Router(self, layer, index)
            patches.before(layer.block, router.before)
            patches.after(layer.block, router.after)
            patches.after(layer.block, router.leave, always_call=True)

    @contextmanager
    def during(self, routes: Tensor) -> Iterator[None]:
        if routes.shape[2] == self._blocks != self._count:  # A sampler has an entry for each dense block too.
            routes = torch.stack([routes[:, :, number] for number in self._block_numbers], dim=2)
        if routes.shape[2] != self._count:
            raise UsageError(
                f"routed_experts has {routes.shape[2]} layers, but the model has {self._count} MoE layers."
            )
        torch_compat.assert_on_device((routes.int() < self._experts).all(), "routed_experts names an unknown expert.")
        self._note(None)
        self._running = routes.to(torch.int16, copy=True)
        try:
            yield
        finally:
            self._note(self._running)
            self._running = None

    def _note(self, routes: Tensor | None) -> None:
        if torch.is_grad_enabled():
            self._past.note(routes)
            entries = self._past.entries
            if len(entries) > 2 * _MOST_FORWARDS:
                entries[:2] = [(_FREED, entries[1][1])]

    def of_layer(self, index: int) -> Tensor | None:
        """Returns [tokens, k] for the tokens that this rank's layer has."""
        routes = self._running if torch_compat.graph_task_id() == -1 else self._past.repeated(default=None)
        if routes is _FREED:
            raise GradloomError(f"routed_experts is kept for {_MOST_FORWARDS} forwards. Run backward sooner.")
        if routes is None:
            return None
        chosen = routes[:, :, index].flatten(0, 1).long()
        if self._context_parallel is None:
            return chosen
        places = self._context_parallel.own_tokens(
            torch.arange(len(chosen), device=chosen.device).view(routes.shape[:2]) + 1
        )
        assert places is not None
        # The padding that `cp` adds has the place 0, and is routed as the model likes.
        return torch.cat([torch.full_like(chosen[:1], -1), chosen])[places.flatten()]


class _Router(TorchFunctionMode):
    """Is active while one MoE layer runs with routes."""

    def __init__(self, routes: _Routes, layer: MoELayer, index: int) -> None:
        super().__init__()
        self._name = layer.name
        self._experts = layer.count
        self._chosen: Tensor | None = None
        self._was_followed = False
        self._masked: tuple[Tensor, Tensor] | None = None
        """The latest result of a `masked_fill`, and its input."""

        def before(*_: Any) -> None:
            self._chosen = routes.of_layer(index)
            self._was_followed = False
            if self._chosen is not None:
                self.__enter__()

        def after(*_: Any) -> None:
            if self._chosen is not None and not self._was_followed:
                raise GradloomError(
                    f"The router of {self._name} took no top {self._chosen.shape[1]} of its experts for the batch's "
                    f"{len(self._chosen)} tokens, so it can't follow routed_experts. Check their last dimension. Under "
                    "tp, turn sequence_parallel off."
                )

        def leave(*_: Any) -> None:
            if self._chosen is not None:
                self._chosen = None
                self._masked = None
                self.__exit__(None, None, None)

        self.before = before
        self.after = after
        self.leave = leave

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.masked_fill, Tensor.masked_fill) and args and result.shape[-1:] == (self._experts,):
            self._masked = result, args[0]
        if func not in (torch.topk, Tensor.topk) or self._chosen is None:
            return result
        scores = args[0] if args else kwargs["input"]
        own = result.indices
        is_among_experts = scores.shape[-1] == self._experts and own.shape[:-1] == scores.shape[:-1]
        if not is_among_experts or (own.shape[:-1].numel(), own.shape[-1]) != self._chosen.shape:
            return result
        chosen = self._chosen.view(own.shape)
        is_free = (chosen < 0).any(-1, keepdim=True)
        index = torch.where(is_free, own, chosen)
        # A router that first picks groups masks the others' scores, but the sampler may have picked other groups.
        if self._masked is not None and self._masked[0] is scores:
            scores = torch.where(is_free, scores, self._masked[1])
        self._was_followed = True
        return type(result)((scores.gather(-1, index), index))


def _block_number(layer: MoELayer) -> int:
    return next((int(word) for word in reversed(layer.name.split(".")) if word.isdigit()), 0)
