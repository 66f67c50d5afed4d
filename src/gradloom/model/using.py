"""Having sharded weights whole outside of their own modules' calls."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from typing import Protocol
from weakref import WeakValueDictionary

from torch import Tensor


class Holder(Protocol):
    def holding_param(self, param: Tensor) -> AbstractContextManager[None]: ...


holders: WeakValueDictionary[int, Holder] = WeakValueDictionary()
"""Who can gather each parameter, by its id."""

in_loss: ContextVar[bool] = ContextVar("in_loss", default=False)
"""Whether some engine is running a loss function. All ranks do that together, so it may gather any engine's weights."""


@contextmanager
def using(*weights: Tensor) -> Iterator[None]:
    """Have sharded weights whole inside a `with` block. What autograd saves of them is gathered again in backward."""
    with ExitStack() as stack:
        for weight in weights:
            if (holder := holders.get(id(weight))) is not None:
                stack.enter_context(holder.holding_param(weight))
        yield
