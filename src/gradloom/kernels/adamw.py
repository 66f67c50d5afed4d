"""AdamW in one pass: scale the gradient, update the moments and the master weight, and write the bf16 weight.

One launch serves any number of tensors, through a table of their addresses. The gradient's scale, the skip flag, each
tensor's step and, if it is a tensor, the learning rate are read on the device, so the host never synchronizes.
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
    """The number of updates so far, as a 0-d tensor."""


class Settings(NamedTuple):
    lr: Tensor | float
    betas: tuple[float, float]
    eps: float
    weight_decay: float


def copy_edits_to_master(master: Tensor, weight: Tensor) -> None:
    """Copy the user's edits into the master: the elements in which `weight` no longer equals the rounded master."""
    torch.where(master.to(weight.dtype) == weight, master, weight, out=master)


def reference(slots: Sequence[AdamWTensors], settings: Settings, scale: Tensor, skip: Tensor) -> None:
    """Do what `AdamWPass` does, in plain PyTorch. Nothing changes if `skip` is true."""
    if skip:
        return
    lr = float(settings.lr)
    beta1, beta2 = settings.betas
    for slot in slots:
        if slot.weight is not None:
            copy_edits_to_master(slot.master, slot.weight)
        step = slot.step.add_(1).double()
        grad = slot.grad * scale
        slot.exp_avg.lerp_(grad, 1 - beta1)
        slot.exp_avg_sq.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
        denominator = slot.exp_avg_sq.sqrt() / (1 - beta2**step).sqrt().float() + settings.eps
        step_size = (-lr / (1 - beta1**step)).float()
        slot.master.mul_(1 - lr * settings.weight_decay).addcdiv_(slot.exp_avg * step_size, denominator)
        if slot.weight is not None:
            slot.weight.copy_(slot.master)


def unfused(slots: Sequence[AdamWTensors], settings: Settings, scale: Tensor, skip: Tensor) -> None:
    """Run the separate passes that the engine makes without the kernel, as a baseline for timing it."""
    masters, grads, exp_avgs, exp_avg_sqs, weights, steps = (list(column) for column in zip(*slots, strict=True))
    for master, weight in zip(masters, weights, strict=True):
        if weight is not None:
            copy_edits_to_master(master, weight)
    torch._foreach_mul_(grads, scale)
    adamw(
        masters,
        grads,
        exp_avgs,
        exp_avg_sqs,
        max_exp_avg_sqs=[],
        state_steps=steps,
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
    """Return whether the kernel, which sees only addresses, can take these tensors."""
    *state, weight, step = slot
    elementwise = [*state] if weight is None else [*state, weight]
    return (
        all(tensor.dtype == torch.float32 for tensor in (*state, step))
        and (weight is None or weight.dtype == torch.bfloat16)
        and all(tensor.device == step.device for tensor in elementwise)
        and all(tensor.is_contiguous() and tensor.numel() == slot.master.numel() for tensor in elementwise)
    )


class AdamWPass:
    """The kernel's launcher. It keeps the address table on the device, and rebuilds it only when a tensor has moved."""

    def __init__(self) -> None:
        self._rows: list[tuple[int, ...]] = []

    def __call__(self, slots: Sequence[AdamWTensors], settings: Settings, scale: Tensor, skip: Tensor) -> None:
        """Update all `slots`. Either all of them have a `weight` or none has."""
        rows = [(*(0 if t is None else t.data_ptr() for t in slot), slot.master.numel()) for slot in slots]
        if rows != self._rows:
            self._build(slots, rows)
        beta1, beta2 = settings.betas
        device = skip.device
        lr_on_device = isinstance(settings.lr, Tensor) and settings.lr.device == device
        if len(self._row_of_program):
            with runtime.on(device):
                runtime.device_code().adamw[(len(self._row_of_program),)](
                    self._table,
                    self._row_of_program,
                    scale,
                    skip,
                    settings.lr if lr_on_device else float(settings.lr),
                    float(settings.weight_decay),
                    float(1 - beta1),
                    float(beta2),
                    float(1 - beta2),
                    math.log(max(beta1, 1e-40)),
                    math.log(max(beta2, 1e-40)),
                    float(settings.eps),
                    LR_ON_DEVICE=lr_on_device,
                    WEIGHT=slots[0].weight is not None,
                    ALIGNED=self._aligned,
                    BLOCK=BLOCK,
                    num_warps=8,
                )
        steps = [slot.step for slot in slots]
        torch._foreach_add_(steps, [skip.logical_not().float()] * len(steps))

    def _build(self, slots: Sequence[AdamWTensors], rows: list[tuple[int, ...]]) -> None:
        """Upload the table. A row holds a slot's six addresses, its number of elements, and its first program."""
        if not all(suits(slot) and (slot.weight is None) == (slots[0].weight is None) for slot in slots):
            raise ValueError("The AdamW kernel needs contiguous fp32 state on one device, and bf16 weights or none.")
        device = slots[0].master.device
        blocks = [-(-row[-1] // BLOCK) for row in rows]
        first_programs = accumulate(blocks[:-1], initial=0)
        table = torch.tensor([(*row, first) for row, first in zip(rows, first_programs, strict=True)], device="cpu")
        row_of_program = torch.repeat_interleave(torch.tensor(blocks, dtype=torch.int32, device="cpu"))
        if device.type == "cuda":
            table = table.pin_memory().to(device, non_blocking=True)
            row_of_program = row_of_program.pin_memory().to(device, non_blocking=True)
        self._table = table
        self._row_of_program = row_of_program
        self._rows = rows
        self._aligned = all(address % 16 == 0 for row in rows if row[-1] for address in row[:5])
