"""Having a router choose other experts than it would, whatever its code is.

Its `topk` is answered with other indices, and with its own scores at those. All else that it computes, such as
normalising the chosen scores, stays the model's own.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gradloom.core.overrides import overridden
from gradloom.core.transformers_compat import CHECKPOINT_ATTRIBUTE
from gradloom.model.sequences import in_context

Choose = Callable[[Tensor, Tensor], Tensor | None]
_active: ContextVar[tuple[Choose, ...]] = ContextVar("forced_choices", default=())


def for_recomputation() -> Callable[[], AbstractContextManager[object]]:
    """Return a context that forces the choices which are forced now.

    Where a block calls its router itself, as Gemma 4's does, the hooks that force them lie outside of its checkpoint.
    """
    return partial(_forced_again, _active.get())


@contextmanager
def _forced_again(choosers: tuple[Choose, ...]) -> Iterator[None]:
    with ExitStack() as stack:
        for choose in choosers:
            if choose not in _active.get():
                stack.enter_context(ForcedChoices(choose))
        yield


@contextmanager
def forcing(block: nn.Module, choose: Choose) -> Iterator[None]:
    """Force the choices in one call of `block`, also when transformers' checkpoint inside that call repeats it."""
    with ExitStack() as stack:
        stack.enter_context(ForcedChoices(choose))
        if (checkpoint := vars(block).get(CHECKPOINT_ATTRIBUTE)) is not None:
            context = for_recomputation()

            def forced_checkpoint(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
                return checkpoint(partial(in_context, context, function), *args, **kwargs)

            stack.enter_context(overridden(block, CHECKPOINT_ATTRIBUTE, forced_checkpoint))
        yield


class ForcedChoices(TorchFunctionMode):
    """While this is active, each `topk` along the last dimension returns the indices that `choose` gives.

    That gets the scores [..., candidates] and the router's own choices [..., k], and returns None to keep those.
    """

    def __init__(self, choose: Choose) -> None:
        super().__init__()
        self._choose = choose
        self._masked: tuple[Tensor, Tensor] | None = None
        """The latest result of a `masked_fill`, and its input."""

    def __enter__(self) -> Self:
        self._token = _active.set((*_active.get(), self._choose))
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        _active.reset(self._token)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.masked_fill, Tensor.masked_fill) and args:
            self._masked = result, args[0]
        if func not in (torch.topk, Tensor.topk):
            return result
        scores = args[0] if args else kwargs["input"]
        own = result.indices
        if not own.numel() or own.shape[:-1] != scores.shape[:-1]:
            return result
        index = self._choose(scores.detach(), own)
        if index is None:
            return result
        index = index.view(own.shape)
        # A router that first picks groups masks the others' scores, but the given experts may be in other groups.
        if self._masked is not None and self._masked[0] is scores:
            is_own = (index.sort().values == own.sort().values).all(-1, keepdim=True)
            scores = torch.where(is_own, scores, self._masked[1])
        return type(result)((scores.gather(-1, index), index))
