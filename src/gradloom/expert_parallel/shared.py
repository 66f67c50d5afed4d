"""Overlapping a layer's shared experts with the dispatch of its tokens.

Models call their shared experts before the router or after the routed experts, never in between. So one call is made
early: that of the shared experts, or else those of the router and the dispatch. When the model comes to that call
itself, it gets the early result, provided that it passes the very same tensors.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

from torch import Tensor, nn

from gradloom.core import compiler_compat, torch_compat
from gradloom.model.call_order import SharedFirst, SharedLast
from gradloom.model.experts import MoELayer
from gradloom.model.patches import Patches, around, foreign_hooks

T = TypeVar("T")


class EarlyResult(Generic[T]):
    """The result of a call that the model has yet to make."""

    def __init__(self) -> None:
        self.result: T | None = None
        self._arguments: Sequence[tuple[Tensor, int]] = ()

    def put(self, result: T, *arguments: Tensor) -> None:
        self.result = result
        self._arguments = [(tensor, torch_compat.any_version(tensor)) for tensor in arguments]

    def take(self, *arguments: object) -> T | None:
        """Return the result if it was for these arguments, and they haven't changed since. Forget it in any case."""
        same = len(arguments) == len(self._arguments) and all(
            now is then and torch_compat.any_version(then) == version
            for now, (then, version) in zip(arguments, self._arguments, strict=True)
        )
        result = self.result if same else None
        self.result = None
        self._arguments = ()
        return result


class EarlySharedExperts:
    """For a layer that calls its shared experts last. They run right after the dispatch has started instead."""

    def __init__(self, layer: MoELayer, order: SharedLast, patches: Patches) -> None:
        assert layer.shared is not None
        self._shared = layer.shared
        self._shared_forward = layer.shared.forward
        self._takes_block_input = order.source == "block"
        self._block_input: Tensor | None = None
        self._early: EarlyResult[Tensor] = EarlyResult()
        _wrap(layer.block, self._around_block, patches)
        _wrap(layer.shared, partial(_early_or_now, self._early), patches)

    @partial(compiler_compat.never_compiled, recursive=False)
    def _around_block(self, inner: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._block_input = next(iter((*args, *kwargs.values())), None)
        try:
            return inner(*args, **kwargs)
        finally:
            self._block_input = None
            self._early.take()

    @partial(compiler_compat.never_compiled, recursive=False)
    def run(self, experts_input: Tensor) -> None:
        if self._block_input is not None and not _has_users_hooks(self._shared):
            x = self._block_input if self._takes_block_input else experts_input
            self._early.put(self._shared_forward(x), x)


class EarlyDispatch:
    """For a layer that calls its shared experts first. The router runs ahead of them, and then `dispatch` does."""

    def __init__(self, layer: MoELayer, order: SharedFirst, dispatch: Callable[..., None], patches: Patches) -> None:
        assert layer.shared is not None and layer.router is not None
        self._router = layer.router
        self._router_forward = layer.router.forward
        self._order = order
        self._dispatch = dispatch
        self._in_block = False
        self._early: EarlyResult[Sequence[Tensor]] = EarlyResult()
        _wrap(layer.block, self._around_block, patches)
        _wrap(layer.shared, self._around_shared, patches)
        _wrap(layer.router, partial(_early_or_now, self._early), patches)

    @partial(compiler_compat.never_compiled, recursive=False)
    def _around_block(self, inner: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._in_block = True
        try:
            return inner(*args, **kwargs)
        finally:
            self._in_block = False
            self._early.take()

    @partial(compiler_compat.never_compiled, recursive=False)
    def _around_shared(self, inner: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._in_block and len(args) == 1 and not _has_users_hooks(self._router):
            routing = self._router_forward(*args)
            self._early.put(routing, *args)
            self._dispatch(*args, routing[self._order.index_at], routing[self._order.weights_at])
        return inner(*args, **kwargs)


@partial(compiler_compat.never_compiled, recursive=False)
def _early_or_now(early: EarlyResult[Any], inner: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    result = compiler_compat.never_compiled(early.take)(*args, *kwargs.values())
    return inner(*args, **kwargs) if result is None else result


@compiler_compat.never_compiled
def _has_users_hooks(module: nn.Module) -> bool:
    """A module with a hook of the user's can't run early, since the hook must come first."""
    return bool(foreign_hooks(module))


def _wrap(module: nn.Module, outer: Callable[..., Any], patches: Patches) -> None:
    patches.forward(module, compiler_compat.never_compiled(around(module.forward, outer), recursive=False))
