"""Plain PyTorch in one process: the answer that every layout must give."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gradloom.core.comparison import SMALL_MODEL, Tolerance, compare


def plain_gradients(
    model: nn.Module, loss_fn: Callable[[nn.Module, Any], Any], microbatches: Iterable[Any]
) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss and gradients of one step over all ranks' micro-batches, on a model that no engine has changed.

    The gradients are also left in `.grad`, for an optimizer.
    """
    model.zero_grad()
    total = torch.zeros((), dtype=torch.float64)
    count = 0.0
    for batch in microbatches:
        result = loss_fn(model, batch)
        loss, scored = result[:2] if isinstance(result, tuple) else (result, 1)
        if loss.requires_grad:
            loss.backward()
        total += loss.detach().cpu().reshape(())
        count += float(scored)
    scale = 1 / count if count else 0.0
    gradients = {
        name: p.grad.mul_(scale).to_dense().cpu().clone() for name, p in model.named_parameters() if p.grad is not None
    }
    return total * scale, gradients


def assert_gradients_equal(
    ours: Mapping[str, Tensor],
    plain: Mapping[str, Tensor],
    *,
    rtol: float = SMALL_MODEL.relative,
    floor: float = SMALL_MODEL.floor,
) -> None:
    """For each tensor, ‖ours - plain‖ <= rtol ‖plain‖ + floor ‖all of plain‖."""
    if set(ours) != set(plain):
        raise AssertionError(
            f"Missing: {sorted(set(plain) - set(ours))}. Unexpected: {sorted(set(ours) - set(plain))}."
        )
    wrong = []
    for difference in compare(ours, plain, Tolerance(rtol, floor)):
        name = difference.name
        if ours[name].shape != plain[name].shape:
            wrong.append(f"{name}: shape {tuple(ours[name].shape)}, not {tuple(plain[name].shape)}")
        elif not difference.ok:
            wrong.append(f"{name}: off by {difference.error:.3g}, of a norm of {difference.norm:.3g}")
    if wrong:
        raise AssertionError("Differences from plain PyTorch:\n  " + "\n  ".join(wrong))
