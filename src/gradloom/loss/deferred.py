"""Logits that are not computed until something needs their values.

The LM head returns a `DeferredLogits` in place of its output, and the model's forward goes on with it. Scaling,
soft-capping and upcasting are only recorded. Any other operation computes the real logits and proceeds with them. So
the loss learns on every call what the model does to its logits, and a model that does something unexpected is still
right.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gradloom.core import torch_compat
from gradloom.core.errors import GradloomError
from gradloom.kernels.cross_entropy import LogitTransform

_METADATA = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim", "requires_grad", "is_cuda")),
    *(getattr(Tensor, name).__get__ for name in ("layout", "is_nested", "is_sparse")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, torch.is_floating_point, Tensor.is_complex),
}
_MULTIPLY = {torch.mul, Tensor.mul, Tensor.__mul__, Tensor.__rmul__}
_DIVIDE = {torch.div, Tensor.div, Tensor.__truediv__}


@dataclass(kw_only=True)
class HeadCall:
    """One call of the head, and what the model has derived from its output."""

    hidden: Tensor
    compute: Callable[[], Tensor] | None
    """Computes the head's real output. It is None once the model's call is over."""
    steps: list[tuple[int, Callable[[Tensor], Tensor]]] = field(default_factory=list)
    """The recorded operations, each with the index of its input. Tensor 0 is the head's output, and step i makes
    tensor i + 1."""
    values: list[Tensor] = field(default_factory=list)
    """The real tensors. The list is empty until something needs one."""
    versions: list[int] = field(default_factory=list)
    """Their version counters when they were computed."""

    @property
    def changed_in_place(self) -> bool:
        return self.versions != [torch_compat.version(value) for value in self.values if not value.is_inference()]

    def value(self, index: int) -> Tensor:
        # All are computed at once, so that an in-place change of one tensor can't reach those derived before it.
        if not self.values:
            if self.compute is None:
                raise GradloomError(
                    "The model kept its logits from a call by causal_lm_loss, which never computed them. "
                    "Pass chunked=False to causal_lm_loss."
                )
            self.values.append(self.compute())
            with torch.set_grad_enabled(self.values[0].requires_grad):
                for source, operation in self.steps:
                    self.values.append(operation(self.values[source]))
            self.versions = [torch_compat.version(value) for value in self.values if not value.is_inference()]
        return self.values[index]


class DeferredLogits(Tensor):
    """A placeholder for `transform(head(hidden))`, with its shape and no memory."""

    is_deferred = True
    call: HeadCall
    transform: LogitTransform
    value_index: int
    """This value's index among the call's tensors."""

    @classmethod
    def of(
        cls, call: HeadCall, shape: tuple[int, ...], dtype: torch.dtype, transform: LogitTransform
    ) -> "DeferredLogits":
        nan = torch.full((), torch.nan, dtype=dtype, device=call.hidden.device, requires_grad=torch.is_grad_enabled())
        logits = _Unreachable.apply(nan, shape).as_subclass(cls)
        logits.call = call
        logits.transform = transform
        logits.value_index = len(call.steps)
        return logits

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        first = args[0] if args else None
        if isinstance(first, cls) and not first.call.values and not kwargs:
            if func in _METADATA:
                return super().__torch_function__(func, (cls,), args)
            transform = _compose(first.transform, func, args[1:])
            if transform is not None and torch.is_grad_enabled() == first.requires_grad:
                operands = args[1:]
                first.call.steps.append((first.value_index, lambda value: func(value, *operands)))
                dtype = torch.float32 if func is Tensor.float else first.dtype
                return cls.of(first.call, first.shape, dtype, transform)
        args, kwargs = torch_compat.map_instances(cls, real, (args, kwargs or {}))
        return func(*args, **kwargs)


def real(logits: Tensor) -> Tensor:
    """Return the real tensor for deferred logits, and any other tensor as it is."""
    return logits.call.value(logits.value_index) if isinstance(logits, DeferredLogits) else logits


def _compose(transform: LogitTransform, func: Any, operands: tuple) -> LogitTransform | None:
    """Return `transform` followed by `func(logits, *operands)`, or None if that is no LogitTransform."""
    if not operands:
        if func in (Tensor.float, Tensor.contiguous):
            return transform
        if func in (torch.tanh, Tensor.tanh) and transform.cap is None:
            return LogitTransform(transform.scale, cap=1.0)
        return None
    if len(operands) != 1 or func not in _MULTIPLY | _DIVIDE:
        return None
    number = operands[0]
    if type(number) not in (int, float) or number == 0:
        return None
    factor = number if func in _MULTIPLY else 1 / number
    if transform.cap is None:
        return LogitTransform(transform.scale * factor)
    return LogitTransform(transform.scale, transform.cap * factor)


class _Unreachable(torch.autograd.Function):
    """Raises if a gradient reaches the placeholder itself.

    A custom autograd function takes its inputs without `__torch_function__` seeing them, and its gradient would
    otherwise be lost silently.
    """

    @staticmethod
    def forward(ctx: Any, nan: Tensor, shape: tuple[int, ...]) -> Tensor:
        return nan.expand(shape)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> None:
        raise GradloomError(
            "The model passes its head's output to a custom autograd function, which causal_lm_loss can't follow. "
            "Pass chunked=False to causal_lm_loss."
        )
