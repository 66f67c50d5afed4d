"""Recognising a module by what it computes: an RMSNorm, a SwiGLU MLP, or experts that sum over their features.

No class is trusted. A candidate's own `forward` runs on a copy, with small CPU tensors, and it counts only if values
and gradients equal the formula's. So a clamp, a dropout, a mean subtraction or another activation each rule a
module out. The model's own weights are not read, and may be on the meta device.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gradloom.core import torch_compat
from gradloom.core.comparison import FORMULA, PROBE, agrees
from gradloom.kernels import rms_norm, swiglu
from gradloom.model.copies import copy_module
from gradloom.model.experts import ExpertWeights
from gradloom.model.patches import foreign_forward, has_own_forward
from gradloom.model.sandbox import in_sandbox

_MAGNITUDES = (1e-6, 1e-4, 1e-3, 1e-2, 1.0, 30.0, 1e4)  # small ones show the epsilon, and large ones any clamp


def find_formulas(model: nn.Module) -> tuple[dict[str, tuple[float, float]], list[str]]:
    """Return the RMSNorms with their `rms_norm_settings`, and the SwiGLU MLPs, by name.

    A module whose forward has been replaced, or takes more than one argument, is neither.
    """
    norms = {}
    mlps = []
    for name, module in model.named_modules():
        if has_own_forward(module) or len(inspect.signature(module.forward).parameters) != 1:
            continue
        if settings := rms_norm_settings(module):
            norms[name] = settings
        elif is_swiglu(module):
            mlps.append(name)
    return norms, mlps


def down_projection(mlp: Any) -> Any:
    return mlp.down_proj


def gate_and_up(module: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    if hasattr(module, "gate_up_proj"):
        return module.gate_up_proj(x).chunk(2, dim=-1)
    return module.gate_proj(x), module.up_proj(x)


def rms_norm_settings(module: nn.Module) -> tuple[float, float] | None:
    """Return the epsilon and the weight's offset if the module is an RMSNorm, and else None."""
    parameters = dict(module.named_parameters())
    if list(parameters) != ["weight"] or [*module.children(), *module.buffers()]:
        return None
    shape = parameters["weight"].shape
    epsilons = [vars(module).get(name) for name in ("variance_epsilon", "eps", "epsilon")]
    eps = next((value for value in epsilons if isinstance(value, float)), None)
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
        return mlp.down_proj(swiglu.reference(*gate_and_up(mlp, x)))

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
                values = [[y, *torch.autograd.grad(y, [x, *weights], upstream)] for y in results]
                low = own(training, *(tensor.bfloat16() for tensor in (x, *weights)))
            except Exception:  # whatever a forward can't do with these inputs, it is not the function that we look for
                return False
            if low.dtype != torch.bfloat16 or not all(_close(*pair) for pair in zip(*values, strict=True)):
                return False
        return True

    return in_sandbox(compare)


def _close(a: Tensor, b: Tensor) -> bool:
    """Compare each slice by itself, since their magnitudes differ."""
    if a.shape != b.shape:
        return False
    slices = zip(a, b, strict=True) if a.ndim > 2 else [(a, b)]
    return all(agrees(ours, reference, FORMULA) for ours, reference in slices)


def sums_over_features(experts: ExpertWeights, padded: bool) -> bool:
    """Whether the experts' output is the sum of those of slices of their features, as an MLP's is. It isn't if each
    expert ends in a norm. With `padded`, a feature whose first weights are zero must also add nothing."""
    module = experts.module
    known = {experts.up, experts.down, *((experts.up_bias, experts.down_bias) if experts.has_bias else ())}
    if dict(module.named_parameters()).keys() != known:
        return False
    if foreign_forward(module) or getattr(module, "has_post_expert_norm", False):
        return False

    def probe() -> bool:
        try:
            return _halves_add_up(experts, padded)
        except Exception:  # A forward that can't take small weights may raise anything.
            return False

    settings = {name: value for name, value in vars(module).items() if isinstance(value, int | float | str)}
    activation = type(getattr(module, "act_fn", None))
    key: Any = type(module).forward, type(module), repr(module), activation, repr(settings), padded
    return in_sandbox(probe, key)


def _halves_add_up(experts: ExpertWeights, padded: bool) -> bool:
    """Run the class's own forward on small random weights, with one token for each expert."""
    module = experts.module
    count = experts.count
    hidden = 4
    width = 6
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    # The second dimension holds gate and up.
    up = draw(count, 2 if experts.has_gate else 1, width, hidden)
    up_bias = draw(up.shape[:3])
    down = draw(count, hidden, width)
    down_bias = draw(count, hidden)
    if padded:
        up[:, :, -1] = up_bias[:, :, -1] = 0
    # Some models have further experts without weights, which return their input.
    counts = (value for name, value in vars(module).items() if "experts" in name and type(value) is int)
    takes_routing = len(experts.argument_names) > 1
    tokens = max([count, *counts]) if takes_routing else count
    inputs = [draw(tokens, hidden)]
    if takes_routing:
        inputs += [torch.arange(tokens)[:, None], draw(tokens, 1)]

    def run(features: slice, bias_share: float) -> Tensor:
        def fused(parts: Tensor) -> Tensor:
            parts = parts[:, :, features]
            return (parts.transpose(1, 2) if experts.interleaved else parts).flatten(1, 2)

        weights = {experts.up: fused(up), experts.down: down[:, :, features]}
        weights = {name: (weight.mT if experts.transposed else weight).contiguous() for name, weight in weights.items()}
        if experts.has_bias:
            weights |= {experts.up_bias: fused(up_bias), experts.down_bias: down_bias * bias_share}
        small = copy_module(module, [(getattr(module, name), weight) for name, weight in weights.items()], hooks=False)
        vars(small).update({name: hidden for name in ("hidden_size", "hidden_dim") if name in vars(module)})
        return inspect.unwrap(type(module).forward)(small, *inputs)

    halves = run(slice(width // 2), 0.5) + run(slice(width // 2, width), 0.5)
    return agrees(halves, run(slice(width - 1 if padded else width), 1.0), PROBE[torch.float64])
