"""Putting the norm and SwiGLU kernels into a model.

No class or name is trusted. A candidate's own `forward` runs on a copy, with small CPU tensors, and the module
gets a kernel only if values and gradients equal the kernel's reference. So a clamp, a dropout, a mean subtraction or
another activation each leave a module as it is. The model's own weights are not read, and may be on the meta device.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from gradloom.core import torch_compat
from gradloom.core.fast_paths import FastPaths
from gradloom.grads.gated import swiglu_then
from gradloom.kernels import checks, grouped_wgrad, rms_norm, runtime, swiglu
from gradloom.model.copies import copy_module
from gradloom.model.experts import find_experts, projections
from gradloom.model.patches import Patches, has_own_forward
from gradloom.model.sandbox import in_sandbox

_MAGNITUDES = (1e-6, 1e-4, 1e-3, 1e-2, 1.0, 30.0, 1e4)  # small ones show the epsilon, and large ones any clamp


def install_kernels(model: nn.Module, device: torch.device, fast: FastPaths, patches: Patches) -> dict[str, str]:
    """Give each RMSNorm and SwiGLU MLP a forward that can use our kernels. Returns each one's kernel by module name."""
    runtime.require(device)
    installed = {}
    module: Any
    for name, module in model.named_modules():
        if has_own_forward(module) or len(inspect.signature(module.forward).parameters) != 1:
            continue
        # Methods, and settings on the module: the compiler would guard on a partial's identity, block by block.
        if settings := _norm_settings(module):
            patches.forward(module, MethodType(_norm_forward, module))
            patches.set(module, "_gradloom_norm", settings)
            installed[name] = "rms_norm"
        elif is_swiglu(module):
            patches.forward(module, MethodType(_mlp_forward, module))
            installed[name] = "swiglu"
        else:
            continue
        patches.set(module, "_gradloom_fast", fast)
    return installed


def kernel_checks(
    model: nn.Module, device: torch.device, dtype: torch.dtype, rows: int
) -> Sequence[Callable[[], str | None]]:
    """A check of the installed kernels for each distinct width."""
    norms, widths = set(), set()
    module: Any
    for module in model.modules():
        if hasattr(module, "_gradloom_norm"):
            norms.add((module.weight.shape[0], *module._gradloom_norm))
        elif hasattr(module, "_gradloom_fast") and hasattr(module, "down_proj"):
            widths.add(module.down_proj.weight.shape[1])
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
    gate, up = _projections(module, x)
    if gate.dtype == up.dtype and gate.dtype in runtime.DTYPES and gate.shape == up.shape:
        return swiglu_then(module.down_proj, gate, up)
    return module.down_proj(swiglu.reference(gate, up))


def _projections(module: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    if hasattr(module, "gate_up_proj"):
        return module.gate_up_proj(x).chunk(2, dim=-1)
    return module.gate_proj(x), module.up_proj(x)


def _norm_settings(module: nn.Module) -> tuple[float, float] | None:
    """The epsilon and the weight's offset, if the module is an RMSNorm."""
    parameters = dict(module.named_parameters())
    if list(parameters) != ["weight"] or [*module.children(), *module.buffers()]:
        return None
    shape = parameters["weight"].shape
    found = [vars(module).get(name) for name in ("variance_epsilon", "eps", "epsilon")]
    eps = next((value for value in found if isinstance(value, float)), None)
    if len(shape) != 1 or not 0 < shape[0] <= rms_norm.MAX_WIDTH or eps is None:
        return None

    def own(training: bool, x: Tensor, weight: Tensor) -> Tensor:
        return copy_module(module, [(parameters["weight"], weight)], hooks=False).train(training).forward(x)

    for offset in (0.0, 1.0):
        if _agree(own, partial(rms_norm.reference, eps=eps, offset=offset), shape[0], [shape]):
            return eps, offset
    return None


class _Projection(nn.Module):
    def __init__(self, matrix: Tensor) -> None:
        super().__init__()
        self.matrix = matrix

    def forward(self, x: Tensor) -> Tensor:
        return x @ self.matrix


def is_swiglu(module: nn.Module) -> bool:
    children = dict(module.named_children())
    width = 6
    inner = 10
    shapes = {"gate_proj": (width, inner), "up_proj": (width, inner), "down_proj": (inner, width)}
    if "gate_up_proj" in children:
        shapes = {"gate_up_proj": (width, 2 * inner), "down_proj": (inner, width)}
    others = {name: child for name, child in children.items() if name not in shapes}
    if not shapes.keys() <= children.keys() or list(module.parameters(recurse=False)):
        return False
    # The new forward calls only the projections, so the rest must have nothing to train and no one watching.
    if any(
        list(child.parameters()) or list(child.children()) or torch_compat.has_hooks(child) for child in others.values()
    ):
        return False

    def small_copy(matrices: tuple[Tensor, ...]) -> Any:
        layers = zip(map(children.get, shapes), map(_Projection, matrices), strict=True)
        return copy_module(module, layers, hooks=False)

    def expected(x: Tensor, *matrices: Tensor) -> Tensor:
        mlp = small_copy(matrices)
        return mlp.down_proj(swiglu.reference(*_projections(mlp, x)))

    def own(training: bool, x: Tensor, *matrices: Tensor) -> Tensor:
        return small_copy(matrices).train(training).forward(x)

    return _agree(own, expected, width, list(shapes.values()))


def _agree(own: Callable[..., Tensor], expected: Callable[..., Tensor], width: int, shapes: list[Any]) -> bool:
    """Whether `own(training, x, *weights)` is `expected(x, *weights)`, with the same gradients and dtype."""

    def compare() -> bool:
        random = partial(torch.randn, dtype=torch.float32)
        weights = [random(shape).requires_grad_() for shape in shapes]
        for training, leading in ((True, (2, 3)), (False, (2,))):
            x = torch.stack([random(*leading, width) * size for size in _MAGNITUDES]).requires_grad_()
            upstream = random(x.shape)
            try:
                results = [own(training, x, *weights), expected(x, *weights)]
                found = [[y, *torch.autograd.grad(y, [x, *weights], upstream)] for y in results]
                low = own(training, *(tensor.bfloat16() for tensor in (x, *weights)))
            except Exception:  # whatever a forward can't do with these inputs, it is not the function that we look for
                return False
            if low.dtype != torch.bfloat16 or not all(_close(*pair) for pair in zip(*found, strict=True)):
                return False
        return True

    return in_sandbox(compare)


def _close(a: Tensor, b: Tensor) -> bool:
    """Each slice by itself, as their magnitudes differ."""
    a, b = (x.detach().double().reshape(len(x) if x.ndim > 2 else 1, -1) for x in (a, b))
    return a.shape == b.shape and bool(((a - b).norm(dim=1) <= 1e-5 * b.norm(dim=1)).all())
