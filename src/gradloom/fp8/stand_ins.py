"""What autograd sees in place of a sharded FP8 weight: its shape, and an edge to it.

The parameter itself stays guarded, so any use but its own layer's still gathers it in full.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradloom.core import torch_compat
from gradloom.grads.ledger import gradient_sink, lend_sink
from gradloom.sharding.unit import Unit


def stand_ins(units: Sequence[Unit], params: Sequence[Tensor]) -> Sequence[Tensor]:
    with torch_compat.no_torch_function(), torch_compat.no_dispatch_modes():
        found = _StandIns.apply(units, *params)
    for param, stand_in in zip(params, found, strict=True):
        lend_sink(stand_in, gradient_sink(param))
    return found


class _StandIns(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, units: Sequence[Unit], *params: Tensor) -> tuple[Tensor, ...]:
        ctx.updates = [(unit, unit.bucket.version) for unit in units]
        ctx.set_materialize_grads(False)
        found = [param.new_empty_strided(param.shape, (0, 0)) for param in params]
        ctx.mark_non_differentiable(*(x for x, param in zip(found, params, strict=True) if not param.requires_grad))
        return tuple(found)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if changed := next((unit for unit, updates in ctx.updates if unit.bucket.version != updates), None):
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: a "
                f"weight of {changed.name}"
            )
        return None, *(grad if grad is not None and any(grad.stride()) else None for grad in grads)
