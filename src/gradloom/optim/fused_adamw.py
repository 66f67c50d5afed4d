"""`torch.optim.AdamW`'s update on our one-pass kernel. The optimizer keeps its class, its groups and its state."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, optim

from gradloom.core.fast_paths import FastPaths
from gradloom.core.param_state import ParamState
from gradloom.kernels.adamw import AdamWPass, AdamWTensors, Settings
from gradloom.optim.gradient import Gradient


class FusedAdamW:
    """Does in one pass: copy the user's edits to the masters, scale the gradients, update, and cast the masters."""

    def __init__(self, fast: FastPaths) -> None:
        self._fast = fast
        self._passes: dict[tuple[int, bool], AdamWPass] = defaultdict(AdamWPass)

    def applies(self, optimizer: optim.Optimizer, active: Mapping[Tensor, ParamState]) -> bool:
        known = (entry.weight.dtype in (torch.float32, torch.bfloat16) for entry in active.values())
        return self._fast.adamw_kernel and all(known) and all(map(_is_ordinary, optimizer.param_groups))

    def update(self, optimizer: optim.Optimizer, gradient: Gradient, active: Mapping[Tensor, ParamState]) -> None:
        scale = gradient.skipped.new_ones((), dtype=torch.float32) if gradient.scale is None else gradient.scale
        for index, group in enumerate(optimizer.param_groups):
            slots = [_tensors(optimizer, master, active[master]) for master in group["params"] if master in active]
            settings = Settings(group["lr"], group["betas"], group["eps"], group["weight_decay"])
            for cast in (False, True):
                if alike := [slot for slot in slots if (slot.weight is not None) == cast]:
                    self._passes[index, cast](alike, settings, scale, gradient.skipped)


def _tensors(optimizer: optim.Optimizer, master: Tensor, entry: ParamState) -> AdamWTensors:
    state = optimizer.state[master]
    if not state:
        state["step"] = master.new_zeros(())
        state["exp_avg"] = torch.zeros_like(master)
        state["exp_avg_sq"] = torch.zeros_like(master)
    weight = entry.weight if entry.weight.dtype == torch.bfloat16 else None
    return AdamWTensors(entry.master, entry.grad, state["exp_avg"], state["exp_avg_sq"], weight, state["step"])


def _is_ordinary(group: dict[str, Any]) -> bool:
    # `fused` means that the steps are kept on the device.
    plain = group["fused"] and group["decoupled_weight_decay"] and not (group["amsgrad"] or group["maximize"])
    return plain and not any(isinstance(beta, Tensor) for beta in group["betas"])
