"""Cross-entropy on a chunk of logits, which are overwritten with their gradient.

The work has two halves, `statistics` and `gradient_`, so that tensor-parallel ranks can combine their statistics in
between. `targets` are column indices. One that is outside the chunk's columns, because it is ignored or in another
rank's shard of the vocabulary, matches nothing.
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
        """Apply the transform in at least fp32. If there is nothing to do, this returns `logits` itself."""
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
    """Return a [2, rows] tensor: each row's log-sum-exp, and its target's logit, or 0 if that isn't in the chunk."""
    return torch.stack([torch.logsumexp(transform(logits), dim=1), _target_logits(logits, targets, transform)])


def _target_logits(logits: Tensor, targets: Tensor, transform: LogitTransform) -> Tensor:
    columns = logits.shape[1]
    target_logits = transform(logits.gather(1, targets.clamp(0, columns - 1)[:, None])[:, 0])
    return torch.where((targets >= 0) & (targets < columns), target_logits, 0)


def gradient_(logits: Tensor, targets: Tensor, transform: LogitTransform, weights: Tensor, lse: Tensor) -> None:
    """Overwrite `logits` with the gradient of the rows' losses, each times its weight."""
    columns = logits.shape[1]
    z = transform(logits)
    slope = None if transform.cap is None else transform.cap - z * z / transform.cap
    z = z.sub_(lse[:, None]).exp_()
    if torch.compiler.is_compiling():  # A comparison fuses, while a scatter would store the chunk in fp32.
        z = z - (torch.arange(columns, device=z.device) == targets[:, None]).to(z.dtype)
    else:
        index = targets.clamp(0, columns - 1)[:, None]
        z.scatter_(1, index, z.gather(1, index) - (index == targets[:, None]).to(z.dtype))
    z.mul_((weights * transform.scale)[:, None])
    logits.copy_(z if slope is None else z.mul_(slope))


def both_(logits: Tensor, targets: Tensor, transform: LogitTransform, weights: Tensor) -> Tensor:
    """Return `statistics`, and overwrite `logits` as `gradient_` does."""
    if torch.compiler.is_compiling() or transform.cap is not None:
        stats = statistics(logits, targets, transform)
        gradient_(logits, targets, transform, weights, stats[0])
        return stats
    # Eager code saves a pass and a copy if the same exponentials serve both.
    target_logits = _target_logits(logits, targets, transform)
    z = transform(logits)
    largest = z.amax(1, keepdim=True)
    index = targets.clamp(0, logits.shape[1] - 1)[:, None]
    sum_exp = z.sub_(largest).exp_().sum(1, keepdim=True)
    z.scatter_(1, index, z.gather(1, index) - sum_exp * (index == targets[:, None]))
    logits.copy_(z.mul_((weights * transform.scale)[:, None] / sum_exp))
    return torch.stack([(largest + sum_exp.log())[:, 0], target_logits])


REFERENCE = CrossEntropy(statistics, gradient_, both_)


@functools.cache
def compiled() -> CrossEntropy:
    """Return the reference under `torch.compile`."""
    return CrossEntropy(torch.compile(statistics), torch.compile(gradient_), torch.compile(both_))


def _launch(
    logits: Tensor,
    targets: Tensor,
    transform: LogitTransform,
    weights: Tensor | None = None,
    lse: Tensor | None = None,
) -> Tensor:
    """Launch the kernel. It computes the statistics unless `lse` is given, and the gradient if `weights` are."""
    rows, columns = logits.shape
    if logits.stride(1) != 1:
        raise ValueError(f"The logits' rows must be contiguous, but their strides are {logits.stride()}.")
    stats = torch.empty(2, rows, dtype=torch.float32, device=logits.device) if lse is None else lse.contiguous()
    block = min(runtime.power_of_two(columns), 8192)
    with runtime.on(logits.device):
        runtime.device_code().cross_entropy[(rows,)](
            logits,
            targets.contiguous(),
            stats if weights is None else weights.contiguous(),  # Without weights, any pointer will do.
            stats,
            rows,
            columns,
            logits.stride(0),
            float(transform.scale),
            float(transform.cap or 0.0),
            CAPPED=transform.cap is not None,
            STATISTICS=lse is None,
            GRADIENT=weights is not None,
            BLOCK=block,
            num_warps=runtime.warps(block),
        )
    return stats


def _launch_gradient(logits: Tensor, targets: Tensor, transform: LogitTransform, weights: Tensor, lse: Tensor) -> None:
    _launch(logits, targets, transform, weights, lse)


TRITON = CrossEntropy(_launch, _launch_gradient, _launch)
