"""Running a layer's shared experts while its tokens travel.

Models call them before their router or after their experts, never in between. So one of the calls is made early, and
its result handed out when the model comes to it, if that is with the very same tensors. A dry run on the meta device
shows which call that must be.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Generic, Literal, TypeVar

from torch import Tensor, nn

from gradloom.core import compiler_compat, torch_compat
from gradloom.model.experts import MoELayer
from gradloom.model.patches import Patches, around, foreign_hooks

T = TypeVar("T")


class Early(Generic[T]):
    """The result of a call that the model has yet to make."""

    def __init__(self) -> None:
        self.result: T | None = None
        self._given: Sequence[tuple[Tensor, int]] = ()

    def put(self, result: T, *given: Tensor) -> None:
        self.result, self._given = result, [(tensor, torch_compat.any_version(tensor)) for tensor in given]

    def take(self, *given: object) -> T | None:
        """None unless it was for these."""
        same = len(given) == len(self._given) and all(
            now is then and torch_compat.any_version(then) == version
            for now, (then, version) in zip(given, self._given, strict=True)
        )
        result, self.result, self._given = self.result, None, ()
        return result if same else None


class SharedAfter:
    """For a block that calls its shared experts last, on its own input or on the experts'."""

    def __init__(self, layer: MoELayer, source: Literal["block", "experts"], patches: Patches) -> None:
        assert layer.shared is not None
        self._shared, self._forward, self._source = layer.shared, layer.shared.forward, source
        self._input: Tensor | None = None
        self._early: Early[Tensor] = Early()
        _wrap(layer.block, self._block, patches)
        _wrap(layer.shared, partial(_early_or_now, self._early), patches)

    @partial(compiler_compat.never_compiled, recursive=False)
    def _block(self, inner: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._input = next(iter((*args, *kwargs.values())), None)
        try:
            return inner(*args, **kwargs)
        finally:
            self._input = None
            self._early.take()

    @partial(compiler_compat.never_compiled, recursive=False)
    def meanwhile(self, x: Tensor) -> None:
        if self._input is not None and not _watched(self._shared):
            given = self._input if self._source == "block" else x
            self._early.put(self._forward(given), given)


class SharedBefore:
    """For a block that calls its shared experts, its router and its experts in that order, all on one tensor.

    `start` sends the tokens off. `places` are those of the index and the weights in the router's result.
    """

    def __init__(self, layer: MoELayer, places: Sequence[int], start: Callable[..., None], patches: Patches) -> None:
        assert layer.shared is not None and layer.router is not None
        self._router, self._route, self._places, self._start = layer.router, layer.router.forward, places, start
        self._in_block = False
        self._early: Early[Sequence[Tensor]] = Early()
        _wrap(layer.block, self._block, patches)
        _wrap(layer.shared, self._shared, patches)
        _wrap(layer.router, partial(_early_or_now, self._early), patches)

    @partial(compiler_compat.never_compiled, recursive=False)
    def _block(self, inner: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._in_block = True
        try:
            return inner(*args, **kwargs)
        finally:
            self._in_block = False
            self._early.take()

    @partial(compiler_compat.never_compiled, recursive=False)
    def _shared(self, inner: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._in_block and len(args) == 1 and not _watched(self._router):
            self._early.put(routing := self._route(*args), *args)
            self._start(*args, routing[self._places[0]], routing[self._places[1]])
        return inner(*args, **kwargs)


@partial(compiler_compat.never_compiled, recursive=False)
def _early_or_now(early: Early[Any], inner: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    result = compiler_compat.never_compiled(early.take)(*args, *kwargs.values())
    return inner(*args, **kwargs) if result is None else result


@compiler_compat.never_compiled
def _watched(module: nn.Module) -> bool:
    """A hook of the user's must run before the forward does."""
    return bool(foreign_hooks(module))


def _wrap(module: nn.Module, outer: Callable[..., Any], patches: Patches) -> None:
    patches.forward(module, compiler_compat.never_compiled(around(module.forward, outer), recursive=False))
