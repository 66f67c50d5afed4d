"""AdamW in one pass: scale the gradient, update the moments and the master, and write the bf16 weight.

One launch serves any number of tensors, through a table of their addresses. The scale, the skip flag, each tensor's
step and, if it is a tensor, the learning rate are read on the device, so the host never waits.
"""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from gradloom.kernels import runtime

BLOCK = 1024  # Four elements a thread take 44 registers, so five programs fit on an SM. Eight take 80 or more.


class AdamWTensors(NamedTuple):
    """One parameter's contiguous tensors, all fp32 but `weight`."""

    master: Tensor
    grad: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    weight: Tensor | None
    """The bf16 copy of the master, if there is one. Where the user has changed it, the update starts from it."""
    step: Tensor
    """0-d: the updates so far."""


class Settings(NamedTuple):
    lr: Tensor | float
    betas: tuple[float, float]
    eps: float
    weight_decay: float


def take_edits(master: Tensor, weight: Tensor) -> None:
    """Where the weight is no longer the rounded master, the user has changed it."""
    torch.where(master.to(weight.dtype) == weight, master, weight, out=master)


def reference(slots: Sequence[AdamWTensors], settings: Settings, scale: Tensor, skip: Tensor) -> None:
    """What `AdamWPass` does, in plain PyTorch. Nothing changes if `skip` is true."""
    if skip:
        return
    lr, (beta1, beta2) = float(settings.lr), settings.betas
    for slot in slots:
        if slot.weight is not None:
            take_edits(slot.master, slot.weight)
        step, grad = slot.step.add_(1).double(), slot.grad * scale
        slot.exp_avg.lerp_(grad, 1 - beta1)
        slot.exp_avg_sq.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
        spread = slot.exp_avg_sq.sqrt() / (1 - beta2**step).sqrt().float() + settings.eps
        slot.master.mul_(1 - lr * settings.weight_decay).addcdiv_(
            slot.exp_avg * (-lr / (1 - beta1**step)).float(), spread
        )
        if slot.weight is not None:
            slot.weight.copy_(slot.master)


def unfused(slots: Sequence[AdamWTensors], settings: Settings, scale: Tensor, skip: Tensor) -> None:
    """The passes that the engine makes without the kernel, to time it against."""
    masters, grads, firsts, seconds, weights, steps = (list(column) for column in zip(*slots, strict=True))
    for master, weight in zip(masters, weights, strict=True):
        if weight is not None:
            take_edits(master, weight)
    torch._foreach_mul_(grads, scale)
    adamw(
        *(masters, grads, firsts, seconds, [], steps),
        fused=True,
        found_inf=skip.float(),
        amsgrad=False,
        maximize=False,
        beta1=settings.betas[0],
        beta2=settings.betas[1],
        lr=settings.lr,
        weight_decay=settings.weight_decay,
        eps=settings.eps,
    )
    if weights[0] is not None:
        torch._foreach_copy_(weights, masters)


def suits(slot: AdamWTensors) -> bool:
    """Whether the kernel, which sees only addresses, can take these tensors."""
    *state, weight, step = slot
    same = [*state] if weight is None else [*state, weight]
    return (
        all(tensor.dtype == torch.float32 for tensor in (*state, step))
        and (weight is None or weight.dtype == torch.bfloat16)
        and all(tensor.device == step.device for tensor in same)
        and all(tensor.is_contiguous() and tensor.numel() == slot.master.numel() for tensor in same)
    )


class AdamWPass:
    """Launches the kernel. It keeps the table on the device for as long as the tensors stay where they are."""

    def __init__(self) -> None:
        self._rows: list[tuple[int, ...]] = []

    def __call__(self, slots: Sequence[AdamWTensors], settings: Settings, scale: Tensor, skip: Tensor) -> None:
        """Either all slots have a `weight` or none has."""
        rows = [(*(0 if t is None else t.data_ptr() for t in slot), slot.master.numel()) for slot in slots]
        if rows != self._rows:
            self._build(slots, rows)
        (beta1, beta2), device = settings.betas, skip.device
        lr_on_device = isinstance(settings.lr, Tensor) and settings.lr.device == device
        if len(self._owners):
            with runtime.on(device):
                runtime.device_code().adamw[(len(self._owners),)](
                    *(self._table, self._owners, scale, skip, settings.lr if lr_on_device else float(settings.lr)),
                    *map(float, (settings.weight_decay, 1 - beta1, beta2, 1 - beta2)),
                    *(math.log(max(beta1, 1e-40)), math.log(max(beta2, 1e-40)), float(settings.eps)),
                    LR_ON_DEVICE=lr_on_device,
                    WEIGHT=slots[0].weight is not None,
                    ALIGNED=self._aligned,
                    BLOCK=BLOCK,
                    num_warps=8,
                )
        steps = [slot.step for slot in slots]
        torch._foreach_add_(steps, [skip.logical_not().float()] * len(steps))

    def _build(self, slots: Sequence[AdamWTensors], rows: list[tuple[int, ...]]) -> None:
        if not all(suits(slot) and (slot.weight is None) == (slots[0].weight is None) for slot in slots):
            raise ValueError("The AdamW kernel needs contiguous fp32 state on one device, and bf16 weights or none.")
        device, blocks = slots[0].master.device, [-(-row[-1] // BLOCK) for row in rows]
        table = torch.tensor(
            [(*row, at) for row, at in zip(rows, accumulate([0, *blocks]), strict=False)], device="cpu"
        )
        owners = torch.repeat_interleave(torch.tensor(blocks, dtype=torch.int32, device="cpu"))
        if device.type == "cuda":
            table, owners = (part.pin_memory().to(device, non_blocking=True) for part in (table, owners))
        self._table, self._owners, self._rows = table, owners, rows
        self._aligned = all(address % 16 == 0 for row in rows if row[-1] for address in row[:5])
