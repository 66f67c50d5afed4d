"""Unsharding weights outside of their own modules' calls."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

from torch import Tensor

from gradloom.core.param_records import record_of

in_loss: ContextVar[bool] = ContextVar("in_loss", default=False)
"""Whether some engine is running a loss function. All ranks do that together, so it may gather any engine's weights."""


@contextmanager
def using(*weights: Tensor) -> Iterator[None]:
    """Unshard these weights inside a `with` block. What autograd saves of them is gathered again in backward."""
    with ExitStack() as stack:
        for weight in weights:
            weight = vars(weight).get("param", weight)  # A packed weight stands for the parameter with its bytes.
            if (scopes := record_of(weight).scopes) is not None:
                stack.enter_context(scopes.unsharded_param(weight))
        yield
