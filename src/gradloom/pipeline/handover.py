"""What crosses a split point: the header that one chunk sends to the next, and the two ends of the autograd graph."""

import pickle
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradloom.core.errors import GradloomError
from gradloom.pipeline.attributes import Attribute


class RecordedCall(NamedTuple):
    """A module's call in an earlier chunk, as later chunks replay it."""

    name: str
    result: Any
    """The result and its `Additions`, with placeholders for their tensors."""
    random_state: list[Any]
    """The state, after the call, of the generators that it drew from."""


@dataclass(frozen=True, kw_only=True)
class Handover:
    """What a chunk tells the next about a micro-batch. Each index points into the tensors that are sent with it."""

    seed: int
    calls: list[RecordedCall]
    """The calls of all chunks so far."""
    stopped_at: str
    """The name of the module at whose call the next chunk resumes."""
    arguments: dict[tuple[Any, ...], int]
    """The index of each tensor in that call's arguments, by its path."""
    results: dict[tuple[int, int], int]
    """The index of each tensor that is just what a module returned, by the call's number and its placeholder's."""
    requires_grad: list[bool]
    shardings: list[Any]
    """Each tensor's `AxisRuntime.sharding_of`."""
    collected: Any = field(default_factory=dict)
    """The outputs that transformers has collected so far, with placeholders."""
    collected_indices: Sequence[int] = ()
    kept_attributes: Mapping[Attribute, Any] = field(default_factory=dict)
    """What modules have kept in themselves so far, with placeholders."""

    # The rest is only for checks.
    input_origins: list[int | str]
    input_checksums: int | None = None
    """With `input_origins`, this gives the `Inputs` of the first call."""
    early_changes: Mapping[str, str] = field(default_factory=dict)
    """What the loss function has set for the model before calling it."""
    cache_entries: Mapping[str, str] = field(default_factory=dict)
    """What the earlier chunks' blocks have put into shared caches in this forward."""
    suspect_hooks: Sequence[str] = ()
    """The later modules whose hooks can read state that an earlier chunk has changed."""
    acting_hooks: Sequence[str] = ()
    """The earlier modules whose hooks have changed the model's result."""


class Failure(NamedTuple):
    """An error on its way to the other stages, which is sent in place of a handover."""

    stage: int
    text: str
    pickled: bytes

    @classmethod
    def of(cls, error: Exception, stage: int) -> "Failure":
        pickled = b""
        with suppress(Exception):  # An error may hold anything.
            pickled = pickle.dumps(error)
        return cls(stage, f"{type(error).__name__}: {error}", pickled)

    def error(self) -> Exception:
        """Return an error to raise on this stage. It has the original's class, if that can be unpickled."""
        error: Exception = GradloomError(self.text)
        with suppress(Exception):
            error = pickle.loads(self.pickled)
        error.add_note(f"This was raised on stage {self.stage} of the pipeline.")
        return error


class ReceivedActivation(torch.autograd.Function):
    """Identity in forward. Backward stores the gradient in `gradients[index]`, to be sent to the previous chunk.

    The result is no leaf, since a block could not change a leaf in place. It depends on the `upstream` tensors that
    went into the earlier chunks' modules, so that an `autograd.grad` for one of those comes through here and raises.
    """

    @staticmethod
    def forward(
        ctx: Any, anchor: Tensor, tensor: Tensor, gradients: list[Tensor | None], index: int, *upstream: Tensor
    ) -> Tensor:
        ctx.gradients = gradients
        ctx.index = index
        ctx.set_materialize_grads(False)
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[None, ...]:
        if not ctx.gradients:  # The list gets its slots when the forward has ended.
            raise GradloomError(
                "The loss function takes a gradient through the model, which under pp would end at the edge of this "
                "stage. Use pp=1."
            )
        ctx.gradients[ctx.index] = grad
        return (None,) * len(ctx.needs_input_grad)


class SentActivation(torch.autograd.Function):
    """Forward gives a scalar from which backward can start, so that the tensor's memory is free once it is sent.

    Backward ignores that scalar's gradient, and takes `gradients[index]`, which has come from the next chunk.
    """

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, gradients: list[Tensor | None], index: int) -> Tensor:
        ctx.gradients = gradients
        ctx.index = index
        return tensor.new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        gradient = ctx.gradients[ctx.index]
        ctx.gradients[ctx.index] = None
        return gradient, None, None
