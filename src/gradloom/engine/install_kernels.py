"""Putting the norm and SwiGLU kernels into the modules that compute exactly those formulas."""

from collections.abc import Callable, Sequence
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from gradloom.core.fast_paths import FastPaths
from gradloom.grads.gated import swiglu_then
from gradloom.kernels import checks, grouped_wgrad, rms_norm, runtime, swiglu
from gradloom.model.experts import find_experts, projections
from gradloom.model.formulas import down_projection, find_formulas, gate_and_up
from gradloom.model.patches import Patches


def install_kernels(model: nn.Module, device: torch.device, fast: FastPaths, patches: Patches) -> dict[str, str]:
    """Give each RMSNorm and SwiGLU MLP a forward that can use our kernels. Returns each one's kernel by module name."""
    runtime.require(device)
    norms, mlps = find_formulas(model)
    for name in (*norms, *mlps):
        module = model.get_submodule(name)
        # Methods, and settings on the module: the compiler would guard on a partial's identity, block by block.
        patches.forward(module, MethodType(_norm_forward if name in norms else _mlp_forward, module))
        patches.set(module, "_gradloom_fast", fast)
        if name in norms:
            patches.set(module, "_gradloom_norm", norms[name])
    return dict.fromkeys(norms, "rms_norm") | dict.fromkeys(mlps, "swiglu")


def kernel_checks(
    model: nn.Module, device: torch.device, dtype: torch.dtype, rows: int
) -> Sequence[Callable[[], str | None]]:
    """A check of the installed kernels for each distinct width."""
    norms, widths = set(), set()
    module: Any
    for module in model.modules():
        if hasattr(module, "_gradloom_norm"):
            norms.add((module.weight.shape[0], *module._gradloom_norm))
        elif hasattr(module, "_gradloom_fast"):
            widths.add(down_projection(module).weight.shape[1])
    experts = find_experts(model).values() if grouped_wgrad.takes(dtype) else ()
    matrices = {getattr(module, name).shape[1:] for module in experts for name in projections(module)}
    return [
        *(partial(checks.check_rms_norm, device, dtype, rows, *norm) for norm in sorted(norms)),
        *(partial(checks.check_swiglu, device, dtype, rows, width) for width in sorted(widths)),
        *(partial(checks.check_grouped_wgrad, device, dtype, rows, *shape) for shape in sorted(matrices)),
    ]


def _norm_forward(module: Any, *args: Tensor, **kwargs: Tensor) -> Tensor:
    (x,) = (*args, *kwargs.values())
    weight = module.weight
    # Norms differ in what they make of mixed dtypes.
    suits = x.dtype == weight.dtype and x.dtype in runtime.DTYPES and x.shape[-1:] == weight.shape and x.numel() > 0
    if suits and module._gradloom_fast.layer_kernels:
        return rms_norm.rms_norm(x, weight, *module._gradloom_norm)
    return type(module).forward(module, x)


def _mlp_forward(module: Any, *args: Tensor, **kwargs: Tensor) -> Tensor:
    (x,) = (*args, *kwargs.values())
    if not module._gradloom_fast.layer_kernels:
        return type(module).forward(module, x)
    gate, up = gate_and_up(module, x)
    if gate.dtype == up.dtype and gate.dtype in runtime.DTYPES and gate.shape == up.shape:
        return swiglu_then(down_projection(module), gate, up)
    return down_projection(module)(swiglu.reference(gate, up))
