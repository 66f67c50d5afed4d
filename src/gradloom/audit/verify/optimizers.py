"""Making the same optimizers for the engine and for the plain model.

In bf16, Muon's iteration turns the last bit of a gradient into percents of the update. So both sides iterate in fp32,
which torch's own class can't do. Nor does it take split or stacked matrices, so the reference has a Muon of its own.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn, optim

from gradloom.engine.engine import Engine

MUON_TOLERANCE = 1e-2
"""Of an update. Five iterations magnify fp32's rounding up to 500 times in a gradient of low rank."""


class OptimizerFactory:
    """This has an engine's `model` and `optimizer`, so that one function can make either side's optimizers."""

    def __init__(self, target: Engine | nn.Module) -> None:
        self._engine = target if isinstance(target, Engine) else None
        self.model = target.model if isinstance(target, Engine) else target

    def optimizer(self, cls: type[optim.Optimizer], params: Sequence[Any], **options: Any) -> optim.Optimizer:
        if self._engine is None:
            return PlainMuon(params, **options) if cls is optim.Muon else cls(params, **options)
        if cls is optim.Muon:
            options["ns_dtype"] = torch.float32
        return self._engine.optimizer(cls, params, **options)


class PlainMuon(optim.Optimizer):
    """`torch.optim.Muon` in the parameters' dtype, one matrix at a time. It shares no code with the engine's."""

    def __init__(self, params: Sequence[Any], **options: Any) -> None:
        super().__init__(params, optim.Muon([torch.zeros(1, 1)], **options).defaults)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for param in (param for param in group["params"] if param.grad is not None):
                momentum = self.state[param].setdefault("momentum_buffer", torch.zeros_like(param))
                momentum.lerp_(param.grad, 1 - group["momentum"])
                direction = param.grad.lerp(momentum, group["momentum"]) if group["nesterov"] else momentum
                param.mul_(1 - group["lr"] * group["weight_decay"])
                stacked = (tensor.view(-1, *param.shape[-2:]) for tensor in (param, direction.contiguous()))
                for weight, matrix in zip(*stacked, strict=True):
                    _update_matrix(weight, matrix, group)


def _update_matrix(weight: Tensor, direction: Tensor, group: dict[str, Any]) -> None:
    dim = group.get("split_dim", -2) % 2
    split = group.get("split") or 1
    length = weight.shape[dim]
    sizes = [length // split] * split if isinstance(split, int) else list(split)
    part_of_line = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes)).repeat(length // sum(sizes))
    for part in range(len(sizes)):
        lines = (part_of_line == part).nonzero().flatten().to(weight.device)
        update = _orthogonalised(direction.index_select(dim, lines), group)
        rows, columns = update.shape
        if group["adjust_lr_fn"] == "match_rms_adamw":
            scale = 0.2 * math.sqrt(max(rows, columns))
        else:
            scale = math.sqrt(max(1, rows / columns))
        weight.index_add_(dim, lines, update, alpha=-group["lr"] * scale)


def _orthogonalised(matrix: Tensor, group: dict[str, Any]) -> Tensor:
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalised(matrix.T, group).T
    a, b, c = group["ns_coefficients"]
    x = matrix / matrix.norm().clamp(min=group["eps"])
    for _ in range(group["ns_steps"]):
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x
