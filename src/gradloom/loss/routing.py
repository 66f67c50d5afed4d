"""Replaying a sampler's routing: each token goes to the experts that the batch names, with its router's live scores.

Rounding makes a sampler and a trainer choose different experts for a few tokens, which is the larger part of their
mismatch in RL. While an MoE layer runs, its `topk` among the experts is answered with the given choices.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gradloom.core import compiler_compat, torch_compat, transformers_compat
from gradloom.core.errors import GradloomError, UsageError
from gradloom.engine.engine import Engine
from gradloom.loss.mtp import find_mtp
from gradloom.model.experts import MoELayer, find_moe_layers
from gradloom.model.forced_choices import forcing
from gradloom.model.forward_log import ForwardLog
from gradloom.model.patches import Patches

_ATTRIBUTE = "_gradloom_routes"
_MOST_FORWARDS = 64
_CHANGED_ROUTES = (
    "routed_experts were changed after the batch's shared prefixes were found. Put them in the micro-batch as they are "
    "to be used, or pass share_prefixes=False."
)
_FREED: Any = object()
"""Stands for routes that are no longer kept."""


@contextmanager
def replaying(model: nn.Module, routes: Tensor | None) -> Iterator[None]:
    """Surrounds one call of the model. A layer that backward recomputes gets the same routes again."""
    if routes is None:
        yield
        return
    if _ATTRIBUTE not in vars(model):
        engine = Engine.of(model)
        patches = Patches() if engine is None else engine.patches
        shared = _Routes(model, patches)
        # A deep copy of the model keeps its hooks, which are functions. As a function, this stays theirs too.
        patches.set(model, _ATTRIBUTE, lambda given: shared.during(given))
    with vars(model)[_ATTRIBUTE](routes):
        yield


@dataclass(eq=False)
class _CallRoutes:
    given: Tensor
    """[batch, sequence, layers, k]"""
    own: Tensor | None = None
    """[tokens, layers, k] for the tokens that this rank's layers have. The first layer that runs works this out."""
    taken: set[int] = field(default_factory=set)
    """The indices of the layers that have asked for their routes."""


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
        self._engine = engine
        self._running: _CallRoutes | None = None
        self._past = ForwardLog[_CallRoutes | None]()
        self._count = len(layers)
        self._names = [layer.name for layer in layers]
        self._experts = min(layer.count for layer in layers)
        self._block_numbers = [layer.number for layer in layers]
        self._blocks = getattr(getattr(layers[0].experts, "config", None), "num_hidden_layers", None)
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
        self._running = _CallRoutes(routes.to(torch.int16, copy=True))
        try:
            with self.uncompiled():
                yield
            self._check_taken(self._running)
        finally:
            self._note(self._running)
            self._running = None

    def _check_taken(self, routes: _CallRoutes) -> None:
        """A graph that was compiled before the layers got their hooks runs without them."""
        if self._engine is not None and self._engine.layout.pp > 1:  # A call runs only some of the layers.
            return
        if missed := [name for index, name in enumerate(self._names) if index not in routes.taken]:
            raise GradloomError(
                f"{missed[0]} didn't follow routed_experts: it was not called, or ran inside your own torch.compile. "
                "Remove that, and pass compile=True to parallelize."
            )

    def uncompiled(self) -> AbstractContextManager[None]:
        """A compiled block would run its router as it was traced."""
        return nullcontext() if self._engine is None else self._engine.eager()

    def _note(self, routes: _CallRoutes | None) -> None:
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
        routes.taken.add(index)
        if routes.own is None:
            with torch_compat.no_dispatch_modes():  # Selective recompute expects the same operations again.
                routes.own = self._for_own_tokens(routes.given)
        return routes.own[:, index].long()

    def _for_own_tokens(self, routes: Tensor) -> Tensor:
        """Takes the routes of the tokens that aren't skipped, and of those this rank's under `cp`."""
        engine = self._engine
        if engine is not None and engine.skipping is not None and (plan := engine.skipping.running_plan) is not None:
            flat = plan.on_device(routes.device, flash4=False)
            distinct = routes.flatten(0, 1)[flat.token_places]
            is_kept = (distinct[flat.place_tokens] == routes).flatten(2).all(2) | flat.is_skipped
            torch_compat.assert_on_device(is_kept.all(), _CHANGED_ROUTES)
            routes = distinct[None]
        by_token = routes.flatten(0, 1)
        if engine is None or engine.context_parallel is None:
            return by_token
        numbers = torch.arange(1, len(by_token) + 1, device=routes.device).view(routes.shape[:2])
        places = engine.context_parallel.own_tokens(numbers)
        assert places is not None
        # The padding that `cp` adds has the place 0, and is routed as the model likes.
        return torch.cat([torch.full_like(by_token[:1], -1), by_token])[places.flatten()]


class _Router:
    """The hooks that have one MoE layer follow the routes."""

    def __init__(self, routes: _Routes, layer: MoELayer, index: int) -> None:
        self._experts = layer.count
        self._chosen: Tensor | None = None
        self._name = layer.name
        self._was_followed = False
        self._expects_a_graph = False
        running = ExitStack()

        def before(block: nn.Module, *_: Any) -> None:
            self._chosen = routes.of_layer(index)
            self._was_followed = False
            if self._chosen is not None:
                # `forcing` follows transformers' own checkpoint of the block, whose first forward has no graph.
                self._expects_a_graph = torch.is_grad_enabled() and not transformers_compat.checkpoints_blocks(block)
                running.enter_context(routes.uncompiled())  # Also when the layer is recomputed.
                running.enter_context(forcing(block, partial(self._choose, self._chosen)))

        def after(*_: Any) -> None:
            if self._chosen is not None and not self._was_followed:
                raise GradloomError(
                    f"The router of {layer.name} took no top {self._chosen.shape[1]} of its experts for the batch's "
                    f"{len(self._chosen)} tokens, so it can't follow routed_experts. Check their last dimension. Under "
                    "tp, turn sequence_parallel off."
                )

        def leave(*_: Any) -> None:
            self._chosen = None
            running.close()

        self.before, self.after, self.leave = map(compiler_compat.never_compiled, (before, after, leave))

    def _choose(self, chosen: Tensor, scores: Tensor, own: Tensor) -> Tensor | None:
        if scores.shape[-1] != self._experts or (own.shape[:-1].numel(), own.shape[-1]) != chosen.shape:
            return None
        if self._expects_a_graph and torch_compat.in_function_forward():
            raise GradloomError(
                f"The router of {self._name} runs inside a reentrant checkpoint or a custom autograd function, whose "
                "backward would route without routed_experts. Remove that, and pass recompute=True to parallelize."
            )
        self._was_followed = True
        chosen = chosen.view(own.shape)
        return torch.where((chosen < 0).any(-1, keepdim=True), own, chosen)
