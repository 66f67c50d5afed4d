"""Cross-entropy on a chunk of logits, which its own gradient overwrites.

The work has two halves, so that tensor-parallel ranks can combine their statistics in between. `targets` are column
indices; one outside the chunk's columns (ignored, or another rank's) matches nothing.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from gradloom.kernels import runtime


class LogitTransform(NamedTuple):
    """What a model does to its head's output x: `scale * x`, or `cap * tanh(scale * x)`."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        """The result in at least fp32. It is `logits` itself where there is nothing to do."""
        z = logits.to(torch.promote_types(logits.dtype, torch.float32))
        if self.scale != 1.0:
            z = z * self.scale
        return z if self.cap is None else self.cap * torch.tanh(z)


class CrossEntropy(NamedTuple):
    """One implementation of the two halves, and of both at once."""

    statistics: Callable[[Tensor, Tensor, LogitTransform], Tensor]
    gradient_: Callable[[Tensor, Tensor, LogitTransform, Tensor, Tensor], None]
    both_: Callable[[Tensor, Tensor, LogitTransform, Tensor], Tensor]


def statistics(logits: Tensor, targets: Tensor, transform: LogitTransform) -> Tensor:
    """A [2, rows] tensor: each row's log-sum-exp, and its target's logit or zero."""
    return torch.stack([torch.logsumexp(transform(logits), dim=1), _picked(logits, targets, transform)])


def _picked(logits: Tensor, targets: Tensor, transform: LogitTransform) -> Tensor:
    columns = logits.shape[1]
    picked = transform(logits.gather(1, targets.clamp(0, columns - 1)[:, None])[:, 0])
    return torch.where((targets >= 0) & (targets < columns), picked, 0)


def gradient_(logits: Tensor, targets: Tensor, transform: LogitTransform, weights: Tensor, log_sum: Tensor) -> None:
    """Overwrite `logits` with the gradient of the rows' losses, each times its weight."""
    columns = logits.shape[1]
    z = transform(logits)
    slope = None if transform.cap is None else transform.cap - z * z / transform.cap
    z = z.sub_(log_sum[:, None]).exp_()
    if torch.compiler.is_compiling():  # a comparison fuses, while a scatter would store the whole chunk in fp32
        z = z - (torch.arange(columns, device=z.device) == targets[:, None]).to(z.dtype)
    else:
        index = targets.clamp(0, columns - 1)[:, None]
        z.scatter_(1, index, z.gather(1, index) - (index == targets[:, None]).to(z.dtype))
    z.mul_((weights * transform.scale)[:, None])
    logits.copy_(z if slope is None else z.mul_(slope))


def both_(logits: Tensor, targets: Tensor, transform: LogitTransform, weights: Tensor) -> Tensor:
    if torch.compiler.is_compiling() or transform.cap is not None:
        found = statistics(logits, targets, transform)
        gradient_(logits, targets, transform, weights, found[0])
        return found
    # Eager code saves a pass and a copy if the same exponentials serve both.
    picked, z = _picked(logits, targets, transform), transform(logits)
    largest, index = z.amax(1, keepdim=True), targets.clamp(0, logits.shape[1] - 1)[:, None]
    total = z.sub_(largest).exp_().sum(1, keepdim=True)
    z.scatter_(1, index, z.gather(1, index) - total * (index == targets[:, None]))
    logits.copy_(z.mul_((weights * transform.scale)[:, None] / total))
    return torch.stack([(largest + total.log())[:, 0], picked])


REFERENCE = CrossEntropy(statistics, gradient_, both_)


@functools.cache
def compiled() -> CrossEntropy:
    """The reference under `torch.compile`."""
    return CrossEntropy(torch.compile(statistics), torch.compile(gradient_), torch.compile(both_))


def _launch(
    logits: Tensor,
    targets: Tensor,
    transform: LogitTransform,
    weights: Tensor | None = None,
    log_sum: Tensor | None = None,
) -> Tensor:
    rows, columns = logits.shape
    if logits.stride(1) != 1:
        raise ValueError(f"The logits' rows must be contiguous, but their strides are {logits.stride()}.")
    found = torch.empty(2, rows, dtype=torch.float32, device=logits.device) if log_sum is None else log_sum.contiguous()
    block = min(runtime.power_of_two(columns), 8192)
    with runtime.on(logits.device):
        runtime.device_code().cross_entropy[(rows,)](
            logits,
            targets.contiguous(),
            found if weights is None else weights.contiguous(),
            found,
            rows,
            columns,
            logits.stride(0),
            float(transform.scale),
            float(transform.cap or 0.0),
            CAPPED=transform.cap is not None,
            STATISTICS=log_sum is None,
            GRADIENT=weights is not None,
            BLOCK=block,
            num_warps=runtime.warps(block),
        )
    return found


def _launch_gradient(
    logits: Tensor, targets: Tensor, transform: LogitTransform, weights: Tensor, log_sum: Tensor
) -> None:
    _launch(logits, targets, transform, weights, log_sum)


TRITON = CrossEntropy(_launch, _launch_gradient, _launch)
